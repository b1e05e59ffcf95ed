"""One real vLLM render server that takes on one set of arguments after another."""

import contextlib
import http.client
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from conformance import engine
from conformance.answers import post
from conformance.cases import Case
from conformance.suites import folder_of

# The status, and the reply if that is 200.
Outcome = tuple[int, Any]


@contextlib.contextmanager
def relaunchable(address: str | None) -> Iterator[str]:
    """The one at `address`, or else a new one."""
    if address:
        yield address
        return
    flags = ["--tool-call-parser", "hermes", "--middleware", "conformance.upstream_relaunch.relaunch"]
    with engine.running("upstream", folder_of("demo"), flags) as (started, _):
        yield started


def relaunch(address: str, folder: Path, flags: Sequence[str]) -> None:
    # vLLM writes the reasoning parser into this flag's default, where the next launch would find it.
    fresh = "--structured-outputs-config={}"
    with contextlib.closing(http.client.HTTPConnection(address, timeout=600)) as connection:
        status, reply = post(connection, "/relaunch", ["--model", str(folder), fresh, *flags])
    if status != 200:
        raise RuntimeError(f"vLLM did not take {flags}: {reply}")


def outcomes(address: str, model: str, cases: Iterable[Case]) -> Iterator[Outcome]:
    """Without the part of a request's id that may be random."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=300)) as connection:
        for case in cases:
            status, reply = post(connection, case.path, {"model": model, **case.body})
            for prompt in reply if isinstance(reply, list) else [reply]:
                if "request_id" in prompt and "mine" not in prompt["request_id"]:
                    prompt["request_id"] = prompt["request_id"][:5]
            yield status, reply if status == 200 else None


def fingerprint(address: str) -> Any:
    """Without the tag, which names the server."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=300)) as connection:
        connection.request("GET", "/inference/v1/render_fingerprint")
        reply = json.load(connection.getresponse())
    return reply | {"render_fingerprint": reply["render_fingerprint"].rpartition(":")[0]}


def contrast(ours: Any, theirs: Any, path: str = "") -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            yield from contrast(ours.get(key, "(absent)"), theirs.get(key, "(absent)"), f"{path}.{key}")
    elif isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and len(ours) == len(theirs):
        for index, (own, other) in enumerate(zip(ours, theirs, strict=True)):
            yield from contrast(own, other, f"{path}[{index}]")
    elif ours != theirs:
        yield f"{path}: tokend {ours!r:.160}, vLLM {theirs!r:.160}"
