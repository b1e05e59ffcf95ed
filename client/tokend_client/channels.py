"""How a gRPC channel to tokend is opened: its address, options, TLS and headers."""

import json
import re
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import grpc

from tokend_client import lifetime
from tokend_client.errors import InvalidArgument

Headers = tuple[tuple[str, str], ...]

# gRPC would look a URL up as a host name.
_URL = re.compile(
    r"(?!(?:dns|unix|unix-abstract|ipv4|ipv6|vsock|xds):)([a-z][a-z0-9+]*://)(?:.*@)?([^/]*)", re.I
)
_OPTIONS: list[tuple[str, Any]] = [
    # Otherwise channels to one address share a single connection.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    # Newer gRPC goes by this one instead, and would wait a minute.
    ("grpc.http2.ping_timeout_ms", 10_000),
    # The client retries for itself, and gRPC's retries keep a copy of every request.
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    # Prompts should not leave through a proxy that was set for the web.
    ("grpc.enable_http_proxy", 0),
]
_POOL_SCHEMES = ("dns:", "ipv4:", "ipv6:")
_ROUND_ROBIN = json.dumps(
    {"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}}
)


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. With no `ca`, the usual public roots; `cert` and `key` are for mutual TLS."""

    ca: str | PathLike[str] | None = None
    cert: str | PathLike[str] | None = None
    key: str | PathLike[str] | None = None
    # The name on the server's certificate, where it is not the address's host.
    server_name: str | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        if bool(self.cert) != bool(self.key):
            raise InvalidArgument("mutual TLS needs both a certificate and its key; give the missing one")
        ca, key, cert = (Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.cert))
        return grpc.ssl_channel_credentials(ca, key, cert)


class Channels:
    """Opens channels of either kind: `library` is `grpc` or `grpc.aio`."""

    def __init__(self, library: Any, address: str, tls: Tls | None) -> None:
        if url := _URL.match(address):
            advice = " and pass tls=Tls()" if url[1].lower() in ("https://", "grpcs://") and not tls else ""
            raise InvalidArgument(
                f"the address is a URL; drop the scheme {url[1]!r}{advice}: "
                f"give the gRPC listener's host:port, such as {url[2]!r}"
            )
        self._library, self.address = library, address
        self._credentials = tls.credentials() if tls else None
        self._options = list(_OPTIONS)
        if address.startswith(_POOL_SCHEMES):
            self._options.append(("grpc.service_config", _ROUND_ROBIN))
        if tls and tls.server_name:
            self._options.append(("grpc.ssl_target_name_override", tls.server_name))

    def open(self, address: str) -> Any:
        lifetime.check_survived_fork(self._library)
        if self._credentials is None:
            return self._library.insecure_channel(address, self._options)
        return self._library.secure_channel(address, self._credentials, self._options)


def header(given: object, name: str) -> str:
    value = str(given)
    if not (value.isascii() and value.isprintable() and len(value) <= 4096):
        raise InvalidArgument(f"{name} travels in a header; use at most 4,096 characters of printable ASCII")
    return value
