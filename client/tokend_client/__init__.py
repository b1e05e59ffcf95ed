"""The Python client of tokend.

from tokend_client import Client

with Client("127.0.0.1:50051") as client:
    ids = client.encode("Hello world").ids
"""

from tokend_client.async_client import AsyncClient, AsyncDecodeStream
from tokend_client.channels import Tls
from tokend_client.client import Client, DecodeStream
from tokend_client.errors import (
    DeadlineExceeded,
    FingerprintMismatch,
    InvalidArgument,
    ModelNotFound,
    Overloaded,
    TokendError,
    Unauthenticated,
    Unavailable,
    Unimplemented,
)
from tokend_client.results import Encoding, ImageSpan, ModelInfo, ServerInfo

__all__ = [
    "AsyncClient",
    "AsyncDecodeStream",
    "Client",
    "DeadlineExceeded",
    "DecodeStream",
    "Encoding",
    "FingerprintMismatch",
    "ImageSpan",
    "InvalidArgument",
    "ModelInfo",
    "ModelNotFound",
    "Overloaded",
    "ServerInfo",
    "Tls",
    "TokendError",
    "Unauthenticated",
    "Unavailable",
    "Unimplemented",
]
