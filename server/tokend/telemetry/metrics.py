"""The catalogue of metrics. Label values come only from the server's own configuration."""

from collections.abc import Iterator, Sequence
from functools import partial

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokend.errors import Status
from tokend.telemetry.series import Family, Workers
from tokend.text.model import Model

# The model label of a request that named no known model, or failed before naming one.
NO_MODEL = ""

_SECONDS = (5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_SIZES = tuple(2**power for power in range(11))
_LENGTHS = tuple(2**power for power in range(4, 21))

_counter, _gauge, _histogram = (
    partial(Family, "counter"),
    partial(Family, "gauge"),
    partial(Family, "histogram"),
)


class Metrics(Collector):
    """Created before the first fork. Each process writes its own row; any can render the totals."""

    def __init__(self, methods: Sequence[str], models: Sequence[Model], worker_table: Workers) -> None:
        self.set_models(models)
        self._worker_table = worker_table
        model = {"model": [model.name for model in models]}
        call = {"method": methods, "model": [*model["model"], NO_MODEL]}
        status = {"status": [status.name for status in Status]}
        lane = {"lane": ["short", "long"]}
        work = model | {"direction": ["encode", "decode"]}

        self.requests = _counter("tokend_requests", "Requests ended.", call | status)
        reason = {"reason": ["unknown_method", "protocol", "handshake", "timeout", "capacity"]}
        self.refusals = _counter(
            "tokend_refusals", "Refused unread: " + ", ".join(reason["reason"]) + ".", reason
        )
        self.latency = _histogram("tokend_request_duration_seconds", "From arrival to reply.", call, _SECONDS)
        self.queue_wait = _histogram(
            "tokend_queue_wait_seconds", "From admission to a batch.", lane, _SECONDS
        )
        self.engine_time = _histogram("tokend_engine_duration_seconds", "Time of a batch.", lane, _SECONDS)
        self.batch_size = _histogram("tokend_batch_size", "Requests in a batch.", lane, _SIZES)
        self.tokens = _counter("tokend_tokens", "Ids, by encode or decode.", work)
        self.prompt_tokens = _histogram(
            "tokend_prompt_tokens", "Prompt length, after truncation.", model, _LENGTHS
        )
        self.truncations = _counter("tokend_truncations", "Prompts truncated.", model)
        self.text_bytes = _counter("tokend_text_bytes", "UTF-8 encoded, or from unary decodes.", work)
        self.unknown_ids = _counter("tokend_unknown_ids", "Streamed ids outside the vocabulary.", model)
        self.queued_bytes = _gauge("tokend_queued_bytes", "Work waiting for a backend.", lane)
        self.inflight_bytes = _gauge("tokend_inflight_bytes", "Held for callers.")
        self.streams = _gauge("tokend_open_streams", "Open gRPC streams.")
        self.sequences = _gauge("tokend_open_sequences", "Open decode sequences.")
        self.saturation = _gauge("tokend_saturation", "Recent CPU use, 0 to 1. Scale on this.")
        self.restarts = _counter(
            "tokend_worker_restarts", "Workers replaced: dead, frozen or over their memory limit."
        )
        self.reloads = _counter("tokend_reloads", "Reloads, by ok or failed.", {"result": ["ok", "failed"]})
        self.reload_failed = _gauge("tokend_reload_failed", "1 if the last reload failed: old files serve.")
        self.lost_log_lines = _counter("tokend_lost_log_lines", "Dropped: standard error was full.")
        outcome = {"outcome": ["local", "forwarded", "checked", "mismatched", "refused"]}
        self.upstream_requests = _counter(
            "tokend_upstream_requests",
            "Bodies: local, forwarded; checked, mismatched, refused.",
            model | outcome,
        )
        self.upstream_up = _gauge("tokend_upstream_up", "1 while the engine answers.", model)
        self.upstream_forwarding = _gauge(
            "tokend_upstream_forwarding", "1 while all bodies are forwarded.", model
        )

        self._families = [family for family in vars(self).values() if isinstance(family, Family)]
        for family in self._families:
            family.allocate(worker_table)

    def set_models(self, models: Sequence[Model]) -> None:
        """Those that this process serves. A reload changes their files, but never their names."""
        self._model_info = [[model.name, model.backend.name, model.fingerprint] for model in models]

    def record_exit(self, row: int, *, is_restart: bool) -> None:
        """For the supervisor, which has a dead process's row to itself."""
        self.restarts.series_in_row(row).add(is_restart)
        for family in self._families:
            if family.kind == "gauge":
                family.clear_row(row)

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from (family.collect() for family in self._families)
        worker_table = self._worker_table
        yield GaugeMetricFamily("tokend_workers", "Workers wanted.", worker_table.workers)
        yield GaugeMetricFamily("tokend_live_workers", "Workers warm.", len(worker_table.warm_workers()))
        by_worker = CounterMetricFamily("tokend_worker_requests", "Requests by worker.", labels=["worker"])
        for worker in range(worker_table.workers):
            by_worker.add_metric([str(worker)], self.requests.worker_total(worker))
        yield by_worker
        info = GaugeMetricFamily("tokend_model_info", "Always 1.", labels=["model", "engine", "fingerprint"])
        for labels in self._model_info:
            info.add_metric(labels, 1)
        yield info
