"""EncodeStream: many tagged requests in each message, answered as they finish."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from tokend.errors import Cancelled, InvalidInput, RequestError, Status, checked
from tokend.scheduling.batch import Job
from tokend.scheduling.calls import Call
from tokend.scheduling.service import Service
from tokend.transport.rpc import messages
from tokend.transport.rpc.fields import in_parts
from tokend.transport.rpc.stream import Context, Stream
from tokend_client.proto import wire_pb2 as wire

# Reading pauses at either bound, which is how a caller that does not read is slowed down. Request
# bytes are left to the queue's bound: counted here, one long prompt would hold up the short ones.
_MAX_UNANSWERED = 1024
_MAX_UNSENT_BYTES = 1 << 20
# Replies are split here, well below the 4 MB that gRPC clients accept by default.
_REPLY_BYTES = 1 << 20
_TAG_BYTES = 16
# By the name of its field in a tagged request and in the answer: how to submit it, and how to reply.
_KINDS: dict[str, tuple[Callable[[Service, Call, bytes], Job[Any]], Callable[[Any], bytes]]] = {
    "encode": (messages.submit_text, messages.encoding_reply),
    "chat": (messages.submit_chat, messages.chat_reply),
    "render": (messages.submit_body, messages.render_reply),
}


class EncodeStream(Stream):
    def __init__(self, service: Service, opening: Call, context: Context) -> None:
        super().__init__(service, opening, context)
        self._jobs: dict[int, Job[Any]] = {}
        self._replies: list[wire.EncodeStreamResponse] = []
        self._last_reply_bytes = self._unsent_bytes = 0
        self._closed = False
        self._has_room, self._has_news = asyncio.Event(), asyncio.Event()
        self._reader.add_done_callback(lambda _: self._has_news.set())

    async def _read(self) -> None:
        budget = self._service.budget
        async for data in self._incoming():
            budget.hold(len(data))
            try:
                for part in in_parts(data):
                    await self._accept(messages.parse(wire.EncodeStreamRequest, part))
            finally:
                budget.release(len(data))

    async def _accept(self, message: wire.EncodeStreamRequest) -> None:
        for tagged in message.requests:
            while len(self._jobs) >= _MAX_UNANSWERED or self._unsent_bytes >= _MAX_UNSENT_BYTES:
                self._has_room.clear()
                await self._has_room.wait()
            self._submit(tagged)
        self._service.limits.check("max_batch_items", len(message.cancel), "a list of {} tags to cancel")
        for tag in message.cancel:
            if tag in self._jobs:
                self._jobs[tag].cancel()

    def _submit(self, tagged: wire.TaggedRequest) -> None:
        service, tag, kind = self._service, tagged.tag, tagged.WhichOneof("request")
        data = getattr(tagged, kind) if kind else b""
        call = self._new_call(len(data))
        call.request_id = tagged.request_id or call.request_id
        if timeout_ms := tagged.timeout_ms:
            call.deadline = call.started + timeout_ms / 1000
        try:
            service.check_size(call.size)
            if tag in self._jobs:
                raise InvalidInput(f"tag {tag} belongs to a request that is still unanswered; use another")
            if not kind:
                raise InvalidInput("a tagged request is empty; set encode, chat or render")
            job = _KINDS[kind][0](service, call, data)
        except RequestError as error:
            self._answer(tag, call, "", error)
            return
        self._jobs[tag] = job
        job.add_done_callback(partial(self._on_done, tag, call, kind))

    def _on_done(self, tag: int, call: Call, kind: str, job: Job[Any]) -> None:
        del self._jobs[tag]
        result: bytes | RequestError
        try:
            result = _KINDS[kind][1](checked(job.result()[0]))
        except asyncio.CancelledError:
            result = Cancelled("the caller cancelled the request")
        except RequestError as error:
            result = error.with_traceback(None)
        if self._closed:
            self._service.calls.end(call, Status.CANCELLED)
        else:
            self._answer(tag, call, kind, result)

    def _answer(self, tag: int, call: Call, kind: str, result: bytes | RequestError) -> None:
        if not self._replies or self._last_reply_bytes >= _REPLY_BYTES:
            self._replies.append(wire.EncodeStreamResponse())
            self._last_reply_bytes = 0
            self._has_news.set()
        answers = self._replies[-1].responses
        if isinstance(result, RequestError):
            status, size = result.status, answers.add(tag=tag, error=messages.error_reply(result)).ByteSize()
        else:
            setattr(answers.add(tag=tag), kind, result)
            status, size = Status.OK, len(result) + _TAG_BYTES
        self._last_reply_bytes += size
        self._unsent_bytes += size
        self._service.budget.hold(size)
        self._service.calls.end(call, status)

    async def _write(self) -> None:
        while self._replies or self._jobs or not self._reader.done():
            if not self._replies:
                self._has_news.clear()
                await self._has_news.wait()
                continue
            replies, self._replies, size = self._replies, [], self._unsent_bytes
            self._has_room.set()
            for reply in replies:
                await self._context.write(reply.SerializeToString())
            self._unsent_bytes -= size
            self._service.budget.release(size)
            self._has_room.set()

    def _close(self) -> None:
        self._closed = True
        self._service.budget.release(self._unsent_bytes)
        self._replies.clear()
        for job in self._jobs.values():
            job.cancel()
