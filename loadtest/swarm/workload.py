"""The requests of a test, made with their right answers before the clock starts."""

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.photographs import chat_about, photograph
from loadtest.cases import Cases
from loadtest.swarm.agents import Agents
from loadtest.swarm.conversations import Conversations, Messages
from tokend.errors import StartupError
from tokend.text.synth import read_corpus
from tokend.text.synth.agents import AgentApi
from tokend_client.requests import Api

# The kinds of work that are chats, and the API whose body each sends to Render.
_APIS: dict[str, Api | None] = {
    "agent": None,
    "render": "chat",
    "messages": "messages",
    "responses": "responses",
    "images": "chat",
}
# Coding agents, with tools, and their APIs.
_CODERS: dict[str, AgentApi] = {"coder": "chat", "coder-messages": "messages", "coder-responses": "responses"}
# How often each kind of work comes up in a scenario.
SCENARIOS = {
    **{kind: {kind: 1} for kind in ("short", "long", "stream", *_APIS, *_CODERS)},
    "mix": {"short": 70, "long": 5, "agent": 20, "stream": 5},
}


@dataclass(frozen=True)
class Settings:
    """Each field is a flag."""

    scenario: str
    source: str
    corpus: str
    seed: int
    prompts: int
    long_prompts: int
    short_tokens: int
    long_tokens: int
    agent_tokens: int
    agent_turns: int
    agent_turn_tokens: int
    coder_bytes: int
    history: str
    images: int
    stream_tokens: int


class Workload:
    def __init__(self, settings: Settings) -> None:
        corpus = read_corpus(Path(settings.corpus) if settings.corpus else None)
        cases = Cases(settings.source, corpus, settings.seed)
        self.weights = SCENARIOS[settings.scenario]
        if "short" in self.weights:
            self.short = itertools.cycle(cases.texts(settings.prompts, settings.short_tokens))
        if "long" in self.weights:
            self.long = itertools.cycle(cases.texts(settings.long_prompts, settings.long_tokens))
        if "stream" in self.weights:
            self.streams = itertools.cycle(cases.streams(settings.prompts, settings.stream_tokens))
        self.conversations: dict[str, Conversations | Agents] = {}
        for kind in self.weights.keys() & _APIS.keys():
            known = _photo_chats(cases, settings) if kind == "images" else _agent_chats(cases, settings)
            self.conversations[kind] = Conversations(cases, _APIS[kind], known, settings.history == "fresh")
        for kind in self.weights.keys() & _CODERS.keys():
            self.conversations[kind] = Agents(
                cases, _CODERS[kind], corpus, settings.seed, settings.coder_bytes, settings.history == "fresh"
            )


def _agent_chats(cases: Cases, settings: Settings) -> list[list[Messages]]:
    count, turns = -(-settings.prompts // settings.agent_turns), settings.agent_turns
    conversations = cases.conversations(count, settings.agent_tokens, turns, settings.agent_turn_tokens)
    return [[turn.messages for turn in conversation] for conversation in conversations]


def _photo_chats(cases: Cases, settings: Settings) -> list[list[Messages]]:
    """The server keeps nothing of an image, so the same few will do."""
    if isinstance(why := cases.model.image_family, str):
        raise StartupError(f"--scenario images needs a --source whose images are served, but {why}")
    random = np.random.default_rng(abs(settings.seed))
    urls = [photograph(random) for _ in range(settings.images)]
    return [[chat_about(urls, case.text)] for case in cases.texts(settings.prompts, settings.short_tokens)]


prepare = functools.lru_cache(maxsize=1)(Workload)
