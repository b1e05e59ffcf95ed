"""One connection to each of the server's workers.

A connection stays with the worker that accepted it, so a client with one would use one core.
Discovery asks each connection which worker it has, and opens more until it has them all. It runs in
the background: after the first call, soon after a failure, and every few seconds of use.
"""

import math
import threading
from collections.abc import Callable, Generator
from itertools import count
from time import monotonic
from typing import Any

from tokend_client.channels import Channels
from tokend_client.errors import TokendError
from tokend_client.proto import wire_pb2 as wire

DISCOVERY_TIMEOUT = 2.0
_DISCOVERY_EVERY = 4.0
_MAX_BACKOFF = 60.0
_DISCOVERY_AFTER_FAILURE = 1.0
# On TCP the kernel picks the worker. This many tries each miss a given one less than once in 1,000.
_TRIES_PER_WORKER = 7
# A connection that is no longer wanted stays open this long, for the calls that are still on it.
_RETIREMENT = 120.0


class Connection:
    """A channel of either kind, `grpc` or `grpc.aio`."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        # The EncodeStream that concurrent calls share.
        self.encoder: Any = None
        self._methods: dict[str, Any] = {}

    def unary(self, method: str) -> Any:
        if method not in self._methods:
            self._methods[method] = self.channel.unary_unary(f"/tokend.v1.Tokenizer/{method}")
        return self._methods[method]

    def stream(self, method: str) -> Any:
        return self.channel.stream_stream(f"/tokend.v1.Tokenizer/{method}")


# Yields a connection to ask, and is sent its GetInfo reply, or None if there was none.
Discovery = Generator[Connection, bytes | None, None]


class Connections:
    def __init__(
        self,
        channels: Channels,
        fixed_count: int | None,
        start_discovery: Callable[[Discovery], object],
        close: Callable[[Connection], None],
    ) -> None:
        self._channels, self._address, self._fixed_count = channels, channels.address, fixed_count
        self._start_discovery, self._close = start_discovery, close
        self._active: list[Connection] = []
        self._retired: dict[Connection, float] = {}
        # Opened by the discovery in progress.
        self._candidates: list[Connection] = []
        self._turns = count()
        # Held to open a connection or move it between those lists, so that `close` misses none.
        self._lock = threading.Lock()
        self._discover_at = math.inf if fixed_count else 0.0
        self._backoff = _DISCOVERY_EVERY
        # Why no call can be made any more.
        self.refusal = ""

    @property
    def is_open(self) -> bool:
        return bool(self._active) and not self.refusal

    def in_use(self) -> list[Connection]:
        with self._lock:
            return [*self._active, *self._retired, *self._candidates]

    def check_usable(self) -> None:
        if self.refusal:
            raise TokendError(self.refusal) from None

    def pick(self, now: float) -> Connection:
        if self.refusal or not self._active:  # Not before now: an asyncio channel needs its running loop.
            self.check_usable()
            with self._lock:
                self.check_usable()
                wanted = self._fixed_count or 1
                self._active = self._active or [self._open(self._address) for _ in range(wanted)]
        if now >= self._discover_at:
            with self._lock:
                is_due, self._discover_at = now >= self._discover_at, math.inf
            if is_due:
                self._start_discovery(self._discover())
        active = self._active
        return active[next(self._turns) % len(active)]

    def note_failure(self) -> None:
        if self._discover_at != math.inf:
            self._discover_at = min(self._discover_at, monotonic() + _DISCOVERY_AFTER_FAILURE)

    def close(self) -> None:
        if self.refusal:
            return
        with self._lock:
            self.refusal = "the client is closed; make a new one"
            connections = [*self._active, *self._retired, *self._candidates]
        for connection in connections:
            self._close(connection)

    def start_afresh(self) -> object:
        """In a forked child. Gives the parent's connections, which must be neither used nor freed."""
        inherited = self._active, self._retired, self._candidates
        self._active, self._retired, self._candidates, self._lock = [], {}, [], threading.Lock()
        self._discover_at = math.inf if self._fixed_count else 0.0
        return inherited

    def _open(self, address: str) -> Connection:
        return Connection(self._channels.open(address))

    def _discover(self) -> Discovery:
        found: dict[tuple[str, int], Connection] = {}
        workers = 0
        for connection in [*self._active, *self._retired]:
            if not 0 < workers <= len(found):
                workers = _note((yield connection), connection, found) or workers
        if self._address.startswith("unix:"):  # Each worker has a socket of its own.
            reached = {worker for _, worker in found}
            addresses = [f"{self._address}.{worker}" for worker in range(workers) if worker not in reached]
        else:
            addresses = [self._address] * (_TRIES_PER_WORKER * workers)
        for address in addresses:
            with self._lock:
                if len(found) >= workers or self.refusal:
                    break
                self._candidates.append(connection := self._open(address))
            _note((yield connection), connection, found)
            if connection not in found.values():
                self._close(connection)
        with self._lock:
            expired = self._adopt(list(found.values()))
        for connection in expired:
            self._close(connection)
        # Less and less often if there is no other worker to find, or a proxy hides some.
        is_spread = 1 < workers <= len(found)
        self._backoff = _DISCOVERY_EVERY if is_spread else min(2 * self._backoff, _MAX_BACKOFF)
        self._discover_at = monotonic() + self._backoff

    def _adopt(self, wanted: list[Connection]) -> list[Connection]:
        """Gives the retired connections that are due to be closed."""
        now, self._candidates = monotonic(), []
        if wanted:
            unwanted = dict.fromkeys(self._active, now) | self._retired
            self._active = wanted
            self._retired = {
                connection: since for connection, since in unwanted.items() if connection not in wanted
            }
        expired = [connection for connection, since in self._retired.items() if now - since > _RETIREMENT]
        for connection in expired:
            del self._retired[connection]
        return expired


def _note(reply: bytes | None, connection: Connection, found: dict[tuple[str, int], Connection]) -> int:
    """Keeps the connection if it is the first to its worker, and gives the number of workers."""
    if reply is None:
        return 0
    info = wire.GetInfoResponse.FromString(reply)
    found.setdefault((info.server_id, info.worker), connection)
    return info.workers
