"""Compares tokend with vLLM's own tokenizer, and says which calls of it tokend answers exactly."""

import contextlib
import functools
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from tokend_client.client import Client
from tokend_client.errors import InvalidArgument
from tokend_client.vocabulary import fetch_tokens
from tokend_vllm.log import vllm_tokenizes

# The keyword arguments of a call of a `transformers` tokenizer.
Arguments = Mapping[str, Any]

_KNOWN_ARGUMENTS = {"add_special_tokens", "truncation", "max_length"}
_KNOWN_ARGUMENTS |= {"return_offsets_mapping", "return_special_tokens_mask"}
_ASCII = bytes(range(128))
_PROBES = [
    "",
    "Hello, world! It's 2048; DON'T pay $1,234,567.89 (or 0.5%).",
    " one leading space,  two,   three\tand a tab ",
    "Steps:\n\n1. Go\r\n2. Stop\n\n\n   \n",
    "def f(x):\n    return {'a': x**2}  # ok\n\t\t</div>\n" + " " * 40 + "=" * 40,
    "Grüße aus Köln, İstanbul, ΣΊΣΥΦΟΣ, Привет, مرحبا, नमस्ते, สวัสดี",
    "日本語のテキスト、中文文本。한국어 ｆｕｌｌ ﬁ ①",
    "e\u0301 a\u0323\u0307 \u00a0\u2009\u200b\u3000 ▁x \x00\x7f\ufffd",
    "🙂 👩\u200d👩\u200d👧 🦜 𠮷",
]
_SAMPLED_IDS = 4096
_PROBE_PIECES = 256
# Each is a search through every prompt.
_MAX_LOCAL_TOKENS = 64
# Normalizers and pre-tokenizers that consult no Unicode table, unless they hold a regular expression.
_TABLE_FREE = {"Sequence", "Replace", "Prepend", "Split", "Metaspace"}


class Mismatch(Exception):
    """The message says how the two tokenizers differ."""


@dataclass(frozen=True)
class Agreement:
    truncation_side: str = "left"
    split_special_tokens: bool = False
    # How many ids the post-processor puts before a text, and after it.
    prefix: int = 0
    suffix: int = 0
    # A prompt that holds one of these stays local.
    local_tokens: tuple[str, ...] = ()
    # tokend's Unicode tables are newer than vLLM's, so they differ on recent characters.
    uses_unicode_tables: bool = True
    has_offsets: bool = True
    # If not, it covers only whole chats.
    has_texts: bool = True

    def encode(
        self, client: Client, text: str, arguments: Arguments, timeout: float | None = None
    ) -> dict[str, Any] | None:
        """What `tokenizer(text, **arguments)` gives, or None where tokend might give anything else."""
        limit = arguments.get("max_length") if arguments.get("truncation") else None
        wants_offsets, special = arguments.get("return_offsets_mapping"), arguments.get("add_special_tokens")
        if reason := self._objection(text, arguments, limit):
            vllm_tokenizes(reason)
            return None
        options: dict[str, Any] = {
            "max_tokens": limit,
            "truncation_side": self.truncation_side,
            "split_special_tokens": self.split_special_tokens,
            "offsets": "chars" if wants_offsets else None,
        }
        try:
            encoding = client.encode(text, special is not False, timeout=timeout, **options)
        except InvalidArgument:
            vllm_tokenizes("that tokend refuses: over a limit, not Unicode, or without exact offsets")
            return None
        # `tokenizers` trims the first offset by another rule, and does so after it has truncated.
        if wants_offsets and encoding.truncated and self.truncation_side == "left":
            vllm_tokenizes("that are truncated on the left and need offsets")
            return None
        result: dict[str, Any] = {"input_ids": encoding.ids}
        if wants_offsets:
            result["offset_mapping"] = encoding.offsets
        if arguments.get("return_special_tokens_mask"):
            before, after = (0, 0) if special is False else (self.prefix, self.suffix)
            result["special_tokens_mask"] = (
                [1] * before + [0] * (len(encoding) - before - after) + [1] * after
            )
        return result

    def covers(self, text: str) -> bool:
        if any(token in text for token in self.local_tokens):
            return False
        if not self.uses_unicode_tables or text.isascii():
            return True
        # Dropping the ASCII first is ten times as quick as a set of the whole text.
        others = text.encode(errors="replace").translate(None, _ASCII).decode()
        return not any(map(_is_recent, set(others)))

    def _objection(self, text: str, arguments: Arguments, limit: int | None) -> str | None:
        if not self.has_texts:
            return "for Mistral's tokenizer; only whole chats can go to tokend"
        if not arguments.keys() <= _KNOWN_ARGUMENTS:
            return "that come with an unknown argument"
        if arguments.get("truncation") is not False and (limit or 0) <= self.prefix + self.suffix:
            return "that are truncated to nothing but special tokens"
        if arguments.get("return_offsets_mapping") and not self.has_offsets:
            return "that need offsets, since tokend's differ for this model"
        if not self.covers(text):
            return "with a token that only vLLM adds, or a recent Unicode character"
        return None


def compare(tokenizer: Any, client: Client, attributes: Mapping[str, Any]) -> Agreement:
    """Raises Mismatch unless they have one vocabulary, and give the same ids for every probe."""
    tokens = fetch_tokens(client)
    if getattr(tokenizer, "IS_MISTRAL_TOKENIZER", False):
        return _compare_mistral(tokenizer, client, len(tokens))
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise Mismatch(f"vLLM's {type(tokenizer).__name__} does not run a tokenizer.json")
    agreement = Agreement(
        tokenizer.truncation_side,
        bool(tokenizer.split_special_tokens),
        len(attributes["prefix_ids"]),
        len(attributes["suffix_ids"]),
        _compare_vocabularies(tokenizer, tokens, attributes["added_tokens"]),
        _uses_unicode_tables(tokenizer.backend_tokenizer),
    )
    whole = {"add_special_tokens": False, "truncation": False, "return_special_tokens_mask": True}
    special = whole | {"add_special_tokens": True}
    cut = special | {"truncation": True, "max_length": agreement.prefix + agreement.suffix + 3}
    texts = list(filter(agreement.covers, _PROBES))
    calls = [(text, arguments) for text in texts for arguments in (whole, special, cut)]
    calls += [(text, whole) for text in _vocabulary_probes(tokenizer, len(tokens), agreement)]
    for text, arguments in calls:
        if (remote := agreement.encode(client, text, arguments)) is not None:
            local = tokenizer(text, **arguments)
            _compare_ids(tokenizer, remote["input_ids"], local["input_ids"])
            if remote["special_tokens_mask"] != local["special_tokens_mask"]:
                raise Mismatch("on a probe, they mark different ids as added")
    for text in texts:
        with contextlib.suppress(InvalidArgument):
            offsets = client.encode(text, False, offsets="chars").offsets
            if offsets != tokenizer(text, **whole, return_offsets_mapping=True)["offset_mapping"]:
                return replace(agreement, has_offsets=False)
    return agreement


def _compare_mistral(tokenizer: Any, client: Client, size: int) -> Agreement:
    """The two spell tokens differently, so this compares their text. Chats' probes compare the rest."""
    if size != len(tokenizer):
        raise Mismatch(f"there are {size} tokens in tokend, and {len(tokenizer)} in vLLM")
    for start in range(0, size, _SAMPLED_IDS):
        ids = list(range(start, min(start + _SAMPLED_IDS, size)))
        if client.decode(ids) != tokenizer.decode(ids, skip_special_tokens=True):
            raise Mismatch(f"some ids from {ids[0]} to {ids[-1]} have another text in tokend")
    return Agreement(has_texts=False)


def _compare_vocabularies(
    tokenizer: Any, tokens: list[str], remote_added: Mapping[str, int]
) -> tuple[str, ...]:
    """Gives the tokens that keep a prompt local."""
    vocabulary, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    for token_id, token in enumerate(tokens):
        if token and vocabulary.get(token) != token_id:
            raise Mismatch(
                f"{token!r} is id {token_id} in tokend, and {vocabulary.get(token, 'absent')} in vLLM"
            )
    if extra := remote_added.keys() - {token.content for token in added.values()}:
        raise Mismatch(f"{min(extra)!r} is an added token only in tokend")
    # vLLM and its multimodal processors add a few of their own.
    own = [token for token in added.values() if token.content not in remote_added]
    if len(own) > _MAX_LOCAL_TOKENS or any(token.normalized for token in own):
        raise Mismatch(f"vLLM has {len(own)} added tokens that tokend lacks, such as {own[0].content!r}")
    if absent := vocabulary.keys() - {*tokens, *(token.content for token in own)}:
        raise Mismatch(f"{min(absent)!r} is a token only in vLLM")
    # In tokend, a token that strips white space also swallows the added tokens in it.
    if any(token.content[:1].isspace() for token in added.values()):
        own += [token for token in added.values() if token.rstrip]
    return tuple(token.content for token in own)


def _vocabulary_probes(tokenizer: Any, size: int, agreement: Agreement) -> Iterator[str]:
    """Every added token among spaces and letters, and an even sample of the other tokens."""
    pieces = [f"a {token} b{token}{token}\n" for token in tokenizer.get_added_vocab()]
    pieces += tokenizer.batch_decode([[each] for each in range(0, size, size // _SAMPLED_IDS + 1)])
    pieces = list(filter(agreement.covers, pieces))
    for start in range(0, len(pieces), _PROBE_PIECES):
        yield "".join(pieces[start : start + _PROBE_PIECES])


def _compare_ids(tokenizer: Any, remote: list[int], local: list[int]) -> None:
    if remote != local:
        first = next(at for at, (one, other) in enumerate(zip_longest(remote, local)) if one != other)
        start = max(first - 2, 0)
        theirs, ours = (tokenizer.convert_ids_to_tokens(ids[start : start + 6]) for ids in (remote, local))
        raise Mismatch(f"on a probe, tokend gives {theirs} where vLLM gives {ours}")


def _uses_unicode_tables(backend: Any) -> bool:
    if not type(backend).__module__.startswith("tokenizers"):  # VLLM_USE_FASTOKENS hides the pipeline.
        return True
    steps = [step for step in (backend.normalizer, backend.pre_tokenizer) if step is not None]
    pipeline = json.dumps([json.loads(step.__getstate__()) for step in steps])
    return '"Regex"' in pipeline or not set(re.findall(r'"type": "(\w+)"', pipeline)) <= _TABLE_FREE


@functools.lru_cache(maxsize=1 << 15)
def _is_recent(character: str) -> bool:
    """Newer than Unicode 3.2, the one old table that Python has. Emoji and currency signs are harmless."""
    is_plain_symbol = unicodedata.category(character) in ("So", "Sk", "Sc") and not unicodedata.decomposition(
        character
    )
    return unicodedata.ucd_3_2_0.category(character) == "Cn" and not is_plain_symbol
