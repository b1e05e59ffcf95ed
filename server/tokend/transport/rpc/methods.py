"""Every gRPC method, for whichever server moves their messages."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple

from tokend.errors import Draining, Overloaded
from tokend.scheduling.call import Call
from tokend.scheduling.limits import KIB, MIB, Limits
from tokend.scheduling.service import Service
from tokend.transport.rpc import unary
from tokend.transport.rpc.decode_stream import DecodeStream
from tokend.transport.rpc.encode_stream import EncodeStream
from tokend.transport.rpc.standard import HEALTH, REFLECTIONS, TOKENIZER, Health, HealthWatch, Reflection
from tokend.transport.rpc.stream import Channel, Stream

UnaryHandler = Callable[[Service, Call, bytes], Coroutine[Any, Any, bytes]]
StreamHandler = Callable[[Service, Call, Channel], Stream]

_UNARY: dict[str, UnaryHandler] = {
    "Encode": unary.encode,
    "EncodeBatch": unary.encode_batch,
    "EncodeChat": unary.encode_chat,
    "Render": unary.render,
    "Decode": unary.decode,
    "DecodeBatch": unary.decode_batch,
    "GetInfo": unary.get_info,
    "GetVocabulary": unary.get_vocabulary,
}
_STREAMS: dict[str, StreamHandler] = {"EncodeStream": EncodeStream, "DecodeStream": DecodeStream}
# The values of the metrics' method label.
METHODS = (*_UNARY, *_STREAMS)


class Method(NamedTuple):
    # Empty for the standard services, which are open to all and not counted.
    name: str
    unary: UnaryHandler | None = None
    stream: StreamHandler | None = None


def max_message_bytes(limits: Limits, method: Method) -> int:
    """A stream's message may hold a request that is over the limit, which then fails alone."""
    return 2 * limits.max_request_bytes + MIB if method.name else 4 * KIB


class Methods:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.health = health = Health()
        self.by_path = {
            **{f"/{TOKENIZER}/{name}": Method(name, unary=run) for name, run in _UNARY.items()},
            **{f"/{TOKENIZER}/{name}": Method(name, stream=run) for name, run in _STREAMS.items()},
            f"/{HEALTH}/Check": Method("", unary=health.check),
            f"/{HEALTH}/Watch": Method("", stream=partial(HealthWatch, health)),
            **{f"/{name}/ServerReflectionInfo": Method("", stream=Reflection) for name in REFLECTIONS},
        }
        self._streams: set[Stream] = set()
        self._counted_streams = 0
        self._gauge = service.metrics.streams.series(service.worker)
        self._is_draining = False

    async def serve_stream(self, handler: StreamHandler, opening: Call, channel: Channel) -> None:
        counted = opening.is_counted
        if self._is_draining:
            raise Draining("the worker is shutting down; connect again")
        if counted and self._counted_streams >= (limit := self.service.limits.max_streams):
            raise Overloaded(
                f"the worker has {limit} open streams; close some, or raise the server's --max-streams"
            )
        opening.is_counted = False  # From here on, its requests are.
        self._streams.add(stream := handler(self.service, opening, channel))
        self._count_streams(counted)
        try:
            await stream.serve()
        finally:
            self._streams.remove(stream)
            self._count_streams(-counted)

    def drain(self) -> None:
        """Streams answer what they have read, and end."""
        self._is_draining = True
        for stream in self._streams:
            stream.drain()

    def _count_streams(self, change: int) -> None:
        self._counted_streams += change
        self._gauge.set(self._counted_streams)
