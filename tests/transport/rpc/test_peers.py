"""Other programs as clients. grpcurl is in test_contract.py, and HAProxy in tests/deploy."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.raw_grpc import pb
from tests.serving import Server
from tests.tokenizer_files import program, reference
from tests.transport.rpc.raw_http2 import framed

ROOT = Path(__file__).parents[3]
RELEASE = "01ecc44"
TEXT = "Grüße, 世界 🦜 and the river"

RELEASED_CALLER = """
import asyncio, re, sys, time, urllib.request
import tokend_client
from tokend_client import AsyncClient, Client, InvalidArgument, ModelNotFound

folder, address, http, text, *expected = sys.argv[1:]
assert tokend_client.__file__.startswith(folder)
expected = list(map(int, expected))

def counters():
    metrics = urllib.request.urlopen(f"http://{http}/metrics").read().decode()
    return [float(value) for value in re.findall(r"(?m)^tokend_worker_requests_total\\S+ (.*)", metrics)]

def requests_by_worker(before=counters()):
    return [now - then for now, then in zip(counters(), before)]

async def concurrently():
    async with AsyncClient(address) as client:
        async def generate():
            async with await client.decode_stream() as stream:
                return "".join([await stream.step(token) for token in expected]) + await stream.finish()
        assert all(each.ids == expected for each in await asyncio.gather(*map(client.encode, [text] * 200)))
        assert await asyncio.gather(*(generate() for _ in range(20))) == [text] * 20

with Client(address) as client:
    [model] = client.info().models
    assert client.encode(text).ids == client.encode_batch([text, ""])[0].ids == expected
    assert client.decode(client.encode(text * 40_000)) == text * 40_000
    assert client.decode_batch([expected]) == [text] and client.count(text) == len(expected)
    assert text in client.encode_chat([{"role": "user", "content": text}], return_text=True).text
    for kind, call in ((ModelNotFound, lambda: client.encode("", model="other")),
                       (InvalidArgument, lambda: client.encode("a" * (40 << 20)))):
        try:
            call()
        except kind:
            continue
        raise AssertionError(kind)
    deadline = time.monotonic() + 60
    while min(requests_by_worker()) < 300:  # It finds every worker's socket.
        assert time.monotonic() < deadline
        for _ in range(100):
            client.count("a")
with Client(address, fingerprint=model.fingerprint) as pinned:
    assert pinned.encode(text).ids == expected
asyncio.run(concurrently())
"""


def test_the_released_client(tmp_path):
    archive = subprocess.run([program("git"), "archive", RELEASE, "client"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("the release is not in this copy's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    folder, ids = str(tmp_path / "client"), list(map(str, reference("demo").encode(TEXT).ids))
    with Server("--listen", "127.0.0.1:0", "--listen", f"unix:{tmp_path}/s", workers=2) as server:
        for address in server.addresses:
            command = [sys.executable, "-c", RELEASED_CALLER, folder, address, server.http, TEXT, *ids]
            subprocess.run(command, env=os.environ | {"PYTHONPATH": folder}, check=True, timeout=120)


def test_h2load(demo_server, tmp_path):
    (tmp_path / "request").write_bytes(framed(pb.EncodeRequest(text=TEXT)))
    command = [program("h2load"), *["-n", "2000", "-c", "4", "-m", "16", "-d"], tmp_path / "request"]
    command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    before = demo_server.metric("tokend_tokens_total", direction="encode")
    output = subprocess.check_output([*command, f"http://{demo_server.address}/tokend.v1.Tokenizer/Encode"])
    assert b"2000 succeeded" in output
    produced = demo_server.metric("tokend_tokens_total", direction="encode") - before
    assert produced == 2000 * len(reference("demo").encode(TEXT).ids)
