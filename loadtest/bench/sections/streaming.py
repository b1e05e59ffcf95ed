"""Detokenizing for generation: a message a step, beside a call a token."""

import time
from collections.abc import Callable
from statistics import median

import uvloop

from loadtest.bench import callers
from loadtest.bench.lab import Lab
from loadtest.bench.report import table
from loadtest.bench.texts import KB, Fresh
from loadtest.load_generator import closed_loop
from tokend_client import AsyncClient, Client

_SEQUENCES, _STEPS, _WARM_STEPS, _UNARY_CALLS, _ROUNDS = 256, 600, 100, 2000, 5
_STOPS = ["\nUser:", "</answer>"]


def measure(lab: Lab) -> str:
    with lab.tokend() as server, server.client() as client:
        texts = Fresh().take(16 * KB, _SEQUENCES)
        generations = [encoding.ids[: _WARM_STEPS + _STEPS] for encoding in client.encode_batch(texts, False)]
        expected = client.decode_batch(generations)
        steps = [list(step) for step in zip(*generations, strict=True)]
        tokens = [[token] for generation in generations for token in generation][:_UNARY_CALLS]
        ways: dict[str, Callable[[], float]] = {
            "`Client.step_streams`": lambda: _stepped(client, steps, expected, []),
            "With two stop strings each": lambda: _stepped(client, steps, expected, _STOPS),
            "`AsyncClient`, a task a sequence": lambda: uvloop.run(_tasks(server.address, generations)),
            "A unary Decode a token": lambda: uvloop.run(_unary(server.address, tokens)),
        }
        rounds = [{name: way() for name, way in ways.items()} for _ in range(lab.size(_ROUNDS, 1))]
    rates = {name: median(each[name] for each in rounds) for name in ways}
    return f"""
## Streaming decode

{_SEQUENCES} sequences, each given one id a step.

{table(["", "Tokens a second"], [[name, rate] for name, rate in rates.items()])}
"""


def _stepped(client: Client, steps: list[list[int]], expected: list[str], stop: list[str]) -> float:
    streams = [client.decode_stream(stop=stop) for _ in range(_SEQUENCES)]
    seconds, pieces = callers.time_each(lambda ids: client.step_streams(streams, ids), steps)
    pieces.append([stream.finish() for stream in streams])
    if ["".join(text) for text in zip(*pieces, strict=True)] != expected:
        raise SystemExit("the streamed text is not what Decode gives")
    return _SEQUENCES * _STEPS / sum(seconds[_WARM_STEPS:])


async def _tasks(address: str, generations: list[list[int]]) -> float:
    async def generate(ids: list[int]) -> None:
        async with await client.decode_stream() as stream:
            for token in ids[:_STEPS]:
                await stream.step(token)

    async with AsyncClient(address) as client:
        started = time.perf_counter()
        await closed_loop(generate, generations, _SEQUENCES)
        return _SEQUENCES * _STEPS / (time.perf_counter() - started)


async def _unary(address: str, tokens: list[list[int]]) -> float:
    async with AsyncClient(address) as client:
        return (await closed_loop(client.decode, tokens, _SEQUENCES))[0]
