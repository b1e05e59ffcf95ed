"""Callers that never read, vanish, or cancel."""

import asyncio
import contextlib
import gc
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator

import grpc
import psutil

from harness.server import Server
from loadtest.cases import TextCase
from loadtest.faults import probes, stalled_reader
from loadtest.faults.traffic import Traffic
from loadtest.faults.trial import MIB, Trial
from tokend_client import AsyncClient, Encoding
from tokend_client.proto import wire_pb2 as wire

_WAVE = 100


def never_read(trial: Trial) -> None:
    """A caller fills four streams without reading, and is killed. In the long form, another freezes."""
    cases = trial.cases(trial.source)
    with Server(trial.source) as server:
        memory = probes.PeakMemory(server.worker_pids()[0])
        with _stalled_reader(server) as (_, stalled):
            trial.require("The server stops reading from it", stalled)
            trial.count("Its open streams", server.metric("tokend_open_streams"), least=4)
            trial.count("Held for it", server.metric("tokend_inflight_bytes") / MIB, "MiB", most=256)
            trial.count("Rise in memory", memory.rise() / MIB, "MiB", most=256)
            with Traffic(server.address, cases) as traffic:
                traffic.advance(trial.amount(3, 30))
        traffic.report(trial)
        probes.require_nothing_held(trial, server, "Nothing is held once it is killed")
        if trial.long:
            with _stalled_reader(server) as (caller, _):
                # Like a host that lost its network, it closes nothing and answers no ping.
                caller.send_signal(signal.SIGSTOP)
                started = time.monotonic()
                probes.require_nothing_held(trial, server, "Nothing is held once it has frozen", 70)
                trial.measure("Time to drop the frozen caller", time.monotonic() - started, "s", most=60)
        probes.require_unharmed(trial, server)


@contextlib.contextmanager
def _stalled_reader(server: Server) -> Iterator[tuple[subprocess.Popen[str], bool]]:
    command = [sys.executable, "-m", stalled_reader.__name__, server.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as caller:
        try:
            assert caller.stdout
            yield caller, caller.stdout.readline().strip() == stalled_reader.STALLED
        finally:
            caller.kill()


def cancel(trial: Trial) -> None:
    """Unary calls, coalesced calls and streams of both kinds are cancelled in flight."""
    cases, wanted = trial.cases(trial.source).texts(_WAVE, 500), trial.amount(2000, 100_000)
    tally: Counter[str] = Counter()

    async def cancel_until(server: Server, total: int) -> None:
        async with (
            AsyncClient(server.address, coalesce=False) as unary,
            AsyncClient(server.address) as shared,
            grpc.aio.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        ):
            while tally["unary"] + tally["coalesced"] + tally["streams"] < total:
                await _cancel_calls(unary, "unary", cases, tally)
                await _cancel_calls(shared, "coalesced", cases, tally)
                await asyncio.gather(*(_cancel_stream(channel, n, cases[n]) for n in range(_WAVE // 2)))
                tally["streams"] += _WAVE // 2

    def settled_memory(server: Server) -> tuple[int, int]:
        time.sleep(6 if trial.long else 0)  # A worker collects all its garbage every 5 s.
        gc.collect()
        return probes.heap(server), psutil.Process().memory_info().rss

    with Server(trial.source) as server:
        asyncio.run(cancel_until(server, wanted // 5))
        warm = settled_memory(server)
        asyncio.run(cancel_until(server, wanted))
        probes.require_nothing_held(trial, server)
        for kind in ("unary", "coalesced"):
            trial.count(f"Cancelled {kind} calls", tally[kind], least=1)
        trial.note("Cancelled streams", tally["streams"])
        trial.count("Replies checked beside them", tally["answered"], least=1)
        trial.count("Wrong replies", tally["wrong"], most=0)
        server_growth, own_growth = (
            (now - then) / MIB for now, then in zip(settled_memory(server), warm, strict=True)
        )
        trial.count("Growth in the server's memory after the first fifth", server_growth, "MiB", most=8)
        trial.measure("Growth in the clients' memory after the first fifth", own_growth, "MiB", most=8)
        probes.require_unharmed(trial, server)


async def _cancel_calls(client: AsyncClient, kind: str, cases: list[TextCase], tally: Counter[str]) -> None:
    """Cancels once one call has its answer, so that the others are at every stage of their way."""
    calls: list[asyncio.Task[Encoding]] = [asyncio.create_task(client.encode(case.text)) for case in cases]
    await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    for call in calls[:-1]:
        call.cancel()
    await asyncio.wait(calls)
    for case, call in zip(cases, calls, strict=True):
        if call.cancelled():
            tally[kind] += 1
        else:
            tally["answered"] += 1
            tally["wrong"] += not case.matches(call.result())


async def _cancel_stream(channel: grpc.aio.Channel, number: int, case: TextCase) -> None:
    message: wire.EncodeStreamRequest | wire.DecodeStreamRequest
    if number % 2:
        request = wire.EncodeRequest(text=case.text.encode()).SerializeToString()
        kind, message = "Encode", wire.EncodeStreamRequest(requests=[wire.TaggedRequest(encode=request)])
    else:
        opening = wire.OpenSequence(stop_strings=[case.text[:16]])
        kind, message = "Decode", wire.DecodeStreamRequest(open=[opening])
    call: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(
        f"/tokend.v1.Tokenizer/{kind}Stream"
    )()
    await call.write(message.SerializeToString())
    await call.read()
    await call.write(message.SerializeToString())
    call.cancel()
