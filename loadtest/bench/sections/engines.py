"""The kernel beside the libraries, with no socket in the way."""

import base64
import random

from loadtest.bench.lab import Lab
from loadtest.bench.programs.in_process import KERNEL
from loadtest.bench.report import Section, Target, ratio, require_same_ids, table
from loadtest.bench.texts import KB, halves
from loadtest.corpora import CORPORA

_GOALS = {"prose": 3, "code": 3, "multilingual": 2}
_MB = 1_000_000


def measure(lab: Lab) -> Section:
    names = [KERNEL, *lab.libraries]
    speeds: dict[str, dict[str, float]] = {name: {} for name in names}
    for corpus in CORPORA:
        warm, texts = halves(corpus, 128 * KB)
        megabytes = sum(len(text.encode()) for text in texts) / _MB
        runs = {name: lab.in_process(name, warm, texts, decode=corpus == "prose") for name in names}
        require_same_ids({name: run["digest"] + run.get("text_digest", "") for name, run in runs.items()})
        for name, run in runs.items():
            speeds[name][corpus] = megabytes / sum(run["seconds"])
            if "decode_seconds" in run:
                speeds[name]["decode"] = megabytes / run["decode_seconds"]

    hard = {size: _hard_texts(size * _MB) for size in (1, 10)}
    seconds = {
        size: lab.in_process(KERNEL, ["warm"], list(texts.values()))["seconds"]
        for size, texts in hard.items()
    }
    hard_rows = [
        [name, 1000 * small, 1000 * large]
        for name, small, large in zip(hard[1], *seconds.values(), strict=True)
    ]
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
