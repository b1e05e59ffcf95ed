"""Render, on a server that has an engine behind one of its models."""

from collections.abc import Sequence

from tokend.scheduling.call import Call
from tokend.scheduling.render import prompts_of, submit
from tokend.scheduling.service import Service
from tokend.text.backends.ids_json import ids_to_json
from tokend.text.prompts.apis.requests import PARSERS
from tokend.text.tasks import Encoded
from tokend.transport.rpc import messages, unary
from tokend.upstream.distrust import MOST_CHECKED_BYTES, Sample
from tokend.upstream.engines import Engines
from tokend.upstream.paths import RENDER
from tokend_client.proto import wire_pb2 as wire

_APIS = {wire.API_UNSPECIFIED: "chat"} | {wire.Api.Value(f"API_{api.upper()}"): api for api in RENDER}
_ONLY_COUNT = wire.EncodeOptions(count_only=True)


async def render(engines: Engines, service: Service, call: Call, data: bytes) -> bytes:
    request = messages.parse(wire.RenderRequest, data)
    if request.api not in _APIS:
        return await unary.render(service, call, data)
    api, text = _APIS[request.api], request.body
    body = PARSERS[api](text, service.limits)
    name = request.model or body.model or request.default_model
    served = service.select(call, name, request.fingerprint)
    if (forwarder := engines.forwarders.get(call.model)) is None:
        return await unary.render(service, call, data)
    service.select(call, name, body.fingerprint)
    if request.HasField("escape_content"):
        body.escape_content = request.escape_content
    # Of what a RenderRequest can add to its body, the engine knows nothing.
    can_forward = not (
        forwarder.is_only_local(body)
        or request.fingerprint
        or request.return_text
        or request.HasField("fit_tokens")
        or (request.HasField("options") and request.options != _ONLY_COUNT)
    )

    async def local() -> Sequence[Encoded]:
        options = messages.merge_into_body(request, body, served.chats.encoder)
        [result] = await submit(service, call, served, body, options, request.return_text)
        return prompts_of(result)

    async def remote() -> Sequence[Encoded]:
        prompts = await forwarder.prompts(call, RENDER[api], forwarder.for_ids(text, name, api))
        return [Encoded(b"", each.count, images=each.images) for each in prompts] if only_counts else prompts

    only_counts = request.options.count_only
    prompts, is_local = await forwarder.answer(body, text, local, remote if can_forward else None)
    if is_local and can_forward and len(text) < MOST_CHECKED_BYTES and forwarder.wants_check(api, body):
        fields = [
            b'{"input_tokens":%d}' % each.count
            if only_counts
            else b'{"token_ids":%b}' % ids_to_json(each.ids)
            for each in prompts
        ]
        forwarder.check(
            Sample(RENDER[api], forwarder.for_ids(text, name, api), b"[%b]" % b",".join(fields), False)
        )
    return await unary.write_prompts(service, prompts)
