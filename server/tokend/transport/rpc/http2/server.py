"""A worker's gRPC server: its sockets, and the call slots that its connections share."""

import asyncio
import math
import socket
from collections.abc import Iterable
from functools import partial

from tokend.scheduling.bound import Bound
from tokend.transport.acceptor import Acceptor
from tokend.transport.rpc.http2.connection import Http2Connection, Shared
from tokend.transport.rpc.methods import MAX_CALLS, Methods, tokenless_bound
from tokend.transport.tls import Tls


class Http2Server:
    def __init__(self, methods: Methods, tls: Tls | None, timeout: float, max_connection_age: float) -> None:
        self.methods = methods
        slots = Bound(
            MAX_CALLS,
            f"the worker has {MAX_CALLS} open calls, and this caller has the most; "
            "finish some, or add capacity",
        )
        shared = Shared(methods, slots, tokenless_bound(), max_connection_age or math.inf)
        connect = partial(Http2Connection, shared)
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
