"""The one way from a request to its ids: read, render, escape if asked, encode, expand images, truncate."""

from collections.abc import Sequence
from functools import cache, partial
from time import monotonic

from msgspec import Raw, structs

from tokend.errors import RequestError, TooSlow, Unimplemented, checked
from tokend.text.backends.interface import pack_ids
from tokend.text.model import Model
from tokend.text.prompts.apis.anthropic import read_messages
from tokend.text.prompts.apis.completions import encode_prompts
from tokend.text.prompts.apis.encode_chat import parsed_field, read_encode_chat
from tokend.text.prompts.apis.large_fields import is_set, read_object
from tokend.text.prompts.apis.openai_chat import read_chat
from tokend.text.prompts.apis.requests import (
    Body,
    ChatCompletions,
    EncodeChat,
    ManyPrompts,
    Messages,
    Request,
    Responses,
)
from tokend.text.prompts.apis.responses import read_responses
from tokend.text.prompts.budget import Budget, LoopBudget
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.escaping.escaper import Escaper
from tokend.text.prompts.fit import fit_request
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.images.estimate import NO_IMAGES, Estimate, check_estimate, scan
from tokend.text.prompts.renderer import RenderedPrompt
from tokend.text.prompts.renderers.table import renderer_for
from tokend.text.prompts.renderers.template.like_transformers import TemplateRenderer
from tokend.text.prompts.request_limits import DEFAULT_LIMITS, RequestLimits
from tokend.text.prompts.reuse.chat_cache import ChatCache
from tokend.text.prompts.reuse.memo import NO_MEMO, Memo
from tokend.text.prompts.reuse.prompt_ids import PromptIds
from tokend.text.tasks import Encoded, EncodeOptions

# A list is for a Completions request with a list of prompts.
Rendered = Encoded | list[Encoded] | RequestError

# Peak bytes, as loadtest/request_memory.py measures them. One emoji makes a string four bytes a character,
# and a template copies it several times. A JSON value can be three bytes of a request, and become a dict.
_COST_PER_BYTE = 24
_COST_PER_JSON_VALUE = 304
# What one call may take of the event loop, and the longest prompt that the kernel encodes there.
_LOOP_SECONDS = 0.002
_LOOP_PROMPT_BYTES = 64 << 10
# Keeping a smaller request would cost about as much as doing it again.
LEAST_REUSED_BYTES = 8 << 10


class ChatEncoder:
    """Thread-safe."""

    def __init__(
        self, model: Model, limits: RequestLimits = DEFAULT_LIMITS, chats: ChatCache | None = None
    ) -> None:
        self._model, self._limits, self._chats, self._ids = (
            model,
            limits,
            chats or ChatCache(0),
            PromptIds(model),
        )
        # EncodeChat stands for `apply_chat_template`, whichever way vLLM renders the model.
        self.templates, self.renderer = TemplateRenderer(model, limits), renderer_for(model)(model, limits)
        self._prefix, self._suffix = pack_ids(model.prefix_ids), pack_ids(model.suffix_ids)
        self._escaper = cache(partial(Escaper, model))
        self._loop_bytes = min(limits.max_render_bytes, int(_LOOP_PROMPT_BYTES / model.backend.cost_per_byte))

    def options(self, body: Body) -> EncodeOptions:
        """Raises RequestError if the body's top level shows that it cannot be served."""
        return body.options(self._model, self.renderer)

    def encode(self, requests: Sequence[Request], options: EncodeOptions, threads: int = 1) -> list[Rendered]:
        """With no `threads`, it is on the event loop, and raises TooSlow unless the work is brief."""
        deadline = 0.0 if threads else monotonic() + _LOOP_SECONDS
        results: list[Rendered] = []
        for request in requests:
            body = request.body
            if deadline and (
                request.escape_content
                or request.estimated_image_bytes
                or body.fit_tokens is not None
                or options.offsets
                or options.return_tokens
                or (results and monotonic() > deadline)
            ):
                raise TooSlow
            try:
                if isinstance(body, ManyPrompts):
                    results.append(
                        encode_prompts(body.prompt, self._model, options, self._limits, threads or 1)
                    )
                elif body.fit_tokens is None:
                    results.append(self._encode(request, options, threads or 1, deadline))
                else:
                    results.append(self._fit(request, body.fit_tokens, options, threads))
            except RequestError as error:
                # Its frames would keep the parsed body alive.
                error.__context__ = None
                results.append(error.with_traceback(None))
        return results

    def render(self, body: Body) -> str:
        """The prompt alone. Raises RequestError."""
        images = ChatImages(self._model, self._limits)
        return self._render(body, images, Budget(self._limits.max_render_bytes), NO_MEMO)[1].text.decode()

    def memory_to_encode(self, size: int, options: EncodeOptions) -> int:
        """Peak bytes from parsing to the reply, for a request of this size that is rendered once."""
        values = min(size // 3, self._limits.max_json_values)
        # `tojson` puts a space after each separator.
        prompt = min(size + 2 * values, self._limits.max_render_bytes)
        return (
            _COST_PER_BYTE * size
            + _COST_PER_JSON_VALUE * values
            + self._model.memory_to_encode(prompt, options)
        )

    def estimate_images(self, body: Body, data: bytes = b"") -> Estimate:
        """`data` is what an EncodeChat was read from. Processor kwargs can make an image any size."""
        family, limit = self._model.image_family, self._limits.max_image_tokens
        if isinstance(family, str) or isinstance(body, ManyPrompts):
            return NO_IMAGES
        inline_bytes, parts = scan(
            data or getattr(body, "input" if isinstance(body, Responses) else "messages")
        )
        kwargs = getattr(body, "mm_processor_kwargs", None)
        has_kwargs = is_set(kwargs) if isinstance(kwargs, Raw) else kwargs not in (None, b"", b"{}", b"null")
        return Estimate(inline_bytes, min(limit, parts * (limit if has_kwargs else family.highest_count)))

    def _fit(self, request: Request, limit: int, options: EncodeOptions, threads: int) -> Encoded:
        # Only the chat that is kept has to be within the context.
        unlimited = structs.replace(options, max_prompt_tokens=None)
        encode = partial(self._encode, threads=threads, shared=Budget(0))
        fitted = fit_request(encode, request, limit, unlimited, self._limits)
        self._model.check_length(fitted, options)
        return fitted

    def _encode(
        self,
        request: Request,
        options: EncodeOptions,
        threads: int,
        deadline: float = 0,
        shared: Budget | None = None,
    ) -> Encoded:
        """`deadline` is for the event loop. Renders with one `shared` budget have its time between them."""
        body, images, visit, memo = request.body, ChatImages(self._model, self._limits), None, NO_MEMO
        if deadline:
            budget: Budget = LoopBudget(self._loop_bytes, deadline)
        else:
            budget = Budget(self._limits.max_render_bytes, shared.seconds_left() if shared else None)
            if LEAST_REUSED_BYTES <= request.size <= self._chats.largest_request:
                visit = self._chats.visit(id(self), request.credential, body.cache_salt)
                memo = visit.memo()
        chat, prompt = self._render(body, images, budget, memo)
        if prompt.pieces is not None or not prompt.takes_special_tokens:
            options = structs.replace(options, add_special_tokens=False)
        if prompt.pieces is None:
            if request.estimated_image_bytes:
                check_estimate(request.estimated_image_bytes, images.inline_bytes)
            own_ids, json = self._ids_of_text(prompt, request, options.split_special_tokens, memo, threads)
            ids = self._prefix + own_ids + self._suffix if options.add_special_tokens else own_ids
        else:
            own_ids, json = self._ids.of_pieces(
                prompt.pieces, len(prompt.text), memo, request.wants_json, threads
            )
            ids = own_ids
        if visit:
            visit.store(memo)
        if not images.found:
            encoded = checked(self._model.apply_options(prompt.text, ids, options))
        elif deadline:
            raise TooSlow
        else:
            encoded = images.apply_options(
                prompt.text, ids, _with_images(body, options), type(body) is not EncodeChat
            )
        encoded.text, encoded.text_bytes = prompt.text if request.return_text else b"", len(prompt.text)
        encoded.chat, chat.memo = chat, NO_MEMO
        if json and encoded.ids is own_ids:
            encoded.ids_json = json
        return encoded

    def _render(
        self, body: Body, images: ChatImages, budget: Budget, memo: Memo
    ) -> tuple[Chat, RenderedPrompt]:
        if not isinstance(body, EncodeChat):
            chat = self._read(body, images, memo)
            chat.memo = memo
            return chat, self.renderer.render(chat, images, budget)
        limits = self._limits
        images.kwargs = parsed_field(body.mm_processor_kwargs, "mm_processor_kwargs_json", dict, limits) or {}
        chat = read_encode_chat(body, limits, memo)
        chat.memo = memo
        return chat, self.templates.render(chat, images, budget)

    def _read(self, body: Body, images: ChatImages, memo: Memo) -> Chat:
        renderer, limits = self.renderer, self._limits
        if isinstance(body, Messages):
            return read_messages(body, renderer, memo)
        assert isinstance(body, (ChatCompletions, Responses))
        chat = (
            read_responses(body, renderer, memo)
            if isinstance(body, Responses)
            else read_chat(body, renderer, memo)
        )
        if (body.mm_processor_kwargs or body.media_io_kwargs) and not renderer.overlooks_options:
            images.kwargs = read_object(body.mm_processor_kwargs, "mm_processor_kwargs", limits)
            images.media_kwargs = read_object(body.media_io_kwargs, "media_io_kwargs", limits)
        return chat

    def _ids_of_text(
        self, prompt: RenderedPrompt, request: Request, split: bool, memo: Memo, threads: int
    ) -> tuple[bytes, bytes]:
        """And their JSON, if that comes with them."""
        if not ((escapes := request.escape_content) or prompt.kept_tokens):
            if memo.messages and not split:
                return self._ids.of_text(prompt.text, prompt.own_text, memo, request.wants_json, threads)
            [ids] = self._model.backend.encode(
                [prompt.text], add_special_tokens=False, split_special_tokens=split, threads=threads
            )
            return checked(ids), b""
        if (own_tokens := prompt.own_tokens if escapes else prompt.kept_tokens) is None:
            raise Unimplemented(
                f"content cannot be escaped for '{self._model.name}'; turn content escaping off"
            )
        escaper = self._escaper(prompt.own_text)
        return escaper.encode(prompt.text, own_tokens(escaper), split, threads), b""


def _with_images(body: Body, options: EncodeOptions) -> EncodeOptions:
    """With images, vLLM gives no offsets, and spares no special token once a side is named."""
    if isinstance(body, ChatCompletions):
        if body.return_token_offsets:
            options = structs.replace(options, offsets=None)
        if body.truncation_side:
            options = structs.replace(options, truncation="slice")
    return options
