"""Tells where the engine's reply differs from tokend's, without quoting either."""

from typing import Any

import msgspec

from tokend.text.spec import Json
from tokend.upstream.distrust import Sample

# The id is random, and the model's name may have been replaced with one that the engine knows.
_IGNORED = ("request_id", "model")
# The keys of any other object may be a caller's text.
_OPENED = ("sampling_params", "parse_context", "features")
_OF_IDS = {"token_ids", "input_tokens"}


def differences(sample: Sample, reply: bytes) -> list[str]:
    try:
        ours, theirs = _prompts(sample.reply), _prompts(reply)
    except (msgspec.DecodeError, RecursionError):
        return ["the form of the reply"]
    if len(ours) != len(theirs):
        return ["the number of prompts"]
    places = {
        _place(name, own.get(name), other.get(name)): None
        for own, other in zip(ours, theirs, strict=True)
        for name in (own | other if sample.is_whole else own.keys() & _OF_IDS)
        if own.get(name) != other.get(name)
    }
    return list(places)[:16]


def _prompts(reply: bytes) -> list[Json]:
    prompts: Json | list[Json] = msgspec.json.decode(reply, type=Json | list[Json])
    return list(map(_flattened, prompts if isinstance(prompts, list) else [prompts]))


def _flattened(prompt: Json) -> Json:
    fields = {name: value for name, value in prompt.items() if name not in _IGNORED}
    for name in _OPENED:
        if isinstance(fields.get(name), dict):
            fields |= {f"{name}.{key}": value for key, value in fields.pop(name).items()}
    if isinstance(ids := fields.get("token_ids"), list):
        fields["input_tokens"] = len(ids)
    return fields


def _place(name: str, ours: Any, theirs: Any) -> str:
    if not (isinstance(ours, list) and isinstance(theirs, list)):
        return name
    differing = (index for index, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1])
    return f"{name}[{next(differing, min(len(ours), len(theirs)))}]"
