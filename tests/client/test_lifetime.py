"""Clients that are dropped, forked, interrupted, or closed in use."""

import asyncio
import gc
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.serving import Server, wait_until
from tokend_client import AsyncClient, Client, DeadlineExceeded, TokendError

PROGRAMS = Path(__file__).with_name("programs.py")


def run(name, server, **env):
    command = [sys.executable, PROGRAMS, name, server.address]
    env = os.environ | {"GRPC_VERBOSITY": "ERROR"} | env
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, env=env)
    assert done.returncode == 0, done.stderr
    return done


async def test_dropped_clients_are_closed_with_a_warning():
    def is_all_freed():
        return not server.metric("tokend_open_streams") and threading.active_count() <= threads

    with Server("--max-streams", 4) as server:
        async with AsyncClient(server.address) as lasting:
            # It starts the threads that stay: grpc.aio's, and the one that waits below.
            await asyncio.gather(lasting.count(""), asyncio.to_thread(int))
            threads = threading.active_count()
            for _ in range(6):
                with pytest.warns(ResourceWarning, match="unclosed tokend Client"):
                    stream = Client(server.address).decode_stream()
                    assert stream.step([]) == ""  # The stream keeps its client alive.
                    del stream
                with pytest.warns(ResourceWarning, match="unclosed tokend AsyncClient"):
                    await AsyncClient(server.address).decode_stream()
                await asyncio.to_thread(wait_until, is_all_freed)


@pytest.mark.filterwarnings("error")
def test_a_closed_or_unused_client_is_collected_in_silence(demo_server):
    with demo_server.client() as client:
        client.decode_stream()
    del client
    demo_server.client()
    gc.collect()


def after_a_fork(server, **env):
    return dict(line.split(": ", 1) for line in run("fork", server, **env).stdout.splitlines())


def test_a_forked_child_connects_again_and_resumes_its_sequences(demo_server):
    said = after_a_fork(demo_server)
    assert "make clients only after the fork" in said.pop("asyncio")
    assert said == {"call": "1", "step": "Hello", "unused": "1", "parent": "Hello"}


def test_where_grpc_is_told_not_to_survive_a_fork_the_child_is_refused(demo_server):
    said = after_a_fork(demo_server, GRPC_ENABLE_FORK_SUPPORT="0")
    assert all("GRPC_ENABLE_FORK_SUPPORT" in said[name] for name in ("call", "step", "unused"))
    assert said["parent"] == "Hello"


def test_a_remote_tokenizer_in_forked_workers(demo_server):
    assert run("data_loader", demo_server).stdout.split() == ["0"] * 10


def test_a_fork_takes_turns_with_other_threads_calls(demo_server):
    done = run("fork_under_calls", demo_server, GRPC_VERBOSITY="INFO")
    assert done.stdout.split() == ["1"] * 6 and "skipping fork() handlers" not in done.stderr


def test_under_gevent(demo_server):
    assert "init_gevent()" in run("gevent_without_init", demo_server).stdout
    assert run("gevent_with_init", demo_server).stdout == "Hello\n"


def test_ctrl_c_at_any_point_of_opening_a_stream_leaves_the_client_usable(demo_server):
    assert int(run("interrupt", demo_server).stdout) > 30


def test_closing_under_calls_gives_each_an_error_and_nothing_else(demo_server):
    done = run("close_under_calls", demo_server)
    assert (done.stdout, done.stderr) == ("TokendError('the client is closed; make a new one')\n", "")


async def test_closing_ends_streams_that_never_connected():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        tasks = asyncio.all_tasks()
        client = AsyncClient(f"127.0.0.1:{silent.getsockname()[1]}", timeout=0.2)
        # The second count goes on an encode stream.
        calls = client.count(""), client.count(""), client.decode_stream()
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(error) for error in errors} == {DeadlineExceeded}
        await asyncio.wait_for(client.close(), 10)
        assert asyncio.all_tasks() == tasks


def test_another_event_loop_is_refused(demo_server):
    client = AsyncClient(demo_server.address)
    with asyncio.Runner() as own:
        own.run(client.count(""))
        with pytest.raises(TokendError, match="one for each loop"):
            asyncio.run(client.count(""))
        own.run(client.close())
