"""tokend's own gRPC server. HTTP/2 is libnghttp2's job; this is only gRPC's layer on it.

`connection` drives the library, `rpc` is one call on one HTTP/2 stream, and `framing` is the wire format.
"""

from tokend.transport.rpc.http2.server import Http2Server

__all__ = ["Http2Server"]
