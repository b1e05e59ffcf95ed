"""Callers that take room in a worker, and then do nothing. Each holds it until its stack closes."""

import contextlib
import itertools
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing

import httptools

from harness.server import Server
from loadtest.faults import frames
from loadtest.faults.plain_clients import (
    OK,
    SERVICE,
    Reply,
    Request,
    Transport,
    grpc_reply,
    http_head,
    open_channel,
    open_socket,
    start_rpc,
)

HEALTH_WATCH = "/grpc.health.v1.Health/Watch"
_WAVE = 256


def stall_uploads(stack: ExitStack, server: Server, transport: Transport, sizes: list[int]) -> None:
    """Each declares its size, and sends nothing more."""
    if transport == "HTTP":
        for size in sizes:
            stack.enter_context(open_socket(server.http)).sendall(http_head("/tokenize", size))
    else:
        _open_calls(stack, server, SERVICE + "Encode", list(map(frames.message_prefix, sizes)))


def abandon_uploads(stack: ExitStack, server: Server, transport: Transport, sizes: list[int]) -> None:
    """Each sends all but the last of its bytes."""
    for size in sizes:
        with contextlib.suppress(ConnectionError):  # The server may turn it away.
            if transport == "HTTP":
                connection = stack.enter_context(open_socket(server.http))
                connection.sendall(http_head("/tokenize", size) + b" " * (size - 1))
            else:
                peer = stack.enter_context(closing(frames.RawPeer(server.address)))
                peer.send(frames.opening(1, SERVICE + "Encode"))
                peer.upload(1, frames.message_prefix(size) + bytes(size - 1))


def leave_calls_open(stack: ExitStack, server: Server, count: int) -> None:
    _open_calls(stack, server, SERVICE + "Encode", [b""] * count)


def watch_health(stack: ExitStack, server: Server, count: int) -> None:
    _open_calls(stack, server, HEALTH_WATCH, [frames.message_prefix(0)] * count)


def _open_calls(stack: ExitStack, server: Server, path: str, starts: list[bytes]) -> None:
    peer = stack.enter_context(closing(frames.RawPeer(server.address)))
    calls = [
        frames.opening(stream, path) + frames.frame(frames.DATA, 0, stream, data) * bool(data)
        for stream, data in zip(itertools.count(1, 2), starts)
    ]
    with contextlib.suppress(ConnectionError):  # The server may turn it away.
        for start in range(0, len(calls), _WAVE):
            peer.send(b"".join(calls[start : start + _WAVE]))


def send_unread(stack: ExitStack, server: Server, requests: list[Request]) -> Callable[[], list[Reply]]:
    """On one connection. Returns once replies wait to be read, with a function that reads them at last."""
    if requests[0].transport == "gRPC":
        # A fixed small window, or gRPC would read megabytes on the caller's behalf.
        channel = stack.enter_context(open_channel(server.address, ("grpc.http2.bdp_probe", 0)))
        calls = [start_rpc(channel, request) for request in requests]
        for call in calls:
            call.initial_metadata()
        return lambda: [grpc_reply(call) for call in calls]
    connection = stack.enter_context(open_socket(server.http))
    connection.sendall(b"".join(http_head(path, len(body)) + body for path, body, _ in requests))
    connection.recv(1, socket.MSG_PEEK)
    return lambda: _Pipeline().read(connection, len(requests))


class _Pipeline:
    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._replies: list[Reply] = []
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)  # type: ignore[arg-type,unused-ignore]

    def read(self, connection: socket.socket, count: int) -> list[Reply]:
        with contextlib.suppress(ConnectionError):
            while len(self._replies) < count and (data := connection.recv(1 << 18)):
                self._parser.feed_data(data)
        return self._replies + [Reply("no reply", b"")] * (count - len(self._replies))

    def on_message_complete(self) -> None:
        status = self._parser.get_status_code()
        self._replies.append(Reply(OK if status == 200 else str(status), b"".join(self._parts)))
        self._parts.clear()
