"""Chats: a fresh one over HTTP, and a long one that grows by a turn."""

from collections.abc import Callable, Iterable
from statistics import median
from typing import Any

from loadtest.bench import callers
from loadtest.bench.contenders import TOKEND, VLLM
from loadtest.bench.lab import Lab
from loadtest.bench.report import Section, Target, ratio, require_same_ids, table
from loadtest.bench.texts import KB, Fresh, digest

_TURN, _WARM, _TIMED = 2 * KB, 10, 40
_CACHED, _UNCACHED = "tokend over gRPC (**cache hits**)", "tokend over gRPC, cache off"
Chat = list[dict[str, str]]


def measure(lab: Lab) -> Section:
    fresh = Fresh()
    chats = [_chat(fresh.take(_TURN, 64)) for _ in range(_WARM + _TIMED)]
    requests = [callers.http_request(callers.CHAT, messages=chat) for chat in chats]
    history = _chat(fresh.take(_TURN, 256 + _WARM + _TIMED))
    resent = [history[: 257 + turn] for turn in range(_WARM + _TIMED)]

    new, grown = {}, {}
    for name, flags in ((_CACHED, []), (_UNCACHED, ["--chat-cache-bytes=0"])):
        with (
            lab.tokend(*flags) as server,
            server.client() as client,
            callers.http_caller(server.http) as exchange,
        ):
            if name == _CACHED:
                new[TOKEND] = _time(exchange, requests, callers.rendered_ids)
            grown[name] = _time(lambda chat: client.encode_chat(chat).buffer, resent, list)
    if lab.vllm_rs:
        with lab.vllm() as peer, callers.http_caller(peer.address) as exchange:
            new[VLLM] = _time(exchange, requests, callers.rendered_ids)
            grown[VLLM] = _time(
                lambda chat: callers.rendered_ids(
                    exchange(callers.http_request(callers.CHAT, messages=chat))
                ),
                resent,
                list,
            )
    for runs in (new, grown):
        require_same_ids({name: ids for name, (_, ids) in runs.items()})
    new_ms, grown_ms = ({name: ms for name, (ms, _) in runs.items()} for runs in (new, grown))

    markdown = f"""
## Chat

Median milliseconds, with turns of 2 KB. A fresh 128 KB chat on `{callers.CHAT}`, from the request's bytes
to the reply's:

{table(["", "ms"], [[name, ms] for name, ms in new_ms.items()])}

A 512 KB conversation sent again with one new turn, from the messages to the ids:

{table(["", "ms"], [[name, ms] for name, ms in grown_ms.items()])}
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


def _time(
    call: Callable[[Any], Any], inputs: list[Any], ids_of: Callable[[Any], Iterable[int]]
) -> tuple[float, str]:
    seconds, results = callers.time_each(call, inputs)
    return 1000 * median(seconds[_WARM:]), digest(map(ids_of, results))
