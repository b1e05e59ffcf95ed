"""gRPC and HTTP as a program in another language calls them: one connection, and no retry."""

import asyncio
import http.client
import re
import socket
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Self

import grpc
import msgspec

from harness.server import Server
from tokend_client.proto import wire_pb2 as wire

Transport = Literal["gRPC", "HTTP"]
TRANSPORTS: tuple[Transport, ...] = ("gRPC", "HTTP")
SERVICE = "/tokend.v1.Tokenizer/"
COMPLETIONS, CHAT = "/v1/completions/render", "/v1/chat/completions/render"
OK = "OK"
TIMEOUT = 120
_LIMIT = re.compile(rb"--max-|over \d")
APIS = {
    COMPLETIONS: wire.API_COMPLETIONS,
    CHAT: wire.API_CHAT,
    "/v1/messages/render": wire.API_MESSAGES,
    "/v1/responses/render": wire.API_RESPONSES,
}


class Request(NamedTuple):
    path: str
    body: bytes
    content_encoding: str = ""

    @property
    def transport(self) -> Transport:
        return "gRPC" if self.path.startswith(SERVICE) else "HTTP"


class Reply(NamedTuple):
    # OK, a gRPC code, an HTTP status, or the name of what broke the connection.
    status: str
    body: bytes

    @property
    def names_a_limit(self) -> bool:
        return self.status in ("400", "413", "INVALID_ARGUMENT") and bool(_LIMIT.search(self.body))

    def __str__(self) -> str:
        return OK if self.status == OK else f"{self.status}: {self.body[:200].decode(errors='replace')}"


def rpc(method: str, message: Any) -> Request:
    return Request(SERVICE + method, message.SerializeToString())


def post(route: str, **fields: Any) -> Request:
    return Request(route, msgspec.json.encode(fields))


def render(transport: Transport, route: str, **fields: Any) -> Request:
    """One body for either transport: gRPC's Render reads what the render routes do."""
    request = post(route, **fields)
    if transport == "HTTP":
        return request
    return rpc("Render", wire.RenderRequest(body=request.body, api=APIS[route]))


def encode(transport: Transport, text: str) -> Request:
    if transport == "HTTP":
        return post("/tokenize", prompt=text)
    return rpc("Encode", wire.EncodeRequest(text=text.encode()))


class _Ids(msgspec.Struct):
    tokens: list[int] = []
    token_ids: list[int] = []


def ids_of(request: Request, body: bytes) -> list[int]:
    """Of the reply to `encode`, or of the first prompt in the reply to `render`."""
    if request.transport == "HTTP":
        reply: _Ids | list[_Ids] = msgspec.json.Decoder(_Ids | list[_Ids]).decode(body)
        return reply[0].token_ids if isinstance(reply, list) else reply.tokens or reply.token_ids
    is_render = request.path.endswith("Render")
    encoding = wire.RenderResponse.FromString(body).prompts[0] if is_render else None
    return memoryview((encoding or wire.EncodeResponse.FromString(body)).ids).cast("I").tolist()


def open_channel(address: str, *options: tuple[str, int]) -> grpc.Channel:
    """It shares its connection with no other channel, so the server sees a caller of its own."""
    settings = {"use_local_subchannel_pool": 1, "enable_http_proxy": 0, "max_receive_message_length": -1}
    return grpc.insecure_channel(address, [*((f"grpc.{k}", v) for k, v in settings.items()), *options])


def open_socket(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), TIMEOUT)


def http_head(path: str, length: int) -> bytes:
    return f"POST {path} HTTP/1.1\r\nhost: tokend\r\ncontent-length: {length}\r\n\r\n".encode()


def start_rpc(channel: grpc.Channel, request: Request, *metadata: tuple[str, str]) -> Any:
    """On the wire, a unary call and a stream of one message are the same. This reads nothing until asked."""
    method: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(request.path)
    return method(request.body, TIMEOUT, metadata)


def grpc_reply(messages: Iterator[bytes]) -> Reply:
    try:
        return Reply(OK, b"".join(messages))
    except grpc.RpcError as error:
        return Reply(error.code().name, (error.details() or "").encode())


class PlainClient:
    """It connects when first used. Over HTTP it sends without looking whether the server has hung up."""

    def __init__(self, grpc_address: str, http_address: str, token: str = "") -> None:
        self._channel = open_channel(grpc_address)
        self._http = http.client.HTTPConnection(http_address, timeout=TIMEOUT)
        self._headers = {"authorization": f"Bearer {token}"} if token else {}

    @classmethod
    def of(cls, server: Server, token: str = "") -> Self:
        return cls(server.address, server.http, token)

    def send(self, request: Request) -> Reply:
        if request.transport == "gRPC":
            return grpc_reply(start_rpc(self._channel, request, *self._headers.items()))
        encoding = {"content-encoding": request.content_encoding} if request.content_encoding else {}
        try:
            self._http.request("POST", request.path, request.body, self._headers | encoding)
            reply = self._http.getresponse()
            return Reply(OK if reply.status == 200 else str(reply.status), reply.read())
        except (OSError, http.client.HTTPException) as error:
            self._http.close()
            return Reply(type(error).__name__, b"")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()
        self._http.close()


class AsyncHttp:
    """PlainClient's HTTP, for callers that are too many to have a thread each."""

    def __init__(self, address: str) -> None:
        self._host, _, self._port = address.rpartition(":")
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, request: Request) -> Reply:
        try:
            async with asyncio.timeout(TIMEOUT):
                self._streams = self._streams or await asyncio.open_connection(self._host, self._port)
                reader, writer = self._streams
                writer.write(http_head(request.path, len(request.body)) + request.body)
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                body = await reader.readexactly(int(re.findall(r"content-length: (\d+)", head)[0]))
        except (OSError, asyncio.IncompleteReadError) as error:
            self.close()
            return Reply(type(error).__name__, b"")
        if "connection: close" in head:
            self.close()
        status = head.split()[1]
        return Reply(OK if status == "200" else status, body)

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None
