"""Faults that the clients meet outside the scenarios."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tokend_client import AsyncClient, Client, FingerprintMismatch, Overloaded


def test_a_closed_client_leaves_nothing_for_the_next_event_loop(demo_server, caplog):
    async def close_with_open_streams(address):
        async with AsyncClient(address) as client:
            await asyncio.gather(*(client.encode("Hello") for _ in range(8)), client.decode_stream([5]))

    for _ in range(10):
        asyncio.run(close_with_open_streams(demo_server.address))
    assert [record.getMessage() for record in caplog.records] == []


@contextlib.contextmanager
def stand_in(**methods):
    handler = grpc.method_handlers_generic_handler("tokend.v1.Tokenizer", methods)
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(0).wait()


def failing(code, detail, after=0):
    def handle(_request, context):
        time.sleep(after)
        context.abort(code, detail)

    return handle


async def test_a_refused_stream_gives_its_reason_through_a_proxy():
    reset = grpc.stream_stream_rpc_method_handler(failing(grpc.StatusCode.CANCELLED, "RST_STREAM"))
    mismatch = grpc.unary_unary_rpc_method_handler(
        failing(grpc.StatusCode.FAILED_PRECONDITION, "other files")
    )
    info = grpc.unary_unary_rpc_method_handler(lambda *_: b"")
    with stand_in(DecodeStream=reset, Decode=mismatch, GetInfo=info) as address:
        with Client(address) as client, pytest.raises(FingerprintMismatch):
            client.decode_stream()
        async with AsyncClient(address) as client:
            with pytest.raises(FingerprintMismatch):
                await client.decode_stream()


async def test_a_call_that_grpc_shed_is_not_sent_again():
    shed = grpc.unary_unary_rpc_method_handler(failing(grpc.StatusCode.CANCELLED, "CANCELLED", after=1))
    with stand_in(Encode=shed) as address:
        with Client(address) as client, pytest.raises(Overloaded):
            client.encode("Hello")
        async with AsyncClient(address) as client:
            with pytest.raises(Overloaded):
                await client.encode("Hello")


def test_threads_that_start_together_share_one_connection(demo_server, monkeypatch):
    opened, open_channel = [], grpc.insecure_channel

    def open_slowly(*arguments):
        opened.append(arguments)
        time.sleep(0.05)
        return open_channel(*arguments)

    monkeypatch.setattr(grpc, "insecure_channel", open_slowly)
    with demo_server.client(connections=1) as client, ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(client.count, ["Hello"] * 4))) == 1
    assert len(opened) == 1
