"""An ADDR argument: host:port or unix:PATH."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path

from tokend.errors import StartupError

# sockaddr_un holds 107 bytes, and a worker's socket adds a suffix of up to 7.
_MAX_PATH_BYTES = 100


@dataclass(frozen=True)
class TcpAddress:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_public(self) -> bool:
        """For an address that has been resolved."""
        return not ipaddress.ip_address(self.host).is_loopback


def parse_address(text: str) -> TcpAddress | Path:
    if text.startswith("unix:"):
        path = text.removeprefix("unix:").removeprefix("//")
        if not path or len(bytes(Path(path).absolute())) > _MAX_PATH_BYTES:
            raise StartupError(
                f"{text} needs a full path of 1 to {_MAX_PATH_BYTES} bytes; choose a shorter one"
            )
        if set("%?#") & set(str(Path(path).absolute())):
            raise StartupError(f"gRPC reads {text} as a URI; choose a path without %, ? or #")
        return Path(path).absolute()
    host, colon, port = text.rpartition(":")
    if not (colon and host and port.isdecimal() and int(port) < 1 << 16):
        raise StartupError(
            f"'{text}' is not an address; write host:port, such as 127.0.0.1:50051, or unix:PATH"
        )
    return TcpAddress(host.removeprefix("[").removesuffix("]"), int(port))
