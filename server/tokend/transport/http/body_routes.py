"""The routes that take a body, each as tokend answers it alone."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgspec import UNSET, structs

from tokend.errors import Unimplemented, checked
from tokend.scheduling import render
from tokend.scheduling.call import Call
from tokend.scheduling.render import LARGE_REPLY_BYTES, reply_size
from tokend.scheduling.service import ServedModel, Service
from tokend.text.prompts.apis.detokenize import cleaned_up
from tokend.text.prompts.apis.requests import Addressed, Body, Detokenize
from tokend.text.prompts.sampling.generate_request import GenerateRequest, ReplyWriter
from tokend.text.spec import Json
from tokend.text.tasks import Encoded, EncodeOptions
from tokend.transport.http.replies import json_features, json_ids_of, json_spans, to_json, to_json_in_steps
from tokend.upstream.engines import Engines
from tokend.upstream.render_fingerprint import renderer_name
from tokend.upstream.stricter_engine import check_chat

# It takes the parsed body, its bytes, and whether the engine can be asked for what tokend cannot write.
Answer = Callable[[Service, Call, ServedModel, Any, bytes, bool], Awaitable[bytes]]

# About what a reply takes beside its ids and the request's own parameters.
_FIELDS_BYTES = 768
_REPLIES_PER_TURN = 1024
_ID_PREFIXES = {"completions": "cmpl-", "chat": "chatcmpl-", "messages": "chatcmpl-"}


def rendering(api: str, service: Service, engines: Engines) -> Answer:
    writers = {
        model.name: ReplyWriter(
            api, model, engines.profiles[model.name].replies, renderer_name(model) == "harmony"
        )
        for model in service.models
    }
    prefix = _ID_PREFIXES.get(api)

    async def answer(
        service: Service, call: Call, served: ServedModel, body: Body, data: bytes, can_forward: bool
    ) -> bytes:
        writer = writers[call.model]
        plan = writer.plan(body, data)
        options = served.chats.encoder.options(body)
        [result] = await render.submit(service, call, served, body, options, wants_json=True)
        prompts = render.prompts_of(result)
        if len(prompts) > 1:
            call.hold((_FIELDS_BYTES + plan.size) * len(prompts))  # Each repeats the parameters.
        if can_forward and prompts[0].chat:
            check_chat(prompts[0].chat, served.model)
        if prefix:
            given = call.request_id[:128] or (api != "messages" and body.request_id)
            name = prefix + (given or f"{random.getrandbits(64):016x}")
        else:
            name = body.request_id or f"resp_{random.getrandbits(64):016x}"
        # A chat's reply repeats its tools.
        replies: list[GenerateRequest] = []
        size = call.size
        for prompt in prompts:
            request_id = name if len(prompts) == 1 else f"{name}-{len(replies)}"
            replies.append(
                reply := GenerateRequest(request_id, json_ids_of(prompt), body.model, *plan.repeated)
            )
            if prompt.offsets or prompt.images or prompt.dropped_messages is not None:
                _add_details(reply, prompt)
            try:
                writer.complete(reply, plan, body, data, prompt)
            except Unimplemented:
                if can_forward:
                    raise
            size += reply_size(prompt) + plan.size
            if not len(replies) % _REPLIES_PER_TURN:
                await asyncio.sleep(0)
        whole = replies if api == "completions" else replies[0]
        return to_json(whole) if size <= LARGE_REPLY_BYTES else await _write_large(service, whole, size)

    return answer


def _add_details(reply: GenerateRequest, prompt: Encoded) -> None:
    reply.token_offsets = json_spans(prompt.offsets) if prompt.offsets else None
    reply.features = json_features(prompt.images) if prompt.images else None
    reply.dropped_messages = UNSET if prompt.dropped_messages is None else prompt.dropped_messages


def _dropped(encoded: Encoded) -> Json:
    return {} if encoded.dropped_messages is None else {"dropped_messages": encoded.dropped_messages}


def message_count(count: int) -> Json:
    return {"input_tokens": count, "context_management": {"original_input_tokens": count}}


def response_count(count: int) -> Json:
    return {"object": "response.input_tokens", "input_tokens": count}


def counting(reply_of: Callable[[int], Json]) -> Answer:
    async def answer(service: Service, call: Call, served: ServedModel, body: Body, *_: object) -> bytes:
        options = _only_counting(served.chats.encoder.options(body))
        [result] = await render.submit(service, call, served, body, options)
        [encoded] = render.prompts_of(result)
        return to_json(reply_of(encoded.count) | _dropped(encoded))

    return answer


def _only_counting(options: EncodeOptions) -> EncodeOptions:
    """A caller counts to learn whether a prompt is too long, so the context length does not refuse it."""
    return (
        options if options.count_only else structs.replace(options, count_only=True, max_prompt_tokens=None)
    )


async def tokenize(
    service: Service, call: Call, served: ServedModel, body: Body, _: bytes, can_forward: bool
) -> bytes:
    [result] = await render.submit(
        service, call, served, body, served.chats.encoder.options(body), wants_json=True
    )
    encoded = result[0] if isinstance(result, list) else checked(result)
    if can_forward and encoded.chat:
        check_chat(encoded.chat, served.model)
    reply = {
        "count": encoded.count,
        "max_model_len": served.model.max_length,
        "tokens": json_ids_of(encoded),
        "token_strs": encoded.tokens,
        **_dropped(encoded),
    }
    size = reply_size(encoded)
    return to_json(reply) if size <= LARGE_REPLY_BYTES else await _write_large(service, reply, size)


async def detokenize(
    service: Service, call: Call, served: ServedModel, body: Detokenize, *_: object
) -> bytes:
    text = await render.detokenize(service, call, served, body)

    def reply() -> Json:
        return {"prompt": cleaned_up(text.decode(), served.model)}

    if len(text) > LARGE_REPLY_BYTES:
        return await service.batcher.write_reply(lambda: to_json_in_steps(reply()), len(text))
    return to_json(reply())


async def derender(service: Service, call: Call, served: ServedModel, body: Addressed, *_: object) -> bytes:
    raise Unimplemented("only the engine parses a model's output; start the server with --upstream")


async def _write_large(service: Service, reply: object, size: int) -> bytes:
    return await service.batcher.write_reply(partial(to_json_in_steps, reply), size)
