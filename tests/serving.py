"""Starts real servers for tests, on loopback ports of the system's choosing."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tokend_client import Client

TOKEND = [sys.executable, "-m", "tokend"]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def tokend(*arguments, input=b"", env=None):
    """Runs a command to its end."""
    command = [*TOKEND, *map(str, arguments)]
    done = subprocess.run(command, input=input, capture_output=True, timeout=90, env=os.environ | (env or {}))
    return subprocess.CompletedProcess(command, done.returncode, done.stdout.decode(), done.stderr.decode())


class Server(contextlib.AbstractContextManager):
    """`tokend serve`, ready once constructed. `logs` has its JSON lines, and `output` all that it wrote."""

    def __init__(self, *arguments, workers=1, env=None, command=TOKEND, **popen):
        defaults = {
            "TOKEND_LISTEN": "127.0.0.1:0",
            "TOKEND_HTTP": "127.0.0.1:0",
            "TOKEND_WORKERS": str(workers),
        }
        self.process = subprocess.Popen(
            [*command, "serve", *map(str, arguments)],
            env=os.environ | defaults | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **popen,
        )
        self.logs, self.output = [], ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        try:
            wait_until(lambda: self.logged("ready") or not self._reader.is_alive(), 120)
            assert self.logged("ready"), self.output
        except BaseException:
            self.stop()
            raise
        [ready] = self.logged("ready")
        self.addresses, self.http, self.monitor = ready["grpc"], ready["http"], ready.get("monitor")
        self.address = self.addresses[0]

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output += line
                with contextlib.suppress(ValueError):
                    self.logs.append(json.loads(line))

    def logged(self, words):
        return [line for line in self.logs if line["message"].startswith(words)]

    def client(self, **settings):
        return Client(self.address, **settings)

    def get(self, path):
        try:
            with urllib.request.urlopen(f"http://{self.monitor or self.http}{path}", timeout=30) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def worker_pids(self):
        pid = self.process.pid
        return sorted(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    def stop(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()
            self._reader.join(10)

    def __exit__(self, *_):
        self.stop()
