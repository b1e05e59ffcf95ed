"""A server whose standard error nobody reads."""

import json
import os
import pty
import select
import signal
import socket
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.serving import TOKEND, wait_until
from tokend.process import stderr
from tokend_client import Client

CHANNELS = {
    "pipe": os.pipe,
    "terminal": pty.openpty,
    "socket": lambda: [end.detach() for end in socket.socketpair()],
}


def read_waiting(reader):
    data = b""
    while select.select([reader], [], [], 0)[0]:
        data += os.read(reader, 1 << 16)
    return data


@pytest.mark.parametrize("kind", CHANNELS)
def test_it_serves_on_and_counts_the_lost_lines(kind):
    reader, writer = CHANNELS[kind]()
    flags = [
        "--listen=127.0.0.1:0",
        "--http=127.0.0.1:0",
        "--workers=1",
        "--log-format=json",
        "--log-requests",
    ]
    process, output = subprocess.Popen([*TOKEND, "serve", *flags], stderr=writer), bytearray()

    def logged(message):
        output.extend(read_waiting(reader))
        return [line for line in map(json.loads, output.split(b"\n")[:-1]) if line["message"] == message]

    def lost():
        with urllib.request.urlopen(f"http://{ready['http']}/metrics", timeout=30) as reply:
            [line] = [line for line in reply if line.startswith(b"tokend_lost_log_lines_total")]
        return float(line.split()[1])

    def flood():
        for _ in range(600):
            assert client.count("a") == 2

    try:
        [ready] = wait_until(lambda: logged("ready"), 120)
        with Client(ready["grpc"][0], connections=1, timeout=30) as client:
            flood()
            wait_until(lost)
            # Every line is whole, and is either written or counted.
            wait_until(lambda: len(logged("request")) + lost() == 600)

            # The supervisor too has a line to write, and no room for it.
            flood()
            worker = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
            os.kill(int(worker), signal.SIGKILL)
            assert client.count("a") == 2
        assert os.get_blocking(writer)
        process.terminate()
        assert process.wait(30) == 0
    finally:
        process.kill()
        os.close(reader)
        os.close(writer)


def test_a_pipe_that_cannot_be_opened_again(monkeypatch):
    def refuse(*_):
        raise PermissionError

    reader, writer = os.pipe()
    with monkeypatch.context() as patch:
        patch.setattr(stderr, "_STDERR", writer)
        patch.setattr(os, "open", refuse)
        write = stderr.nonblocking_stderr()
        sizes = [write(b"x" * 10_000) for _ in range(300)]
    assert sizes[0] and not sizes[-1]
    assert len(read_waiting(reader)) == sum(sizes)
    os.close(reader)
    os.close(writer)
