"""Starts a real `tokend serve` for tests and load tests, on loopback ports of the system's choosing."""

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
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from tokend_client import Client

TOKEND = [sys.executable, "-m", "tokend"]

T = TypeVar("T")


def wait_until(condition: Callable[[], T], seconds: float = 30) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition did not hold within {seconds} s")
        time.sleep(0.02)
    return result


class Server:
    """`tokend serve`, ready once constructed. `logs` has its JSON lines, and `output` all that it wrote."""

    def __init__(
        self,
        *arguments: object,
        workers: int = 1,
        env: Mapping[str, str] | None = None,
        command: Sequence[str] = TOKEND,
        **popen: Any,
    ) -> None:
        defaults = {
            "TOKEND_LISTEN": "127.0.0.1:0",
            "TOKEND_HTTP": "127.0.0.1:0",
            "TOKEND_WORKERS": str(workers),
        }
        self.process = subprocess.Popen(
            [*command, "serve", *map(str, arguments)],
            env={**os.environ, **defaults, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **popen,
        )
        self.logs: list[dict[str, Any]] = []
        self._lines: list[str] = []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        try:
            wait_until(lambda: self.logged("ready") or not self._reader.is_alive(), 120)
            if not self.logged("ready"):
                raise RuntimeError(f"the server did not start:\n{self.output}")
        except BaseException:
            self.stop()
            raise
        [ready] = self.logged("ready")
        self.addresses: list[str] = ready["grpc"]
        self.address = self.addresses[0]
        self.http: str = ready["http"]
        self.monitor: str | None = ready.get("monitor")

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                self._lines.append(line)
                with contextlib.suppress(ValueError):
                    self.logs.append(json.loads(line))

    @property
    def output(self) -> str:
        return "".join(self._lines)

    def logged(self, *words: str) -> list[dict[str, Any]]:
        return [line for line in self.logs if line["message"].startswith(words)]

    def client(self, **settings: Any) -> Client:
        return Client(self.address, **settings)

    def get(self, path: str) -> tuple[int, str]:
        try:
            with urllib.request.urlopen(f"http://{self.monitor or self.http}{path}", timeout=30) as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def samples(self, *names: str) -> list[Sample]:
        """Those with these names, or all. Parsing is slow, so a caller that polls should name them."""
        prefixes = tuple(name + end for name in names for end in "{ ") or ""
        lines = [line for line in self.get("/metrics")[1].splitlines() if line.startswith(prefixes)]
        families = text_string_to_metric_families("\n".join(lines))
        return [sample for family in families for sample in family.samples]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        return sum(s.value for s in self.samples(name) if labels.items() <= s.labels.items())

    def worker_pids(self) -> list[int]:
        pid = self.process.pid
        return sorted(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))

    def memory(self) -> int:
        """Resident bytes of the supervisor and its workers, with each shared page counted once."""
        total = 0
        for pid in [self.process.pid, *self.worker_pids()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += psutil.Process(pid).memory_full_info().pss
        return total

    def reload(self) -> bool:
        """Sends SIGHUP, waits for the outcome, and says whether the new files serve."""

        def outcomes() -> list[dict[str, Any]]:
            return self.logged("reloaded", "the reload failed")

        before = len(outcomes())
        self.process.send_signal(signal.SIGHUP)
        return bool(wait_until(lambda: outcomes()[before:], 120)[0]["message"] == "reloaded")

    def stop(self) -> int:
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGTERM)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()
            self._reader.join(10)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
