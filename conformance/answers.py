"""Asks a server for a suite's cases, and keeps only the fields that are compared."""

import contextlib
import hashlib
import http.client
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from conformance.cases import Case
from conformance.suites import Suite, folder_of
from harness.server import Server

# The fields of each prompt in a reply, or the message of a refusal.
Answer = list[dict[str, Any]] | str


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def post(connection: http.client.HTTPConnection, path: str, body: object) -> tuple[int, Any]:
    connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
    reply = connection.getresponse()
    data = reply.read()
    if reply.status >= 500:  # vLLM closes the connection after a fault of its own, and does not say so.
        connection.close()
    return reply.status, json.loads(data)


def ask(address: str, model: str, cases: Iterable[Case], fields: Sequence[str]) -> Iterator[Answer]:
    with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        for case in cases:
            status, reply = post(connection, case.path, {"model": model, **case.body})
            if status != 200 and "status" in fields:
                yield [{"status": status}]
                continue
            if status != 200:
                yield f"{status} {reply['error']['message']}"
                continue
            prompts = reply if isinstance(reply, list) else [reply]
            yield [{path: _follow(prompt, path) for path in fields} for prompt in prompts]


def _follow(value: Any, path: str) -> Any:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def start_tokend(suites: Sequence[Suite]) -> Server:
    """One server for suites that have the same flags. Each is a model, under the suite's name."""
    sources = [f"{suite.name}={folder_of(suite.model)}" for suite in suites]
    templates = [f"--chat-template={suite.name}={suite.template}" for suite in suites if suite.template]
    return Server(*sources, *templates, *suites[0].all_tokend_flags())
