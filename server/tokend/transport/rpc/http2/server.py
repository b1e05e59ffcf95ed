"""A worker's gRPC server: its sockets, and which call each new HTTP/2 stream is."""

import asyncio
import math
import random
import socket
from collections.abc import Iterable
from functools import partial

from tokend.errors import Overloaded, RequestError, Unimplemented
from tokend.scheduling.call import Headers
from tokend.transport.acceptor import Acceptor
from tokend.transport.rpc.http2 import framing
from tokend.transport.rpc.http2.connection import MAX_CALLS, Http2Connection
from tokend.transport.rpc.http2.rpc import Rpc, StreamRpc, UnaryRpc
from tokend.transport.rpc.methods import Methods
from tokend.transport.tls import Tls


class Http2Server:
    def __init__(self, methods: Methods, tls: Tls | None, timeout: float, max_connection_age: float) -> None:
        self.methods = methods
        self.open_calls = 0
        self._by_path = {path.encode(): method for path, method in methods.by_path.items()}
        self._max_connection_age = max_connection_age or math.inf
        connect = partial(Http2Connection, self)
        self._acceptor = Acceptor(methods.service, connect, tls.http2 if tls else None, timeout)

    def start(self, listeners: Iterable[socket.socket]) -> None:
        for listener in listeners:
            self._acceptor.listen(listener)

    async def stop(self, grace: float) -> None:
        """Takes no new calls, and gives accepted ones up to `grace` seconds."""
        stopping = asyncio.create_task(self._acceptor.stop(grace))
        # Clients must hear that the connection is closing first, or they reopen their streams on it.
        await asyncio.wait([stopping], timeout=0.05)
        self.methods.drain()
        await stopping

    def connection_age(self) -> float:
        """With jitter, so that clients which came together do not all leave together."""
        return self._max_connection_age * random.uniform(0.9, 1.1)

    def new_rpc(self, connection: Http2Connection, stream_id: int, headers: Headers) -> Rpc:
        self.open_calls += 1
        method = self._by_path.get(headers.get(b":path", b""))
        is_grpc = headers.get(b"content-type", b"").startswith(framing.CONTENT_TYPE)
        if method is None or not is_grpc or headers[b":method"] != b"POST" or self.open_calls > MAX_CALLS:
            return self._refuse(Rpc(connection, stream_id), headers, is_grpc, method is not None)
        if method.unary is not None:
            unary = UnaryRpc(connection, stream_id)
            unary.handler = method.unary
            unary.open(method.name, headers)
            return unary
        assert method.stream is not None
        stream = StreamRpc(connection, stream_id)
        stream.open(method.name, headers)
        stream.start(method, method.stream)
        return stream

    def _refuse(self, rpc: Rpc, headers: Headers, is_grpc: bool, is_known: bool) -> Rpc:
        error: RequestError
        if not is_grpc or headers[b":method"] != b"POST":
            self.methods.service.count_refusal("protocol")
            error = Unimplemented("this port serves gRPC; the HTTP routes are on the address of --http")
            # Not 200, which a plain HTTP client would take for success.
            rpc.refuse(error, b"405" if is_grpc else b"415")
        elif not is_known:
            self.methods.service.count_refusal("unknown_method")
            rpc.refuse(Unimplemented("there is no such method; check its name, or upgrade the server"))
        else:
            self.methods.service.count_refusal("capacity")
            rpc.refuse(Overloaded(f"the worker has {MAX_CALLS} open calls; retry later, or add capacity"))
        return rpc
