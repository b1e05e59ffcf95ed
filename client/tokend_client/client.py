"""The blocking client. One instance can serve any number of threads."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Self, TypeVar, Unpack

import grpc

from tokend_client import errors, results, sequences
from tokend_client.connections import SURVEY_TIMEOUT, Connection, Survey
from tokend_client.core import PROBE_AFTER_FAILURES, ClientCore
from tokend_client.duplex import ThreadDuplex
from tokend_client.errors import TokendError
from tokend_client.ids import Ids, pack_ids
from tokend_client.requests import ChatOptions, EncodeOptions, Json
from tokend_client.results import Encoding, ServerInfo
from tokend_client.sequences import Operation, SequenceState

T = TypeVar("T")


class Client(ClientCore):
    """Every call also takes a `timeout` in seconds, and most a `request_id` for the server's log."""

    _library = grpc
    _duplex = ThreadDuplex

    def encode(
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
        return results.read_encoding(self._call("Encode", request, timeout, request_id))

    def count(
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
        return len(results.read_encoding(self._call("Encode", request, timeout, request_id)))

    def encode_batch(
        self,
        texts: Iterable[str],
        add_special_tokens: bool = True,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: Unpack[EncodeOptions],
    ) -> list[Encoding]:
        """If a text fails, its error is raised, and that error's `results` has every outcome."""
        request = self._requests.encode_batch(texts, add_special_tokens, model, options)
        return results.read_encodings(self._call("EncodeBatch", request, timeout, request_id))

    def encode_chat(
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
        """`add_generation_prompt` is true by default, unless `continue_final_message` is set."""
        request = self._requests.encode_chat(messages, tools, add_generation_prompt, model, options)
        return results.read_chat(self._call("EncodeChat", request, timeout, request_id))

    def decode(
        self,
        ids: Ids,
        skip_special_tokens: bool = True,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> str:
        request = self._requests.decode(ids, skip_special_tokens, model)
        return results.read_text(self._call("Decode", request, timeout, request_id))

    def decode_batch(
        self,
        sequences: Iterable[Ids],
        skip_special_tokens: bool = True,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> list[str]:
        """If a sequence fails, its error is raised, and that error's `results` has every outcome."""
        request = self._requests.decode_batch(sequences, skip_special_tokens, model)
        return results.read_texts(self._call("DecodeBatch", request, timeout, request_id))

    def decode_stream(
        self,
        prompt_ids: Ids = (),
        skip_special_tokens: bool = True,
        model: str | None = None,
        *,
        stop: str | Sequence[str] | None = None,
        stop_ids: Ids | None = None,
        echo: bool = False,
        timeout: float | None = None,
    ) -> "DecodeStream":
        """Opens a sequence after its prompt. With `echo`, the prompt's text is the stream's `prompt_text`."""
        name, opening = (
            self._requests.choose(model)[0],
            sequences.opening(skip_special_tokens, stop, stop_ids),
        )
        for prompt in sequences.prompt_attempts(prompt_ids, echo):
            stream = DecodeStream(self, name, opening, echo)
            stream.prompt_text = stream.prefill(prompt, timeout=timeout)
            if stream._has_context:
                break
        return stream

    def step_streams(
        self,
        streams: Sequence["DecodeStream"],
        ids: Sequence[int | Ids] | Ids,
        *,
        timeout: float | None = None,
    ) -> list[str]:
        """One engine step in one message: an id, or a list of ids, for each stream. Gives each one's text."""
        return self._operate(Operation.step(streams, ids), timeout) if streams else []

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        return results.read_info(self._call("GetInfo", b"", timeout, None))

    def close(self) -> None:
        self._connections.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: str, request: bytes, timeout: float | None, request_id: str | None) -> bytes:
        deadline, failures = self._deadline(timeout), 0
        self._in_progress.append(None)
        try:
            while True:
                try:
                    if failures or not self._should_share(method, request):
                        return self._call_directly(method, request, deadline, request_id)
                    waiter: Future[bytes] = Future()
                    pipeline, tag = self._share(method, request, deadline, request_id, waiter)
                    return _wait(waiter, deadline, partial(pipeline.cancel, tag))
                except TokendError as error:
                    failures += 1
                    time.sleep(self._retry_delay(error, failures, deadline))
        finally:
            self._in_progress.pop()

    def _call_directly(self, method: str, request: bytes, deadline: float, request_id: str | None) -> bytes:
        started = time.monotonic()
        try:
            reply: bytes = self._start_unary(method, request, deadline, request_id)
        except grpc.RpcError as error:
            raise errors.from_rpc(error, self._address, time.monotonic() - started) from None
        return reply

    def _operate(self, operation: Operation, timeout: float | None) -> list[str]:
        deadline, failures = self._deadline(timeout), 0
        while True:
            try:
                waiter: Future[list[str]] = Future()
                return _wait(waiter, deadline, self._submit(operation, waiter).abandon)
            except TokendError as error:
                if operation.texts is not None:
                    return operation.texts
                failures += 1
                if failures >= PROBE_AFTER_FAILURES and isinstance(error, errors.Unavailable):
                    error = self._refusal(operation, deadline) or error
                time.sleep(self._retry_delay(error, failures, deadline))

    def _refusal(self, operation: Operation, deadline: float) -> TokendError | None:
        with contextlib.suppress(TokendError):
            try:
                self._call_directly(*self._probe(operation, deadline))
            except errors.WRONG_SETTINGS as refusal:
                return refusal
        return None

    def _start_survey(self, survey: Survey) -> None:
        def run() -> None:
            reply = None
            with contextlib.suppress(StopIteration):
                while True:
                    connection, reply = survey.send(reply), None
                    # ValueError is gRPC's word for a channel that has been closed meanwhile.
                    with contextlib.suppress(grpc.RpcError, ValueError):
                        reply = connection.unary("GetInfo")(
                            b"", timeout=SURVEY_TIMEOUT, metadata=self._headers
                        )

        threading.Thread(target=run, name="tokend-survey", daemon=True).start()

    def _close(self, connection: Connection) -> None:
        connection.channel.close()


class DecodeStream(SequenceState):
    """One sequence being decoded. As a context manager, it frees the sequence at the end."""

    _client: Client

    def prefill(self, ids: Ids, *, timeout: float | None = None) -> str:
        """Takes more of the prompt, before the first step. Gives its text only with `echo`."""
        return self._outcome(self._client._operate(Operation("prefill", [self], pack_ids(ids)), timeout))

    def step(self, ids: int | Ids, *, timeout: float | None = None) -> str:
        """Takes generated ids, and gives the text that is now certain."""
        return self._outcome(self._client._operate(Operation.step([self], [ids]), timeout))

    def finish(self, *, timeout: float | None = None) -> str:
        """Gives the text that was held back, and frees the sequence."""
        if self._finished:
            return ""
        return self._outcome(self._client._operate(Operation("finish", [self]), timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._release()


def _wait(waiter: Future[T], deadline: float, give_up: Callable[[], None]) -> T:
    try:
        waiter.exception(None if deadline == math.inf else deadline - time.monotonic())
    except BaseException as error:
        give_up()
        if not isinstance(error, TimeoutError):
            raise
        if not waiter.done() or waiter.exception():
            raise errors.timed_out() from None
    return waiter.result()
