"""Gemma 4: an image is scaled to a budget of soft tokens, and keeps its aspect ratio."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np

from tokend.text.image_family import Files, Ids, ImageFamily, id_of, setting


@dataclass(frozen=True)
class Gemma4(ImageFamily):
    image_processor_type = "Gemma4ImageProcessor"
    model_types = ("gemma4",)
    kwarg_types: ClassVar[dict[str, Any]] = {"max_soft_tokens": Literal[70, 140, 280, 560, 1120]}
    placeholder = "<|image|>"

    begin_id: int
    end_id: int
    # The side in pixels of the square that one soft token covers.
    side: int
    max_soft_tokens: int

    @classmethod
    def load(cls, files: Files) -> Self:
        # vLLM counts by the vision tower's config, whatever the processor's says.
        vision = files.model.get("vision_config")
        return cls(
            soft_id := id_of(cls.placeholder, files.backend),
            soft_id,
            id_of("<|image>", files.backend),
            id_of("<image|>", files.backend),
            setting(vision, "patch_size", 16) * setting(vision, "pooling_kernel_size", 3),
            setting(vision, "default_output_length", setting(files.image_processor, "max_soft_tokens", 280)),
        )

    def count(self, width: int, height: int) -> int:
        # In floats and in this order, since the processor's rounding decides some sizes.
        scale = math.sqrt(self.max_soft_tokens * self.side**2 / (width * height))
        squares = math.floor(scale * width / self.side) * math.floor(scale * height / self.side)
        # An image too thin for one row gets one.
        return squares or min(max(width, height) // min(width, height), self.max_soft_tokens)

    @property
    def highest_count(self) -> int:
        return self.max_soft_tokens

    def ids(self, count: int) -> Ids:
        ids = np.full(count + 2, self.placeholder_id, np.uint32)
        ids[0], ids[-1] = self.begin_id, self.end_id
        return ids
