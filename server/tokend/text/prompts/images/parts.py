"""An image among the parts of a message."""

from typing import Any

from tokend.text.spec import Json

# vLLM's name for an image part, and OpenAI's two.
_TYPES = frozenset({"image", "image_url", "input_image"})


class LocatedPart(dict[str, Any]):
    """A part that is elsewhere in the caller's request than in the chat made from it."""

    def __init__(self, part: Json, where: str) -> None:
        super().__init__(part)
        self.where = where


def is_image(part: Json) -> bool:
    kind = part.get("type")
    return "image_url" in part if kind is None else isinstance(kind, str) and kind in _TYPES


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"
