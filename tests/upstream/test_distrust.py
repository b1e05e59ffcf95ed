"""The marks and mismatches that workers share, with real processes that race."""

import os
import random
import subprocess
import sys
import time

from tokend.upstream.distrust import Distrust, Sample

WORKERS, ROUNDS = 3, 200


def sample(row, number):
    content = random.Random(f"{row} {number}").randbytes(1 + number * 997 % 50_000)
    return Sample(str(number), content, content[::-1], True)


def test_every_mismatch_is_read_whole_while_workers_write_and_the_watcher_clears():
    """In a fresh process: a fork of one that has gRPC's threads may abort."""
    subprocess.run([sys.executable, __file__], check=True, timeout=120)


if __name__ == "__main__":
    distrust, children, deadline = Distrust(WORKERS), [], time.monotonic() + 60
    for row in range(WORKERS):
        if (pid := os.fork()) == 0:
            try:
                for number in range(ROUNDS):
                    distrust.add_mismatch(row, sample(row, number))
                    os.sched_yield()
            finally:
                os._exit(0)
        children.append(pid)
    rows = set()
    while (children or distrust) and time.monotonic() < deadline:
        children = [pid for pid in children if not os.waitpid(pid, os.WNOHANG)[0]]
        for row, found in distrust.mismatches().items():
            assert distrust and found == sample(row, int(found.path))
            rows.add(row)
            distrust.clear_mismatch(row)
    assert len(rows) == WORKERS and not distrust
