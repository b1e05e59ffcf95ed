"""Workers that die or freeze, and replicas that restart."""

import contextlib
import os
import signal
import tempfile
import time
from pathlib import Path

import psutil

from harness.server import Server, wait_until
from loadtest.faults.probes import heap, read_counters, require_nothing_held, wait_for_replacement
from loadtest.faults.traffic import STOP, Traffic, part
from loadtest.faults.trial import MIB, Trial, percentile
from tokend_client import Client

_WORKERS = 2
_REPLICAS = 3


def kill(trial: Trial) -> None:
    """SIGKILL to each worker in turn and then to both, under load, over TCP."""
    _kill_in_turn(trial, "127.0.0.1:0")


def kill_unix(trial: Trial) -> None:
    """The same kills, over a unix socket."""
    with tempfile.TemporaryDirectory() as folder:
        _kill_in_turn(trial, f"unix:{folder}/tokend.sock")


def _kill_in_turn(trial: Trial, address: str) -> None:
    cases, kills, recoveries = trial.cases(trial.source), 0, []
    with Server(trial.source, "--listen", address, workers=_WORKERS) as server:
        with Traffic(server.address, cases) as traffic:
            for turn in range(trial.amount(3, 9)):
                victims = server.worker_pids()[: _WORKERS if turn % 3 == 2 else 1]
                started = time.monotonic()
                for pid in victims:
                    os.kill(pid, signal.SIGKILL)
                wait_for_replacement(server, victims, _WORKERS)
                recoveries.append(time.monotonic() - started)
                kills += len(victims)
                traffic.advance()
        trial.count(
            "Workers replaced", server.metric("tokend_worker_restarts_total"), least=kills, most=kills
        )
        trial.measure("Slowest replacement, with back-off", max(recoveries), "s", most=4)
        traffic.report(trial)
        require_nothing_held(trial, server)


def freeze(trial: Trial) -> None:
    """SIGSTOP to a worker under load."""
    cases, timeout, recoveries = trial.cases(trial.source), trial.amount(2, 10), []
    with Server(trial.source, "--worker-timeout", timeout, workers=_WORKERS) as server:
        with Traffic(server.address, cases, pause=0 if trial.long else 0.05) as traffic:
            for _ in range(trial.amount(1, 2)):
                victim, started = server.worker_pids()[0], time.monotonic()
                os.kill(victim, signal.SIGSTOP)
                wait_for_replacement(server, [victim], _WORKERS)
                recoveries.append(time.monotonic() - started)
                traffic.advance()
        trial.count("Frozen workers noticed", len(server.logged("a worker is frozen")), least=len(recoveries))
        trial.measure(
            f"Slowest replacement, at a {timeout} s timeout", max(recoveries), "s", most=timeout + 2
        )
        traffic.report(trial)
        require_nothing_held(trial, server)


def rolling_restart(trial: Trial) -> None:
    """Three replicas are stopped and started in turn under load, with decode streams open throughout."""
    cases, restarts, exits = trial.cases(trial.source), trial.amount(_REPLICAS, 2 * _REPLICAS), []
    arguments = (trial.source, "--drain-delay", 1 if trial.long else 0.2)
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(Server(*arguments)) for _ in range(_REPLICAS)]
        pool = "ipv4:" + ",".join(replica.address for replica in replicas)
        client, long_lived = stack.enter_context(Client(pool)), cases.streams(8, 64)
        streams = [client.decode_stream(case.prompt, stop=STOP) for case in long_lived]
        texts = [""] * len(long_lived)
        with Traffic(pool, cases, pause=0.01 if trial.long else 0.3) as traffic:
            for turn in range(restarts):
                old = replicas[turn % _REPLICAS]
                exits.append(old.stop())
                new = stack.enter_context(Server(*arguments, "--listen", old.address))
                replicas[turn % _REPLICAS] = new
                _wait_for_work(new)
                parts = [part(case.generated, turn, restarts) for case in long_lived]
                pieces = client.step_streams(streams, parts)
                texts = [text + piece for text, piece in zip(texts, pieces, strict=True)]
                traffic.advance()
        whole = [text + stream.finish() for text, stream in zip(texts, streams, strict=True)]
    trial.count("Replicas that drained and exited with 0", exits.count(0), least=restarts)
    trial.require("Streams open throughout gave the right text", whole == [case.text for case in long_lived])
    traffic.report(trial)


def _wait_for_work(server: Server) -> None:
    wait_until(lambda: server.metric("tokend_requests_total", method="Encode", status="OK"))


def restarts(trial: Trial) -> None:
    """Workers are killed again and again."""
    [case], rounds = trial.cases(trial.source).texts(1, 64), trial.amount(10, 500)
    scrapes, usage, wrong, decreases = [], [], 0, 0
    counters: dict[str, float] = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(
            *(trial.source, "--max-restart-delay", 0, "--listen", f"unix:{folder}/tokend.sock"),
            workers=_WORKERS,
            env={"TMPDIR": folder},
        ) as server,
    ):
        for turn in range(rounds):
            for pid in (victims := server.worker_pids()):
                os.kill(pid, signal.SIGKILL)
            wait_for_replacement(server, victims, _WORKERS)
            with server.client(connections=1) as client:
                wrong += not case.matches(client.encode(case.text))
            started = time.monotonic()
            page = server.get("/metrics")[1]
            scrapes.append(time.monotonic() - started)
            before, counters = counters, read_counters(server)
            decreases += sum(counters.get(name, 0) < value for name, value in before.items())
            if turn in (0, rounds - 1):
                usage.append((_files(server, folder), len(page.splitlines()), heap(server)))
        total = _WORKERS * rounds
        trial.count(
            "Restarts counted", server.metric("tokend_worker_restarts_total"), least=total, most=total
        )
        trial.count("Calls counted", server.metric("tokend_requests_total", method="Encode"), least=rounds)
    files, lines, memory = (last - first for first, last in zip(*usage, strict=True))
    trial.count("Wrong replies", wrong, most=0)
    trial.count("Counters that went down", decreases, most=0)
    trial.count("Growth in files and descriptors", files, most=0)
    trial.count("Growth in lines of /metrics", lines, most=0)
    trial.count("Growth in memory", memory / MIB, "MiB", most=8)
    trial.measure("/metrics, p99", percentile(scrapes, 0.99) * 1000, "ms", most=50)


def _files(server: Server, folder: str) -> int:
    # The supervisor makes a ".new" link for an instant whenever it moves the socket's name.
    files = [path for path in Path(folder).rglob("*") if path.suffix != ".new"]
    return len(files) + psutil.Process(server.process.pid).num_fds()
