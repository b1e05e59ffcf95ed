"""One connection to each of the server's workers.

A connection stays with the worker that accepted it, so a client with one would use one core. A
survey asks each connection which worker it has, and opens more until it has them all. It runs in
the background: after the first call, soon after a failure, and every few seconds of use.
"""

import json
import math
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import count
from os import PathLike
from pathlib import Path
from time import monotonic
from typing import Any

import grpc

from tokend_client import errors
from tokend_client.pipeline import Pipeline
from tokend_client.proto import wire_pb2 as wire

SURVEY_TIMEOUT = 2.0
_SURVEY_EVERY = 4.0
_LONGEST_PATIENCE = 60.0
_SURVEY_AFTER_FAILURE = 1.0
# On TCP the kernel picks the worker. This many tries each miss a given one less than once in 1,000.
_TRIES_PER_WORKER = 7
# A connection that is no longer wanted stays open this long, for the calls that are still on it.
_RETIREMENT = 120.0

_OPTIONS: list[tuple[str, Any]] = [
    # Otherwise channels to one address share a single connection.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    # Newer gRPC goes by this one instead, and would wait a minute.
    ("grpc.http2.ping_timeout_ms", 10_000),
    # The client retries for itself, and gRPC's retries keep a copy of every request.
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    # Prompts should not leave through a proxy that was set for the web.
    ("grpc.enable_http_proxy", 0),
]
_POOL_SCHEMES = ("dns:", "ipv4:", "ipv6:")
_ROUND_ROBIN = json.dumps(
    {"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}
)


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. With no `ca`, the usual public roots; `cert` and `key` are for mutual TLS."""

    ca: str | PathLike[str] | None = None
    cert: str | PathLike[str] | None = None
    key: str | PathLike[str] | None = None
    # The name on the server's certificate, where it is not the address's host.
    server_name: str | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        if bool(self.cert) != bool(self.key):
            raise errors.InvalidArgument(
                "mutual TLS needs both a certificate and its key; give the missing one"
            )
        ca, key, cert = (Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.cert))
        return grpc.ssl_channel_credentials(ca, key, cert)


class Connection:
    """A channel of either kind, `grpc` or `grpc.aio`."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.pipeline: Pipeline | None = None
        self._methods: dict[str, Any] = {}

    def unary(self, method: str) -> Any:
        if method not in self._methods:
            self._methods[method] = self.channel.unary_unary(f"/tokend.v1.Tokenizer/{method}")
        return self._methods[method]

    def stream(self, method: str) -> Any:
        return self.channel.stream_stream(f"/tokend.v1.Tokenizer/{method}")


# Yields a connection to ask, and is sent its GetInfo reply, or None if there was none.
Survey = Generator[Connection, bytes | None, None]


class Connections:
    def __init__(
        self,
        library: Any,
        address: str,
        tls: Tls | None,
        fixed_count: int | None,
        start_survey: Callable[[Survey], None],
        close: Callable[[Connection], None],
    ) -> None:
        self._library, self._address, self._fixed_count = library, address, fixed_count
        self._start_survey, self._close = start_survey, close
        self._credentials = tls.credentials() if tls else None
        self._options = list(_OPTIONS)
        if address.startswith(_POOL_SCHEMES):
            self._options.append(("grpc.service_config", _ROUND_ROBIN))
        if tls and tls.server_name:
            self._options.append(("grpc.ssl_target_name_override", tls.server_name))
        self._active: list[Connection] = []
        self._retired: dict[Connection, float] = {}
        self._turns = count()
        # For threads that make their first calls together: a connection opened twice would never be closed.
        self._lock = threading.Lock()
        self._survey_at = math.inf if fixed_count else 0.0
        self._patience = _SURVEY_EVERY
        self.closed = False

    def pick(self, now: float) -> Connection:
        if self.closed:
            raise errors.closed()
        if not self._active:  # Not before now: an asyncio channel needs its running loop.
            with self._lock:
                wanted = self._fixed_count or 1
                self._active = self._active or [self._open(self._address) for _ in range(wanted)]
        if now >= self._survey_at:
            with self._lock:
                is_due, self._survey_at = now >= self._survey_at, math.inf
            if is_due:
                self._start_survey(self._survey())
        active = self._active
        return active[next(self._turns) % len(active)]

    def note_failure(self) -> None:
        if self._survey_at != math.inf:
            self._survey_at = min(self._survey_at, monotonic() + _SURVEY_AFTER_FAILURE)

    def close(self) -> None:
        self.closed = True
        for connection in [*self._active, *self._retired]:
            self._close(connection)

    def _open(self, address: str) -> Connection:
        if self._credentials is None:
            return Connection(self._library.insecure_channel(address, self._options))
        return Connection(self._library.secure_channel(address, self._credentials, self._options))

    def _survey(self) -> Survey:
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
            if len(found) >= workers or self.closed:
                break
            connection = self._open(address)
            _note((yield connection), connection, found)
            if connection not in found.values():
                self._close(connection)
        self._adopt(list(found.values()))
        # Less and less often if there is no other worker to find, or a proxy hides some.
        is_spread = 1 < workers <= len(found)
        self._patience = _SURVEY_EVERY if is_spread else min(2 * self._patience, _LONGEST_PATIENCE)
        self._survey_at = monotonic() + self._patience

    def _adopt(self, wanted: list[Connection]) -> None:
        now = monotonic()
        if wanted:
            unwanted = dict.fromkeys(self._active, now) | self._retired
            self._active = wanted
            self._retired = {
                connection: since for connection, since in unwanted.items() if connection not in wanted
            }
        for connection in [
            connection for connection, since in self._retired.items() if now - since > _RETIREMENT
        ]:
            del self._retired[connection]
            self._close(connection)
        if self.closed:
            self.close()


def _note(reply: bytes | None, connection: Connection, found: dict[tuple[str, int], Connection]) -> int:
    """Keeps the connection if it is the first to its worker, and gives the number of workers."""
    if reply is None:
        return 0
    info = wire.GetInfoResponse.FromString(reply)
    found.setdefault((info.server_id, info.worker), connection)
    return info.workers
