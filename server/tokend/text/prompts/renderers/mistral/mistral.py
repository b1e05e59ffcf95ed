"""Hands a chat to Mistral's library, after the checks and changes that vLLM makes."""

from typing import TYPE_CHECKING, Any

from tokend.errors import BadField, InvalidInput, Unimplemented
from tokend.text.model import Model
from tokend.text.prompts.apis.large_fields import parse_field
from tokend.text.prompts.budget import Budget
from tokend.text.prompts.chat import Chat
from tokend.text.prompts.images.chat_images import ChatImages
from tokend.text.prompts.images.parts import is_image
from tokend.text.prompts.json_input import ArgumentsParser
from tokend.text.prompts.json_output import dumps
from tokend.text.prompts.renderer import RenderedPrompt
from tokend.text.prompts.renderers.mistral.bounds import check_json_size, check_parts, check_schemas
from tokend.text.prompts.renderers.own_code import OwnCodeRenderer
from tokend.text.prompts.renderers.validation_faults import refuse_counted_calls, refuse_empty_lists
from tokend.text.prompts.renderers.vllm_messages import with_parsed_arguments
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.spec import TEKKEN, Json

if TYPE_CHECKING:
    from tokend.text.prompts.renderers.mistral.instruct import Instruct

# vLLM keeps the end of a longer one.
_CALL_ID_LENGTH = 9
# The library cannot be interrupted, so only a chat this short is laid out on the event loop.
_MOST_MESSAGES_ON_LOOP = 8


class MistralRenderer(OwnCodeRenderer):
    def __init__(self, model: Model, limits: RequestLimits) -> None:
        self._spellings = {token.id: token.content.encode() for token in model.added_tokens}
        self._instruct = _load(model)
        self._version = int(model.tekken.version[1:]) if model.tekken else 0
        super().__init__(model, limits)

    def check(self) -> None:
        self._library()

    def write(self, chat: Chat, images: ChatImages, budget: Budget) -> RenderedPrompt:
        library, fields = self._library(), self._fields(chat)
        if chat.tools or fields or len(chat.messages) > _MOST_MESSAGES_ON_LOOP:
            budget.check_time()
        is_completion = chat.api in ("chat", "messages")
        if is_completion and chat.has_template_args:
            raise BadField("chat_template_kwargs", "are refused by vLLM for Mistral; leave them out")
        if chat.add_generation_prompt and chat.messages[-1]["role"] == "assistant":
            raise InvalidInput(
                "Mistral cannot answer its own message; end with another, or continue that one"
            )
        refuse_counted_calls(chat)
        if self._version >= 11:
            refuse_empty_lists(chat)
        check_parts(chat.messages)
        check_schemas(chat.tools, "tools")
        parser = ArgumentsParser(self.limits)
        messages = [self._message(message, is_completion, parser) for message in chat.messages]
        pieces = library.pieces(messages, chat.tools, chat.continue_final_message, fields)
        text = b"".join([piece if isinstance(piece, bytes) else self._spellings[piece] for piece in pieces])
        budget.check_size(len(text))
        return RenderedPrompt(text, pieces)

    def _library(self) -> "Instruct":
        if isinstance(self._instruct, str):
            raise Unimplemented(
                f"vLLM renders chats for the model '{self.model.name}' with Mistral's code "
                f"(--tokenizer-mode mistral), {self._instruct}"
            )
        return self._instruct

    def _fields(self, chat: Chat) -> Json:
        """From version 15 on, the effort and the format of the answer are part of the prompt."""
        fields = dict(chat.template_args)
        if chat.response_format is not None:
            given = parse_field(chat.response_format, "response_format", Json | None, self.limits) or {}
            if answer := _response_format(given, chat.api):
                fields["response_format"] = answer
        check_schemas(fields.get("response_format"), "a response_format")
        return fields

    def _message(self, given: Json, is_completion: bool, parser: ArgumentsParser) -> Json:
        message = dict(given)
        if isinstance(content := message.get("content"), list):
            message["content"] = content = [part for part in content if _is_read(part)]
        if is_completion:
            message.pop("reasoning_content", None)
        if message["role"] == "tool":
            if is_completion and "tool_call_id" in message:
                message["tool_call_id"] = _shortened(message["tool_call_id"])
            # Later versions take a result for text, and do not parse it.
            if self._version < 7:
                texts = [part.get("text") for part in content] if isinstance(content, list) else [content]
                check_json_size(sum(len(text) for text in texts if isinstance(text, str)), "a tool's result")
        elif message["role"] == "assistant" and message.get("tool_calls"):
            calls = with_parsed_arguments(message["tool_calls"], parser)
            message["tool_calls"] = [_call(call, is_completion) for call in calls]
        return message


def _load(model: Model) -> "Instruct | str":
    """Or why chats are refused."""
    if model.tekken is None:
        return f"which tokend has only for a {TEKKEN}; serve that file, or send this to the engine"
    try:
        # Imported here, since it is slow and optional.
        from tokend.text.prompts.renderers.mistral.instruct import Instruct
    except ImportError:
        return "which is not installed; run: pip install 'tokend[mistral]'"
    try:
        return Instruct(
            model.tekken, [token.content for token in sorted(model.added_tokens, key=lambda t: t.id)]
        )
    except ValueError as error:
        return f"which tokend cannot run with this {TEKKEN} ({str(error)[:200]}); send this to the engine"


def _is_read(part: Any) -> bool:
    """The library would fetch an image's URL, so it gets nothing but text."""
    kind = part.get("type") if isinstance(part, dict) else "string"
    if isinstance(part, dict) and (is_image(part) or "audio" in str(kind)):
        raise Unimplemented("tokend cannot encode Mistral's images or audio; send this chat to the engine")
    if kind and kind not in ("text", "thinking"):
        raise InvalidInput(
            f"Mistral takes no part of the type {str(kind)[:40]!r}; send text parts or a string"
        )
    return bool(kind)


def _call(call: Json, is_completion: bool) -> Json:
    if not isinstance(function := call.get("function"), dict):
        return call
    check_json_size(len(arguments := dumps(function["arguments"])), "a tool call's arguments")
    call = call | {"function": function | {"arguments": arguments}}
    return call | {"id": _shortened(call.get("id"))} if is_completion else call


def _shortened(call_id: Any) -> Any:
    return call_id[-_CALL_ID_LENGTH:] if isinstance(call_id, str) else call_id


def _response_format(given: Json, api: str) -> Json | None:
    if api == "messages":
        named = {"name": "json_schema", "schema": given.get("schema")}
        return {"type": "json_schema", "json_schema": named} if named["schema"] else None
    schema = given.get("json_schema")
    if isinstance(schema, dict) and schema.get("schema") is not None:
        known = {key: schema.get(key) for key in ("name", "description", "schema", "strict")}
        return {"type": given.get("type"), "json_schema": {k: v for k, v in known.items() if v is not None}}
    return {"type": "json_object"} if given.get("type") == "json_object" else None
