"""Ordinary traffic for a long time."""

import statistics
import time

import psutil

from harness.server import Server
from loadtest.faults import probes
from loadtest.faults.traffic import Traffic
from loadtest.faults.trial import MIB, Trial


def soak(trial: Trial) -> None:
    """Mixed traffic. Growth is from the second quarter of the run to the last."""
    cases, seconds = trial.cases(trial.source), trial.soak_minutes * 60 if trial.long else 1
    server_memory, client_memory, samples = [], [], 40 if trial.long else 8
    with Server(trial.source, workers=2) as server:
        with Traffic(server.address, cases) as traffic:
            for _ in range(samples):
                time.sleep(seconds / samples)
                server_memory.append(probes.heap(server) / MIB)
                client_memory.append(psutil.Process().memory_info().rss / MIB)
        trial.note("Duration", seconds / 60, "min")
        traffic.report(trial)
        trial.note("The server's memory at the end", server_memory[-1], "MiB")
        trial.count("Growth in the server's memory", _growth(server_memory), "MiB", most=16)
        trial.measure("Growth in the clients' memory", _growth(client_memory), "MiB", most=16)
        probes.require_nothing_held(trial, server)
        probes.require_unharmed(trial, server)


def _growth(samples: list[float]) -> float:
    quarter = len(samples) // 4
    return statistics.median(samples[-quarter:]) - statistics.median(samples[quarter : 2 * quarter])
