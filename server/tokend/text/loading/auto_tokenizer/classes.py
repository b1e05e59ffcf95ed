"""The pipeline that each tokenizer class builds, in the format of tokenizer.json.

A class belongs here only once tests/text/loading/test_auto_tokenizer.py compares it with the real one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tokend.text.loading.auto_tokenizer.class_choice import GENERIC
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


@dataclass(frozen=True)
class TokenizerClass:
    # From the tokenizer's config, with special tokens as strings and the file's `Precompiled` normalizer.
    # None for a class that keeps the pipeline of tokenizer.json.
    build: Callable[[Json], Components] | None
    # The special tokens that it has unless the files say otherwise.
    defaults: Json
    # The roles of the tokens that it puts before and after a text. None keeps the file's post-processor.
    around: tuple[list[str], list[str]] | None = None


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


def _ergo(config: Json) -> Components:
    return replace(_gemma(config), pre_tokenizer=[])


def _siglip2(config: Json) -> Components:
    gemma = _gemma(config)
    return replace(gemma, normalizer=[{"type": "Lowercase"}, *gemma.normalizer])


def _unigram(config: Json, unk_id: int) -> Components:
    metaspace = _metaspace("always" if config.get("add_prefix_space", True) else "never", True)
    model = {"type": "Unigram", "unk_id": unk_id}
    return Components(model, config["precompiled"], [{"type": "WhitespaceSplit"}, metaspace], [metaspace])


def _t5(config: Json) -> Components:
    return _unigram(config | {"add_prefix_space": True}, 2)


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
    )


def _tokens(**by_role: str | None) -> Json:
    return {f"{role}_token": token for role, token in by_role.items()}


_END = "<|endoftext|>"
_BERT = _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
_ROBERTA = _tokens(bos="<s>", eos="</s>", sep="</s>", cls="<s>", unk="<unk>", pad="<pad>", mask="<mask>")
_QWEN = _tokens(unk=_END, eos=_END, pad=_END)
_COHERE = _tokens(unk="<UNK>", bos="<BOS_TOKEN>", eos="<|END_OF_TURN_TOKEN|>", pad="<PAD>")
_GEMMA = _tokens(unk="<unk>", bos="<bos>", eos="<eos>", pad="<pad>", mask="<mask>")
_GPT2 = _tokens(unk=_END, bos=_END, eos=_END, pad=None)
_FNET = _BERT | _tokens(bos="[CLS]", eos="[SEP]", unk="<unk>", pad="<pad>")
_CLS_SEP = ["cls_token"], ["sep_token"]

CLASSES = {
    GENERIC: TokenizerClass(None, {}),
    "BertTokenizer": TokenizerClass(_bert, _BERT, _CLS_SEP),
    "CodeGenTokenizer": TokenizerClass(_byte_level, _GPT2),
    "CohereTokenizer": TokenizerClass(
        _cohere, _COHERE | _tokens(cls="<CLS>", sep="<SEP>", mask="<MASK_TOKEN>")
    ),
    "ConvBertTokenizer": TokenizerClass(None, _BERT, _CLS_SEP),
    "DebertaTokenizer": TokenizerClass(_byte_level, _BERT | _tokens(bos="[CLS]", eos="[SEP]"), _CLS_SEP),
    "DistilBertTokenizer": TokenizerClass(_bert, _BERT, _CLS_SEP),
    "ErgoTokenizer": TokenizerClass(
        _ergo, _tokens(unk="<unk>", bos="<bos>", eos="<ctrl100>", pad="<pad>"), ([], [])
    ),
    "FNetTokenizer": TokenizerClass(None, _FNET),
    "GemmaTokenizer": TokenizerClass(_gemma, _GEMMA),
    "GPT2Tokenizer": TokenizerClass(_byte_level, _GPT2),
    "GPTNeoXTokenizer": TokenizerClass(
        partial(_byte_level, nfc=True), _GPT2 | _tokens(pad="<|padding|>"), ([], [])
    ),
    "LlamaTokenizer": TokenizerClass(_llama, _tokens(unk="<unk>", bos="<s>", eos="</s>")),
    "MPNetTokenizer": TokenizerClass(_bert, _ROBERTA | _tokens(unk="[UNK]"), _CLS_SEP),
    "ParakeetTokenizer": TokenizerClass(None, {}),
    "Qwen2Tokenizer": TokenizerClass(partial(_qwen, letters=r"\p{L}", not_punctuation=r"\p{L}"), _QWEN),
    "Qwen3_5Tokenizer": TokenizerClass(
        partial(_qwen, letters=r"[\p{L}\p{M}]", not_punctuation=r"\p{L}\p{M}"), _QWEN
    ),
    "RobertaTokenizer": TokenizerClass(_byte_level, _ROBERTA, _CLS_SEP),
    "Siglip2Tokenizer": TokenizerClass(_siglip2, _GEMMA),
    "T5Tokenizer": TokenizerClass(_t5, _tokens(eos="</s>", unk="<unk>", pad="<pad>"), ([], ["eos_token"])),
    "XLMRobertaTokenizer": TokenizerClass(
        partial(_unigram, unk_id=3), _ROBERTA, (["bos_token"], ["eos_token"])
    ),
}
