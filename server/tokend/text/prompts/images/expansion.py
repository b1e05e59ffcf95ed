"""Puts each image's ids in the place of its placeholder, and keeps the offsets in step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.uint32]


@dataclass(slots=True)
class Expansion:
    ids: Ids
    # A row for each id, if they were asked for. An image's ids all have those of its placeholder.
    offsets: Ids | None
    # Where each image's ids begin.
    starts: NDArray[np.intp]

    @classmethod
    def of(
        cls, ids: Ids, offsets: Ids | None, places: NDArray[np.intp], images: Sequence[Ids]
    ) -> "Expansion":
        """`places` has the index in `ids` of each image's placeholder."""
        pieces: list[Ids] = []
        done = 0
        for place, image in zip(places.tolist(), images, strict=True):
            pieces += ids[done:place], image
            done = place + 1
        growth = np.array([len(image) - 1 for image in images])
        if offsets is not None:
            offsets = np.insert(
                offsets, places.repeat(growth), offsets[places].repeat(growth, axis=0), axis=0
            )
        return cls(np.concatenate([*pieces, ids[done:]]), offsets, places + growth.cumsum() - growth)

    def merge(self, first: int, second: int, merged: int) -> None:
        """Replaces each such pair of ids, from the left."""
        pairs: list[int] = []
        for index in np.flatnonzero((self.ids[:-1] == first) & (self.ids[1:] == second)).tolist():
            if not pairs or pairs[-1] + 1 < index:
                pairs.append(index)
        if not pairs:
            return
        kept = np.array(pairs)
        self.ids[kept] = merged
        self.ids = np.delete(self.ids, kept + 1)
        if self.offsets is not None:
            self.offsets[kept, 1] = self.offsets[kept + 1, 1]
            self.offsets = np.delete(self.offsets, kept + 1, axis=0)
        self.starts -= np.searchsorted(kept, self.starts)
