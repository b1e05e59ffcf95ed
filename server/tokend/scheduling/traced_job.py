"""What a request's span says. With traces off, nothing here runs: the plain batcher and job are used."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tokend.errors import RequestError
from tokend.scheduling.batch import Batch, Job
from tokend.scheduling.batcher import Batcher
from tokend.scheduling.call import Call
from tokend.telemetry.call_log import Attributes
from tokend.text.backends.interface import ID_BYTES
from tokend.text.tasks import Encoded


class TracedJob(Job[Any]):
    __slots__ = ("_batch", "_results")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._batch: Attributes = {}
        self._results: Sequence[Any] = ()

    def finish(self, outcome: Sequence[Any] | RequestError, batch: Batch | None = None) -> None:
        if batch is not None and not isinstance(outcome, RequestError):
            self._results = outcome
            self._batch = {
                "tokend.queue_ms": (batch.started - self.queued_at) * 1000,
                "tokend.engine_ms": batch.seconds * 1000,
                "tokend.batch_size": batch.count,
            }
        super().finish(outcome, batch)

    def attributes(self) -> Attributes:
        if not self._batch:
            return {}
        prompts = list(self._prompts())
        decoded = (
            ids for ids, text in zip(self.items, self._results, strict=True) if isinstance(text, bytes)
        )
        tokens = sum([prompt.count for prompt in prompts]) + sum(map(len, decoded)) // ID_BYTES
        attributes = self._batch | {"tokend.tokens": tokens}
        if any(prompt.truncated for prompt in prompts):
            attributes["tokend.truncated"] = True
        return attributes

    def _prompts(self) -> Iterator[Encoded]:
        for result in self._results:
            if isinstance(result, Encoded):
                yield result
            elif isinstance(result, list):
                yield from result


class TracedBatcher(Batcher):
    """Keeps a call's job in `jobs`, for whoever ends the call's span to take out."""

    job_type: Callable[..., Job[Any]] = TracedJob

    def __init__(self, jobs: dict[Any, Any], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._jobs = jobs

    def submit(self, call: Call, *arguments: Any, **keywords: Any) -> Job[Any]:
        job = self._jobs[call] = super().submit(call, *arguments, **keywords)
        return job
