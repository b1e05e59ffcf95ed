"""Turns Mistral's tekken.json, a vocabulary for tiktoken, into the tokenizer.json with the same ids."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tokend.errors import StartupError
from tokend.text.backends.byte_level import bytes_to_token
from tokend.text.spec import CONFIG, TEKKEN, TOKENIZER, AddedToken, Json, Tekken

# Files up to version 7 may leave their control tokens unnamed.
_FIRST_CONTROLS = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]",
    "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip
_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


class _Header(Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: Annotated[int, Meta(ge=0, le=1 << 20)]
    version: Annotated[str, Meta(pattern=r"^v\d+$")]


class _Word(Struct, gc=False):
    rank: int
    token_bytes: bytes


class _Control(Struct, gc=False):
    rank: int
    token_str: str


class _File(Struct):
    config: _Header
    vocab: list[_Word]
    special_tokens: list[_Control] | None = None
    model_settings_builder: Json | None = None


def convert_tekken(content: bytes) -> tuple[dict[str, bytes], Tekken]:
    """tokenizer.json and tokenizer_config.json, and the rest of what the file says."""
    try:
        file = msgspec.json.decode(content, type=_File)
    except (ValueError, RecursionError) as error:
        raise _damaged(error) from None
    controls, words = _controls(file), _words(file)
    ids = {token: token_id for token_id, token in enumerate([*controls, *words])}
    if len(ids) != file.config.default_vocab_size or "<s>" not in controls:
        raise _damaged("tokens are missing or repeated")
    split = {
        "type": "Split",
        "pattern": {"Regex": file.config.pattern},
        "behavior": "Removed",
        "invert": True,
    }
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [AddedToken(ids[token], token, special=True) for token in controls],
        "normalizer": None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [ids["<s>"]], "tokens": ["<s>"]}},
        },
        "decoder": _BYTE_LEVEL,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": ids, "merges": _merges(words)},
    }
    roles = {role: token for role, token in _ROLES.items() if token in controls}
    # Mistral's tokenizer never makes a control token out of text.
    config = {**roles, "split_special_tokens": True, "padding_side": "left"}
    files = {TOKENIZER: msgspec.json.encode(tokenizer), CONFIG: msgspec.json.encode(config)}
    return files, Tekken(file.config.version, file.model_settings_builder)


def _controls(file: _File) -> list[str]:
    if file.special_tokens is None and int(file.config.version[1:]) > 7:
        raise _damaged("it has no special_tokens")
    if any(token.rank != rank for rank, token in enumerate(file.special_tokens or ())):
        raise _damaged("its special tokens are out of order")
    named = [token.token_str for token in file.special_tokens or ()] or _FIRST_CONTROLS
    return [
        *named,
        *(f"<SPECIAL_{rank}>" for rank in range(len(named), file.config.default_num_special_tokens)),
    ]


def _words(file: _File) -> list[str]:
    """The file has more than the model uses."""
    used = file.vocab[: file.config.default_vocab_size - file.config.default_num_special_tokens]
    if any(word.rank != rank for rank, word in enumerate(used)):
        raise _damaged("its vocabulary is out of order")
    if [word.token_bytes for word in used[:256]] != [bytes([byte]) for byte in range(256)]:
        raise _damaged("its vocabulary does not start with the 256 bytes")
    return [bytes_to_token(word.token_bytes) for word in used]


def _merges(words: list[str]) -> list[tuple[str, str]]:
    """tiktoken joins the neighbours that make the token of lowest rank, however that token is split.

    The order among one token's splits is of no account: its bytes always merge alike, so only one occurs.
    """
    known = set(words)
    return [
        (word[:cut], word[cut:])
        for word in words
        for cut in range(1, len(word))
        if word[:cut] in known and word[cut:] in known
    ]


def _damaged(reason: object) -> StartupError:
    return StartupError(f"{TEKKEN} is not a Tekken tokenizer ({reason}); download it again")
