"""Reads the files that `tokend serve` was given into a plan for its workers, at start-up and on a reload."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from tokend.cli.model_arguments import ModelArguments, ModelFiles
from tokend.cli.option_types import read_tokens, take
from tokend.errors import StartupError
from tokend.process import host
from tokend.process.listeners import Listeners
from tokend.process.memory import check_room_to_load, fit_budgets
from tokend.process.reload_check import check_nothing_is_lost
from tokend.process.settings import Lifecycle
from tokend.process.stamps import Stamps, stamp
from tokend.process.worker import WorkerPlan
from tokend.scheduling.limits import Limits, Tuning
from tokend.scheduling.service import Catalog
from tokend.scheduling.worker_table import WorkerTable
from tokend.text.loading.sources import Source, local_files
from tokend.text.model import Model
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
        # Of what each model was built from.
        self._digests = WeakKeyDictionary[Model, bytes]()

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
            models = [self._model(source) for source in self._sources]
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

    def reload(self, serving: WorkerPlan, *, ask_hub: bool) -> WorkerPlan:
        def read(stamps: Stamps) -> WorkerPlan:
            token, tls = self._token(), self._tls()
            if tls and serving.grpc_server == "grpcio":
                grpcio_tls.check(tls)
            models = []
            for source, model in zip(self._sources, serving.catalog.models, strict=True):
                is_watched = local_files(source.location) or stamps[model.name] != serving.stamps[model.name]
                models.append(self._model(source, model) if ask_hub or is_watched else model)
            catalog = serving.catalog.with_models(models)
            check_nothing_is_lost(serving.catalog, catalog)
            return replace(serving, catalog=catalog, token=token, tls=tls, stamps=stamps)

        return self._of_one_moment(read)

    def _model(self, source: Source, serving: Model | None = None) -> Model:
        """The one that is serving, if it was built from the same bytes."""
        files = self._models.read(source)
        digest = _digest(files)
        if serving:
            if self._digests[serving] == digest:
                return serving
            check_room_to_load(self._memory_to_load)
        model = self._models.load(source, files)
        self._digests[model] = digest
        return model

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


def _digest(read: ModelFiles) -> bytes:
    """Other files count by name, as weights do. Hidden ones, such as a volume's `..data`, decide nothing."""
    contents = {name: hashlib.sha256(content).digest() for name, content in read.files.items()}
    names = sorted(name for name in read.names if not name.startswith("."))
    return hashlib.sha256(repr((sorted(contents.items()), names, read.template)).encode()).digest()
