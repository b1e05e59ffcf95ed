"""Keeps the default budgets, and reloads, within the memory of the container or the machine."""

import logging
from collections.abc import Mapping, Sequence

from tokend.errors import StartupError
from tokend.process import host
from tokend.scheduling.limits import MIB
from tokend.text.model import Model

logger = logging.getLogger(__name__)

# The rest is for the kernel's socket buffers and page tables, which the limit counts too.
_USABLE_SHARE = 0.95
# A worker's own Python heap, with the pages of its parent's that it comes to copy.
_WORKER_BYTES = 32 * MIB
_LEAST_INFLIGHT_BYTES = 16 * MIB
_LEAST_WORKING_BYTES = 128 * MIB


def fit_budgets(
    limit: int, loaded: int, models: Sequence[Model], workers: int, flags: Mapping[str, int], given: set[str]
) -> dict[str, int]:
    """The memory flags, with those that were not `given` lowered to fit. `loaded` is in use already."""
    caches = sum(model.backend.cache_bytes for model in models)
    # One more process, since a worker's replacement starts before it ends.
    free = int(limit * _USABLE_SHARE) - loaded - workers * caches - (workers + 1) * _WORKER_BYTES
    budgets: dict[str, int] = {}

    def settle(name: str, fitting: int) -> int:
        default = flags[name] or fitting
        budgets[name] = flags[name] if name in given else min(default, fitting)
        return budgets[name]

    chat_cache = settle("chat_cache_bytes", max(free // 8 // workers, 0))
    inflight = settle("max_inflight_bytes", max(free // 6 // workers, _LEAST_INFLIGHT_BYTES))
    # A queued request is held twice, as it came and as its texts, and others must still be able to arrive.
    settle("max_queue_bytes", inflight // 3)
    # Small requests may pass the budget by a quarter, and one large request by its own size.
    held = chat_cache + inflight * 5 // 4 + min(2 * flags["max_request_bytes"], inflight)
    working = free - workers * held
    settle("max_working_bytes", max(working, _LEAST_WORKING_BYTES))
    if working < _LEAST_WORKING_BYTES:
        logger.warning(
            "the memory limit is too low for these workers and budgets, so load could get a worker killed; "
            "give the server more memory, or lower --workers",
            extra={"memory_limit": limit, "workers": workers},
        )
    logger.info("fitted the budgets to the memory limit", extra={"memory_limit": limit, **budgets})
    return budgets


def check_room_to_load(needed: int) -> None:
    """New models load beside the old ones, and the kernel would kill a server that passed its limit."""
    if (free := host.free_memory()) is not None and free < needed:
        raise StartupError(
            f"loading the models takes {needed // MIB} MiB, and only {free // MIB} are free; "
            "reload under less load, or restart with more memory"
        )
