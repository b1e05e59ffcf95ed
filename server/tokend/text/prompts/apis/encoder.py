"""Encodes whole request bodies: each API's reader, then the model's template or Harmony."""

from collections.abc import Sequence
from functools import partial

from msgspec import structs

from tokend.errors import InvalidInput
from tokend.text.model import Model
from tokend.text.prompts.apis import bodies
from tokend.text.prompts.apis.anthropic import read_messages
from tokend.text.prompts.apis.bodies import Request
from tokend.text.prompts.apis.completions import encode_prompts
from tokend.text.prompts.apis.conversation import Conversation
from tokend.text.prompts.apis.fields import Limits, is_set, parse_field
from tokend.text.prompts.apis.fit import fit_request
from tokend.text.prompts.apis.openai_chat import read_chat
from tokend.text.prompts.apis.responses import as_conversation, read_input
from tokend.text.prompts.apis.templated import TemplateRenderer
from tokend.text.prompts.images.estimate import NO_IMAGES, Estimate
from tokend.text.prompts.json_input import JsonLimits
from tokend.text.prompts.renderers.harmony import turns
from tokend.text.prompts.renderers.harmony.controls import uses_harmony
from tokend.text.prompts.renderers.harmony.encoder import HarmonyEncoder
from tokend.text.prompts.renderers.template import ChatEncoder
from tokend.text.spec import Json
from tokend.text.tasks import Encoded, EncodeOptions

__all__ = ["Request", "RequestEncoder"]

_WITH_MEDIA_KWARGS = (bodies.ChatCompletions, bodies.Responses)


class RequestEncoder:
    """Thread-safe."""

    def __init__(self, model: Model, chats: ChatEncoder, limits: Limits) -> None:
        self._model, self._chats, self._limits = model, chats, limits
        json_limits = JsonLimits(limits.max_json_depth, limits.max_json_values)
        self._template = TemplateRenderer(model, chats, json_limits)
        self._harmony = HarmonyEncoder(model, limits) if uses_harmony(model) else None
        self.uses_tools = self._harmony is not None or self._template.uses_tools()

    def encode(
        self, requests: Sequence[Request], options: EncodeOptions, threads: int = 1
    ) -> list[list[Encoded] | InvalidInput]:
        """For each request, the ids of each of its prompts, or its error."""
        results: list[list[Encoded] | InvalidInput] = []
        for request in requests:
            try:
                results.append(self._encode_or_fit(request, options, threads))
            except InvalidInput as error:
                # Its frames would keep the parsed body alive.
                error.__context__ = None
                results.append(error.with_traceback(None))
        return results

    def estimate_images(self, body: bodies.Body) -> Estimate:
        if isinstance(body, bodies.Messages):
            return self._chats.estimate_images(body.messages, has_kwargs=False)
        if isinstance(body, _WITH_MEDIA_KWARGS):
            messages = body.input if isinstance(body, bodies.Responses) else body.messages
            return self._chats.estimate_images(messages, is_set(body.mm_processor_kwargs))
        return NO_IMAGES

    def _encode_or_fit(self, request: Request, options: EncodeOptions, threads: int) -> list[Encoded]:
        encode = partial(self._encode, threads=threads)
        if (limit := request.body.fit_tokens) is None:
            return encode(request, options)
        # Only the chat that is kept has to be within the context.
        unlimited = structs.replace(options, max_prompt_tokens=None)
        fitted = fit_request(lambda one, how: encode(one, how)[0], request, limit, unlimited, self._limits)
        self._model.check_length(fitted, options)
        return [fitted]

    def _encode(self, request: Request, options: EncodeOptions, threads: int) -> list[Encoded]:
        body, harmony = request.body, self._harmony
        if isinstance(body, bodies.ManyPrompts):
            return encode_prompts(body.prompt, self._model, options, self._limits, threads)
        if harmony:
            if isinstance(body, bodies.Responses):
                dialogue = turns.of_input(read_input(body, self._limits))
            else:
                dialogue = turns.of_conversation(self._read(body), isinstance(body, bodies.Tokenize))
            return [harmony.encode(dialogue, options, request.return_text, threads)]
        conversation = self._read(body)
        if isinstance(body, _WITH_MEDIA_KWARGS):
            for name in ("mm_processor_kwargs", "media_io_kwargs"):
                if field := getattr(body, name):
                    setattr(conversation, name, parse_field(field, name, Json | None, self._limits))
        chat = self._template.chat_of(conversation)
        if chat.images and isinstance(body, bodies.ChatCompletions):
            # With images, vLLM gives no offsets, and spares no special token once a side is named.
            if body.return_token_offsets:
                options = structs.replace(options, offsets=None)
            if body.truncation_side:
                options = structs.replace(options, truncation="slice")
        chat.estimated_image_bytes = request.estimated_image_bytes
        chat.escape_content, chat.return_text = request.escape_content, request.return_text
        return [self._template.encode(chat, options, threads)]

    def _read(self, body: bodies.Body) -> Conversation:
        if isinstance(body, bodies.ChatCompletions):
            return read_chat(body, self._limits, is_harmony=self._harmony is not None)
        if isinstance(body, bodies.Messages):
            # vLLM asks the template about system messages even where Harmony renders the chat.
            lowest_effort = (lambda: "low") if self._harmony else (lambda: self._template.lowest_effort)
            return read_messages(body, self._limits, lambda: self._template.needs_system_first, lowest_effort)
        assert isinstance(body, bodies.Responses)
        return as_conversation(read_input(body, self._limits), self._template.prints_references)
