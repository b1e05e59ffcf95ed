"""One worker process: an event loop with every transport on it, over one service."""

import asyncio
import gc
import os
import signal
import socket
import sys
import time
from dataclasses import dataclass

import uvloop

from tokend.process import host
from tokend.process.listeners import Listeners
from tokend.process.settings import Lifecycle
from tokend.scheduling.service import Catalog, Service
from tokend.transport.access import Access
from tokend.transport.http.server import HttpServer
from tokend.transport.rpc.server import GrpcServer

_BEAT_SECONDS = 0.25
_BEATS_PER_FULL_COLLECTION = 20


@dataclass(frozen=True)
class WorkerPlan:
    """All that the supervisor prepares, and that every worker inherits."""

    catalog: Catalog
    listeners: Listeners
    http: socket.socket
    monitor: socket.socket | None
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
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)

    service = Service(
        plan.catalog, worker, escape_content=plan.escape_content, log_requests=plan.log_requests
    )
    heartbeat = asyncio.create_task(_beat(service))
    await service.warm_up()

    grpc_server = GrpcServer(service, plan.access, lifecycle.max_connection_age)
    with plan.listeners.creating_sockets():
        await grpc_server.start(plan.listeners.grpc_addresses(worker))
    http_servers = []
    for listener in filter(None, (plan.http, plan.monitor)):
        http_servers.append(
            HttpServer(service, plan.access, lifecycle.http_timeout, monitor_only=listener is plan.monitor)
        )
        await http_servers[-1].start(listener)
    worker_table.set_warm(worker, True)

    while not (worker_table.has_been_ready() or stop.is_set()):
        await asyncio.sleep(0.002)
    await grpc_server.set_serving(True)
    await stop.wait()

    service.draining = True
    await grpc_server.set_serving(False)
    await asyncio.sleep(lifecycle.drain_delay)
    worker_table.set_warm(worker, False)
    grace = lifecycle.drain_timeout
    await asyncio.gather(grpc_server.stop(grace), *(server.stop(grace) for server in http_servers))
    heartbeat.cancel()


async def _beat(service: Service) -> None:
    """Shows the supervisor that the event loop turns, and reports how much of its CPU the worker uses."""
    worker_table, supervisor = service.worker_table, os.getppid()
    saturation = service.metrics.saturation.series(service.worker)
    share = min(1.0, worker_table.cpus / worker_table.workers)
    smoothed, last_cpu, last_wall = 0.0, time.process_time(), time.monotonic()
    while os.getppid() == supervisor:
        worker_table.beat(service.worker)
        await asyncio.sleep(_BEAT_SECONDS)
        # A failed request can leave a cycle that holds megabytes, and the collector counts only objects.
        gc.collect(1 if worker_table.beats(service.worker) % _BEATS_PER_FULL_COLLECTION else 2)
        cpu, wall = time.process_time(), time.monotonic()
        smoothed += (min(1.0, (cpu - last_cpu) / (wall - last_wall) / share) - smoothed) / 8
        saturation.set(smoothed / worker_table.workers)
        last_cpu, last_wall = cpu, wall
    os._exit(1)  # Orphaned, on a system where the kernel does not see to that.
