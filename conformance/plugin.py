"""Compares vLLM under the tokend plugin with stock vLLM, while tokend is healthy and while it is not.

A running `vllm launch render` loads each model in turn, first as it ships and then with the plugin.
"""

import contextlib
import json
import operator
import os
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import click

from conformance import engine
from conformance.cases import Case, any_request, deepseek, long_prompts, mistral
from conformance.claims import require, require_same, send
from conformance.suites import BUILD, MissingModel, folder_of
from harness.server import Server, wait_until
from tokend.text.synth.agents import AgentChat, writer_of

SMALL_BUDGET = ["--max-request-bytes=256KiB", "--max-inflight-bytes=256KiB"]

_NAME = "plugin"
# vLLM keeps some hundred MB of each model that it has loaded.
_CHECKS_PER_START = 5
_CHAT = "/v1/chat/completions/render"
_MIRROR = Path(__file__).parent / "templates" / "mirror_parts.jinja"
_HEAVY = Case("/v1/completions/render", {"prompt": "Far too long. " * 9000, "truncate_prompt_tokens": 100})
_MISMATCH = "is not vLLM's tokenizer"
_INKLING_TOKENS = [f"message_{role}" for role in ("user", "model", "system", "tool")] + ["end_message"]
_INKLING_TOKENS += [f"content_{kind}" for kind in ("text", "image", "thinking", "xml", "invoke_tool_json")]
_INKLING_TOKENS += ["content_model_end_sampling"]
_KINDS: dict[str, Callable[[Random], Case]] = {
    "long completions": long_prompts.long_completion,
    "long chats": long_prompts.long_chat,
    "long texts for /tokenize": long_prompts.long_tokenize,
}


@dataclass(frozen=True)
class _Scenario:
    model: str
    # vLLM's, by argparse's names.
    flags: Mapping[str, object] = field(default_factory=dict)
    tokend_flags: Sequence[str] = ()
    offloads_chats: bool = True
    offloads_texts: bool = True
    # What vLLM's log must say, once.
    reason: str = ""
    make_request: Callable[[Random], Case] = any_request


_SCENARIOS = {
    "qwen3": _Scenario("qwen3"),
    "gemma4": _Scenario("gemma4", {"tool_call_parser": "gemma4"}),
    "smollm2": _Scenario("smollm2"),
    # This template prints all that it is given. tokend must also not apply defaults of its own.
    "mirror": _Scenario(
        "demo",
        {"chat_template": str(_MIRROR), "default_chat_template_kwargs": {"enable_thinking": False}},
        [f"--chat-template={_MIRROR}", "--escape-content"],
    ),
    "prompt_embeds": _Scenario("smollm2", {"enable_prompt_embeds": True}, reason="with prompt embeddings"),
    "other_template": _Scenario(
        "demo", {"chat_template": str(_MIRROR)}, offloads_chats=False, reason="has another template"
    ),
    "other_format": _Scenario(
        "demo",
        {"chat_template": str(_MIRROR), "chat_template_content_format": "string"},
        [f"--chat-template={_MIRROR}"],
        offloads_chats=False,
        reason="differs on a probe (one message)",
    ),
    "gptoss": _Scenario("gptoss", {"tool_call_parser": "openai"}, offloads_chats=False, reason="for gpt-oss"),
    **{
        f"deepseek{version}": _Scenario(
            f"deepseek{version}", {"tool_call_parser": f"deepseek_v{version}"}, make_request=deepseek.request
        )
        for version in (32, 4, 41)
    },
    "tekken": _Scenario(
        "tekken",
        {"tool_call_parser": "mistral"},
        offloads_texts=False,
        reason="for Mistral's tokenizer",
        make_request=mistral.Requests(3),
    ),
}


@contextlib.contextmanager
def overloading(server: Server) -> Iterator[None]:
    """Open decode sequences of many callers fill a SMALL_BUDGET, so that a prompt of 100 KB is refused."""
    with contextlib.ExitStack() as stack:
        for _ in range(64):
            client = stack.enter_context(server.client())
            for _ in range(8):
                stack.enter_context(client.decode_stream([5]))
            if server.metric("tokend_inflight_bytes") >= 200_000:
                break
        yield
    wait_until(lambda: not server.metric("tokend_inflight_bytes"))


def agent_chats(count: int) -> list[Case]:
    """The first steps of one conversation."""
    chat = AgentChat(writer_of(Path(__file__).read_text() + " Grüße aus 東京", 0), 0, 100_000)
    return [Case(_CHAT, chat.body(steps)) for steps in range(count)]


def calls(server: Server, method: str) -> int:
    return int(server.metric("tokend_requests_total", method=method, status="OK"))


@dataclass(frozen=True)
class _Vllm:
    address: str
    tokend_address: str

    def load(self, scenario: _Scenario, mode: str) -> None:
        flags = {
            "model": str(folder_of(scenario.model)),
            "tokenizer_mode": mode,
            "tool_call_parser": "hermes",
        }
        flags_reset = {"chat_template": None, "enable_prompt_embeds": False}
        engine.set_flags(self.address, {**flags, **flags_reset, **scenario.flags})

    def tokend(self, model: str, *flags: str) -> Server:
        return Server(folder_of(model), f"--listen={self.tokend_address}", *flags)

    def ask(self, case: Case) -> tuple[int, Any]:
        """The status and the whole reply, less what names the request."""
        status, reply = send(self.address, case.path, {"model": _NAME, **case.body})
        given = case.body.get("prompt")
        if status != 200 and isinstance(given, list) and sum(type(each) is not int for each in given) > 1:
            return status, []  # Its prompts run at once, and the error is that of the first to fail.
        prompts = reply if isinstance(reply, list) else [reply]
        return status, [{**prompt, "request_id": None} for prompt in prompts]

    def ask_all(self, cases: Sequence[Case]) -> list[tuple[int, Any]]:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(self.ask, cases))

    def log(self) -> str:
        return (BUILD / f"{_NAME}.log").read_text()

    def await_offloading(self, server: Server, chat: Case) -> None:
        """Until it goes whole. This counts ids too, since the probes are also calls."""

        def counts() -> list[float]:
            return [calls(server, "Render"), calls(server, "Encode"), server.metric("tokend_tokens_total")]

        def is_offloaded() -> bool:
            time.sleep(0.2)
            before = counts()
            status, [reply] = self.ask(chat)
            if status != 200:
                raise click.ClickException(f"vLLM refused a request: {reply}")
            return list(map(operator.sub, counts(), before)) == [1, 0, len(reply["token_ids"])]

        wait_until(lambda: is_offloaded() and is_offloaded(), 120)


def _generate(make: Callable[[Random], Case], seed: str, count: int) -> list[Case]:
    return [make(Random(f"{seed} {index}")) for index in range(count)]


def _check_scenario(vllm: _Vllm, scenario: _Scenario, count: int) -> None:
    kinds = {"requests of every API": _generate(scenario.make_request, "requests", count)}
    kinds |= {what: _generate(make, what, count // 6) for what, make in _KINDS.items()}
    if scenario.model == "gemma4":
        kinds["long chats with images"] = _generate(long_prompts.long_image_chat, "images", count // 20)
    # Few tools and short results, to fit the context.
    chats = [_shortened(case) for case in agent_chats(3)]
    vllm.load(scenario, "auto")
    expected = {what: vllm.ask_all(cases) for what, cases in (kinds | {"agents": chats}).items()}
    logged = len(vllm.log())
    with vllm.tokend(scenario.model, *scenario.tokend_flags) as server:
        vllm.load(scenario, "tokend")
        require("go to tokend at" in vllm.log()[logged:], "the probes pass")
        if scenario.offloads_chats:
            vllm.await_offloading(server, chats[-1])
            before = calls(server, "Render")
            require_same("agents' chats", chats, expected["agents"], vllm.ask_all(chats))
            require(calls(server, "Render") - before == len(chats), "tokend rendered each of them")
        for what, cases in kinds.items():
            before = calls(server, "Encode")
            require_same(what, cases, expected[what], vllm.ask_all(cases))
            if scenario.offloads_texts and "chats" not in what and "API" not in what:
                require(
                    (texts := calls(server, "Encode") - before) > len(cases) / 2, f"tokend got {texts} texts"
                )
        # By now most setups have been probed.
        what, before = next(iter(kinds)), calls(server, "Render")
        require_same(f"{what}, again", kinds[what], expected[what], vllm.ask_all(kinds[what]))
        click.echo(f"    with {calls(server, 'Render') - before} calls of Render, probes included")
    if scenario.reason:
        require(vllm.log().count(scenario.reason) == 1, f"the log says once: {scenario.reason}")


def _shortened(case: Case) -> Case:
    messages = [
        # Mistral's third format takes no text beside a call.
        message | {"content": "" if "tool_calls" in message else message["content"][:30]}
        for message in case.body["messages"]
    ]
    return Case(case.path, {"messages": messages, "tools": case.body["tools"][:1], "cache_salt": "tenant"})


def _check_faults(vllm: _Vllm) -> None:
    chat, model = _shortened(agent_chats(3)[-1]), "smollm2"
    cases = [*[chat] * 8, *_generate(long_prompts.long_chat, "faults", 24), *[_HEAVY] * 4]
    vllm.load(_Scenario(model), "auto")
    expected, logged = vllm.ask_all(cases), len(vllm.log())

    def compare(when: str) -> None:
        require_same(f"requests {when}", cases, expected, vllm.ask_all(cases))

    with vllm.tokend("demo") as server:
        vllm.ask(chat)
        require(not server.metric("tokend_requests_total"), "a plugin that is not chosen makes no call")
        vllm.load(_Scenario(model), "tokend")
        require(_MISMATCH in vllm.log()[logged:], "the probes fail while tokend serves other files")
        compare("after that")
    with vllm.tokend(model) as server:
        vllm.await_offloading(server, chat)
        [worker] = server.worker_pids()
        os.kill(worker, signal.SIGSTOP)
        compare("while tokend is frozen")
        for pid in (server.process.pid, worker):
            with contextlib.suppress(ProcessLookupError):  # The supervisor may have killed it.
                os.kill(pid, signal.SIGKILL)
    compare("after tokend is killed")
    with vllm.tokend(model, *SMALL_BUDGET) as server:
        vllm.await_offloading(server, chat)
        compare("after tokend is restarted")
        vllm.await_offloading(server, chat)
        with overloading(server):
            compare("while tokend is overloaded")
        require(server.metric("tokend_requests_total", status="RESOURCE_EXHAUSTED"), "it refused some")
        vllm.await_offloading(server, chat)
    with vllm.tokend("demo") as server:
        wait_until(lambda: vllm.ask(chat) and calls(server, "GetInfo"), 120)
        compare("once tokend serves other files again")
    lines = vllm.log()[logged:].count("Tokenizing locally")
    require(lines <= 6, f"all that took {lines} warnings")


def _check_own_renderer(vllm: _Vllm) -> None:
    """tokend has no renderer for this architecture."""
    folder = shutil.copytree(folder_of("demo"), BUILD / "own-renderer", dirs_exist_ok=True)
    changes = {
        "config.json": {"architectures": ["InklingForCausalLM"]},
        "tokenizer_config.json": {"extra_special_tokens": [f"<|{name}|>" for name in _INKLING_TOKENS]},
    }
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    cases, answers = _generate(any_request, "own", 40), []
    for mode in ("auto", "tokend"):
        vllm.load(_Scenario("demo", {"model": str(folder)}), mode)
        answers.append(vllm.ask_all(cases))
    require_same("requests", cases, *answers)
    require(
        vllm.log().count("its own code (the inkling mode)") == 1,
        "the log says once that nothing goes to tokend",
    )


_CHECKS = {"faults": _check_faults, "own_renderer": _check_own_renderer}


def _check(vllm: _Vllm, name: str, count: int) -> None:
    click.echo(f"The plugin, {name}:")
    try:
        _CHECKS[name](vllm) if name in _CHECKS else _check_scenario(vllm, _SCENARIOS[name], count)
    except MissingModel as error:
        raise click.ClickException(f"{error}; provide it, or name the other checks") from None


@click.command(help=__doc__)
@click.argument("checks", nargs=-1, type=click.Choice([*_SCENARIOS, *_CHECKS]))
@click.option("--count", type=click.IntRange(100), default=600, show_default=True, help="Requests a model.")
def main(checks: tuple[str, ...], count: int) -> None:
    flags = [*engine.RECONFIGURABLE, "--tool-call-parser=hermes", "--disable-uvicorn-access-log"]
    flags += [f"--max-model-len={long_prompts.MAX_MODEL_LEN}"]
    with tempfile.TemporaryDirectory() as sockets:
        tokend_address = f"unix:{sockets}/grpc.sock"
        variables = engine.plugin_variables(tokend_address) | {"TOKEND_MIN_CHARS": "0"}
        names = checks or [*_SCENARIOS, *_CHECKS]
        for first in range(0, len(names), _CHECKS_PER_START):
            with engine.running(_NAME, folder_of("demo"), flags, variables) as (address, _):
                for name in names[first : first + _CHECKS_PER_START]:
                    _check(_Vllm(address, tokend_address), name, count)


if __name__ == "__main__":
    main()
