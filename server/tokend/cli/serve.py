"""`tokend serve`: claims the addresses, loads the models, and hands over to the supervisor."""

import logging
import math
import os
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tokend.cli.aliases import read_aliases, read_hash_models
from tokend.cli.grouped_command import GroupedCommand
from tokend.cli.option_types import Listed, read_token, take
from tokend.cli.serve_flags import GROUPS, HINTS
from tokend.errors import StartupError
from tokend.process import host, tracing
from tokend.process.listeners import Listeners
from tokend.process.logs import configure_logging
from tokend.process.memory import fit_budgets
from tokend.process.settings import Lifecycle
from tokend.process.supervisor import Supervisor
from tokend.process.worker import WorkerPlan
from tokend.scheduling.door import BearerToken
from tokend.scheduling.limits import Limits, Tuning
from tokend.scheduling.service import Catalog
from tokend.scheduling.worker_table import WorkerTable
from tokend.text.loading import load_model
from tokend.text.model import Model
from tokend.text.requests.settings import RenderSettings
from tokend.text.sources import DEMO, Source, read_text_file
from tokend.transport.http import app as http_app
from tokend.transport.rpc import methods as grpc_methods
from tokend.transport.tls import Tls

logger = logging.getLogger(__name__)


@click.command(cls=GroupedCommand, groups=GROUPS, hints=HINTS, short_help="Run the server.")
@click.argument("sources", metavar="[[NAME=]SOURCE]...", nargs=-1, type=Listed(), envvar="TOKEND_MODELS")
def serve(sources: tuple[str, ...], **flags: Any) -> None:
    """Serve tokenizers over gRPC and HTTP.

    A SOURCE is a Hub id (optionally @revision), a folder or a tokenizer.json; with none, a demo
    tokenizer is served. An ADDR is host:port or unix:PATH. Every flag also reads a variable, such as
    TOKEND_MAX_QUEUE_MS, and the sources read TOKEND_MODELS.
    """
    configure_logging(flags["log_level"], flags["log_format"])
    # Until the supervisor takes over. As a container's first process, the default would ignore it.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    token = read_token(flags["token_file"])
    tls = _tls(flags["tls_cert"], flags["tls_key"], flags["tls_client_ca"])
    tracing.load_exporter()
    cpus = host.available_cpus()
    worker_table = WorkerTable(flags["workers"] or math.ceil(cpus), cpus)

    with Listeners(worker_table.workers, flags["socket_mode"]) as listeners:
        addresses: dict[str, Any] = {"grpc": [listeners.claim_grpc(address) for address in flags["listen"]]}
        addresses["http"] = listeners.claim_http(flags["http"])
        exposed = list(listeners.public)
        if flags["monitor"]:
            addresses["monitor"] = listeners.claim_http(flags["monitor"], monitor_only=True)

        render_settings = RenderSettings(
            flags["default_chat_template_kwargs"] or {},
            flags["chat_template_content_format"],
            flags["system_start_date"],
            flags["mm_processor_kwargs"] or {},
        )
        models = _load_models(sources or (DEMO,), flags, render_settings)
        flags |= _budgets_for_container(models, worker_table.workers, flags)
        methods = (*grpc_methods.METHODS, *http_app.METHODS)
        catalog = Catalog(models, methods, take(Limits, flags), take(Tuning, flags), worker_table)
        if exposed and not (token or tls):
            logger.warning(
                "listening beyond loopback with no TLS and no token, so anyone who can connect can call; "
                "see --tls-cert and --token-file",
                extra={"addresses": exposed},
            )
        plan = WorkerPlan(
            catalog,
            listeners,
            BearerToken(token) if token else None,
            tls,
            flags["grpc_server"],
            take(Lifecycle, flags),
            flags["escape_content"],
            flags["log_requests"],
        )
        host.prepare_to_fork()
        Supervisor(plan).run(
            lambda: logger.info("ready", extra={**addresses, "workers": worker_table.workers})
        )


def _tls(certificate: Path | None, key: Path | None, client_ca: Path | None) -> Tls | None:
    if (certificate or key or client_ca) and not (certificate and key):
        raise StartupError("TLS needs both --tls-cert and --tls-key; give the one that is missing")
    return Tls.load(certificate, key, client_ca) if certificate and key else None


def _budgets_for_container(models: Sequence[Model], workers: int, flags: dict[str, Any]) -> dict[str, int]:
    if (limit := host.memory_limit()) is None:
        return {}
    source_of = click.get_current_context().get_parameter_source
    given = {name for name in flags if source_of(name) != click.core.ParameterSource.DEFAULT}
    host.prepare_to_fork()  # So that what loading left behind is not counted.
    return fit_budgets(limit, host.anonymous_bytes(os.getpid()), models, workers, flags, given)


def _load_models(
    arguments: Sequence[str], flags: dict[str, Any], render_settings: RenderSettings
) -> list[Model]:
    sources = [Source.parse(argument) for argument in arguments]
    [(name, uses)] = Counter(source.name for source in sources).most_common(1)
    if uses > 1:
        raise StartupError(f"{uses} models are called '{name}'; give each its own name, as NAME=SOURCE")
    names = [source.name for source in sources]
    templates, aliases = _read_templates(flags["chat_template"], names), read_aliases(flags["alias"], names)
    hash_models = read_hash_models(flags["mm_hash_model"], names)

    models = [
        load_model(
            source,
            flags["engine"],
            templates.get(source.name, templates.get("")),
            like_transformers=flags["like_transformers"],
            render_settings=render_settings,
        )
        for source in sources
    ]
    for source, model in zip(sources, models, strict=True):
        about = {"model": model.name, "engine": model.engine.name, "reason": model.engine_reason}
        logger.info("loaded", extra={**about, "fingerprint": model.fingerprint})
        if source.location == DEMO:
            logger.warning(
                "this is the demo tokenizer, whose ids fit no real model; "
                "serve a real one with: tokend serve HuggingFaceTB/SmolLM2-135M-Instruct"
            )
    return [
        replace(model, aliases=aliases[model.name], mm_hash_model=hash_models.get(model.name, ""))
        for model in models
    ]


def _read_templates(arguments: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    templates = {}
    for argument in arguments:
        name, _, path = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
        if name and name not in names:
            raise StartupError(f"--chat-template names the model '{name}'; choose from: {', '.join(names)}")
        try:
            templates[name] = read_text_file(Path(path)).decode()
        except UnicodeDecodeError:
            raise StartupError(f"{path} is not UTF-8; save it as UTF-8") from None
    return templates
