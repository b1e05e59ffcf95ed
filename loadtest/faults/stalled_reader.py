"""A caller that sends and never reads: `python -m loadtest.faults.stalled_reader ADDRESS`.

It prints whether the server stopped taking its messages, and then waits to be killed.
"""

import asyncio
import sys

import grpc

from tokend_client.proto import wire_pb2 as wire

STALLED = "stalled"
STREAMS_OF_EACH_KIND = 2
_MAX_MESSAGES = 2000
_LIFETIME = 180


def _encode_message(number: int) -> wire.EncodeStreamRequest:
    request = wire.EncodeRequest(text=b"1 2 3 4 " * 8192).SerializeToString()
    return wire.EncodeStreamRequest(requests=[wire.TaggedRequest(tag=number, encode=request)])


def _decode_message(number: int) -> wire.DecodeStreamRequest:
    prefill = wire.Prefill(sequence=number, ids=(1000).to_bytes(4, "little") * 16384, echo=True)
    return wire.DecodeStreamRequest(open=[wire.OpenSequence(sequence=number)], prefill=[prefill])


async def _stalls(call: grpc.aio.StreamStreamCall[bytes, bytes], is_encode: bool) -> bool:
    for number in range(_MAX_MESSAGES):
        message = _encode_message(number) if is_encode else _decode_message(number)
        write = asyncio.ensure_future(call.write(message.SerializeToString()))
        await asyncio.wait([write], timeout=1)
        if not write.done():
            return True
        write.result()
    return False


async def _main(address: str) -> None:
    # A fixed small window, or gRPC would read megabytes on the caller's behalf.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(address, options) as channel:
        kinds = ["Encode", "Decode"] * STREAMS_OF_EACH_KIND
        calls: list[grpc.aio.StreamStreamCall[bytes, bytes]]
        calls = [channel.stream_stream(f"/tokend.v1.Tokenizer/{kind}Stream")() for kind in kinds]
        stalls = await asyncio.gather(*map(_stalls, calls, [kind == "Encode" for kind in kinds]))
        print(STALLED if all(stalls) else "still sending", flush=True)
        await asyncio.sleep(_LIFETIME)


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1]))
