"""The supervisor's decisions, with simulated processes and loads whose events come in every order."""

import itertools
import random
import signal
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

from tokend.process import reload, supervisor
from tokend.process.child import Child
from tokend.process.listeners import Repair
from tokend.process.settings import Lifecycle
from tokend.process.worker import RETIRE
from tokend.scheduling.worker_table import WorkerTable
from tokend.telemetry.metrics import Metrics

EVENTFUL_TICKS, QUIET_TICKS, TICK = 200, 300, 0.1
GOOD, UNLOADABLE = "good", "does not load"
UNSTARTABLE, LAST_UNSTARTABLE = "loads, but no worker starts", "loads, but the last worker does not start"


class World:
    """Time passes in each wait, and processes also move between the supervisor's steps."""

    def __init__(self, seed, monkeypatch):
        self.rng, self.now, self.ticks = random.Random(seed), 0.0, 0
        self.table = WorkerTable(1 + seed % 3, 2)
        self.metrics = Metrics([], [], self.table)
        self.watches = seed % 2
        self.stop_at = self.rng.choice([self.rng.randrange(EVENTFUL_TICKS), EVENTFUL_TICKS + QUIET_TICKS])
        self.pids, self.processes, self.exits = itertools.count(1), {}, {}
        self.draining, self.tainted, self.to_replace = set(), set(), set()
        self.version, self.kind, self.load = 0, GOOD, None
        self.seen = Counter()

        clock = SimpleNamespace(monotonic=self.monotonic)
        monkeypatch.setattr(supervisor, "fork_worker", self.fork)
        monkeypatch.setattr(supervisor, "time", clock)
        monkeypatch.setattr(supervisor, "host", Mock())
        monkeypatch.setattr(supervisor, "os", SimpleNamespace(pipe=lambda: (-1, -1)))
        monkeypatch.setattr(reload, "time", clock)
        monkeypatch.setattr(reload, "_Load", self.new_load)
        self.subject = supervisor.Supervisor(self.plan(), self)
        self.subject._wait = self.wait
        self.finish, self.subject.reloader.finish = self.subject.reloader.finish, self.check_and_finish

    def check_and_finish(self):
        plan, failure = self.subject._plan, self.subject.reloader.failure
        assert plan.kind == GOOD, "a plan whose workers cannot start was kept"
        # Unless chance has killed a good worker several times in a row.
        if all(slot.failed_starts < 3 for slot in self.subject._slots) and failure != UNLOADABLE:
            assert all(child.plan is plan for child in self.processes.values()), "two sets of files serve"
        self.seen["fallbacks"] += "keeps dying" in failure
        self.finish()

    def monotonic(self):
        self.now += 1e-6
        return self.now

    def stamps(self):
        return {"": self.version}

    def plan(self):
        return SimpleNamespace(
            catalog=SimpleNamespace(
                worker_table=self.table, metrics=self.metrics, models=[self.version // 2]
            ),
            lifecycle=Lifecycle(max_overhead_bytes=0, watch_interval=0.3 * self.watches),
            listeners=SimpleNamespace(
                repair=self.repair, rotate=self.move_processes, socket_inodes=lambda _: [], http=[]
            ),
            stamps=self.stamps(),
            kind=self.kind,
            profiles={},
        )

    def new_load(self, *_, ask_hub):
        assert self.load is None, "two loads at once"
        assert self.ticks < self.stop_at, "a load during shutdown"
        plan = None if self.kind == UNLOADABLE else self.plan()
        load = SimpleNamespace(plan=plan, reason=UNLOADABLE, start=Mock(), is_alive=lambda: self.load is load)
        self.load = load
        self.seen["loads"] += 1
        return load

    def fork(self, plan, worker, row, generation):
        assert row in self.table.rows_of(worker) and not self.table.is_warm(row)
        assert row not in [each.row for each in self.processes.values()], "a row has two writers"
        if self.rng.random() < 0.05 and self.is_eventful:
            raise OSError(11, "no more processes")
        child = Child(worker, row, next(self.pids), generation, self.monotonic())
        child.plan = plan
        if (fallback := self.subject._fallback) and fallback[0].catalog.models != plan.catalog.models:
            self.tainted.add(child.pid)  # It has both sets of models in memory.
        child.send = lambda number: self.receive(child, number)
        child.exit_code = lambda: self.reap(child)
        self.processes[child.pid] = child
        if self.load:
            self.tainted.add(child.pid)
            self.seen["forks during a load"] += 1
        return child

    def receive(self, child, number):
        assert child.pid not in self.draining and child.pid in self.processes
        if number == RETIRE:
            [successor] = [each for each in self.of_worker(child.worker) if each is not child]
            assert successor.pid > child.pid and self.table.is_warm(successor.row), "a gap in service"
            assert successor.pid in self.rotated, "the socket's name may still lead to the retiring process"
            self.seen["retirements"] += 1
        else:
            assert number == signal.SIGTERM and self.ticks >= self.stop_at
        self.draining.add(child.pid)

    def reap(self, child):
        if child.pid in self.exits:
            del self.processes[child.pid]
        return self.exits.get(child.pid)

    def of_worker(self, worker):
        return [each for each in self.processes.values() if each.worker == worker]

    def repair(self, warm_workers):
        self.rotated = {pid for pid, child in self.processes.items() if self.table.is_warm(child.row)}
        workers, self.to_replace = self.to_replace & set(warm_workers), self.to_replace - set(warm_workers)
        self.tainted |= {each.pid for worker in workers for each in self.of_worker(worker)}
        return Repair({}, workers)

    @property
    def is_eventful(self):
        return self.ticks < EVENTFUL_TICKS

    def wait(self, _seconds):
        self.ticks, self.now = self.ticks + 1, self.now + TICK
        assert self.ticks < self.stop_at + 100, "the shutdown does not end"
        if self.ticks == self.stop_at:
            self.at_stop = list(self.processes.values()), self.table.is_ready()
            self.subject._on_signal(signal.SIGTERM, None)
        if self.is_eventful and self.rng.random() < 0.03:
            self.to_replace.add(self.rng.randrange(self.table.workers))
        if self.is_eventful and self.rng.random() < 0.06:
            self.change_files(self.rng.choice([GOOD, GOOD, UNLOADABLE, UNSTARTABLE, LAST_UNSTARTABLE]))
        if self.ticks == EVENTFUL_TICKS:
            self.change_files(GOOD)
        if self.rng.random() < 0.2:
            self.load = None
        self.move_processes()
        return TICK

    def change_files(self, kind):
        self.version, self.kind = self.version + 1, kind
        if not self.watches:
            self.subject._on_signal(signal.SIGHUP, None)

    def move_processes(self, *_):
        for child in [each for each in self.processes.values() if each.pid not in self.exits]:
            self.table.take_row(child.worker, child.row)
            self.table.beat(child.worker)
            if self.is_eventful and self.rng.random() < 0.01:
                self.exits[child.pid] = -signal.SIGKILL
            elif self.rng.random() < 0.3:
                is_last = child.worker == self.table.workers - 1
                if child.plan.kind == UNSTARTABLE or (is_last and child.plan.kind == LAST_UNSTARTABLE):
                    self.exits[child.pid] = 1
                    continue
                self.table.set_warm(child.worker, child.pid not in self.draining)
                if child.pid in self.draining and self.rng.random() < 0.7:
                    self.exits[child.pid] = 0

    def total(self, family, *labels):
        samples = getattr(self.metrics, family).collect().samples
        return sum(each.value for each in samples if set(labels) <= set(each.labels.values()))


def explore(seed, monkeypatch):
    world = World(seed, monkeypatch)
    world.subject._supervise(lambda: None)
    world.subject._drain()
    assert not world.processes
    if world.stop_at < EVENTFUL_TICKS:
        world.seen["shutdowns during a reload"] += world.subject.reloader.is_running
        return world.seen

    # Once the files are good and nothing more happens, one fresh process a worker serves them.
    processes, was_ready = world.at_stop
    assert was_ready and sorted(child.worker for child in processes) == list(range(world.table.workers))
    assert all(child.plan.stamps == world.stamps() for child in processes)
    assert not world.tainted & {child.pid for child in processes}
    assert world.total("reloads") == world.seen["loads"] and not world.total("reload_failed")
    assert world.total("restarts") >= sum(code != 0 for code in world.exits.values())
    world.seen["failed reloads"] += world.total("reloads", "failed")
    return world.seen


def test_reloads_deaths_retirements_and_shutdown_in_any_order(monkeypatch):
    monkeypatch.setattr(supervisor, "logger", Mock())
    monkeypatch.setattr(reload, "logger", Mock())
    seen = Counter()
    for seed in range(120):
        try:
            seen += explore(seed, monkeypatch)
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    for event in (
        "retirements",
        "failed reloads",
        "fallbacks",
        "forks during a load",
        "shutdowns during a reload",
    ):
        assert seen[event] >= 10, event
