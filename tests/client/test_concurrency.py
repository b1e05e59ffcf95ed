"""Coalescing, deadlines, retries and the spread over workers."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.serving import Server, wait_until
from tests.tokenizer_files import reference
from tokend_client import AsyncClient, Client, DeadlineExceeded, InvalidArgument, ModelNotFound, Unavailable

LIBRARY = reference("demo")
TEXTS = [f"request {number} by the river" for number in range(600)]
EXPECTED = [LIBRARY.encode(text).ids for text in TEXTS]


def streamed(server):
    return server.metric("tokend_requests_total", method="EncodeStream")


def test_a_lone_call_goes_directly(demo_server, client):
    before = streamed(demo_server)
    assert [client.encode(text).ids for text in TEXTS[:20]] == EXPECTED[:20]
    assert streamed(demo_server) == before


def test_threads_share_messages(demo_server, client):
    before = streamed(demo_server)
    with ThreadPoolExecutor(32) as threads:
        assert [encoding.ids for encoding in threads.map(client.encode, TEXTS)] == EXPECTED
    assert streamed(demo_server) - before > len(TEXTS) / 2


async def test_tasks_share_messages_and_fail_alone(demo_server):
    before = streamed(demo_server)
    async with AsyncClient(demo_server.address) as client:
        chat = [{"role": "user", "content": "Hi"}]
        others = [client.encode("a", model="absent"), client.encode_chat(chat), client.encode("", False)]
        *encodings, error, shared_chat, empty = await asyncio.gather(
            *map(client.encode, TEXTS), *others, return_exceptions=True
        )
        assert [encoding.ids for encoding in encodings] == EXPECTED
        assert isinstance(error, ModelNotFound) and empty.ids == []
        assert shared_chat.ids == (await client.encode_chat(chat)).ids
    assert streamed(demo_server) - before == len(TEXTS) + 2


async def test_tasks_stepping_their_own_streams_share_messages(demo_server):
    async def generate(client, ids):
        async with await client.decode_stream() as stream:
            return "".join([await stream.step(token) for token in ids]) + await stream.finish()

    before = demo_server.metric("tokend_requests_total", method="DecodeStream")
    async with AsyncClient(demo_server.address) as client:
        assert await asyncio.gather(*(generate(client, ids) for ids in EXPECTED[:100])) == TEXTS[:100]
    assert demo_server.metric("tokend_requests_total", method="DecodeStream") - before < 100


async def test_deadlines_and_cancellation_are_per_call():
    # The batch never fills, so every call waits in the queue until the test fills it.
    with Server("--batch-wait-ms", 600_000, "--batch-bytes", 4000) as server:
        async with AsyncClient(server.address) as client:
            direct, shared, cancelled = (asyncio.create_task(client.encode(text)) for text in TEXTS[:3])
            with pytest.raises(DeadlineExceeded):
                await asyncio.gather(client.encode("late", timeout=0.3))
            cancelled.cancel()
            with Client(server.address) as blocking, ThreadPoolExecutor(2) as threads:
                for call in [threads.submit(blocking.encode, "late", timeout=0.3) for _ in range(2)]:
                    assert isinstance(await asyncio.to_thread(call.exception), DeadlineExceeded)
            # On a busy machine a client's cancellation can come well before the server's own deadline.
            ended = ("CANCELLED", "DEADLINE_EXCEEDED")
            await asyncio.to_thread(
                wait_until, lambda: sum(server.metric("tokend_requests_total", status=s) for s in ended) == 4
            )
            await client.encode("a" * 4000)
            assert [(await direct).ids, (await shared).ids] == EXPECTED[:2]
        assert server.metric("tokend_text_bytes_total") == len(TEXTS[0] + TEXTS[1]) + 4000


@pytest.mark.parametrize("turns", range(1, 9))
async def test_a_step_that_times_out_as_its_reply_arrives_happens_once(demo_server, turns):
    async with AsyncClient(demo_server.address) as client:
        stream, ids = await client.decode_stream(stop="ld!"), LIBRARY.encode("Hello world").ids
        step = asyncio.create_task(stream.step(ids, timeout=0.02))
        for _ in range(turns):
            await asyncio.sleep(0)
        time.sleep(0.06)
        try:
            text = await step
        except DeadlineExceeded:
            text = await stream.step(ids)
        assert text + await stream.finish() == "Hello world"


async def test_a_cancelled_step_gives_its_text_with_the_next_call(demo_server):
    ids = LIBRARY.encode("Hello € world").ids
    async with AsyncClient(demo_server.address) as client:
        stream = await client.decode_stream()
        for token in ids[:-1]:
            step = asyncio.create_task(stream.step(token))
            await asyncio.sleep(0)
            step.cancel()
            await asyncio.wait([step])
        step = asyncio.create_task(stream.step(ids[-1]))
        await asyncio.sleep(0)
        step.cancel()  # It has had no turn to leave when the next call comes.
        assert await stream.finish() == "Hello € world"


async def test_a_second_call_on_a_stream_is_refused_but_one_step_may_name_it_twice(demo_server):
    hello, world = (LIBRARY.encode(text, add_special_tokens=False).ids for text in ("Hello", " world"))
    async with AsyncClient(demo_server.address) as client:
        stream = await client.decode_stream()
        first, second = await asyncio.gather(stream.step(hello), stream.step(world), return_exceptions=True)
        assert first == "Hello" and isinstance(second, InvalidArgument)
        assert await client.step_streams([stream, stream], [world, world]) == [" world"] * 2


def test_a_sequence_leaves_a_frozen_worker(tmp_path, monkeypatch):
    monkeypatch.setattr("tokend_client.decode_protocol._STALL_SECONDS", 0)
    ids = LIBRARY.encode("Hello € world").ids
    with Server("--listen", f"unix:{tmp_path}/s", workers=2) as server, server.client() as client:

        def requests(worker):
            return server.metric("tokend_worker_requests_total", worker=str(worker))

        wait_until(lambda: client.count("") and min(requests(0), requests(1)) > 10)
        stream = client.decode_stream()
        text = stream.step(ids[:3])
        for pid in server.worker_pids():  # Each in turn, since either may have the stream.
            os.kill(pid, signal.SIGSTOP)
            try:
                text += wait_until(lambda: step_or_none(stream, []), 8)[0]
            finally:
                os.kill(pid, signal.SIGCONT)
        assert text + stream.step(ids[3:]) + stream.finish() == "Hello € world"


def step_or_none(stream, ids):
    with contextlib.suppress(DeadlineExceeded):
        return [stream.step(ids, timeout=0.2)]


async def test_calls_and_sequences_outlive_their_worker():
    euro = LIBRARY.encode("a €", add_special_tokens=False).ids
    with Server() as server, server.client() as blocking:
        async with AsyncClient(server.address) as client:
            stream, other = await client.decode_stream(stop=" €uro"), blocking.decode_stream(stop=" €uro")
            assert await stream.step(euro[:-1]) == other.step(euro[:-1]) == "a"
            [worker] = server.worker_pids()
            os.kill(worker, signal.SIGSTOP)
            running = [stream]
            pending = asyncio.gather(client.step_streams(running, euro[-1:]), *map(client.encode, TEXTS))
            await asyncio.sleep(0.1)
            running.clear()
            os.kill(worker, signal.SIGKILL)
            [text], *encodings = await pending
            assert [encoding.ids for encoding in encodings] == EXPECTED
            assert text + await stream.finish() == other.step(euro[-1]) + other.finish() == " €"


@pytest.mark.parametrize("scheme", ["tcp", "unix"])
def test_one_client_gives_every_worker_work(tmp_path, scheme):
    address = f"unix:{tmp_path}/s" if scheme == "unix" else "127.0.0.1:0"
    with Server("--listen", address, workers=3) as server:

        def every_worker_serves(make_calls):
            def counts():
                return [server.metric("tokend_worker_requests_total", worker=str(n)) for n in range(3)]

            before = counts()
            make_calls()
            return all(now - then >= 50 for now, then in zip(counts(), before, strict=True))

        with server.client() as client:
            wait_until(lambda: every_worker_serves(lambda: [client.count(text) for text in TEXTS[:180]]))
            os.kill(server.worker_pids()[0], signal.SIGKILL)
            wait_until(lambda: server.logged("a worker died"))
            wait_until(lambda: every_worker_serves(lambda: [client.count(text) for text in TEXTS[:180]]))

        async def burst(client):
            await asyncio.gather(*map(client.count, TEXTS))

        with asyncio.Runner() as runner:
            client = AsyncClient(server.address)
            wait_until(lambda: every_worker_serves(lambda: runner.run(burst(client))))
            runner.run(client.close())


def test_no_server(tmp_path):
    with Client(f"unix:{tmp_path}/absent", retries=2) as client, pytest.raises(Unavailable, match="absent"):
        client.encode("a")


def test_the_example_frontend(demo_server):
    example = Path(__file__).parents[2] / "examples" / "frontend.py"
    command = [sys.executable, example, "Hello € world", "--address", demo_server.address]
    assert subprocess.check_output(command, text=True, timeout=60).endswith("You said: Hello € world\n")
