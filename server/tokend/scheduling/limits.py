"""Every bound on a worker. Each field is also a flag of `tokend serve`, with its help text here."""

from dataclasses import dataclass, field, fields
from typing import Any

from tokend.errors import OverLimit
from tokend.text.chat import DEFAULT_MAX_RENDER_BYTES
from tokend.text.images.limits import DEFAULT_IMAGE_LIMITS
from tokend.text.json_input import DEFAULT_JSON_LIMITS

KIB = 1 << 10
MIB = 1 << 20


def flag(default: float, description: str, minimum: int = 1) -> Any:
    return field(default=default, metadata={"help": description, "minimum": minimum})


@dataclass(frozen=True, slots=True)
class Limits:
    max_request_bytes: int = flag(32 * MIB, "Size of one request, after decompression.")
    max_batch_items: int = flag(16384, "Texts or sequences in one batch request.")
    max_decode_ids: int = flag(6_000_000, "Ids in one decode request or stream step.")
    max_chat_messages: int = flag(16384, "Messages in one chat.")
    max_json_depth: int = flag(DEFAULT_JSON_LIMITS.depth, "Nesting of the JSON in a request.")
    max_json_values: int = flag(
        DEFAULT_JSON_LIMITS.values, "Values in the JSON of a chat; each can take 60 bytes to hold."
    )
    max_render_bytes: int = flag(DEFAULT_MAX_RENDER_BYTES, "Size of one rendered chat.")
    max_images: int = flag(DEFAULT_IMAGE_LIMITS.images, "Images in one chat.", 0)
    max_image_bytes: int = flag(DEFAULT_IMAGE_LIMITS.bytes, "Size of one image's file.")
    max_image_pixels: int = flag(DEFAULT_IMAGE_LIMITS.pixels, "One image's width times its height.")
    max_image_tokens: int = flag(DEFAULT_IMAGE_LIMITS.tokens, "Ids that the images of one chat become.")
    max_stop_strings: int = flag(64, "Stop strings of one sequence; its stop ids have the same limit.")
    max_stop_bytes: int = flag(1024, "Size of one stop string.")
    max_streams: int = flag(1024, "Open gRPC streams of a worker.")
    max_sequences: int = flag(16384, "Open sequences of one decode stream.")
    max_inflight_bytes: int = flag(
        256 * MIB, "All that a worker holds for callers: bodies, queued work, open sequences, unread replies."
    )
    max_working_bytes: int = flag(
        0, "Memory that the engines of all workers may take at once, as they run. 0 means no limit.", 0
    )
    max_queue_bytes: int = flag(64 * MIB, "Requests waiting in each of a worker's two lanes.")
    max_queue_ms: int = flag(2000, "A lane refuses new work that would have to wait longer than this.")

    def check(self, name: str, amount: int, what: str) -> None:
        """`what` describes the amount, with {} standing for it."""
        limit: int = getattr(self, name)
        if amount > limit:
            raise OverLimit(what.format(amount), limit, f"--{flag_name(name)}")

    def by_flag(self) -> dict[str, int]:
        return {flag_name(limit.name): getattr(self, limit.name) for limit in fields(self)}


@dataclass(frozen=True, slots=True)
class Tuning:
    batch_bytes: int = flag(256 * KIB, "Work that goes to the engine together. 0 turns batching off.", 0)
    batch_wait_ms: float = flag(0.0, "How long an idle lane waits for a batch to fill.", 0)
    short_bytes: int = flag(16 * KIB, "Requests up to this size take the short lane.", 0)
    inline_bytes: int = flag(
        8 * KIB, "Batches up to this size cost less than a thread hand-off, and run on the event loop.", 0
    )
    chat_cache_bytes: int = flag(64 * MIB, "A worker's cache of chat history. 0 turns it off.", 0)


def flag_name(field_name: str) -> str:
    return field_name.replace("_", "-")
