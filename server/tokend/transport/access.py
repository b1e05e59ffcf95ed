"""Who may call, the same for every transport."""

import hashlib
import hmac
import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from tokend.errors import StartupError, Unauthenticated


class BearerToken:
    def __init__(self, token: str) -> None:
        self._digest = hashlib.sha256(token.encode()).digest()

    def check(self, authorization: str) -> None:
        scheme, _, offered = authorization.partition(" ")
        # Digests, so that the time reveals neither the token nor its length.
        digest = hashlib.sha256(offered.strip().encode(errors="replace")).digest()
        if not hmac.compare_digest(digest, self._digest) or scheme.lower() != "bearer":
            raise Unauthenticated(
                "the token is missing or wrong; send the header 'authorization: Bearer TOKEN'"
            )


@dataclass(frozen=True)
class Tls:
    """Read once, at start-up, so that a worker that restarts later does not depend on the files."""

    context: ssl.SSLContext
    certificate: bytes
    key: bytes
    client_ca: bytes | None

    @classmethod
    def load(cls, certificate: Path, key: Path, client_ca: Path | None) -> "Tls":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(certificate, key, password="")
            if client_ca is not None:
                context.load_verify_locations(client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
            return cls(
                context,
                certificate.read_bytes(),
                key.read_bytes(),
                client_ca.read_bytes() if client_ca else None,
            )
        except OSError as error:
            raise StartupError(
                f"cannot load the TLS files ({error.strerror}); --tls-cert, --tls-key and --tls-client-ca "
                "take PEM files, and the key must match the certificate and have no password"
            ) from None

    def grpc_credentials(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials(
            [(self.key, self.certificate)], self.client_ca, self.client_ca is not None
        )


@dataclass(frozen=True)
class Access:
    token: BearerToken | None = None
    tls: Tls | None = None
