"""A caller that sends one text at a time, to show what another caller's load costs it."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from typing import Self

from harness.server import Server, wait_until
from loadtest.cases import TextCase
from loadtest.faults.trial import Trial, percentile
from tokend_client import TokendError

_PAUSE_SECONDS = 0.005
_LEAST_CALLS = 5


class Bystander:
    def __init__(self, server: Server, cases: Sequence[TextCase]) -> None:
        self._client, self._cases = server.client(retries=0), cases
        self._seconds: list[float] = []
        self._faults: Counter[str] = Counter()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_calling, daemon=True)

    def __enter__(self) -> Self:
        self._client.count("Connecting is no part of the wait.")
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            wait_until(lambda: len(self._seconds) >= _LEAST_CALLS)
        finally:
            self._done.set()
            self._thread.join()
            self._client.close()

    def report(self, trial: Trial, who: str, share: float, most_ms: float | None) -> None:
        """Its wait at the percentile `share` is judged against `most_ms`."""
        trial.note(f"{who}: calls", len(self._seconds))
        trial.require(f"{who}: none refused, failed or wrong", not self._faults, str(dict(self._faults)))
        name = f"{who}: {'longest wait' if share == 1 else f'p{share * 100:g}'}"
        if most_ms is None:
            trial.note(name, percentile(self._seconds, share) * 1000, "ms")
        else:
            trial.measure(name, percentile(self._seconds, share) * 1000, "ms", most=most_ms)

    def _keep_calling(self) -> None:
        for case in cycle(self._cases):
            started = time.monotonic()
            try:
                if not case.matches(self._client.encode(case.text)):
                    self._faults["wrong"] += 1
            except TokendError as error:
                self._faults[type(error).__name__] += 1
            self._seconds.append(time.monotonic() - started)
            if self._done.wait(_PAUSE_SECONDS):
                return
