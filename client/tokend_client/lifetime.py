"""What becomes of a client that is never closed, or whose process forks.

A forked child connects again. Where gRPC does not survive a fork, a call would hang past any deadline or
abort the process, so it is refused.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from tokend_client.errors import TokendError

_FIX = "make clients only after the fork, or start processes with multiprocessing's 'spawn' method"

Spawn = Callable[[Callable[[], None]], None]


class Closable(Protocol):
    @property
    def is_open(self) -> bool: ...
    def close(self) -> None: ...


class Forkable(Protocol):
    def start_afresh(self) -> object:
        """Lets go of all that belongs to the parent, and gives it, or None if nothing was open."""


_live: weakref.WeakSet[Forkable] = weakref.WeakSet()
# A parent's connections. Closing or collecting them would wait for threads that the child does not have.
_inherited: list[object] = []
_has_aio_poller = _lost_aio_poller = False


def watch(client: object, connections: Closable, spawn: Spawn) -> None:
    weakref.finalize(client, _close_dropped, type(client).__name__, connections, spawn).atexit = False


def watch_forks(dispatcher: Forkable) -> None:
    _live.add(dispatcher)


def check_survived_fork(library: Any) -> None:
    """Raises unless this process can open a channel of `library`, which is `grpc` or `grpc.aio`."""
    if _lost_aio_poller and library is grpc.aio:
        raise TokendError(f"grpc.aio was in use before this process forked, and cannot work here; {_FIX}")
    if _inherited and os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "1").lower() in ("0", "false", "no"):
        raise TokendError(
            f"a client was open when this process forked; leave GRPC_ENABLE_FORK_SUPPORT on, or {_FIX}"
        )


def _close_dropped(name: str, connections: Closable, spawn: Spawn) -> None:
    if connections.is_open:
        spawn(connections.close)
        warnings.warn(f"unclosed tokend {name}; close it, or use `with`", ResourceWarning, stacklevel=3)


def _before_fork() -> None:
    global _has_aio_poller
    # grpc.aio has one such thread, which nothing restarts in a child.
    _has_aio_poller = any("_poll_wrapper" in thread.name for thread in threading.enumerate())


def _in_child() -> None:
    global _lost_aio_poller
    _lost_aio_poller = _lost_aio_poller or _has_aio_poller
    _inherited.extend(filter(None, [dispatcher.start_afresh() for dispatcher in _live]))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
