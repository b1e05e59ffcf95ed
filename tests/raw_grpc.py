"""Calls the server as a program in another language would: from the contract alone."""

import contextlib
import queue

import grpc

from tokend_client.proto import tokenizer_pb2 as pb


def channel(address, **options):
    options = {"use_local_subchannel_pool": 1, "max_receive_message_length": -1} | options
    return grpc.insecure_channel(address, [(f"grpc.{name}", value) for name, value in options.items()])


def method(connection, name):
    """It takes a message, or bytes for a request that no message could be."""
    return connection.unary_unary(
        f"/tokend.v1.Tokenizer/{name}",
        lambda request: request if isinstance(request, bytes) else request.SerializeToString(),
        getattr(pb, f"{name}Response").FromString,
    )


def call(server, name, request, **settings):
    with channel(server.address) as connection:
        return method(connection, name)(request, timeout=60, **settings)


def refusal(server, name, request, **settings):
    try:
        call(server, name, request, **settings)
    except grpc.RpcError as error:
        return error.code().name, error.details()
    raise AssertionError("the call succeeded")


@contextlib.contextmanager
def stream(server, name, **options):
    """Gives a function that sends a message (None to close the sending side), and the replies."""
    outgoing = queue.SimpleQueue()
    with channel(server.address, **options) as connection:
        replies = connection.stream_stream(
            f"/tokend.v1.Tokenizer/{name}",
            lambda request: request.SerializeToString(),
            getattr(pb, f"{name}Response").FromString,
        )(iter(outgoing.get, None), timeout=120)
        try:
            yield outgoing.put, replies
        finally:
            replies.cancel()
            outgoing.put(None)
