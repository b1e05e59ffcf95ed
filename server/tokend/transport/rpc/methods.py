"""Every gRPC method, for whichever server moves their messages."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tokend.errors import Draining
from tokend.scheduling.bound import Bound, Holding
from tokend.scheduling.call import Call
from tokend.scheduling.limits import KIB, MIB, Limits
from tokend.scheduling.service import Service
from tokend.transport.credentials import BearerToken
from tokend.transport.rpc import forwarded_render, unary
from tokend.transport.rpc.decode_stream import DecodeStream
from tokend.transport.rpc.encode_stream import EncodeStream
from tokend.transport.rpc.standard import HEALTH, REFLECTIONS, TOKENIZER, Health, HealthWatch, Reflection
from tokend.transport.rpc.stream import Channel, Stream
from tokend.upstream.engines import Engines

UnaryHandler = unary.Handler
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
# The values of the metrics' method label.
METHODS = (*_UNARY, "EncodeStream", "DecodeStream")
# Calls that are open at once, on one connection and on all of a worker's together.
MAX_CALLS = 16384
# Calls that need no token have room of their own: in all, on one connection, and in bytes.
_TOKENLESS_CALLS, _TOKENLESS_CALLS_EACH, TOKENLESS_BYTES = 4096, 100, 4 * KIB


class Method(NamedTuple):
    # Empty for the standard services, which are open to all and not counted.
    name: str
    unary: UnaryHandler | None = None
    stream: StreamHandler | None = None


def max_message_bytes(limits: Limits, method: Method) -> int:
    """A stream's message may hold a request that is over the limit, which then fails alone."""
    return 2 * limits.max_request_bytes + MIB if method.name else TOKENLESS_BYTES


def tokenless_bound() -> Bound:
    refusal = "this caller has too many health and reflection calls open; close some"
    return Bound(_TOKENLESS_CALLS, refusal, most_each=_TOKENLESS_CALLS_EACH)


class Methods:
    def __init__(self, service: Service, engines: Engines, token: BearerToken | None) -> None:
        self.service, self.token = service, token
        self.health = health = Health()
        render = partial(forwarded_render.render, engines) if engines.forwarders else unary.render
        streams: dict[str, StreamHandler] = {
            "EncodeStream": partial(EncodeStream, render),
            "DecodeStream": DecodeStream,
        }
        by_path = {
            **{
                f"/{TOKENIZER}/{name}": Method(name, unary=run)
                for name, run in (_UNARY | {"Render": render}).items()
            },
            **{f"/{TOKENIZER}/{name}": Method(name, stream=run) for name, run in streams.items()},
            f"/{HEALTH}/Check": Method("", unary=health.check),
            f"/{HEALTH}/Watch": Method("", stream=partial(HealthWatch, health)),
            **{f"/{name}/ServerReflectionInfo": Method("", stream=Reflection) for name in REFLECTIONS},
        }
        self.by_path = {path.encode(): method for path, method in by_path.items()}
        self._streams: set[Stream] = set()
        self._stream_slots = Bound(
            service.limits.max_streams,
            f"the worker has {service.limits.max_streams} open streams, and this caller has the most; "
            "close some, or raise the server's --max-streams",
            service.metrics.streams.series(service.worker),
        )
        self._tokenless_slots = tokenless_bound()
        self._is_draining = False

    async def serve_stream(self, handler: StreamHandler, opening: Call, channel: Channel) -> None:
        if self._is_draining:
            raise Draining("the worker is shutting down; connect again")
        slots = self._stream_slots if opening.method else self._tokenless_slots
        (slot := Holding(slots, opening.caller.key, opening.fail)).reserve(1)
        opening.is_counted = False  # From here on, its requests are.
        self._streams.add(stream := handler(self.service, opening, channel))
        try:
            await stream.serve()
        finally:
            self._streams.remove(stream)
            slot.free()

    def drain(self) -> None:
        """Streams answer what they have read, and end."""
        self._is_draining = True
        for stream in self._streams:
            stream.drain()
