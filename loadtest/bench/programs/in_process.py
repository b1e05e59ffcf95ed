"""Times one library on each of some texts. A call starts from a str and ends at the library's own result."""

import gc
import importlib
import json
import sys
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loadtest.bench.texts import digest

KERNEL = "tokend's kernel"


@dataclass
class Library:
    encode: Callable[[str], Any]
    ids_of: Callable[[Any], list[int]] = lambda result: list(result.ids)
    # From the result of `encode`, in whichever form the library reads fastest, to a str.
    decode: Callable[[Any], str] | None = None
    decode_input: Callable[[Any], Any] = lambda result: result.ids


def load(name: str, folder: str) -> Library:
    path = f"{folder}/tokenizer.json"
    if name == KERNEL:
        engine = importlib.import_module("tokend.text.loading").load_model(folder, "kernel").engine
        return Library(
            lambda text: engine.encode([text.encode()], add_special_tokens=True, split_special_tokens=False)[
                0
            ],
            lambda packed: array("I", packed).tolist(),
            lambda packed: engine.decode([packed], skip_special_tokens=True)[0].decode(),
            lambda packed: packed,
        )
    module = importlib.import_module(name.split()[0])
    if name == "gigatoken":
        tokenizer = module.Tokenizer(path)
        # It has no post-processor, so the BOS is added outside the timing.
        with open(path, "rb") as file:
            [bos] = json.load(file)["post_processor"]["special_tokens"].values()
        return Library(
            tokenizer.encode,
            lambda ids: bos["ids"] + ids.tolist(),
            lambda ids: tokenizer.decode(ids).decode(),
            lambda ids: ids,
        )
    tokenizer = module.Tokenizer.from_file(path)
    if name == "tokenizers 1.0":
        tokenizer = tokenizer.compile()
    return Library(
        lambda text: tokenizer.encode(text, add_special_tokens=True),
        decode=lambda ids: tokenizer.decode(ids, skip_special_tokens=True),
    )


def _timed(call: Callable[[Any], Any], value: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = call(value)
    return time.perf_counter() - started, result


def _measure(job: dict[str, Any]) -> dict[str, Any]:
    library = load(job["library"], job["folder"])
    for text in job["warm"]:
        library.encode(text)
    gc.disable()
    seconds, results = zip(*(_timed(library.encode, text) for text in job["texts"]), strict=True)
    outcome = {"seconds": seconds, "digest": digest(map(library.ids_of, results))}
    if job.get("decode") and library.decode is not None:
        inputs = [library.decode_input(result) for result in results]
        decode_seconds, texts = zip(*(_timed(library.decode, ids) for ids in inputs), strict=True)
        outcome |= {
            "decode_seconds": sum(decode_seconds),
            "text_digest": digest(map(ord, text) for text in texts),
        }
    return outcome


if __name__ == "__main__":
    json.dump(_measure(json.load(sys.stdin)), sys.stdout)
