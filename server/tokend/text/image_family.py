"""What a family of models must say about its images, and how processor kwargs change that."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokend.errors import InvalidInput, checked
from tokend.text.backends.interface import Backend
from tokend.text.refusals import NeedsEngine
from tokend.text.spec import Json

Ids = NDArray[np.uint32]
Positive = Annotated[int, msgspec.Meta(gt=0, lt=1 << 40)]
# vLLM leaves these out of all that it does with an image.
OTHER_MEDIA_KWARGS = ("videos_kwargs", "audio_kwargs")
# Outside `images_kwargs`, vLLM hashes these and gives them to no image processor that lacks them.
_IGNORED_KWARGS = {
    *("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames"),
    *("sampling_rate", "use_audio_in_video"),
    *("min_pixels", "max_pixels", "max_soft_tokens", "do_pan_and_scan"),
}
_Number = bool | Annotated[int, msgspec.Meta(gt=-(1 << 62), lt=1 << 62)] | float
# The kwargs are hashed again for each image.
_Kwargs = Annotated[dict[Annotated[str, msgspec.Meta(max_length=64)], Any], msgspec.Meta(max_length=64)]


@dataclass(slots=True)
class Expansion:
    """A prompt with each image's ids in the place of its placeholder, and the offsets in step."""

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


@dataclass(frozen=True)
class Files:
    """What a family is built from."""

    image_processor: Json
    processor: Json
    model: Json
    backend: Backend


@dataclass(frozen=True)
class ImageFamily(ABC):
    # As the processor config and config.json name them.
    image_processor_type: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    # The type of each processor kwarg that is implemented. Each sets the field of its name.
    kwarg_types: ClassVar[dict[str, Any]]
    # What stands for an image in a message, for a template that takes only strings.
    placeholder: ClassVar[str]

    # The id that an image's ids replace.
    placeholder_id: int
    # The one among them that receives an embedding, or None if all do.
    embed_id: int | None

    @classmethod
    @abstractmethod
    def load(cls, files: Files) -> Self: ...

    @abstractmethod
    def count(self, width: int, height: int) -> int:
        """The embeddings of an image of this size. Raises InvalidInput with the end of a sentence.

        Swapping the two must not change it, since no image's orientation is read.
        """

    @property
    @abstractmethod
    def highest_count(self) -> int: ...

    @abstractmethod
    def ids(self, count: int) -> Ids:
        """All that replaces the placeholder of an image with this many embeddings."""

    def after_expansion(self, prompt: Expansion) -> None:  # noqa: B027 (most families need nothing)
        """Changes the prompt once every image is in it."""

    def with_kwargs(self, kwargs: Json) -> Self:
        """Those inside `images_kwargs` win over the others, as in vLLM."""
        skipped = ("images_kwargs", *OTHER_MEDIA_KWARGS)
        given = _converted("size or name", kwargs, _Kwargs).items()
        shared = {name: value for name, value in given if value is not None and name not in skipped}
        for name in _IGNORED_KWARGS.intersection(shared).difference(self.kwarg_types):
            _converted(name, shared.pop(name), _Number)
        scoped = _converted("images_kwargs", kwargs.get("images_kwargs", {}), _Kwargs)
        return self._with(self._checked(shared))._with(self._checked(scoped))

    def _with(self, kwargs: Json) -> Self:
        return replace(self, **kwargs)

    def _checked(self, kwargs: Json) -> Json:
        for name in kwargs.keys() - self.kwarg_types.keys():
            raise NeedsEngine(
                f"has {name[:40]!r}, which tokend does not implement for this model; "
                f"remove it, or use only {', '.join(self.kwarg_types)}"
            )
        return {name: _converted(name, value, self.kwarg_types[name]) for name, value in kwargs.items()}


def setting(config: Any, name: str, default: int) -> int:
    value = config.get(name) if isinstance(config, dict) else None
    return default if value is None else int(_converted(name, value, Positive))


def ids_of(text: str, backend: Backend) -> Ids:
    [ids] = backend.encode([text.encode()], add_special_tokens=False, split_special_tokens=False)
    return np.frombuffer(checked(ids), np.uint32)


def id_of(token: str, backend: Backend) -> int:
    if len(ids := ids_of(token, backend)) != 1:
        raise InvalidInput(f"needs the token {token!r}, which the tokenizer lacks")
    return int(ids[0])


def _converted(name: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"has a wrong {name} ({str(error)[:200]})") from None
