"""Runs vllm-router, LiteLLM, and OpenAI's and Anthropic's SDKs against tokend, all on loopback."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import click

from conformance.claims import require, send
from conformance.engine import free_port
from conformance.suites import BUILD, folder_of
from harness.server import Server, wait_until
from tokend.text.synth.agents import AgentChat, writer_of

_HERE = Path(__file__).parent
_MODEL, _KEY = "qwen3", "a-key-for-this-check"
_ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "completions": "/v1/completions"}
# LiteLLM would otherwise fetch each of these lists when it is imported.
_LISTS = ["MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"]
# They inherit nothing else, so no key, proxy or collector of the caller's reaches them.
_VARIABLES = {
    **{f"LITELLM_LOCAL_{name}": "True" for name in _LISTS},
    "LITELLM_MODE": "PRODUCTION",  # In which it reads no .env file.
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "NO_COLOR": "1",
    "PATH": os.defpath,
}


def _environment() -> Path:
    venv = BUILD / "neighbours"
    if not venv.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [f"{venv}/bin/python", "-m", "pip", "install", "-q", "--disable-pip-version-check", "--no-compile"]
    subprocess.run([*pip, "-r", _HERE / "requirements.txt"], check=True)
    return venv / "bin"


def _bodies() -> dict[Any, Any]:
    agent = AgentChat(writer_of(Path(__file__).read_text(), 0), 0, 60_000)
    turns = [("system", "Be brief."), ("user", "Grüße!"), ("assistant", "Hello."), ("user", "東京?")]
    bodies: dict[str, Any] = {
        "chat": {"messages": [{"role": role, "content": text} for role, text in turns]},
        "completions": {"prompt": "Once upon a time"},
        "responses": agent.body(3, "responses"),
        "messages": {key: value for key, value in agent.body(3, "messages").items() if key != "max_tokens"},
    }
    return {api: {"model": _MODEL, **body} for api, body in bodies.items()}


def _check_sdks(programs: Path, server: Server, bodies: dict[str, Any], ids: dict[str, list[int]]) -> None:
    command = [f"{programs}/python", "-P", f"{_HERE}/sdks.py", f"http://{server.http}", _KEY]
    output = subprocess.check_output(command, input=json.dumps(bodies), text=True, env=_VARIABLES, cwd=BUILD)
    expected = {
        "OpenAI's SDK lists the models": [_MODEL],
        "OpenAI's SDK counts a response's input": len(ids["responses"]),
        "OpenAI's SDK reads a 404": "NotFoundError",
        "Anthropic's SDK counts messages": len(ids["messages"]),
        "Anthropic's SDK reads a 401": "AuthenticationError",
        "LiteLLM counts through OpenAI's API": len(ids["chat"]),
        "LiteLLM counts through Anthropic's API": len(ids["chat"]),
    }
    found = json.loads(output.splitlines()[-1])
    for claim, value in expected.items():
        require(found[claim] == value, f"{claim} ({found[claim]}, for {value})")


@contextlib.contextmanager
def _router(programs: Path, worker: str, log: Path) -> Iterator[str]:
    """Its kv_aware policy asks a worker's render route for each request's ids. No KV event ever comes."""
    port = free_port()
    with socket.create_server(("127.0.0.1", 0)) as events, log.open("w") as output:
        flags = ["--host=127.0.0.1", f"--port={port}", f"--worker-urls={worker}", "--disable-retries"]
        flags += ["--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}", "--log-level=debug"]
        flags += ["--policy=kv_aware", f"--kv-event-model={_MODEL}", "--kv-event-block-size=16"]
        flags += [f"--kv-event-source={worker}=tcp://127.0.0.1:{events.getsockname()[1]}"]
        command = [str(programs / "vllm-router"), *flags]
        with subprocess.Popen(command, stdout=output, stderr=output, env=_VARIABLES, cwd=BUILD) as router:

            def is_listening() -> bool:
                if router.poll() is not None:
                    raise click.ClickException(f"vllm-router did not start; see {log}")
                with socket.socket() as caller:
                    return caller.connect_ex(("127.0.0.1", port)) == 0

            try:
                wait_until(is_listening, 120)
                yield f"127.0.0.1:{port}"
            finally:
                router.kill()


def _check_router(programs: Path, server: Server, bodies: dict[str, Any], ids: dict[str, list[int]]) -> None:
    log = BUILD / "router.log"

    def counts_from(first: int) -> list[str]:
        text = re.sub(r"\x1b\[\d+m", "", log.read_text())
        return re.findall(r"KV prefix decision .*? input_tokens=(\d+)", text)[first:]

    with _router(programs, f"http://{server.http}", log) as router:
        for index, (api, route) in enumerate(_ROUTES.items()):
            send(router, route, bodies[api])  # The generation that follows is no route of tokend's.
            count = wait_until(partial(counts_from, index))[0]
            require(int(count) == len(ids[api]), f"vllm-router routes {route} by tokend's {count} ids")
        _, reply = send(router, "/tokenize", bodies["chat"])
        require(reply["tokens"] == ids["chat"], "vllm-router passes /tokenize on to tokend")


@click.command(help=__doc__)
def main() -> None:
    programs, bodies, source = _environment(), _bodies(), f"{_MODEL}={folder_of(_MODEL)}"
    with Server(source) as server, server.client() as client:
        ids = {api: client.render({"max_tokens": 1} | body, api).ids for api, body in bodies.items()}
        _check_router(programs, server, bodies, ids)
    with Server(source, env={"TOKEND_TOKEN": _KEY}) as server:
        _check_sdks(programs, server, bodies, ids)


main()
