"""One caller's legal but costly requests, beside a caller that asks for little."""

import asyncio
import multiprocessing
import random
import string
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import grpc

from harness.server import Server, wait_until
from loadtest.faults import probes
from loadtest.faults.bystander import Bystander
from loadtest.faults.trial import MIB, Trial
from tokend_client import AsyncClient, Overloaded
from tokend_client.proto import tokenizer_pb2 as pb

_GREEDY_TASKS = 100
_BATCH_TEXTS, _TEXT_CHARACTERS = 32, 32_000
_BOUNDARIES = 200_000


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
        with Bystander(server, cases) as polite:
            outcomes = greedy.result()
        trial.count("The greedy caller: batches served", outcomes["served"], least=1)
        trial.count("The greedy caller: batches refused", outcomes["refused"], least=1)
        polite.report(trial, "The polite caller", 0.99, 100)
        probes.require_nothing_held(trial, server)
        probes.require_unharmed(trial, server)


def _send_greedily(address: str, texts: list[str], seconds: float) -> Counter[str]:
    outcomes: Counter[str] = Counter()

    async def keep_sending(client: AsyncClient, until: float) -> None:
        while time.monotonic() < until:
            try:
                await client.encode_batch(texts)
                outcomes["served"] += 1
            except Overloaded:
                outcomes["refused"] += 1

    async def send() -> None:
        async with AsyncClient(address, timeout=120) as client:
            until = time.monotonic() + seconds
            await asyncio.gather(*(keep_sending(client, until) for _ in range(_GREEDY_TASKS)))

    asyncio.run(send())
    return outcomes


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
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        memory = probes.PeakMemory(server.worker_pids()[0])
        stream: grpc.StreamStreamMultiCallable[bytes, bytes]
        stream = channel.stream_stream("/tokend.v1.Tokenizer/DecodeStream")
        with Bystander(server, cases.texts(8, 16)) as bystander:
            [reply] = map(pb.DecodeStreamResponse.FromString, stream(iter([request]), timeout=120))
        texts = [reply.texts[update.sequence] + update.flushed for update in reply.updates]
        trial.count("Sequences with the right text", texts.count(case.text), least=len(numbers))
        trial.measure("Rise in memory", memory.rise() / MIB, "MiB", most=256)
        bystander.report(trial, "Another caller", 1, 100)
        probes.require_nothing_held(trial, server)
        probes.require_unharmed(trial, server)


def repeated_boundary(trial: Trial) -> None:
    """A chat that repeats the token at which its turns are cached 200,000 times is sent twice."""
    cases = trial.cases(trial.source)
    opening = cases.chat([{"role": "user", "content": "Hi"}]).ids
    specials = {token.id: token.content for token in cases.model.added_tokens}
    # Whichever of the template's own tokens the cache cuts at, it is among these.
    marks = "".join(dict.fromkeys(specials[n] for n in memoryview(opening).cast("I") if n in specials))
    case = cases.chat([{"role": "user", "content": marks * trial.amount(_BOUNDARIES // 4, _BOUNDARIES)}])
    with Server(trial.source) as server, server.client(timeout=120) as client:
        with Bystander(server, cases.texts(8, 16)) as bystander:
            right = sum(case.matches(client.encode_chat(case.messages)) for _ in range(2))
        trial.count("Right replies", right, least=2)
        bystander.report(trial, "Another caller", 1, 100)
        probes.require_unharmed(trial, server)
