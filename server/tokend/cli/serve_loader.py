"""Reads the files that `tokend serve` was given into a plan for its workers, at start-up and on a reload."""

import hashlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from tokend.cli.engine_profiles import profile_of
from tokend.cli.model_arguments import ModelArguments, ModelFiles, ModelSettings
from tokend.cli.option_types import read_tokens, take
from tokend.cli.upstream_arguments import UpstreamArguments, learn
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
from tokend.upstream.distrust import Distrust
from tokend.upstream.engine_address import EngineAddress
from tokend.upstream.engine_profile import EngineProfile, Link
from tokend.upstream.engine_settings import EngineSettings
from tokend.upstream.render_fingerprint import renderer_name

logger = logging.getLogger(__name__)

_TLS_FLAGS = ("tls_cert", "tls_key", "tls_client_ca")
# The stamp of the TLS files and the token. No model has this name.
_ACCESS = ""
_TRIES = 3


@dataclass(frozen=True)
class _Origin:
    """What a model was built from."""

    digest: bytes
    settings: ModelSettings
    # Of their contents, only the configs are kept.
    files: ModelFiles


class FileLoader:
    """The arguments are read once, so the models' names and the limits stay as they are across reloads."""

    def __init__(self, arguments: Sequence[str], flags: Mapping[str, Any]) -> None:
        self._flags = flags
        if any(flags[name] for name in _TLS_FLAGS) and not (flags["tls_cert"] and flags["tls_key"]):
            raise StartupError("TLS needs both --tls-cert and --tls-key; give the one that is missing")
        self._models = ModelArguments(arguments, flags)
        self._sources = self._models.sources
        self._upstreams = UpstreamArguments(flags, [source.name for source in self._sources])
        self._memory_to_load = 0
        self._origins = WeakKeyDictionary[Model, _Origin]()

    def stamps(self) -> Stamps:
        access = filter(None, map(self._flags.get, (*_TLS_FLAGS, "token_file")))
        stamps = {_ACCESS: stamp([*access, *self._upstreams.paths()])}
        for source in self._sources:
            stamps[source.name] = stamp(self._models.paths(source))
        return stamps

    def load(self, listeners: Listeners, worker_table: WorkerTable, given: set[str]) -> WorkerPlan:
        """`given` names the flags that the operator set."""

        def read(stamps: Stamps) -> WorkerPlan:
            flags, token, tls = dict(self._flags), self._token(), self._tls()
            addresses = self._upstreams.addresses()
            engines = _learn_all(addresses, None)
            before = host.resident_bytes()
            models = [self._model(source, engines) for source in self._sources]
            self._memory_to_load = host.resident_bytes(peak=True) - before
            if (limit := host.memory_limit()) is not None:
                host.prepare_to_fork()  # So that what loading left behind is not counted.
                loaded = host.anonymous_bytes(os.getpid())
                flags |= fit_budgets(limit, loaded, models, worker_table.workers, flags, given)
            methods = (*grpc_methods.METHODS, *http_app.METHODS)
            catalog = Catalog(models, methods, take(Limits, flags), take(Tuning, flags), worker_table)
            return WorkerPlan(
                catalog,
                self._profiles(catalog, addresses, engines, None),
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
            addresses = self._upstreams.addresses()
            engines, models = _learn_all(addresses, serving), []
            if addresses and not ask_hub and stamps == serving.stamps and engines == _known(serving):
                raise StartupError("the engine gave no other settings when it was asked again")
            for source, model in zip(self._sources, serving.catalog.models, strict=True):
                is_watched = local_files(source.location) or stamps[model.name] != serving.stamps[model.name]
                is_relearnt = engines.get(model.name) != _known(serving).get(model.name)
                models.append(
                    self._model(source, engines, model) if ask_hub or is_watched or is_relearnt else model
                )
            catalog = serving.catalog.with_models(models)
            check_nothing_is_lost(serving.catalog, catalog, exempt=engines)
            profiles = self._profiles(catalog, addresses, engines, serving)
            return replace(serving, catalog=catalog, profiles=profiles, token=token, tls=tls, stamps=stamps)

        return self._of_one_moment(read)

    def _model(
        self, source: Source, engines: Mapping[str, EngineSettings], serving: Model | None = None
    ) -> Model:
        """The one that is serving, if it was built from the same bytes and settings."""
        files = self._models.read(source)
        digest, settings = _digest(files), self._models.settings(source, files, engines)
        if serving and (self._origins[serving].digest, self._origins[serving].settings) == (digest, settings):
            model = serving
        else:
            if serving:
                check_room_to_load(self._memory_to_load)
            model = self._models.load(source, files, settings)
        configs = {name: content for name, content in files.files.items() if name.endswith("config.json")}
        self._origins[model] = _Origin(digest, settings, replace(files, files=configs))
        return model

    def _profiles(
        self,
        catalog: Catalog,
        addresses: Mapping[str, EngineAddress],
        engines: Mapping[str, EngineSettings],
        serving: WorkerPlan | None,
    ) -> dict[str, EngineProfile]:
        profiles = {}
        for source, model, encoder in zip(self._sources, catalog.models, catalog.chat_encoders, strict=True):
            name, files, link = model.name, self._origins[model].files, None
            if name in addresses:
                engine, old = engines.get(name), serving and serving.profiles[name].link
                # A mismatch stands for as long as the model and the engine are the same.
                is_same = serving and old and old.settings == engine and model in serving.catalog.models
                distrust = old.distrust if old and is_same else Distrust(catalog.worker_table.rows)
                link = Link(addresses[name], engine, self._difference(engine, model, files), distrust)
            profiles[name] = profile_of(
                model, encoder, files, self._flags, self._models.is_from_hub(source), link
            )
        return profiles

    def _difference(self, engine: EngineSettings | None, model: Model, files: ModelFiles) -> str:
        if engine is None:
            return "the engine has not been reached"
        difference = engine.difference(files, renderer_name(model))
        if not difference and not self._flags["like_transformers"]:
            difference = "--no-like-transformers does not load the files as the engine does"
        if difference:
            logger.error(
                "all of this model's bodies are forwarded", extra={"model": model.name, "reason": difference}
            )
        else:
            logger.info("following the engine", extra={"model": model.name, "names": engine.names})
        return difference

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


def _learn_all(
    addresses: Mapping[str, EngineAddress], serving: WorkerPlan | None
) -> dict[str, EngineSettings]:
    """An engine that is unavailable keeps the settings that it had, if any."""
    known = _known(serving) if serving else {}
    learnt = {
        name: learn(name, address, is_start=not serving) or known.get(name)
        for name, address in addresses.items()
    }
    return {name: settings for name, settings in learnt.items() if settings}


def _known(plan: WorkerPlan) -> dict[str, EngineSettings]:
    links = {name: profile.link for name, profile in plan.profiles.items()}
    return {name: link.settings for name, link in links.items() if link and link.settings}


def _digest(read: ModelFiles) -> bytes:
    """Other files count by name, as weights do. Hidden ones, such as a volume's `..data`, decide nothing."""
    contents = {name: hashlib.sha256(content).digest() for name, content in read.files.items()}
    names = sorted(name for name in read.names if not name.startswith("."))
    return hashlib.sha256(repr((sorted(contents.items()), names)).encode()).digest()
