"""vLLM's tokenizer routes. Each takes a request's body and gives its reply's, or raises."""

import asyncio
import random
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any
from urllib.parse import parse_qs

from msgspec import Raw, Struct

from tokend.errors import checked
from tokend.scheduling import render
from tokend.scheduling.call import Call
from tokend.scheduling.render import LARGE_BODY_BYTES, LARGE_REPLY_BYTES, reply_size
from tokend.scheduling.service import Service
from tokend.text.prompts.apis.detokenize import cleaned_up
from tokend.text.prompts.apis.requests import (
    PARSERS,
    Body,
    parse_count_tokens,
    parse_detokenize,
    parse_tokenize,
)
from tokend.text.spec import Json
from tokend.text.tasks import Encoded
from tokend.transport.http.replies import (
    COUNT_TOKENS,
    json_features,
    json_ids_of,
    json_spans,
    to_json,
    to_json_in_steps,
)

Route = Callable[[Service, Call, bytes], Coroutine[Any, Any, bytes]]

_STARTED = int(time.time())
_NO_SAMPLING_PARAMS = Raw(b"{}")


class _Rendered(Struct, omit_defaults=True, gc=False):
    request_id: str
    model: str
    token_ids: object
    sampling_params: Raw
    stream: bool
    priority: int
    token_offsets: object = None
    cache_salt: str | None = None
    features: Json | None = None
    dropped_messages: int | None = None


def _render_route(api: str, id_prefix: str) -> Route:
    parse = PARSERS[api]

    async def route(service: Service, call: Call, data: bytes) -> bytes:
        body = parse(data, service.limits)
        if len(data) > LARGE_BODY_BYTES:
            await asyncio.sleep(0)
        served = service.select(call, body.model or "", body.fingerprint)
        [result] = await render.submit(
            service, call, served, body, served.chats.encoder.options(body), wants_json=True
        )
        prompts = render.prompts_of(result)
        name = id_prefix + (call.request_id[:128] or body.request_id or f"{random.getrandbits(64):016x}")
        reply: object
        if len(prompts) > 1:
            reply = [_rendered(f"{name}-{index}", call, body, each) for index, each in enumerate(prompts)]
            size = sum(map(reply_size, prompts))
        else:
            reply, size = _rendered(name, call, body, prompts[0]), reply_size(prompts[0])
            if api == "completions":
                reply = [reply]
        return to_json(reply) if size <= LARGE_REPLY_BYTES else await _write_large(service, reply, size)

    return route


def _rendered(request_id: str, call: Call, body: Body, encoded: Encoded) -> _Rendered:
    return _Rendered(
        request_id,
        body.model or call.model,
        json_ids_of(encoded),
        _NO_SAMPLING_PARAMS,
        body.stream or False,
        body.priority or 0,
        json_spans(encoded.offsets) if encoded.offsets else None,
        body.cache_salt,
        json_features(encoded.images) if encoded.images else None,
        encoded.dropped_messages,
    )


def _dropped(encoded: Encoded) -> Json:
    return {} if encoded.dropped_messages is None else {"dropped_messages": encoded.dropped_messages}


async def count_tokens(service: Service, call: Call, data: bytes) -> bytes:
    body = parse_count_tokens(data, service.limits)
    served = service.select(call, body.model or "", body.fingerprint)
    [result] = await render.submit(service, call, served, body, served.chats.encoder.options(body))
    [encoded] = render.prompts_of(result)
    original = {"original_input_tokens": encoded.count}
    return to_json({"input_tokens": encoded.count, "context_management": original, **_dropped(encoded)})


async def tokenize(service: Service, call: Call, data: bytes) -> bytes:
    body = parse_tokenize(data, service.limits)
    if len(data) > LARGE_BODY_BYTES:
        await asyncio.sleep(0)
    served = service.select(call, body.model or "", body.fingerprint)
    [result] = await render.submit(
        service, call, served, body, served.chats.encoder.options(body), wants_json=True
    )
    encoded = result[0] if isinstance(result, list) else checked(result)
    reply = {
        "count": encoded.count,
        "max_model_len": served.model.max_length,
        "tokens": json_ids_of(encoded),
        "token_strs": encoded.tokens,
        **_dropped(encoded),
    }
    size = reply_size(encoded)
    return to_json(reply) if size <= LARGE_REPLY_BYTES else await _write_large(service, reply, size)


async def detokenize(service: Service, call: Call, data: bytes) -> bytes:
    body = parse_detokenize(data, service.limits)
    served = service.select(call, body.model or "", body.fingerprint)
    text = await render.detokenize(service, call, served, body)

    def reply() -> Json:
        return {"prompt": cleaned_up(text.decode(), served.model)}

    if len(text) > LARGE_REPLY_BYTES:
        return await service.batcher.write_reply(lambda: to_json_in_steps(reply()), len(text))
    return to_json(reply())


async def tokenizer_info(service: Service, call: Call, data: bytes) -> bytes:
    model = service.select(call, parse_qs(call.header(b":query")).get("model", [""])[-1]).model
    info = {
        "tokenizer_class": model.tokenizer_class,
        **dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token")),
        **model.special_tokens,
        "added_tokens_decoder": {token.id: token.content for token in model.added_tokens},
        "chat_template": model.chat_templates.get("default"),
        "model_max_length": model.attributes.get("model_max_length", model.max_length),
        "name_or_path": model.name,
    }
    return to_json(info)


async def list_models(service: Service, call: Call, data: bytes) -> bytes:
    card = {"object": "model", "created": _STARTED, "owned_by": "tokend", "permission": []}
    cards = [
        {
            "id": name,
            "root": model.name,
            "parent": None if name == model.name else model.name,
            "max_model_len": model.max_length,
            **card,
        }
        for model in service.models
        for name in (model.name, *model.aliases)
    ]
    return to_json({"object": "list", "data": cards})


async def _write_large(service: Service, reply: object, size: int) -> bytes:
    return await service.batcher.write_reply(partial(to_json_in_steps, reply), size)


# Each path's method and route.
ROUTES: dict[str, tuple[str, Route]] = {
    "/tokenize": ("POST", tokenize),
    "/detokenize": ("POST", detokenize),
    "/tokenizer_info": ("GET", tokenizer_info),
    "/v1/completions/render": ("POST", _render_route("completions", "cmpl-")),
    "/v1/chat/completions/render": ("POST", _render_route("chat", "chatcmpl-")),
    "/v1/messages/render": ("POST", _render_route("messages", "chatcmpl-")),
    "/v1/responses/render": ("POST", _render_route("responses", "resp_")),
    COUNT_TOKENS: ("POST", count_tokens),
    "/v1/models": ("GET", list_models),
}
