"""Translates between protobuf messages and the service's own types.

The messages are those of the bytes-typed copy of the proto (see scripts/generate_proto.py), where ids
and texts are bytes.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import TypeVar

from google.protobuf.message import DecodeError, Message
from msgspec import structs

from tokend.errors import InvalidInput, RequestError
from tokend.scheduling.call import Call
from tokend.scheduling.service import ServedModel, Service
from tokend.text.prompts.apis.requests import PARSERS, Body, EncodeChat, Request
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.prompts.json_input import count_values
from tokend.text.tasks import Encoded, EncodeOptions, OffsetUnit
from tokend.transport.rpc.fields import has_more_fields_than
from tokend_client.framing import field_header
from tokend_client.proto import tokenizer_pb2 as contract
from tokend_client.proto import wire_pb2 as wire

M = TypeVar("M", bound=Message)

# A request of more bytes than this is read off the event loop, if that takes a step for each of its items.
LARGE_BYTES = 256 << 10
_FIELDS_PER_ITEM = 8
_IDS_FIELD = wire.EncodeResponse.IDS_FIELD_NUMBER
_TEXT_KEY = field_header(wire.EncodeRequest.TEXT_FIELD_NUMBER, 0)[0]
_MOST_KEPT_BYTES = 256
_OFFSETS_FIELD = wire.EncodeResponse.OFFSETS_FIELD_NUMBER
# Protobuf takes some 60 bytes to hold a token, so they go through it this many at a time.
_TOKENS_AT_ONCE = 8192
_TEXT_DEFAULTS = EncodeOptions()
_CHAT_DEFAULTS = EncodeOptions(add_special_tokens=False)
_OFFSET_UNITS: dict[int, OffsetUnit] = {
    wire.OFFSET_UNIT_BYTES: "bytes",
    wire.OFFSET_UNIT_CHARS: "chars",
    wire.OFFSET_UNIT_UTF16: "utf16",
}
_APIS = {
    wire.API_UNSPECIFIED: "chat",
    wire.API_CHAT: "chat",
    wire.API_COMPLETIONS: "completions",
    wire.API_MESSAGES: "messages",
    wire.API_RESPONSES: "responses",
}


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidInput(
            f"the request is not a valid tokend.v1.{kind.__name__}; "
            "check its type, and that its strings are UTF-8"
        ) from None


def check_item_count(service: Service, data: bytes, limit_name: str, nested: int | None = None) -> None:
    """A rough check before parsing. The exact one comes after."""
    fields = _FIELDS_PER_ITEM * getattr(service.limits, limit_name)
    if has_more_fields_than(fields, data, nested):
        service.limits.check(limit_name, fields, "a request with more than {} fields")


def parse_with_ids(kind: type[M], data: bytes) -> M:
    """Protobuf also allows ids unpacked, or packed in several runs. The bytes-typed copy would lose those."""
    message = parse(kind, data)
    message.DiscardUnknownFields()
    if message.ByteSize() == len(data):
        return message
    return kind.FromString(parse(getattr(contract, kind.__name__), data).SerializeToString())


def options_of(
    request: wire.EncodeRequest | wire.EncodeBatchRequest | wire.EncodeChatRequest | wire.RenderRequest,
    defaults: EncodeOptions = _TEXT_DEFAULTS,
) -> EncodeOptions:
    if not request.HasField("options"):
        return defaults
    options = request.options
    if (
        options.offsets not in wire.OffsetUnit.values()
        or options.truncation_side not in wire.TruncationSide.values()
    ):
        raise InvalidInput(
            "offsets or truncation_side has a value that this server does not know; upgrade it"
        )
    return EncodeOptions(
        add_special_tokens=flag(options, "add_special_tokens", defaults.add_special_tokens),
        split_special_tokens=options.split_special_tokens,
        max_tokens=options.max_tokens if options.HasField("max_tokens") else None,
        truncation_side="left" if options.truncation_side == wire.TRUNCATION_SIDE_LEFT else "right",
        count_only=options.count_only,
        return_tokens=options.return_tokens,
        offsets=_OFFSET_UNITS.get(options.offsets),
    )


def flag(message: Message, name: str, default: bool) -> bool:
    return bool(getattr(message, name)) if message.HasField(name) else default


def read_text(data: bytes) -> tuple[bytes, str, str, EncodeOptions]:
    """An EncodeRequest's text, model, fingerprint and options.

    The text comes first, and what follows it is the same in most of a caller's requests, so is parsed once.
    """
    if len(data) > 2 and data[0] == _TEXT_KEY and data[1] & data[2] < 0x80:
        start, size = (2, data[1]) if data[1] < 0x80 else (3, data[1] & 0x7F | data[2] << 7)
        if 0 <= len(data) - (end := start + size) <= _MOST_KEPT_BYTES and (rest := _after_text(data[end:])):
            return data[start:end], rest[0], rest[1], rest[2]
    request = parse(wire.EncodeRequest, data)
    return request.text, request.model, request.fingerprint, options_of(request)


@lru_cache(maxsize=256)
def _after_text(data: bytes) -> tuple[str, str, EncodeOptions] | None:
    """None if the text comes again, since the last one counts, even if it is empty."""
    request = parse(wire.EncodeRequest, b"%c\x01?%b" % (_TEXT_KEY, data))
    is_alone = request.text == b"?" and not parse(wire.EncodeRequest, data).text
    return (request.model, request.fingerprint, options_of(request)) if is_alone else None


def read_chat(service: Service, call: Call, data: bytes) -> tuple[ServedModel, Request, EncodeOptions]:
    """On any thread."""
    check_item_count(service, data, "max_chat_messages")
    request = parse(wire.EncodeChatRequest, data)
    served = service.select(call, request.model, request.fingerprint)
    service.check_chat_length(len(request.messages))
    if len(data) > service.limits.max_json_values:
        pieces = [
            *(message.json for message in request.messages),
            request.tools_json,
            request.template_args_json,
            request.mm_processor_kwargs_json,
        ]
        for values in accumulate(chain.from_iterable(map(count_values, pieces))):
            service.limits.check("max_json_values", values, "a chat with {} JSON values or more")
    body = EncodeChat(
        messages=list(map(_message, request.messages)),
        cache_salt=request.cache_salt,
        tools=request.tools_json,
        template_args=request.template_args_json,
        mm_processor_kwargs=request.mm_processor_kwargs_json,
        add_generation_prompt=flag(request, "add_generation_prompt", not request.continue_final_message),
        continue_final_message=request.continue_final_message,
        fit_tokens=request.fit_tokens if request.HasField("fit_tokens") else None,
    )
    escapes = flag(request, "escape_content", service.escape_content)
    return served, Request(body, escapes, request.return_text), options_of(request, _CHAT_DEFAULTS)


def read_body(
    service: Service, call: Call, request: wire.RenderRequest, data: bytes
) -> tuple[ServedModel, Body, EncodeOptions]:
    """`data` is the request's body."""
    if request.api not in _APIS:
        raise InvalidInput("api has a value that this server does not know; upgrade it")
    body = PARSERS[_APIS[request.api]](data, service.limits)
    name = request.model or body.model or request.default_model
    served = service.select(call, name, request.fingerprint)
    if body.fingerprint:
        service.select(call, name, body.fingerprint)
    return served, body, merge_into_body(request, body, served.chats.encoder)


def merge_into_body(request: wire.RenderRequest, body: Body, encoder: ChatEncoder) -> EncodeOptions:
    """What the request sets replaces what its body asks for."""
    if request.HasField("escape_content"):
        body.escape_content = request.escape_content
    if request.HasField("fit_tokens"):
        body.fit_tokens = request.fit_tokens
    of_body = encoder.options(body)
    options = options_of(request, of_body)
    if options is not of_body:
        options = structs.replace(
            options, offsets=options.offsets or of_body.offsets, max_prompt_tokens=of_body.max_prompt_tokens
        )
        if options.max_tokens is None:
            names = ("max_tokens", "truncation_side", "truncation")
            options = structs.replace(options, **{name: getattr(of_body, name) for name in names})
    return options


def _message(message: wire.ChatMessage) -> bytes | dict[str, str]:
    if not (json := message.json):
        return {"role": message.role, "content": message.content}
    if message.role or message.content:
        raise InvalidInput("a message has both json and role or content; put the whole message in json")
    return json


def encoding_reply(encoded: Encoded) -> bytes:
    return b"".join(_encoding_parts(encoded))


def chat_reply(encoded: Encoded) -> bytes:
    parts = field(wire.EncodeChatResponse.ENCODING_FIELD_NUMBER, _encoding_parts(encoded))
    if encoded.text:
        parts += field(wire.EncodeChatResponse.TEXT_FIELD_NUMBER, [encoded.text])
    return b"".join(parts)


def render_reply(prompts: Sequence[Encoded]) -> bytes:
    parts = []
    for prompt in prompts:
        parts += field(wire.RenderResponse.PROMPTS_FIELD_NUMBER, _encoding_parts(prompt))
    if prompts[0].text:
        parts += field(wire.RenderResponse.TEXT_FIELD_NUMBER, [prompts[0].text])
    return b"".join(parts)


def text_reply(text: bytes) -> bytes:
    return b"".join(field(wire.DecodeResponse.TEXT_FIELD_NUMBER, [text])) if text else b""


def batch_reply(results: Sequence[Encoded | bytes | RequestError]) -> bytes:
    """EncodeBatchResponse and DecodeBatchResponse number their fields alike."""
    parts = []
    for result in results:
        if isinstance(result, RequestError):
            outcome = field(wire.EncodeResult.ERROR_FIELD_NUMBER, [error_reply(result).SerializeToString()])
        else:
            value = [result] if isinstance(result, bytes) else _encoding_parts(result)
            outcome = field(wire.EncodeResult.ENCODING_FIELD_NUMBER, value)
        parts += field(wire.EncodeBatchResponse.RESULTS_FIELD_NUMBER, outcome)
    return b"".join(parts)


def field(number: int, parts: list[bytes]) -> list[bytes]:
    """Protobuf would copy a long value with the GIL held, where joining these lets go of it."""
    return [field_header(number, sum(map(len, parts))), *parts]


def _encoding_parts(encoded: Encoded) -> list[bytes]:
    header, counts = _around_ids(len(encoded.ids), encoded.count, encoded.truncated, encoded.dropped_messages)
    parts = [header, encoded.ids, counts]
    if encoded.images:
        images = wire.EncodeResponse()
        for image in encoded.images:
            images.images.add(offset=image.offset, length=image.length, hash=image.hash)
        parts.append(images.SerializeToString())
    if encoded.tokens:
        for start in range(0, len(encoded.tokens), _TOKENS_AT_ONCE):
            some = wire.EncodeResponse(tokens=encoded.tokens[start : start + _TOKENS_AT_ONCE])
            parts.append(some.SerializeToString())
    if encoded.offsets:
        parts += field_header(_OFFSETS_FIELD, len(encoded.offsets)), encoded.offsets
    return parts


@lru_cache(maxsize=4096)
def _around_ids(size: int, count: int, truncated: bool, dropped_messages: int | None) -> tuple[bytes, bytes]:
    """Short prompts have few lengths, and protobuf would take as long here as the kernel does."""
    counts = wire.EncodeResponse(count=count, truncated=truncated, dropped_messages=dropped_messages)
    return field_header(_IDS_FIELD, size), counts.SerializeToString()


def error_reply(error: RequestError) -> wire.Error:
    return wire.Error(code=error.status.grpc_code, message=error.detail)
