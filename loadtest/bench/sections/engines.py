"""The kernel beside the libraries, with no socket in the way."""

import base64
import contextlib
import random

from harness.corpora import CORPORA
from loadtest.bench.lab import Lab
from loadtest.bench.programs.in_process import KERNEL
from loadtest.bench.report import Section, Target, ratio, table
from loadtest.bench.texts import KB, halves
from loadtest.bench.turns import in_turns

_GOALS = {"prose": 3, "code": 3, "multilingual": 2}
_MB = 1_000_000


def measure(lab: Lab) -> Section:
    names = [KERNEL, *lab.libraries]
    speeds: dict[str, dict[str, float]] = {name: {} for name in names}
    for corpus in CORPORA:
        warm, texts = halves(corpus, 128 * KB)
        megabytes = sum(len(text.encode()) for text in texts) / _MB
        with contextlib.ExitStack() as stack:
            libraries = {name: stack.enter_context(lab.in_process(name)) for name in names}
            seconds = {
                corpus: in_turns({name: encode for name, (encode, _) in libraries.items()}, warm, texts, 4)
            }
            if corpus == "prose":
                seconds["decode"] = in_turns(
                    {name: decode for name, (_, decode) in libraries.items()}, [], texts, 4
                )
        for column, times in seconds.items():
            for name in names:
                speeds[name][column] = megabytes / sum(times[name])

    small, large = _hard_texts(_MB), _hard_texts(10 * _MB)
    with lab.in_process(KERNEL) as (encode, _):
        hard_rows = [[name, *(1000 * s for s in encode([small[name], large[name]])[0])] for name in small]
    columns = [*CORPORA, "decode"]
    rows = [[name, *(row[column] for column in columns)] for name, row in speeds.items()]
    markdown = f"""
## Engines in-process

Megabytes of text a second on one core. Each library warms up on one half of a corpus, and is timed on the
other, in prompts of 128 KB. Decode is of the prose.

{table(["", *(column.capitalize() for column in columns)], rows)}

The kernel on one prompt that offers no cut, or defeats its cache, in milliseconds:

{table(["", "1 MB", "10 MB"], hard_rows)}
"""

    def lead(column: str, rivals: list[str]) -> float | None:
        return ratio(speeds[KERNEL][column], max(speeds[name][column] for name in rivals))

    rivals = lab.libraries
    targets = [
        Target(
            f"Kernel on {corpus}, against the fastest library",
            lead(corpus, rivals) if lab.peer_python else None,
            goal,
        )
        for corpus, goal in _GOALS.items()
    ]
    return Section(
        markdown,
        [*targets, Target("Kernel decode, against `tokenizers` 1.0", lead("decode", ["tokenizers 1.0"]), 10)],
    )


def _hard_texts(size: int) -> dict[str, str]:
    rng = random.Random(size)
    return {
        "One letter": "a" * size,
        "Spaces": " " * size,
        "Random digits": "".join(rng.choices("0123456789", k=size)),
        "Random base64": base64.b64encode(rng.randbytes(size * 3 // 4)).decode(),
        "Random CJK, unspaced": "".join(map(chr, rng.choices(range(0x4E00, 0x6000), k=size // 3))),
    }
