"""Below the limits, ten times the request should cost ten times as much, and not a hundred."""

import itertools
import os
import signal
import time
from collections.abc import Callable

from harness.server import Server
from loadtest.cases import Cases
from loadtest.faults import probes
from loadtest.faults.trial import MIB, Trial
from tokend_client import Client

_FACTOR = 10
# Twice the linear cost, to allow for the CPU's caches.
_MOST = 2 * _FACTOR
# The allocator's own slack. A smaller rise says nothing about the request.
_MEMORY_FLOOR = MIB

# Sends a prepared request, and says whether the reply was right.
_Send = Callable[[Client], bool]


def _text(cases: Cases, size: int) -> _Send:
    [case] = cases.texts_of_size(1, size * 128_000)
    return lambda client: case.matches(client.encode(case.text))


def _unbroken_text(cases: Cases, size: int) -> _Send:
    case = cases.text("a" * size * 128_000)
    return lambda client: case.matches(client.encode(case.text))


def _batch(cases: Cases, size: int) -> _Send:
    batch = cases.texts_of_size(size * 256, 500)
    texts, ids = [case.text for case in batch], [case.ids for case in batch]
    return lambda client: [reply.buffer.tobytes() for reply in client.encode_batch(texts)] == ids


def _decode(cases: Cases, size: int) -> _Send:
    ids = memoryview(cases.texts_of_size(1, size * 128_000)[0].ids).cast("I")
    text = cases.decode(ids.tolist())
    return lambda client: client.decode(ids) == text


def _chat(cases: Cases, size: int) -> _Send:
    turns = zip(itertools.cycle(["user", "assistant"]), cases.texts_of_size(size * 100 + 1, 500))
    case = cases.chat([{"role": role, "content": turn.text} for role, turn in turns])
    return lambda client: case.matches(client.encode_chat(case.messages))


def _stop_strings(cases: Cases, size: int) -> _Send:
    """The text keeps almost matching every stop string, which is the worst case for a matcher."""
    ids, attempts = cases.encode("ab" * size * 2000, False), itertools.count()
    text = cases.decode(ids)

    def send(client: Client) -> bool:
        attempt = next(attempts)  # New strings every time, so that no matcher is reused.
        stops = [f"{'ab' * size * 16}!{attempt} {number}" for number in range(size * 6)]
        stream = client.decode_stream(stop=stops)
        return stream.step(ids) + stream.finish() == text

    return send


_KINDS = {
    "Text of 128 KB": _text,
    "One word of 128 KB": _unbroken_text,
    "Batch of 256 texts": _batch,
    "Decode of 128 KB": _decode,
    "Chat of 100 messages": _chat,
    "6 stop strings of 32 bytes, on 4 KB": _stop_strings,
}


def scaling(trial: Trial) -> None:
    """Each kind of request at a usual size and at ten times that, each on a new worker."""
    cases, wrong = trial.cases(trial.source), 0
    with Server(trial.source, "--max-restart-delay", 0) as server:
        for name, prepare in _KINDS.items():
            usual, large = (_cost(server, prepare(cases, size), trial.amount(1, 7)) for size in (1, _FACTOR))
            (seconds, memory, right), (more_seconds, more_memory, also_right) = usual, large
            wrong += (not right) + (not also_right)
            times = f"{seconds * 1000:.1f} ms to {more_seconds * 1000:.1f} ms"
            trial.measure(f"{name}: time ({times})", more_seconds / seconds, "x", most=_MOST)
            rises = f"{memory / MIB:.1f} MiB to {more_memory / MIB:.1f} MiB"
            trial.count(
                f"{name}: memory ({rises})", more_memory / max(memory, _MEMORY_FLOOR), "x", most=_MOST
            )
    trial.count("Wrong replies", wrong, most=0)


def _cost(server: Server, send: _Send, repeats: int) -> tuple[float, int, bool]:
    """The best time, the rise in peak memory, and whether every reply was right."""
    [old] = server.worker_pids()
    os.kill(old, signal.SIGKILL)
    probes.wait_for_replacement(server, [old], 1)
    with server.client() as client:
        client.encode("Connect first.")
        memory, times, right = probes.PeakMemory(server.worker_pids()[0]), [], True
        for _ in range(repeats):
            started = time.monotonic()
            right &= send(client)
            times.append(time.monotonic() - started)
        return min(times), memory.rise(), right
