"""Whole request bodies, for HTTP and gRPC alike. Only a body's top level is read on the event loop."""

import asyncio
from collections.abc import Sequence

from tokend.errors import BadField, RequestError, checked
from tokend.scheduling.batch import Job
from tokend.scheduling.call import Call
from tokend.scheduling.service import ServedModel, Service
from tokend.text.prompts.apis.large_fields import packed_ids
from tokend.text.prompts.apis.requests import Body, Detokenize, OnePrompt, Request, Tokenize
from tokend.text.prompts.chat_encoder import Rendered
from tokend.text.tasks import Encoded, EncodeOptions

# A reply of more bytes than this is written off the event loop.
LARGE_REPLY_BYTES = 4 << 20
# Joining a body of more bytes than this, parsing it and queueing its prompt each get a turn of the loop.
LARGE_BODY_BYTES = 4 << 20
# What writing a prompt costs beyond its ids, and a token beyond its id, in bytes of ids.
_PROMPT_BYTES, _TOKEN_BYTES = 512, 16
_MAY_HAVE_PROMPT = (OnePrompt, Tokenize)


def submit(
    service: Service,
    call: Call,
    served: ServedModel,
    body: Body,
    options: EncodeOptions,
    return_text: bool = False,
    wants_json: bool = False,
) -> Job[Encoded | RequestError] | Job[Rendered]:
    if isinstance(body, _MAY_HAVE_PROMPT) and body.prompt is not None:
        # A copy of a long prompt should not wait in the queue beside the job's.
        text, body.prompt = body.prompt.encode(), ""
        return service.encode(call, served, (text,), options)
    escape_content = service.escape_content if body.escape_content is None else body.escape_content
    return service.encode_chat(
        call, served, Request(body, escape_content, return_text, wants_json=wants_json), options
    )


def prompts_of(result: Rendered) -> Sequence[Encoded]:
    """Raises if the request failed, or if an engine could not run it."""
    if isinstance(result, RequestError):
        raise result
    prompts = result if isinstance(result, list) else (result,)
    for prompt in prompts:
        if not prompt.count and not prompt.truncated:
            raise BadField("prompt", "gives no ids; send some text")
    return prompts


def reply_size(encoded: Encoded) -> int:
    size = _PROMPT_BYTES + len(encoded.ids) + len(encoded.offsets) + len(encoded.text)
    return size + _TOKEN_BYTES * len(encoded.tokens) if encoded.tokens else size


async def detokenize(service: Service, call: Call, served: ServedModel, body: Detokenize) -> bytes:
    served.model.check_engine_tokenizer()
    slices: list[bytes] = []
    for ids in packed_ids(body.tokens, "tokens", service.limits):
        if slices:
            await asyncio.sleep(0)
        slices.append(ids)
    [text] = await service.decode(call, served, (b"".join(slices),), skip_special_tokens=False)
    return checked(text)
