"""One render, in which a top-level loop goes on from where it did the same for an earlier request.

A loop's turns write output and change namespaces, and nothing else outlives them. Every few turns it notes a
checkpoint: the size of the output, the namespaces' fields, and how far into each list it has read (see
tracking.py). The next render skips to the last checkpoint before which all that was read is the same.
"""

import marshal
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice, repeat
from typing import Any, NamedTuple

from jinja2 import Template, Undefined
from jinja2.runtime import Context, Macro
from jinja2.sandbox import MAX_RANGE, safe_range
from jinja2.utils import Namespace, missing

from tokend.text.prompts.budget import Budget
from tokend.text.prompts.renderers.template.jinja.loops import numbered
from tokend.text.prompts.renderers.template.jinja.tracking import TURNS_FILTER
from tokend.text.prompts.reuse.memo import Memo, freeze, same_length

# The loop's number, its items' name, the other names that it reads, and those of lists and of macros.
Reads = tuple[int, str, list[str], set[str], set[str]]

# A checkpoint before each of the last few turns, since a request mostly differs there, and a few for edits.
_LAST_TURNS, _EARLIER_CHECKPOINTS, _LEAST_STRIDE = 5, 8, 16
_MOST_FIELD_BYTES = 16 << 10
_CHECKPOINT_BYTES, _NAME_BYTES = 512, 160
_OPERATORS = {"eq": "eq", "ne": "ne", "lt": "lt", "gt": "gt", "lteq": "le", "gteq": "ge"}
_COMPARE: dict[str, Callable[[Any, Any], Any]] = {
    op: getattr(operator, name) for op, name in _OPERATORS.items()
}


class _LoopCheckpoint(NamedTuple):
    # How many turns are done, and the size of the output after them.
    turns: int
    written: int
    # Of `Budget.buffer_room`, since the loop began.
    buffered: int
    # How many items of each list were read. Infinite if the result depended on where it ends.
    reach: dict[str, float]
    fields: bytes


class _Trace(NamedTuple):
    # The size of the output, and each variable, as the loop began. A list is kept item by item.
    written: int
    values: dict[str, Any]
    checkpoints: list[_LoopCheckpoint]


class RenderContext(Context):
    def run(self, template: Template, budget: Budget, memo: Memo) -> bytes:
        # The generated code appends to `chunks`, which move to `_parts` at each checkpoint.
        self.chunks: list[str] = []
        self._reach: dict[str, float] = {}
        self._budget, self._is_tracing = budget, memo.is_on
        if not memo.is_on:
            next(template.root_render_func(self), None)
            return budget.encode(self.chunks, 0)
        self._parts: list[bytes | memoryview] = []
        self._written = self._size = 0
        self._traces: dict[int, _Trace] = {}
        earlier: tuple[bytes, dict[int, _Trace]] = memo.state(template) or (b"", {})
        self._earlier_text, self._earlier_traces = earlier
        given = self.parent["messages"], self.parent["tools"] or ()
        self._given = set(map(id, given[0])).union(map(id, given[1]))
        next(template.root_render_func(self), None)
        self._flush()
        text = b"".join(self._parts)
        memo.keep(template, *given, state=(text, self._traces), size=self._size, text=text)
        return text

    def close(self) -> None:
        """Each macro is in a cycle, which would keep the whole chat until the next collection."""
        for value in self.vars.values():
            if type(value) is Macro:
                vars(value).clear()

    def turns(self, items: Any, as_list: bool, reads: Reads, *variables: Any) -> Iterable[Any]:
        if not self._is_tracing or type(items) not in (list, range) or len(items) < 2:
            return numbered(items, as_list)
        serial, items_name, names, lists, macros = reads
        values: dict[str, Any] = {}
        namespaces: list[Namespace] = []
        for name, value in (
            (items_name, items if type(items) is list else list(items)),
            *zip(names, variables, strict=True),
        ):
            if value is missing or value is self.environment.globals.get(name, missing):
                continue
            if isinstance(value, Namespace):
                # Two names may stand for one.
                values[name] = frozen = freeze(vars(value)), [each is value for each in namespaces]
                namespaces.append(value)
                kept: Any = frozen[0]
            elif type(value) is list:
                kept = values[name] = self._kept_items(value)
            elif isinstance(value, Undefined) or (type(value) is Macro and name in macros):
                kept = values[name] = type(value)
            else:
                kept = values[name] = freeze(value)
            if kept is None:  # Such as an iterator, which a turn could use up.
                return numbered(items, as_list)
        self._flush()
        trace = self._traces[serial] = _Trace(self._written, values, self._usable(serial, values, lists))
        self._size += sum(map(_bytes_of, values.values()))
        return self._resume(trace, items, items_name, namespaces)

    def whole(self, name: str, value: Any) -> Any:
        self._reach[name] = math.inf
        return value

    def item(self, name: str, items: Any, index: Any) -> Any:
        if not (type(items) is list and type(index) is int and 0 <= index < len(items)):
            return self.environment.getitem(self.whole(name, items), index)
        if index >= self._reach.get(name, 0):
            self._reach[name] = index + 1
        return items[index]

    def compare(self, name: str, items: Any, value: Any, op: str, less: int) -> Any:
        """A value that is under the length is also under every greater one."""
        length = len(items)
        is_under = type(items) is list and type(value) is int and value + less < length
        self._reach[name] = max(self._reach.get(name, 0), value + less + 1) if is_under else math.inf
        return _COMPARE[op](value, length - less)

    def scan(self, name: str, items: Any, start: Any) -> Iterable[int]:
        if (
            self._is_tracing
            and type(items) is list
            and type(start) is int
            and start >= 0
            and len(items) <= MAX_RANGE
        ):
            return self._scan(name, start, len(items))
        return safe_range(start, len(self.whole(name, items)))

    def _scan(self, name: str, start: int, end: int) -> Iterator[int]:
        for index in range(start, end):
            if index >= self._reach.get(name, 0):
                self._reach[name] = index + 1
            yield index
        self._reach[name] = math.inf

    def _kept_items(self, items: list[Any]) -> list[Any] | None:
        """The request's messages and tools never change, and the memo measures them. Others are frozen."""
        if self._given.issuperset(map(id, items)):
            return items
        kept = [each if id(each) in self._given else freeze(each) for each in items]
        return None if None in kept else kept

    def _usable(self, serial: int, values: dict[str, Any], lists: set[str]) -> list[_LoopCheckpoint]:
        """The checkpoints of the earlier render that hold for this one too."""
        earlier: _Trace | None = self._earlier_traces.get(serial)
        if earlier is None or earlier.written != self._written or earlier.values.keys() != values.keys():
            return []
        # The output before the loop decides nothing, but timing should reveal no more than a prefix.
        self._parts[:] = [b"".join(self._parts)]
        if not self._earlier_text.startswith(self._parts[0]):
            return []
        shared: dict[str, int] = {}
        for name, new in values.items():
            old = earlier.values[name]
            if type(old) is type(new) is list:
                if (length := same_length(old, new)) < max(len(old), len(new)):
                    shared[name] = length
            elif old != new:
                return []
        if not lists.issuperset(shared):
            return []
        usable = list(earlier.checkpoints)
        while usable and any(usable[-1].reach.get(name, 0) > length for name, length in shared.items()):
            usable.pop()
        return usable

    def _resume(
        self, trace: _Trace, items: Sequence[Any], items_name: str, namespaces: list[Namespace]
    ) -> Iterator[Any]:
        """A generator, so that what follows each `yield from` runs between two turns."""
        checkpoints, budget, total = trace.checkpoints, self._budget, len(items)
        done, room, self._reach = 0, budget.buffer_room, {}
        if checkpoints:
            done, self._written, buffered, reach, fields = checkpoints[-1]
            self._parts[:], self._reach = [memoryview(self._earlier_text)[: self._written]], dict(reach)
            for namespace, restored in zip(namespaces, marshal.loads(fields), strict=True):
                vars(namespace).clear()
                vars(namespace).update(restored)
            budget.buffer_room -= buffered
            if budget.buffer_room < 0:
                raise budget.over_limit()
        # A power of two, so that those of a shorter chat are among them.
        stride = max(_LEAST_STRIDE, 1 << (total // _EARLIER_CHECKPOINTS).bit_length())
        stops = {*range(stride, total, stride), *range(max(total - _LAST_TURNS, 1), total + 1)}
        checkpoints[:] = [each for each in checkpoints if each.turns in stops or each.turns == done]
        self._size += (len(stops) + 1) * (_CHECKPOINT_BYTES + _NAME_BYTES * len(trace.values))
        self._size += sum([len(each.fields) for each in checkpoints])
        turns = zip(count(done), repeat(total - 1), repeat(items), items[done:])
        for stop in sorted(stops):
            if stop <= done:
                continue
            yield from islice(turns, stop - done)
            done, state = stop, freeze(list(map(vars, namespaces)))
            if state is not None and len(state) <= _MOST_FIELD_BYTES:
                # A turn knows whether it is the last, and may look at the next item.
                reach = self._reach | {items_name: max(self._reach.get(items_name, 0), done + 1)}
                if done == total:
                    reach[items_name] = math.inf
                self._flush()
                checkpoints.append(
                    _LoopCheckpoint(done, self._written, room - budget.buffer_room, reach, state)
                )
                self._size += len(state)

    def _flush(self) -> None:
        self._parts.append(part := self._budget.encode(self.chunks, self._written))
        self._written += len(part)


def _bytes_of(value: Any) -> int:
    """Of a variable in a trace, without the messages and tools, which the memo measures."""
    parts = value if isinstance(value, list | tuple) else [value]
    return _NAME_BYTES + 8 * len(parts) + sum([48 + len(part) for part in parts if type(part) is bytes])


CONTEXT_FILTERS: dict[str, Callable[..., Any]] = {
    TURNS_FILTER: RenderContext.turns,
    "_whole": RenderContext.whole,
    "_item": RenderContext.item,
    "_compare": RenderContext.compare,
    "_scan": RenderContext.scan,
}
