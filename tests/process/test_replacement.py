"""Live workers are replaced with no gap: for their memory, and when their socket files are deleted."""

import os
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.raw_grpc import channel, method, pb
from tests.serving import Server, wait_until
from tests.tokenizer_files import reference
from tokend_client import Client

# Any worker has more than this of its own.
ALWAYS_OVER = ["--max-overhead-bytes", 1, "--chat-cache-bytes", 0, "--max-inflight-bytes", "1MiB"]


def worker_at(address):
    with channel(address) as connection:
        return method(connection, "GetInfo")(pb.GetInfoRequest(), timeout=30).worker


def health_states(address):
    """All that a watcher hears, until its worker has gone."""
    states = []
    with channel(address) as connection, pytest.raises(grpc.RpcError):
        for reply in health_pb2_grpc.HealthStub(connection).Watch(health_pb2.HealthCheckRequest()):
            states.append(reply.ServingStatus.Name(reply.status))
    return states


def status_over_unix(path):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        connection.connect(str(path))
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n")
        return int(connection.recv(4096).split()[1])


def is_ready(server):
    return server.get("/readyz")[0] == 200


@pytest.mark.parametrize("workers", [1, 2])
def test_retiring_is_no_shutdown(tmp_path, workers):
    flags = ["--listen", "127.0.0.1:0", "--listen", f"unix:{tmp_path}/s", "--drain-delay", 60]
    expected, done = reference("demo").encode("Hello").ids, threading.Event()

    def keep_calling(address):
        calls = 0
        with Client(address) as client:
            while not done.wait(0.01):
                assert client.encode("Hello").ids == expected
                calls += 1
        return calls

    def all_replaced():
        assert is_ready(server)
        assert server.metric("tokend_live_workers") == workers
        counts.append(server.metric("tokend_worker_requests_total"))
        return not first & set(server.worker_pids())

    with (
        ThreadPoolExecutor() as threads,
        Server(*flags, *ALWAYS_OVER, "--worker-timeout", 3, workers=workers) as server,
    ):
        try:
            first, counts = set(server.worker_pids()), []
            watcher = threads.submit(health_states, server.address)
            callers = [
                threads.submit(keep_calling, to) for to in (f"ipv4:{server.address}", server.addresses[1])
            ]
            wait_until(all_replaced, 50)
            done.set()
            calls = sum(caller.result() for caller in callers)
            assert watcher.result() == ["SERVING"]
            assert counts == sorted(counts)
            encodes = [
                server.metric("tokend_requests_total", method=name, status="OK")
                for name in ("Encode", "EncodeStream")
            ]
            assert sum(encodes) >= calls > 0
            assert [worker_at(f"unix:{tmp_path}/s.{n}") for n in range(workers)] == list(range(workers))
            wait_until(lambda: server.metric("tokend_worker_restarts_total") >= workers)
            assert {line["worker"] for line in server.logged("replacing a worker")} == set(range(workers))
            assert not server.logged("a worker died")
        finally:
            done.set()
            server.process.kill()


def test_a_deleted_folder_is_reported_and_repaired(tmp_path):
    folder = tmp_path / "run"
    folder.mkdir()
    flags = ["--listen", f"unix:{folder}/s", "--listen", "127.0.0.1:0", "--http", f"unix:{folder}/h"]
    with Server(*flags, "--monitor", "127.0.0.1:0", workers=2) as server, server.client() as client:
        client.count("a")
        shutil.rmtree(folder.rename(tmp_path / "doomed"))
        wait_until(lambda: not is_ready(server))
        wait_until(lambda: len(server.logged("not ready")) == 2)
        assert {line["address"] for line in server.logged("not ready")} == {server.address, server.http}
        assert client.count("a") == 2

        # A worker that starts meanwhile still serves the other addresses.
        os.kill(server.worker_pids()[0], signal.SIGKILL)
        wait_until(lambda: server.logged("a worker died") and server.metric("tokend_live_workers") == 2)
        assert not is_ready(server)

        folder.mkdir()
        wait_until(lambda: len(server.logged("listening again")) == 2)
        assert is_ready(server)
        assert [worker_at(f"unix:{folder}/s.{n}") for n in range(2)] == [0, 1]
        assert worker_at(server.address) in (0, 1)
        assert status_over_unix(folder / "h") == 200
        assert len(server.logged("a worker died")) == 1
    assert not list(folder.iterdir())


def test_a_path_that_another_server_has_taken_is_left_alone(tmp_path):
    folder, address = tmp_path / "run", f"unix:{tmp_path}/run/s"
    folder.mkdir()
    with Server("--listen", address, "first=demo") as first:
        first.process.send_signal(signal.SIGSTOP)
        shutil.rmtree(folder)
        folder.mkdir()
        with Server("--listen", address, "second=demo") as second:
            first.process.send_signal(signal.SIGCONT)
            [line] = wait_until(lambda: first.logged("not ready"))
            assert "another server" in line["reason"]
            assert first.stop() == 0
            with second.client() as client:
                assert client.info().models[0].name == "second"
            assert not second.logged("not ready")
