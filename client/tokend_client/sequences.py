"""The sequences that a client is decoding, sharing the messages of one DecodeStream.

The server sends a sequence's checkpoint whenever it changes, in the same reply as the text. So
after a break the latest checkpoint stands exactly at the last text received: the sequence reopens
from it on a new stream, the unanswered step is sent again, and no text is lost or repeated.
"""

import copy
import threading
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

from tokend_client import errors
from tokend_client.duplex import Conversation, Waiter
from tokend_client.errors import InvalidArgument, TokendError, Unavailable
from tokend_client.ids import Ids, pack_ids
from tokend_client.proto import wire_pb2 as wire
from tokend_client.requests import utf8
from tokend_client.results import Encoding

# So much of a prompt's end is nearly always context enough, and opening costs the same for any prompt.
_TAIL_IDS = 64
# Calls share a message up to this many ids and sequences, far below the server's limits.
_MESSAGE_WEIGHT = 4096
_ONE = array("I", [1]).tobytes()
_numbers = count()


class SequenceState:
    """What the caller's handle knows of its sequence. Use it for one call at a time."""

    def __init__(self, client: Any, model: str, opening: wire.OpenSequence, echo: bool) -> None:
        # The prompt as text, with `echo=True`.
        self.prompt_text = ""
        # The stop string or stop id that ended the text, once one has.
        self.stop: str | int | None = None
        # How many ids were outside the vocabulary, and so gave no text.
        self.unknown_ids = 0
        # Why the sequence failed, if it has. Its next call raises this.
        self.error: TokendError | None = None
        self._number = next(_numbers) % 2**32
        self._client, self._model, self._opening, self._echo = client, model, opening, echo
        self._checkpoint = b""
        self._has_context = self._finished = False
        # Has the server free the sequence, without waiting. It also runs if the handle is dropped.
        self._free: Callable[[], object] = lambda: None
        self._wake_link: Callable[[], None] = lambda: None

    def _outcome(self, texts: list[str]) -> str:
        if self.error is not None:
            raise copy.copy(self.error)
        return texts[0]

    def _release(self) -> None:
        was_open, self._finished = not self._finished, True
        self._free()
        if was_open:
            self._wake_link()

    def _apply(self, update: wire.SequenceUpdate) -> None:
        if update.HasField("error"):
            self.error = errors.from_status(update.error.code, update.error.message)
            return
        self._checkpoint, self._has_context = update.checkpoint, update.has_context
        self.unknown_ids = update.unknown_ids
        if kind := update.WhichOneof("stop"):
            self.stop = getattr(update, kind)


@dataclass(slots=True)
class Operation:
    """One call. Its result is a text for each of its sequences."""

    kind: Literal["prefill", "step", "finish"]
    states: Sequence[SequenceState]
    ids: bytes = b""
    counts: bytes = b""
    # Set together with the checkpoints. A caller whose deadline passed meanwhile must still take it.
    texts: list[str] | None = None

    @classmethod
    def step(cls, states: Sequence[SequenceState], ids: Sequence[int | Ids] | Ids) -> "Operation":
        each: Any = ids.buffer if isinstance(ids, Encoding) else ids
        states = tuple(states)  # The caller's list may have changed by the time of a retry.
        if len(states) != len(each):
            raise InvalidArgument(
                f"there are {len(states)} streams but ids for {len(each)}; give each its ids"
            )
        try:
            return cls("step", states, pack_ids(each))
        except InvalidArgument:
            runs = [
                pack_ids(run if isinstance(run, Encoding) or hasattr(run, "__iter__") else [run])
                for run in each
            ]
            return cls("step", states, b"".join(runs), pack_ids([len(run) // 4 for run in runs]))


def opening(
    skip_special_tokens: bool, stop: str | Sequence[str] | None, stop_ids: Ids | None
) -> wire.OpenSequence:
    strings = [stop] if isinstance(stop, str) else stop or ()
    return wire.OpenSequence(
        skip_special_tokens=skip_special_tokens,
        stop_strings=[utf8(string, "a stop string").decode() for string in strings],
        stop_ids=array("I", pack_ids(() if stop_ids is None else stop_ids)),
    )


def prompt_attempts(prompt_ids: Ids, echo: bool) -> list[Any]:
    """What to open with: the prompt's tail, and then the whole if the tail gave no context."""
    prompt: Any = prompt_ids.buffer if isinstance(prompt_ids, Encoding) else prompt_ids
    is_long = hasattr(prompt, "__len__") and len(prompt) > _TAIL_IDS
    return [prompt[-_TAIL_IDS:], prompt] if is_long and not echo else [prompt]


class SequenceLink(Conversation):
    """One message is in flight at a time; the calls made meanwhile share the next."""

    def __init__(self, client: object, model: str, fingerprint: str) -> None:
        self._lock = threading.Lock()
        self._client, self._model, self._fingerprint = client, model, fingerprint
        self._reason: TokendError | None = None
        self._open: set[int] = set()
        self._states: weakref.WeakValueDictionary[int, SequenceState] = weakref.WeakValueDictionary()
        # Handles that were dropped unfinished. The next message frees their sequences.
        self._abandoned: deque[int] = deque()
        self._unsent: deque[tuple[Operation, list[int], Waiter]] = deque()
        self._in_flight: list[tuple[Operation, list[int], Waiter]] = []

    def submit(self, operation: Operation, waiter: Waiter) -> None:
        numbers = [state._number for state in operation.states]
        with self._lock:
            if self._reason is not None:
                raise copy.copy(self._reason)
            if self._abandoned or not self._open.issuperset(numbers):
                self._check_usable(operation.states)
            self._unsent.append((operation, numbers, waiter))
        self.duplex.wake()

    def next_message(self) -> bytes | None:
        with self._lock:
            if self._in_flight:
                return None
            if self._should_free_first():
                self._in_flight.append((Operation("step", ()), [], Future()))
                return self._compose().SerializeToString()
            if not self._unsent:
                return None
            weight = 0
            while self._unsent:
                weight += len(self._unsent[0][1]) + len(self._unsent[0][0].ids) // 4
                if self._in_flight and weight > _MESSAGE_WEIGHT:
                    break
                self._in_flight.append(self._unsent.popleft())
            return self._compose().SerializeToString()

    def _should_free_first(self) -> bool:
        """Frees usually ride with a step. But the server opens first, and could pass its limit."""
        if not self._abandoned or self._open.isdisjoint(self._abandoned.copy()):
            return False
        return not self._unsent or not all(self._open.issuperset(numbers) for _, numbers, _ in self._unsent)

    def _compose(self) -> wire.DecodeStreamRequest:
        message = wire.DecodeStreamRequest(model=self._model, fingerprint=self._fingerprint)
        stepping, finishing, steps = array("I"), array("I"), []
        for operation, numbers, _ in self._in_flight:
            if not self._open.issuperset(numbers):
                self._open_missing(operation.states, message)
            if operation.kind == "step":
                stepping.fromlist(numbers)
                steps.append(operation)
            elif operation.kind == "finish":
                finishing.fromlist(numbers)
            else:
                message.prefill.add(sequence=numbers[0], ids=operation.ids, echo=operation.states[0]._echo)
        while self._abandoned:
            if (number := self._abandoned.popleft()) in self._open:
                finishing.append(number)
        self._open.difference_update(finishing)
        message.sequences, message.finish = stepping.tobytes(), finishing.tobytes()
        message.ids = b"".join([step.ids for step in steps])
        if any(step.counts for step in steps):
            message.id_counts = b"".join([step.counts or _ONE * len(step.states) for step in steps])
        return message

    def _open_missing(self, states: Sequence[SequenceState], message: wire.DecodeStreamRequest) -> None:
        for state in states:
            if (number := state._number) not in self._open:
                start = message.open.add()
                start.CopyFrom(state._opening)
                start.sequence, start.checkpoint = number, state._checkpoint
                self._open.add(number)
                self._states[number] = state
                state._free()  # On the stream that had it before, if any.
                state._free = weakref.finalize(state, self._abandoned.append, number)
                state._wake_link = self.duplex.wake

    def on_message(self, data: bytes) -> None:
        reply = wire.DecodeStreamResponse.FromString(data)
        with self._lock:
            answered, self._in_flight = self._in_flight, []
            if not answered:  # Too late: its callers have been told that the stream broke.
                return
            updates = {update.sequence: update for update in reply.updates}
            for number, update in updates.items():
                if (state := self._states.get(number)) is not None:
                    state._apply(update)
                if update.HasField("error"):
                    self._open.discard(number)
            texts, start = reply.texts[:], 0
            for operation, numbers, _ in answered:
                if operation.kind == "step":
                    operation.texts, start = texts[start : start + len(numbers)], start + len(numbers)
                else:
                    operation.states[0]._finished |= operation.kind == "finish"
                    operation.texts = [updates[numbers[0]].echo + updates[numbers[0]].flushed]
            more = bool(self._unsent or self._abandoned)
        if more:
            self.duplex.wake()
        for operation, _, waiter in answered:
            if not waiter.done():
                waiter.set_result(operation.texts)

    def abandon(self) -> None:
        """For when a reply is overdue. Every sequence stays at its checkpoint, and resumes elsewhere."""
        self.on_close(Unavailable("the decode stream stopped answering; check the server's load"))
        self.duplex.cancel()

    def on_close(self, error: TokendError) -> None:
        with self._lock:
            # An error about one message says nothing of the calls behind it.
            self._reason = Unavailable(str(error)) if self._in_flight else error
            self.ending = True
            in_flight, unsent, self._in_flight, self._unsent = self._in_flight, self._unsent, [], deque()
        for calls, reason in ((in_flight, error), (unsent, self._reason)):
            for _, _, waiter in calls:
                if not waiter.done():
                    waiter.set_exception(copy.copy(reason))

    def _check_usable(self, states: Sequence[SequenceState]) -> None:
        for state in states:
            if state.error is not None:
                raise copy.copy(state.error)
            if state._finished:
                raise InvalidArgument("a decode stream is already finished; open a new one")
            if state._client is not self._client:
                raise InvalidArgument(
                    "a stream belongs to another client; step it through the one that opened it"
                )
            if state._model != self._model:
                raise InvalidArgument("these streams have different models; step each model's on their own")
