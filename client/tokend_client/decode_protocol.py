"""The client's side of one DecodeStream, whose messages all the sequences of a model share.

The server sends a sequence's checkpoint whenever it changes, in the same reply as the text, and can
reopen the sequence from it on any stream. So the checkpoint is the truth, and the server holds a copy.

Invariants:

1. A checkpoint moves only in `Operation.take`, as its text goes to the caller. A reply that nobody
   takes, because it is late, lost or cancelled, changes no sequence.
2. A sequence is in `_in_sync` only if the server's copy stands at its checkpoint, or will once the call
   in progress is taken. Any other sequence is reopened in the message that next uses it.
3. A sequence has one call in progress at most, and the stream one message. A reply answers that message.
4. A caller that leaves affects only its own sequences. It never ends the stream.
5. The ids of a cancelled call stay with their sequence, and go ahead of each later call until one is taken.
6. A sequence that the server may hold is in `_open`, until it is finished or its handle is dropped.
"""

import copy
from array import array
from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import count
from typing import Literal

from tokend_client import errors
from tokend_client.errors import ConnectionLost, InvalidArgument, TokendError, Unavailable
from tokend_client.ids import ID_BYTES
from tokend_client.proto import wire_pb2 as wire
from tokend_client.protocol import Call, Resend, StreamProtocol

# Calls share a message up to this many ids and sequences, far below the server's limits.
_MESSAGE_WEIGHT = 4096
# A reply that is this overdue, and that nobody waits for, is taken for lost.
_STALL_SECONDS = 2.0
_ONE = array("I", [1]).tobytes()
_numbers = count()

Updates = dict[int, wire.SequenceUpdate]


class SequenceState:
    """What the caller's handle knows of its sequence."""

    # Where it last opened: that stream's list of sequences to free.
    _dropped: deque[int] | None = None

    def __init__(self, client: object, model: str, opening: wire.OpenSequence, echo: bool) -> None:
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
        self._has_context = self._finished = self._busy = False
        # The prompt ids and the generated ids of cancelled calls.
        self._deferred: tuple[bytes, bytes] | None = None

    def _drop(self) -> bool:
        """Has the next message free it, if the server may hold it. Safe on any thread, with no lock."""
        dropped, self._dropped, self._finished = self._dropped, None, True
        if dropped is not None:
            dropped.append(self._number)
        return dropped is not None

    def __del__(self) -> None:
        self._drop()

    def _apply(self, update: wire.SequenceUpdate) -> None:
        if update.HasField("error"):
            self.error = errors.from_status(update.error.code, update.error.message)
            return
        self._checkpoint, self._has_context = update.checkpoint, update.has_context
        self.unknown_ids = update.unknown_ids
        if kind := update.WhichOneof("stop"):
            self.stop = getattr(update, kind)


class Operation(Call[list[str]]):
    """One call, over all its tries. It gives a text for each of its sequences."""

    __slots__ = ("alone", "behind", "counts", "ids", "kind", "numbers", "reply", "sequences")

    numbers: list[int]
    # The deferred ids that go ahead of it, by sequence number.
    behind: dict[int, tuple[bytes, bytes]] | None

    def __init__(
        self,
        kind: Literal["prefill", "step", "finish"],
        sequences: Sequence[SequenceState],
        deadline: float,
        ids: bytes = b"",
        counts: bytes = b"",
    ) -> None:
        """`counts` says how many of `ids` each sequence takes in a step. Empty means one each."""
        self.kind, self.sequences, self.deadline = kind, sequences, deadline
        self.ids, self.counts = ids, counts
        # Whether it needs a message of its own.
        self.alone = False
        self.reply: tuple[list[str], Updates] | None = None
        self.error = None

    def is_blocked(self) -> bool:
        """Whether another call has one of its sequences. If not, `begin` may follow."""
        sequences, self.behind = self.sequences, None
        self.numbers = [each._number for each in sequences if not (each._busy or each._deferred)]
        if len(self.numbers) == len(sequences):
            return False
        self.numbers = [each._number for each in sequences]
        self.behind = {each._number: each._deferred for each in sequences if each._deferred}
        return any(each._busy for each in sequences)

    def begin(self) -> None:
        for sequence in self.sequences:
            sequence._busy = True

    def end(self) -> None:
        for sequence in self.sequences:
            sequence._busy = False

    def take(self) -> list[str]:
        if self.reply is None:
            raise copy.copy(self.error) if self.error else errors.timed_out()
        texts, updates = self.reply
        self.ids = b""  # They have happened, so an interrupt from here on must not defer them.
        if updates:
            for sequence in self.sequences:
                if sequence._number in updates:
                    sequence._apply(updates[sequence._number])
        if self.kind == "step" and not self.behind:
            return texts
        return self._joined(texts, updates)

    def _joined(self, texts: list[str], updates: Updates) -> list[str]:
        stepped = [number for number, (_, ids) in (self.behind or {}).items() if ids]
        earlier = {number: update.echo for number in self.numbers if (update := updates.get(number))}
        for number, text in zip(stepped, texts, strict=False):
            earlier[number] = earlier.get(number, "") + text
        own = texts[len(stepped) :] or [""]
        for sequence in self.sequences:
            sequence._deferred = None
            if self.kind == "finish":
                sequence._finished, sequence._dropped = True, None
                own = [updates[sequence._number].flushed]
        return [earlier.pop(number, "") + text for number, text in zip(self.numbers, own, strict=True)]

    def defer(self) -> None:
        """For a cancelled call, whose caller cannot be told whether it happened. So it will."""
        counts = memoryview(self.counts or _ONE * len(self.sequences)).cast("I")
        start = 0
        for sequence, length in zip(self.sequences, counts, strict=True) if self.ids else ():
            prompt, generated = sequence._deferred or (b"", b"")
            if self.kind == "prefill":
                prompt += self.ids
            else:
                generated += self.ids[start : (start := start + length * ID_BYTES)]
            sequence._deferred = prompt, generated


class DecodeProtocol(StreamProtocol[Operation]):
    method = "DecodeStream"

    def __init__(self, owner: int, model: str, fingerprint: str) -> None:
        """`owner` is the client's `id`. A reference would keep an unclosed client from being collected."""
        self._owner, self._model, self._fingerprint = owner, model, fingerprint
        self._open: set[int] = set()
        self._in_sync: set[int] = set()
        self._dropped: deque[int] = deque()
        self._unsent: OrderedDict[Operation, None] = OrderedDict()
        # The unanswered message: when it left, how many calls and texts it has, and who still wants which.
        self._sent_at: float | None = None
        self._sent_calls = self._sent_texts = 0
        self._in_flight: dict[Operation, slice] = {}
        self._refusal: TokendError | None = None

    def is_stalled(self, now: float) -> bool:
        return not self._in_flight and self._sent_at is not None and now - self._sent_at > _STALL_SECONDS

    def submit(self, call: Operation) -> bool:
        if self._refusal is not None:
            raise copy.copy(self._refusal)
        if self._dropped or call.behind or not self._in_sync.issuperset(call.numbers):
            self._check(call)
        call.error = self._unsent[call] = None
        return self._sent_at is None and len(self._unsent) == 1

    def withdraw(self, call: Operation) -> None:
        if call in self._unsent:
            del self._unsent[call]
        elif self._in_flight.pop(call, None) or call.reply:
            self._in_sync.difference_update(call.numbers)

    def next_message(self, now: float) -> bytes | None:
        if self._sent_at is not None or self.ending:
            return None
        freed = [self._dropped.popleft() for _ in range(len(self._dropped))]
        freed = [number for number in freed if number in self._open]
        calls = self._next_calls(can_open=not freed)
        if not (calls or freed):
            return None
        self._sent_at, self._sent_calls = now, len(calls)
        return self._compose(calls, freed).SerializeToString()

    def on_message(self, data: bytes) -> list[Operation]:
        if self.ending:
            return []
        reply = wire.DecodeStreamResponse.FromString(data)
        texts, updates = reply.texts[:], {update.sequence: update for update in reply.updates}
        if self._sent_at is None or len(texts) != self._sent_texts:
            return self.on_close(TokendError("a reply does not match its step; check that tokend answers"))
        for number, update in updates.items():
            if update.HasField("error"):
                self._open.discard(number)
                self._in_sync.discard(number)
        answered, self._in_flight, self._sent_at = self._in_flight, {}, None
        for call, part in answered.items():
            call.reply = texts[part], updates
        return list(answered)

    def has_backlog(self) -> bool:
        return bool(self._unsent or self._dropped)

    def on_close(self, error: TokendError) -> list[Operation]:
        if self.ending:
            return []
        # An error about one message says nothing of the calls behind it, nor of which call in it is at fault.
        is_about_message = self._sent_at is not None and not isinstance(error, Unavailable)
        is_shared = self._sent_calls > 1 and isinstance(error, InvalidArgument)
        is_lost = isinstance(error, ConnectionLost)
        self.ending = True
        self._refusal = (
            Resend(str(error)) if is_about_message else Unavailable(str(error)) if is_lost else error
        )
        for call in self._in_flight:
            call.error = self._refusal if is_shared else error
            call.alone = call.alone or is_shared or is_lost
        for call in self._unsent:
            call.error = self._refusal
        failed, self._in_flight, self._unsent = [*self._in_flight, *self._unsent], {}, OrderedDict()
        return failed

    def _check(self, call: Operation) -> None:
        for sequence in call.sequences:
            if sequence.error is not None:
                raise copy.copy(sequence.error)
            if sequence._finished:
                raise InvalidArgument("a decode stream is already finished; open a new one")
            if id(sequence._client) != self._owner:
                raise InvalidArgument(
                    "a stream belongs to another client; step it through the one that opened it"
                )
            if sequence._model != self._model:
                raise InvalidArgument("these streams have different models; step each model's on their own")
            if call.kind == "prefill" and sequence._deferred and sequence._deferred[1]:
                raise InvalidArgument("a stream has already stepped; prefill it before its first step")

    def _next_calls(self, can_open: bool) -> list[Operation]:
        """The server opens before it frees, and could pass its limit, so an opening waits for the frees."""
        calls: list[Operation] = []
        weight = 0
        for call in self._unsent:
            weight += _MESSAGE_WEIGHT + 1 if call.alone else len(call.numbers) + len(call.ids) // ID_BYTES
            if (calls and weight > _MESSAGE_WEIGHT) or not (can_open or self._open.issuperset(call.numbers)):
                break
            calls.append(call)
        for call in calls:
            del self._unsent[call]
        return calls

    def _compose(self, calls: list[Operation], finishing: list[int]) -> wire.DecodeStreamRequest:
        message = wire.DecodeStreamRequest(model=self._model, fingerprint=self._fingerprint)
        stepping: list[int] = []
        ids, counts, is_uneven = [], [], False
        for call in calls:
            start = len(stepping)
            if not self._in_sync.issuperset(call.numbers):
                self._reopen(call.sequences, message)
            if call.behind:
                echoes = {sequence._number: sequence._echo for sequence in call.sequences}
                for number, (prompt, generated) in call.behind.items():
                    if prompt:
                        message.prefill.add(sequence=number, ids=prompt, echo=echoes[number])
                    if generated:
                        stepping.append(number)
                        ids.append(generated)
                        counts.append(array("I", [len(generated) // ID_BYTES]).tobytes())
                        is_uneven = True
            if call.kind == "step":
                stepping += call.numbers
                ids.append(call.ids)
                counts.append(call.counts or _ONE * len(call.numbers))
                is_uneven = is_uneven or bool(call.counts)
            elif call.kind == "prefill":
                message.prefill.add(sequence=call.numbers[0], ids=call.ids, echo=call.sequences[0]._echo)
            else:
                finishing += call.numbers
            self._in_flight[call] = slice(start, len(stepping))
        self._sent_texts = len(stepping)
        message.sequences, message.ids = array("I", stepping).tobytes(), b"".join(ids)
        if is_uneven:
            message.id_counts = b"".join(counts)
        if finishing:
            message.finish = array("I", finishing).tobytes()
            self._open.difference_update(finishing)
            self._in_sync.difference_update(finishing)
        return message

    def _reopen(self, sequences: Sequence[SequenceState], message: wire.DecodeStreamRequest) -> None:
        for sequence in sequences:
            if (number := sequence._number) not in self._in_sync:
                start = message.open.add()
                start.CopyFrom(sequence._opening)
                start.sequence, start.checkpoint = number, sequence._checkpoint
                self._open.add(number)
                self._in_sync.add(number)
                sequence._dropped = self._dropped
