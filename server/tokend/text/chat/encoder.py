"""Encodes chats: render, escape if asked, take what the history cache has, and encode the rest."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from tokend.errors import InvalidInput
from tokend.text.chat.boundaries import choose_boundary
from tokend.text.chat.escaping import Escaped, Escaper
from tokend.text.chat.history import HistoryCache, Lookup, Shelf, Stretch
from tokend.text.chat.sandbox import BrokenTemplate
from tokend.text.chat.template import ChatTemplate
from tokend.text.engine import pack_ids
from tokend.text.json_input import DEFAULT_JSON_LIMITS, JsonLimits
from tokend.text.model import Model
from tokend.text.tasks import Chat, Encoded, EncodeOptions

logger = logging.getLogger(__name__)

DEFAULT_MAX_RENDER_BYTES = 32 << 20


class _Dialect:
    """A template, and what follows from using it with one model."""

    def __init__(self, model: Model, source: str, json_limits: JsonLimits) -> None:
        self._model = model
        self.template = ChatTemplate(source, model.special_tokens, json_limits)
        self.boundary = choose_boundary(model, self.template)

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self._model, self.template)


@dataclass(slots=True)
class _Job:
    """A rendered chat that waits for the ids of its missing stretches."""

    chat: Chat
    dialect: _Dialect
    prompt: bytes
    escaped: Escaped | None
    # One for each piece. Only escaping makes more than one.
    lookups: list[Lookup]
    is_cached: bool


class ChatEncoder:
    """Thread-safe."""

    def __init__(
        self,
        model: Model,
        cache: HistoryCache,
        max_render_bytes: int = DEFAULT_MAX_RENDER_BYTES,
        json_limits: JsonLimits = DEFAULT_JSON_LIMITS,
    ) -> None:
        self._model = model
        self._cache = cache
        self._shelf: Shelf = {}
        self._max_render_bytes = max_render_bytes
        self._prefix, self._suffix = pack_ids(model.prefix_ids), pack_ids(model.suffix_ids)
        self._dialects: dict[str, _Dialect] = {}
        self._faults: dict[str, str] = {}
        for name in model.chat_templates.keys() & {"default", "tool_use"}:
            try:
                self._dialects[name] = _Dialect(model, model.chat_templates[name], json_limits)
            except BrokenTemplate as error:
                self._faults[name] = f"has a chat template that is not valid Jinja ({error})"
                logger.warning(f"the model {self._faults[name]}", extra={"model": model.name})

    def render(self, chat: Chat) -> str:
        """The prompt. Raises InvalidInput."""
        template = self._dialect_for(chat).template
        return template.render(chat, template.variables(chat), self._max_render_bytes).decode()

    def encode(
        self, chats: Sequence[Chat], options: EncodeOptions, threads: int = 1
    ) -> list[Encoded | InvalidInput]:
        """A bad chat gives an error in its place."""
        jobs = [self._start(chat, options) for chat in chats]
        texts = [
            lookup.stretches[index].text
            for job in jobs
            if isinstance(job, _Job)
            for lookup in job.lookups
            for index in lookup.missing
        ]
        fresh = iter(
            self._model.engine.encode(
                texts,
                add_special_tokens=False,
                split_special_tokens=options.split_special_tokens,
                threads=threads,
            )
        )
        return [self._finish(job, fresh, options) if isinstance(job, _Job) else job for job in jobs]

    def _dialect_for(self, chat: Chat) -> _Dialect:
        names = self._model.chat_templates
        name = "tool_use" if chat.tools is not None and "tool_use" in names else "default"
        if name not in self._dialects:
            absent = (
                f"has no default chat template, only {sorted(names)}" if names else "has no chat template"
            )
            raise InvalidInput(
                f"the model '{self._model.name}' {self._faults.get(name, absent)}; "
                "send text instead, or start the server with --chat-template"
            )
        return self._dialects[name]

    def _start(self, chat: Chat, options: EncodeOptions) -> _Job | InvalidInput:
        try:
            dialect = self._dialect_for(chat)
            variables = dialect.template.variables(chat)
            prompt = dialect.template.render(chat, variables, self._max_render_bytes)
            escaped = dialect.escaper.escape(chat, variables, prompt) if chat.escape_content else None
        except InvalidInput as error:
            return error.with_traceback(None)
        # With special tokens split, the boundary may be no token at all.
        boundary = dialect.boundary if self._cache.max_bytes and not options.split_special_tokens else None
        lookups = [
            self._cache.look_up(self._shelf, piece, boundary) if boundary else _uncached(piece)
            for piece in (escaped.pieces if escaped else [prompt])
        ]
        return _Job(chat, dialect, prompt, escaped, lookups, is_cached=boundary is not None)

    def _finish(
        self, job: _Job, fresh: Iterator[bytes | InvalidInput], options: EncodeOptions
    ) -> Encoded | InvalidInput:
        # Every result is taken, even after an error, since the next job's come after them.
        error, missed = None, 0
        for lookup in job.lookups:
            for index, result in zip(lookup.missing, fresh, strict=False):
                missed += len(lookup.stretches[index].text)
                if isinstance(result, bytes):
                    lookup.ids[index] = result
                else:
                    error = result
            if job.is_cached and not error:
                self._cache.store(self._shelf, lookup)
        ids = error or _joined_ids(job)
        if isinstance(ids, InvalidInput):
            return ids
        if options.add_special_tokens:
            ids = self._prefix + ids + self._suffix
        encoded = self._model.apply_options(job.prompt, ids, options)
        if isinstance(encoded, Encoded):
            if job.chat.return_text:
                encoded.text = job.prompt
            if self._cache.max_bytes:
                encoded.cache_miss_bytes = min(missed, len(job.prompt))
                encoded.cache_hit_bytes = len(job.prompt) - encoded.cache_miss_bytes
        return encoded


def _uncached(text: bytes) -> Lookup:
    return Lookup([Stretch(text)], [b""], missing=[0])


def _joined_ids(job: _Job) -> bytes | InvalidInput:
    pieces = [b"".join(lookup.ids) for lookup in job.lookups]
    if job.escaped is None:
        return pieces[0]
    try:
        return job.dialect.escaper.join(job.escaped, pieces)
    except InvalidInput as error:
        return error.with_traceback(None)
