"""Chats: a fresh one over HTTP, and a long one that grows by a turn."""

import contextlib
from statistics import median
from typing import Any

from loadtest.bench import callers
from loadtest.bench.contenders import TOKEND, VLLM
from loadtest.bench.lab import Lab
from loadtest.bench.report import Section, Target, ratio, table
from loadtest.bench.texts import KB, Fresh
from loadtest.bench.turns import Contender, in_turns, timed
from tokend_client import Client

_TURN, _WARM, _TIMED = 2 * KB, 10, 40
_CACHED, _UNCACHED = "tokend over gRPC (**cache hits**)", "tokend over gRPC, cache off"
Chat = list[dict[str, str]]


def measure(lab: Lab) -> Section:
    fresh = Fresh()
    chats = [_chat(fresh.take(_TURN, 64)) for _ in range(_WARM + _TIMED)]
    requests = [callers.http_request(callers.CHAT, messages=chat) for chat in chats]
    history = _chat(fresh.take(_TURN, 256 + _WARM + _TIMED))
    resent = [history[: 257 + turn] for turn in range(_WARM + _TIMED)]

    with contextlib.ExitStack() as stack:
        cached, uncached = (
            stack.enter_context(lab.tokend(*flags)) for flags in ([], ["--chat-cache-bytes=0"])
        )
        addresses = {TOKEND: cached.http} | (
            {VLLM: stack.enter_context(lab.vllm()).address} if lab.vllm_rs else {}
        )
        http = {
            name: stack.enter_context(callers.http_caller(address)) for name, address in addresses.items()
        }
        new_ms = _medians(
            {name: timed(exchange, callers.rendered_ids) for name, exchange in http.items()}, requests
        )

        grown = {
            _CACHED: _over_grpc(stack.enter_context(cached.client())),
            _UNCACHED: _over_grpc(stack.enter_context(uncached.client())),
        }
        if VLLM in http:
            grown[VLLM] = timed(
                lambda chat: callers.rendered_ids(
                    http[VLLM](callers.http_request(callers.CHAT, messages=chat))
                )
            )
        grown_ms = _medians(grown, resent)

    markdown = f"""
## Chat

Median milliseconds, with turns of 2 KB. A fresh 128 KB chat on `{callers.CHAT}`, from the request's bytes
to the reply's:

{table(["", "ms"], [[name, ms] for name, ms in new_ms.items()])}

A 512 KB conversation sent again with one new turn, from the messages to the ids:

{table(["", "ms"], [[name, ms] for name, ms in grown_ms.items()])}

The cache saves the encoding, which under the kernel is the smaller part. The whole conversation still
travels, is parsed and rendered, and its ids travel back.
"""
    targets = [
        Target(
            "Fresh 128 KB chat over HTTP, against `vllm-rs render`",
            ratio(new_ms.get(VLLM), new_ms[TOKEND]),
            2.5,
        ),
        Target("Resent 512 KB chat, against the cache off", grown_ms[_UNCACHED] / grown_ms[_CACHED], 2),
        Target(
            "Resent 512 KB chat, against `vllm-rs render`", ratio(grown_ms.get(VLLM), grown_ms[_CACHED]), 10
        ),
    ]
    return Section(markdown, targets)


def _chat(turns: list[str]) -> Chat:
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def _over_grpc(client: Client) -> Contender:
    return timed(lambda chat: client.encode_chat(chat).buffer)


def _medians(contenders: dict[str, Contender], inputs: list[Any]) -> dict[str, float]:
    seconds = in_turns(contenders, inputs[:_WARM], inputs[_WARM:], 8)
    return {name: 1000 * median(times) for name, times in seconds.items()}
