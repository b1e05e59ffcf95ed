"""vLLM's tokenizer routes. Each takes a request's body and gives its reply's, or raises."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from tokend.errors import Unimplemented
from tokend.scheduling.call import Call
from tokend.scheduling.render import LARGE_BODY_BYTES
from tokend.scheduling.service import ServedModel, Service
from tokend.text.prompts.apis import requests
from tokend.text.prompts.sampling.generation_fields import APIS
from tokend.text.spec import Json
from tokend.transport.http import body_routes
from tokend.transport.http.body_routes import Answer
from tokend.transport.http.replies import to_json
from tokend.upstream.distrust import Sample
from tokend.upstream.engine_reply import EngineRefusal
from tokend.upstream.engines import Engines
from tokend.upstream.forwarder import Forwarder
from tokend.upstream.paths import COUNT_TOKENS, FINGERPRINT, RENDER
from tokend.upstream.render_fingerprint import fingerprint_reply, renderer_name

Route = Callable[[Service, Call, bytes], Coroutine[Any, Any, bytes]]

_STARTED = int(time.time())
_INPUT_TOKENS = "/v1/responses/input_tokens"
_DERENDER = ("/v1/chat/completions/derender", "/v1/completions/derender")
# Each path's method.
ROUTES = {
    **dict.fromkeys(
        ("/tokenize", "/detokenize", *RENDER.values(), COUNT_TOKENS, _INPUT_TOKENS, *_DERENDER), "POST"
    ),
    **dict.fromkeys(("/tokenizer_info", "/v1/models", FINGERPRINT), "GET"),
}


class _Count(NamedTuple):
    """An engine may lack a route that counts, but it can render the same body."""

    api: str
    reply_of: Callable[[int], Json]


def _body_route(
    engines: Engines, parse: requests.Parser[requests.Addressed], answer: Answer, count: _Count | None = None
) -> Route:
    forwarders = engines.forwarders

    async def route(service: Service, call: Call, data: bytes) -> bytes:
        body = parse(data, service.limits)
        if len(data) > LARGE_BODY_BYTES:
            await asyncio.sleep(0)
        served = service.select(call, body.model or "", body.fingerprint)
        if call.model in forwarders:
            return await with_engine(service, call, served, body, data)
        return await answer(service, call, served, body, data, False)

    async def with_engine(
        service: Service, call: Call, served: ServedModel, body: requests.Addressed, data: bytes
    ) -> bytes:
        forwarder = forwarders[call.model]
        can_forward = not forwarder.is_only_local(body)
        local = partial(answer, service, call, served, body, data, can_forward)
        remote = partial(_ask_engine, forwarder, call, body, data, count) if can_forward else None
        reply, is_local = await forwarder.answer(body, data, local, remote)
        if is_local and can_forward and forwarder.wants_check(call.method, body):
            if count:
                request = forwarder.for_ids(data, body.model, count.api)
                forwarder.check(Sample(RENDER[count.api], request, reply, is_whole=False))
            else:
                forwarder.check(Sample(call.method, forwarder.for_engine(data, body), reply, is_whole=True))
        return reply

    return route


async def _ask_engine(
    forwarder: Forwarder, call: Call, body: requests.Addressed, data: bytes, count: _Count | None
) -> bytes:
    try:
        return await forwarder.post(call, call.method, forwarder.for_engine(data, body))
    except EngineRefusal as refusal:
        if not count or refusal.reply.status not in (404, 405):
            raise
    [prompt] = await forwarder.prompts(
        call, RENDER[count.api], forwarder.for_ids(data, body.model, count.api)
    )
    return to_json(count.reply_of(prompt.count))


def _model_in_query(call: Call) -> str:
    return parse_qs(call.header(b":query")).get("model", [""])[-1]


async def render_fingerprint(engines: Engines, service: Service, call: Call, _: bytes) -> bytes:
    model = service.select(call, _model_in_query(call)).model
    profile = engines.profiles[model.name]
    if profile.link and (profile.link.difference or profile.link.distrust):
        return await engines.forwarders[model.name].post(call, FINGERPRINT, None)
    if profile.manifest is None:
        raise Unimplemented(
            "the Hub cache lacks files that the digest covers; start once with the Hub in reach"
        )
    return to_json(fingerprint_reply(profile.manifest, renderer_name(model), profile.is_from_hub))


async def tokenizer_info(service: Service, call: Call, _: bytes) -> bytes:
    model = service.select(call, _model_in_query(call)).model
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


async def list_models(service: Service, call: Call, _: bytes) -> bytes:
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


def routes_of(service: Service, engines: Engines) -> dict[str, Route]:
    """By path, for each of ROUTES."""
    with_body = partial(_body_route, engines)
    counts = {
        COUNT_TOKENS: (requests.parse_count_tokens, _Count("messages", body_routes.message_count)),
        _INPUT_TOKENS: (requests.PARSERS["responses"], _Count("responses", body_routes.response_count)),
    }
    return {
        "/tokenize": with_body(requests.parse_tokenize, body_routes.tokenize),
        "/detokenize": with_body(requests.parse_detokenize, body_routes.detokenize),
        **{
            path: with_body(APIS[api].parse, body_routes.rendering(api, service, engines))
            for api, path in RENDER.items()
        },
        **{
            path: with_body(parse, body_routes.counting(count.reply_of), count)
            for path, (parse, count) in counts.items()
        },
        **dict.fromkeys(_DERENDER, with_body(requests.parser(requests.Addressed), body_routes.derender)),
        "/tokenizer_info": tokenizer_info,
        "/v1/models": list_models,
        FINGERPRINT: partial(render_fingerprint, engines),
    }
