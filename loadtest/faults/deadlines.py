"""Callers that give up on a step, beside others on the same decode stream."""

import asyncio
import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness.server import Server, wait_until
from loadtest.cases import Cases
from loadtest.faults.probes import require_nothing_held, throttled, wait_for_replacement
from loadtest.faults.traffic import result_of
from loadtest.faults.trial import Trial
from tokend_client import AsyncClient, Client, DeadlineExceeded, TokendError, Unavailable

# Most of its characters take several byte tokens, so a step that is lost or repeated spoils the text.
_TEXT = "答え🦜𠮷🧪 ok"
_ROLES = ["hasty"] * 2 + ["leaves"] * 10 + ["patient"] * 38
_WORKERS = 2


def step_deadlines(trial: Trial) -> None:
    """50 callers stream on each client. Two step with deadlines of 0.5-20 ms, and ten leave early."""
    cases, streams = trial.cases(trial.source), trial.amount(100, 3000)
    total: Counter[str] = Counter()
    with Server(trial.source, "--max-restart-delay", 0, workers=_WORKERS) as server:
        for name, kind in (("asyncio", AsyncClient), ("blocking", Client)):
            # With no retries, a deadline that disturbed another caller would fail it.
            with _Callers(kind(server.address, retries=0), cases) as callers:
                callers.advance(streams)
                # Pauses make deadlines pass on a machine of any speed.
                first, second = server.worker_pids()
                with throttled(first, 0.5), throttled(second, 0.5):
                    callers.advance(5, "timeouts")
            total += callers.report(trial, name)
            with _Callers(kind(server.address), cases) as callers:
                for _ in range(kills := trial.amount(2, 10)):
                    callers.advance(streams // kills)
                    for pid in (victims := server.worker_pids()):
                        os.kill(pid, signal.SIGKILL)
                    wait_for_replacement(server, victims, _WORKERS)
                callers.advance(len(_ROLES))
            total += callers.report(trial, f"{name}, both workers killed {kills} times")
        require_nothing_held(trial, server)
    trial.note("Streams in all, half of them amid kills", total["ended"])
    trial.note("Wrong texts in all", total["wrong"])


class _Callers:
    """They run in the background: as tasks of one loop, or for the blocking client on a thread each."""

    def __init__(self, client: Any, cases: Cases) -> None:
        self._client, self._ids = client, cases.encode(_TEXT, False)
        self._text = cases.decode(self._ids)
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._tally: Counter[str] = Counter()
        self._threads = ThreadPoolExecutor(len(_ROLES))

    def __enter__(self) -> "_Callers":
        callers = [self._repeat(role, random.Random(seed)) for seed, role in enumerate(_ROLES)]

        async def on_one_loop() -> None:
            async with self._client:
                await asyncio.gather(*callers)

        work = callers if isinstance(self._client, Client) else [on_one_loop()]
        self._running = [self._threads.submit(asyncio.run, each) for each in work]
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._threads.shutdown()
        if isinstance(self._client, Client):
            self._client.close()
        for each in self._running:
            each.result()

    def advance(self, count: int, event: str = "ended") -> None:
        target = self._tally[event] + count
        wait_until(lambda: self._tally[event] >= target, 120)

    def report(self, trial: Trial, name: str) -> Counter[str]:
        trial.count(f"Streams checked ({name})", self._tally["ended"], least=1)
        trial.note(f"Steps that timed out ({name})", self._tally["timeouts"])
        trial.count(f"Wrong texts ({name})", self._tally["wrong"], most=0)
        trial.count(f"Failed streams ({name})", self._tally["failed"], most=0)
        return self._tally

    async def _repeat(self, role: str, rng: random.Random) -> None:
        while not self._stopping.is_set():
            try:
                self._count("right" if await self._stream(role, rng) else "wrong")
            except TokendError:
                self._count("failed")
            self._count("ended")

    async def _stream(self, role: str, rng: random.Random) -> bool:
        stream, text = await result_of(self._client.decode_stream()), ""
        ids = self._ids[: rng.randrange(len(self._ids))] if role == "leaves" else self._ids
        for token in ids:
            text += await (
                self._step_hastily(stream, token, rng) if role == "hasty" else result_of(stream.step(token))
            )
        if role == "leaves":
            return self._text.startswith(text)
        return bool(text + await result_of(stream.finish()) == self._text)

    async def _step_hastily(self, stream: Any, token: int, rng: random.Random) -> str:
        # The last try is patient, so that the step ends on a machine of any speed.
        for timeout in [0.0005 * 40 ** rng.random() for _ in range(3)]:
            try:
                return str(await result_of(stream.step(token, timeout=timeout)))
            except (DeadlineExceeded, Unavailable):
                self._count("timeouts")
        return str(await result_of(stream.step(token)))

    def _count(self, event: str) -> None:
        with self._lock:
            self._tally[event] += 1
