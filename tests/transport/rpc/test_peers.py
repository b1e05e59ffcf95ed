"""Other programs as clients. grpcurl is in test_contract.py, and HAProxy in tests/deploy."""

import subprocess

from tests.raw_grpc import pb
from tests.tokenizer_files import program, reference
from tests.transport.rpc.raw_http2 import framed

TEXT = "Grüße, 世界 🦜 and the river"


def test_h2load(demo_server, tmp_path):
    (tmp_path / "request").write_bytes(framed(pb.EncodeRequest(text=TEXT)))
    command = [program("h2load"), *["-n", "2000", "-c", "4", "-m", "16", "-d"], tmp_path / "request"]
    command += ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    before = demo_server.metric("tokend_tokens_total", direction="encode")
    output = subprocess.check_output([*command, f"http://{demo_server.address}/tokend.v1.Tokenizer/Encode"])
    assert b"2000 succeeded" in output
    produced = demo_server.metric("tokend_tokens_total", direction="encode") - before
    assert produced == 2000 * len(reference("demo").encode(TEXT).ids)
