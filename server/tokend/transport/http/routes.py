"""vLLM's tokenizer routes. Each takes a request's body and gives its reply as a JSON value, or raises."""

import random
import re
import time
from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Raw

from tokend.errors import checked
from tokend.scheduling.calls import Call
from tokend.scheduling.service import Served, Service
from tokend.text.engine import ID_BYTES, unknown_id
from tokend.text.spec import Json
from tokend.text.tasks import Encoded, EncodeOptions
from tokend.transport.http import schema
from tokend.transport.http.chats import chat_of
from tokend.transport.http.parsing import parse_field, parse_ids, parse_request
from tokend.transport.http.replies import BadField, as_array, json_ids

Route = Callable[[Service, Call, bytes], Awaitable[object]]

# Not strict: like vLLM, they take "true" for true.
_TOKENIZE = msgspec.json.Decoder(schema.Tokenize, strict=False)
_DETOKENIZE = msgspec.json.Decoder(schema.Detokenize, strict=False)
_RENDER = msgspec.json.Decoder(schema.Render, strict=False)
_split_list = msgspec.json.Decoder(list[Raw]).decode
_OPENING = re.compile(rb"\[\s*(.)")
_LIST_OF_ID_LISTS = re.compile(rb"\[(?:\s*+\[[^]\[\"{]*+\]\s*+,?)++\]")
_STARTED = int(time.time())


async def tokenize(service: Service, call: Call, data: bytes) -> Json:
    request = parse_request(_TOKENIZE, data, service.limits)
    served = _select(service, call, request)
    is_chat = schema.is_set(request.messages)
    if is_chat == schema.is_set(request.prompt):
        raise BadField("prompt", "or messages must be given, but not both")
    options = EncodeOptions(_adds_special(request, is_chat), return_tokens=bool(request.return_token_strs))
    if is_chat:
        job = service.encode_chat(call, served, await chat_of(request, service, served.model), options)
    else:
        text = (await parse_field(request.prompt, "prompt", str, service.limits) or "").encode()
        job = service.encode(call, served, (text,), options)
    encoded = checked((await job)[0])
    return {
        "count": encoded.count,
        "max_model_len": served.model.max_length,
        "tokens": json_ids(as_array(encoded.ids)),
        "token_strs": encoded.tokens,
    }


async def detokenize(service: Service, call: Call, data: bytes) -> Json:
    request = parse_request(_DETOKENIZE, data, service.limits)
    served = _select(service, call, request)
    ids = await parse_ids(bytes(request.tokens), "tokens", service.limits)
    [text] = await service.decode(call, served, (ids,), skip_special_tokens=False)
    return {"prompt": checked(text).decode()}


async def render_chat(service: Service, call: Call, data: bytes) -> Json:
    request = parse_request(_RENDER, data, service.limits)
    served = _select(service, call, request)
    if request.kv_transfer_params and schema.is_set(request.kv_transfer_params.prompt_token_ids):
        raise BadField("kv_transfer_params", "cannot hold prompt_token_ids in place of the chat; remove them")
    options = _render_options(request, is_chat=True)
    [result] = await service.encode_chat(call, served, await chat_of(request, service, served.model), options)
    return _rendered(request, call, f"chatcmpl-{_request_id(request, call)}", checked(result))


async def render_completion(service: Service, call: Call, data: bytes) -> list[Json]:
    request = parse_request(_RENDER, data, service.limits)
    served = _select(service, call, request)
    for name in ("suffix", "prompt_embeds"):
        if schema.is_set(getattr(request, name)):
            raise BadField(name, "is not supported, since only the engine knows its ids; send it there")
    options = _render_options(request, is_chat=False)
    opening = _OPENING.match(request.prompt)
    if opening and opening[1] != b'"':
        results = await _given_ids(service, served, bytes(request.prompt), nested=opening[1] == b"[")
    else:
        texts = await _texts(service, request.prompt, is_list=bool(opening))
        results = [checked(result) for result in await service.encode(call, served, texts, options)]
    name = f"cmpl-{_request_id(request, call)}"
    return [
        _rendered(request, call, name if len(results) == 1 else f"{name}-{index}", encoded)
        for index, encoded in enumerate(results)
    ]


async def list_models(service: Service, call: Call, data: bytes) -> Json:
    card = {"object": "model", "created": _STARTED, "owned_by": "tokend", "parent": None, "permission": []}
    cards = [
        {"id": model.name, "root": model.name, "max_model_len": model.max_length, **card}
        for model in service.models
    ]
    return {"object": "list", "data": cards}


def _select(service: Service, call: Call, request: schema.Request) -> Served:
    return service.select(call, request.model or "", request.fingerprint)


def _adds_special(request: schema.Encode, is_chat: bool) -> bool:
    return not is_chat if request.add_special_tokens is None else request.add_special_tokens


def _render_options(request: schema.Render, is_chat: bool) -> EncodeOptions:
    keep = request.truncate_prompt_tokens
    if keep is not None and keep < 1:
        raise BadField(
            "truncate_prompt_tokens", "must be 1 or more: only the engine knows the length that -1 stands for"
        )
    return EncodeOptions(
        _adds_special(request, is_chat),
        # With no side named, vLLM has the tokenizer truncate, which spares the special tokens.
        max_tokens=None if request.truncation_side else keep,
        truncation_side="left",
        offsets="chars" if request.return_token_offsets else None,
    )


async def _texts(service: Service, prompt: Raw, is_list: bool) -> list[bytes]:
    if is_list:
        texts = await parse_field(prompt, "prompt", list, service.limits) or []
        service.check_batch_length(len(texts))
    else:
        texts = [await parse_field(prompt, "prompt", str, service.limits)]
    if not all(isinstance(text, str) for text in texts):
        raise _bad_prompt()
    return [text.encode() for text in texts]


async def _given_ids(service: Service, served: Served, prompt: bytes, nested: bool) -> list[Encoded]:
    service.limits.check("max_decode_ids", prompt.count(b",") + 1, "a request of {} ids")
    if nested:
        service.check_batch_length(prompt.count(b"[") - 1)
        if not _LIST_OF_ID_LISTS.fullmatch(prompt):
            raise _bad_prompt()
    results, vocab_size = [], served.model.engine.vocab_size
    for data in map(bytes, _split_list(prompt)) if nested else [prompt]:
        ids = await parse_ids(data, "prompt", service.limits)
        for position in (as_array(ids) >= vocab_size).nonzero()[0][:1]:
            raise unknown_id(int(as_array(ids)[position]), int(position), vocab_size)
        results.append(Encoded(ids, len(ids) // ID_BYTES))
    return results


def _bad_prompt() -> BadField:
    return BadField("prompt", "must be a string, or a list of strings, of ids or of lists of ids")


def _request_id(request: schema.Render, call: Call) -> str:
    return call.request_id[:128] or request.request_id or f"{random.getrandbits(64):016x}"


def _rendered(request: schema.Render, call: Call, request_id: str, encoded: Encoded) -> Json:
    if not encoded.count:
        raise BadField("prompt", "gives no ids; send some text")
    keep = request.truncate_prompt_tokens or encoded.count
    kept = slice(keep) if request.truncation_side == "right" else slice(-keep, None)
    reply = {
        "request_id": request_id,
        "model": call.model,
        "token_ids": json_ids(as_array(encoded.ids)[kept]),
        "sampling_params": {},
        "stream": bool(request.stream),
        "priority": request.priority or 0,
    }
    if encoded.offsets:
        reply["token_offsets"] = json_ids(as_array(encoded.offsets).reshape(-1, 2)[kept])
    if request.cache_salt is not None:
        reply["cache_salt"] = request.cache_salt
    return reply
