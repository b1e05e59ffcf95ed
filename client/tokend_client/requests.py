"""Turns a method's arguments into the bytes of its request."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from tokend_client.errors import InvalidArgument
from tokend_client.ids import Ids, pack_ids
from tokend_client.proto import wire_pb2 as wire

Json = Mapping[str, Any]


class EncodeOptions(TypedDict, total=False):
    # Treat the text of special tokens, such as "<eos>", as plain text.
    split_special_tokens: bool
    # Truncate to this many ids, keeping the added special tokens.
    max_tokens: int | None
    truncation_side: Literal["left", "right"]
    count_only: bool
    return_tokens: bool
    offsets: Literal["bytes", "chars"] | None


class ChatOptions(EncodeOptions, total=False):
    # False by default: the template writes its own.
    add_special_tokens: bool
    continue_final_message: bool
    # Further template variables, such as {"enable_thinking": False}.
    template_args: Json | None
    # Keep text in messages and tools from becoming control tokens. The default is the server's.
    escape_content: bool | None
    return_text: bool


_ENUMS: dict[str, dict[str | None, int]] = {
    "truncation_side": {"left": wire.TRUNCATION_SIDE_LEFT, "right": wire.TRUNCATION_SIDE_RIGHT},
    "offsets": {
        None: wire.OFFSET_UNIT_UNSPECIFIED,
        "bytes": wire.OFFSET_UNIT_BYTES,
        "chars": wire.OFFSET_UNIT_CHARS,
    },
}
_PLAIN_KEYS = ["role", "content"]


class Requests:
    def __init__(self, model: str | None, fingerprint: str | Mapping[str, str] | None) -> None:
        self._model, self._fingerprint = model or "", fingerprint or ""

    def choose(self, model: str | None) -> tuple[str, str]:
        """The model's name and its pinned fingerprint."""
        name = model or self._model
        if isinstance(self._fingerprint, str):
            return name, self._fingerprint
        if name not in self._fingerprint:
            raise InvalidArgument(
                f"no fingerprint is pinned for the model {name!r}; name one of {list(self._fingerprint)}"
            )
        return name, self._fingerprint[name]

    def encode(self, text: str, add_special_tokens: bool, model: str | None, options: Json) -> bytes:
        if add_special_tokens and not (options or model or self._model or self._fingerprint):
            return wire.EncodeRequest(text=utf8(text)).SerializeToString()
        name, pin = self.choose(model)
        settings = _options(add_special_tokens, options) if options or not add_special_tokens else None
        return wire.EncodeRequest(
            text=utf8(text), model=name, options=settings, fingerprint=pin
        ).SerializeToString()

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
        request = _with_messages(
            messages,
            model=name,
            fingerprint=pin,
            tools_json=_json(tools, "tools"),
            continue_final_message=options.pop("continue_final_message", False),
            template_args_json=_json(options.pop("template_args", None), "template_args"),
            escape_content=options.pop("escape_content", None),
            return_text=options.pop("return_text", False),
            options=_options(options.pop("add_special_tokens", False), options),
        )
        if add_generation_prompt is not None:
            request.add_generation_prompt = add_generation_prompt
        return request.SerializeToString()

    def decode(self, ids: Ids, skip_special_tokens: bool, model: str | None) -> bytes:
        name, pin = self.choose(model)
        return wire.DecodeRequest(
            ids=pack_ids(ids), model=name, skip_special_tokens=skip_special_tokens, fingerprint=pin
        ).SerializeToString()

    def decode_batch(self, sequences: Iterable[Ids], skip_special_tokens: bool, model: str | None) -> bytes:
        name, pin = self.choose(model)
        return wire.DecodeBatchRequest(
            sequences=[wire.IdSequence(ids=pack_ids(ids)) for ids in sequences],
            model=name,
            skip_special_tokens=skip_special_tokens,
            fingerprint=pin,
        ).SerializeToString()


def _with_messages(messages: Iterable[Json], **fields: Any) -> wire.EncodeChatRequest:
    """Most of a long history is plain turns, and these need no JSON at either end."""
    messages = list(messages)
    try:
        typed = [
            message
            if type(message) is dict
            and [*message] == _PLAIN_KEYS
            and type(message["content"]) is type(message["role"]) is str
            else _as_json(message)
            for message in messages
        ]
        return wire.EncodeChatRequest(messages=typed, **fields)
    except ValueError:  # A lone surrogate, for which the JSON form has the better error.
        return wire.EncodeChatRequest(messages=map(_as_json, messages), **fields)


def _as_json(message: Json) -> dict[str, Any]:
    return {"json": _json(message, "a message") or b"null"}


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
    values = dict(options)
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
