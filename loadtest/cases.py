"""Synthetic requests, each with the answer that Hugging Face `tokenizers` gives."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tokenizers

from tokend.errors import RequestError, StartupError
from tokend.scheduling.limits import Limits
from tokend.text.loading import load_model
from tokend.text.loading.sources import Source, read_files
from tokend.text.prompts.apis.requests import PARSERS, EncodeChat, Request
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.spec import CONFIG, TOKENIZER
from tokend.text.synth import Generator, Plan, read_corpus
from tokend_client import Encoding

# Most vocabularies split these into bytes, so a stream has to carry part of a character between steps.
_RARE_CHARACTERS = " 𝔘€🦩 "
_TOKEN_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")


@dataclass(frozen=True)
class TextCase:
    text: str
    ids: bytes

    def matches(self, reply: Encoding) -> bool:
        return reply.buffer.tobytes() == self.ids


@dataclass(frozen=True)
class ChatCase:
    messages: list[dict[str, str]]
    ids: bytes

    def matches(self, reply: Encoding) -> bool:
        return reply.buffer.tobytes() == self.ids


@dataclass(frozen=True)
class StreamCase:
    prompt: list[int]
    generated: list[int]
    text: str


class Cases:
    """The ids and the decoded text come from the library itself. Chats are rendered by tokend's code."""

    def __init__(self, source: str, corpus: str | None = None, seed: int = 0) -> None:
        self.model = load_model(source, "library")
        self._corpus, self._seed = corpus or read_corpus(), seed
        files = read_files(Source.parse(source).location)
        tokenizer = tokenizers.Tokenizer.from_str(files[TOKENIZER].decode())
        tokenizer.truncation = tokenizer.padding = None
        listed = json.loads(files.get(CONFIG, b"{}")).get("added_tokens_decoder") or {}
        tokenizer.add_tokens([_added_token(listed[number]) for number in sorted(listed, key=int)])
        self._library = tokenizer.compile()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._library.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._library.decode(ids, True)

    def text(self, text: str) -> TextCase:
        return TextCase(text, array("I", self.encode(text)).tobytes())

    def chat(self, messages: list[dict[str, str]]) -> ChatCase:
        prompt = self._renderer.render(EncodeChat(messages=messages))
        return ChatCase(messages, array("I", self.encode(prompt, False)).tobytes())

    def rendered(self, body: bytes, api: str) -> bytes:
        """The ids of a whole request, from the library's backend."""
        parsed = PARSERS[api](body, Limits())
        [result] = self._renderer.encode([Request(parsed)], self._renderer.options(parsed))
        if isinstance(result, RequestError):
            raise StartupError(str(result))
        return (result[0] if isinstance(result, list) else result).ids

    def texts(self, count: int, tokens: int) -> list[TextCase]:
        return [self.text(item.prompt) for item in self._generate(count=count, tokens=tokens)]

    def texts_of_size(self, count: int, characters: int) -> list[TextCase]:
        """Where the size matters more than the number of ids."""
        return [self.text(f"{number} {self.prose(characters)}"[:characters]) for number in range(count)]

    def prose(self, characters: int) -> str:
        return (self._corpus * (characters // len(self._corpus) + 1))[:characters]

    def conversations(self, count: int, tokens: int, turns: int, turn_tokens: int) -> list[list[ChatCase]]:
        if not self.model.chat_templates:
            raise StartupError(
                f"{self.model.name} has no chat template; choose another, or a scenario without chats"
            )
        growth = turn_tokens if turns > 1 else None
        items = self._generate(count=count, tokens=tokens, chat=True, turns=turns, turn_tokens=growth)
        chats = [self.chat(item.messages or []) for item in items]
        return [chats[start : start + turns] for start in range(0, len(chats), turns)]

    def streams(self, count: int, tokens: int) -> list[StreamCase]:
        """Each has a short prompt, and about `tokens` generated ids."""
        cases = []
        for item in self._generate(count=count, tokens=max(tokens, 16)):
            middle = len(item.prompt) // 2
            prompt = self.encode("Once upon a time")
            generated = self.encode(item.prompt[:middle] + _RARE_CHARACTERS + item.prompt[middle:], False)
            text = self.decode(prompt + generated).removeprefix(self.decode(prompt))
            cases.append(StreamCase(prompt, generated, text))
        return cases

    @cached_property
    def _renderer(self) -> ChatEncoder:
        return ChatEncoder(self.model)

    def _generate(self, **plan: Any) -> Generator:
        return Generator(self.model, Plan(seed=self._seed, **plan), self._corpus)


def _added_token(entry: dict[str, Any]) -> tokenizers.AddedToken:
    flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return tokenizers.AddedToken(entry["content"], **flags)
