"""Coding agents that resend their whole history, tool calls included, at every step."""

import itertools
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import orjson

from loadtest.cases import Cases
from tokend.text.synth.agents import AgentApi, AgentChat, writer_of
from tokend_client import Client, Encoding


@dataclass(frozen=True)
class AgentStep:
    api: AgentApi
    body: bytes
    ids: bytes

    def send(self, client: Client) -> Encoding:
        return client.render(self.body, self.api)

    def matches(self, reply: Encoding) -> bool:
        return reply.buffer.tobytes() == self.ids


class Agents:
    def __init__(self, cases: Cases, api: AgentApi, corpus: str, seed: int, size: int, fresh: bool) -> None:
        bodies = map(orjson.dumps, AgentChat(writer_of(corpus, seed), seed, size).bodies(api))
        self._steps = [AgentStep(api, body, cases.rendered(body, api)) for body in bodies]
        self._fresh = fresh

    def turns(self) -> Iterator[AgentStep]:
        """One user's. A salt of its own makes each pass a conversation that the server cannot reuse."""
        for _ in itertools.count():
            salt = b',"cache_salt":"%b"}' % secrets.token_hex(8).encode() if self._fresh else b"}"
            for step in self._steps:
                yield AgentStep(step.api, step.body[:-1] + salt, step.ids)
