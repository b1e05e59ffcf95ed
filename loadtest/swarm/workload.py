"""The requests of a test, made with their right answers before the clock starts."""

import functools
import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from loadtest.cases import Cases, ChatCase
from tokend.text.synth import read_corpus

logger = logging.getLogger(__name__)

# How often each kind of work comes up in a scenario.
SCENARIOS = {
    "short": {"short": 1},
    "long": {"long": 1},
    "agent": {"agent": 1},
    "stream": {"stream": 1},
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
    stream_tokens: int


class Workload:
    def __init__(self, settings: Settings) -> None:
        cases = Cases(
            settings.source, read_corpus(Path(settings.corpus)) if settings.corpus else None, settings.seed
        )
        self.weights = SCENARIOS[settings.scenario]
        if "short" in self.weights:
            self.short = itertools.cycle(cases.texts(settings.prompts, settings.short_tokens))
        if "long" in self.weights:
            self.long = itertools.cycle(cases.texts(settings.long_prompts, settings.long_tokens))
        if "stream" in self.weights:
            self.streams = itertools.cycle(cases.streams(settings.prompts, settings.stream_tokens))
        if "agent" in self.weights:
            count, turns = -(-settings.prompts // settings.agent_turns), settings.agent_turns
            self.conversations = _cycle_with_a_warning(
                cases.conversations(count, settings.agent_tokens, turns, settings.agent_turn_tokens)
            )


def _cycle_with_a_warning(conversations: list[list[ChatCase]]) -> Iterator[list[ChatCase]]:
    yield from conversations
    logger.warning(
        "Conversations now repeat, so the server's history cache has all their turns; raise --prompts"
    )
    yield from itertools.cycle(conversations)


prepare = functools.lru_cache(maxsize=1)(Workload)
