"""A well-behaved caller, to show what another caller's load costs it. Every reply's ids are checked."""

import asyncio
import contextlib
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from harness.server import Server, wait_until
from loadtest.cases import TextCase
from loadtest.faults import plain_clients
from loadtest.faults.plain_clients import OK, TRANSPORTS, PlainClient, Reply, Request, Transport
from loadtest.faults.trial import Trial, percentile
from loadtest.load_generator import even_gaps, open_loop
from tokend_client import Client, TokendError

WRONG = "wrong ids"
_RATE = 100
_LEAST_CALLS = 5
_POLITE_CHARACTERS, _POLITE_WAIT_MS = 32_000, 500
# Enough that the polite caller keeps its pace through any wait that could pass.
_POLITE_IN_FLIGHT = 64

# Gives OK, WRONG, or why there was no answer.
Ask = Callable[[TextCase], str]


def outcome_of(case: TextCase, request: Request, reply: Reply) -> str:
    if reply.status != OK:
        return f"{request.transport} {reply.status}"
    return (
        OK if plain_clients.ids_of(request, reply.body) == memoryview(case.ids).cast("I").tolist() else WRONG
    )


def ask_plainly(client: PlainClient, transport: Transport, case: TextCase) -> str:
    request = plain_clients.encode(transport, case.text)
    return outcome_of(case, request, client.send(request))


@contextlib.contextmanager
def plainly(server: Server, transports: Sequence[Transport] = TRANSPORTS, token: str = "") -> Iterator[Ask]:
    """On the transports in turn, with no retry. While its HTTP connection is busy, it opens others."""
    turns, http_in_use = itertools.cycle(transports), threading.Lock()

    def ask(case: TextCase) -> str:
        if (transport := next(turns)) == "gRPC":
            return ask_plainly(client, transport, case)
        with contextlib.ExitStack() as stack:
            if http_in_use.acquire(blocking=False):
                stack.callback(http_in_use.release)
                return ask_plainly(client, transport, case)
            return ask_plainly(stack.enter_context(PlainClient.of(server, token)), transport, case)

    with PlainClient.of(server, token) as client:
        yield ask


@contextlib.contextmanager
def retrying(address: str) -> Iterator[Ask]:
    """Through tokend's own client, for scenarios in which a worker or a replica goes away."""

    def ask(case: TextCase) -> str:
        try:
            return OK if case.matches(client.encode(case.text)) else WRONG
        except TokendError as error:
            return type(error).__name__

    with Client(address) as client:
        yield ask


class Bystander:
    """In the background, it calls every 10 ms unless `in_flight` calls are still waiting."""

    def __init__(
        self, asking: contextlib.AbstractContextManager[Ask], cases: Sequence[TextCase], in_flight: int = 1
    ) -> None:
        self._asking, self._cases, self._in_flight = asking, cases, in_flight
        self._done = threading.Event()
        self._outcomes: Counter[str] = Counter()
        self.waits: list[float] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            ask = stack.enter_context(self._asking)
            # Connecting is no part of the wait.
            self._outcomes.update(ask(self._cases[0]) for _ in TRANSPORTS)
            self._threads = stack.enter_context(ThreadPoolExecutor(self._in_flight + 1))
            self._running = self._threads.submit(asyncio.run, self._keep_calling(ask))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            try:
                self.advance()
            finally:
                self._done.set()
                self._running.result()

    def advance(self, calls: int = _LEAST_CALLS) -> None:
        target = len(self.waits) + calls
        wait_until(lambda: len(self.waits) >= target or self._running.done(), plain_clients.TIMEOUT)

    def report(
        self, trial: Trial, who: str, share: float, most_ms: float | None, excused: Collection[str] = ()
    ) -> None:
        """Its wait at the percentile `share` is judged against `most_ms`."""
        trial.count(f"{who}: replies checked", self._outcomes[OK] + self._outcomes[WRONG], least=1)
        report_outcomes(trial, who, self._outcomes, excused)
        name = f"{who}: {'longest wait' if share == 1 else f'p{share * 100:g}'}"
        if most_ms is None:
            trial.note(name, percentile(self.waits, share) * 1000, "ms")
        else:
            trial.measure(name, percentile(self.waits, share) * 1000, "ms", most=most_ms)

    async def _keep_calling(self, ask: Ask) -> None:
        def record(wait: float, outcome: str) -> None:
            self._outcomes[outcome] += 1
            self.waits.append(wait)

        await open_loop(
            lambda case: asyncio.wrap_future(self._threads.submit(ask, case)),
            itertools.takewhile(lambda _: not self._done.is_set(), itertools.cycle(self._cases)),
            even_gaps(_RATE),
            record,
            most_waiting=self._in_flight,
        )


def report_outcomes(trial: Trial, who: str, outcomes: Counter[str], excused: Collection[str] = ()) -> None:
    failed = Counter({kind: n for kind, n in outcomes.items() if kind not in (OK, WRONG, *excused)})
    trial.count(f"{who}: wrong replies", outcomes[WRONG], most=0)
    reasons = f" ({', '.join(failed)})" if failed else ""
    trial.count(f"{who}: refused or failed{reasons}", failed.total(), most=0)


@contextlib.contextmanager
def polite_caller(
    trial: Trial,
    asking: contextlib.AbstractContextManager[Ask],
    who: str = "The polite caller",
    excused: Collection[str] = (),
) -> Iterator[Bystander]:
    """It sends a 32 KB prompt every 10 ms, and must never be refused, nor wait 500 ms."""
    cases = trial.cases(trial.source).texts_of_size(8, _POLITE_CHARACTERS)
    with Bystander(asking, cases, _POLITE_IN_FLIGHT if trial.long else 2) as bystander:
        yield bystander
    bystander.report(trial, who, 1, _POLITE_WAIT_MS, excused)
