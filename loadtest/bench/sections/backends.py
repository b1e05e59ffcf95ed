"""tokend's kernel beside the libraries, with no socket in the way."""

import base64
import contextlib
import random

from harness.corpora import CORPORA
from loadtest.bench.lab import LIBRARIES, Lab
from loadtest.bench.models import HEADLINE, TITLES
from loadtest.bench.programs.in_process import OURS
from loadtest.bench.report import table
from loadtest.bench.texts import KB, halves
from loadtest.bench.turns import in_turns

_BYTE_LEVEL = ("qwen3", "gptoss")
_COMPARED = (OURS, *(name for name in LIBRARIES if name != "tokenizers 0.23"))
_MB = 1_000_000


def measure(lab: Lab) -> str:
    rows: list[list[object]] = []
    for model in (HEADLINE, *_BYTE_LEVEL):
        for corpus in CORPORA:
            encoding, decoding = _speeds(lab, model, corpus)
            rows.append([f"{TITLES[model]}, {corpus}", *encoding.values()])
            if decoding:
                rows.append([f"{TITLES[model]}, decode", *decoding.values()])
    cold = _speeds(lab, _BYTE_LEVEL[0], "prose", is_cold=True)[0]
    rows.append([f"{TITLES[_BYTE_LEVEL[0]]}, first 512 KB, cold", *cold.values()])

    sizes, hard_rows = lab.size((_MB, 10 * _MB), (KB, 10 * KB)), []
    hard = list(map(_hard_texts, sizes))
    for model in (HEADLINE, _BYTE_LEVEL[0]):
        with lab.in_process(OURS, model) as (encode, _):
            for label, texts in zip(("1 MB", "10 MB"), hard, strict=True):
                seconds, _digest = encode(list(texts.values()))
                hard_rows.append([f"{TITLES[model]}, {label}", *(1000 * each for each in seconds)])
    return f"""
## In-process

Megabytes a second, in prompts of 128 KB, after warming up on the corpus's other half.

{table(["", *_COMPARED], rows)}

Milliseconds for one prompt that offers no cut, or defeats the cache:

{table(["", *hard[0]], hard_rows)}
"""


def _speeds(
    lab: Lab, model: str, corpus: str, is_cold: bool = False
) -> tuple[dict[str, float], dict[str, float]]:
    """Of encoding, and for prose of decoding."""
    warm, texts = (half[: lab.size(None, 1)] for half in halves(corpus, 128 * KB))
    if is_cold:
        warm, texts = [], texts[:4]
    megabytes = sum(len(text.encode()) for text in texts) / _MB
    with contextlib.ExitStack() as stack:
        libraries = {name: stack.enter_context(lab.in_process(name, model)) for name in _COMPARED}
        encoding = in_turns({name: encode for name, (encode, _) in libraries.items()}, warm, texts, 4)
        decoders = {
            name: decode
            for name, (_, decode) in libraries.items()
            if corpus == "prose" and model != "gptoss" and not is_cold
        }
        decoding = in_turns(decoders, [], texts, 4)
    return (
        {name: megabytes / sum(seconds) for name, seconds in encoding.items()},
        {name: megabytes / sum(seconds) for name, seconds in decoding.items()},
    )


def _hard_texts(size: int) -> dict[str, str]:
    rng = random.Random(size)
    return {
        "One letter": "a" * size,
        "Spaces": " " * size,
        "Digits": "".join(rng.choices("0123456789", k=size)),
        "Base64": base64.b64encode(rng.randbytes(size * 3 // 4)).decode(),
        "Unspaced CJK": "".join(map(chr, rng.choices(range(0x4E00, 0x6000), k=size // 3))),
    }
