"""One chat's images, from its parts to its ids.

`add` reads each part while the messages are prepared, and leaves the template a part with no file in it.
The template writes one placeholder for each, and the prompt is encoded like any other. Then
`apply_options` replaces the placeholders, first to last. As in vLLM, one that was typed counts too, and any
that are left over stay as they are.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import structs

from tokend.errors import (
    BadField,
    InvalidInput,
    OverLimit,
    checked,
)
from tokend.text.image_family import Expansion, ImageFamily
from tokend.text.model import Model
from tokend.text.prompts.images.parts import LocatedPart
from tokend.text.prompts.request_limits import RequestLimits
from tokend.text.refusals import FieldNeedsEngine, NeedsEngine
from tokend.text.spec import Json
from tokend.text.tasks import Encoded, EncodeOptions, ImageSpan


class ChatImages:
    # A request's `mm_processor_kwargs` and `media_io_kwargs`. Only an image looks at them.
    kwargs: Json = {}  # noqa: RUF012 (replaced, never changed)
    media_kwargs: Json = {}  # noqa: RUF012

    def __init__(self, model: Model, limits: RequestLimits) -> None:
        self._model, self._limits = model, limits
        self._family: ImageFamily | None = None
        # The embeddings, the hash and the bytes of base64 of each image.
        self.found: list[tuple[int, str, int]] = []
        self._tokens = self.inline_bytes = 0

    def add(self, part: Json, where: str) -> None:
        where = part.where if isinstance(part, LocatedPart) else where
        family = self._family = self._family or self._configured_family(where)
        # Not at the top: without the extra there is no family, and this is never reached.
        from tokend.text.prompts.images.files import read_image

        limits = self._limits
        if len(self.found) >= limits.max_images:
            raise OverLimit("the number of images in the chat", limits.max_images, "--max-images")
        try:
            image = read_image(part, self._model.mm_hash_model or self._model.name, self.kwargs, limits)
            count = family.count(image.width, image.height)
        except InvalidInput as error:
            error.args = (f"the image at {where} {error}",)
            raise
        self._tokens += count
        if self._tokens > limits.max_image_tokens:
            raise OverLimit(
                "the number of ids for the chat's images", limits.max_image_tokens, "--max-image-tokens"
            )
        self.found.append((count, image.hash, image.inline_bytes))
        self.inline_bytes += image.inline_bytes

    def restore(self, found: Sequence[tuple[int, str, int]]) -> None:
        """Starts with images that an earlier request had, under the same kwargs."""
        if found:
            self._family, self.found = self._configured_family(""), list(found)
            self._tokens = sum(count for count, _, _ in found)
            self.inline_bytes = sum(size for _, _, size in found)

    def with_placeholders(self, text: str, images: int, where: str) -> str:
        """A message for a template that takes only strings: the placeholders that its text lacks go first."""
        if not images or not self._family:
            return text
        placeholder = self._family.placeholder
        if (missing := images - text.count(placeholder)) < 0:
            raise InvalidInput(f"{where} has more {placeholder} in its text than it has images; remove some")
        return "\n".join([placeholder] * missing + ([text] if text else []))

    def apply_options(self, prompt: bytes, ids: bytes, options: EncodeOptions, like_vllm: bool) -> Encoded:
        """`Model.apply_options`, with the images put in. vLLM truncates before that, and slices after it."""
        early = structs.replace(options, count_only=False, return_tokens=False)
        if options.count_only:
            early = structs.replace(early, offsets=None)
        late = structs.replace(options, truncation="slice") if like_vllm else options
        self._expand(encoded := checked(self._model.apply_options(prompt, ids, early)))
        return self._model.finish(encoded, late)

    def _expand(self, encoded: Encoded) -> None:
        family = self._family
        assert family
        ids = np.frombuffer(encoded.ids, np.uint32)
        places = np.flatnonzero(ids == family.placeholder_id)[: (total := len(self.found))]
        if len(places) < total:
            raise InvalidInput(
                "truncation would drop an image; keep more ids, or send fewer images"
                if encoded.truncated
                else f"the chat has {total} images, but its prompt has a place for {len(places)}. Put "
                "them in roles where the chat template writes them, such as user; turn split_special_tokens "
                "off; and if the template takes only strings, turn content escaping off"
            )
        images = [family.ids(count) for count, _, _ in self.found]
        offsets = np.frombuffer(encoded.offsets, np.uint32).reshape(-1, 2) if encoded.offsets else None
        prompt = Expansion.of(ids, offsets, places, images)
        family.after_expansion(prompt)
        encoded.ids, encoded.count = prompt.ids.tobytes(), len(prompt.ids)
        encoded.offsets = b"" if prompt.offsets is None else prompt.offsets.tobytes()
        embed_id = family.embed_id
        encoded.images = [
            ImageSpan(start, len(own), digest, None if embed_id is None else (own == embed_id).tobytes())
            for start, own, (_, digest, _) in zip(prompt.starts.tolist(), images, self.found, strict=True)
        ]

    def _configured_family(self, where: str) -> ImageFamily:
        family = self._model.image_family
        if isinstance(family, str):
            raise NeedsEngine(
                f"{where} is an image, and images are not served for the model '{self._model.name}': {family}"
            )
        if self.media_kwargs.get("image"):
            raise FieldNeedsEngine("media_io_kwargs", "is not implemented for images; remove it")
        try:
            return family.with_kwargs(self.kwargs) if self.kwargs else family
        except NeedsEngine as error:
            raise FieldNeedsEngine("mm_processor_kwargs", str(error)) from None
        except InvalidInput as error:
            raise BadField("mm_processor_kwargs", str(error)) from None
