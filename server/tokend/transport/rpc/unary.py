"""The unary methods. Each takes a request's bytes and gives its reply's, or raises."""

import json
from importlib.metadata import version

from tokend.errors import RequestError, checked
from tokend.scheduling.call import Call
from tokend.scheduling.service import Service
from tokend.transport.rpc import messages
from tokend_client.proto import wire_pb2 as wire

_VERSION = version("tokend")
# A page is built on the event loop, so it is kept to a few milliseconds.
_PAGE_TOKENS = 4096


async def encode(service: Service, call: Call, data: bytes) -> bytes:
    [result] = await messages.submit_text(service, call, data)
    return messages.encoding_reply(checked(result))


async def encode_chat(service: Service, call: Call, data: bytes) -> bytes:
    [result] = await messages.submit_chat(service, call, data)
    return messages.chat_reply(checked(result))


async def render(service: Service, call: Call, data: bytes) -> bytes:
    [result] = await messages.submit_body(service, call, data)
    return messages.render_reply(result)


async def encode_batch(service: Service, call: Call, data: bytes) -> bytes:
    messages.check_item_count(service, data, "max_batch_items")
    request = messages.parse(wire.EncodeBatchRequest, data)
    served = service.select(call, request.model, request.fingerprint)
    service.check_batch_length(len(request.texts))
    reply = wire.EncodeBatchResponse()
    for result in await service.encode(call, served, list(request.texts), messages.options_of(request)):
        if isinstance(result, RequestError):
            reply.results.add(error=messages.error_reply(result))
        else:
            reply.results.add().encoding.MergeFromString(messages.encoding_reply(result))
    return reply.SerializeToString()


async def decode(service: Service, call: Call, data: bytes) -> bytes:
    request = messages.parse_with_ids(wire.DecodeRequest, data)
    served = service.select(call, request.model, request.fingerprint)
    skip = messages.flag(request, "skip_special_tokens", True)
    [result] = await service.decode(call, served, (request.ids,), skip)
    return wire.DecodeResponse(text=checked(result)).SerializeToString()


async def decode_batch(service: Service, call: Call, data: bytes) -> bytes:
    messages.check_item_count(service, data, "max_batch_items")
    request = messages.parse_with_ids(wire.DecodeBatchRequest, data)
    served = service.select(call, request.model, request.fingerprint)
    service.check_batch_length(len(request.sequences))
    skip = messages.flag(request, "skip_special_tokens", True)
    reply = wire.DecodeBatchResponse()
    for result in await service.decode(call, served, [sequence.ids for sequence in request.sequences], skip):
        if isinstance(result, RequestError):
            reply.results.add(error=messages.error_reply(result))
        else:
            reply.results.add(text=result)
    return reply.SerializeToString()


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
    added = model.vocabulary.added  # The engine would spell these as normalized.
    tokens = [added[each].content if each in added else model.backend.token(each) or "" for each in ids]
    reply = wire.GetVocabularyResponse(tokens=tokens)
    if request.first_id == 0:
        derived = {
            "added_tokens": {token.content: token.id for token in model.added_tokens},
            "prefix_ids": model.prefix_ids,
            "suffix_ids": model.suffix_ids,
            "chat_templates": model.chat_templates,
        }
        reply.attributes_json = json.dumps(model.attributes | derived).encode()
    return reply.SerializeToString()
