"""Writes to standard error without ever waiting for its reader.

Setting O_NONBLOCK on the descriptor would do it, but the flag belongs to the open file description,
which the parent shell and its other children share. A writer thread would too, but the supervisor forks.
"""

import contextlib
import os
import select
import socket
import stat
import sys
from collections.abc import Callable
from functools import partial

_STDERR = 2

Write = Callable[[bytes], int]


def nonblocking_stderr() -> Write:
    """The function gives the number of bytes written: 0 if there is no room, or no reader."""
    write = _choose_write()

    def write_or_give_up(data: bytes) -> int:
        try:
            return write(data)
        except OSError:
            return 0

    return write_or_give_up


def _choose_write() -> Write:
    if sys.stderr is None:  # Closed at start, so descriptor 2 may now be any file.
        return lambda _: 0
    with contextlib.suppress(OSError):
        mode = os.fstat(_STDERR).st_mode
        if stat.S_ISSOCK(mode):  # As under systemd.
            journal = socket.socket(fileno=os.dup(_STDERR))
            return lambda data: journal.send(data, socket.MSG_DONTWAIT)
        if stat.S_ISREG(mode):
            return partial(os.write, _STDERR)
        # A pipe or a terminal, opened anew, has a description of its own.
        own = os.open(f"/proc/self/fd/{_STDERR}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        return partial(os.write, own)
    return _write_if_ready


def _write_if_ready(data: bytes) -> int:
    """For another user's pipe, or a system with no /proc. A pipe that polls writable takes PIPE_BUF bytes."""
    return os.write(_STDERR, data[: select.PIPE_BUF]) if select.select([], [_STDERR], [], 0)[1] else 0
