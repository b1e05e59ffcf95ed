"""`tokend serve`: claims the addresses, loads the models, and hands over to the supervisor."""

import logging
import math
import os
import signal
import sys
from typing import Any

import click

from tokend.cli.grouped_command import GroupedCommand
from tokend.cli.option_types import Listed
from tokend.cli.serve_flags import GROUPS, HINTS
from tokend.cli.serve_loader import FileLoader
from tokend.process import host, tracing
from tokend.process.listeners import Listeners
from tokend.process.logs import configure_logging
from tokend.process.supervisor import Supervisor
from tokend.process.worker import WorkerPlan
from tokend.scheduling.worker_table import WorkerTable
from tokend.text.loading.sources import DEMO

logger = logging.getLogger(__name__)


@click.command(cls=GroupedCommand, groups=GROUPS, hints=HINTS, short_help="Run the server.")
@click.argument("sources", metavar="[[NAME=]SOURCE]...", nargs=-1, type=Listed(), envvar="TOKEND_MODELS")
def serve(sources: tuple[str, ...], **flags: Any) -> None:
    """Serve tokenizers over gRPC and HTTP.

    A SOURCE is a Hub id (optionally @revision), a folder or a tokenizer.json; with none, a demo
    tokenizer is served. An ADDR is host:port or unix:PATH. Every flag also reads a variable, such as
    TOKEND_MAX_QUEUE_MS, and the sources read TOKEND_MODELS. SIGHUP reloads changed files.
    """
    configure_logging(flags["log_level"], flags["log_format"])
    # Until the supervisor takes over. As a container's first process, the default would ignore it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # A reload that is asked for meanwhile follows the start.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    loader = FileLoader(sources or (DEMO,), flags)
    tracing.load_exporter()
    cpus = host.available_cpus()
    worker_table = WorkerTable(flags["workers"] or math.ceil(cpus), cpus)

    with Listeners(worker_table.workers, flags["socket_mode"]) as listeners:
        addresses: dict[str, Any] = {"grpc": [listeners.claim_grpc(address) for address in flags["listen"]]}
        addresses["http"] = listeners.claim_http(flags["http"])
        exposed = list(listeners.public)
        if flags["monitor"]:
            addresses["monitor"] = listeners.claim_http(flags["monitor"], monitor_only=True)

        def load() -> WorkerPlan:
            source_of = click.get_current_context().get_parameter_source
            given = {name for name in flags if source_of(name) != click.core.ParameterSource.DEFAULT}
            plan = loader.load(listeners, worker_table, given)
            if exposed and not (plan.token or (plan.tls and plan.tls.client_ca)):
                logger.warning(
                    "listening beyond loopback with no token and no client CA, so anyone who can connect "
                    "can call; set --token-file or --tls-client-ca",
                    extra={"addresses": exposed},
                )
            host.prepare_to_fork()
            return plan

        # Only the supervisor holds the plan, so that a reload frees it.
        supervisor = Supervisor(load(), loader)
        supervisor.run(lambda: logger.info("ready", extra={**addresses, "workers": worker_table.workers}))
    if supervisor.reloader.is_loading:
        os._exit(0)  # Python's own exit would wait for a download, or unwind the thread through native code.
