"""Reads the files that `tokend serve` was given into a plan for its workers, at start-up and on a reload."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokend.cli.aliases import read_aliases, read_hash_models
from tokend.cli.option_types import read_token, take
from tokend.errors import InvalidInput, StartupError
from tokend.process import host
from tokend.process.listeners import Listeners
from tokend.process.memory import check_room_to_load, fit_budgets
from tokend.process.settings import Lifecycle
from tokend.process.stamps import Stamps, stamp
from tokend.process.worker import WorkerPlan
from tokend.scheduling.admission import BearerToken
from tokend.scheduling.limits import Limits, Tuning
from tokend.scheduling.service import Catalog
from tokend.scheduling.worker_table import WorkerTable
from tokend.text.loading import load_model
from tokend.text.loading.sources import DEMO, Source, local_files, read_text_file
from tokend.text.model import Model
from tokend.text.prompts.apis.settings import RenderSettings
from tokend.text.prompts.renderers.template import ChatEncoder
from tokend.transport.http import app as http_app
from tokend.transport.rpc import grpcio_tls
from tokend.transport.rpc import methods as grpc_methods
from tokend.transport.tls import Tls

logger = logging.getLogger(__name__)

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
        self._sources = [Source.parse(argument) for argument in arguments]
        names = [source.name for source in self._sources]
        [(name, uses)] = Counter(names).most_common(1)
        if uses > 1:
            raise StartupError(f"{uses} models are called '{name}'; give each its own name, as NAME=SOURCE")
        self._local = {source for source in self._sources if local_files(source.location)}
        self._templates = _template_paths(flags["chat_template"], names)
        self._aliases = read_aliases(flags["alias"], names)
        self._hash_models = read_hash_models(flags["mm_hash_model"], names)
        self._render_settings = RenderSettings(
            flags["default_chat_template_kwargs"] or {},
            flags["chat_template_content_format"],
            flags["system_start_date"],
            flags["mm_processor_kwargs"] or {},
        )
        self._memory_to_load = 0

    def stamps(self) -> Stamps:
        stamps = {_ACCESS: stamp(filter(None, map(self._flags.get, (*_TLS_FLAGS, "token_file"))))}
        for source in self._sources:
            paths = [*local_files(source.location), self._templates.get(source.name)]
            stamps[source.name] = stamp(filter(None, paths))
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
            models = [kept.get(source.name) or self._model(source) for source in self._sources]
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
        token = read_token(self._flags["token_file"])
        return BearerToken(token) if token else None

    def _tls(self) -> Tls | None:
        certificate, key, client_ca = (self._flags[name] for name in _TLS_FLAGS)
        return Tls.load(certificate, key, client_ca) if certificate else None

    def _model(self, source: Source) -> Model:
        # Or a relative path that has gone would be taken for a Hub id.
        if source in self._local and not local_files(source.location):
            raise StartupError(f"{source.location} no longer has a tokenizer; put its files back")
        template = self._templates.get(source.name)
        model = load_model(
            source,
            self._flags["engine"],
            _read_template(template) if template else None,
            like_transformers=self._flags["like_transformers"],
            render_settings=self._render_settings,
        )
        about = {"model": model.name, "engine": model.backend.name, "reason": model.backend_reason}
        logger.info("loaded", extra={**about, "fingerprint": model.fingerprint})
        if source.location == DEMO:
            logger.warning(
                "this is the demo tokenizer, whose ids fit no real model; "
                "serve a real one with: tokend serve HuggingFaceTB/SmolLM2-135M-Instruct"
            )
        hash_model = self._hash_models.get(model.name, "")
        return replace(model, aliases=self._aliases[model.name], mm_hash_model=hash_model)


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


def _template_paths(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Path]:
    """By model, for those that have one."""
    paths = {}
    for argument in arguments:
        name, _, path = ("", "", argument) if Path(argument).exists() else argument.rpartition("=")
        if name and name not in names:
            raise StartupError(f"--chat-template names the model '{name}'; choose from: {', '.join(names)}")
        paths[name] = Path(path)
    return {name: found for name in names if (found := paths.get(name, paths.get("")))}


def _read_template(path: Path) -> str:
    try:
        return read_text_file(path).decode()
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8; save it as UTF-8") from None
