"""Writes the Python code for the contract, and for its bytes-typed copy. With --check, only compares.

The copy has the same bytes on the wire, but declares packed ids and long texts as `bytes`. So
Python moves them as buffers, and never builds an int for each id or a str that the engine does
not need. Run this with `make proto`, which provides the oldest protoc that the client supports.
"""

import importlib
import re
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
CONTRACT = "tokend/v1/tokenizer.proto"
COPY = "tokend/wire/wire.proto"
OUTPUT = ROOT / "client" / "tokend_client" / "proto"


def bytes_typed(contract: str) -> str:
    copy = contract.replace("package tokend.v1;", "package tokend.wire;")
    copy = copy.replace("repeated fixed32 ", "bytes ").replace("string text = ", "bytes text = ")
    copy = re.sub(r"string (\w*json) = ", r"bytes \1 = ", copy)
    # A tagged request or answer stays serialized, so a stream and a unary call share their code.
    copy = re.sub(r"\w+(?:Request|Response) (encode|chat|render) = ", r"bytes \1 = ", copy)
    # The texts of a stream step are short, and wanted as str at both ends.
    return re.sub(r"(message EncodeBatchRequest \{[^}]*?repeated )string", r"\1bytes", copy)


def generate() -> dict[str, bytes]:
    protoc = importlib.import_module("grpc_tools.protoc")
    contract = (ROOT / "proto" / CONTRACT).read_text()
    with tempfile.TemporaryDirectory() as scratch:
        for name, source in ((CONTRACT, contract), (COPY, bytes_typed(contract))):
            Path(scratch, name).parent.mkdir(parents=True)
            Path(scratch, name).write_text(source)
        if protoc.main(
            ["protoc", f"-I{scratch}", f"--python_out={scratch}", f"--pyi_out={scratch}", CONTRACT, COPY]
        ):
            sys.exit("protoc failed")
        return {path.name: path.read_bytes() for path in Path(scratch).rglob("*_pb2.py*")}


if __name__ == "__main__":
    for name, code in generate().items():
        if "--check" not in sys.argv:
            (OUTPUT / name).write_bytes(code)
        elif (OUTPUT / name).read_bytes() != code:
            sys.exit(f"{name} is out of date; run `make proto`")
