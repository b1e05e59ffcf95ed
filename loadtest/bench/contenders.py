"""The three servers, behind one asyncio interface: text in, and a result that `ids_of` can read."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

import grpc

from loadtest.bench import callers
from loadtest.bench.lab import Lab
from tokend_client import AsyncClient

TOKEND, SIDECAR, VLLM = "tokend", "plain sidecar", "vllm-rs render"
NAMES = (TOKEND, SIDECAR, VLLM)
CALLERS = 256


@dataclass
class Running:
    encode: Callable[[str], Awaitable[Any]]
    pids: list[int]


@contextlib.asynccontextmanager
async def start(lab: Lab, name: str, *flags: object, coalesce: bool = True) -> AsyncIterator[Running]:
    if name == TOKEND:
        with lab.tokend(*flags) as server:
            async with AsyncClient(server.address, coalesce=coalesce) as client:
                yield Running(client.encode, server.worker_pids())
    elif name == SIDECAR:
        with lab.plain_sidecar() as peer:
            async with callers.channel_to(peer.address, grpc.aio) as channel:
                yield Running(callers.sidecar_method(channel), [peer.pid])
    else:
        with lab.vllm_rs() as peer:
            async with callers.async_vllm(peer.port, CALLERS) as encode:
                yield Running(encode, [peer.pid])


def ids_of(result: Any) -> Iterable[int]:
    return result if isinstance(result, list) else list(result.ids)
