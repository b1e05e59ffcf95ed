"""Fits a request body: each try is the same body with fewer of its messages, each still the caller's JSON."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, structs

from tokend.text.prompts.apis.bodies import Responses
from tokend.text.prompts.apis.fields import ABSENT, Limits, parse_field
from tokend.text.prompts.fit import SAMPLE_OPTIONS, SHORT_QUESTION, fit, refuse_truncation
from tokend.text.tasks import Encoded, EncodeOptions

if TYPE_CHECKING:
    from tokend.text.prompts.apis.encoder import Request

_SHORT_QUESTION = Raw(msgspec.json.encode(SHORT_QUESTION))
_NOT_IN_SAMPLES = {"tools": ABSENT, "documents": ABSENT, "system": ABSENT, "instructions": None}


def fit_request(
    encode: Callable[["Request", EncodeOptions], Encoded],
    request: "Request",
    limit: int,
    options: EncodeOptions,
    limits: Limits,
) -> Encoded:
    refuse_truncation(options)
    body, name = request.body, "input" if isinstance(request.body, Responses) else "messages"
    bare = {field: value for field, value in _NOT_IN_SAMPLES.items() if hasattr(body, field)}

    def with_only(messages: list[Raw], **changes: Any) -> "Request":
        shorter = structs.replace(body, **{name: Raw(msgspec.json.encode(messages))}, **changes)
        return structs.replace(request, body=shorter, estimated_image_bytes=0)

    def read() -> tuple[list[Raw], list[Any]]:
        field = getattr(body, name)
        parsed = parse_field(field, name, Any, limits)
        return (msgspec.json.decode(field, type=list[Raw]), parsed) if isinstance(parsed, list) else ([], [])

    return fit(
        encode(request, options),
        limit,
        read,
        lambda messages: encode(with_only(messages), options),
        lambda messages: encode(with_only([*messages, _SHORT_QUESTION], **bare), SAMPLE_OPTIONS).count,
    )
