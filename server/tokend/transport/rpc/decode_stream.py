"""DecodeStream: one engine step for many sequences in each message."""

import asyncio

from tokend.scheduling.call import Call
from tokend.scheduling.sequences import Open, Prefill, SequenceTable, Step, Update
from tokend.scheduling.service import Service, check_packed
from tokend.text.backends.interface import view_ids
from tokend.transport.rpc import messages
from tokend.transport.rpc.stream import Channel, Stream
from tokend_client.proto import wire_pb2 as wire

# A step with more opens, prefills or updates than this is read or written off the event loop.
_MANY_ITEMS = 1024


class DecodeStream(Stream):
    def __init__(self, service: Service, opening: Call, channel: Channel) -> None:
        super().__init__(service, opening, channel)
        self._table: SequenceTable | None = None

    async def answer(self, data: bytes) -> bytes:
        """The reply to one message."""
        service = self._service
        with self._opening.child() as call:
            call.model = self._opening.model
            call.check_size(len(data))
            is_large = len(data) > messages.LARGE_BYTES
            request = await asyncio.to_thread(_parse, service, data) if is_large else _parse(service, data)
            if self._table is None:
                served = service.select(call, request.model, request.fingerprint)
                self._table, self._opening.model = SequenceTable(service, served, self._opening), call.model
            self._table.check_length(items := max(len(request.open), len(request.prefill)))
            step = await asyncio.to_thread(_step_of, request) if items > _MANY_ITEMS else _step_of(request)
            texts, updates = await self._table.apply(step)
            if is_large or len(updates) > _MANY_ITEMS:
                return await asyncio.to_thread(_reply, texts, updates)
            return _reply(texts, updates)

    async def _read(self) -> None:
        """The next step is read only after this one's reply is sent, so one reply is all that waits."""
        while (data := await self._next_message()) is not None:
            await self._channel.write(await self.answer(data))
            del data  # An idle stream should not keep its last message.

    def _close(self) -> None:
        if self._table is not None:
            self._table.close()


def _parse(service: Service, data: bytes) -> wire.DecodeStreamRequest:
    messages.check_item_count(service, data, "max_batch_items", wire.DecodeStreamRequest.OPEN_FIELD_NUMBER)
    return messages.parse_with_ids(wire.DecodeStreamRequest, data)


def _reply(texts: list[str], updates: dict[int, Update]) -> bytes:
    reply = wire.DecodeStreamResponse(texts=texts)
    for number, update in updates.items():
        _write_update(reply.updates.add(sequence=number), update)
    return reply.SerializeToString()


def _step_of(request: wire.DecodeStreamRequest) -> Step:
    return Step(
        [
            Open(
                start.sequence,
                messages.flag(start, "skip_special_tokens", True),
                start.stop_strings,
                start.stop_ids,
                start.checkpoint,
            )
            for start in request.open
        ],
        [Prefill(prefill.sequence, _view(prefill.ids), prefill.echo) for prefill in request.prefill],
        *map(_view, (request.sequences, request.ids, request.id_counts, request.finish)),
    )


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
