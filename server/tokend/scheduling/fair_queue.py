"""Weighted fair queueing: callers are served in turn, by bytes, and each in its own order.

Virtual time is the service that each waiting caller is due so far. A job starts at the virtual time of its
arrival, or where its caller's previous job finishes, and the job that would finish first goes first.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from tokend.scheduling.batch import Job


class Flow:
    """One caller's waiting jobs."""

    __slots__ = ("jobs", "size", "start")

    def __init__(self, start: float) -> None:
        self.jobs: OrderedDict[Job[Any], None] = OrderedDict()
        self.size = 0
        self.start = start

    @property
    def oldest(self) -> Job[Any]:
        return next(iter(self.jobs))

    @property
    def newest(self) -> Job[Any]:
        return next(reversed(self.jobs))


class FairQueue:
    def __init__(self) -> None:
        self.flows: dict[Hashable, Flow] = {}
        self.size = 0
        self._virtual_time = 0.0

    @property
    def waiting_since(self) -> float:
        """When the next job arrived, of the caller that has been waiting longest."""
        return next(iter(next(iter(self.flows.values())).jobs)).queued_at

    def push(self, job: Job[Any]) -> None:
        flow = self.flows.get(job.caller)
        if flow is None:
            flow = self.flows[job.caller] = Flow(self._virtual_time)
        flow.jobs[job] = None
        flow.size += job.size
        self.size += job.size

    def remove(self, job: Job[Any]) -> bool:
        flow = self.flows.get(job.caller)
        if flow is None or job not in flow.jobs:
            return False
        del flow.jobs[job]
        flow.size -= job.size
        self.size -= job.size
        if not flow.jobs:
            del self.flows[job.caller]
        return True

    def pop_all(self) -> list[Job[Any]]:
        jobs = [job for flow in self.flows.values() for job in flow.jobs]
        self.flows.clear()
        self.size = 0
        return jobs

    def pop_while(
        self, fits: Callable[[Job[Any]], bool], is_blocked: Callable[[Job[Any]], bool]
    ) -> Iterator[Job[Any]]:
        """Jobs in fair order, until one does not fit. A blocked job holds up only its own caller."""
        heap = [(flow.start + flow.oldest.size, n, flow) for n, flow in enumerate(self.flows.values())]
        heapq.heapify(heap)
        while heap:
            finish, n, flow = heapq.heappop(heap)
            job = flow.oldest
            if not fits(job):
                return
            if is_blocked(job):
                continue
            self._virtual_time += job.size / len(self.flows)
            flow.start = finish
            self.remove(job)
            if flow.jobs:
                heapq.heappush(heap, (finish + flow.oldest.size, n, flow))
            yield job

    def size_of(self, caller: Hashable) -> int:
        return flow.size if (flow := self.flows.get(caller)) else 0

    def heaviest(self, above: int) -> Flow | None:
        """The caller with the most waiting, if that is more than `above`."""
        flow = max(self.flows.values(), key=lambda flow: flow.size, default=None)
        return flow if flow and flow.size > above else None

    def served_with(self, size: int) -> int:
        """About how many bytes are served, in all, by the time that one caller has had `size`."""
        return sum(min(flow.size, size) for flow in self.flows.values())
