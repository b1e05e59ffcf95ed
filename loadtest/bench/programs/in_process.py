"""Times one library. A call starts from a str, and ends at the library's own result.

Arguments: the library and the model's folder. It answers each line of input with a line.
"""

import importlib
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from loadtest.bench.turns import timed

OURS = "tokend's kernel"


@dataclass
class Library:
    encode: Callable[[str], Any]
    ids_of: Callable[[Any], Any]
    decode: Callable[[Any], str]
    # From the result of `encode` to the form that `decode` reads fastest.
    decode_input: Callable[[Any], Any]


def load(name: str, folder: str) -> Library:
    path = f"{folder}/tokenizer.json"
    if name == OURS:
        backend = importlib.import_module("tokend.text.loading").load_model(folder, "auto").backend
        return Library(
            lambda text: backend.encode([text.encode()], add_special_tokens=True, split_special_tokens=False)[
                0
            ],
            lambda packed: memoryview(packed).cast("I"),
            lambda packed: backend.decode([packed], skip_special_tokens=True)[0].decode(),
            lambda packed: packed,
        )
    module = importlib.import_module(name.split()[0])
    if name == "gigatoken":
        tokenizer = module.Tokenizer(path)
        # It has no post-processor, so any BOS is added outside the timing.
        with open(path, "rb") as file:
            added = (json.load(file)["post_processor"] or {}).get("special_tokens", {})
        bos = [number for token in added.values() for number in token["ids"]]
        return Library(
            tokenizer.encode,
            lambda ids: bos + ids.tolist(),
            lambda ids: tokenizer.decode(ids).decode(),
            lambda ids: ids,
        )
    tokenizer = module.Tokenizer.from_file(path)
    if name == "tokenizers 1.0":
        tokenizer = tokenizer.compile()
    return Library(
        lambda text: tokenizer.encode(text, add_special_tokens=True),
        lambda encoding: encoding.ids,
        lambda ids: tokenizer.decode(ids, skip_special_tokens=True),
        lambda encoding: encoding.ids,
    )


def _utf8(text: str) -> memoryview:
    return memoryview(text.encode())


def _serve(name: str, folder: str) -> None:
    library = load(name, folder)
    encode, decode = timed(library.encode, library.ids_of), timed(library.decode, _utf8)
    for line in sys.stdin:
        direction, texts = json.loads(line)
        if direction == "encode":
            print(json.dumps(encode(texts)), flush=True)
        else:
            print(
                json.dumps(decode([library.decode_input(library.encode(text)) for text in texts])), flush=True
            )


if __name__ == "__main__":
    _serve(*sys.argv[1:])
