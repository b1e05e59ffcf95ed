"""What calls give back, each read from the bytes of a reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from tokend_client import errors
from tokend_client.framing import split_first_field
from tokend_client.proto import wire_pb2 as wire

T = TypeVar("T")


class ImageSpan(NamedTuple):
    """`ids[offset : offset + length]` stand for the image that vLLM's caches know by `hash`."""

    offset: int
    length: int
    hash: str


class Encoding:
    """An encoded text or chat."""

    __slots__ = ("_ids", "_packed", "_reply", "text")

    def __init__(
        self, reply: wire.EncodeResponse, text: str | None = None, packed: memoryview | None = None
    ) -> None:
        self._reply = reply
        self._packed: bytes | memoryview | None = packed
        self._ids: list[int] | None = None
        # A chat's rendered prompt, with `return_text=True`.
        self.text = text

    @property
    def buffer(self) -> memoryview:
        """The ids as read-only uint32, with no Python ints: `numpy.asarray(e.buffer)` copies nothing."""
        self._require_ids()
        return memoryview(self._packed_ids()).cast("I")

    @property
    def ids(self) -> list[int]:
        """Built on first use."""
        if self._ids is None:
            self._ids = self.buffer.tolist()
        return self._ids

    @property
    def truncated(self) -> bool:
        return self._reply.truncated

    @property
    def dropped_messages(self) -> int:
        """How many `fit_tokens` dropped: the oldest, but for system messages and the last user turn."""
        return self._reply.dropped_messages

    @property
    def tokens(self) -> list[str]:
        """Each id as the vocabulary spells it, with `return_tokens=True`."""
        self._require_ids()
        return list(self._reply.tokens)

    @property
    def offsets(self) -> list[tuple[int, int]]:
        """Each id's start and end in the text, with `offsets="bytes"`, `"chars"` or `"utf16"`."""
        self._require_ids()
        edges = memoryview(self._reply.offsets).cast("I")
        return list(zip(edges[::2], edges[1::2], strict=True))

    @property
    def images(self) -> list[ImageSpan]:
        """A chat's images, in order."""
        return [ImageSpan(image.offset, image.length, image.hash) for image in self._reply.images]

    def _packed_ids(self) -> bytes | memoryview:
        if self._packed is None:
            self._packed = self._reply.ids
        return self._packed

    def _require_ids(self) -> None:
        if not self._packed_ids() and self._reply.count:
            raise errors.InvalidArgument("count_only=True gives no ids; use len(), or leave count_only out")

    def __reduce__(self) -> tuple[object, ...]:
        reply = wire.EncodeResponse()
        reply.CopyFrom(self._reply)
        reply.ids = bytes(self._packed_ids())
        return read_encoding, (reply.SerializeToString(), self.text)

    def __len__(self) -> int:
        return self._reply.count

    def __repr__(self) -> str:
        return f"<Encoding of {len(self)} ids{', truncated' if self.truncated else ''}>"


@dataclass(frozen=True)
class ModelInfo:
    name: str
    vocab_size: int
    special_ids: dict[str, int]
    all_special_ids: list[int]
    engine: str
    engine_reason: str
    fingerprint: str
    has_chat_template: bool
    max_length: int | None
    aliases: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Whether a chat's tools reach the prompt.
    uses_tools: bool = False
    serves_images: bool = False


@dataclass(frozen=True)
class ServerInfo:
    models: list[ModelInfo]
    limits: dict[str, int]
    version: str
    workers: int


def read_encoding(data: bytes | memoryview, text: str | None = None) -> Encoding:
    """A long reply's ids stay where they arrived."""
    if parts := split_first_field(data, wire.EncodeResponse.IDS_FIELD_NUMBER):
        return Encoding(wire.EncodeResponse.FromString(bytes(parts[1])), text, parts[0])
    return Encoding(wire.EncodeResponse.FromString(bytes(data)), text)


def read_chat(data: bytes) -> Encoding:
    if parts := split_first_field(data, wire.EncodeChatResponse.ENCODING_FIELD_NUMBER):
        return read_encoding(
            parts[0], wire.EncodeChatResponse.FromString(bytes(parts[1])).text.decode() or None
        )
    reply = wire.EncodeChatResponse.FromString(data)
    return Encoding(reply.encoding, reply.text.decode() or None)


def read_prompts(data: bytes) -> list[Encoding]:
    reply = wire.RenderResponse.FromString(data)
    return [Encoding(prompt, reply.text.decode() or None) for prompt in reply.prompts]


def read_prompt(data: bytes) -> Encoding:
    first, *others = read_prompts(data)
    if others:
        raise errors.InvalidArgument(f"the body has {1 + len(others)} prompts; use render_prompts for it")
    return first


def read_text(data: bytes) -> str:
    return wire.DecodeResponse.FromString(data).text.decode()


def read_encodings(data: bytes) -> list[Encoding]:
    results = wire.EncodeBatchResponse.FromString(data).results
    return _unless_failed([Encoding(result.encoding) for result in results], results)


def read_texts(data: bytes) -> list[str]:
    results = wire.DecodeBatchResponse.FromString(data).results
    return _unless_failed([result.text.decode() for result in results], results)


def _unless_failed(values: list[T], results: Sequence[wire.EncodeResult | wire.DecodeResult]) -> list[T]:
    failures = {
        index: errors.from_status(result.error.code, f"item {index}: {result.error.message}")
        for index, result in enumerate(results)
        if result.HasField("error")
    }
    if failures:
        first = failures[min(failures)]
        first.results = [failures.get(index, value) for index, value in enumerate(values)]
        raise first
    return values


def read_info(data: bytes) -> ServerInfo:
    reply = wire.GetInfoResponse.FromString(data)
    models = [
        ModelInfo(
            model.name,
            model.vocab_size,
            dict(sorted(model.special_ids.items())),
            list(model.all_special_ids),
            model.engine,
            model.engine_reason,
            model.fingerprint,
            model.has_chat_template,
            model.max_length or None,
            list(model.aliases),
            list(model.warnings),
            model.uses_tools,
            model.serves_images,
        )
        for model in reply.models
    ]
    return ServerInfo(models, dict(sorted(reply.limits.items())), reply.version, reply.workers)
