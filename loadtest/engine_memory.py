"""Measures each backend's peak memory on its worst inputs, and fails if the backend states less."""

import base64
import ctypes
import multiprocessing
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, get_args

import click
import numpy as np

from tokend.errors import StartupError
from tokend.text.backends.choice import BackendChoice
from tokend.text.backends.interface import ID_BYTES, Backend
from tokend.text.loading import load_model

_THREADS = 3
_CACHE_FILLING_TEXTS = 100
# A forked child maps the pages of its libraries again.
_NOISE_BYTES = 4 << 20


class Case(NamedTuple):
    name: str
    size: int
    stated: int
    run: Callable[[], object]


def worst_texts(size: int) -> Iterator[tuple[str, bytes]]:
    rng = random.Random(0)

    def drawn(first: int, last: int) -> str:
        return "".join(map(chr, rng.choices(range(first, last + 1), k=size // len(chr(last).encode()))))

    def repeated(unit: str) -> str:
        return unit * (size // len(unit.encode()))

    yield "base64", base64.b64encode(rng.randbytes(size * 3 // 4))
    for name, text in {
        "one letter": repeated("a"),
        "letters": drawn(ord("a"), ord("z")),
        "spaces": repeated(" "),
        "digits": drawn(ord("0"), ord("9")),
        "punctuation": drawn(ord("!"), ord("/")),
        "one-byte words": repeated("a\n1."),
        "spaced digits": repeated("1 "),
        "CJK": drawn(0x4E00, 0x9FA5),
        "marks": drawn(0x300, 0x344),
        "marks that double": repeated("\u0344"),
        # Python stores a text that has one such character in four bytes for each.
        "an emoji": "🦜" + repeated("a"),
        # The characters that grow most when normalized: threefold, elevenfold and sixfold.
        "NFC growth": repeated("\U0001d160"),
        "NFKC growth": repeated("\ufdfa"),
        "NFKC growth in a word": repeated("\u3316"),
    }.items():
        yield name, text.encode()


def cases(backend: Backend, size: int) -> Iterator[Case]:
    for name, text in worst_texts(size):
        run = partial(backend.encode, [text], add_special_tokens=True, split_special_tokens=False)
        yield Case(f"encode {name}", len(text), backend.memory_to_encode(len(text)), run)
    tokens = {i: token for i in range(backend.vocab_size) if (token := backend.token(i)) is not None}
    longest = max(tokens, key=lambda i: len(tokens[i]))
    heaviest = max(tokens, key=lambda i: len(tokens[i].encode()))
    count = size // 16
    drawn = random.Random(0).choices(list(tokens), k=count)
    for name, ids in {
        "random ids": drawn,
        "the longest token": drawn[:999] + [longest] * count,
        "the token of most bytes": drawn[:999] + [heaviest] * count,
    }.items():
        packed = np.array(ids, "<u4").tobytes()
        run = partial(backend.decode, [packed], skip_special_tokens=False)
        yield Case(f"decode {name}", len(packed), backend.memory_to_decode(len(packed) // ID_BYTES), run)


def fill_caches(backend: Backend) -> int:
    """How much resident memory grows over new words, from as many threads as a worker has."""

    def encode_words(seed: int) -> None:
        rng = np.random.default_rng(seed)
        for _ in range(_CACHE_FILLING_TEXTS):
            letters = rng.integers(ord("a"), ord("z") + 5, 64 << 10, np.uint8)
            text = np.where(letters > ord("z"), ord(" "), letters).astype(np.uint8).tobytes()
            backend.encode([text], add_special_tokens=False, split_special_tokens=False)

    before = _trimmed_resident_bytes()
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(encode_words, range(_THREADS)))
        return _trimmed_resident_bytes() - before


def measure(run: Callable[[], object]) -> tuple[int, float]:
    """Peak growth of resident memory, and CPU seconds, in a forked child so that no case warms the next."""

    def child() -> None:
        before, start = _trimmed_resident_bytes(), time.process_time()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        run()
        sender.send((_status("VmHWM") - before, time.process_time() - start))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    result: tuple[int, float] = receiver.recv()
    process.join()
    return result


def _trimmed_resident_bytes() -> int:
    """Freed pages that are still resident would hide growth."""
    ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def _status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True)
@click.option("--megabytes", default=4.3, show_default=True, help="The size of each text.")
def main(models: tuple[str, ...], megabytes: float) -> None:
    too_low = 0
    for source in models:
        for choice in (name for name in get_args(BackendChoice) if name != "auto"):
            try:
                backend = load_model(source, choice).backend
            except StartupError:
                if choice == "library":
                    raise
                continue
            grown = fill_caches(backend)
            fails = grown > backend.cache_bytes
            too_low += fails
            print(f"\n{source} on {choice}: MiB of caches, then memory and CPU for each byte of input")
            print(
                f"  {'caches':32}{grown >> 20:7} used{backend.cache_bytes >> 20:7} stated"
                + "  TOO LOW" * fails
            )
            for case in cases(backend, int(megabytes * 1e6)):
                peak, seconds = measure(case.run)
                fails = peak > case.stated + _NOISE_BYTES
                too_low += fails
                print(
                    f"  {case.name:32}{peak / case.size:7.1f} used{case.stated / case.size:7.1f} stated"
                    f"{seconds * 1e9 / case.size:7.0f} ns{'  TOO LOW' * fails}",
                    flush=True,
                )
    sys.exit(f"{too_low} stated costs are too low" if too_low else 0)


if __name__ == "__main__":
    main()
