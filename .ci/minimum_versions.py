"""The parts of .ci/minimum-versions that read a pyproject.toml, or start a server."""

import json
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path
from typing import Any

import click

from harness.server import Server

DEVELOPMENT_EXTRAS = {"test", "lint", "loadtest"}
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Grüße, 世界 🦜"

# Run by each Python in turn. It prints what it was answered.
CALLER = """
import asyncio, json, sys
from tokend_client import AsyncClient, Client

address, model, text = sys.argv[1:]

async def concurrently():
    async with AsyncClient(address, model=model) as client:
        return [reply.ids for reply in await asyncio.gather(*(client.encode(text * n) for n in range(8)))]

with Client(address, model=model) as client:
    ids, stream = client.encode(text).ids, client.decode_stream()
    print(json.dumps({
        "engines": [each.engine for each in client.info().models],
        "ids": ids,
        "decoded": client.decode(ids),
        "streamed": "".join(map(stream.step, ids)) + stream.finish(),
        "chat": client.encode_chat([{"role": "user", "content": text}]).ids,
        "concurrent": asyncio.run(concurrently()),
    }))
"""


@click.group()
def main() -> None:
    pass


def read_project(folder: str) -> dict[str, Any]:
    return tomllib.loads(Path(folder, "pyproject.toml").read_text())


@main.command()
@click.argument("project")
def python(project: str) -> None:
    print(read_project(project)["project"]["requires-python"].removeprefix(">="))


@main.command()
@click.argument("project")
def requirements(project: str) -> None:
    """All that it takes to build and to run, with every optional feature."""
    declared = read_project(project)
    about = declared["project"]
    needed = [*declared["build-system"]["requires"], *about["dependencies"]]
    for name, extra in about.get("optional-dependencies", {}).items():
        if name not in DEVELOPMENT_EXTRAS:
            needed += [each for each in extra if not each.startswith(f"{about['name']}[")]
    print(*needed, sep="\n")


def answers(server_python: str, client_python: str) -> list[Any]:
    found = []
    with Server("demo", HUB_MODEL, command=[server_python, "-I", "-m", "tokend"]) as server:
        for model in ("demo", HUB_MODEL):
            command = [client_python, "-I", "-c", CALLER, server.address, model, TEXT]
            found.append(json.loads(subprocess.check_output(command, timeout=120)))
            body = json.dumps({"model": model, "prompt": TEXT}).encode()
            request = urllib.request.Request(
                f"http://{server.http}/tokenize", body, {"content-type": "application/json"}
            )
            with urllib.request.urlopen(request, timeout=30) as reply:
                assert json.load(reply)["tokens"] == found[-1]["ids"]
            assert found[-1]["decoded"] == found[-1]["streamed"] == TEXT, found[-1]
        assert server.metric("tokend_requests_total", status="OK") > 0
        assert server.stop() == 0
        assert not [line for line in server.logs if line["level"] == "error"], server.output
    return found


@main.command()
@click.argument("server_python")
@click.argument("client_python")
def call(server_python: str, client_python: str) -> None:
    """The oldest versions must answer as the pinned ones do, and with the same engines."""
    oldest, pinned = answers(server_python, client_python), answers(sys.executable, sys.executable)
    assert oldest == pinned, (oldest, pinned)
    print("The oldest versions give the same answers.")


main()
