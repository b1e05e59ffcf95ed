"""How a check with real neighbours asks them, and reports what it found."""

import contextlib
import http.client
import json
from collections.abc import Sequence
from typing import Any

import click

from conformance.answers import post
from conformance.cases import Case
from conformance.suites import BUILD


def require(condition: object, claim: str) -> None:
    if not condition:
        raise click.ClickException(f"it is not so that {claim}; see the logs in {BUILD}")
    click.echo(f"ok: {claim}")


def require_same(what: str, cases: Sequence[Case], expected: Sequence[Any], actual: Sequence[Any]) -> None:
    """Each answer starts with its status."""
    differences = [each for each in zip(cases, expected, actual, strict=True) if each[1] != each[2]]
    if differences:
        (BUILD / "differences.json").write_text(json.dumps(differences))
    refused = sum(answer[0] != 200 for answer in expected)
    require(not differences and refused < len(cases), f"{len(cases)} {what} ({refused} refused) are the same")


def send(address: str, path: str, body: object = None) -> tuple[int, Any]:
    """A GET, if there is no body."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=300)) as connection:
        if body is not None:
            return post(connection, path, body)
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, json.load(reply)
