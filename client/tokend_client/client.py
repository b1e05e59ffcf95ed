# Generated from async_client.py by `make client`. Do not edit.
"""The public methods of the blocking client."""

import copy
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from tokend_client import lifetime, requests, results
from tokend_client.channels import Tls
from tokend_client.decode_protocol import Operation, SequenceState
from tokend_client.dispatcher import Dispatcher
from tokend_client.ids import Ids, pack_ids, pack_run, pack_step, prompt_attempts
from tokend_client.requests import Api, ChatOptions, EncodeOptions, Json, RenderOptions, Requests
from tokend_client.results import Encoding, ServerInfo

if TYPE_CHECKING or sys.version_info >= (3, 11):
    from typing import Self, Unpack


class Client:
    """One instance can serve any number of threads.

    Every call also takes a `timeout` in seconds, and most a `request_id` for the server's log.
    """

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        model: str | None = None,
        timeout: float | None = 30.0,
        retries: int = 12,
        fingerprint: str | Mapping[str, str] | None = None,
        token: str | None = None,
        tls: Tls | None = None,
        connections: int | None = None,
        coalesce: bool = True,
    ) -> None:
        """
        Args:
            address: `host:port`, `unix:PATH`, or `dns:///name:port` for round-robin over a pool.
            model: For calls that name none. The default is the server's first.
            timeout: Seconds for each call, retries included. None means no limit.
            retries: How often a call is sent again when no server answers. Twelve take about 5 s.
            fingerprint: Accept only these tokenizer files. With several models, one for each name.
            token: The server's bearer token.
            tls: Connect with TLS.
            connections: A fixed number, instead of one to each worker.
            coalesce: Let concurrent encode calls share messages.
        """
        self._requests = Requests(model, fingerprint)
        self._dispatcher = dispatcher = Dispatcher(
            address,
            self._requests,
            owner=id(self),
            timeout=timeout,
            max_retries=retries,
            token=token,
            tls=tls,
            connections=connections,
            coalesce=coalesce,
        )
        lifetime.watch(self, dispatcher.connections, dispatcher.backend.spawn_from_finalizer)

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: "Unpack[EncodeOptions]",
    ) -> Encoding:
        request = self._requests.encode(text, add_special_tokens, model, options)
        return results.read_encoding(self._dispatcher.call("Encode", request, timeout, request_id))

    def count(
        self,
        text: str,
        add_special_tokens: bool = True,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: "Unpack[EncodeOptions]",
    ) -> int:
        request = self._requests.encode(text, add_special_tokens, model, {**options, "count_only": True})
        return len(results.read_encoding(self._dispatcher.call("Encode", request, timeout, request_id)))

    def encode_batch(
        self,
        texts: Iterable[str],
        add_special_tokens: bool = True,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: "Unpack[EncodeOptions]",
    ) -> list[Encoding]:
        """If a text fails, its error is raised, and that error's `results` has every outcome."""
        request = self._requests.encode_batch(texts, add_special_tokens, model, options)
        return results.read_encodings(self._dispatcher.call("EncodeBatch", request, timeout, request_id))

    def encode_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        add_generation_prompt: bool | None = None,
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: "Unpack[ChatOptions]",
    ) -> Encoding:
        """`add_generation_prompt` is true by default, unless `continue_final_message` is set."""
        request = self._requests.encode_chat(messages, tools, add_generation_prompt, model, options)
        reply = self._dispatcher.call("EncodeChat", request, timeout, request_id)
        return results.read_chat(reply)

    def render(
        self,
        body: Json | str | bytes,
        api: Api = "chat",
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: "Unpack[RenderOptions]",
    ) -> Encoding:
        """The ids that vLLM would use for a whole request. `model` and the options replace the body's."""
        request = self._requests.render(body, api, model, options)
        reply = self._dispatcher.call("Render", request, timeout, request_id)
        return results.read_prompt(reply)

    def render_prompts(
        self,
        body: Json | str | bytes,
        api: Api = "completions",
        model: str | None = None,
        *,
        timeout: float | None = None,
        request_id: str | None = None,
        **options: "Unpack[RenderOptions]",
    ) -> list[Encoding]:
        """As `render`, for a body that may have several prompts."""
        request = self._requests.render(body, api, model, options)
        reply = self._dispatcher.call("Render", request, timeout, request_id)
        return results.read_prompts(reply)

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
        return results.read_text(self._dispatcher.call("Decode", request, timeout, request_id))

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
        return results.read_texts(self._dispatcher.call("DecodeBatch", request, timeout, request_id))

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
        name, opening = self._requests.choose(model)[0], requests.opening(skip_special_tokens, stop, stop_ids)
        deadline = self._dispatcher.deadline(timeout)
        for prompt in prompt_attempts(prompt_ids, requests.flag(echo, "echo")):
            stream = DecodeStream(self, name, opening, echo)
            try:
                stream.prompt_text = stream._run(Operation("prefill", (stream,), deadline, pack_ids(prompt)))
            except BaseException:
                self._dispatcher.release(stream)
                raise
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
        if not streams:
            return []
        sequences = tuple(streams)  # The caller's list may have changed by the time of a retry.
        packed, deadline = pack_step(ids, len(sequences)), self._dispatcher.deadline(timeout)
        return self._dispatcher.decode(Operation("step", sequences, deadline, *packed))

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        return results.read_info(self._dispatcher.call("GetInfo", b"", timeout, None))

    def close(self) -> None:
        """Calls that are in progress raise TokendError."""
        self._dispatcher.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class DecodeStream(SequenceState):
    """One sequence being decoded, one call at a time. As a context manager, it frees the sequence at the end.

    A call that raises DeadlineExceeded or Unavailable has not happened, and can be made again. One that
    is cancelled while it waits still happens, and its text comes with the next call's.
    """

    _client: Client

    def prefill(self, ids: Ids, *, timeout: float | None = None) -> str:
        """Takes more of the prompt, before the first step. Gives its text only with `echo`."""
        return self._run(
            Operation("prefill", (self,), self._client._dispatcher.deadline(timeout), pack_ids(ids))
        )

    def step(self, ids: int | Ids, *, timeout: float | None = None) -> str:
        """Takes generated ids, and gives the text that is now certain."""
        dispatcher, (packed, counts) = self._client._dispatcher, pack_run(ids)
        [text] = dispatcher.decode(Operation("step", (self,), dispatcher.deadline(timeout), packed, counts))
        if self.error is not None:
            raise copy.copy(self.error)
        return text

    def finish(self, *, timeout: float | None = None) -> str:
        """Gives the text that was held back, and frees the sequence."""
        if self._finished:
            return ""
        return self._run(Operation("finish", (self,), self._client._dispatcher.deadline(timeout)))

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self._client._dispatcher.release(self)

    def _run(self, operation: Operation) -> str:
        [text] = self._client._dispatcher.decode(operation)
        if self.error is not None:
            raise copy.copy(self.error)
        return text
