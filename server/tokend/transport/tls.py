"""The server's TLS files, the same for every transport."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from tokend.errors import StartupError


@dataclass(frozen=True)
class Tls:
    """Read at start-up or on a reload, so that a worker that restarts does not depend on the files."""

    http1: ssl.SSLContext
    http2: ssl.SSLContext
    certificate: bytes
    key: bytes
    client_ca: bytes | None

    @classmethod
    def load(cls, certificate: Path, key: Path, client_ca: Path | None) -> "Tls":
        def context(*protocols: str) -> ssl.SSLContext:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key, password="")
            context.set_alpn_protocols(protocols)
            if client_ca is not None:
                context.load_verify_locations(client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
            return context

        try:
            return cls(
                context("http/1.1"),
                context("h2"),
                certificate.read_bytes(),
                key.read_bytes(),
                client_ca.read_bytes() if client_ca else None,
            )
        except OSError as error:
            raise StartupError(
                f"cannot load the TLS files ({error.strerror}); --tls-cert, --tls-key and --tls-client-ca "
                "take PEM files, and the key must match the certificate and have no password"
            ) from None
