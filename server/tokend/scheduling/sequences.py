"""The open sequences of one decode stream.

A step takes constant time a token, far less than a thread hand-off, so it runs on the event loop.
The rare long run of ids, such as an echoed or padded prompt, yields to the loop as it goes.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tokend.errors import InvalidInput, RequestError
from tokend.scheduling.service import Served, Service
from tokend.text.streaming import Generation, step_each

_IDS_BETWEEN_YIELDS = 2048
# What a sequence is charged to the worker's budget: itself, and the matcher for each byte of its stops.
_SEQUENCE_BYTES = 512
_STOP_BYTE_COST = 32


@dataclass(slots=True)
class Update:
    """What a step did to a sequence, beyond giving text."""

    sequence: Generation | None
    error: RequestError | None = None
    echo: str = ""
    flushed: str = ""


@dataclass(slots=True)
class _Account:
    size: int
    unknown_ids: int


class SequenceTable:
    """A fault in one sequence becomes its update and frees it. The other sequences go on."""

    def __init__(self, service: Service, served: Served) -> None:
        self._limits, self._budget, self._detokenizer = service.limits, service.budget, served.detokenizer
        self._open: dict[int, Generation] = {}
        self._accounts: dict[int, _Account] = {}
        self._updates: dict[int, Update] = {}
        metrics, worker, model = service.metrics, service.worker, served.model.name
        self._gauge = metrics.sequences.series(worker)
        self._tokens = metrics.tokens.series(worker, model, "decode")
        self._unknown_ids = metrics.unknown_ids.series(worker, model)

    def open(
        self,
        number: int,
        skip_special_tokens: bool,
        stop_strings: Sequence[str],
        stop_ids: Sequence[int],
        checkpoint: bytes,
    ) -> None:
        self._free(number)
        try:
            stop_sizes = [len(stop.encode()) for stop in stop_strings]
            self._limits.check("max_sequences", len(self._open) + 1, "a stream of {} open sequences")
            self._limits.check(
                "max_stop_strings", max(len(stop_strings), len(stop_ids)), "a list of {} stops"
            )
            self._limits.check("max_stop_bytes", max(stop_sizes, default=0), "a stop string of {} bytes")
            sequence = self._detokenizer.open(
                skip_special_tokens=skip_special_tokens,
                stop_strings=stop_strings,
                stop_ids=stop_ids,
                checkpoint=checkpoint,
            )
            size = _SEQUENCE_BYTES + _STOP_BYTE_COST * (sum(stop_sizes) + len(stop_ids)) + len(checkpoint)
            self._budget.reserve(size)
        except RequestError as error:
            self._updates[number] = Update(None, error)
            return
        self._open[number] = sequence
        self._accounts[number] = _Account(size, sequence.unknown_ids)
        self._updates[number] = Update(sequence)
        self._gauge.add()

    async def prefill(self, number: int, ids: memoryview, echo: bool) -> None:
        update = self._update(number)
        if (sequence := update.sequence) is None:
            return
        tail = ids[-_IDS_BETWEEN_YIELDS:]
        try:
            if not echo and len(tail) < len(ids) and sequence.is_context_enough(tail):
                ids = tail
            update.echo += await _in_parts(lambda part: sequence.prefill(part, echo), ids)
        except RequestError as error:
            self._free(number)
            self._updates[number] = Update(None, error)

    async def step(self, numbers: memoryview, ids: memoryview, counts: memoryview) -> list[str]:
        """`counts` says how many of `ids` each sequence takes; empty means one each."""
        if (counts and len(counts) != len(numbers)) or (sum(counts) if counts else len(numbers)) != len(ids):
            raise InvalidInput(
                f"a step has {len(numbers)} sequences, {len(ids)} ids and {len(counts)} id_counts, "
                "which do not agree; send one id for each sequence, or one count for each"
            )
        self._tokens.add(len(ids))
        if not counts and len(numbers) <= self._limits.max_sequences:
            try:
                sequences = list(map(self._open.__getitem__, numbers))
            except KeyError:
                pass
            else:
                texts, changed = step_each(sequences, ids)
                for index in changed:
                    self._update(numbers[index])
                return texts
        return await self._step_one_by_one(numbers, ids, counts or [1] * len(numbers))

    def finish(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            update = self._update(number)
            if update.sequence is not None and number in self._open:
                update.flushed = update.sequence.finish()
                self._free(number)

    def take_updates(self) -> dict[int, Update]:
        updates, self._updates = self._updates, {}
        for number in updates.keys() & self._open.keys():
            self._count_unknown_ids(number)
        return updates

    def close(self) -> None:
        for number in list(self._open):
            self._free(number)

    async def _step_one_by_one(
        self, numbers: memoryview, ids: memoryview, counts: Iterable[int]
    ) -> list[str]:
        texts, start, work = [], 0, 0
        for number, count in zip(numbers, counts, strict=True):
            sequence = self._update(number).sequence
            texts.append(await _in_parts(sequence.step, ids[start : start + count]) if sequence else "")
            start += count
            if (work := work + count + 1) > _IDS_BETWEEN_YIELDS:
                work = 0
                await asyncio.sleep(0)
        return texts

    def _update(self, number: int) -> Update:
        update = self._updates.get(number)
        if update is None:
            update = self._updates[number] = Update(self._open.get(number))
            if update.sequence is None:
                update.error = InvalidInput(f"sequence {number} is not open on this stream; open it first")
        return update

    def _count_unknown_ids(self, number: int) -> None:
        account, total = self._accounts[number], self._open[number].unknown_ids
        self._unknown_ids.add(total - account.unknown_ids)
        account.unknown_ids = total

    def _free(self, number: int) -> None:
        if number in self._open:
            self._count_unknown_ids(number)
            del self._open[number]
            self._budget.release(self._accounts.pop(number).size)
            self._gauge.add(-1)


async def _in_parts(decode: Callable[[memoryview], str], ids: memoryview) -> str:
    text = [decode(ids[:_IDS_BETWEEN_YIELDS])]
    for start in range(_IDS_BETWEEN_YIELDS, len(ids), _IDS_BETWEEN_YIELDS):
        await asyncio.sleep(0)
        text.append(decode(ids[start : start + _IDS_BETWEEN_YIELDS]))
    return "".join(text)
