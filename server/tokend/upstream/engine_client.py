"""HTTP calls to one engine. Nothing but its URL is ever called: it follows no redirect and uses no proxy."""

import io
from collections.abc import Callable, Mapping

import aiohttp

from tokend.errors import EngineUnavailable
from tokend.upstream.engine_address import EngineAddress
from tokend.upstream.engine_reply import EngineReply

# Less than the 5 s after which vLLM closes an idle connection.
_IDLE_SECONDS = 3
_CONNECT_SECONDS = 3
# Of a reply that no caller's budget pays for.
_MOST_OWN_BYTES = 32 << 20
_WRITTEN_AT_ONCE = 1 << 20
_REFUSED_TOKEND = {
    401: "refused tokend's key; put its --api-key in TOKEND_UPSTREAM_TOKEN",
    403: "forbids the route; start `vllm serve` with --enable-scale-out",
}


class EngineClient:
    """Create it on the event loop that uses it. Its callers bound how many calls are in flight."""

    def __init__(self, address: EngineAddress) -> None:
        self._url, self._seconds = address.url, address.forwarding.upstream_timeout
        headers = {"content-type": "application/json", "user-agent": "tokend"}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=address.tls or True, keepalive_timeout=_IDLE_SECONDS),
            headers=headers | ({"authorization": f"Bearer {address.token}"} if address.token else {}),
            skip_auto_headers=["accept-encoding"],
            auto_decompress=False,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(self._seconds, sock_connect=_CONNECT_SECONDS),
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(
        self,
        path: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        charge: Callable[[int], object] | None = None,
    ) -> EngineReply:
        """A GET if there is no `body`. `charge` is told the size of each part of the reply, and may raise."""
        try:
            try:
                reply = await self._exchange(path, body, headers, charge)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError):
                # A kept connection can close at any moment, and rendering twice does no harm.
                reply = await self._exchange(path, body, headers, charge)
        except TimeoutError:
            raise EngineUnavailable("the engine did not answer in time (--upstream-timeout)") from None
        except aiohttp.ClientSSLError:
            raise EngineUnavailable("TLS with the engine failed; check the --upstream-tls flags") from None
        except (aiohttp.ClientError, OSError) as error:
            raise EngineUnavailable(f"the engine is out of reach ({type(error).__name__})") from None
        if 300 <= reply.status < 400:
            raise EngineUnavailable("the engine's URL redirects; give --upstream the final one")
        if reply.status in _REFUSED_TOKEND:
            raise EngineUnavailable(f"the engine {_REFUSED_TOKEND[reply.status]}")
        return reply

    async def _exchange(
        self,
        path: str,
        body: bytes | None,
        headers: Mapping[str, str] | None,
        charge: Callable[[int], object] | None,
    ) -> EngineReply:
        method, url = "GET" if body is None else "POST", self._url + path
        # aiohttp writes a file in parts, and so lets the loop run.
        data = io.BytesIO(body) if body and len(body) > _WRITTEN_AT_ONCE else body
        async with self._session.request(
            method, url, data=data, headers=headers, allow_redirects=False
        ) as reply:
            parts, size = [], 0
            while part := await reply.content.readany():
                parts.append(part)
                if charge:
                    charge(len(part))
                elif (size := size + len(part)) > _MOST_OWN_BYTES:
                    raise EngineUnavailable(f"the engine's reply is over {_MOST_OWN_BYTES} bytes")
            return EngineReply(reply.status, reply.content_type.encode(), b"".join(parts))
