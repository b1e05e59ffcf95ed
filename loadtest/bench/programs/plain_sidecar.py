"""The baseline: grpc.aio, a thread pool, `tokenizers` 0.23 and `repeated uint32`. Arguments: folder, port."""

import asyncio
import importlib
import sys
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def _message(name: str, field: _Field) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name=f"{name}.proto", syntax="proto3")
    file.message_type.add(name=name, field=[field])
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


Request = _message("Request", _Field(name="text", number=1, type=_Field.TYPE_STRING))
Reply = _message("Reply", _Field(name="ids", number=1, type=_Field.TYPE_UINT32, label=_Field.LABEL_REPEATED))


async def _serve(folder: str, port: str) -> None:
    tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(f"{folder}/tokenizer.json")

    async def encode(request: Any, _context: object) -> Any:
        return Reply(ids=(await asyncio.to_thread(tokenizer.encode, request.text)).ids)

    server = grpc.aio.server()
    handlers = {
        "Encode": grpc.unary_unary_rpc_method_handler(encode, Request.FromString, Reply.SerializeToString)
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("tokend.v1.Tokenizer", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
