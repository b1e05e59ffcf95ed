"""Seeded requests for each API. Most are well formed, since only what vLLM answers can be compared."""

from random import Random

from conformance.cases import anthropic, openai, responses
from conformance.cases.values import Case, weighted

__all__ = ["Case", "any_chat", "any_request"]


def any_chat(random: Random) -> Case:
    makers = {openai.chat: 9, openai.tokenize_chat: 1, anthropic.messages: 5, responses.responses: 5}
    return weighted(random, makers)(random)


def any_request(random: Random) -> Case:
    return weighted(random, {any_chat: 20, openai.completions: 2})(random)
