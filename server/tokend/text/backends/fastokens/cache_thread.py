"""The one thread on which a model's fastokens runs.

fastokens keeps a cache for each thread that calls it. That can pass 300 MB, no setting limits it, and only
the end of the thread frees it. So callers hand their work to this thread and wait, and it is replaced once it
has written enough ids to have filled its allowance.
"""

import logging
import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from tokend.text.backends.interface import ID_BYTES

logger = logging.getLogger(__name__)

# The ids of a batch end to end, and where those of each text start.
Flat = tuple[bytes, bytes]
Work = Callable[[], Flat]


class CacheThread:
    def __init__(self, ids_per_thread: int) -> None:
        self._ids_per_thread = ids_per_thread
        self._lock = threading.Lock()
        self._running: _Running | None = None

    def run(self, work: Work) -> Flat | None:
        """None if the work failed, or if another caller has the thread: no lane waits for the other."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            # Until the reply is in, so that an interrupted wait leaves no reply for the next caller.
            running, self._running = self._running, None
            if running is None or running.pid != os.getpid():
                running = _Running()
            running.inbox.put(work)
            if flat := running.outbox.get():
                running.ids += len(flat[0]) // ID_BYTES
            if flat and running.ids < self._ids_per_thread:
                self._running = running
            else:
                running.stop()
            return flat
        finally:
            self._lock.release()

    def stop(self) -> None:
        """Frees the cache. The next call starts a new thread."""
        with self._lock:
            if self._running:
                self._running.stop()
            self._running = None


class _Running:
    def __init__(self) -> None:
        self.pid, self.ids = os.getpid(), 0
        # Each holds one item at most.
        self.inbox: SimpleQueue[Work | None] = SimpleQueue()
        self.outbox: SimpleQueue[Flat | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=(self.inbox, self.outbox), name="fastokens", daemon=True
        )
        self._thread.start()
        self._ask_to_end = weakref.finalize(self, self.inbox.put, None)

    def stop(self) -> None:
        self._ask_to_end()
        self._thread.join()


def _serve(inbox: SimpleQueue[Work | None], outbox: SimpleQueue[Flat | None]) -> None:
    while work := inbox.get():
        try:
            outbox.put(work())
        except BaseException as error:  # A panic is no Exception, and its message may quote the text.
            logger.warning("fastokens failed, so the library encodes", extra={"error": type(error).__name__})
            outbox.put(None)
        del work
