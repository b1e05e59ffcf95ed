"""The TLS files as grpcio takes them. Its BoringSSL refuses some keys that Python's OpenSSL loads."""

import os
import pickle
import subprocess
import sys

import grpc

from tokend.errors import StartupError
from tokend.transport.tls import Tls

_REFUSED = 3
_CHECK_SECONDS = 60


def credentials(key: bytes, certificate: bytes, client_ca: bytes | None) -> grpc.ServerCredentials:
    return grpc.ssl_server_credentials([(key, certificate)], client_ca, client_ca is not None)


def check(tls: Tls) -> None:
    """In a process of its own, since one that has started gRPC cannot fork workers."""
    files = pickle.dumps((tls.key, tls.certificate, tls.client_ca))
    command = [sys.executable, "-P", "-m", __name__]
    code = subprocess.run(command, input=files, stderr=subprocess.DEVNULL, timeout=_CHECK_SECONDS).returncode
    if code == _REFUSED:
        raise StartupError(
            "grpcio cannot use the TLS files; give it an RSA or P-256 key, or use --grpc-server nghttp2"
        )
    if code:
        raise StartupError(f"the process that tries the TLS files on grpcio ended with {code}; reload again")


if __name__ == "__main__":
    # The server never starts. Only adding a port makes gRPC read the files.
    try:
        grpc.aio.server().add_secure_port("localhost:0", credentials(*pickle.load(sys.stdin.buffer)))
    except RuntimeError:
        os._exit(_REFUSED)
    os._exit(0)
