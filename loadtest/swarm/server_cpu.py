"""The CPU time of a server on this machine, over the span that locust's statistics cover."""

import contextlib

import psutil


class ServerCpu:
    def __init__(self, pid: int) -> None:
        self._supervisor = psutil.Process(pid)
        self.start()

    def start(self, **_: object) -> None:
        self._start, self._end = self._total(), 0.0

    def stop(self, **_: object) -> None:
        self._end = self._total()

    @property
    def seconds(self) -> float | None:
        """None if the server has gone."""
        end = self._end or self._total()
        return end - self._start if end else None

    def _total(self) -> float:
        """A worker that has ended counts among the supervisor's children."""
        total = 0.0
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (self._supervisor, *self._supervisor.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    times = process.cpu_times()
                    total += times.user + times.system + times.children_user + times.children_system
        return total
