"""Runs tokend with the whole `vllm serve`: as its plugin, ahead of its generate route, and with --upstream.

vLLM's frontend, scheduler and detokenizer are the real ones. vllm_executor.py stands in for the model.
It starts twice, first with the plugin and then as it ships, and is killed in between.
"""

import contextlib
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import click

from conformance import engine
from conformance.cases import Case
from conformance.claims import require, require_same, send
from conformance.plugin import agent_chats, calls
from conformance.suites import folder_of
from harness.server import Server, wait_until

_MODEL = "qwen3"
_FLAGS = [
    "--distributed-executor-backend=conformance.vllm_executor.ReportingExecutor",
    *("--enforce-eager", "--no-enable-prefix-caching", "--no-async-scheduling", "--enable-scale-out"),
    *("--tool-call-parser=hermes", "--max-model-len=32768", "--disable-uvicorn-access-log"),
    # With no KV cache, a prompt has to fit one step.
    "--max-num-batched-tokens=32768",
    f"--served-model-name={_MODEL}",
]
_RENDER, _GENERATE = "/v1/chat/completions/render", "/inference/v1/generate"
_FINGERPRINT = "/inference/v1/render_fingerprint"
_CHAT = {"model": _MODEL, "messages": [{"role": "user", "content": "Hi"}]}
# tokend leaves token ids in kv_transfer_params to the engine, which ignores them.
_FORWARDED = _CHAT | {"kv_transfer_params": {"prompt_token_ids": [1]}}
_LOAD_PAUSE, _MAX_LOAD_ROUNDS = 0.1, 10_000


def _generations() -> list[Case]:
    """Each is long enough to go to tokend. The executor's answer has a checksum of the prompt's ids."""
    chats, text = [case.body for case in agent_chats(4)], "Once upon a time. " * 200
    ending = {"messages": [{"role": "user", "content": text}], "add_generation_prompt": False}
    return [
        *(Case("/v1/chat/completions", chat | {"return_prompt_text": True}) for chat in chats),
        Case("/v1/chat/completions", chats[-1] | {"cache_salt": "tenant", "return_token_ids": True}),
        Case("/v1/chat/completions", ending | {"echo": True, "return_token_ids": True}),
        Case("/v1/completions", {"prompt": text, "max_tokens": 50}),
        Case("/v1/messages", {"messages": ending["messages"], "max_tokens": 50}),
        Case("/v1/responses", {"input": text}),
    ]


def _answers(address: str) -> list[tuple[int, Any]]:
    def content(reply: dict[str, Any]) -> list[object]:
        outputs = [item["content"] for item in reply.get("output", [])]
        return [outputs, *map(reply.get, ("choices", "content", "prompt_text", "prompt_token_ids", "usage"))]

    replies = [send(address, case.path, {"model": _MODEL, **case.body}) for case in _generations()]
    require(all(status == 200 and "the end" in str(reply) for status, reply in replies), "vLLM generates")
    return [(status, content(reply)) for status, reply in replies]


def _answers_with_the_plugin(address: str, tokend: Server) -> list[tuple[int, Any]]:
    def all_go_whole() -> bool:
        before = calls(tokend, "Render"), calls(tokend, "Encode")
        for case in _generations():
            send(address, case.path, {"model": _MODEL, **case.body})
        after = calls(tokend, "Render"), calls(tokend, "Encode")
        return after == (before[0] + len(_generations()) - 1, before[1] + 1)

    require(wait_until(all_go_whole, 120), "each chat goes to tokend whole, and the completion as a text")
    return _answers(address)


def _check_generate(address: str, tokend: Server) -> None:
    def generated(renderer: str, **sampling: object) -> str:
        status, rendered = send(renderer, _RENDER, _CHAT | sampling)
        if status == 200:
            status, reply = send(address, _GENERATE, rendered)
        if status != 200:
            return f"status {status}"
        with tokend.client() as client:
            return client.decode(reply["choices"][0]["token_ids"])

    sampling = {"temperature": 0.2, "seed": 7}
    whole, stopped = generated(tokend.http, **sampling), generated(tokend.http, **sampling, stop=[";"])
    require(whole.endswith("temperature 0.2, seed 7; the end"), f"temperature and seed arrive ({whole!r})")
    require(stopped == whole.removesuffix(" the end"), f"the stop string arrives ({stopped!r})")
    require(whole == generated(address, **sampling), "vLLM's own render reply runs the same")
    require(generated(tokend.http, temperature=-5) == "status 400", "a temperature of -5 is refused")


@contextlib.contextmanager
def _load(tokend: Server, ids: list[int]) -> Iterator[Counter[tuple[str, object]]]:
    """Counts the outcomes of two callers: one that tokend answers, and one that it forwards."""

    def call(kind: str, body: object) -> None:
        for _ in range(_MAX_LOAD_ROUNDS):
            status, reply = send(tokend.http, _RENDER, body)
            outcomes[kind, "wrong ids" if status == 200 and reply["token_ids"] != ids else status] += 1
            if done.wait(_LOAD_PAUSE):
                return

    outcomes: Counter[tuple[str, object]] = Counter()
    done = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(call, "local", _CHAT), pool.submit(call, "forwarded", _FORWARDED)]
        try:
            yield outcomes
        finally:
            done.set()
        for caller in callers:
            caller.result()


@click.command(help=__doc__)
def main() -> None:
    def vllm(name: str, *flags: str) -> contextlib.AbstractContextManager[tuple[str, int]]:
        variables = engine.plugin_variables(beside.address)
        return engine.running(name, folder, [*_FLAGS, *flags], variables, ["serve"], port)

    def await_more(kind: str, status: int) -> None:
        before = outcomes[kind, status]
        wait_until(lambda: outcomes[kind, status] >= before + 10, 120)

    folder, port = folder_of(_MODEL), engine.free_port()
    with contextlib.ExitStack() as stack:
        socket = f"--listen=unix:{stack.enter_context(tempfile.TemporaryDirectory())}/grpc.sock"
        beside = stack.enter_context(Server(f"{_MODEL}={folder}", socket, "--tool-call-parser=hermes"))
        with vllm("serve-plugin", *engine.PLUGIN_FLAGS) as (address, _):
            with_plugin = _answers_with_the_plugin(address, beside)
            fingerprint = send(address, _FINGERPRINT)
            _check_generate(address, beside)

            front = stack.enter_context(Server(f"{_MODEL}={folder}", f"--upstream=http://{address}"))
            require(wait_until(lambda: front.get("/readyz")[0] == 200, 120), "--upstream becomes ready")
            _check_generate(address, front)
            outcomes = stack.enter_context(_load(front, send(address, _RENDER, _CHAT)[1]["token_ids"]))
            await_more("forwarded", 200)
        await_more("forwarded", 503)
        await_more("local", 200)
        require(front.get("/readyz")[0] == 200, "tokend stays ready, and answers, while the engine is down")

        with vllm("serve-stock", "--max-model-len=30000") as (address, _):
            await_more("forwarded", 200)
            expected = {("local", 200), ("forwarded", 200), ("forwarded", 503)}
            require(set(outcomes) == expected, f"only forwarded requests failed, with 503: {dict(outcomes)}")

            def follows() -> bool:
                time.sleep(_LOAD_PAUSE)
                return bool(send(front.http, "/tokenize", _CHAT)[1].get("max_model_len") == 30000)

            require(wait_until(follows, 120), "tokend takes up the restarted engine's context length")
            require_same(
                "generations with and without the plugin", _generations(), _answers(address), with_plugin
            )
            require(
                fingerprint[0] == 200 and send(address, _FINGERPRINT) == fingerprint,
                "the plugin leaves vLLM's render fingerprint as it is",
            )


if __name__ == "__main__":
    main()
