"""What `transformers.AutoTokenizer` makes of a model's files, worked out without `transformers`.

It picks a tokenizer class (choice.py). Most classes keep only the vocabulary and the merges of
tokenizer.json and build their own pipeline (classes.py). Then it adds the tokens that the side files and the
class name (tokens.py). rebuild.py compares the outcome with tokenizer.json, or puts it in its place.
"""

from tokend.text.loading.auto_tokenizer.attributes import read_attributes
from tokend.text.loading.auto_tokenizer.choice import choose_class
from tokend.text.loading.auto_tokenizer.rebuild import Rebuild, Unsupported

__all__ = ["Rebuild", "Unsupported", "choose_class", "read_attributes"]
