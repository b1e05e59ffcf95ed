"""Gemma 3: a fixed number of ids for an image, and as many again for each crop of pan-and-scan."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from msgspec import Meta

from tokend.text.backends.interface import Backend
from tokend.text.image_family import Expansion, Files, Ids, ImageFamily, Positive, id_of, ids_of, setting


@dataclass(frozen=True)
class Gemma3(ImageFamily):
    image_processor_type = "Gemma3ImageProcessor"
    model_types = ("gemma3",)
    kwarg_types: ClassVar[dict[str, Any]] = {
        "do_pan_and_scan": bool,
        "pan_and_scan_min_crop_size": Positive,
        "pan_and_scan_max_num_crops": Positive,
        "pan_and_scan_min_ratio_to_activate": Annotated[float, Meta(ge=0, lt=1e9)],
    }
    placeholder = "<start_of_image>"

    backend: Backend
    # The ids of one, two, three and four newlines.
    newlines: tuple[int, ...]
    per_view: int
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: int = 256
    pan_and_scan_max_num_crops: int = 4
    pan_and_scan_min_ratio_to_activate: float = 1.2

    @classmethod
    def load(cls, files: Files) -> Self:
        backend = files.backend
        id_of("<end_of_image>", backend)
        return cls(
            id_of(cls.placeholder, backend),
            id_of("<image_soft_token>", backend),
            backend,
            tuple(id_of("\n" * length, backend) for length in (1, 2, 3, 4)),
            setting(files.processor, "image_seq_length", 256),
        )

    def count(self, width: int, height: int) -> int:
        return self.per_view * (1 + self._crops(max(width, height), min(width, height)))

    @property
    def highest_count(self) -> int:
        return self.per_view * (1 + self.do_pan_and_scan * self.pan_and_scan_max_num_crops)

    def ids(self, count: int) -> Ids:
        text = view = f"\n\n{self.placeholder}{'<image_soft_token>' * self.per_view}<end_of_image>\n\n"
        if crops := count // self.per_view - 1:
            views = " ".join([view] * crops)
            text = f"Here is the original image {view} and here are some crops to help you see better {views}"
        return ids_of(text, self.backend)

    def after_expansion(self, prompt: Expansion) -> None:
        """An image's newlines join their neighbours, in vLLM's order."""
        one, two, three, four = self.newlines
        prompt.merge(one, two, three)
        prompt.merge(two, one, three)
        prompt.merge(two, two, four)

    def _crops(self, long: int, short: int) -> int:
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return 0
        smallest = self.pan_and_scan_min_crop_size
        wanted = min(long // smallest, math.floor(long / short + 0.5))
        crops = min(max(wanted, 2), self.pan_and_scan_max_num_crops)
        return crops if min(math.ceil(long / crops), short) >= smallest else 0
