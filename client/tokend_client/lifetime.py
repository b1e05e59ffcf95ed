"""What becomes of a client that is never closed, or whose process forks.

Where gRPC does not survive a fork, a call hangs past any deadline or aborts the process. So it is refused.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from tokend_client.errors import TokendError

_FIRST_GRPCIO_TO_FORK = (1, 80)
_FIX = "make clients only after the fork, or start processes with multiprocessing's 'spawn' method"

Spawn = Callable[[Callable[[], None]], None]


class Closable(Protocol):
    refusal: str

    @property
    def is_open(self) -> bool: ...
    def close(self) -> None: ...


_live: weakref.WeakSet[Closable] = weakref.WeakSet()
# A parent's connections. Closing or collecting them would wait for threads that the child does not have.
_inherited: list[Closable] = []
_has_aio_poller = _lost_aio_poller = False


def watch(client: object, connections: Closable, spawn: Spawn) -> None:
    _live.add(connections)
    weakref.finalize(client, _close_dropped, type(client).__name__, connections, spawn).atexit = False


def check_survived_fork(library: Any) -> None:
    """Raises unless this process can open a channel of `library`, which is `grpc` or `grpc.aio`."""
    if _lost_aio_poller and library is grpc.aio:
        raise TokendError(f"grpc.aio was in use before this process forked, and cannot work here; {_FIX}")
    if _inherited and not _supports_fork():
        raise TokendError(
            "a client was open when this process forked, which needs grpcio 1.80 or later with "
            f"GRPC_ENABLE_FORK_SUPPORT left on; or {_FIX}"
        )


def _supports_fork() -> bool:
    version = tuple(map(int, grpc.__version__.split(".")[:2]))
    is_on = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "1").lower() not in ("0", "false", "no")
    return version >= _FIRST_GRPCIO_TO_FORK and is_on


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
    for connections in _live:
        if connections.is_open:
            connections.refusal = f"this client was in use before the process forked; {_FIX}"
            _inherited.append(connections)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
