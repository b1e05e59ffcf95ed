"""Fits a request body: each try is the same body with fewer of its messages, each still the caller's JSON."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw, structs

from tokend.text.prompts.apis.bodies import Request, Responses
from tokend.text.prompts.apis.fields import ABSENT, Limits, parse_field
from tokend.text.prompts.fit import SHORT_QUESTION, fit
from tokend.text.tasks import Encoded, EncodeOptions

_SHORT_QUESTION = Raw(msgspec.json.encode(SHORT_QUESTION))
_NOT_IN_SAMPLES = {"tools": ABSENT, "documents": ABSENT, "system": ABSENT, "instructions": None}


def fit_request(
    encode: Callable[[Request, EncodeOptions], Encoded],
    request: Request,
    limit: int,
    options: EncodeOptions,
    limits: Limits,
) -> Encoded:
    body, name = request.body, "input" if isinstance(request.body, Responses) else "messages"
    bare = {field: value for field, value in _NOT_IN_SAMPLES.items() if hasattr(body, field)}

    def encode_only(messages: list[Raw], options: EncodeOptions, is_sample: bool) -> Encoded:
        changes = {name: Raw(msgspec.json.encode(messages)), **(bare if is_sample else {})}
        shorter = structs.replace(request, body=structs.replace(body, **changes), estimated_image_bytes=0)
        return encode(shorter, options)

    def read() -> tuple[list[Raw], list[Any]]:
        field = getattr(body, name)
        parsed = parse_field(field, name, Any, limits)
        return (msgspec.json.decode(field, type=list[Raw]), parsed) if isinstance(parsed, list) else ([], [])

    return fit(encode(request, options), limit, options, read, encode_only, _SHORT_QUESTION)
