"""The pre-tokenizers of byte-level models that the kernel implements, in server/kernel/pre_tokenizer.h."""

from tokend.text.spec import Json

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+", f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*")
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"


def _split(regex: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


def _words(*alternatives: str) -> Json:
    return _split("|".join([*alternatives, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]))


# The one that is built into ByteLevel.
_GPT2 = _split(rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+")
# The steps that come before the bytes are spelled as letters.
PATTERNS: dict[str, list[Json]] = {
    "GPT-2": [_GPT2],
    "SmolLM2": [{"type": "Digits", "individual_digits": True}, _GPT2],
    "Llama 3": [_words(_CONTRACTION, _BEFORE_WORD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*")],
    "Qwen 2": [_words(_CONTRACTION, _BEFORE_WORD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*")],
    "Qwen 3.5": [
        _words(_CONTRACTION, _BEFORE_WORD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
    ],
    "o200k": [
        _words(*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*")
    ],
    "Tekken": [_words(*_CASED_WORDS, r"\p{N}", _SYMBOLS + r"[\r\n/]*")],
    "DeepSeek V3": [
        _split(r"\p{N}{1,3}"),
        _split("[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"),
        _words(
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+""",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
            r" ?[\p{P}\p{S}]+[\r\n]*",
        ),
    ],
}


def find_pattern(steps: list[Json]) -> tuple[str, bool] | None:
    """The name of a pre-tokenizer's pattern, and whether it puts a space before each segment."""
    match steps:
        case [*splits, {"type": "ByteLevel", "add_prefix_space": bool(prepends), **options}]:
            # After a split, it would put one before every part.
            if options.keys() - {"use_regex", "trim_offsets"} or (prepends and splits):
                return None
            splits = [_respelled(split, is_alone=len(splits) == 1) for split in splits]
            splits += [_GPT2] * options.get("use_regex", True)
            return next(((name, prepends) for name, known in PATTERNS.items() if known == splits), None)
    return None


def _respelled(step: Json, is_alone: bool) -> Json:
    match step:
        case {"type": "Split", "pattern": {"Regex": str(regex)}}:
            # DeepSeek's file has real line breaks where the others have escapes.
            step = step | {"pattern": {"Regex": regex.replace("\r\n", r"\r\n")}}
            # Each pattern that stands alone matches every character, so nothing is removed.
            if is_alone and (step.get("behavior"), step.get("invert")) == ("Removed", True):
                return step | {"behavior": "Isolated", "invert": False}
    return step
