"""gRPC's standard services: health and reflection."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

from google.protobuf import descriptor_pool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from tokend.errors import UnknownModel
from tokend.scheduling.call import Call
from tokend.scheduling.service import Service
from tokend.transport.rpc import messages
from tokend.transport.rpc.stream import Channel, Stream

TOKENIZER = "tokend.v1.Tokenizer"
HEALTH = "grpc.health.v1.Health"
# The two versions differ only in name.
REFLECTIONS = (reflection.SERVICE_NAME, reflection.SERVICE_NAME.replace("v1alpha", "v1"))

_REFLECTION = reflection.ReflectionServicer([TOKENIZER, HEALTH, reflection.SERVICE_NAME])


class Health:
    def __init__(self) -> None:
        self._serving = False
        self._changed = asyncio.Event()

    def set(self, serving: bool) -> None:
        self._serving = serving
        self._changed.set()
        self._changed = asyncio.Event()

    async def check(self, _service: Service, _call: Call, data: bytes) -> bytes:
        status = self._status(data)
        if status == HealthCheckResponse.SERVICE_UNKNOWN:
            raise UnknownModel(f"there is no such service; ask about '' or {TOKENIZER}")
        return HealthCheckResponse(status=status).SerializeToString()

    async def watch(self, channel: Channel, data: bytes) -> None:
        sent = None
        while True:
            if (status := self._status(data)) == sent:
                await self._changed.wait()
            else:
                sent = status
                await channel.write(HealthCheckResponse(status=status).SerializeToString())

    def _status(self, data: bytes) -> Any:
        if messages.parse(HealthCheckRequest, data).service not in ("", TOKENIZER):
            return HealthCheckResponse.SERVICE_UNKNOWN
        return HealthCheckResponse.SERVING if self._serving else HealthCheckResponse.NOT_SERVING


class HealthWatch(Stream):
    def __init__(self, health: Health, service: Service, opening: Call, channel: Channel) -> None:
        super().__init__(service, opening, channel)
        self._health = health

    async def _read(self) -> None:
        await self._health.watch(self._channel, await self._next_message() or b"")


class Reflection(Stream):
    async def _read(self) -> None:
        while (data := await self._next_message()) is not None:
            request = messages.parse(ServerReflectionRequest, data)
            requests = iter([_about_service(request)])
            replies: Iterable[Any] = _REFLECTION.ServerReflectionInfo(requests, None)  # type: ignore[arg-type]
            for reply in replies:
                reply.original_request.CopyFrom(request)
                await self._channel.write(reply.SerializeToString())


def _about_service(request: ServerReflectionRequest) -> ServerReflectionRequest:
    """grpcio finds no file by a method's name, but does by that of its service."""
    with contextlib.suppress(KeyError):
        method = descriptor_pool.Default().FindMethodByName(request.file_containing_symbol)
        return ServerReflectionRequest(file_containing_symbol=method.containing_service.full_name)
    return request
