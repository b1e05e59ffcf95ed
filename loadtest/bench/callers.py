"""Clients for the peers, as lean as Python allows, so that a peer is not charged for its caller."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

import grpc
import httptools
import msgspec

from loadtest.bench.models import HEADLINE
from loadtest.bench.programs import plain_sidecar

T = TypeVar("T")
R = TypeVar("R")

ENCODE = "/tokend.v1.Tokenizer/Encode"
COMPLETIONS, CHAT = "/v1/completions/render", "/v1/chat/completions/render"


class _Rendered(msgspec.Struct):
    token_ids: list[int]


_decode_rendered = msgspec.json.Decoder(list[_Rendered] | _Rendered).decode


def http_request(path: str, model: str = HEADLINE, **fields: Any) -> bytes:
    body = msgspec.json.encode({"model": model, "max_tokens": 1, **fields})
    head = f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body


def rendered_ids(body: bytes) -> list[int]:
    reply = _decode_rendered(body)
    return (reply[0] if isinstance(reply, list) else reply).token_ids


def rendering(exchange: Callable[[bytes], bytes], model: str, field: str) -> Callable[[Any], list[int]]:
    """From the value of "prompt" or of "messages" to its ids."""
    path = CHAT if field == "messages" else COMPLETIONS
    return lambda value: rendered_ids(exchange(http_request(path, model, **{field: value})))


class _Replies:
    def __init__(self, on_reply: Callable[[bytes], object]) -> None:
        self._parts: list[bytes] = []
        self._on_reply = on_reply
        self.on_body = self._parts.append
        self.parser = httptools.HttpResponseParser(self)  # type: ignore[arg-type,unused-ignore]

    def on_message_complete(self) -> None:
        body = b"".join(self._parts)
        self._parts.clear()
        if self.parser.get_status_code() != 200:
            raise RuntimeError(f"a server refused a request: {body[:300]!r}")
        self._on_reply(body)


@contextlib.contextmanager
def http_caller(address: str) -> Iterator[Callable[[bytes], bytes]]:
    """Gives a function from a whole request to the reply's body, on one kept-alive connection."""
    host, _, port = address.rpartition(":")
    bodies: list[bytes] = []
    replies = _Replies(bodies.append)

    def exchange(request: bytes) -> bytes:
        connection.sendall(request)
        while not bodies:
            if not (data := connection.recv(1 << 18)):
                raise ConnectionError(f"{address} closed the connection")
            replies.parser.feed_data(data)
        return bodies.pop()

    with socket.create_connection((host, int(port))) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield exchange


class _HttpConnection(asyncio.Protocol):
    reply: asyncio.Future[bytes]

    def __init__(self) -> None:
        self._replies = _Replies(lambda body: self.reply.set_result(body))

    def data_received(self, data: bytes) -> None:
        self._replies.parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        if hasattr(self, "reply") and not self.reply.done():
            self.reply.set_exception(error or ConnectionError("the server closed the connection"))


@contextlib.asynccontextmanager
async def async_vllm(port: int, connections: int) -> AsyncIterator[Callable[[str], Awaitable[list[int]]]]:
    loop = asyncio.get_running_loop()
    opened = [await loop.create_connection(_HttpConnection, "127.0.0.1", port) for _ in range(connections)]
    idle, turns = list(opened), asyncio.Semaphore(connections)

    async def encode(text: str) -> list[int]:
        async with turns:
            transport, connection = idle.pop()
            connection.reply = loop.create_future()
            transport.write(http_request(COMPLETIONS, prompt=text))
            body = await connection.reply
            idle.append((transport, connection))
        return rendered_ids(body)

    try:
        yield encode
    finally:
        for transport, _ in opened:
            transport.close()


def sidecar_method(channel: Any) -> Callable[[str], Any]:
    """On a channel of either kind. The reply has `.ids`."""
    call = channel.unary_unary(
        ENCODE, plain_sidecar.Request.SerializeToString, plain_sidecar.Reply.FromString
    )
    return lambda text: call(plain_sidecar.Request(text=text))


def channel_to(address: str, library: Any = grpc) -> Any:
    return library.insecure_channel(address, [("grpc.max_receive_message_length", -1)])


def time_each(call: Callable[[T], R], inputs: Iterable[T]) -> tuple[list[float], list[R]]:
    seconds, results = [], []
    for value in inputs:
        started = time.perf_counter()
        results.append(call(value))
        seconds.append(time.perf_counter() - started)
    return seconds, results
