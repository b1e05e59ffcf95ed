"""The bounds on one request. Each field is also a flag of `tokend serve`, with its help text here."""

from dataclasses import dataclass, field
from typing import Any

from tokend.errors import OverLimit


def flag(default: float, description: str, minimum: int = 1) -> Any:
    return field(default=default, metadata={"help": description, "minimum": minimum})


@dataclass(frozen=True, slots=True)
class RequestLimits:
    max_request_bytes: int = flag(32 << 20, "One request, decompressed.")
    max_batch_items: int = flag(16384, "Texts or sequences per request.")
    max_decode_ids: int = flag(6_000_000, "Ids per decode or step.")
    max_chat_messages: int = flag(16384, "Messages per chat.")
    max_json_depth: int = flag(64, "Nesting of JSON.")
    max_json_values: int = flag(1_000_000, "Values per chat, taking 60 bytes each.")
    max_render_bytes: int = flag(32 << 20, "One rendered chat.")
    max_images: int = flag(512, "Images per chat.", 0)
    max_image_bytes: int = flag(20 << 20, "One image file.")
    max_image_pixels: int = flag(178_956_970, "Width times height; Pillow's own limit.")
    max_image_tokens: int = flag(1 << 18, "Image ids per chat.")

    def check(self, name: str, amount: int, what: str) -> None:
        """`what` describes the amount, with {} standing for it."""
        limit: int = getattr(self, name)
        if amount > limit:
            raise OverLimit(what.format(amount), limit, f"--{flag_name(name)}")


def flag_name(field_name: str) -> str:
    return field_name.replace("_", "-")


DEFAULT_LIMITS = RequestLimits()
