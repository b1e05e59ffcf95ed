"""The open sequences of one decode stream.

A step takes constant time a token, far less than a thread hand-off, so it runs on the event loop.
Whatever is long, such as an echoed prompt or many new stop strings, yields to the loop as it goes.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokend.errors import InvalidInput, RequestError
from tokend.scheduling.call import Call
from tokend.scheduling.service import ServedModel, Service
from tokend.text.streaming import Generation, step_each

# In ids, or bytes of stop strings. Opening a sequence or starting a prefill counts as a few ids.
_WORK_BETWEEN_YIELDS = 2048
_ITEM_WORK = 8
_SHORT_STOP = 32
# Clients merge unrelated calls into one step, so a low --max-batch-items must not fail them together.
_ALWAYS_ALLOWED = 16384


class Open(NamedTuple):
    number: int
    skip_special_tokens: bool
    stop_strings: Sequence[str]
    stop_ids: Sequence[int]
    checkpoint: bytes


class Prefill(NamedTuple):
    number: int
    ids: memoryview
    echo: bool


class Step(NamedTuple):
    """One message of the stream, whose parts take effect in this order."""

    opens: Sequence[Open]
    prefills: Sequence[Prefill]
    numbers: memoryview
    ids: memoryview
    # How many of `ids` each of `numbers` takes; empty means one each.
    counts: memoryview
    finishing: memoryview


@dataclass(slots=True)
class Update:
    """What a step did to a sequence, beyond giving text."""

    sequence: Generation | None
    error: RequestError | None = None
    echo: str = ""
    flushed: str = ""


@dataclass(slots=True)
class _Usage:
    size: int
    unknown_ids: int
    # The most that a step can cost beyond its ids: it may let go of a whole stop string that nearly matched.
    stop_work: int


class SequenceTable:
    """A fault in one sequence becomes its update and frees it. The other sequences go on."""

    def __init__(self, service: Service, served: ServedModel, stream: Call) -> None:
        self._limits, self._detokenizer = service.limits, served.detokenizer
        self._memory = stream.allocate()
        self._open: dict[int, Generation] = {}
        self._usages: dict[int, _Usage] = {}
        self._updates: dict[int, Update] = {}
        self._work = self._stop_work = 0
        metrics, worker, model = service.metrics, service.worker, served.model.name
        self._gauge = metrics.sequences.series(worker)
        self._tokens = metrics.tokens.series(worker, model, "decode")
        self._unknown_ids = metrics.unknown_ids.series(worker, model)

    async def apply(self, step: Step) -> tuple[list[str], dict[int, Update]]:
        """A text for each of the step's numbers, and the updates. A step that it refuses changes nothing."""
        self._check(step)
        self._work = 0
        for start in step.opens:
            await self._spend(_ITEM_WORK + sum(map(len, start.stop_strings)))
            self._start(start)
        for prefill in step.prefills:
            await self._spend(_ITEM_WORK + len(prefill.ids))
            await self._prefill(*prefill)
        texts = await self._step(step.numbers, step.ids, step.counts)
        await self._finish(step.finishing)
        return texts, self._take_updates()

    def close(self) -> None:
        for number in list(self._open):
            self._free(number)

    def check_length(self, items: int) -> None:
        """For each list of a step. A transport checks its opens and prefills, before it builds them."""
        if items > _ALWAYS_ALLOWED:
            self._limits.check("max_batch_items", items, "a step of {} sequences")

    def _check(self, step: Step) -> None:
        numbers, ids, counts = step.numbers, step.ids, step.counts
        prompt_ids = sum([len(prefill.ids) for prefill in step.prefills])
        self._limits.check("max_decode_ids", len(ids) + prompt_ids, "a step of {} ids")
        self.check_length(max(len(numbers), len(step.finishing)))
        if (counts and len(counts) != len(numbers)) or (sum(counts) if counts else len(numbers)) != len(ids):
            raise InvalidInput(
                f"a step has {len(numbers)} sequences, {len(ids)} ids and {len(counts)} id_counts, "
                "which do not agree; send one id for each sequence, or one count for each"
            )

    async def _spend(self, work: int) -> None:
        """Gives the loop a turn before this work, if it has gone long enough without one."""
        if self._work > _WORK_BETWEEN_YIELDS:
            self._work = 0
            await asyncio.sleep(0)
        self._work += work

    def _start(self, start: Open) -> None:
        number, skip_special_tokens, stop_strings, stop_ids, checkpoint = start
        self._free(number)
        limits, held = self._limits, self._memory.size
        try:
            limits.check("max_sequences", len(self._open) + 1, "a stream of {} open sequences")
            limits.check("max_stop_strings", max(len(stop_strings), len(stop_ids)), "a list of {} stops")
            for stop in stop_strings:
                limits.check("max_stop_bytes", len(stop.encode()), "a stop string of {} bytes")
            size = self._detokenizer.memory_to_open(stop_strings, stop_ids) + len(checkpoint)
            self._memory.reserve(size)
            sequence = self._detokenizer.open(
                skip_special_tokens=skip_special_tokens,
                stop_strings=stop_strings,
                stop_ids=stop_ids,
                checkpoint=checkpoint,
            )
        except RequestError as error:
            self._memory.resize(held)
            self._updates[number] = Update(None, error.with_traceback(None))
            return
        self._open[number] = sequence
        stop_work = sum([len(stop) for stop in stop_strings if len(stop) > _SHORT_STOP]) // _ITEM_WORK
        self._usages[number] = _Usage(size, sequence.unknown_ids, stop_work)
        self._stop_work += stop_work
        self._updates[number] = Update(sequence)
        self._gauge.add()

    async def _prefill(self, number: int, ids: memoryview, echo: bool) -> None:
        update = self._update(number)
        if (sequence := update.sequence) is None:
            return
        tail = ids[-_WORK_BETWEEN_YIELDS:]
        try:
            if not echo and len(tail) < len(ids) and sequence.is_context_enough(tail):
                ids = tail
            update.echo += await _in_parts(lambda part: sequence.prefill(part, echo), ids)
        except RequestError as error:
            self._free(number)
            self._updates[number] = Update(None, error)

    async def _step(self, numbers: memoryview, ids: memoryview, counts: memoryview) -> list[str]:
        self._tokens.add(len(ids))
        if (
            not counts
            and len(numbers) <= self._limits.max_sequences
            and self._stop_work < _WORK_BETWEEN_YIELDS
        ):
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

    async def _finish(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            await self._spend(_ITEM_WORK)
            update = self._update(number)
            if update.sequence is not None and number in self._open:
                update.flushed = update.sequence.finish()
                self._free(number)

    def _take_updates(self) -> dict[int, Update]:
        updates, self._updates = self._updates, {}
        for number in updates.keys() & self._open.keys():
            self._count_unknown_ids(number)
        return updates

    async def _step_one_by_one(
        self, numbers: memoryview, ids: memoryview, counts: Iterable[int]
    ) -> list[str]:
        texts, start = [], 0
        for number, count in zip(numbers, counts, strict=True):
            sequence = self._update(number).sequence
            texts.append(await _in_parts(sequence.step, ids[start : start + count]) if sequence else "")
            start += count
            await self._spend(count + 1 + (self._usages[number].stop_work if sequence else 0))
        return texts

    def _update(self, number: int) -> Update:
        update = self._updates.get(number)
        if update is None:
            update = self._updates[number] = Update(self._open.get(number))
            if update.sequence is None:
                update.error = InvalidInput(f"sequence {number} is not open on this stream; open it first")
        return update

    def _count_unknown_ids(self, number: int) -> None:
        usage, total = self._usages[number], self._open[number].unknown_ids
        self._unknown_ids.add(total - usage.unknown_ids)
        usage.unknown_ids = total

    def _free(self, number: int) -> None:
        if number in self._open:
            self._count_unknown_ids(number)
            del self._open[number]
            usage = self._usages.pop(number)
            self._memory.resize(self._memory.size - usage.size)
            self._stop_work -= usage.stop_work
            self._gauge.add(-1)


async def _in_parts(decode: Callable[[memoryview], str], ids: memoryview) -> str:
    text = [decode(ids[:_WORK_BETWEEN_YIELDS])]
    for start in range(_WORK_BETWEEN_YIELDS, len(ids), _WORK_BETWEEN_YIELDS):
        await asyncio.sleep(0)
        text.append(decode(ids[start : start + _WORK_BETWEEN_YIELDS]))
    return "".join(text)
