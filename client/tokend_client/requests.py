"""Turns a method's arguments into the bytes of its request."""

import contextlib
import json
from array import array
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, TypedDict

from tokend_client.errors import InvalidArgument
from tokend_client.framing import field_header, plain_message_header
from tokend_client.ids import Ids, pack_ids
from tokend_client.proto import wire_pb2 as wire

Json = Mapping[str, Any]
Api = Literal["chat", "completions", "messages", "responses"]


class EncodeOptions(TypedDict, total=False):
    # Treat the text of special tokens, such as "<eos>", as plain text.
    split_special_tokens: bool
    # Truncate to this many ids, keeping the added special tokens.
    max_tokens: int | None
    truncation_side: Literal["left", "right"]
    count_only: bool
    return_tokens: bool
    offsets: Literal["bytes", "chars", "utf16"] | None


class RenderOptions(EncodeOptions, total=False):
    # For a chat, false by default: the template writes its own.
    add_special_tokens: bool
    # Keep text in messages and tools from becoming control tokens. The default is the server's.
    escape_content: bool | None
    return_text: bool
    # Drop the fewest oldest turns of a chat that leave at most this many ids.
    fit_tokens: int | None


class ChatOptions(RenderOptions, total=False):
    continue_final_message: bool
    # Further template variables, such as {"enable_thinking": False}.
    template_args: Json | None
    # The image processor's arguments, such as {"max_soft_tokens": 560}.
    mm_processor_kwargs: Json | None
    # The server reuses its work on earlier chats only for requests with the same salt.
    cache_salt: str | None


_APIS = {
    "chat": wire.API_CHAT,
    "completions": wire.API_COMPLETIONS,
    "messages": wire.API_MESSAGES,
    "responses": wire.API_RESPONSES,
}
_ENUMS: dict[str, dict[str | None, int]] = {
    "truncation_side": {"left": wire.TRUNCATION_SIDE_LEFT, "right": wire.TRUNCATION_SIDE_RIGHT},
    "offsets": {
        None: wire.OFFSET_UNIT_UNSPECIFIED,
        "bytes": wire.OFFSET_UNIT_BYTES,
        "chars": wire.OFFSET_UNIT_CHARS,
        "utf16": wire.OFFSET_UNIT_UTF16,
    },
}
_SLICE_CHARS = 8192
_PLAIN_KEYS = ["role", "content"]
_PLAIN_ROLES = ("user", "assistant", "system", "tool")


class Requests:
    def __init__(self, model: str | None, fingerprint: str | Mapping[str, str] | None) -> None:
        self._model, self._fingerprint = model or "", fingerprint or ""

    def choose(self, model: str | None) -> tuple[str, str]:
        """The model's name and its pinned fingerprint."""
        name = model or self._model
        if name:
            utf8(name, "the model's name")
        if isinstance(self._fingerprint, str):
            return name, self._fingerprint
        if name not in self._fingerprint:
            raise InvalidArgument(
                f"no fingerprint is pinned for the model {name!r}; name one of {list(self._fingerprint)}"
            )
        return name, self._fingerprint[name]

    def encode(self, text: str, add_special_tokens: bool, model: str | None, options: Json) -> bytes:
        slices = _utf8_slices(text)
        parts = [field_header(wire.EncodeRequest.TEXT_FIELD_NUMBER, sum(map(len, slices))), *slices]
        name, pin = self.choose(model)
        settings = (
            _options(add_special_tokens, options) if options or add_special_tokens is not True else None
        )
        if name or pin or settings is not None:
            parts.append(
                wire.EncodeRequest(model=name, options=settings, fingerprint=pin).SerializeToString()
            )
        return b"".join(parts)

    def encode_batch(
        self, texts: Iterable[str], add_special_tokens: bool, model: str | None, options: Json
    ) -> bytes:
        if isinstance(texts, str):
            raise InvalidArgument("texts must be a list of strings; for one string, use encode")
        name, pin = self.choose(model)
        return wire.EncodeBatchRequest(
            texts=[utf8(text, f"item {index}") for index, text in enumerate(texts)],
            model=name,
            options=_options(add_special_tokens, options),
            fingerprint=pin,
        ).SerializeToString()

    def encode_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None,
        add_generation_prompt: bool | None,
        model: str | None,
        chat_options: Json,
    ) -> bytes:
        if isinstance(messages, str | Mapping):
            raise InvalidArgument("messages must be a list, such as [{'role': 'user', 'content': 'Hi'}]")
        name, pin = self.choose(model)
        options = dict(chat_options)
        request = wire.EncodeChatRequest(
            model=name,
            fingerprint=pin,
            tools_json=_json(tools, "tools"),
            continue_final_message=options.pop("continue_final_message", False),
            template_args_json=_json(options.pop("template_args", None), "template_args"),
            mm_processor_kwargs_json=_json(options.pop("mm_processor_kwargs", None), "mm_processor_kwargs"),
            cache_salt=options.pop("cache_salt", None),
            escape_content=options.pop("escape_content", None),
            return_text=options.pop("return_text", False),
            fit_tokens=_fit_tokens(options.pop("fit_tokens", None)),
            options=_options(options.pop("add_special_tokens", False), options),
        )
        if add_generation_prompt is not None:
            request.add_generation_prompt = flag(add_generation_prompt, "add_generation_prompt")
        return b"".join([*_message_fields(messages), request.SerializeToString()])

    def render(self, body: Json | str | bytes, api: Api, model: str | None, render_options: Json) -> bytes:
        if api not in _APIS:
            raise InvalidArgument(f"api cannot be {api!r}; choose from {list(_APIS)}")
        data = utf8(body, "the body") if isinstance(body, str) else body
        data = data if isinstance(data, bytes | bytearray | memoryview) else _json(data, "the body")
        if not model and not isinstance(self._fingerprint, str):
            model = _model_named_in(data)
        name, pin = self.choose(model)
        options = dict(render_options)
        rest = wire.RenderRequest(
            api=_APIS[api],
            model=model,
            default_model=name,
            fingerprint=pin,
            escape_content=options.pop("escape_content", None),
            return_text=options.pop("return_text", False),
            fit_tokens=_fit_tokens(options.pop("fit_tokens", None)),
            options=_options(options.pop("add_special_tokens", None), options) if options else None,
        )
        header = field_header(wire.RenderRequest.BODY_FIELD_NUMBER, len(data))
        return b"".join([header, data, rest.SerializeToString()])

    def decode(self, ids: Ids, skip_special_tokens: bool, model: str | None) -> bytes:
        name, pin = self.choose(model)
        return wire.DecodeRequest(
            ids=pack_ids(ids),
            model=name,
            skip_special_tokens=flag(skip_special_tokens, "skip_special_tokens"),
            fingerprint=pin,
        ).SerializeToString()

    def decode_batch(self, sequences: Iterable[Ids], skip_special_tokens: bool, model: str | None) -> bytes:
        name, pin = self.choose(model)
        return wire.DecodeBatchRequest(
            sequences=[wire.IdSequence(ids=pack_ids(ids)) for ids in sequences],
            model=name,
            skip_special_tokens=flag(skip_special_tokens, "skip_special_tokens"),
            fingerprint=pin,
        ).SerializeToString()


def opening(
    skip_special_tokens: bool, stop: str | Sequence[str] | None, stop_ids: Ids | None
) -> wire.OpenSequence:
    strings = [stop] if isinstance(stop, str) else stop or ()
    return wire.OpenSequence(
        skip_special_tokens=flag(skip_special_tokens, "skip_special_tokens"),
        stop_strings=[utf8(string, "a stop string").decode() for string in strings],
        stop_ids=array("I", pack_ids(() if stop_ids is None else stop_ids)),
    )


def flag(value: bool, name: str) -> bool:
    """A second text, or a model's name, in a flag's position would pass for True."""
    if hasattr(value, "__len__"):
        raise TypeError(
            f"{name} takes True or False, not a {type(value).__name__}; "
            "pass a model as model=, and several texts to encode_batch (text pairs are not supported)"
        )
    return value if value is None else bool(value)


def _fit_tokens(value: Any) -> int | None:
    if value is None or (
        isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < 2**32
    ):
        return value if value is None else int(value)
    raise InvalidArgument(f"fit_tokens cannot be {value!r}; give the number of ids that the chat may have")


def _model_named_in(body: bytes | bytearray | memoryview) -> str | None:
    """Only to choose among pinned fingerprints. The server says what is wrong with a bad body."""
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        if isinstance(name := json.loads(bytes(body)).get("model"), str):
            return name
    return None


def _message_fields(messages: Iterable[Json]) -> list[bytes]:
    """Most of a long history is plain turns, and these need no JSON at either end."""
    parts: list[bytes] = []
    for message in messages:
        if type(message) is dict and [*message] == _PLAIN_KEYS:
            role, content = message.values()
            if type(content) is str and role in _PLAIN_ROLES:
                content = utf8(content, "a message")
                parts += (plain_message_header(role, len(content)), content)
                continue
        whole = wire.ChatMessage(json=_json(message, "a message") or b"null")
        parts.append(wire.EncodeChatRequest(messages=[whole]).SerializeToString())
    return parts


def _utf8_slices(text: str) -> list[bytes]:
    """One curly quote makes Python encode a whole text the slow way, but spoils only one slice of it."""
    if type(text) is str and len(text) > _SLICE_CHARS and not text.isascii() and text[:1024].isascii():
        with contextlib.suppress(UnicodeEncodeError):
            return [text[at : at + _SLICE_CHARS].encode() for at in range(0, len(text), _SLICE_CHARS)]
    return [utf8(text)]


def utf8(text: str, what: str = "the text") -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(
            f"{what} has a lone surrogate at character {error.start}, which UTF-8 cannot hold; remove it"
        ) from None
    except AttributeError:
        raise InvalidArgument(f"{what} must be a str, not {type(text).__name__}") from None


def _json(value: Any, what: str) -> bytes:
    try:
        text = "" if value is None else json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgument(
            f"{what} cannot be written as JSON ({error}); use plain dicts and lists"
        ) from None
    return utf8(text, what)


def _options(add_special_tokens: bool, options: Json) -> wire.EncodeOptions:
    add_special_tokens, values = flag(add_special_tokens, "add_special_tokens"), dict(options)
    for name, value in options.items():
        if name not in EncodeOptions.__annotations__:
            raise TypeError(
                f"{name!r} is not an option; choose from {', '.join(EncodeOptions.__annotations__)}"
            )
        if name in _ENUMS:
            if value not in _ENUMS[name]:
                raise InvalidArgument(f"{name} cannot be {value!r}; choose from {list(_ENUMS[name])}")
            values[name] = _ENUMS[name][value]
    try:
        return wire.EncodeOptions(add_special_tokens=add_special_tokens, **values)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(
            f"max_tokens takes a count, and the other options True or False ({error})"
        ) from None
