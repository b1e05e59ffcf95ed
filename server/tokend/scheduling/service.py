"""What a worker offers to every transport: the models, behind the limits and the batcher."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from tokend.errors import InvalidInput, OtherFingerprint, RequestError, UnknownModel
from tokend.scheduling.admission import Admission
from tokend.scheduling.batch import Job
from tokend.scheduling.batcher import Batcher
from tokend.scheduling.call import Call
from tokend.scheduling.limits import Limits, Tuning
from tokend.scheduling.operations import DecodeSequences, EncodeChats, EncodeTexts
from tokend.scheduling.traced_job import TracedBatcher
from tokend.scheduling.worker_table import WorkerTable
from tokend.scheduling.working_memory import WorkingMemory
from tokend.telemetry.call_log import CallLog
from tokend.telemetry.metrics import Metrics
from tokend.text.backends.interface import ID_BYTES
from tokend.text.model import Model
from tokend.text.prompts.apis.requests import Request
from tokend.text.prompts.chat_encoder import ChatEncoder, Rendered
from tokend.text.prompts.reuse.chat_cache import ChatCache
from tokend.text.streaming import Detokenizer
from tokend.text.tasks import Encoded, EncodeOptions

if TYPE_CHECKING:
    from tokend.telemetry.tracer import Tracer


class Catalog:
    """All that is built before the workers are forked, and that they share."""

    def __init__(
        self,
        models: Sequence[Model],
        methods: Sequence[str],
        limits: Limits,
        tuning: Tuning,
        worker_table: WorkerTable,
    ) -> None:
        self.limits, self.tuning, self.worker_table = limits, tuning, worker_table
        self.metrics = Metrics(methods, models, worker_table)
        self.working_memory = WorkingMemory(limits.max_working_bytes, worker_table.workers)
        # It is empty until the fork, so each worker has its own.
        self._chat_cache = ChatCache(tuning.chat_cache_bytes)
        self._parts: dict[int, tuple[ChatEncoder, Detokenizer]] = {}
        self._set_models(models)

    def with_models(self, models: Sequence[Model]) -> "Catalog":
        """For a reload, with the same names. Its workers share the metrics and memory of this one's."""
        catalog = copy.copy(self)
        catalog._set_models(models)
        return catalog

    def _set_models(self, models: Sequence[Model]) -> None:
        """A model that is the same object as before keeps what was built for it."""
        self._parts = {id(model): self._parts.get(id(model)) or self._build(model) for model in models}
        self.models, parts = models, [self._parts[id(model)] for model in models]
        self.chat_encoders = [chats for chats, _ in parts]
        self.detokenizers = [detokenizer for _, detokenizer in parts]

    def _build(self, model: Model) -> tuple[ChatEncoder, Detokenizer]:
        return ChatEncoder(model, self.limits, self._chat_cache), Detokenizer(model)


@dataclass(frozen=True, slots=True)
class ServedModel:
    """One model, as one worker serves it."""

    model: Model
    texts: EncodeTexts
    chats: EncodeChats
    sequences: DecodeSequences
    detokenizer: Detokenizer


class Service:
    """Methods refuse at once by raising. A job's results hold the errors of single items."""

    def __init__(
        self,
        catalog: Catalog,
        worker: int,
        *,
        escape_content: bool = False,
        log_requests: bool = False,
        tracer: "Tracer | None" = None,
    ) -> None:
        self.models, self.limits, self.worker_table = catalog.models, catalog.limits, catalog.worker_table
        self.metrics = metrics = catalog.metrics
        self.worker = worker
        self.escape_content = escape_content
        self.draining = False
        log = CallLog(metrics, worker, log_requests, tracer.record if tracer else None)
        self.admission = Admission(self.limits, metrics.inflight_bytes.series(worker), log)
        self.batcher: Batcher = (partial(TracedBatcher, tracer.jobs) if tracer else Batcher)(
            self.admission, catalog.tuning, catalog.working_memory, metrics, self.worker_table, worker
        )
        self._served: dict[str, ServedModel] = {}
        for model, chat_encoder, detokenizer in zip(
            self.models, catalog.chat_encoders, catalog.detokenizers, strict=True
        ):
            self._served[model.name] = ServedModel(
                model,
                EncodeTexts(model, metrics, worker),
                EncodeChats(model, chat_encoder, metrics, worker),
                DecodeSequences(model, metrics, worker),
                detokenizer,
            )
        self._served |= {alias: self._served[model.name] for model in self.models for alias in model.aliases}
        self._served[""] = self._served[self.models[0].name]

    @property
    def ready(self) -> bool:
        return not self.draining and self.worker_table.is_ready()

    def select(self, call: Call, name: str, fingerprint: str = "") -> ServedModel:
        served = self._served.get(name)
        if served is None:
            names = ", ".join(model.name for model in self.models)
            raise UnknownModel(f"the model {name[:100]!r} is not served here; choose from: {names}")
        call.model = served.model.name
        if fingerprint and fingerprint != served.model.fingerprint:
            raise OtherFingerprint(
                f"{call.model} has the fingerprint {served.model.fingerprint} here, "
                f"not {fingerprint[:64]!r}; serve the same tokenizer files everywhere, or update the pin"
            )
        return served

    def uses_tools(self, model: Model) -> bool:
        return self._served[model.name].chats.encoder.renderer.uses_tools

    def count_refusal(self, reason: str) -> None:
        """For what a transport refuses before there is a call."""
        self.metrics.refusals.series(self.worker, reason).add()

    def check_batch_length(self, items: int) -> None:
        """Transports make this check and the next early, before they build an object for each item."""
        self.limits.check("max_batch_items", items, "a batch of {} items")

    def check_chat_length(self, messages: int) -> None:
        self.limits.check("max_chat_messages", messages, "a chat of {} messages")

    def encode(
        self, call: Call, served: ServedModel, texts: Sequence[bytes], options: EncodeOptions
    ) -> Job[Encoded | RequestError]:
        if len(texts) > 1:
            self.check_batch_length(len(texts))
        return self.batcher.submit(call, served.texts, options, texts, sum(map(len, texts)))

    def encode_chat(
        self, call: Call, served: ServedModel, request: Request, options: EncodeOptions, data: bytes = b""
    ) -> Job[Rendered]:
        """`data` is what an EncodeChat was read from."""
        images = served.chats.encoder.estimate_images(request.body, data)
        request.size, request.estimated_image_bytes = call.size, images.inline_bytes
        request.credential = call.credential
        if not images.tokens:
            return self.batcher.submit(call, served.chats, options, [request], call.size)
        # A few bytes can state a large image, so the ids to come count as part of the request.
        size = call.size + ID_BYTES * images.tokens
        memory = served.chats.memory_with_images(call.size, images, options)
        return self.batcher.submit(call, served.chats, options, [request], size, memory)

    def decode(
        self, call: Call, served: ServedModel, sequences: Sequence[bytes], skip_special_tokens: bool
    ) -> Job[bytes | RequestError]:
        size = sum(map(len, sequences))
        self.check_batch_length(len(sequences))
        self.limits.check("max_decode_ids", size // ID_BYTES, "a request of {} ids")
        for ids in sequences:
            check_packed(ids)
        return self.batcher.submit(call, served.sequences, skip_special_tokens, sequences, size)

    async def warm_up(self) -> None:
        """Runs every backend on every lane's thread, so that no caller pays for it."""

        def encode_a_little() -> None:
            for model in self.models:
                model.encode(["Warming up: 1 € of text, 文字.\n".encode()], EncodeOptions())

        await self.batcher.run_on_every_thread(encode_a_little)


def check_packed(ids: bytes) -> None:
    if len(ids) % ID_BYTES:
        raise InvalidInput(f"{len(ids)} bytes are not a whole number of ids; send packed fixed32 values")
