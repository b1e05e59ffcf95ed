"""What callers ask of a model, and what they get back."""

from typing import Any, Literal

from msgspec import Struct

OffsetUnit = Literal["bytes", "chars", "utf16"]


class EncodeOptions(Struct, frozen=True, gc=False):
    add_special_tokens: bool = True
    split_special_tokens: bool = False
    max_tokens: int | None = None
    # The end that loses ids.
    truncation_side: Literal["left", "right"] = "right"
    count_only: bool = False
    return_tokens: bool = False
    offsets: OffsetUnit | None = None
    # The tokenizer spares the ids that its post-processor adds. A slice spares nothing.
    truncation: Literal["tokenizer", "slice"] = "tokenizer"
    # A prompt that is longer, after any truncation, is refused.
    max_prompt_tokens: int | None = None
    # Tokens are given as their text, as Mistral's tokenizer does, and not in the vocabulary's spelling.
    tokens_as_text: bool = False


class ImageSpan(Struct, gc=False):
    offset: int
    length: int
    hash: str
    # A bool for each id: whether an embedding takes its place. None if one does for all.
    is_embed: bytes | None


class Encoded(Struct, gc=False):
    ids: bytes
    count: int
    truncated: bool = False
    tokens: list[str] | None = None
    # Start and end of each token, packed like ids.
    offsets: bytes = b""
    # For chats: the rendered prompt, if asked for.
    text: bytes = b""
    # The size of a chat's rendered prompt.
    text_bytes: int = 0
    images: list[ImageSpan] | None = None
    # None unless fit_tokens was asked for.
    dropped_messages: int | None = None
    # The Chat that was read, before any fitting.
    chat: Any = None
    # `ids` as a JSON array, if that was at hand.
    ids_json: bytes = b""
