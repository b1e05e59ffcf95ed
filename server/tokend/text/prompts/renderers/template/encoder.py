"""Encodes chats: render, escape if asked, and encode."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import Raw

from tokend.errors import InvalidInput, checked
from tokend.text.backends.interface import pack_ids
from tokend.text.model import Model
from tokend.text.prompts.fit import fit_chat
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.images.estimate import NO_IMAGES, Estimate, check_estimate, scan
from tokend.text.prompts.images.limits import DEFAULT_IMAGE_LIMITS, ImageLimits
from tokend.text.prompts.json_input import DEFAULT_JSON_LIMITS, JsonLimits
from tokend.text.prompts.renderers.template.escaping.escaper import Escaped, Escaper
from tokend.text.prompts.renderers.template.jinja.sandbox import BrokenTemplate
from tokend.text.prompts.renderers.template.template import ChatTemplate, choose_template
from tokend.text.spec import Json
from tokend.text.tasks import Chat, Encoded, EncodeOptions

logger = logging.getLogger(__name__)

DEFAULT_MAX_RENDER_BYTES = 32 << 20
# Peak bytes, as loadtest/request_memory.py measures them. One emoji makes a string four bytes a character,
# and a template copies it several times. A JSON value can be three bytes of a request, and become a dict.
_COST_PER_BYTE = 24
_COST_PER_JSON_VALUE = 304


class _ModelTemplate:
    """A template, and what follows from using it with one model."""

    def __init__(self, model: Model, source: str, json_limits: JsonLimits) -> None:
        self._model = model
        self.jinja = ChatTemplate(source, model.special_tokens, json_limits)

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self._model, self.jinja)


@dataclass(slots=True)
class _Job:
    """A rendered chat that waits for its ids."""

    chat: Chat
    template: _ModelTemplate
    prompt: bytes
    escaped: Escaped | None
    images: ChatImages

    @property
    def pieces(self) -> Sequence[bytes]:
        return self.escaped.pieces if self.escaped else [self.prompt]


class ChatEncoder:
    """Thread-safe."""

    def __init__(
        self,
        model: Model,
        max_render_bytes: int = DEFAULT_MAX_RENDER_BYTES,
        json_limits: JsonLimits = DEFAULT_JSON_LIMITS,
        image_limits: ImageLimits = DEFAULT_IMAGE_LIMITS,
    ) -> None:
        self._model = model
        self._max_render_bytes = max_render_bytes
        self._image_limits = image_limits
        self._max_json_values = json_limits.values
        self._prefix, self._suffix = pack_ids(model.prefix_ids), pack_ids(model.suffix_ids)
        self._templates: dict[str, _ModelTemplate] = {}
        self._template_errors: dict[str, str] = {}
        for name in model.chat_templates.keys() & {"default", "tool_use"}:
            try:
                template = _ModelTemplate(model, model.chat_templates[name], json_limits)
            except BrokenTemplate as error:
                fault = f"is not valid Jinja ({error})"
            else:
                if not template.jinja.drops_user_text(has_tools=name == "tool_use"):
                    self._templates[name] = template
                    continue
                fault = "leaves out the user's text, as an empty or cut-off file does"
            self._template_errors[name] = f"has a chat template that {fault}"
            logger.warning(f"the model {self._template_errors[name]}", extra={"model": model.name})

    def render(self, chat: Chat) -> str:
        """The prompt. Raises InvalidInput."""
        template = self.template(chat.tools is not None)
        return template.render(
            chat, template.variables(chat, self._images_of(chat)), self._max_render_bytes
        ).decode()

    def memory_to_encode(self, size: int, options: EncodeOptions) -> int:
        """Peak bytes from parsing to the reply, for a request of this size that the template writes once."""
        values = min(size // 3, self._max_json_values)
        # `tojson` puts a space after each separator.
        prompt = min(size + 2 * values, self._max_render_bytes)
        return (
            _COST_PER_BYTE * size
            + _COST_PER_JSON_VALUE * values
            + self._model.memory_to_encode(prompt, options)
        )

    def encode(
        self, chats: Sequence[Chat], options: EncodeOptions, threads: int = 1
    ) -> list[Encoded | InvalidInput]:
        """A bad chat gives an error in its place."""
        plain = iter(self._encode([chat for chat in chats if chat.fit_tokens is None], options, threads))
        return [
            next(plain) if chat.fit_tokens is None else self._fit(chat, chat.fit_tokens, options, threads)
            for chat in chats
        ]

    def _fit(self, chat: Chat, limit: int, options: EncodeOptions, threads: int) -> Encoded | InvalidInput:
        try:
            return fit_chat(
                lambda one, how: checked(self._encode([one], how, threads)[0]), chat, limit, options
            )
        except InvalidInput as error:
            return error.with_traceback(None)

    def _encode(
        self, chats: Sequence[Chat], options: EncodeOptions, threads: int
    ) -> list[Encoded | InvalidInput]:
        jobs = [self._start(chat) for chat in chats]
        texts = [piece for job in jobs if isinstance(job, _Job) for piece in job.pieces]
        fresh = iter(
            self._model.backend.encode(
                texts,
                add_special_tokens=False,
                split_special_tokens=options.split_special_tokens,
                threads=threads,
            )
        )
        return [self._finish(job, fresh, options) if isinstance(job, _Job) else job for job in jobs]

    def new_images(self, kwargs: Json | None, media_kwargs: Json | None = None) -> ChatImages:
        return ChatImages(self._model, self._image_limits, kwargs, media_kwargs)

    def estimate_images(self, json: bytes | Raw, has_kwargs: bool) -> Estimate:
        """`json` holds a request's messages. Processor kwargs can make an image any number of ids."""
        family, limit = self._model.image_family, self._image_limits.tokens
        if isinstance(family, str):
            return NO_IMAGES
        inline_bytes, parts = scan(json)
        return Estimate(inline_bytes, min(limit, parts * (limit if has_kwargs else family.highest_count)))

    def template(self, has_tools: bool) -> ChatTemplate:
        """Raises InvalidInput if the model has none."""
        return self._template_for(has_tools).jinja

    def _template_for(self, has_tools: bool) -> _ModelTemplate:
        names = self._model.chat_templates
        name = choose_template(names, has_tools)
        if name not in self._templates:
            absent = (
                f"has no default chat template, only {sorted(names)}" if names else "has no chat template"
            )
            raise InvalidInput(
                f"the model '{self._model.name}' {self._template_errors.get(name, absent)}; "
                "send text instead, or start the server with --chat-template"
            )
        return self._templates[name]

    def _images_of(self, chat: Chat) -> ChatImages:
        return self.new_images(chat.mm_processor_kwargs) if chat.images is None else chat.images

    def _start(self, chat: Chat) -> _Job | InvalidInput:
        try:
            template = self._template_for(chat.tools is not None)
            variables = template.jinja.variables(chat, images := self._images_of(chat))
            check_estimate(chat.estimated_image_bytes, images.inline_bytes)
            prompt = template.jinja.render(chat, variables, self._max_render_bytes)
            escaped = template.escaper.escape(chat, variables, prompt) if chat.escape_content else None
        except InvalidInput as error:
            return error.with_traceback(None)
        return _Job(chat, template, prompt, escaped, images)

    def _finish(
        self, job: _Job, fresh: Iterator[bytes | InvalidInput], options: EncodeOptions
    ) -> Encoded | InvalidInput:
        # Every result is taken, even after an error, since the next job's come after them.
        results = [next(fresh) for _ in job.pieces]
        try:
            pieces = [checked(result) for result in results]
            ids = job.template.escaper.join(job.escaped, pieces) if job.escaped else pieces[0]
        except InvalidInput as error:
            return error.with_traceback(None)
        if options.add_special_tokens:
            ids = self._prefix + ids + self._suffix
        if job.images:
            encoded = job.images.apply_options(job.prompt, ids, options, like_vllm=job.chat.is_prepared)
        else:
            encoded = self._model.apply_options(job.prompt, ids, options)
        if isinstance(encoded, Encoded):
            encoded.text, encoded.text_bytes = job.prompt if job.chat.return_text else b"", len(job.prompt)
        return encoded
