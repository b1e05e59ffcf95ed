"""The floor: grpc.aio on uvloop, with a handler that does nothing. Argument: the port."""

import sys

import grpc
import uvloop


async def _nothing(_request: bytes, _context: object) -> bytes:
    return b""


async def _serve(port: str) -> None:
    server = grpc.aio.server()
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Encode": grpc.unary_unary_rpc_method_handler(_nothing)
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("tokend.v1.Tokenizer", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1]))
