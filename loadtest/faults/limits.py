"""Requests over each default limit, sent to a worker whose memory is capped."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import psutil

from harness.server import Server
from loadtest.faults import probes
from loadtest.faults.plain_clients import open_channel
from loadtest.faults.trial import MIB, Trial
from tokend_client import Client, ModelNotFound, TokendError, errors

_HEADROOM = 384 * MIB
_BOMB_BYTES = 512 * MIB
# Together they are more than the headroom, so a worker that kept them would run out.
_REPEATS = 100
# Field 1 with no content: an empty text in a batch, or an empty message in a chat.
_EMPTY_ITEM = b"\x0a\x00"

_Request = tuple[str, str, Callable[[], object]]


def _requests(client: Client, channel: grpc.Channel) -> Iterator[_Request]:
    """What is sent, the flag that the refusal must name, and how to send it."""
    limits = client.info().limits
    size, turn = limits["max-request-bytes"], {"role": "user", "content": "Hi"}

    def over(flag: str, what: str, send: Callable[[int], object]) -> _Request:
        return what, flag, lambda: send(limits[flag] + 1)

    def raw(method: str, data: bytes, compression: grpc.Compression | None = None) -> None:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
            f"/tokend.v1.Tokenizer/{method}"
        )
        try:
            call(data, timeout=60, compression=compression)
        except grpc.RpcError as error:
            raise errors.from_rpc(error, "the server") from None

    def nested(depth: int) -> Any:
        return [nested(depth - 1)] if depth else []

    yield over("max-request-bytes", "A text", lambda n: client.encode("a" * n))
    yield over("max-request-bytes", "A text of three times the limit", lambda n: client.encode("a" * 3 * n))
    yield over("max-batch-items", "A batch", lambda n: client.encode_batch(["a"] * n))
    yield over("max-decode-ids", "A decode", lambda n: client.decode(memoryview(bytes(4 * n)).cast("I")))
    yield over("max-chat-messages", "A chat", lambda n: client.encode_chat([turn] * n))
    yield over("max-json-depth", "Nested JSON", lambda n: client.encode_chat([turn], [{"a": nested(n)}]))
    yield over("max-stop-strings", "Stop strings", lambda n: client.decode_stream(stop=["a"] * n))
    yield over("max-stop-bytes", "A stop string", lambda n: client.decode_stream(stop="a" * n))
    empty_items = _EMPTY_ITEM * (size // len(_EMPTY_ITEM))
    yield "A full request of empty texts", "max-batch-items", lambda: raw("EncodeBatch", empty_items)
    yield "A full request of empty sequences", "max-batch-items", lambda: raw("DecodeBatch", empty_items)
    yield "A full request of empty messages", "max-chat-messages", lambda: raw("EncodeChat", empty_items)
    gzip = grpc.Compression.Gzip
    yield "A gzip bomb of 512 MiB", "max-request-bytes", lambda: raw("Encode", bytes(_BOMB_BYTES), gzip)


def over_limit(trial: Trial) -> None:
    """Requests over each default limit go to a worker that may allocate only 384 MiB more."""
    [case], wrong = trial.cases(trial.source).texts(1, 64), 0
    with (
        Server(trial.source) as server,
        server.client(retries=0) as client,
        open_channel(server.address) as channel,
    ):
        for what, flag, send in _requests(client, channel):
            worker = psutil.Process(server.worker_pids()[0])
            if worker.rlimit(psutil.RLIMIT_DATA)[0] == psutil.RLIM_INFINITY:
                probes.cap_memory(worker.pid, _HEADROOM)
            before, answer = sum(worker.cpu_times()[:2]), "it was accepted"
            try:
                send()
            except TokendError as error:
                answer = f"{error.code.name}: {error}"
            refused = answer.startswith("INVALID_ARGUMENT") and f"--{flag}" in answer
            trial.require(f"{what}: refused, naming `--{flag}`", refused, f"({answer:.160})")
            with contextlib.suppress(psutil.NoSuchProcess):
                spent = sum(worker.cpu_times()[:2]) - before
                trial.measure(f"{what}: the worker's CPU time", spent * 1000, "ms", most=500)
            with server.client() as bystander:
                wrong += not case.matches(bystander.encode(case.text))
        memory, refusals = probes.PeakMemory(server.worker_pids()[0]), 0
        for _ in range(_REPEATS):
            try:
                client.encode("a" * 4 * MIB, model="absent")
            except TokendError as error:
                refusals += isinstance(error, ModelNotFound)
        trial.count("Refusals of 4 MiB for an unknown model, in a row", refusals, least=_REPEATS)
        with contextlib.suppress(FileNotFoundError):  # A worker that died is reported below.
            trial.count("Rise in memory over those", memory.rise() / MIB, "MiB", most=64)
        trial.count("Wrong replies to the calls in between", wrong, most=0)
        probes.require_unharmed(trial, server)
