"""The pipeline that each tokenizer class builds, in the format of tokenizer.json.

A class belongs here only once tests/text/loading/test_auto_tokenizer.py compares it with the real one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tokend.text.spec import Json

# What a model's options are where tokenizer.json, or a class, does not set them.
MODEL_DEFAULTS: dict[str, Json] = {
    "BPE": {
        "dropout": None,
        "unk_token": None,
        "continuing_subword_prefix": None,
        "end_of_word_suffix": None,
        "fuse_unk": False,
        "byte_fallback": False,
        "ignore_merges": False,
    },
    "Unigram": {"unk_id": None, "byte_fallback": False},
    "WordPiece": {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
}


@dataclass(frozen=True)
class Components:
    model: Json
    normalizer: list[Json]
    pre_tokenizer: list[Json]
    decoder: list[Json]
    # The tokens before and after a text. None keeps the post-processor of tokenizer.json.
    around: tuple[list[str], list[str]] | None = None


@dataclass(frozen=True)
class TokenizerClass:
    # From the tokenizer's config, with special tokens as strings and the file's `Precompiled` normalizer.
    build: Callable[[Json], Components]
    # The special tokens that it has unless the files say otherwise.
    defaults: Json


_NFC = {"type": "NFC"}
_BYTE_FALLBACK = {"type": "BPE", "fuse_unk": True, "byte_fallback": True}
_BYTE_FALLBACK_DECODER: list[Json] = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]


def _byte_level(config: Json, *before: Json, nfc: bool = False, use_regex: bool = True) -> Components:
    step = {"type": "ByteLevel", "trim_offsets": True, "use_regex": use_regex}
    step["add_prefix_space"] = bool(config.get("add_prefix_space"))
    return Components({"type": "BPE"}, [_NFC] if nfc else [], [*before, step], [step])


def _with_around(components: Components, before: list[str], after: list[str]) -> Components:
    return replace(components, around=(before, after))


def _roberta(config: Json) -> Components:
    return _with_around(_byte_level(config), [config["cls_token"]], [config["sep_token"]])


def _gpt_neox(config: Json) -> Components:
    return _with_around(_byte_level(config, nfc=True), [], [])


def _cohere(config: Json) -> Components:
    return _byte_level(config, {"type": "Digits", "individual_digits": True}, nfc=True)


def _qwen(config: Json, letters: str, not_punctuation: str) -> Components:
    regex = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letters}+|\p{{N}}"
        rf"| ?[^\s{not_punctuation}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    return _byte_level(config, split, nfc=True, use_regex=False)


def _metaspace(prepend_scheme: str, split: bool) -> Json:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split}


def _llama(config: Json) -> Components:
    if config.get("add_prefix_space") is False:
        return Components(_BYTE_FALLBACK, [], [_metaspace("never", False)], _BYTE_FALLBACK_DECODER)
    metaspace = _metaspace("always" if config.get("legacy") else "first", False)
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return Components(_BYTE_FALLBACK, [], [metaspace], [*_BYTE_FALLBACK_DECODER, strip])


def _gemma(config: Json) -> Components:
    return Components(
        _BYTE_FALLBACK | {"unk_token": config["unk_token"]},
        [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}],
        [{"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}],
        _BYTE_FALLBACK_DECODER,
    )


def _unigram(config: Json, unk_id: int, add_prefix_space: bool) -> Components:
    metaspace = _metaspace("always" if add_prefix_space else "never", True)
    model = {"type": "Unigram", "unk_id": unk_id}
    return Components(model, config["precompiled"], [{"type": "WhitespaceSplit"}, metaspace], [metaspace])


def _t5(config: Json) -> Components:
    return _with_around(_unigram(config, 2, True), [], [config["eos_token"]])


def _xlm_roberta(config: Json) -> Components:
    components = _unigram(config, 3, config.get("add_prefix_space", True))
    return _with_around(components, [config["bos_token"]], [config["eos_token"]])


def _bert(config: Json) -> Components:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        "strip_accents": config.get("strip_accents"),
        "lowercase": config.get("do_lower_case", True),
    }
    return Components(
        {"type": "WordPiece", "unk_token": config["unk_token"]},
        [normalizer],
        [{"type": "BertPreTokenizer"}],
        [{"type": "WordPiece", "prefix": "##", "cleanup": True}],
        ([config["cls_token"]], [config["sep_token"]]),
    )


def _tokens(**by_role: str | None) -> Json:
    return {f"{role}_token": token for role, token in by_role.items()}


_END = "<|endoftext|>"
_BERT = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA = _tokens(bos="<s>", eos="</s>", sep="</s>", cls="<s>", unk="<unk>", pad="<pad>", mask="<mask>")
_QWEN = _tokens(unk=_END, eos=_END, pad=_END)
_COHERE = _tokens(unk="<UNK>", bos="<BOS_TOKEN>", eos="<|END_OF_TURN_TOKEN|>", pad="<PAD>")

CLASSES = {
    "BertTokenizer": TokenizerClass(_bert, _BERT),
    "CohereTokenizer": TokenizerClass(
        _cohere, _COHERE | _tokens(cls="<CLS>", sep="<SEP>", mask="<MASK_TOKEN>")
    ),
    "DistilBertTokenizer": TokenizerClass(_bert, _BERT),
    "GemmaTokenizer": TokenizerClass(
        _gemma, _tokens(unk="<unk>", bos="<bos>", eos="<eos>", pad="<pad>", mask="<mask>")
    ),
    "GPT2Tokenizer": TokenizerClass(_byte_level, _tokens(unk=_END, bos=_END, eos=_END, pad=None)),
    "GPTNeoXTokenizer": TokenizerClass(_gpt_neox, _tokens(unk=_END, bos=_END, eos=_END, pad="<|padding|>")),
    "LlamaTokenizer": TokenizerClass(_llama, _tokens(unk="<unk>", bos="<s>", eos="</s>")),
    "MPNetTokenizer": TokenizerClass(_bert, _ROBERTA | _tokens(unk="[UNK]")),
    "Qwen2Tokenizer": TokenizerClass(partial(_qwen, letters=r"\p{L}", not_punctuation=r"\p{L}"), _QWEN),
    "Qwen3_5Tokenizer": TokenizerClass(
        partial(_qwen, letters=r"[\p{L}\p{M}]", not_punctuation=r"\p{L}\p{M}"), _QWEN
    ),
    "RobertaTokenizer": TokenizerClass(_roberta, _ROBERTA),
    "T5Tokenizer": TokenizerClass(_t5, _tokens(eos="</s>", unk="<unk>", pad="<pad>")),
    "XLMRobertaTokenizer": TokenizerClass(_xlm_roberta, _ROBERTA),
}
