"""DecodeStream: one engine step for many sequences in each message."""

from tokend.errors import Status, status_of
from tokend.scheduling.calls import Call
from tokend.scheduling.sequences import SequenceTable, Update
from tokend.scheduling.service import Service, check_packed
from tokend.text.engine import ID_BYTES, view_ids
from tokend.transport.rpc import messages
from tokend.transport.rpc.stream import Context, Stream
from tokend_client.proto import wire_pb2 as wire

# Clients merge unrelated calls into one step, so a low --max-batch-items must not fail them together.
_ALWAYS_ALLOWED = 16384


class DecodeStream(Stream):
    def __init__(self, service: Service, opening: Call, context: Context) -> None:
        super().__init__(service, opening, context)
        self._table: SequenceTable | None = None

    async def _read(self) -> None:
        """The next step is read only after this one's reply is sent, so one reply is all that waits."""
        service = self._service
        async for data in self._incoming():
            call = self._new_call(len(data))
            call.model = self._opening.model
            try:
                service.check_size(len(data))
                messages.check_item_count(
                    service, data, "max_batch_items", wire.DecodeStreamRequest.OPEN_FIELD_NUMBER
                )
                reply = await self._step(call, messages.parse_with_ids(wire.DecodeStreamRequest, data))
            except BaseException as error:
                service.calls.end(call, status_of(error))
                raise
            service.calls.end(call, Status.OK)
            service.budget.hold(len(reply))
            try:
                await self._context.write(reply)
            finally:
                service.budget.release(len(reply))

    async def _step(self, call: Call, request: wire.DecodeStreamRequest) -> bytes:
        if self._table is None:
            self._table = SequenceTable(
                self._service, self._service.select(call, request.model, request.fingerprint)
            )
            self._opening.model = call.model
        table, limits = self._table, self._service.limits
        numbers, ids, counts, finishing = map(
            _view, (request.sequences, request.ids, request.id_counts, request.finish)
        )
        prompt_ids = sum([len(prefill.ids) for prefill in request.prefill]) // ID_BYTES
        limits.check("max_decode_ids", len(ids) + prompt_ids, "a step of {} ids")
        items = max(len(request.open), len(request.prefill), len(numbers), len(finishing))
        if items > _ALWAYS_ALLOWED:
            limits.check("max_batch_items", items, "a step of {} sequences")

        for start in request.open:
            skip = messages.flag(start, "skip_special_tokens", True)
            table.open(start.sequence, skip, start.stop_strings, start.stop_ids, start.checkpoint)
        for prefill in request.prefill:
            await table.prefill(prefill.sequence, _view(prefill.ids), prefill.echo)
        reply = wire.DecodeStreamResponse(texts=await table.step(numbers, ids, counts))
        table.finish(finishing)
        for number, update in table.take_updates().items():
            _write_update(reply.updates.add(sequence=number), update)
        return reply.SerializeToString()

    async def _write(self) -> None:
        """The reader sends every reply itself."""

    def _close(self) -> None:
        if self._table is not None:
            self._table.close()


def _view(packed: bytes) -> memoryview:
    check_packed(packed)
    return view_ids(packed)


def _write_update(message: wire.SequenceUpdate, update: Update) -> None:
    if update.error is not None:
        message.error.CopyFrom(messages.error_reply(update.error))
    if (sequence := update.sequence) is not None:
        message.echo, message.flushed = update.echo, update.flushed
        message.unknown_ids, message.has_context = sequence.unknown_ids, sequence.has_context
        message.checkpoint = sequence.checkpoint()
        if isinstance(sequence.stop, str):
            message.stop_string = sequence.stop
        elif sequence.stop is not None:
            message.stop_id = sequence.stop
