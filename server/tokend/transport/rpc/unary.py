"""The unary methods. Each takes a request's bytes and gives its reply's, or raises."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

from tokend.errors import RequestError, checked
from tokend.scheduling.call import Call
from tokend.scheduling.render import LARGE_BODY_BYTES, LARGE_REPLY_BYTES, prompts_of, reply_size, submit
from tokend.scheduling.service import Service
from tokend.text.tasks import Encoded
from tokend.transport.rpc import messages
from tokend_client.proto import wire_pb2 as wire

T = TypeVar("T")
Handler = Callable[[Service, Call, bytes], Coroutine[Any, Any, bytes]]

_VERSION = version("tokend")
# A page is built on the event loop, so it is kept to a few milliseconds.
_PAGE_TOKENS = 4096
# What writing an item of a batch costs beyond its text, in bytes of text.
_ITEM_BYTES = 512
# No option makes a large reply of a text this short.
_SHORT_TEXT_BYTES = 16 << 10


async def encode(service: Service, call: Call, data: bytes) -> bytes:
    text, model, fingerprint, options = messages.read_text(data)
    [result] = await service.encode(call, service.select(call, model, fingerprint), (text,), options)
    if isinstance(result, RequestError):
        raise result
    if len(text) <= _SHORT_TEXT_BYTES or (size := reply_size(result)) <= LARGE_REPLY_BYTES:
        return messages.encoding_reply(result)
    return await _write(service, partial(messages.encoding_reply, result), size)


async def encode_chat(service: Service, call: Call, data: bytes) -> bytes:
    served, request, options = await _read(partial(messages.read_chat, service, call, data), data)
    [result] = await service.encode_chat(call, served, request, options, data)
    encoded = checked(result)
    assert isinstance(encoded, Encoded)
    return await _write(service, partial(messages.chat_reply, encoded), reply_size(encoded))


async def render(service: Service, call: Call, data: bytes) -> bytes:
    request = messages.parse(wire.RenderRequest, data)
    data, return_text = request.body, request.return_text
    if is_large := len(data) > LARGE_BODY_BYTES:
        await asyncio.sleep(0)
    served, body, options = messages.read_body(service, call, request, data)
    del request  # Its copy of the body should not wait in the queue.
    if is_large:
        await asyncio.sleep(0)
    [result] = await submit(service, call, served, body, options, return_text)
    return await write_prompts(service, prompts_of(result))


def write_prompts(service: Service, prompts: Sequence[Encoded]) -> Awaitable[bytes]:
    return _write(service, partial(messages.render_reply, prompts), sum(map(reply_size, prompts)))


async def encode_batch(service: Service, call: Call, data: bytes) -> bytes:
    await _read(partial(messages.check_item_count, service, data, "max_batch_items"), data)
    request = messages.parse(wire.EncodeBatchRequest, data)
    served = service.select(call, request.model, request.fingerprint)
    service.check_batch_length(len(request.texts))
    results = await service.encode(call, served, list(request.texts), messages.options_of(request))
    return await _write_batch(service, results)


async def decode(service: Service, call: Call, data: bytes) -> bytes:
    request = await _read(partial(messages.parse_with_ids, wire.DecodeRequest, data), data)
    served = service.select(call, request.model, request.fingerprint)
    skip = messages.flag(request, "skip_special_tokens", True)
    [result] = await service.decode(call, served, (request.ids,), skip)
    return await _write(service, partial(messages.text_reply, text := checked(result)), len(text))


async def decode_batch(service: Service, call: Call, data: bytes) -> bytes:
    await _read(partial(messages.check_item_count, service, data, "max_batch_items"), data)
    request = await _read(partial(messages.parse_with_ids, wire.DecodeBatchRequest, data), data)
    served = service.select(call, request.model, request.fingerprint)
    service.check_batch_length(len(request.sequences))
    skip = messages.flag(request, "skip_special_tokens", True)
    results = await service.decode(call, served, [sequence.ids for sequence in request.sequences], skip)
    return await _write_batch(service, results)


async def get_info(service: Service, call: Call, data: bytes) -> bytes:
    messages.parse(wire.GetInfoRequest, data)
    return wire.GetInfoResponse(
        models=[
            wire.ModelInfo(
                name=model.name,
                vocab_size=model.backend.vocab_size,
                special_ids=model.special_ids,
                engine=model.backend.name,
                engine_reason=model.backend_reason,
                fingerprint=model.fingerprint,
                full_fingerprint=model.fingerprint,
                aliases=model.aliases,
                warnings=model.warnings,
                serves_images=not isinstance(model.image_family, str),
                has_chat_template=bool(model.chat_templates),
                uses_tools=service.uses_tools(model),
                max_length=model.max_length,
                all_special_ids=[token.id for token in model.added_tokens if token.special],
            )
            for model in service.models
        ],
        limits=service.limits.by_flag(),
        version=_VERSION,
        workers=service.worker_table.workers,
        worker=service.worker,
        server_id=service.worker_table.server_id,
    ).SerializeToString()


async def get_vocabulary(service: Service, call: Call, data: bytes) -> bytes:
    request = messages.parse(wire.GetVocabularyRequest, data)
    model = service.select(call, request.model, request.fingerprint).model
    ids = range(request.first_id, model.backend.vocab_size)[:_PAGE_TOKENS]
    added = model.vocabulary.added  # The backend would spell these as normalized.
    tokens = [added[each].content if each in added else model.backend.token(each) or "" for each in ids]
    reply = wire.GetVocabularyResponse(tokens=tokens)
    if request.first_id == 0:
        derived = {
            "added_tokens": {token.content: token.id for token in model.added_tokens},
            "prefix_ids": model.prefix_ids,
            "suffix_ids": model.suffix_ids,
            "chat_templates": model.chat_templates,
            "template_args": model.render_settings.template_args,
        }
        reply.attributes_json = json.dumps(model.attributes | derived).encode()
    return reply.SerializeToString()


async def _read(read: Callable[[], T], data: bytes) -> T:
    return await asyncio.to_thread(read) if len(data) > messages.LARGE_BYTES else read()


async def _write(service: Service, write: Callable[[], bytes], size: int) -> bytes:
    return await service.batcher.write_reply(write, size) if size > LARGE_REPLY_BYTES else write()


async def _write_batch(service: Service, results: Sequence[Encoded | bytes | RequestError]) -> bytes:
    size = sum([reply_size(each) for each in results if isinstance(each, Encoded)])
    size += sum([_ITEM_BYTES + len(each) for each in results if isinstance(each, bytes)])
    return await _write(service, partial(messages.batch_reply, results), size)
