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
class Recipe:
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
    def __init__(self, recipe: Recipe) -> None:
        cases = Cases(recipe.source, read_corpus(Path(recipe.corpus)) if recipe.corpus else None, recipe.seed)
        self.weights = SCENARIOS[recipe.scenario]
        if "short" in self.weights:
            self.short = itertools.cycle(cases.texts(recipe.prompts, recipe.short_tokens))
        if "long" in self.weights:
            self.long = itertools.cycle(cases.texts(recipe.long_prompts, recipe.long_tokens))
        if "stream" in self.weights:
            self.streams = itertools.cycle(cases.streams(recipe.prompts, recipe.stream_tokens))
        if "agent" in self.weights:
            count, turns = -(-recipe.prompts // recipe.agent_turns), recipe.agent_turns
            self.conversations = _cycle_with_a_warning(
                cases.conversations(count, recipe.agent_tokens, turns, recipe.agent_turn_tokens)
            )


def _cycle_with_a_warning(conversations: list[list[ChatCase]]) -> Iterator[list[ChatCase]]:
    yield from conversations
    logger.warning(
        "Conversations now repeat, so the server's history cache has all their turns; raise --prompts"
    )
    yield from itertools.cycle(conversations)


prepare = functools.lru_cache(maxsize=1)(Workload)
