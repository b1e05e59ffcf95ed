"""What becomes of a client that is never closed, or whose process forks.

A forked child connects again. Where gRPC does not survive a fork, a call would hang past any deadline or
abort the process, so it is refused.
"""

import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

import grpc

from tokend_client.errors import TokendError

_FIX = "make clients only after the fork, or start processes with multiprocessing's 'spawn' method"
# How long a fork waits for other threads' calls.
_FORK_WAIT_SECONDS = 1.0

_P = ParamSpec("_P")
_R = TypeVar("_R")
Spawn = Callable[[Callable[[], None]], None]


class Closable(Protocol):
    @property
    def is_open(self) -> bool: ...
    def close(self) -> None: ...


class Forkable(Protocol):
    def end_streams(self) -> bool:
        """Whether it had any. They open again when they are next used."""

    def start_afresh(self) -> object:
        """Lets go of all that belongs to the parent, and gives it, or None if nothing was open."""


_live: weakref.WeakSet[Forkable] = weakref.WeakSet()
# A parent's connections. Closing or collecting them would wait for threads that the child does not have.
_inherited: list[object] = []
_has_aio_poller = _lost_aio_poller = _was_calling = _forked_in_call = False
_calling_threads: set[int] = set()
_forking = threading.Lock()


def watch(client: object, connections: Closable, spawn: Spawn) -> None:
    weakref.finalize(client, _close_dropped, type(client).__name__, connections, spawn).atexit = False


def watch_forks(dispatcher: Forkable) -> None:
    _live.add(dispatcher)


def between_forks(method: Callable[_P, _R]) -> Callable[_P, _R]:
    """gRPC does not prepare for a fork while a thread is in a blocking call, so the two take turns."""

    def call(*arguments: _P.args, **options: _P.kwargs) -> _R:
        thread = threading.get_ident()
        try:
            _calling_threads.add(thread)
            if _forking.locked():
                _calling_threads.discard(thread)
                with _forking:
                    _calling_threads.add(thread)
            return method(*arguments, **options)
        finally:
            _calling_threads.discard(thread)

    return call


def check_survived_fork(library: Any) -> None:
    """Raises unless this process can open a channel of `library`, which is `grpc` or `grpc.aio`."""
    if _lost_aio_poller and library is grpc.aio:
        raise TokendError(f"grpc.aio was in use before this process forked, and cannot work here; {_FIX}")
    if _forked_in_call:
        raise TokendError(f"this process forked during a long call, so gRPC cannot work here; {_FIX}")
    if _inherited and os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "1").lower() in ("0", "false", "no"):
        raise TokendError(
            f"a client was open when this process forked; leave GRPC_ENABLE_FORK_SUPPORT on, or {_FIX}"
        )


def _close_dropped(name: str, connections: Closable, spawn: Spawn) -> None:
    if connections.is_open:
        spawn(connections.close)
        warnings.warn(f"unclosed tokend {name}; close it, or use `with`", ResourceWarning, stacklevel=3)


def _before_fork() -> None:
    global _has_aio_poller, _was_calling
    _forking.acquire()
    deadline = time.monotonic() + _FORK_WAIT_SECONDS
    _was_calling = not _wait_for(lambda: not _calling_threads, deadline)
    # An open stream keeps a thread inside gRPC.
    if not _was_calling and sum(dispatcher.end_streams() for dispatcher in list(_live)):
        _wait_for(lambda: not _has_thread("tokend-client"), deadline)
    # grpc.aio has one such thread, which nothing restarts in a child.
    _has_aio_poller = _has_thread("_poll_wrapper")


def _wait_for(condition: Callable[[], bool], deadline: float) -> bool:
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.001)
    return holds


def _has_thread(name: str) -> bool:
    return any(name in thread.name for thread in threading.enumerate())


def _in_child() -> None:
    global _lost_aio_poller, _forked_in_call
    _forking.release()
    _calling_threads.clear()
    _forked_in_call = _forked_in_call or _was_calling
    _lost_aio_poller = _lost_aio_poller or _has_aio_poller
    _inherited.extend(filter(None, [dispatcher.start_afresh() for dispatcher in _live]))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_forking.release, after_in_child=_in_child)
