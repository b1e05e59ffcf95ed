"""One caller's legal but costly requests, beside a caller that asks for little."""

import asyncio
import multiprocessing
import random
import string
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import grpc

from harness.server import Server, wait_until
from loadtest.faults import probes
from loadtest.faults.bystander import Bystander, plainly
from loadtest.faults.plain_clients import open_channel
from loadtest.faults.trial import MIB, Trial
from loadtest.load_generator import closed_loop, for_seconds
from tokend_client import AsyncClient, Overloaded
from tokend_client.proto import tokenizer_pb2 as pb

_GREEDY_TASKS = 100
_BATCH_TEXTS, _TEXT_CHARACTERS = 32, 32_000


def fair_share(trial: Trial) -> None:
    """A caller sends 1 MB batches from 100 tasks, and another sends one 32 KB text at a time."""
    source, seconds = trial.byte_level_source if trial.long else trial.source, trial.amount(1, 20)
    cases = trial.cases(source).texts_of_size(_BATCH_TEXTS, _TEXT_CHARACTERS)
    texts = [case.text for case in cases[: _BATCH_TEXTS if trial.long else 4]]
    flags = () if trial.long else ("--max-queue-bytes", MIB)
    # A process of its own, or the polite caller would be timing this one's GIL.
    spawning = multiprocessing.get_context("spawn")
    with Server(source, *flags) as server, ProcessPoolExecutor(1, spawning) as process:
        greedy = process.submit(_send_greedily, server.address, texts, seconds)
        wait_until(lambda: greedy.done() or server.metric("tokend_queued_bytes"), 60)
        with Bystander(plainly(server, ["gRPC"]), cases) as polite:
            outcomes = greedy.result()
        trial.count("The greedy caller: batches served", outcomes["served"], least=1)
        trial.count("The greedy caller: batches refused", outcomes["refused"], least=1)
        polite.report(trial, "The polite caller", 0.99, 100)
        probes.require_nothing_held(trial, server)
        probes.require_unharmed(trial, server)


def _send_greedily(address: str, texts: list[str], seconds: float) -> Counter[str]:
    async def send() -> Counter[str]:
        async def call(batch: list[str]) -> str:
            try:
                await client.encode_batch(batch)
            except Overloaded:
                return "refused"
            return "served"

        async with AsyncClient(address, timeout=120) as client:
            return Counter((await closed_loop(call, for_seconds([texts], seconds), _GREEDY_TASKS))[1])

    return asyncio.run(send())


def stop_strings(trial: Trial) -> None:
    """One message opens 200 sequences, each with its own 64 stop strings of 1,000 bytes."""
    cases, rng = trial.cases(trial.source), random.Random(0)
    [case] = cases.streams(1, 32)
    letters = "".join(rng.choices(string.ascii_letters, k=MIB))
    starts = [[rng.randrange(MIB - 1000) for _ in range(64)] for _ in range(200)]
    numbers = range(len(starts))
    request = pb.DecodeStreamRequest(
        open=[
            pb.OpenSequence(sequence=number, stop_strings=[letters[at : at + 1000] for at in starts[number]])
            for number in numbers
        ],
        prefill=[pb.Prefill(sequence=number, ids=case.prompt) for number in numbers],
        sequences=numbers,
        ids=case.generated * len(numbers),
        id_counts=[len(case.generated)] * len(numbers),
        finish=numbers,
    ).SerializeToString()
    with (
        Server(trial.source) as server,
        open_channel(server.address) as channel,
    ):
        memory = probes.PeakMemory(server.worker_pids()[0])
        stream: grpc.StreamStreamMultiCallable[bytes, bytes]
        stream = channel.stream_stream("/tokend.v1.Tokenizer/DecodeStream")
        with Bystander(plainly(server), cases.texts(8, 16)) as bystander:
            [reply] = map(pb.DecodeStreamResponse.FromString, stream(iter([request]), timeout=120))
        texts = [reply.texts[update.sequence] + update.flushed for update in reply.updates]
        trial.count("Sequences with the right text", texts.count(case.text), least=len(numbers))
        trial.count("Rise in memory", memory.rise() / MIB, "MiB", most=256)
        bystander.report(trial, "Another caller", 1, 100)
        probes.require_nothing_held(trial, server)
        probes.require_unharmed(trial, server)
