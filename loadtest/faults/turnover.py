"""Workers come and go, and callers who did nothing wrong lose nothing."""

import asyncio
import contextlib
import multiprocessing
import os
import random
import signal
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path

from harness.server import Server, wait_until
from harness.volume import project
from loadtest.cases import TextCase
from loadtest.faults import holders, plain_clients, probes
from loadtest.faults.bystander import (
    outcome_of,
    plainly,
    polite_caller,
    report_outcomes,
    retrying,
)
from loadtest.faults.plain_clients import TRANSPORTS, AsyncHttp, PlainClient
from loadtest.faults.trial import MIB, Trial
from tokend.text.loading.sources import Source, read_files
from tokend_client import TokendError

_PIPELINED = 10
_WORKERS = 4
# Callers in another process stop by then, whatever has become of this one.
_MOST_SECONDS = 600
_FATAL_CHARACTERS, _FATAL_RISE = 16_000_000, 24 * MIB
_TEMPLATE = "{%% for message in messages %%}Edition %d: {{ message.content }}\n{%% endfor %%}"


@contextlib.contextmanager
def _edited_model(trial: Trial) -> Iterator[tuple[Path, Callable[[int], object]]]:
    """A copy of the model, and a function that gives it another chat template."""
    files = read_files(Source.parse(trial.source).location)
    with tempfile.TemporaryDirectory() as folder:

        def edit(edition: int) -> Path:
            return project(Path(folder), files | {"chat_template.jinja": (_TEMPLATE % edition).encode()})

        yield edit(0), edit


def _reload_edits(server: Server, edit: Callable[[int], object], count: int) -> bool:
    for edition in range(1, count + 1):
        edit(edition)
        if not server.reload():
            return False
    return True


def keep_alive(trial: Trial) -> None:
    """900 HTTP callers and 100 gRPC ones pause for up to 1 s and never retry, across 10 reloads."""
    cases, callers = trial.cases(trial.source).texts(16, 48), trial.amount(100, 1000)
    stopped, stop = multiprocessing.Pipe(duplex=False)
    with (
        _edited_model(trial) as (folder, edit),
        Server(folder, workers=2) as server,
        # Or the polite caller would be timing this process's GIL.
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        calling = process.submit(_call_with_pauses, server.address, server.http, cases, callers, stopped)
        try:
            wait_until(lambda: server.metric("tokend_requests_total") >= 2 * callers, 60)
            with polite_caller(trial, plainly(server), excused=probes.lost_by_a_drain()):
                reloaded = _reload_edits(server, edit, trial.amount(1, 10))
        finally:
            stop.send(None)
        outcomes = calling.result()
        trial.require("Every reload succeeds", reloaded)
        trial.note("Keep-alive callers: calls", outcomes.total())
        report_outcomes(trial, "Keep-alive callers", outcomes, probes.lost_by_a_drain())
        probes.require_unharmed(trial, server)


def _call_with_pauses(
    grpc_address: str, http_address: str, cases: list[TextCase], callers: int, stopped: Connection
) -> Counter[str]:
    """On one loop: a thread for each would fight over the GIL, and pause for many seconds."""
    outcomes, done = Counter[str](), asyncio.Event()

    async def keep_calling(number: int) -> None:
        rng = random.Random(number)
        with (
            PlainClient(grpc_address, http_address) as client,
            contextlib.closing(AsyncHttp(http_address)) as http,
        ):
            while not done.is_set():
                await asyncio.sleep(rng.random())
                case = rng.choice(cases)
                request = plain_clients.encode("HTTP" if number % 10 else "gRPC", case.text)
                reply = await (http.send(request) if number % 10 else asyncio.to_thread(client.send, request))
                outcomes[outcome_of(case, request, reply)] += 1

    async def run() -> None:
        calling = asyncio.gather(*map(keep_calling, range(callers)))
        await asyncio.to_thread(stopped.poll, _MOST_SECONDS)
        done.set()
        await calling

    asyncio.run(run())
    return outcomes


def pipelined_drain(trial: Trial) -> None:
    """Ten requests on one connection, and then SIGTERM before a reply is read. Another replica serves on."""
    cases = trial.cases(trial.source)
    # The first reply is more than a socket holds, so the others wait behind it.
    prompts = [cases.text("1" * 2 * MIB), *cases.texts(_PIPELINED - 1, 48)]
    with Server(trial.source) as other:
        for transport in TRANSPORTS:
            requests = [plain_clients.encode(transport, case.text) for case in prompts]
            with Server(trial.source) as server, ExitStack() as held:
                pool = retrying(f"ipv4:{server.address},{other.address}")
                with polite_caller(trial, pool, f"{transport}: the polite caller") as polite:
                    read = holders.send_unread(held, server, requests)
                    polite.advance()
                    server.process.send_signal(signal.SIGTERM)
                    wait_until(lambda: server.logged("draining"))
                    polite.advance(trial.amount(30, 100))
                    replies = read()
                    held.close()
                    exit_code = server.process.wait(60)
            outcomes = Counter(map(outcome_of, prompts, requests, replies))
            report_outcomes(trial, f"{transport}: the ten requests", outcomes)
            trial.count(f"{transport}: exit code", abs(exit_code), most=0)


def supervisor_memory(trial: Trial) -> None:
    """One model's template is edited and reloaded 50 times, beside Gemma 4, whose files never change."""
    with _edited_model(trial) as (folder, edit), Server(folder, trial.real_model("gemma4")) as server:
        memory, reloads = probes.anonymous_memory(server.process.pid), trial.amount(2, 50)
        with polite_caller(trial, plainly(server), excused=probes.lost_by_a_drain()):
            reloaded = _reload_edits(server, edit, reloads)
        with server.client() as client:
            prompt = client.encode_chat([{"role": "user", "content": "Hi"}], return_text=True).text
        trial.require("The last template serves", reloaded and f"Edition {reloads}:" in (prompt or ""))
        growth = (probes.anonymous_memory(server.process.pid) - memory) / MIB
        trial.count("Growth in the supervisor's memory", growth, "MiB", most=16)
        loads = sum(line["model"] == "gemma4" for line in server.logged("loaded"))
        trial.count("Loads of Gemma 4", loads, least=1, most=1)
        probes.require_unharmed(trial, server)


def fatal_request(trial: Trial) -> None:
    """A request kills any of four workers that takes it. Its caller is a client that retries."""
    text = trial.cases(trial.source).prose(_FATAL_CHARACTERS)
    with Server(trial.source, "--max-restart-delay", 0, workers=_WORKERS) as server:
        for name, coalesce in (("Unary", False), ("Coalesced", True)):
            with (
                polite_caller(trial, retrying(server.address), f"{name}: the polite caller"),
                server.client(coalesce=coalesce, timeout=20) as client,
                _killing_on_a_rise(server) as killed,
            ):
                try:
                    client.encode(text, offsets="chars")
                    outcome = "an answer"
                except TokendError as error:
                    outcome = type(error).__name__
            trial.require(f"{name}: its caller gets an error", outcome != "an answer")
            # The client cannot tell at once whose request it was, so it allows a few tries.
            trial.count(f"{name}: workers killed", len(killed), least=1, most=3)
            probes.wait_for_replacement(server, list(killed), _WORKERS)


@contextlib.contextmanager
def _killing_on_a_rise(server: Server) -> Iterator[set[int]]:
    """As an out-of-memory killer would, since no request is known to crash a worker."""
    killed: set[int] = set()
    done, most = threading.Event(), max(map(probes.anonymous_memory, server.worker_pids())) + _FATAL_RISE

    def watch() -> None:
        while not done.wait(0.002):
            for pid in server.worker_pids():
                with contextlib.suppress(OSError, ValueError):  # It has just died.
                    if probes.anonymous_memory(pid) > most:
                        os.kill(pid, signal.SIGKILL)
                        killed.add(pid)

    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            yield killed
        finally:
            done.set()
            watching.result()
