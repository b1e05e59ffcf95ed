"""Reads the files that `tokend serve` was given into a plan for its workers, at start-up and on a reload."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokend.cli.model_arguments import ModelArguments
from tokend.cli.option_types import read_tokens, take
from tokend.errors import InvalidInput, StartupError
from tokend.process import host
from tokend.process.listeners import Listeners
from tokend.process.memory import check_room_to_load, fit_budgets
from tokend.process.settings import Lifecycle
from tokend.process.stamps import Stamps, stamp
from tokend.process.worker import WorkerPlan
from tokend.scheduling.limits import Limits, Tuning
from tokend.scheduling.service import Catalog
from tokend.scheduling.worker_table import WorkerTable
from tokend.text.prompts.renderers.template import ChatEncoder
from tokend.transport.credentials import BearerToken
from tokend.transport.http import app as http_app
from tokend.transport.rpc import grpcio_tls
from tokend.transport.rpc import methods as grpc_methods
from tokend.transport.tls import Tls

_TLS_FLAGS = ("tls_cert", "tls_key", "tls_client_ca")
# The stamp of the TLS files and the token. No model has this name.
_ACCESS = ""
_TRIES = 3


class FileLoader:
    """The arguments are read once, so the models' names and the limits stay as they are across reloads."""

    def __init__(self, arguments: Sequence[str], flags: Mapping[str, Any]) -> None:
        self._flags = flags
        if any(flags[name] for name in _TLS_FLAGS) and not (flags["tls_cert"] and flags["tls_key"]):
            raise StartupError("TLS needs both --tls-cert and --tls-key; give the one that is missing")
        self._models = ModelArguments(arguments, flags)
        self._sources = self._models.sources
        self._memory_to_load = 0

    def stamps(self) -> Stamps:
        stamps = {_ACCESS: stamp(filter(None, map(self._flags.get, (*_TLS_FLAGS, "token_file"))))}
        for source in self._sources:
            stamps[source.name] = stamp(self._models.paths(source))
        return stamps

    def load(self, listeners: Listeners, worker_table: WorkerTable, given: set[str]) -> WorkerPlan:
        """`given` names the flags that the operator set."""

        def read(stamps: Stamps) -> WorkerPlan:
            flags, token, tls = dict(self._flags), self._token(), self._tls()
            before = host.resident_bytes()
            models = [self._models.load(source) for source in self._sources]
            self._memory_to_load = host.resident_bytes(peak=True) - before
            if (limit := host.memory_limit()) is not None:
                host.prepare_to_fork()  # So that what loading left behind is not counted.
                loaded = host.anonymous_bytes(os.getpid())
                flags |= fit_budgets(limit, loaded, models, worker_table.workers, flags, given)
            methods = (*grpc_methods.METHODS, *http_app.METHODS)
            return WorkerPlan(
                Catalog(models, methods, take(Limits, flags), take(Tuning, flags), worker_table),
                listeners,
                token,
                tls,
                flags["grpc_server"],
                take(Lifecycle, flags),
                flags["escape_content"],
                flags["log_requests"],
                stamps,
            )

        return self._of_one_moment(read)

    def reload(self, serving: WorkerPlan, *, only_changed: bool) -> WorkerPlan:
        def read(stamps: Stamps) -> WorkerPlan:
            token, tls = self._token(), self._tls()
            if tls and serving.grpc_server == "grpcio":
                grpcio_tls.check(tls)
            kept = {
                model.name: model
                for model in serving.catalog.models
                if only_changed and stamps[model.name] == serving.stamps[model.name]
            }
            if len(kept) < len(self._sources):
                check_room_to_load(self._memory_to_load)
            models = [kept.get(source.name) or self._models.load(source) for source in self._sources]
            catalog = serving.catalog.with_models(models)
            _check_templates(serving.catalog, catalog)
            return replace(serving, catalog=catalog, token=token, tls=tls, stamps=stamps)

        return self._of_one_moment(read)

    def _of_one_moment(self, read: Callable[[Stamps], WorkerPlan]) -> WorkerPlan:
        """Reads again if files were swapped meanwhile, which could pair an old one with a new one."""
        for _ in range(_TRIES):
            stamps = self.stamps()
            try:
                plan = read(stamps)
            except StartupError:
                if self.stamps() == stamps:
                    raise
            else:
                if self.stamps() == stamps:
                    return plan
                del plan
        raise StartupError("the files keep changing while they are read; try again once they are written")

    def _token(self) -> BearerToken | None:
        tokens = read_tokens(self._flags["token_file"])
        return BearerToken(tokens) if tokens else None

    def _tls(self) -> Tls | None:
        certificate, key, client_ca = (self._flags[name] for name in _TLS_FLAGS)
        return Tls.load(certificate, key, client_ca) if certificate else None


def _check_templates(old: Catalog, new: Catalog) -> None:
    """A model starts without a usable template, but a reload must not take one away from its callers."""
    for model, before, after in zip(new.models, old.chat_encoders, new.chat_encoders, strict=True):
        for has_tools in (False, True):
            if (refusal := _refusal(after, has_tools)) and not _refusal(before, has_tools):
                raise StartupError(f"chats with {model.name} work now, and would be refused: {refusal}")


def _refusal(encoder: ChatEncoder, has_tools: bool) -> str:
    try:
        encoder.template(has_tools)
    except InvalidInput as error:
        return str(error)
    return ""
