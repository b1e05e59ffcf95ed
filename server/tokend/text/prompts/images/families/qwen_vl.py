"""Qwen2-VL and its successors: an id for each square of pixels, within bounds on the image's area."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from tokend.errors import InvalidInput
from tokend.text.image_family import Files, Ids, ImageFamily, Positive, id_of, setting
from tokend.text.spec import Json

_HIGHEST_RATIO = 200
# `size` holds the two bounds too. Despite the names, they are areas.
_BOUNDS = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


@dataclass(frozen=True)
class QwenVl(ImageFamily):
    image_processor_type = "Qwen2VLImageProcessor"
    model_types = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
    kwarg_types: ClassVar[dict[str, Any]] = {
        "min_pixels": Positive,
        "max_pixels": Positive,
        "size": dict[Literal["shortest_edge", "longest_edge"], Positive],
    }
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"

    # The side in pixels of the square that one id covers.
    side: int
    min_pixels: int = 56 * 56
    max_pixels: int = 28 * 28 * 1280

    @classmethod
    def load(cls, files: Files) -> Self:
        config = files.image_processor
        side = setting(config, "patch_size", 14) * setting(config, "merge_size", 2)
        family = cls(id_of("<|image_pad|>", files.backend), None, side)
        bounds = {
            bound: setting(config, bound, setting(config.get("size"), edge, getattr(family, bound)))
            for edge, bound in _BOUNDS.items()
        }
        return family._with(bounds)

    def count(self, width: int, height: int) -> int:
        if max(width, height) / min(width, height) > _HIGHEST_RATIO:
            raise InvalidInput(
                f"has an aspect ratio over {_HIGHEST_RATIO}, which this model refuses; crop it"
            )
        # In floats and in this order, since the processor's rounding decides some sizes.
        side, edges = self.side, (width, height)
        squares = math.prod(round(edge / side) for edge in edges)
        if squares * side**2 > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            return math.prod(max(1, math.floor(edge / shrink / side)) for edge in edges)
        if squares * side**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (width * height))
            return math.prod(math.ceil(edge * grow / side) for edge in edges)
        return squares

    @property
    def highest_count(self) -> int:
        return max(self.max_pixels, self.min_pixels) // self.side**2

    def ids(self, count: int) -> Ids:
        return np.full(count, self.placeholder_id, np.uint32)

    def _with(self, kwargs: Json) -> Self:
        bounds = {_BOUNDS[edge]: area for edge, area in kwargs.pop("size", {}).items()}
        return replace(self, **bounds | kwargs)
