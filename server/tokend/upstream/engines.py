"""What one worker has of the engines behind its models."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tokend.scheduling.service import Service
from tokend.upstream.engine_profile import EngineProfile, Link
from tokend.upstream.forwarder import Forwarder
from tokend.upstream.watcher import Watcher

if TYPE_CHECKING:
    from tokend.upstream.engine_client import EngineClient


class Engines:
    """Create it on the worker's event loop. Both mappings are by the model's name."""

    def __init__(self, profiles: Mapping[str, EngineProfile], service: Service) -> None:
        self.profiles = profiles
        self.forwarders: dict[str, Forwarder] = {}
        self._clients: list[EngineClient] = []
        self._watches: list[asyncio.Task[None]] = []
        links = {name: profile.link for name, profile in profiles.items() if profile.link}
        self.are_known = all(link.settings for link in links.values())
        for name, link in links.items():
            self._connect(name, link, service)

    def _connect(self, name: str, link: Link, service: Service) -> None:
        # Imported here, since it is slow and a server with no upstream never needs it.
        from tokend.upstream.engine_client import EngineClient

        self._clients.append(client := EngineClient(link.address))
        self.forwarders[name] = Forwarder(link, client, service, name)
        if service.worker == 0:
            self._watches.append(asyncio.create_task(Watcher(link, client, service, name).run()))

    def stop_watching(self) -> None:
        for watch in self._watches:
            watch.cancel()

    async def close(self) -> None:
        for client in self._clients:
            await client.close()
