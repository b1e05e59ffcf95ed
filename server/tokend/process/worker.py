"""One worker process: an event loop with every transport on it, over one service."""

import asyncio
import gc
import os
import signal
import sys
import time
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

import uvloop

from tokend.process import host, logs, tracing
from tokend.process.listeners import HttpListener, Listeners, listen_on
from tokend.process.settings import Lifecycle
from tokend.process.stamps import Stamps
from tokend.scheduling.service import Catalog, Service
from tokend.transport.acceptor import Acceptor
from tokend.transport.credentials import BearerToken
from tokend.transport.http.app import App
from tokend.transport.http.connection import HttpConnection
from tokend.transport.rpc.grpcio_server import GrpcioServer
from tokend.transport.rpc.http2 import Http2Server
from tokend.transport.rpc.methods import Methods
from tokend.transport.tls import Tls
from tokend.upstream.engine_profile import EngineProfile
from tokend.upstream.engines import Engines

if TYPE_CHECKING:
    from tokend.telemetry.tracer import Tracer

GrpcServerName = Literal["nghttp2", "grpcio"]

# Tells a worker that its replacement is serving. Unlike SIGTERM, this is no shutdown of the server.
RETIRE = signal.SIGUSR1

# The monitor address gets this share of the connections that HTTP may have.
_MONITOR_SHARE = 1 / 8
_BEAT_SECONDS = 0.25
_BEATS_PER_FULL_COLLECTION = 20


@dataclass(frozen=True)
class WorkerPlan:
    """All that the supervisor prepares, and that every worker inherits."""

    catalog: Catalog
    # By the model's name.
    profiles: dict[str, EngineProfile]
    listeners: Listeners
    token: BearerToken | None
    tls: Tls | None
    grpc_server: GrpcServerName
    lifecycle: Lifecycle
    escape_content: bool
    log_requests: bool
    # Of the files that it was loaded from.
    stamps: Stamps


def run_worker(plan: WorkerPlan, worker: int) -> None:
    plan.catalog.metrics.set_models(plan.catalog.models)
    host.keep_freed_memory()
    host.allow_many_connections()
    # A template runs as Python on a lane's thread; the loop should not wait 5 ms for each turn of the GIL.
    sys.setswitchinterval(0.0005)
    # Requests die by reference count. At the default, the collector would run every few dozen of them.
    # Full collections are left to the heartbeat, which picks its moment.
    gc.set_threshold(20_000, 3, 1 << 30)
    with tracing.worker_tracer(worker) as tracer:
        uvloop.run(_serve(plan, worker, tracer))


async def _serve(plan: WorkerPlan, worker: int, tracer: "Tracer | None") -> None:
    worker_table, lifecycle = plan.catalog.worker_table, plan.lifecycle
    stop_signals = asyncio.Queue[int]()
    for number in (signal.SIGTERM, RETIRE):
        asyncio.get_running_loop().add_signal_handler(number, stop_signals.put_nowait, number)

    service = Service(
        plan.catalog,
        worker,
        escape_content=plan.escape_content,
        log_requests=plan.log_requests,
        tracer=tracer,
    )
    heartbeat = asyncio.create_task(_beat(service))
    await service.warm_up()

    engines = Engines(plan.profiles, service)
    methods = Methods(service, engines, plan.token)
    grpc_server = await _start_grpc(plan, methods)
    http_servers = [_start_http(plan, service, engines, listener) for listener in plan.listeners.http]
    worker_table.set_warm(worker, True)

    while not worker_table.has_been_ready() and stop_signals.empty():
        await asyncio.sleep(0.002)
    methods.health.set(engines.are_known)

    if await stop_signals.get() != RETIRE:
        service.draining = True
        methods.health.set(False)
        await asyncio.sleep(lifecycle.drain_delay)
    worker_table.set_warm(worker, False)
    engines.stop_watching()
    grace = lifecycle.drain_timeout
    await asyncio.gather(grpc_server.stop(grace), *(server.stop(grace) for server in http_servers))
    await engines.close()
    heartbeat.cancel()


async def _start_grpc(plan: WorkerPlan, methods: Methods) -> Http2Server | GrpcioServer:
    age = plan.lifecycle.max_connection_age
    with plan.listeners.binding_grpc(methods.service.worker) as addresses:
        if plan.grpc_server == "grpcio":
            await (fallback := GrpcioServer(methods, plan.tls, age)).start(addresses)
            return fallback
        server = Http2Server(methods, plan.tls, plan.lifecycle.http_timeout, age)
        server.start(map(listen_on, addresses))
        return server


def _start_http(plan: WorkerPlan, service: Service, engines: Engines, listener: HttpListener) -> Acceptor:
    connect = partial(HttpConnection, App(service, engines, plan.token, listener.monitor_only))
    tls = plan.tls.http1 if plan.tls and not listener.monitor_only else None
    share = _MONITOR_SHARE if listener.monitor_only else 1
    acceptor = Acceptor(service, connect, tls, plan.lifecycle.http_timeout, share)
    acceptor.listen(listener.socket)
    return acceptor


async def _beat(service: Service) -> None:
    """The heartbeat, which shows that the event loop and the lanes run. It also reports CPU use."""
    worker_table, supervisor = service.worker_table, os.getppid()
    saturation = service.metrics.saturation.series(service.worker)
    lost_log_lines = service.metrics.lost_log_lines.series(service.worker)
    share = min(1.0, worker_table.cpus / worker_table.workers)
    smoothed, last_cpu, last_wall = 0.0, time.process_time(), time.monotonic()
    beats = 0
    while os.getppid() == supervisor:
        if not service.batcher.watchdog.is_any_stuck():
            worker_table.beat(service.worker)
        beats += 1
        lost_log_lines.add(logs.take_lost_lines())
        await asyncio.sleep(_BEAT_SECONDS)
        # A failed request can leave a cycle that holds megabytes, and the collector counts only objects.
        # A full collection visits all that a lane has parsed, so it waits for them, though not for ever.
        is_due = beats >= _BEATS_PER_FULL_COLLECTION * (12 if service.batcher.watchdog.is_any_busy() else 1)
        gc.collect(2 if is_due else 1)
        beats = 0 if is_due else beats
        cpu, wall = time.process_time(), time.monotonic()
        smoothed += (min(1.0, (cpu - last_cpu) / (wall - last_wall) / share) - smoothed) / 8
        saturation.set(smoothed / worker_table.workers)
        last_cpu, last_wall = cpu, wall
    os._exit(1)  # Orphaned, on a system where the kernel does not see to that.
