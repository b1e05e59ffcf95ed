"""Endless conversations that the server has not seen, made from a few whose answers are known.

Every message ends with a stamp of a few words, which is drawn anew for each conversation. Its ids replace
those of the blank stamp in the known answer, so the load generator need encode nothing during the run.
"""

import itertools
import random
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from loadtest.cases import Cases
from tokend.text.synth import read_corpus
from tokend_client import Client, Encoding
from tokend_client.requests import Api

Messages = list[dict[str, Any]]

_STAMP_WORDS = 5
# It keeps the stamp's words from merging with the end of the message.
_ANCHOR = " a"
_BLANK = " the" * _STAMP_WORDS


@dataclass(frozen=True)
class Turn:
    cases: Cases
    # For Render; with none, the turn goes to EncodeChat.
    api: Api | None
    messages: Messages
    ids: bytes

    def send(self, client: Client) -> Encoding:
        if self.api is None:
            return client.encode_chat(self.messages)
        return client.render(_body(self.api, self.messages), self.api)

    def matches(self, reply: Encoding) -> bool:
        """A tokenizer may merge across a stamp's words, so a difference is judged by encoding the turn."""
        ids = reply.buffer.tobytes()
        return ids == self.ids or ids == _answer(self.cases, self.api, self.messages)


class Conversations:
    def __init__(
        self, cases: Cases, api: Api | None, known: Sequence[Sequence[Messages]], fresh: bool
    ) -> None:
        self._cases, self._api, self._fresh = cases, api, fresh
        self._known = itertools.cycle(
            [
                [(turn, _answer(cases, api, _stamped(turn, _BLANK))) for turn in conversation]
                for conversation in known
            ]
        )
        self._blank_ids = self._ids_of(_BLANK)
        words = {word: self._ids_of(word) for word in sorted(set(re.findall(" [a-z]+", read_corpus())))}
        self._words = sorted(words.items(), key=lambda item: len(item[1]))[:100]

    def turns(self) -> Iterator[Turn]:
        """One user's, a conversation after another."""
        for conversation in self._known:
            stamp, stamp_ids = _BLANK, self._blank_ids
            if self._fresh:
                # Not seeded: the server may remember an earlier run.
                words, ids = zip(*random.choices(self._words, k=_STAMP_WORDS), strict=True)
                stamp, stamp_ids = "".join(words), b"".join(ids)
            for messages, answer in conversation:
                answer = answer.replace(self._blank_ids, stamp_ids)
                yield Turn(self._cases, self._api, _stamped(messages, stamp), answer)

    def _ids_of(self, words: str) -> bytes:
        before, both = (self._cases.encode(text, False) for text in (_ANCHOR, _ANCHOR + words))
        return array("I", both[len(before) :]).tobytes()


def _stamped(messages: Messages, stamp: str) -> Messages:
    def with_stamp(content: str | list[Any]) -> str | list[Any]:
        if isinstance(content, str):
            return content + _ANCHOR + stamp
        return [*content[:-1], content[-1] | {"text": with_stamp(content[-1]["text"])}]

    return [message | {"content": with_stamp(message["content"])} for message in messages]


def _body(api: Api, messages: Messages) -> bytes:
    if api == "responses":
        return orjson.dumps({"input": messages})
    if api == "messages" and messages[0]["role"] == "system":
        return orjson.dumps({"system": messages[0]["content"], "messages": messages[1:], "max_tokens": 1})
    return orjson.dumps({"messages": messages, "max_tokens": 1})


def _answer(cases: Cases, api: Api | None, messages: Messages) -> bytes:
    return cases.chat(messages).ids if api is None else cases.rendered(_body(api, messages), api)
