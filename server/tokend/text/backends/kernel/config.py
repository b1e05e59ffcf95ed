"""Reads a tokenizer's pipeline into what the kernel is built from.

A component is accepted only if it equals a form listed here, so an unknown key or value refuses the file.
"""

from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from tokend.text.backends.interface import Unsupported, not_implemented
from tokend.text.backends.kernel.patterns import find_pattern
from tokend.text.backends.library import LibraryBackend
from tokend.text.spec import AddedToken, Json, Spec, is_byte_level, steps_of

Prepend = Literal["never", "normalizer", "first", "always"]

_SECTIONS = {"model", "normalizer", "pre_tokenizer", "post_processor", "decoder"}
_IGNORED_SECTIONS = {"version", "truncation", "padding"}
# The values that the kernel implements. `unk_token` may be anything.
_MODEL_OPTIONS: dict[str, tuple[object, ...]] = {
    "type": ("BPE",),
    "dropout": (None, 0),
    "continuing_subword_prefix": (None, ""),
    "end_of_word_suffix": (None, ""),
    "ignore_merges": (None, False, True),
    "fuse_unk": (None, False, True),
    "byte_fallback": (None, False, True),
}
_POST_PROCESSORS = {"TemplateProcessing", "RobertaProcessing", "BertProcessing", "ByteLevel"}

_NFC = {"type": "NFC"}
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
    """server/kernel/config.h explains each field but `longest_token`."""

    vocab: msgspec.Raw
    merges: msgspec.Raw
    added_tokens: list[AddedToken]
    longest_token: int
    unk_token: str | None
    byte_fallback: bool
    fuse_unk: bool
    ignore_merges: bool
    prefix_ids: tuple[int, ...]
    suffix_ids: tuple[int, ...]
    prepend: Prepend = "never"
    pattern: str | None = None
    nfc: bool = False
    normalizer_replaces: bool = False
    split_at_spaces: bool = False
    decode_bytes: bool = False
    strip_spaces: int = 0


def read_config(spec: Spec, library: LibraryBackend) -> Config:
    """The library has loaded the file already, so its sections are well formed."""
    pipeline, model = spec.pipeline, spec.pipeline["model"]
    if unknown := pipeline.keys() - _SECTIONS - _IGNORED_SECTIONS:
        raise not_implemented("the section", min(unknown))
    if library.algorithm != "BPE":
        raise Unsupported("it serves only BPE")
    for key, value in model.items():
        if key != "unk_token" and value not in _MODEL_OPTIONS.get(key, ()):
            raise not_implemented("the model option", {key: value})
    if not all(map(_only_surrounds, steps_of(pipeline, "post_processor"))):
        raise not_implemented("the post-processor", pipeline["post_processor"])
    config = Config(
        vocab=spec.vocab,
        merges=spec.merges,
        # The library seeks, and decodes, a normalized token in its normalized spelling.
        added_tokens=[
            msgspec.structs.replace(token, content=library.token(token.id)) for token in library.added_tokens
        ],
        longest_token=library.longest_token,
        unk_token=model.get("unk_token"),
        byte_fallback=bool(model.get("byte_fallback")),
        fuse_unk=bool(model.get("fuse_unk")),
        ignore_merges=bool(model.get("ignore_merges")),
        prefix_ids=library.ids_around_text[0],
        suffix_ids=library.ids_around_text[1],
    )
    return (_with_byte_level if is_byte_level(pipeline) else _with_sentencepiece)(config, pipeline)


def _only_surrounds(processor: Json) -> bool:
    """Whether a post-processor leaves the text's ids as they are, and in one place."""
    texts = [item["Sequence"]["id"] for item in processor.get("single", ()) if "Sequence" in item]
    return processor.get("type") in _POST_PROCESSORS and ("single" not in processor or texts == ["A"])


def _with_byte_level(config: Config, pipeline: Json) -> Config:
    normalizers = steps_of(pipeline, "normalizer")
    if normalizers not in ([], [_NFC]):
        raise not_implemented("the normalizer", pipeline["normalizer"])
    if not (found := find_pattern(steps_of(pipeline, "pre_tokenizer"))):
        raise not_implemented("the pre-tokenizer", pipeline.get("pre_tokenizer"))
    # The decoder is not read, since the library joins such a model's bytes whatever it says.
    pattern, prepends = found
    return replace(config, pattern=pattern, nfc=bool(normalizers), prepend="always" if prepends else "never")


def _with_sentencepiece(config: Config, pipeline: Json) -> Config:
    if config.ignore_merges:
        raise not_implemented("the model option", {"ignore_merges": True})
    normalizer_replaces, prepend, split_at_spaces = _read_spacing(pipeline)
    decode_bytes, strip_spaces = _read_decoder(pipeline)
    return replace(
        config,
        normalizer_replaces=normalizer_replaces,
        prepend=prepend,
        split_at_spaces=split_at_spaces,
        decode_bytes=decode_bytes,
        strip_spaces=strip_spaces,
    )


def _read_spacing(pipeline: Json) -> tuple[bool, Prepend, bool]:
    """Whether the normalizer replaces spaces, where a "▁" is prepended, and whether words are split."""
    normalizers = steps_of(pipeline, "normalizer")
    pre_tokenizers = steps_of(pipeline, "pre_tokenizer")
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


def _read_decoder(pipeline: Json) -> tuple[bool, int]:
    """Whether byte tokens are decoded, and how many leading spaces are stripped."""
    steps = steps_of(pipeline, "decoder")
    for start in ([_RESTORE, _BYTE_FALLBACK], [_RESTORE]):
        for end in ([], [_FUSE], [_FUSE, _STRIP]):
            if steps == start + end:
                return _BYTE_FALLBACK in steps, steps.count(_STRIP)
    raise not_implemented("the decoder", pipeline.get("decoder"))
