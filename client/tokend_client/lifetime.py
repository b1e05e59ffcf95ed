"""What becomes of a client that is never closed, or whose process forks."""

import os
import warnings
import weakref
from collections.abc import Callable

from tokend_client.connections import Connections

_FORKED = "this client was in use before the process forked; make a new one in each process, after the fork"

_live: weakref.WeakSet[Connections] = weakref.WeakSet()
# A parent's connections. Closing or collecting them would wait for threads that the child does not have.
_inherited: list[Connections] = []


def watch(client: object, connections: Connections, spawn: Callable[[Callable[[], None]], None]) -> None:
    _live.add(connections)
    weakref.finalize(client, _close_dropped, type(client).__name__, connections, spawn).atexit = False


def _close_dropped(name: str, connections: Connections, spawn: Callable[[Callable[[], None]], None]) -> None:
    if connections.is_open:
        spawn(connections.close)
        warnings.warn(f"unclosed tokend {name}; close it, or use `with`", ResourceWarning, stacklevel=3)


def _disown_inherited() -> None:
    for connections in _live:
        if connections.is_open:
            connections.refusal = _FORKED
            _inherited.append(connections)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_inherited)
