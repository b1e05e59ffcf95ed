"""Admission and the batcher alone, over an operation that a test can hold up."""

import asyncio
import math
import threading

from tokend.scheduling.admission import Admission
from tokend.scheduling.batcher import Batcher
from tokend.scheduling.call import Call, Caller
from tokend.scheduling.limits import Limits, Tuning
from tokend.scheduling.worker_table import WorkerTable
from tokend.scheduling.working_memory import WorkingMemory
from tokend.telemetry.call_log import CallLog
from tokend.telemetry.metrics import Metrics

LONG = 100_000


class Upper:
    """Blocks on the item "hold" until released, and breaks on "break"."""

    cost_per_byte = inline_cost_per_byte = math.inf

    def __init__(self):
        self.batches, self.threads = [], set()
        self.holding, self.release = threading.Event(), threading.Event()

    def memory(self, size, options):
        return 10 * size

    def run(self, items, options, threads):
        self.batches.append(list(items))
        self.threads.add(threading.current_thread())
        if "hold" in items:
            self.holding.set()
            assert self.release.wait(30)
        if "break" in items:
            raise KeyboardInterrupt  # Like a panic, no Exception.
        return [item.upper() for item in items]

    def record(self, items, results):
        pass


class Rig:
    def __init__(self, limits=None, memory=None, **tuning):
        limits, worker_table = limits or Limits(), WorkerTable(1, 1)
        self.metrics = metrics = Metrics(["Upper"], [], worker_table)
        self.admission = Admission(limits, metrics.inflight_bytes.series(0), CallLog(metrics, 0, False))
        self.budget = self.admission.budget
        memory = memory or WorkingMemory(0, 1)
        self.batcher = Batcher(self.admission, Tuning(**tuning), memory, metrics, worker_table, 0)
        self.operation = Upper()
        self.caller = Caller(self.admission)

    def submit(self, item, size=10, options=None, timeout=None, caller=None):
        """A future of the results or the error, with the call as its `call`."""
        outcome = _Outcome()
        call = outcome.call = Call((caller or self.caller), "Upper", {}, outcome.set_result)
        if timeout is not None:
            call.expire_after(timeout)

        async def handle():
            return await self.batcher.submit(call, self.operation, options, [item], size)

        call.run(handle())
        return outcome

    async def hold(self, size=10, caller=None):
        outcome = self.submit("hold", size, caller=caller)
        await asyncio.to_thread(self.operation.holding.wait, 30)
        return outcome

    async def release(self, *outcomes):
        self.operation.release.set()
        return await asyncio.gather(*outcomes)

    def counted(self):
        return {s.labels["status"]: s.value for s in self.metrics.requests.collect().samples if s.value}


class _Outcome(asyncio.Future):
    call = None
