"""Reads a tokenizer's pipeline into what the kernel is built from.

A component is accepted only if it equals a form listed here, so an unknown key or value refuses the file.
"""

import functools
import json
import sys
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
import tokenizers

from tokend.text.backends.interface import Unsupported, not_implemented
from tokend.text.backends.library import LibraryBackend
from tokend.text.spec import AddedToken, Json, Spec, is_byte_level

Prepend = Literal["never", "normalizer", "first", "always"]

_SECTIONS = {"model", "normalizer", "pre_tokenizer", "post_processor", "decoder"}
_IGNORED_SECTIONS = {"version", "truncation", "padding"}
# The values that the kernel implements. `unk_token` may be anything.
_MODEL_OPTIONS: dict[str, tuple[object, ...]] = {
    "type": ("BPE",),
    "dropout": (None, 0),
    "continuing_subword_prefix": (None, ""),
    "end_of_word_suffix": (None, ""),
    "ignore_merges": (None, False),
    "fuse_unk": (None, False, True),
    "byte_fallback": (None, False, True),
}

_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPEND = {"type": "Prepend", "prepend": "▁"}
# Gemma's. It never splits, because the normalizer has left no space.
_IDLE_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_RESTORE = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
_BYTE_FALLBACK = {"type": "ByteFallback"}
_FUSE = {"type": "Fuse"}
_STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


@dataclass(frozen=True)
class Config:
    """server/kernel/config.h explains each field but the last."""

    vocab: msgspec.Raw
    merges: msgspec.Raw
    added_tokens: list[AddedToken]
    word_characters: list[int]
    normalizer_replaces: bool
    prepend: Prepend
    split_at_spaces: bool
    unk_token: str | None
    byte_fallback: bool
    fuse_unk: bool
    prefix_ids: list[int]
    suffix_ids: list[int]
    decode_bytes: bool
    strip_spaces: int
    longest_token: int


def read_config(spec: Spec, library: LibraryBackend) -> Config:
    """The library has loaded the file already, so its sections are well formed."""
    pipeline, model = spec.pipeline, spec.pipeline["model"]
    if is_byte_level(pipeline):
        raise Unsupported("it does not serve byte-level models")
    if unknown := pipeline.keys() - _SECTIONS - _IGNORED_SECTIONS:
        raise not_implemented("the section", min(unknown))
    _check_model(model)
    normalizer_replaces, prepend, split_at_spaces = _read_spacing(pipeline)
    prefix_ids, suffix_ids = _read_post_processor(pipeline.get("post_processor"))
    decode_bytes, strip_spaces = _read_decoder(pipeline.get("decoder"))
    # The library seeks, and decodes, a normalized token in its normalized spelling.
    added_tokens = [
        msgspec.structs.replace(token, content=library.token(token.id)) for token in library.added_tokens
    ]
    return Config(
        vocab=spec.vocab,
        merges=spec.merges,
        added_tokens=added_tokens,
        word_characters=_word_characters().tolist() if any(t.single_word for t in added_tokens) else [],
        normalizer_replaces=normalizer_replaces,
        prepend=prepend,
        split_at_spaces=split_at_spaces,
        unk_token=model.get("unk_token"),
        byte_fallback=bool(model.get("byte_fallback")),
        fuse_unk=bool(model.get("fuse_unk")),
        prefix_ids=prefix_ids,
        suffix_ids=suffix_ids,
        decode_bytes=decode_bytes,
        strip_spaces=strip_spaces,
        longest_token=library.longest_token,
    )


def _check_model(model: Json) -> None:
    if model.get("type") != "BPE":
        raise Unsupported("it serves only files that give their model's type as BPE")
    for key, value in model.items():
        if key != "unk_token" and value not in _MODEL_OPTIONS.get(key, ()):
            raise not_implemented("the model option", {key: value})


def _read_spacing(pipeline: Json) -> tuple[bool, Prepend, bool]:
    """Whether the normalizer replaces spaces, where a "▁" is prepended, and whether words are split."""
    normalizers = _steps(pipeline.get("normalizer"), "normalizers")
    pre_tokenizers = _steps(pipeline.get("pre_tokenizer"), "pretokenizers")
    if normalizers in ([_REPLACE], [_PREPEND, _REPLACE], [_REPLACE, _PREPEND]):
        if pre_tokenizers in ([], [_IDLE_SPLIT]):
            return True, "normalizer" if _PREPEND in normalizers else "never", False
    elif normalizers:
        raise not_implemented("the normalizer", pipeline["normalizer"])
    elif len(pre_tokenizers) == 1:
        metaspace = {"prepend_scheme": "always", "split": True} | pre_tokenizers[0]
        scheme, split = metaspace.pop("prepend_scheme"), metaspace.pop("split")
        if metaspace == {"type": "Metaspace", "replacement": "▁"} and scheme in ("never", "first", "always"):
            return False, scheme, split is not False
    raise not_implemented("the pre-tokenizer", pipeline.get("pre_tokenizer"))


def _read_post_processor(processor: Json | None) -> tuple[list[int], list[int]]:
    """The ids that go before and after a text."""
    match _steps(processor, "processors"):
        case []:
            return [], []
        case [{"type": "TemplateProcessing", "single": single, "special_tokens": specials, **others}]:
            sides: list[list[int]] = [[]]
            for item in single:
                match item:
                    case {"Sequence": {"id": "A"}}:
                        sides.append([])
                    case {"SpecialToken": {"id": name}} if name in specials:
                        sides[-1] += specials[name]["ids"]
                    case _:
                        raise not_implemented("the template item", item)
            if len(sides) == 2 and others.keys() <= {"pair"}:
                return sides[0], sides[1]
    raise not_implemented("the post-processor", processor)


def _read_decoder(decoder: Json | None) -> tuple[bool, int]:
    """Whether byte tokens are decoded, and how many leading spaces are stripped."""
    steps = _steps(decoder, "decoders")
    for start in ([_RESTORE, _BYTE_FALLBACK], [_RESTORE]):
        for end in ([], [_FUSE], [_FUSE, _STRIP]):
            if steps == start + end:
                return _BYTE_FALLBACK in steps, steps.count(_STRIP)
    raise not_implemented("the decoder", decoder)


def _steps(component: Json | None, key: str) -> list[Json]:
    if component is None:
        return []
    if component.keys() == {"type", key} and component["type"] == "Sequence":
        return [step for part in component[key] for step in _steps(part, key)]
    return [component]


@functools.cache
def _word_characters() -> np.ndarray[Any, np.dtype[np.int64]]:
    """Asks the library about every character, since its Unicode tables need not be Python's."""
    model = {"type": "BPE", "vocab": {"<unk>": 0}, "merges": [], "unk_token": "<unk>"}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", "model": model}))
    tokenizer.add_tokens([tokenizers.AddedToken("<>", single_word=True, normalized=False)])
    codes = np.r_[0:0xD800, 0xE000 : sys.maxunicode + 1]
    # Each " <>X" gives <unk>, then either the token or two more <unk>, then one for X.
    text = np.stack(np.broadcast_arrays(*map(ord, " <>"), codes), axis=1).astype("<u4").tobytes()
    ids = np.from_dlpack(tokenizer.compile().encode(text.decode("utf-32-le")).ids_dlpack)
    matches = np.flatnonzero(ids)
    return np.delete(codes, (matches + np.arange(len(matches))) // 4)
