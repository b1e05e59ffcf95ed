"""One model's engine, as one worker uses it: to answer what tokend cannot, and to check what it can."""

import asyncio
import logging
import random
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from typing import TYPE_CHECKING, TypeVar

import msgspec
from msgspec import Raw, Struct

from tokend.errors import EngineUnavailable, Unimplemented
from tokend.scheduling.call import Call
from tokend.scheduling.service import Service
from tokend.text.backends.interface import pack_ids
from tokend.text.prompts.apis.requests import Addressed, Body, Completions, Messages
from tokend.text.spec import Json
from tokend.text.tasks import Encoded, ImageSpan
from tokend.upstream.comparison import differences
from tokend.upstream.distrust import MOST_CHECKED_BYTES, Sample
from tokend.upstream.engine_profile import Link
from tokend.upstream.engine_reply import EngineRefusal

if TYPE_CHECKING:
    from tokend.upstream.engine_client import EngineClient

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_CHECKS = 3
# A check that would be one more is skipped.
_CHECKS_AT_ONCE = 4
_PASSED_ON = (b"x-request-id", b"traceparent", b"tracestate")
_HEADER_VALUE = re.compile(rb"[ -~]{1,512}")
# A check must not make the engine fetch anything.
_MEDIA_URL = re.compile(rb'"(?:url|image_url)"\s*:\s*"(?!data:)')
_REFUSALS = (400, 404, 422)
_UNSET = (Raw(), Raw(b"null"), Raw(b"{}"))


class _Placeholder(Struct):
    offset: int
    length: int


class _Features(Struct):
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[_Placeholder]]


class _EnginePrompt(Struct):
    token_ids: list[int]
    token_offsets: list[tuple[int, int]] | None = None
    features: _Features | None = None


class Forwarder:
    def __init__(self, link: Link, client: "EngineClient", service: Service, model: str) -> None:
        self._link, self._client, self._model = link, client, model
        self._row, self._escapes = service.worker_table.own_row(service.worker), service.escape_content
        settings, forwarding = link.settings, link.address.forwarding
        self._names = settings.names if settings else ()
        self._sensitive = settings.sensitive_bodies() if settings else None
        self._takes_mm_kwargs = settings is not None and settings.takes_mm_kwargs
        self._rate, self._room = forwarding.upstream_check_rate, forwarding.upstream_calls
        self._calls = Counter[Hashable]()
        self._checked = Counter[Hashable]()
        self._checks: set[asyncio.Task[None]] = set()
        self._local, self._forwarded, self._compared, self._mismatched, self._refused = (
            service.metrics.upstream_requests.series(service.worker, model, outcome)
            for outcome in ("local", "forwarded", "checked", "mismatched", "refused")
        )

    def is_only_local(self, body: Addressed) -> bool:
        """The engine would overlook tokend's own fields, and a pin asks for the answer of tokend's files."""
        if body.fingerprint:
            return True
        if not isinstance(body, Body):
            return False
        is_chat = not isinstance(body, Completions) and getattr(body, "prompt", None).__class__ is not str
        escapes = self._escapes and is_chat if body.escape_content is None else body.escape_content
        return escapes or body.fit_tokens is not None

    async def answer(
        self,
        body: Addressed,
        data: bytes,
        local: Callable[[], Awaitable[T]],
        remote: Callable[[], Awaitable[T]] | None,
    ) -> tuple[T, bool]:
        """tokend's answer where it is exact, or else the engine's; and whether it is tokend's."""
        try:
            if self._link.difference or self._link.distrust or self._is_sensitive(body, data):
                raise Unimplemented(
                    f"only the engine can answer this for '{self._model}' now, and it has neither tokend's "
                    "own fields and options nor its fingerprint; send the request without them"
                )
            result = await local()
        except Unimplemented:
            if remote is None:
                raise
        else:
            self._local.add()
            return result, True
        return await remote(), False

    def _is_sensitive(self, body: Addressed, data: bytes) -> bool:
        if not self._takes_mm_kwargs:
            for name in ("mm_processor_kwargs", "media_io_kwargs"):
                if (field := getattr(body, name, None)) and field not in _UNSET:
                    return True
        return self._sensitive is not None and self._sensitive.search(data) is not None

    def for_engine(self, data: bytes, body: Addressed) -> bytes:
        """The request, for a model that the engine knows. Anthropic's API must name one."""
        if body.model in self._names or not (body.model or isinstance(body, Messages)):
            return data
        return _with_fields(data, {"model": self._name(body.model)})

    def for_ids(self, data: bytes, model: str | None, api: str) -> bytes:
        """The request as the render route of its API takes it, where only ids are wanted."""
        fields: Json = {"mm_payload": "none", "model": self._name(model)}
        if api == "messages" and self._link.settings:
            fields["max_tokens"] = self._link.settings.max_model_len
        return _with_fields(data, fields)

    def _name(self, model: str | None) -> str | None:
        return model if model in self._names else next(iter(self._names), None)

    async def post(self, call: Call, path: str, data: bytes | None) -> bytes:
        """Raises EngineRefusal or EngineUnavailable. One caller never holds more calls than it leaves."""
        if self._link.settings is None:
            raise EngineUnavailable("tokend has not yet learnt the engine's settings; try again soon")
        caller = call.caller.key
        if self._calls[caller] >= self._room:
            raise EngineUnavailable("too many requests are waiting for the engine (--upstream-calls)")
        headers = {
            name.decode(): value.decode()
            for name in _PASSED_ON
            if _HEADER_VALUE.fullmatch(value := call.headers.get(name, b""))
        }
        self._forwarded.add()
        self._calls[caller] += 1
        self._room -= 1
        try:
            # aiohttp's timeouts need a task, and a call is not one.
            reply = await asyncio.create_task(self._client.call(path, data, headers, call.hold))
        finally:
            self._room += 1
            self._calls[caller] -= 1
            if not self._calls[caller]:
                del self._calls[caller]
        if reply.status != 200:
            raise EngineRefusal(reply)
        return reply.body

    async def prompts(self, call: Call, path: str, data: bytes) -> list[Encoded]:
        reply = await self.post(call, path, data)
        try:
            prompts = msgspec.json.decode(reply, type=_EnginePrompt | list[_EnginePrompt])
            return list(map(_encoded, prompts if isinstance(prompts, list) else [prompts]))
        except (ValueError, OverflowError, LookupError):
            raise EngineUnavailable("the engine's reply is no render reply; check --upstream") from None

    def wants_check(self, kind: Hashable, body: Addressed) -> bool:
        """The first few of each kind, and then a random share."""
        if not self._rate or len(self._checks) >= _CHECKS_AT_ONCE:
            return False
        kind = kind, bool(getattr(body, "tools", None))
        if self._checked[kind] < _FIRST_CHECKS:
            self._checked[kind] += 1
            return True
        return random.random() < self._rate

    def check(self, sample: Sample) -> None:
        """Returns at once."""
        if len(sample.request) + len(sample.reply) <= MOST_CHECKED_BYTES and not _MEDIA_URL.search(
            sample.request
        ):
            self._checks.add(task := asyncio.create_task(self._check(sample)))
            task.add_done_callback(self._checks.discard)

    async def _check(self, sample: Sample) -> None:
        try:
            reply = await self._client.call(sample.path, sample.request)
        except EngineUnavailable:
            return
        if reply.status != 200:
            # No ids are wrong. If this counted as a mismatch, one faulty caller would slow all the others.
            if reply.status in _REFUSALS:
                self._refused.add()
                about = {"model": self._model, "path": sample.path, "status": reply.status}
                logger.warning("the engine refuses a request that tokend answered", extra=about)
            return
        if places := differences(sample, reply.body):
            self._link.distrust.add_mismatch(self._row, sample)
            self._mismatched.add()
            logger.error(
                "the engine's answer differs from tokend's, so this model's bodies are forwarded",
                extra={"model": self._model, "path": sample.path, "differences": places},
            )
        self._compared.add()


def _with_fields(data: bytes, fields: Json) -> bytes:
    """Of a repeated key the last counts, so the object need not be parsed."""
    return b",".join((memoryview(data)[: data.rindex(b"}")], msgspec.json.encode(fields)[1:]))


def _encoded(prompt: _EnginePrompt) -> Encoded:
    encoded = Encoded(pack_ids(prompt.token_ids), len(prompt.token_ids))
    encoded.offsets = pack_ids([edge for span in prompt.token_offsets or () for edge in span])
    if features := prompt.features:
        spans = [
            ImageSpan(place.offset, place.length, digest, None)
            for modality, places in features.mm_placeholders.items()
            for place, digest in zip(places, features.mm_hashes[modality], strict=True)
        ]
        encoded.images = sorted(spans, key=lambda span: span.offset)
    return encoded
