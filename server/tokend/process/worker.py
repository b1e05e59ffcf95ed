"""One worker process: an event loop with every transport on it, over one service."""

import asyncio
import gc
import os
import signal
import sys
import time
from dataclasses import dataclass

import uvloop

from tokend.process import host, logs
from tokend.process.listeners import Listeners
from tokend.process.settings import Lifecycle
from tokend.scheduling.service import Catalog, Service
from tokend.transport.access import Access
from tokend.transport.http.server import HttpServer
from tokend.transport.rpc.server import GrpcServer

# Tells a worker that its replacement is serving. Unlike SIGTERM, this is no shutdown of the server.
RETIRE = signal.SIGUSR1

_BEAT_SECONDS = 0.25
_BEATS_PER_FULL_COLLECTION = 20


@dataclass(frozen=True)
class WorkerPlan:
    """All that the supervisor prepares, and that every worker inherits."""

    catalog: Catalog
    listeners: Listeners
    access: Access
    lifecycle: Lifecycle
    escape_content: bool
    log_requests: bool


def run_worker(plan: WorkerPlan, worker: int) -> None:
    host.keep_freed_memory()
    host.allow_many_connections()
    # A template runs as Python on a lane's thread; the loop should not wait 5 ms for each turn of the GIL.
    sys.setswitchinterval(0.0005)
    # Requests die by reference count. At the default, the collector would run every few dozen of them.
    gc.set_threshold(20_000)
    uvloop.run(_serve(plan, worker))


async def _serve(plan: WorkerPlan, worker: int) -> None:
    worker_table, lifecycle = plan.catalog.worker_table, plan.lifecycle
    stop_signals = asyncio.Queue[int]()
    for number in (signal.SIGTERM, RETIRE):
        asyncio.get_running_loop().add_signal_handler(number, stop_signals.put_nowait, number)

    service = Service(
        plan.catalog, worker, escape_content=plan.escape_content, log_requests=plan.log_requests
    )
    heartbeat = asyncio.create_task(_beat(service))
    await service.warm_up()

    grpc_server = GrpcServer(service, plan.access, lifecycle.max_connection_age)
    with plan.listeners.binding_grpc(worker) as addresses:
        await grpc_server.start(addresses)
    http_servers = []
    for listener in plan.listeners.http:
        http_servers.append(
            HttpServer(service, plan.access, lifecycle.http_timeout, monitor_only=listener.monitor_only)
        )
        await http_servers[-1].start(listener.socket)
    worker_table.set_warm(worker, True)

    while not worker_table.has_been_ready() and stop_signals.empty():
        await asyncio.sleep(0.002)
    await grpc_server.set_serving(True)

    if await stop_signals.get() != RETIRE:
        service.draining = True
        await grpc_server.set_serving(False)
        await asyncio.sleep(lifecycle.drain_delay)
    worker_table.set_warm(worker, False)
    grace = lifecycle.drain_timeout
    await asyncio.gather(grpc_server.stop(grace), *(server.stop(grace) for server in http_servers))
    heartbeat.cancel()


async def _beat(service: Service) -> None:
    """The heartbeat, which shows that the event loop runs. It also reports the worker's CPU use."""
    worker_table, supervisor = service.worker_table, os.getppid()
    saturation = service.metrics.saturation.series(service.worker)
    lost_log_lines = service.metrics.lost_log_lines.series(service.worker)
    share = min(1.0, worker_table.cpus / worker_table.workers)
    smoothed, last_cpu, last_wall = 0.0, time.process_time(), time.monotonic()
    beats = 0
    while os.getppid() == supervisor:
        worker_table.beat(service.worker)
        beats += 1
        lost_log_lines.add(logs.take_lost_lines())
        await asyncio.sleep(_BEAT_SECONDS)
        # A failed request can leave a cycle that holds megabytes, and the collector counts only objects.
        gc.collect(1 if beats % _BEATS_PER_FULL_COLLECTION else 2)
        cpu, wall = time.process_time(), time.monotonic()
        smoothed += (min(1.0, (cpu - last_cpu) / (wall - last_wall) / share) - smoothed) / 8
        saturation.set(smoothed / worker_table.workers)
        last_cpu, last_wall = cpu, wall
    os._exit(1)  # Orphaned, on a system where the kernel does not see to that.
