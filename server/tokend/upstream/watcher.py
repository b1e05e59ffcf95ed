"""Looks at an engine every few seconds, from the first worker, on behalf of them all.

When its settings change, every worker forwards at once, and the supervisor reloads with the new ones.
"""

import asyncio
import logging
from typing import TYPE_CHECKING

from tokend.errors import EngineUnavailable
from tokend.scheduling.service import Service
from tokend.upstream.comparison import differences
from tokend.upstream.engine_profile import Link
from tokend.upstream.probes import Prober

if TYPE_CHECKING:
    from tokend.upstream.engine_client import EngineClient

logger = logging.getLogger(__name__)

_SHORTEST_SECONDS, _LONGEST_SECONDS_WHILE_DOWN = 0.05, 1.0
# The signature misses a few settings, so all are learnt again every so many looks.
_LOOKS_PER_LEARNING = 60


class Watcher:
    def __init__(self, link: Link, client: "EngineClient", service: Service, model: str) -> None:
        self._link, self._client, self._prober, self._model = link, client, Prober(client), model
        self._is_up = service.metrics.upstream_up.series(service.worker, model)
        self._is_forwarding = service.metrics.upstream_forwarding.series(service.worker, model)
        self._signature: object = None
        self._looks = 0
        self._settings = link.settings
        self._fault = ""

    async def run(self) -> None:
        try:
            await self._watch()
        finally:  # This worker's successor reports from now on.
            self._is_up.set(0)
            self._is_forwarding.set(0)

    async def _watch(self) -> None:
        link = self._link
        seconds = max(link.address.forwarding.upstream_poll_interval, _SHORTEST_SECONDS)
        while True:
            try:
                await self._look()
                self._note_fault("")
            except EngineUnavailable as error:
                self._signature = None
                self._note_fault(str(error))
            except Exception as error:  # Whatever a reply holds, the looks must go on.
                self._note_fault(f"its replies could not be read ({type(error).__name__})")
            self._is_up.set(not self._fault)
            self._is_forwarding.set(bool(link.difference or link.distrust))
            await asyncio.sleep(min(seconds, _LONGEST_SECONDS_WHILE_DOWN) if self._fault else seconds)

    async def _look(self) -> None:
        distrust, mismatches = self._link.distrust, self._link.distrust.mismatches()
        # A new mismatch may be the first sign of a setting that has changed.
        signature = await self._prober.signature(), list(mismatches)
        self._looks += 1
        if signature != self._signature or not self._looks % _LOOKS_PER_LEARNING:
            settings = await self._prober.settings()
            are_other = settings != self._link.settings
            if settings != self._settings or are_other != bool(distrust.settings_version):
                distrust.note_settings(are_other)
            self._signature, self._settings = signature, settings
        for row, sample in mismatches.items():
            reply = await self._client.call(sample.path, sample.request)
            if reply.status == 200 and not differences(sample, reply.body):
                distrust.clear_mismatch(row)
                logger.info("the engine now agrees on a request that differed", extra={"model": self._model})

    def _note_fault(self, fault: str) -> None:
        if fault and fault != self._fault:
            logger.warning("the engine is unavailable", extra={"model": self._model, "reason": fault})
        elif self._fault and not fault:
            logger.info("the engine is available", extra={"model": self._model})
        self._fault = fault
