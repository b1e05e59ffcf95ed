"""A coding agent's chat, sent again at every step, and at first sight."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import cycle
from statistics import median
from typing import get_args

import httptools

from loadtest.bench import callers, plots
from loadtest.bench.contenders import VLLM
from loadtest.bench.lab import ALL_CORES, Lab
from loadtest.bench.models import TITLES
from loadtest.bench.report import number, table, times
from loadtest.bench.texts import KB, Fresh
from loadtest.bench.turns import in_turns, timed
from tokend.text.spec import Json
from tokend.text.synth.agents import AGENT_BYTES, AgentApi, AgentChat, interleaved

_MODELS = ("qwen3", "gemma4", "gptoss")
_PYTHON = "vllm launch render"
_LONG = 200 * KB
_PATHS = {"chat": callers.CHAT, "messages": "/v1/messages/render", "responses": "/v1/responses/render"}
_Exchange = Callable[[bytes], bytes]


class _Workload:
    """Requests of text that no server has seen."""

    def __init__(self, lab: Lab, model: str) -> None:
        self._lab, self._model, self._fresh = lab, model, Fresh()
        self._seeds = iter(range(1000))

    def resent(self, api: AgentApi = "chat", count: int = 4) -> list[bytes]:
        chats = [self._chat(AGENT_BYTES) for _ in range(self._lab.size(count, 1))]
        return [self._request(api, body) for body in interleaved(chat.bodies(api) for chat in chats)]

    def first_sight(self, count: int = 11) -> list[bytes]:
        chats = [self._chat(_LONG + _LONG * at // count) for at in range(self._lab.size(count, 2))]
        return [self._request("chat", chat.body(len(chat))) for chat in chats]

    def _chat(self, size: int) -> AgentChat:
        return AgentChat(lambda length: self._fresh.take(length, 1)[0], next(self._seeds), size)

    def _request(self, api: AgentApi, body: Json) -> bytes:
        if self._model == "tekken":  # Its version takes no text beside a tool call.
            body["messages"] = [
                each | {"content": None} if "tool_calls" in each else each for each in body["messages"]
            ]
        return callers.http_request(_PATHS[api], self._model, **body)


def measure(lab: Lab) -> str:
    rows = [_beside_a_peer(lab, model) for model in _MODELS]
    rows += [_own_code(lab, model) for model in ("deepseek4", "tekken")]
    others = ", ".join(f"{number(ms)} ms {how}" for how, ms in _other_ways(lab).items())
    return f"""
## Agents' chats

Milliseconds over HTTP for a chat of 200 to 400 KB from [`tokend synth --agent`](synth.md), and tokend's speed
as a multiple of the peer's. Resent chats, four interleaved, measure **reuse**. The peer is vLLM's Python
server where `vllm-rs` gives other ids or none.

{table(["", "Peer", "Resent", "At first sight"], rows)}

Resent on Qwen 3, it takes {others}.

![Time against history length](images/agents.png)
"""


def _beside_a_peer(lab: Lab, model: str) -> list[str]:
    workload = _Workload(lab, model)
    warm, resent, first = workload.first_sight(2), workload.resent(), workload.first_sight()
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(callers.http_caller(stack.enter_context(lab.tokend(model=model)).http))
        peer, address = VLLM, stack.enter_context(lab.vllm_rs(model=model)).address
        if not _agrees(ours, address, warm[0]):
            peer, address = _PYTHON, stack.enter_context(lab.vllm_python(model=model)).address
            resent = resent[::4]  # One conversation, since this peer is slow.
        theirs = stack.enter_context(callers.http_caller(address))
        again, new = (_compare(ours, theirs, warm, requests) for requests in (resent, first))
    if model == _MODELS[0]:
        _plot(lab, peer, resent, again, first, new)
    return [TITLES[model], f"`{peer}`", _cell(resent, again), _cell(first, new)]


def _own_code(lab: Lab, model: str) -> list[str]:
    workload = _Workload(lab, model)
    warm, resent, first = workload.first_sight(2), workload.resent(count=1)[-12:], workload.first_sight(7)
    with (
        lab.tokend(model=model) as server,
        lab.vllm_python(model=model) as peer,
        callers.http_caller(server.http) as ours,
        callers.http_caller(peer.address) as theirs,
    ):
        again, new = (_compare(ours, theirs, warm, requests) for requests in (resent, first))
    title = {"deepseek4": "DeepSeek V4", "tekken": "Mistral"}[model]
    return [title, f"`{_PYTHON}`", _cell(resent, again), _cell(first, new)]


def _other_ways(lab: Lab) -> dict[str, float]:
    """With no peer: the other APIs, and a router's connections, which land on either of two workers."""
    workload, found = _Workload(lab, _MODELS[0]), {}
    with lab.tokend(model=_MODELS[0]) as server, callers.http_caller(server.http) as exchange:
        for api in get_args(AgentApi)[1:]:
            found[f"as a {api.capitalize()} body"] = _median_ms(exchange, workload.resent(api))
    with lab.tokend(model=_MODELS[0], cores=ALL_CORES[:2]) as server, contextlib.ExitStack() as stack:
        pool = cycle([stack.enter_context(callers.http_caller(server.http)) for _ in range(15)])
        found["spread over two workers"] = _median_ms(lambda request: next(pool)(request), workload.resent())
    return found


def _agrees(ours: _Exchange, address: str, request: bytes) -> bool:
    """False too if the peer refuses the chat."""
    with contextlib.suppress(httptools.HttpParserCallbackError), callers.http_caller(address) as theirs:
        return callers.rendered_ids(ours(request)) == callers.rendered_ids(theirs(request))
    return False


def _compare(
    ours: _Exchange, theirs: _Exchange, warm: Sequence[bytes], requests: Sequence[bytes]
) -> list[list[float]]:
    contenders = {"ours": timed(ours, callers.rendered_ids), "theirs": timed(theirs, callers.rendered_ids)}
    return list(in_turns(contenders, warm, requests, 4).values())


def _long_ms(requests: Sequence[bytes], seconds: Sequence[float]) -> float:
    return 1000 * median(
        each for request, each in zip(requests, seconds, strict=True) if len(request) >= _LONG
    )


def _median_ms(exchange: _Exchange, requests: Sequence[bytes]) -> float:
    return _long_ms(requests, timed(exchange, callers.rendered_ids)(requests)[0])


def _cell(requests: Sequence[bytes], seconds: list[list[float]]) -> str:
    ours, theirs = (_long_ms(requests, each) for each in seconds)
    return f"{number(ours)} ({times(theirs, ours)})"


def _plot(
    lab: Lab,
    peer: str,
    resent: Sequence[bytes],
    again: list[list[float]],
    first: Sequence[bytes],
    new: list[list[float]],
) -> None:
    titles = ["Qwen 3, resent with one more step (reuse)", "At first sight"]
    with plots.panels(lab.images / "agents.png", titles) as panels:
        for panel, requests, seconds in zip(panels, (resent, first), (again, new), strict=True):
            sizes = [len(request) / KB for request in requests]
            plots.dots(panel, sizes, {"tokend": seconds[0], peer: seconds[1]})
            panel.set(xlabel="history, KB")
        panels[0].set(ylabel="milliseconds", ylim=(0, 1300 * max(map(median, (*new, again[1][-20:])))))
        panels[0].legend(frameon=False)
