"""The top level of each API's request: the fields that decide ids, and those that a reply repeats.

Any other field is skipped, and never built. Fields that can hold many values stay `Raw`, for
large_fields.py to parse within the limits, off the event loop.
"""

import re
from collections.abc import Callable, Hashable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from tokend.errors import BadField, InvalidInput
from tokend.text.model import Model
from tokend.text.prompts.apis.large_fields import ABSENT, is_set
from tokend.text.prompts.json_input import decode_json
from tokend.text.prompts.renderer import Renderer
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.refusals import FieldNeedsEngine
from tokend.text.tasks import EncodeOptions

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Label = Annotated[str, Meta(max_length=1024)]
_FIELD_IN_ERROR = re.compile(r"(?:at `\$\.|required field `)(\w+)")
# vLLM's routes that only count take twice the context length, or this much if that is more.
_ALWAYS_COUNTED = 131_072
# By add_special_tokens: the usual options, which a backend meets by itself.
_PLAIN = {add: EncodeOptions(add) for add in (False, True)}


class Addressed(Struct, gc=False):
    model: str | None = None
    # tokend's own, as in gRPC.
    fingerprint: str = ""


class Detokenize(Addressed, gc=False):
    tokens: Raw = ABSENT


class Body(Addressed, gc=False):
    # tokend's own, as in gRPC.
    escape_content: bool | None = None
    fit_tokens: Annotated[int, Meta(ge=0)] | None = None
    # Only to be repeated in the reply.
    request_id: _Label | None = None
    cache_salt: _Label | None = None
    stream: bool | None = None
    priority: int | None = None

    def options(self, model: Model, renderer: Renderer) -> EncodeOptions:
        """Raises RequestError if the top level alone shows that the request cannot be served."""
        raise NotImplementedError


class Request(Struct, gc=False):
    """A body, and what the transport and the server add. Encoding leaves it as it is."""

    body: Body
    escape_content: bool = False
    return_text: bool = False
    # Who sent it, as the transport tells callers apart. Nothing is reused from one credential for another.
    credential: Hashable = None
    # Its bytes, as they came.
    size: int = 0
    # The reply will hold the ids as JSON.
    wants_json: bool = False
    # How much of the request was taken for images when memory was set aside for it.
    estimated_image_bytes: int = 0


class EncodeChat(Body, gc=False):
    """The gRPC request. A message, or any of the other three values, is JSON if it is `bytes`."""

    messages: list[Any] = []
    tools: Any = None
    template_args: Any = None
    mm_processor_kwargs: Any = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class _Truncatable(Body, gc=False):
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    return_token_offsets: bool | None = None
    max_tokens: int | None = None

    def _options(self, model: Model, add_special_tokens: bool, output_tokens: int) -> EncodeOptions:
        """`output_tokens` is the room that the prompt has to leave in the context."""
        keep, side = self.truncate_prompt_tokens, self.truncation_side
        if self.add_special_tokens is not None:
            add_special_tokens = self.add_special_tokens
        if keep is None and not (side or self.return_token_offsets or model.render_settings.max_model_len):
            return _PLAIN[add_special_tokens]
        if keep == 0:
            raise BadField("truncate_prompt_tokens", "would leave no ids; make it 1 or more")
        _check_within_context(model, "truncate_prompt_tokens", keep)
        if keep == -1:
            keep = _context_length(model, "truncate_prompt_tokens") - output_tokens
        # Once a side is named, vLLM cuts into the special tokens too if they alone are too many.
        is_slice = side and keep and keep < len(model.prefix_ids) + len(model.suffix_ids)
        return EncodeOptions(
            add_special_tokens,
            max_tokens=keep,
            truncation_side=side or "left",
            truncation="slice" if is_slice else "tokenizer",
            offsets="chars" if self.return_token_offsets else None,
            max_prompt_tokens=_longest_prompt(model, output_tokens),
        )


class Completions(_Truncatable, gc=False):
    suffix: Raw = ABSENT
    prompt_embeds: Raw = ABSENT

    def options(self, model: Model, renderer: Renderer) -> EncodeOptions:
        model.check_engine_tokenizer()
        _refuse_chat_fields(self)
        if isinstance(self, OnePrompt) and not self.prompt:
            raise BadField("prompt", "is empty; send some text")
        if self.suffix or self.prompt_embeds:
            for name in filter(lambda name: is_set(getattr(self, name)), ("suffix", "prompt_embeds")):
                raise FieldNeedsEngine(
                    name, "is not supported, since only the engine knows its ids; send it there"
                )
        _check_within_context(model, "max_tokens", self.max_tokens)
        # A request that only echoes its prompt may fill the context.
        return self._options(model, add_special_tokens=True, output_tokens=int(self.max_tokens != 0))


class OnePrompt(Completions, kw_only=True, gc=False):
    """The usual request, which needs no second look at its JSON."""

    prompt: str


class ManyPrompts(Completions, gc=False):
    """Texts, ids, or lists of ids."""

    prompt: Raw = ABSENT


class _KvTransfer(Struct, gc=False):
    prompt_token_ids: Raw = ABSENT


class ChatCompletions(_Truncatable, gc=False):
    messages: Raw = ABSENT
    tools: Raw = ABSENT
    documents: Raw = ABSENT
    response_format: Raw = ABSENT
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: Effort | None = None
    chat_template: Raw = ABSENT
    chat_template_kwargs: Raw = ABSENT
    mm_processor_kwargs: Raw = ABSENT
    media_io_kwargs: Raw = ABSENT
    kv_transfer_params: _KvTransfer | None = None
    max_completion_tokens: int | None = None

    def options(self, model: Model, renderer: Renderer) -> EncodeOptions:
        renderer.check()
        _refuse_given_ids(self.kv_transfer_params)
        if renderer.overlooks_options:
            self.truncate_prompt_tokens = None
        elif self.max_completion_tokens is None:
            _check_within_context(model, "max_tokens", self.max_tokens)
        else:
            _check_within_context(model, "max_completion_tokens", self.max_completion_tokens)
        return self._options(model, add_special_tokens=False, output_tokens=1)


class Tokenize(ChatCompletions, gc=False):
    """A prompt or a chat, which is never truncated."""

    prompt: str | None = None
    return_token_strs: bool | None = None

    def options(self, model: Model, renderer: Renderer) -> EncodeOptions:
        if is_set(self.messages) == (has_prompt := self.prompt is not None):
            fault = "and messages are both given; send one" if has_prompt else "or messages must be given"
            raise BadField("prompt", fault)
        if has_prompt:
            model.check_engine_tokenizer()
            _refuse_chat_fields(self)
        else:
            renderer.check()
        add_special_tokens = has_prompt if self.add_special_tokens is None else self.add_special_tokens
        return EncodeOptions(
            add_special_tokens,
            return_tokens=bool(self.return_token_strs),
            tokens_as_text=bool(self.return_token_strs and model.tekken),
            max_prompt_tokens=_longest_counted(model),
        )


class _Thinking(Struct, gc=False):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]


class _WithEffort(Struct, gc=False):
    effort: Effort | None = None


class _AnthropicOutput(_WithEffort, gc=False):
    format: Raw = ABSENT


class Messages(Body, gc=False):
    system: Raw = ABSENT
    messages: Raw = ABSENT
    tools: Raw = ABSENT
    thinking: _Thinking | None = None
    output_config: _AnthropicOutput | None = None
    chat_template_kwargs: Raw = ABSENT
    kv_transfer_params: _KvTransfer | None = None
    max_tokens: int | None = None

    def options(self, model: Model, renderer: Renderer) -> EncodeOptions:
        renderer.check()
        _refuse_given_ids(self.kv_transfer_params)
        if not renderer.overlooks_options:
            _check_within_context(model, "max_tokens", self.max_tokens)
        return EncodeOptions(add_special_tokens=False, max_prompt_tokens=_longest_prompt(model))


class CountTokens(Messages, gc=False):
    def options(self, model: Model, renderer: Renderer) -> EncodeOptions:
        renderer.check()
        return EncodeOptions(
            add_special_tokens=False, count_only=True, max_prompt_tokens=_longest_counted(model)
        )


class Responses(Body, gc=False):
    instructions: str | None = None
    input: Raw = ABSENT
    tools: Raw = ABSENT
    reasoning: _WithEffort | None = None
    chat_template_kwargs: Raw = ABSENT
    mm_processor_kwargs: Raw = ABSENT
    media_io_kwargs: Raw = ABSENT
    truncation: Literal["auto", "disabled"] | None = "disabled"
    max_output_tokens: int | None = None
    # Only to be refused.
    previous_response_id: Raw = ABSENT
    previous_input_messages: Raw = ABSENT
    conversation: Raw = ABSENT
    prompt: Raw = ABSENT

    def options(self, model: Model, renderer: Renderer) -> EncodeOptions:
        renderer.check()
        for name in ("previous_response_id", "previous_input_messages", "conversation", "prompt"):
            if is_set(getattr(self, name)):
                raise FieldNeedsEngine(
                    name, "stands for stored state, and tokend has none; put it all in input"
                )
        _check_within_context(model, "max_output_tokens", self.max_output_tokens)
        return EncodeOptions(
            # For this API alone vLLM adds them, even after a template that has written its own BOS.
            add_special_tokens=True,
            max_tokens=None if self.truncation == "disabled" else _context_length(model, "truncation") - 1,
            truncation_side="left",
            max_prompt_tokens=_longest_prompt(model),
        )


def _context_length(model: Model, field: str) -> int:
    if model.max_length is None:
        raise FieldNeedsEngine(
            field,
            "asks to fit the context length, which the model's configs do not state; "
            "start the server with --max-model-len",
        )
    return model.max_length


def _longest_prompt(model: Model, output_tokens: int = 1) -> int | None:
    """vLLM leaves room for one id of output, however many the request asks for."""
    length = model.render_settings.max_model_len
    return None if length is None else length - output_tokens


def _longest_counted(model: Model) -> int | None:
    length = model.render_settings.max_model_len
    return None if length is None else max(2 * length, _ALWAYS_COUNTED)


def _check_within_context(model: Model, field: str, tokens: int | None) -> None:
    length = model.render_settings.max_model_len
    if length is not None and tokens is not None and tokens > length:
        raise BadField(
            field, f"is over the model's maximum context length of {length} (--max-model-len); ask for fewer"
        )


def _refuse_chat_fields(body: Body) -> None:
    if body.fit_tokens is not None:
        raise BadField("fit_tokens", "drops a chat's turns, and a prompt has none; truncate it instead")
    if body.escape_content:
        raise BadField(
            "escape_content",
            "protects a chat's messages, and a prompt has none; to keep special tokens out of a text, "
            "call Encode with split_special_tokens",
        )


def _refuse_given_ids(transfer: _KvTransfer | None) -> None:
    if transfer and is_set(transfer.prompt_token_ids):
        raise FieldNeedsEngine(
            "kv_transfer_params", "cannot hold prompt_token_ids in place of the chat; remove them"
        )


B = TypeVar("B", bound=Addressed, covariant=True)
Parser = Callable[[bytes, RequestLimits], B]


def parser(usual: type[B], otherwise: "Parser[B] | None" = None) -> Parser[B]:
    # Not strict: like vLLM, it takes "true" for true.
    decoder = msgspec.json.Decoder(usual, strict=False)

    def parse(data: bytes, limits: RequestLimits) -> B:
        try:
            return decode_json(decoder, data, "the request", limits.max_json_depth)
        except msgspec.ValidationError as error:
            if otherwise:
                return otherwise(data, limits)
            if field := _FIELD_IN_ERROR.search(str(error)):
                raise BadField(field[1], f"is missing or wrong ({error})") from None
            raise InvalidInput(f"the request must be a JSON object ({error})") from None

    return parse


parse_tokenize = parser(Tokenize)
parse_count_tokens = parser(CountTokens)
parse_detokenize = parser(Detokenize)
# By the name of the API.
PARSERS: dict[str, Parser[Body]] = {
    "chat": parser(ChatCompletions),
    "completions": parser(OnePrompt, otherwise=parser(ManyPrompts)),
    "messages": parser(Messages),
    "responses": parser(Responses),
}
