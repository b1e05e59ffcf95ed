"""Runs the real `tokend` command for tests."""

import os
import subprocess

from harness.server import TOKEND, Server, wait_until

__all__ = ["TOKEND", "Server", "tokend", "wait_until"]


def tokend(*arguments, input=b"", env=None):
    """Runs a command to its end."""
    command = [*TOKEND, *map(str, arguments)]
    done = subprocess.run(command, input=input, capture_output=True, timeout=90, env=os.environ | (env or {}))
    return subprocess.CompletedProcess(command, done.returncode, done.stdout.decode(), done.stderr.decode())
