"""Compares vLLM under the tokend plugin with stock vLLM, while tokend is healthy and while it is not."""

import contextlib
import functools
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import click

from conformance import engine
from conformance.answers import post
from conformance.cases import Case, any_request, long_prompts
from conformance.suites import BUILD, MissingModel, folder_of
from harness.server import Server, wait_until

FLAGS = ["--tokenizer-mode", "tokend"]
SMALL_BUDGET = ["--max-request-bytes=256KiB", "--max-inflight-bytes=256KiB"]

_PARSERS = {"gemma4": "gemma4", "qwen3": "hermes", "smollm2": "hermes"}
_KINDS: dict[str, Callable[[Random], Case]] = {
    "requests of every API": any_request,
    "long completions": long_prompts.long_completion,
    "long chats": long_prompts.long_chat,
    "long texts for /tokenize": long_prompts.long_tokenize,
}
_PLAIN = Case("/tokenize", {"prompt": "Is anybody there?"})
_HEAVY = Case("/v1/completions/render", {"prompt": "Far too long. " * 5000, "truncate_prompt_tokens": 100})
_STARTS_MISMATCHED = "smollm2"
_MISMATCH = "is not vLLM's tokenizer"


@functools.cache
def installed_client() -> Path:
    """A folder for PYTHONPATH, so that vLLM finds the entry point and its own environment stays as it is."""
    target = BUILD / "client"
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:  # pip builds in the source's folder.
        source = shutil.copytree(Path(__file__).parent.parent / "client", Path(scratch, "client"))
        pip = [
            f"{engine.environment()}/bin/python",
            "-m",
            "pip",
            "install",
            "-q",
            "--disable-pip-version-check",
        ]
        subprocess.run([*pip, "--no-deps", "--target", str(target), str(source)], check=True)
    return target


@contextlib.contextmanager
def overloading(server: Server) -> Iterator[None]:
    """Unfinished uploads fill a SMALL_BUDGET, so that a prompt of 64 KB or more is refused."""
    host, port = server.http.rsplit(":", 1)
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            upload = stack.enter_context(socket.create_connection((host, int(port))))
            upload.sendall(
                b"POST /tokenize HTTP/1.1\r\nhost: a\r\ncontent-length: 20001\r\n\r\n" + b" " * 20000
            )
        wait_until(lambda: server.metric("tokend_inflight_bytes") >= 200_000)
        yield
    wait_until(lambda: not server.metric("tokend_inflight_bytes"))


@dataclass(frozen=True)
class _Vllm:
    name: str
    address: str

    def ask(self, case: Case) -> tuple[int, Any]:
        """The status and the whole reply, less what names the server or the request."""
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=300)) as connection:
            status, reply = post(connection, case.path, {"model": self.name, **case.body})
        given = case.body.get("prompt")
        if status != 200 and isinstance(given, list) and sum(type(each) is not int for each in given) > 1:
            return status, []  # Its prompts run at once, and the error is that of the first to fail.
        prompts = reply if isinstance(reply, list) else [reply]
        return status, [{**prompt, "model": None, "request_id": None} for prompt in prompts]

    def ask_all(self, cases: Sequence[Case]) -> list[tuple[int, Any]]:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(self.ask, cases))

    def log(self) -> str:
        return (BUILD / f"{self.name}.log").read_text()


def _require(condition: object, claim: str) -> None:
    if not condition:
        raise click.ClickException(f"it is not so that {claim}; see the logs in {BUILD}")
    click.echo(f"ok: {claim}")


def _encodes(server: Server) -> int:
    return int(server.metric("tokend_requests_total", method="Encode"))


def _compare(what: str, cases: Sequence[Case], stock: _Vllm, plugin: _Vllm) -> None:
    expected, actual = stock.ask_all(cases), plugin.ask_all(cases)
    for case, theirs, ours in zip(cases, expected, actual, strict=True):
        if ours != theirs:
            (BUILD / "plugin-difference.json").write_text(json.dumps([case, theirs, ours]))
            break
    refused = sum(status != 200 for status, _ in expected)
    _require(
        actual == expected and refused < len(cases), f"{len(cases)} {what} ({refused} refused) are the same"
    )


def _await_offloading(plugin: _Vllm, server: Server) -> None:
    """It counts ids, not calls, since the probes are calls too."""
    case = Case("/tokenize", {"prompt": "Is anybody there? " * 30})

    def is_offloaded() -> bool:
        before = server.metric("tokend_tokens_total")
        _, [reply] = plugin.ask(case)
        return bool(server.metric("tokend_tokens_total") - before == reply["count"])

    _require(wait_until(is_offloaded, 120), "prompts go to tokend")


def _check_model(model: str, count: int, address: str) -> None:
    folder = folder_of(model)
    variables = {"PYTHONPATH": str(installed_client()), "TOKEND_ADDRESS": address, "TOKEND_MIN_CHARS": "0"}
    flags = ["--tool-call-parser", _PARSERS[model], "--max-model-len", str(long_prompts.MAX_MODEL_LEN)]

    def cases(make: Callable[[Random], Case], seed: str, number: int = count) -> list[Case]:
        return [make(Random(f"{seed} {index}")) for index in range(number)]

    def tokend(source: Path = folder, *more: str) -> Server:
        return stack.enter_context(Server(source, f"--listen={address}", *more))

    def vllm(name: str, more: Sequence[str]) -> _Vllm:
        return _Vllm(name, stack.enter_context(engine.running(name, folder, [*flags, *more], variables))[0])

    def compare_chats(when: str) -> None:
        _compare(f"chats {when}", cases(long_prompts.long_chat, when, 40), stock, plugin)

    with contextlib.ExitStack() as stack:
        server = tokend(folder_of("demo") if model == _STARTS_MISMATCHED else folder)
        with ThreadPoolExecutor() as pool:
            stock, plugin = pool.map(vllm, [f"{model}-stock", f"{model}-plugin"], [[], FLAGS])
        before = _encodes(server)
        stock.ask(_PLAIN)
        _require(_encodes(server) == before, "a plugin that is not chosen makes no call")
        if model == _STARTS_MISMATCHED:
            _require(
                _MISMATCH in plugin.log() and "go to tokend" not in plugin.log(), "the probes fail at start"
            )
            compare_chats("after that")
            server.stop()
            _await_offloading(plugin, server := tokend())
        _require("go to tokend" in plugin.log(), "the probes pass")
        images = {"long chats with images": long_prompts.long_image_chat} if model == "gemma4" else {}
        for what, make in (_KINDS | images).items():
            before, chosen = _encodes(server), cases(make, what, count // 5 if what in images else count)
            _compare(what, chosen, stock, plugin)
            _require(
                (calls := _encodes(server) - before) > len(chosen) / 3, f"tokend got {calls} of their prompts"
            )

        [worker] = server.worker_pids()
        os.kill(worker, signal.SIGSTOP)
        compare_chats("while tokend is frozen")
        for pid in (server.process.pid, worker):
            with contextlib.suppress(ProcessLookupError):  # The supervisor may have killed it.
                os.kill(pid, signal.SIGKILL)
        server.stop()
        compare_chats("after tokend is killed")
        _await_offloading(plugin, server := tokend(folder, *SMALL_BUDGET))
        compare_chats("after tokend is restarted")
        with overloading(server):
            _compare("prompts while tokend is overloaded", [_HEAVY] * 4, stock, plugin)
        _require(
            server.metric("tokend_requests_total", method="Encode", status="RESOURCE_EXHAUSTED"), "it refused"
        )
        _await_offloading(plugin, server)
        server.stop()
        server = tokend(folder_of("demo"))
        wait_until(
            lambda: plugin.ask(_PLAIN) and server.metric("tokend_requests_total", method="GetInfo"), 120
        )
        wait_until(lambda: _MISMATCH in plugin.log())
        compare_chats("while tokend serves other files")
        server.stop()
        _await_offloading(plugin, tokend())
        _require((lines := plugin.log().count("Tokenizing locally")) <= 6, f"all that took {lines} warnings")


def _check_refusal() -> None:
    """vLLM has a renderer of its own for this architecture, which the plugin's mode would replace."""
    folder = shutil.copytree(folder_of("demo"), BUILD / "own-renderer", dirs_exist_ok=True)
    config = {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v3", "index_topk": 2048}
    (folder / "config.json").write_text(json.dumps(config))
    variables = {"PYTHONPATH": str(installed_client())}
    flags = [*FLAGS, "--tool-call-parser", "hermes"]
    with contextlib.suppress(RuntimeError), engine.running(folder.name, folder, flags, variables):
        pass
    log = (BUILD / f"{folder.name}.log").read_text()
    _require("its own code (the deepseek_v32 mode)" in log, "a model with its own renderer does not start")


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(_PARSERS)))
@click.option("--count", type=click.IntRange(50), default=200, show_default=True, help="Cases of each kind.")
def main(models: tuple[str, ...], count: int) -> None:
    for model in models or _PARSERS:
        click.echo(f"The plugin on {model}:")
        try:
            with tempfile.TemporaryDirectory() as sockets:
                _check_model(model, count, f"unix:{sockets}/grpc.sock")
        except MissingModel as error:
            raise click.ClickException(f"{error}; provide it, or name the other models") from None
    if not models:
        _check_refusal()


if __name__ == "__main__":
    main()
