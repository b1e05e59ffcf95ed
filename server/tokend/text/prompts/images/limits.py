"""The bounds on one chat's images."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ImageLimits:
    images: int = 512
    bytes: int = 20 << 20
    # Pillow's own limit, and vLLM's.
    pixels: int = 178_956_970
    tokens: int = 1 << 18


DEFAULT_IMAGE_LIMITS = ImageLimits()
