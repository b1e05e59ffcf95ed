"""Each way in which a request can grow, with the size at which a default limit stops it."""

import gzip
import itertools
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import msgspec

from loadtest.faults import costly
from loadtest.faults.costly import Json, tool, user
from loadtest.faults.plain_clients import APIS, CHAT, COMPLETIONS, TRANSPORTS, Request, post, render, rpc
from loadtest.faults.trial import MIB
from tokend.scheduling.limits import Limits
from tokend.text.synth import read_corpus
from tokend_client.proto import wire_pb2 as wire

_LIMITS = Limits()
# Room is left for JSON's escapes, and for the rest of a request.
_BYTES = _LIMITS.max_request_bytes * 9 // 10
_ITEMS, _MESSAGES = _LIMITS.max_batch_items, _LIMITS.max_chat_messages - 2
_VALUES, _IDS = _LIMITS.max_json_values * 9 // 10, _LIMITS.max_decode_ids
# Of one JSON object.
_KEYS = 1 << 17
_MESSAGES_API, _RESPONSES_API = "/v1/messages/render", "/v1/responses/render"
# A token in any vocabulary, and Gemma 4's for the first byte of a longer character.
_ID, _LEAD_BYTE = 1000, 464


class Dimension(NamedTuple):
    most: int
    # From a model's name and a size, the request on every route and transport that can carry it.
    requests: Callable[[str, int], list[Request]]
    # Real models by name, or "" for the suite's own.
    models: tuple[str, ...] = ("",)


def _prose(size: int) -> str:
    corpus = _corpus()
    return (corpus * (size // len(corpus) + 1))[:size]


_corpus = cache(read_corpus)


def _ids(count: int, token: int = _ID) -> bytes:
    return token.to_bytes(4, "little") * count


def _body(route: str, most: int, fields: Callable[[int], Json], *models: str) -> Dimension:
    def requests(model: str, size: int) -> list[Request]:
        body = fields(size) | ({"model": model} if model else {})
        return [render(each, route, **body) for each in TRANSPORTS if each == "HTTP" or route in APIS]

    return Dimension(most, requests, models or ("",))


def _chat(most: int, fields: Callable[[int], Json], *models: str) -> Dimension:
    return _body(CHAT, most, lambda size: {"messages": [user()]} | fields(size), *(models or ["gemma4"]))


def _message(method: str, most: int, fields: Callable[[int], Json], *models: str) -> Dimension:
    kind = getattr(wire, f"{method}Request")

    def requests(model: str, size: int) -> list[Request]:
        return [rpc(method, kind(**fields(size), **({"model": model} if model else {})))]

    return Dimension(most, requests, models or ("",))


def _text(text: Callable[[int], str], *models: str, **options: Any) -> Dimension:
    return _body(COMPLETIONS, _BYTES, lambda size: {"prompt": text(size), **options}, *models)


def _encode(**options: Any) -> Dimension:
    return _message("Encode", _BYTES, lambda size: {"text": _prose(size).encode(), "options": options})


def _turns(count: int) -> list[Json]:
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": role, "content": "Hi"} for role in itertools.islice(roles, count | 1)]


def _tool_loop(count: int) -> list[Json]:
    return [user(), *costly.parallel_calls(1)[1:] * (count // 2)]


def _nested(depth: int) -> Json:
    return {"type": "object", "properties": {"a": _nested(depth - 1)}} if depth else {"type": "string"}


def _steps(count: int) -> Json:
    numbers = b"".join(number.to_bytes(4, "little") for number in range(count))
    opened = [{"sequence": number} for number in range(count)]
    return {"open": opened, "sequences": numbers, "ids": _ids(count), "finish": numbers}


def _stops(count: int) -> Json:
    def stops(sequence: int) -> list[str]:
        return [
            f"{sequence} {n} ".ljust(_LIMITS.max_stop_bytes, "a") for n in range(_LIMITS.max_stop_strings)
        ]

    return {"open": [{"sequence": number, "stop_strings": stops(number)} for number in range(count)]}


def _one_step(count: int, **opening: Any) -> Json:
    return {
        "open": [opening],
        "sequences": bytes(4),
        "ids": _ids(count),
        "id_counts": count.to_bytes(4, "little"),
    }


def _gzipped(_: str, size: int) -> list[Request]:
    return [Request("/tokenize", gzip.compress(post("", prompt="a " * (size // 2)).body, 1), "gzip")]


_BOTH = ("gemma4", "gptoss")
_FAMILIES = ("gemma4", "qwen3vl")
DIMENSIONS = {
    "A prompt": _text(_prose, *_FAMILIES),
    "One word": _text(lambda n: "a" * n, *_FAMILIES),
    "Spaces": _text(lambda n: " " * n, *_FAMILIES),
    "Combining marks": _text(lambda n: "a" + "\u0301\u0316" * (n // 4), "qwen3vl"),
    "Special tokens": _text(lambda n: "<eos>" * (n // 5), "gemma4"),
    "JSON escapes": _text(lambda n: "\x01" * (n // 6)),
    "A gzipped prompt": Dimension(_BYTES, _gzipped),
    "Offsets": _text(_prose, *_FAMILIES, return_token_offsets=True),
    "Offsets of emoji": _text(lambda n: "🦜" * (n // 4), return_token_offsets=True),
    "Offsets in UTF-16": _encode(offsets=wire.OFFSET_UNIT_UTF16),
    "Truncation": _text(_prose, truncate_prompt_tokens=8, truncation_side="left"),
    "Split special tokens": _encode(split_special_tokens=True),
    "A count": _encode(count_only=True),
    "Tokens": _encode(return_tokens=True),
    "Token strings": _body("/tokenize", _BYTES, lambda n: {"prompt": _prose(n), "return_token_strs": True}),
    "Prompts": _body(COMPLETIONS, _ITEMS, lambda n: {"prompt": [_prose(1700)] * n}),
    "Prompts with offsets": _body(
        COMPLETIONS, _ITEMS, lambda n: {"prompt": [_prose(100)] * n, "return_token_offsets": True}
    ),
    "A prompt of ids": _body(COMPLETIONS, _IDS, lambda n: {"prompt": [_ID] * n}),
    "An ignored field": _body(COMPLETIONS, _BYTES // 3, lambda n: {"prompt": "Hi", "other": [[]] * n}),
    "A batch": _message("EncodeBatch", _ITEMS, lambda n: {"texts": [_prose(1700).encode()] * n}),
    "Requests in a stream's message": _message(
        "EncodeStream",
        _ITEMS,
        lambda n: {"requests": [{"tag": tag, "encode": b"\x0a\x02Hi"} for tag in range(n)]},
    ),
    "Ids to detokenize": _body("/detokenize", _IDS, lambda n: {"tokens": [_ID] * n}),
    "Ids to decode": _message("Decode", _IDS, lambda n: {"ids": _ids(n)}),
    "Byte-level ids to decode": _message("Decode", _IDS, lambda n: {"ids": _ids(n)}, "qwen3vl"),
    "Broken characters to decode": _message("Decode", _IDS, lambda n: {"ids": _ids(n, _LEAD_BYTE)}, "gemma4"),
    "Sequences to decode": _message("DecodeBatch", _ITEMS, lambda n: {"sequences": [{"ids": _ids(300)}] * n}),
    "Sequences in a step": _message("DecodeStream", _LIMITS.max_sequences, _steps),
    "Ids in a step": _message("DecodeStream", _IDS, _one_step),
    "Ids in a step, with a stop": _message("DecodeStream", _IDS, lambda n: _one_step(n, stop_strings=["\0"])),
    "An echoed prompt": _message(
        "DecodeStream", _IDS, lambda n: {"open": [{}], "prefill": [{"ids": _ids(n), "echo": True}]}
    ),
    "Sequences with stop strings": _message("DecodeStream", 400, _stops),
    "A page of the vocabulary": _message("GetVocabulary", 1, lambda _: {}, "gemma4"),
    "A message": _chat(_BYTES, lambda n: {"messages": [user(_prose(n))]}, *_BOTH),
    "A chat's offsets": _chat(
        _BYTES, lambda n: {"messages": [user(_prose(n))], "return_token_offsets": True}
    ),
    "Escaped markers": _chat(
        _BYTES // 7, lambda n: {"messages": [user("<turn|>" * n)], "escape_content": True}
    ),
    "Messages": _chat(_MESSAGES, lambda n: {"messages": _turns(n)}, *_BOTH, "qwen3vl"),
    "Messages to fit": _chat(_MESSAGES, lambda n: {"messages": _turns(n), "fit_tokens": 1000}, *_BOTH),
    "Messages to tokenize": _body("/tokenize", _MESSAGES, lambda n: {"messages": _turns(n)}),
    "Messages of EncodeChat": _message(
        "EncodeChat", _MESSAGES, lambda n: {"messages": [{"json": msgspec.json.encode(user())}] * n}, "gemma4"
    ),
    "Parts": _chat(_VALUES // 5, lambda n: {"messages": [user([{"type": "text", "text": "a"}] * n)]}, *_BOTH),
    "Parallel tool calls": _chat(_MESSAGES, lambda n: {"messages": costly.parallel_calls(n)}, *_BOTH),
    "A tool loop": _chat(_MESSAGES, lambda n: {"messages": _tool_loop(n)}, *_BOTH),
    "Tools": _chat(_VALUES // 16, lambda n: {"tools": [tool(f"f{i}") for i in range(n)]}, *_BOTH),
    "A tool's properties": _chat(
        _KEYS, lambda n: {"tools": [tool(**{f"p{i}": {"type": "string"} for i in range(n)})]}, *_BOTH
    ),
    "A tool's choices": _chat(
        _VALUES, lambda n: {"tools": [tool(a={"type": "string", "enum": ["."] * n})]}, *_BOTH
    ),
    "A tool's default": _chat(_VALUES, lambda n: {"tools": [costly.square_default(int(n**0.5))]}, *_BOTH),
    "A tool's description": _chat(
        _BYTES // 2, lambda n: {"tools": [tool(a={"type": "string", "description": '"' * n})]}, *_BOTH
    ),
    "A tool's depth": _chat(
        _LIMITS.max_json_depth // 2 - 5, lambda n: {"tools": [tool(a=_nested(n))]}, *_BOTH
    ),
    "Template arguments": _chat(_KEYS, lambda n: {"chat_template_kwargs": {f"k{i}": i for i in range(n)}}),
    "Documents": _chat(_VALUES // 5, lambda n: {"documents": [{"title": "a", "text": "b"}] * n}),
    "Images": _chat(_LIMITS.max_images, lambda n: {"messages": [user([costly.png()] * n)]}, *_FAMILIES),
    "An image's bytes": _chat(
        _LIMITS.max_image_bytes - MIB, lambda n: {"messages": [user([costly.png(padding=n)])]}, "qwen3vl"
    ),
    "An image's EXIF": _chat(60_000, lambda n: {"messages": [user([costly.png(n)])]}, "qwen3vl"),
    "Anthropic's messages": _body(_MESSAGES_API, _MESSAGES, lambda n: {"messages": _turns(n)}, *_BOTH),
    "Anthropic's system blocks": _body(
        _MESSAGES_API,
        _VALUES // 5,
        lambda n: {"messages": [user()], "system": [{"type": "text", "text": "a"}] * n},
        "gemma4",
    ),
    "Anthropic's count": _body(
        "/v1/messages/count_tokens", _BYTES, lambda n: {"messages": [user(_prose(n))]}, "gemma4"
    ),
    "Responses' items": _body(_RESPONSES_API, _MESSAGES, lambda n: {"input": _turns(n)}, *_BOTH),
    "Responses' instructions": _body(
        _RESPONSES_API, _BYTES, lambda n: {"input": "Hi", "instructions": _prose(n)}, *_BOTH
    ),
}
