"""Synthetic prompts of exact lengths, for load tests.

`corpus` reads the text to draw on; `formats` counts a prompt as the server would; `nonces` makes every start
different; `fitting` cuts text to a length; `generator` puts them together as a `plan` says.
"""

from tokend.text.synth.corpus import read_corpus
from tokend.text.synth.generator import Generator, Prompt
from tokend.text.synth.plan import Plan

__all__ = ["Generator", "Plan", "Prompt", "read_corpus"]
