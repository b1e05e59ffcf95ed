"""The asyncio client. One instance belongs to one event loop."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine, Iterable, Sequence
from functools import cached_property
from typing import Any, Self, Unpack

import grpc

from tokend_client import errors, results, sequences
from tokend_client.connections import SURVEY_TIMEOUT, Connection, Survey
from tokend_client.core import PROBE_AFTER_FAILURES, ClientCore
from tokend_client.deadlines import Deadlines
from tokend_client.duplex import AsyncDuplex
from tokend_client.errors import DeadlineExceeded, TokendError
from tokend_client.ids import Ids, pack_ids
from tokend_client.requests import ChatOptions, EncodeOptions, Json
from tokend_client.results import Encoding, ServerInfo
from tokend_client.sequences import Operation, SequenceState

# gRPC reports the end of cancelled calls from a thread of its own, and gives nothing to wait on. If
# the loop has closed by then, the process's next loop logs a traceback for each.
_SETTLE_SECONDS = 0.02


class AsyncClient(ClientCore):
    """The methods of `Client`, awaited. Cancelling a call cancels it on the server too."""

    _library = grpc.aio
    _duplex = AsyncDuplex

    async def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: Unpack[EncodeOptions],
    ) -> Encoding:
        request = self._requests.encode(text, add_special_tokens, model, options)
        return results.read_encoding(await self._call("Encode", request, timeout, request_id))

    async def count(
        self,
        text: str,
        add_special_tokens: bool = True,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: Unpack[EncodeOptions],
    ) -> int:
        request = self._requests.encode(text, add_special_tokens, model, {**options, "count_only": True})
        return len(results.read_encoding(await self._call("Encode", request, timeout, request_id)))

    async def encode_batch(
        self,
        texts: Iterable[str],
        add_special_tokens: bool = True,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: Unpack[EncodeOptions],
    ) -> list[Encoding]:
        request = self._requests.encode_batch(texts, add_special_tokens, model, options)
        return results.read_encodings(await self._call("EncodeBatch", request, timeout, request_id))

    async def encode_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        add_generation_prompt: bool | None = None,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Encoding:
        request = self._requests.encode_chat(messages, tools, add_generation_prompt, model, options)
        return results.read_chat(await self._call("EncodeChat", request, timeout, request_id))

    async def decode(
        self,
        ids: Ids,
        skip_special_tokens: bool = True,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> str:
        request = self._requests.decode(ids, skip_special_tokens, model)
        return results.read_text(await self._call("Decode", request, timeout, request_id))

    async def decode_batch(
        self,
        sequences: Iterable[Ids],
        skip_special_tokens: bool = True,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> list[str]:
        request = self._requests.decode_batch(sequences, skip_special_tokens, model)
        return results.read_texts(await self._call("DecodeBatch", request, timeout, request_id))

    async def decode_stream(
        self,
        prompt_ids: Ids = (),
        skip_special_tokens: bool = True,
        model: str | None = None,
        *,
        stop: str | Sequence[str] | None = None,
        stop_ids: Ids | None = None,
        echo: bool = False,
        timeout: float | None = None,
    ) -> "AsyncDecodeStream":
        name, opening = (
            self._requests.choose(model)[0],
            sequences.opening(skip_special_tokens, stop, stop_ids),
        )
        for prompt in sequences.prompt_attempts(prompt_ids, echo):
            stream = AsyncDecodeStream(self, name, opening, echo)
            stream.prompt_text = await stream.prefill(prompt, timeout=timeout)
            if stream._has_context:
                break
        return stream

    async def step_streams(
        self,
        streams: Sequence["AsyncDecodeStream"],
        ids: Sequence[int | Ids] | Ids,
        *,
        timeout: float | None = None,
    ) -> list[str]:
        return await self._operate(Operation.step(streams, ids), timeout) if streams else []

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        return results.read_info(await self._call("GetInfo", b"", timeout, None))

    async def close(self) -> None:
        self._connections.close()
        while self._background:
            await asyncio.wait(self._background)
        await asyncio.sleep(_SETTLE_SECONDS)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _deadlines(self) -> Deadlines:
        return Deadlines()

    @cached_property
    def _background(self) -> set[asyncio.Task[None]]:
        return set()

    async def _call(
        self, method: str, request: bytes, timeout: float | None, request_id: str | None
    ) -> bytes:
        deadline, failures = self._deadline(timeout), 0
        self._in_progress.append(None)
        try:
            while True:
                try:
                    if failures or not self._should_share(method, request):
                        return await self._call_directly(method, request, deadline, request_id)
                    waiter: asyncio.Future[bytes] = self._deadlines.loop.create_future()
                    pipeline, tag = self._share(method, request, deadline, request_id, waiter)
                    self._deadlines.watch(waiter, deadline)
                    try:
                        return await waiter
                    except (asyncio.CancelledError, DeadlineExceeded):
                        pipeline.cancel(tag)
                        raise
                    finally:
                        self._deadlines.forget(waiter)
                except TokendError as error:
                    failures += 1
                    await asyncio.sleep(self._retry_delay(error, failures, deadline))
        finally:
            self._in_progress.pop()

    async def _call_directly(
        self, method: str, request: bytes, deadline: float, request_id: str | None
    ) -> bytes:
        started = time.monotonic()
        call = self._start_unary(method, request, deadline, request_id)
        try:
            await call.code()  # Unlike `await call`, this leaves the cancelling to `_cancel_cleanly`.
            reply: bytes = await call
        except grpc.RpcError as error:
            raise errors.from_rpc(error, self._address, time.monotonic() - started) from None
        except asyncio.CancelledError:
            _cancel_cleanly(call)
            # Closing a channel cancels its calls, but not the tasks that wait for them.
            if (task := asyncio.current_task()) and not task.cancelling():
                raise errors.Unavailable("the connection was closed under the call; send it again") from None
            raise
        return reply

    async def _operate(self, operation: Operation, timeout: float | None) -> list[str]:
        deadline, failures = self._deadline(timeout), 0
        while True:
            try:
                waiter: asyncio.Future[list[str]] = self._deadlines.loop.create_future()
                link = self._submit(operation, waiter)
                self._deadlines.watch(waiter, deadline)
                try:
                    return await waiter
                except DeadlineExceeded:
                    link.abandon()
                    raise
                finally:
                    self._deadlines.forget(waiter)
            except TokendError as error:
                if operation.texts is not None:
                    return operation.texts
                failures += 1
                if failures >= PROBE_AFTER_FAILURES and isinstance(error, errors.Unavailable):
                    error = await self._refusal(operation, deadline) or error
                await asyncio.sleep(self._retry_delay(error, failures, deadline))

    async def _refusal(self, operation: Operation, deadline: float) -> TokendError | None:
        with contextlib.suppress(TokendError):
            try:
                await self._call_directly(*self._probe(operation, deadline))
            except errors.WRONG_SETTINGS as refusal:
                return refusal
        return None

    def _start_survey(self, survey: Survey) -> None:
        async def run() -> None:
            reply = None
            with contextlib.suppress(StopIteration):
                while True:
                    connection, reply = survey.send(reply), None
                    with contextlib.suppress(grpc.RpcError, grpc.aio.UsageError):
                        reply = await connection.unary("GetInfo")(
                            b"", timeout=SURVEY_TIMEOUT, metadata=self._headers
                        )

        self._in_background(run())

    def _close(self, connection: Connection) -> None:
        self._in_background(connection.channel.close())

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)


def _cancel_cleanly(call: Any) -> None:
    """`call.cancel()` also stops the task that would free the call's buffers, which grpcio then leaks."""
    if hasattr(call, "_cancel"):
        call._cancel("the caller cancelled the call")
    else:
        call.cancel()


class AsyncDecodeStream(SequenceState):
    """`DecodeStream`, awaited. A step that is cancelled still happens, and its text is lost."""

    _client: AsyncClient

    async def prefill(self, ids: Ids, *, timeout: float | None = None) -> str:
        return self._outcome(
            await self._client._operate(Operation("prefill", [self], pack_ids(ids)), timeout)
        )

    async def step(self, ids: int | Ids, *, timeout: float | None = None) -> str:
        return self._outcome(await self._client._operate(Operation.step([self], [ids]), timeout))

    async def finish(self, *, timeout: float | None = None) -> str:
        if self._finished:
            return ""
        return self._outcome(await self._client._operate(Operation("finish", [self]), timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._release()
