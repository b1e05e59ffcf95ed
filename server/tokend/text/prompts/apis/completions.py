"""Encodes a Completions request whose prompt is a list: of texts, of ids, or of lists of ids."""

import re

import msgspec
import numpy as np
from msgspec import Raw

from tokend.errors import BadField, checked
from tokend.text.backends.interface import unknown_id
from tokend.text.model import Model
from tokend.text.prompts.apis.large_fields import packed_ids, parse_field
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.tasks import Encoded, EncodeOptions

_FIRST_ITEM = re.compile(rb'\[\s*+(?:(?P<text>")|(?P<list>\[)|\d)')
_LISTS = re.compile(rb"\[(?:\s*+\[[^]\[\"{]*+\]\s*+,?)++\]")
_split_list = msgspec.json.Decoder(list[Raw]).decode


def encode_prompts(
    prompt: Raw, model: Model, options: EncodeOptions, limits: RequestLimits, threads: int
) -> list[Encoded]:
    first = _FIRST_ITEM.match(prompt)
    if not first:
        raise _bad_prompt()
    if first["text"]:
        texts: list[str] = parse_field(prompt, "prompt", list[str], limits)
        limits.check("max_batch_items", len(texts), "a batch of {} items")
        return list(map(checked, model.encode([text.encode() for text in texts], options, threads)))
    data = bytes(prompt)
    limits.check("max_decode_ids", data.count(b",") + 1, "a request of {} ids")
    if first["list"]:
        limits.check("max_batch_items", data.count(b"[") - 1, "a batch of {} items")
        if not _LISTS.fullmatch(data):
            raise _bad_prompt()
    # The caller's ids have no text, and none of them is known to be the post-processor's.
    options = msgspec.structs.replace(options, add_special_tokens=False, offsets=None)
    return [
        checked(model.apply_options(b"", _known_ids(field, model, limits), options))
        for field in (_split_list(data) if first["list"] else [prompt])
    ]


def _known_ids(field: Raw, model: Model, limits: RequestLimits) -> bytes:
    packed, vocab_size = b"".join(packed_ids(field, "prompt", limits)), model.backend.vocab_size
    ids = np.frombuffer(packed, "<u4")
    for position in (ids >= vocab_size).nonzero()[0][:1]:
        raise unknown_id(int(ids[position]), int(position), vocab_size)
    return packed


def _bad_prompt() -> BadField:
    return BadField("prompt", "must be a string, or a list of strings, of ids or of lists of ids")
