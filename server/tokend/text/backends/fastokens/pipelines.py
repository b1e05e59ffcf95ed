"""The pipelines that fastokens serves: those it has a scanner for, and that `make agreement` covers.

On any other pattern it falls back on a regex engine, which is slower than `tokenizers` and fails on long
runs of spaces. A component is accepted only if it equals a form listed here.
"""

from collections.abc import Sequence
from itertools import filterfalse

import msgspec

from tokend.text.backends.byte_level import bytes_to_token
from tokend.text.backends.interface import Unsupported, not_implemented
from tokend.text.backends.library import LibraryBackend
from tokend.text.spec import AddedToken, Json, Spec, is_byte_level, steps_of

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+", f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*")
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"


def _pattern(*alternatives: str) -> str:
    return "|".join([*alternatives, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


# The patterns of the Split steps that come before ByteLevel. GPT-2's is built into ByteLevel.
SPLITS: dict[str, list[str]] = {
    "GPT-2": [],
    "Llama 3": [_pattern(_CONTRACTION, _BEFORE_WORD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*")],
    "Qwen 2": [_pattern(_CONTRACTION, _BEFORE_WORD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*")],
    "Qwen 3.5": [
        _pattern(_CONTRACTION, _BEFORE_WORD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
    ],
    "o200k": [
        _pattern(*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*")
    ],
    "Tekken": [_pattern(*_CASED_WORDS, r"\p{N}", _SYMBOLS + r"[\r\n/]*")],
    "DeepSeek V3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        # Its file has real line breaks where the others have escapes.
        _pattern(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
            r" ?[\p{P}\p{S}]+[\r\n]*",
        ).replace(r"\r\n", "\r\n"),
    ],
}
_NFC = {"type": "NFC"}
# With none at all, fastokens would seek `normalized` tokens together with the others, not after them.
_EMPTY_NORMALIZER = {"type": "Sequence", "normalizers": []}
_SECTIONS = {"version", "truncation", "padding", "normalizer", "pre_tokenizer", "model"}
# The library applies these two itself.
_LIBRARY_SECTIONS = {"post_processor", "decoder"}
# The values that are accepted. Every byte has a token, so `unk_token` is never used.
_MODEL_OPTIONS: dict[str, tuple[object, ...]] = {
    "type": ("BPE",),
    "dropout": (None, 0),
    "continuing_subword_prefix": (None, ""),
    "end_of_word_suffix": (None, ""),
    "ignore_merges": (None, False, True),
    "fuse_unk": (None, False, True),
    "byte_fallback": (None, False),
}


def pre_tokenizer(family: str) -> Json:
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in SPLITS[family]
    ]
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": not splits,
    }
    return {"type": "Sequence", "pretokenizers": [*splits, byte_level]} if splits else byte_level


def is_normalizing(pipeline: Json) -> bool:
    return bool(steps_of(pipeline, "normalizer"))


def tokenizer_json(spec: Spec, library: LibraryBackend) -> str:
    """The file that fastokens loads: only the parts that it runs, with the library's added tokens."""
    pipeline, model = spec.pipeline, spec.pipeline["model"]
    if not is_byte_level(pipeline) or library.algorithm != "BPE":
        raise Unsupported("it serves only byte-level BPE")
    if unknown := pipeline.keys() - _SECTIONS - _LIBRARY_SECTIONS:
        raise not_implemented("the section", min(unknown))
    for key, value in model.items():
        if key != "unk_token" and value not in _MODEL_OPTIONS.get(key, ()):
            raise not_implemented("the model option", {key: value})
    if steps_of(pipeline, "normalizer") not in ([], [_NFC]):
        raise not_implemented("the normalizer", pipeline["normalizer"])
    family = family_of(pipeline)
    _check_vocabulary(spec)
    _check_added_tokens(library.added_tokens)
    return msgspec.json.encode(
        {
            "added_tokens": library.added_tokens,
            "normalizer": _NFC if is_normalizing(pipeline) else _EMPTY_NORMALIZER,
            "pre_tokenizer": pre_tokenizer(family),
            "model": {
                "type": "BPE",
                "vocab": spec.vocab,
                "merges": _merges_as_strings(spec),
                "ignore_merges": bool(model.get("ignore_merges")),
            },
        }
    ).decode()


def _merges_as_strings(spec: Spec) -> list[str]:
    """fastokens loads "a b" in less memory than ["a", "b"]: 100 MB less for gpt-oss."""
    merges = msgspec.json.decode(spec.merges, type=list[str | tuple[str, str]])
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]


def family_of(pipeline: Json) -> str:
    steps = [
        {"use_regex": True} | step | {"trim_offsets": False} if step.get("type") == "ByteLevel" else step
        for step in steps_of(pipeline, "pre_tokenizer")
    ]
    for family in SPLITS:
        if steps == steps_of({"pre_tokenizer": pre_tokenizer(family)}, "pre_tokenizer"):
            return family
    raise not_implemented("the pre-tokenizer", pipeline.get("pre_tokenizer"))


def _check_vocabulary(spec: Spec) -> None:
    vocab = msgspec.json.decode(spec.vocab, type=dict[str, int])
    alphabet = set(bytes_to_token(bytes(range(256))))
    if not alphabet <= vocab.keys():
        raise Unsupported("the vocabulary lacks a token for some byte")
    # The library reads such a token as its own UTF-8, and fastokens never finds it. DeepSeek's are harmless.
    for token in filterfalse(alphabet.issuperset, vocab):
        if spec.pipeline["model"].get("ignore_merges") or bytes_to_token(token.encode()) in vocab:
            raise Unsupported(f"the token {token[:40]!r} is not written in the byte-level alphabet")


def _check_added_tokens(added: Sequence[AddedToken]) -> None:
    # The two differ on which characters are part of a word.
    if any(token.single_word for token in added):
        raise Unsupported("an added token is single_word")
    # The library lets such a token swallow the other, and fastokens does not.
    if any(token.rstrip for token in added) and any(token.content[:1].isspace() for token in added):
        raise Unsupported("an added token starts with white space, which an rstrip token may take")
