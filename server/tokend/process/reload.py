"""Decides when to load the files again, and does it on a thread, so that the supervisor goes on supervising.

One reload runs at a time, from its load until its last old worker has gone. So at most two sets of models
are in memory, and requests that come meanwhile add up to one further reload.
"""

import logging
import threading
import time
from typing import Protocol

from tokend.errors import StartupError
from tokend.process.stamps import Stamps
from tokend.process.worker import WorkerPlan

logger = logging.getLogger(__name__)

# Changed files that did not load are tried again this often, since the cause may lie elsewhere.
_RETRY_SECONDS = 60.0
# So are an engine's settings, sooner, since its bodies are all forwarded meanwhile.
_ENGINE_RETRY_SECONDS = 15.0


class Loader(Protocol):
    def stamps(self) -> Stamps:
        """Of the files as they are now."""

    def reload(self, serving: WorkerPlan, *, ask_hub: bool) -> WorkerPlan:
        """Keeps each model whose files are as before. Raises StartupError."""


class Reloader:
    """The supervisor's main thread calls every method."""

    def __init__(self, loader: Loader, plan: WorkerPlan) -> None:
        self._loader, self._interval = loader, plan.lifecycle.watch_interval
        metrics, row = plan.catalog.metrics, plan.catalog.worker_table.supervisor_row
        self._successes = metrics.reloads.series_in_row(row, "ok")
        self._failures = metrics.reloads.series_in_row(row, "failed")
        self._has_failed = metrics.reload_failed.series_in_row(row)
        self._load: _Load | None = None
        self._seen = self._tried = plan.stamps
        self._tried_versions: list[tuple[int, int]] = []
        self._looked_at = self.started_at = time.monotonic()
        # Set by SIGHUP.
        self.is_requested = False
        self.is_running = False
        # Why the reload that is running has failed, if it has.
        self.failure = ""

    @property
    def is_loading(self) -> bool:
        return self._load is not None

    def start_if_due(self, serving: WorkerPlan) -> None:
        if self.is_running or not (cause := self._cause(serving)):
            return
        was_requested, self.is_requested = self.is_requested, False
        logger.info("reloading", extra={"cause": cause})
        self.is_running, self.started_at, self._tried = True, time.monotonic(), self._loader.stamps()
        self._load = _Load(self._loader, serving, ask_hub=was_requested)
        try:
            self._load.start()
        except RuntimeError as error:
            self._load.reason = f"{error}; raise the limit on processes"

    def has_load_ended(self) -> bool:
        return self._load is not None and not self._load.is_alive()

    def take_plan(self) -> WorkerPlan | None:
        """Once the load has ended. None if it failed."""
        assert self._load is not None
        load, self._load = self._load, None
        if load.plan is None:
            self.failure = load.reason
        else:
            self._tried = load.plan.stamps
        return load.plan

    def finish(self) -> None:
        """Once the workers serve the new files or, after a failure, the old ones."""
        reason, self.failure, self.is_running = self.failure, "", False
        self._has_failed.set(bool(reason))
        if reason:
            self._failures.add()
            logger.error("the reload failed, so the old files go on serving", extra={"reason": reason})
        else:
            self._successes.add()
            logger.info("reloaded", extra={"seconds": round(time.monotonic() - self.started_at, 2)})

    def _cause(self, serving: WorkerPlan) -> str:
        if self.is_requested:
            return "SIGHUP"
        if self._engines_changed(serving):
            return "an engine's settings"
        return "changed files" if self._files_changed(serving) else ""

    def _engines_changed(self, serving: WorkerPlan) -> bool:
        links = [profile.link for profile in serving.profiles.values() if profile.link]
        versions = [(id(link.distrust), link.distrust.settings_version) for link in links]
        tried, self._tried_versions = self._tried_versions, versions
        may_retry = time.monotonic() > self.started_at + _ENGINE_RETRY_SECONDS
        return any(version for _, version in versions) and (versions != tried or may_retry)

    def _files_changed(self, serving: WorkerPlan) -> bool:
        now = time.monotonic()
        if not self._interval or now < self._looked_at + self._interval:
            return False
        before, self._seen, self._looked_at = self._seen, self._loader.stamps(), now
        # Two looks must agree, or a writer may be half way through.
        if self._seen != before:
            return False
        may_retry = self._seen != serving.stamps and now > self.started_at + _RETRY_SECONDS
        return self._seen != self._tried or may_retry


class _Load(threading.Thread):
    def __init__(self, loader: Loader, serving: WorkerPlan, *, ask_hub: bool) -> None:
        super().__init__(name="reload", daemon=True)
        self._loader, self._serving, self._ask_hub = loader, serving, ask_hub
        self.plan: WorkerPlan | None = None
        self.reason = "the load ended early"

    def run(self) -> None:
        try:
            self.plan = self._loader.reload(self._serving, ask_hub=self._ask_hub)
        except StartupError as error:
            self.reason = str(error)
        except BaseException as error:  # A library's panic is no Exception.
            logger.exception("loading raised an exception")
            self.reason = f"{type(error).__name__}; the line before says where"
