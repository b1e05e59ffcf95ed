"""Asks an engine for its ids, over vLLM's HTTP routes. It follows no redirect and uses no proxy."""

import contextlib
import http.client
import json
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from tokend.cli.verify.probes import Probe

_RENDER_ROUTES = {
    "completions": "/v1/completions/render",
    "chat": "/v1/chat/completions/render",
    "messages": "/v1/messages/render",
    "responses": "/v1/responses/render",
}
_MAX_REPLY_BYTES = 256 << 20
_ADVICE = {
    401: "give its API key with --engine-token-file",
    403: "give its API key with --engine-token-file",
    404: "check the route, and the name in --engine-model",
}


class Refused(Exception):
    """One side will not encode this probe, though it may encode others."""


class Engine:
    def __init__(
        self, url: str, model: str | None, token: str | None, ca: Path | None, timeout: float
    ) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
                raise ValueError
            self._host, self._port = parts.hostname, parts.port
        except ValueError:
            raise click.ClickException("the URL must look like http://HOST:PORT/tokenize") from None
        try:
            self._tls = ssl.create_default_context(cafile=ca) if parts.scheme == "https" else None
        except OSError:
            raise click.ClickException(f"{ca} holds no certificate; give --engine-ca a PEM file") from None
        self._origin, self._timeout = f"{parts.scheme}://{parts.netloc}", timeout or None
        self._named, self._paths = _paths(parts.path.rstrip("/"))
        self._fields = {"model": model} if model else {}
        self._headers = {"content-type": "application/json"}
        if token:
            self._headers["authorization"] = f"Bearer {token}"

    def encode(self, probe: Probe) -> list[int]:
        path = self._paths[probe.api]
        required = {"model": probe.model, "max_tokens": 1} if probe.api == "messages" else {}
        status, data = self._post(path, required | self._fields | probe.request)
        try:
            reply = json.loads(data)
        except (ValueError, RecursionError):
            reply = None
        if status != 200:
            answer = f"{status} {_message(reply, data)!r}"
            if status in (400, 413, 422, 501) or (status == 404 and path != self._named):
                raise Refused(answer)
            advice = _ADVICE.get(status, "check that this is the engine's own address, and that it is up")
            raise click.ClickException(f"{self._origin}{path} answered {answer}; {advice}")
        reply = reply[0] if isinstance(reply, list) and reply else reply
        ids = reply.get("token_ids", reply.get("tokens")) if isinstance(reply, dict) else None
        if not isinstance(ids, list) or not all(type(token_id) is int for token_id in ids):
            raise click.ClickException(
                f"{self._origin}{path} answered with no list of ids in tokens or token_ids; "
                "name a route that works like vLLM's"
            )
        return ids

    def _post(self, path: str, request: dict[str, Any]) -> tuple[int, bytes]:
        try:
            connection = (
                http.client.HTTPSConnection(self._host, self._port, timeout=self._timeout, context=self._tls)
                if self._tls
                else http.client.HTTPConnection(self._host, self._port, timeout=self._timeout)
            )
            with contextlib.closing(connection):
                connection.request("POST", path, json.dumps(request).encode(), self._headers)
                reply = connection.getresponse()
                return reply.status, reply.read(_MAX_REPLY_BYTES)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise click.ClickException(
                f"cannot call the engine at {self._origin}{path} ({error!r}); check that it runs there"
            ) from None


def _paths(path: str) -> tuple[str, dict[str, str]]:
    """The route that the user named, and the route for each API."""
    for route in _RENDER_ROUTES.values():
        if path.endswith(route):
            return path, {api: path.removesuffix(route) + each for api, each in _RENDER_ROUTES.items()}
    path = "/tokenize" if path in ("", "/v1") else path
    root = path.rpartition("/")[0]
    return path, {api: root + each for api, each in _RENDER_ROUTES.items()} | {
        "completions": path,
        "chat": path,
    }


def _message(reply: Any, data: bytes) -> str:
    error = reply.get("error", reply) if isinstance(reply, dict) else None
    message = error.get("message") if isinstance(error, dict) else None
    return str(message or data[:1000].decode(errors="replace"))[:300]
