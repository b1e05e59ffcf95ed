"""The kinds of work that a model does in a batch, and the metrics that each leaves."""

import math
from collections.abc import Sequence

from tokend.errors import RequestError
from tokend.telemetry.metrics import Metrics
from tokend.text.backends.interface import ID_BYTES
from tokend.text.model import Model
from tokend.text.prompts.apis.requests import Request
from tokend.text.prompts.chat_encoder import ChatEncoder, Rendered
from tokend.text.prompts.images.estimate import COST_PER_INLINE_BYTE, Estimate
from tokend.text.tasks import Encoded, EncodeOptions

# Of parsing and rendering a byte, relative to the kernel.
_READING_COST = 3


class _Counted:
    def __init__(self, model: Model, direction: str, metrics: Metrics, worker: int) -> None:
        self.cost_per_byte = self.inline_cost_per_byte = model.backend.cost_per_byte
        self._model = model
        self._tokens = metrics.tokens.series(worker, model.name, direction)
        self._text_bytes = metrics.text_bytes.series(worker, model.name, direction)


class _Encoding(_Counted):
    def __init__(self, model: Model, metrics: Metrics, worker: int) -> None:
        super().__init__(model, "encode", metrics, worker)
        self._lengths = metrics.prompt_tokens.series(worker, model.name)
        self._truncations = metrics.truncations.series(worker, model.name)

    def _count(self, results: Sequence[Encoded | RequestError]) -> None:
        counts = []
        for result in results:
            if type(result) is Encoded:
                counts.append(result.count)
                if result.truncated:
                    self._truncations.add()
        self._lengths.observe_all(counts)
        self._tokens.add(sum(counts))


class EncodeTexts(_Encoding):
    def memory(self, size: int, options: EncodeOptions) -> int:
        return self._model.memory_to_encode(size, options)

    def run(
        self, items: list[bytes], options: EncodeOptions, threads: int
    ) -> Sequence[Encoded | RequestError]:
        return self._model.encode(items, options, threads or 1)

    def record(self, items: list[bytes], results: Sequence[Encoded | RequestError]) -> None:
        self._text_bytes.add(sum(map(len, items)))
        self._count(results)


class EncodeChats(_Encoding):
    def __init__(self, model: Model, encoder: ChatEncoder, metrics: Metrics, worker: int) -> None:
        super().__init__(model, metrics, worker)
        self.cost_per_byte = math.inf  # A template is a program.
        self.inline_cost_per_byte += _READING_COST
        self.encoder = encoder

    def memory(self, size: int, options: EncodeOptions) -> int:
        return self.encoder.memory_to_encode(size, options)

    def memory_with_images(self, size: int, images: Estimate, options: EncodeOptions) -> int:
        """An image's file is never encoded, and its ids cost no more than those of a text."""
        return (
            self.memory(max(size - images.inline_bytes, 0), options)
            + COST_PER_INLINE_BYTE * images.inline_bytes
            + self._model.memory_to_encode(images.tokens, options)
        )

    def run(self, items: list[Request], options: EncodeOptions, threads: int) -> Sequence[Rendered]:
        return self.encoder.encode(items, options, threads)

    def record(self, items: list[Request], results: Sequence[Rendered]) -> None:
        prompts = [each for result in results for each in (result if isinstance(result, list) else (result,))]
        self._text_bytes.add(sum([prompt.text_bytes for prompt in prompts if type(prompt) is Encoded]))
        self._count(prompts)


class DecodeSequences(_Counted):
    def __init__(self, model: Model, metrics: Metrics, worker: int) -> None:
        super().__init__(model, "decode", metrics, worker)

    def memory(self, size: int, options: bool) -> int:
        return self._model.backend.memory_to_decode(size // ID_BYTES)

    def run(self, items: list[bytes], options: bool, threads: int) -> Sequence[bytes | RequestError]:
        return self._model.decode(items, skip_special_tokens=options)

    def record(self, items: list[bytes], results: Sequence[bytes | RequestError]) -> None:
        self._tokens.add(sum(map(len, items)) // ID_BYTES)
        self._text_bytes.add(sum([len(result) for result in results if isinstance(result, bytes)]))
