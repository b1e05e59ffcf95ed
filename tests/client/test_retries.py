"""A request that kills its worker, among innocent ones: in the simulation, and with real workers."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client import test_decode_protocol as decoding
from tests.client import test_encode_protocol as encoding
from tests.client.simulation import FATAL, Simulation
from tests.serving import Server, wait_until
from tests.tokenizer_files import reference
from tokend_client import AsyncClient, TokendError, retries
from tokend_client.encode_protocol import TAGGED_FIELDS

GIVEN_UP = "each of the 3 times that it had this request"
# A server whose workers die of one text, as they would of a crash in a backend.
FRAGILE = """
import os, signal
from tokend.cli.main import main
from tokend.text.model import Model

def encode(self, texts, *arguments, real=Model.encode, **options):
    if b"kill" in map(bytes, texts):
        os.kill(os.getpid(), signal.SIGKILL)
    return real(self, texts, *arguments, **options)

Model.encode = encode
main()
"""


def simulate_encodes(seed):
    simulation = Simulation(
        seed,
        lambda: encoding.Server(simulation.rng),
        lambda name, data: encoding.reply_to(TAGGED_FIELDS[name], data),
        workers=4,
    )

    async def innocent(client, numbers):
        for number in numbers:
            assert (await simulation.call(client.encode, str(number))).ids == [number]
            await asyncio.sleep(simulation.rng.choice([0, 0, 0.3]))

    async def killer(client):
        with pytest.raises(TokendError, match=GIVEN_UP):
            await simulation.call(client.encode, FATAL.decode())

    async def main(client):
        async with AsyncClient(connections=4, timeout=None) as other:
            callers = [innocent((client, other)[n % 2], range(n, 150, 75)) for n in range(75)]
            await simulation.interleave(*callers, killer(client))

    simulation.run(main)
    return simulation.deaths


def test_a_killer_reaches_two_workers_and_the_calls_beside_it_succeed():
    for seed in range(15):
        _, second, third = simulate_encodes(seed)
        assert second == third


def test_the_simulation_catches_retries_that_all_go_at_once(monkeypatch):
    monkeypatch.setattr("tokend_client.turns.AsyncioTurns.take", lambda *_: asyncio.sleep(0, False))
    monkeypatch.setattr(retries, "_LAST_TRY_DELAY", (0, 0))
    with pytest.raises(TokendError, match=GIVEN_UP):
        for seed in range(40):
            simulate_encodes(seed)


@pytest.mark.parametrize("seed", range(5))
def test_a_step_that_kills_harms_no_other_sequence_of_its_stream(seed):
    simulation = Simulation(seed, decoding.Server, lambda *_: b"", workers=3)

    async def killer(client):
        stream = await simulation.call(client.decode_stream)
        with pytest.raises(TokendError, match=GIVEN_UP):
            await simulation.call(stream.step, int.from_bytes(FATAL, "little"))

    async def main(client):
        others = [decoding.generate(simulation, client, decoding.PATIENT, False, n) for n in (1, 1, 1, 3)]
        await simulation.interleave(*others, killer(client))

    simulation.run(main)
    assert len(simulation.deaths) == 3


@pytest.mark.parametrize("scheme", ["tcp", "unix"])
def test_with_real_workers(tmp_path, scheme):
    address = f"unix:{tmp_path}/s" if scheme == "unix" else "127.0.0.1:0"
    expected, done = reference("demo").encode("Hello").ids, threading.Event()

    def keep_calling(client):
        while not done.is_set():
            assert client.encode("Hello").ids == expected

    async def share_a_message():
        async with AsyncClient(server.address) as client:
            texts = ["Hello"] * 50 + ["kill"] + ["Hello"] * 50
            return await asyncio.gather(*map(client.encode, texts), return_exceptions=True)

    def deaths(count):
        wait_until(lambda: len(server.logged("a worker died")) >= count)
        wait_until(lambda: server.metric("tokend_live_workers") == 4)
        return [line["worker"] for line in server.logged("a worker died")]

    with (
        Server("--listen", address, workers=4, command=[sys.executable, "-c", FRAGILE]) as server,
        server.client() as client,
        server.client() as other,
        ThreadPoolExecutor(6) as threads,
    ):
        try:
            callers = [threads.submit(keep_calling, each) for each in (client, other) * 3]
            with pytest.raises(TokendError, match=GIVEN_UP):
                client.encode("kill")
            _, second, third = deaths(3)
            assert second == third
        finally:
            done.set()
        for caller in callers:
            caller.result()

        results = asyncio.run(share_a_message())
        assert GIVEN_UP in str(results.pop(50))
        assert [each.ids for each in results] == [expected] * 100
        assert len(deaths(6)) == 6
