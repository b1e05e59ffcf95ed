"""Reads --upstream and its flags, and asks each engine for its settings."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokend.cli.named_values import read_by_model
from tokend.cli.option_types import read_tokens, take
from tokend.errors import EngineUnavailable, StartupError
from tokend.upstream.engine_address import EngineAddress, Forwarding, checked_url, client_tls
from tokend.upstream.engine_settings import EngineSettings
from tokend.upstream.probes import Prober

logger = logging.getLogger(__name__)

_TLS_FLAGS = ("upstream_tls_ca", "upstream_tls_cert", "upstream_tls_key")
# Start-up goes on without an engine that takes longer, and a worker then waits for it.
_START_SECONDS = 10


class UpstreamArguments:
    def __init__(self, flags: Mapping[str, Any], names: Sequence[str]) -> None:
        self._flags = flags
        for argument in flags["upstream"]:  # First, since the next message would quote a password.
            checked_url(argument if "://" in argument.partition("=")[0] else argument.partition("=")[2])
        urls = read_by_model("--upstream", "URL", flags["upstream"], names)
        self._urls = {name: checked_url(url) for name, url in urls.items()}
        if flags["upstream_check_rate"] > 1:
            raise StartupError("--upstream-check-rate is a share; give a number from 0 to 1")

    def paths(self) -> list[Path]:
        return list(filter(None, map(self._flags.get, (*_TLS_FLAGS, "upstream_token_file"))))

    def addresses(self) -> dict[str, EngineAddress]:
        """By the model's name. It reads the credentials' files."""
        if not self._urls:
            return {}
        tokens = read_tokens(self._flags["upstream_token_file"], "TOKEND_UPSTREAM_TOKEN")
        files = [self._flags[name] for name in _TLS_FLAGS]
        tls = client_tls(*files) if any(files) else None
        forwarding = take(Forwarding, dict(self._flags))
        token = next(iter(tokens), None)
        return {name: EngineAddress(url, forwarding, token, tls) for name, url in self._urls.items()}


def learn(name: str, address: EngineAddress, is_start: bool) -> EngineSettings | None:
    """None if the engine is unavailable."""
    # Imported here, since it is slow and a server with no upstream never needs it.
    from tokend.upstream.engine_client import EngineClient

    async def probe() -> EngineSettings:
        client = EngineClient(address)
        try:
            return await asyncio.wait_for(Prober(client).settings(), _START_SECONDS if is_start else None)
        finally:
            await client.close()

    try:
        return asyncio.run(probe())
    except (EngineUnavailable, TimeoutError) as error:
        message = (
            "not ready until the engine answers" if is_start else "the engine's settings were not read again"
        )
        logger.warning(message, extra={"model": name, "reason": str(error) or "it is slow"})
        return None
