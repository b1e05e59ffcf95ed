"""Every bound on a worker. Each field is also a flag of `tokend serve`, with its help text here."""

from dataclasses import dataclass, field, fields
from typing import Any

from tokend.errors import OverLimit
from tokend.text.prompts.images.limits import DEFAULT_IMAGE_LIMITS
from tokend.text.prompts.json_input import DEFAULT_JSON_LIMITS
from tokend.text.prompts.renderers.template import DEFAULT_MAX_RENDER_BYTES

KIB = 1 << 10
MIB = 1 << 20


def flag(default: float, description: str, minimum: int = 1) -> Any:
    return field(default=default, metadata={"help": description, "minimum": minimum})


@dataclass(frozen=True, slots=True)
class Limits:
    max_request_bytes: int = flag(32 * MIB, "One request, decompressed.")
    max_batch_items: int = flag(16384, "Texts or sequences per request.")
    max_decode_ids: int = flag(6_000_000, "Ids per decode or step.")
    max_chat_messages: int = flag(16384, "Messages per chat.")
    max_json_depth: int = flag(DEFAULT_JSON_LIMITS.depth, "Nesting of JSON.")
    max_json_values: int = flag(DEFAULT_JSON_LIMITS.values, "Values per chat, taking 60 bytes each.")
    max_render_bytes: int = flag(DEFAULT_MAX_RENDER_BYTES, "One rendered chat.")
    max_images: int = flag(DEFAULT_IMAGE_LIMITS.images, "Images per chat.", 0)
    max_image_bytes: int = flag(DEFAULT_IMAGE_LIMITS.bytes, "One image file.")
    max_image_pixels: int = flag(DEFAULT_IMAGE_LIMITS.pixels, "Width times height; Pillow's own limit.")
    max_image_tokens: int = flag(DEFAULT_IMAGE_LIMITS.tokens, "Image ids per chat.")
    max_stop_strings: int = flag(64, "Stop strings, or stop ids, per sequence.")
    max_stop_bytes: int = flag(1024, "One stop string.")
    max_streams: int = flag(1024, "gRPC streams per worker.")
    max_sequences: int = flag(16384, "Sequences per decode stream.")
    max_inflight_bytes: int = flag(256 * MIB, "A worker's bodies, queued work, sequences and unread replies.")
    max_working_bytes: int = flag(0, "Memory of all running backends; 0: unlimited.", 0)
    max_queue_bytes: int = flag(64 * MIB, "Work waiting per worker and lane.")
    max_queue_ms: int = flag(2000, "Refuse work that would wait longer.")

    def check(self, name: str, amount: int, what: str) -> None:
        """`what` describes the amount, with {} standing for it."""
        limit: int = getattr(self, name)
        if amount > limit:
            raise OverLimit(what.format(amount), limit, f"--{flag_name(name)}")

    def by_flag(self) -> dict[str, int]:
        return {flag_name(limit.name): getattr(self, limit.name) for limit in fields(self)}


@dataclass(frozen=True, slots=True)
class Tuning:
    batch_bytes: int = flag(256 * KIB, "Work per backend call; 0: no batching.", 0)
    batch_wait_ms: float = flag(0.0, "An idle lane's wait for more work.", 0)
    short_bytes: int = flag(16 * KIB, "Largest request of the short lane.", 0)
    inline_bytes: int = flag(32 * KIB, "Largest batch run on the event loop.", 0)
    chat_cache_bytes: int = flag(64 * MIB, "What a worker may keep of earlier chats; 0: nothing.", 0)


def flag_name(field_name: str) -> str:
    return field_name.replace("_", "-")
