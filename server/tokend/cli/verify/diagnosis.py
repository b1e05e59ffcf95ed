"""Finds where two lists of ids part, and guesses why."""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tokend.cli.verify.probes import Probe

CONTEXT_TOKENS = 4

CAUSES = {
    "BOS": "the sides start with different numbers of BOS tokens; compare add_bos_token in "
    "tokenizer_config.json with the post-processor in tokenizer.json, and see whether the template adds one",
    "EOS": "one side ends with a special token that the other leaves out; compare add_eos_token in "
    "tokenizer_config.json with the post-processor in tokenizer.json",
    "leading space": "one side adds a space at the start of the text or after a special token; check "
    "that tokend runs without --no-like-transformers, and the engine with its default --tokenizer-mode",
    "truncation": "one side drops part of the prompt; look for a length limit in the engine",
    "template": "the sides render different text; give both the same --chat-template, "
    "--default-chat-template-kwargs and --chat-template-content-format",
    "tools": "the sides render different text for a chat with tools; check the template, and the "
    "engine's --exclude-tools-when-tool-choice-none",
    "normalization": "one side changes the text's Unicode form, case or white space; compare the normalizers",
    "special tokens": "one side reads a special token's text as that token, and the other as plain text; "
    "check --escape-content, and the added tokens of both sides",
    "splitting": "the same text is cut into other tokens; compare pre-tokenizers, merges and added tokens",
    "vocabulary": "the engine's ids spell other text in tokend's vocabulary; serve the engine's own model "
    "and revision",
}


@dataclass(frozen=True)
class KnownIds:
    """What tokend knows of its ids."""

    size: int
    bos: int | None
    special: frozenset[int]
    # Keeps special tokens and leading spaces.
    spell: Callable[[Sequence[int]], str]
    # From the model's info: why an engine's ids may differ.
    warnings: Sequence[str] = ()

    def knows(self, token_id: int) -> bool:
        return 0 <= token_id < self.size


def first_difference(ours: Sequence[Any], theirs: Sequence[Any]) -> int:
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(ours), len(theirs)))


def context(ids: list[int], position: int, vocabulary: KnownIds) -> list[dict[str, Any]]:
    start = max(0, position - CONTEXT_TOKENS)
    return [
        {"position": at, "id": each, "text": vocabulary.spell([each]) if vocabulary.knows(each) else None}
        for at, each in enumerate(ids[start : position + CONTEXT_TOKENS + 1], start)
    ]


def likely_cause(probe: Probe, ours: list[int], theirs: list[int], vocabulary: KnownIds) -> str:
    """A key of CAUSES."""
    if not all(map(vocabulary.knows, theirs)):
        return "vocabulary"
    at = first_difference(ours, theirs)
    our_text, their_text = vocabulary.spell(ours), vocabulary.spell(theirs)
    shorter, longer = sorted((ours, theirs), key=len)
    if _has_other_words(probe, our_text, their_text) and not _is_part(shorter, longer, at):
        return "vocabulary"
    if _leading(ours, vocabulary.bos) != _leading(theirs, vocabulary.bos):
        return "BOS"
    if our_text == their_text:
        differing = {*ours[at : at + 1], *theirs[at : at + 1]}
        return "special tokens" if differing & vocabulary.special else "splitting"
    if not probe.is_chat and at == len(shorter) and vocabulary.special.issuperset(longer[at:]):
        return "EOS"
    if _differ_by_a_leading_space(ours[:at], our_text, their_text, vocabulary):
        return "leading space"
    if probe.is_chat:
        return "tools" if probe.request.get("tools") else "template"
    if _folded(our_text) == _folded(their_text):
        return "normalization"
    return "truncation" if _is_part(shorter, longer, at) else "vocabulary"


def _leading(ids: list[int], token_id: int | None) -> int:
    return len(list(takewhile(lambda each: each == token_id, ids)))


def _is_part(shorter: list[int], longer: list[int], at: int) -> bool:
    """Whether one stretch, cut from `longer` at `at`, leaves `shorter`."""
    return shorter[at:] == longer[at + len(longer) - len(shorter) :]


def _has_other_words(probe: Probe, our_text: str, their_text: str) -> bool:
    """Whether the engine's text has none of the strings that the caller wrote and tokend's has."""
    messages = probe.request.get("messages") or [{"content": probe.request.get("prompt")}]
    written = [_folded(each["content"]) for each in messages if isinstance(each.get("content"), str)]
    ours, theirs = _folded(our_text), _folded(their_text)
    kept = [text for text in written if text and text in ours]
    return bool(kept) and not any(text in theirs for text in kept)


def _differ_by_a_leading_space(shared: list[int], ours: str, theirs: str, vocabulary: KnownIds) -> bool:
    start = max((at + 1 for at, each in enumerate(shared) if each in vocabulary.special), default=0)
    offset = len(vocabulary.spell(shared[:start]))
    rests = ours[offset:], theirs[offset:]
    our_spaces, their_spaces = (len(rest) - len(rest.lstrip(" ")) for rest in rests)
    return abs(our_spaces - their_spaces) == 1 and rests[0][our_spaces:][:1] == rests[1][their_spaces:][:1]


def _folded(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text).casefold()
    return "".join(each for each in letters if not (each.isspace() or unicodedata.combining(each)))
