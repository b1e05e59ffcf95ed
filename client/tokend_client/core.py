"""What both clients share: their settings, their streams, and the rule for retries."""

import math
import random
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from time import monotonic
from typing import Any, TypeVar

from tokend_client import errors
from tokend_client.connections import SURVEY_TIMEOUT, Connection, Connections, Survey, Tls
from tokend_client.duplex import AsyncDuplex, Conversation, Headers, ThreadDuplex, Waiter
from tokend_client.errors import FingerprintMismatch, InvalidArgument, TokendError, Unavailable
from tokend_client.pipeline import MAX_REQUEST_BYTES, Pipeline
from tokend_client.requests import Requests
from tokend_client.sequences import Operation, SequenceLink

C = TypeVar("C", bound=Conversation)

# Other connections are probably fine, so the first retries do not wait. The last delay repeats.
_RETRY_DELAYS = (0, 0, 0.01, 0.03, 0.1, 0.2, 0.4, 0.8, 1.0)
# A stream that breaks this often in a row may have been refused, with the reason lost on the way.
PROBE_AFTER_FAILURES = 3
# gRPC takes a far longer timeout for one that has passed.
_FOREVER = 365 * 86400


class ClientCore(ABC):
    _library: Any
    _duplex: type[ThreadDuplex | AsyncDuplex]

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        model: str | None = None,
        timeout: float | None = 30.0,
        retries: int = 12,
        fingerprint: str | Mapping[str, str] | None = None,
        token: str | None = None,
        tls: Tls | None = None,
        connections: int | None = None,
        coalesce: bool = True,
    ) -> None:
        """
        Args:
            address: `host:port`, `unix:PATH`, or `dns:///name:port` for round-robin over a pool.
            model: For calls that name none. The default is the server's first.
            timeout: Seconds for each call, retries included. None means no limit.
            retries: How often a call is sent again when no server answers. Twelve take about 5 s.
            fingerprint: Accept only these tokenizer files. With several models, one for each name.
            token: The server's bearer token.
            tls: Connect with TLS.
            connections: A fixed number, instead of one to each worker.
            coalesce: Let concurrent encode calls share messages.
        """
        self._address, self._retries, self._coalesce = address, retries, coalesce
        self._timeout = math.inf if timeout is None else timeout
        self._headers: Headers = (("authorization", _header(f"Bearer {token}", "token")),) if token else ()
        self._requests = Requests(model, fingerprint)
        self._connections = Connections(
            self._library, address, tls, connections, self._start_survey, self._close
        )
        self._links: dict[str, SequenceLink] = {}
        self._opening = threading.Lock()
        # One entry for each call in progress; a list because its append and pop are atomic.
        self._in_progress: list[None] = []

    @abstractmethod
    def _start_survey(self, survey: Survey) -> None: ...

    @abstractmethod
    def _close(self, connection: Connection) -> None: ...

    def _should_share(self, method: str, request: bytes) -> bool:
        """A lone call goes directly, which is quickest. So does a retry."""
        return (
            len(self._in_progress) > 1
            and len(request) <= MAX_REQUEST_BYTES
            and method in ("Encode", "EncodeChat")
            and self._coalesce
        )

    def _start_unary(self, method: str, request: bytes, deadline: float, request_id: str | None) -> Any:
        """The reply, or on an asyncio channel its awaitable."""
        now, headers = monotonic(), self._headers
        if request_id:
            headers += (("x-request-id", _header(request_id, "request_id")),)
        call = self._connections.pick(now).unary(method)
        return call(
            request, timeout=None if deadline == math.inf else deadline - now, metadata=headers or None
        )

    def _share(
        self, method: str, request: bytes, deadline: float, request_id: str | None, waiter: Waiter
    ) -> tuple[Pipeline, int]:
        now = monotonic()
        connection = self._connections.pick(now)
        pipeline = connection.pipeline
        if pipeline is None or pipeline.ending:
            with self._opening:
                pipeline = connection.pipeline
                if pipeline is None or pipeline.ending:
                    pipeline = connection.pipeline = self._begin(Pipeline(), connection, "EncodeStream")
        request_id = request_id and _header(request_id, "request_id")
        return pipeline, pipeline.submit(method == "EncodeChat", request, now, deadline, request_id, waiter)

    def _submit(self, operation: Operation, waiter: Waiter) -> SequenceLink:
        name, pin = self._requests.choose(operation.states[0]._model)
        with self._opening:
            link = self._links.get(name)
            if link is None or link.ending:
                connection = self._connections.pick(monotonic())
                self._links = {other: kept for other, kept in self._links.items() if not kept.ending}
                link = self._links[name] = self._begin(
                    SequenceLink(self, name, pin), connection, "DecodeStream"
                )
        link.submit(operation, waiter)
        return link

    def _begin(self, conversation: C, connection: Connection, method: str) -> C:
        conversation.duplex = self._duplex(
            conversation, connection.stream(method), self._headers, self._address
        )
        return conversation

    def _probe(self, operation: Operation, deadline: float) -> tuple[str, bytes, float, None]:
        """A unary call that fails for the same reasons as opening the operation's stream.

        Some proxies pass on only the reset of a refused stream, and not its status.
        """
        request = self._requests.decode((), True, operation.states[0]._model)
        return "Decode", request, min(deadline, monotonic() + SURVEY_TIMEOUT), None

    def _deadline(self, timeout: float | None) -> float:
        seconds = self._timeout if timeout is None else timeout
        return monotonic() + seconds if seconds < _FOREVER else math.inf

    def _retry_delay(self, error: TokendError, failures: int, deadline: float) -> float:
        """How long to wait before the next try. Raises the error if there should be none."""
        if self._connections.closed:
            raise errors.closed() from None
        if failures > self._retries or not isinstance(error, Unavailable | FingerprintMismatch):
            raise error from None
        if isinstance(error, FingerprintMismatch):
            return 0.0  # The next replica may have the right files, but waiting will not change these.
        self._connections.note_failure()
        delay = _RETRY_DELAYS[min(failures, len(_RETRY_DELAYS)) - 1] * random.uniform(0.8, 1.2)
        if monotonic() + delay >= deadline:
            raise error from None
        return delay


def _header(given: object, name: str) -> str:
    value = str(given)
    if not (value.isascii() and value.isprintable() and len(value) <= 4096):
        raise InvalidArgument(f"{name} travels in a header; use at most 4,096 characters of printable ASCII")
    return value
