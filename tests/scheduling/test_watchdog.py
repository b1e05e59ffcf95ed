"""A lane's thread that hangs stops the heartbeat. One with long work does not."""

import asyncio
import hashlib
import os
import threading
import time

import pytest

from tests.raw_grpc import call, pb, refusal
from tests.serving import Server, wait_until
from tokend.scheduling import lane_thread
from tokend.scheduling.lane_thread import LaneThread, Watchdog

FAULTS = """
import threading, time
from tokend.text.model import Model

def encode(self, texts, *arguments, encode=Model.encode):
    if texts[0].startswith(b"hang"):
        threading.Event().wait()
    until = time.monotonic() + 4 * texts[0].startswith(b"slow")
    while time.monotonic() < until:
        pass
    return encode(self, texts, *arguments)

Model.encode = encode
"""


def test_a_hung_lane_costs_its_worker_and_a_slow_one_does_not(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with Server("--worker-timeout", 2, env={"PYTHONPATH": paths}) as server:
        assert call(server, "Encode", pb.EncodeRequest(text="slow " * 100_000)).count
        assert not server.logged("a worker is frozen")
        assert refusal(server, "Encode", pb.EncodeRequest(text="hang " * 100_000))[0] == "UNAVAILABLE"
        wait_until(lambda: server.logged("a worker is frozen"))


def spin(until):
    while not until.is_set():
        hashlib.sha256(bytes(1 << 20))


def spin_in_a_pool(until):
    (pool := threading.Thread(target=spin, args=[until])).start()
    pool.join()


@pytest.mark.parametrize("work", [spin, spin_in_a_pool])
async def test_work_that_runs_is_stuck_only_past_its_allowance(work, monkeypatch):
    monkeypatch.setattr(lane_thread, "_BASE_SECONDS", 0.3)
    thread, until, done = LaneThread("test", 0), threading.Event(), asyncio.Future()
    watchdog, started = Watchdog([thread]), time.process_time()
    thread.run(lambda: work(until), done.set_result, 0)
    try:
        while not watchdog.is_any_stuck():
            enough = time.process_time() + 0.05
            while time.process_time() < enough:
                await asyncio.sleep(0.01)
        assert time.process_time() - started > 0.3
    finally:
        until.set()
        await done
    assert not watchdog.is_any_stuck()
