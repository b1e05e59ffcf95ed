import asyncio

from loadtest.server import Server
from tokend_client import AsyncClient


def test_a_closed_client_leaves_nothing_for_the_next_event_loop(caplog):
    async def close_with_open_streams(address):
        async with AsyncClient(address) as client:
            await asyncio.gather(*(client.encode("Hello") for _ in range(8)), client.decode_stream([5]))

    with Server() as server:
        for _ in range(10):
            asyncio.run(close_with_open_streams(server.address))
    assert [record.getMessage() for record in caplog.records] == []
