"""A loaded tokenizer: its backend, and the request options that every backend shares."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from tokend.errors import InvalidInput, Unimplemented
from tokend.text.backends.byte_level import token_to_bytes
from tokend.text.backends.interface import ID_BYTES, Backend
from tokend.text.backends.offsets import OffsetFinder
from tokend.text.backends.vocabulary import Vocabulary
from tokend.text.image_family import ImageFamily
from tokend.text.render_settings import RenderSettings
from tokend.text.spec import AddedToken, Json, Tekken
from tokend.text.tasks import Encoded, EncodeOptions, OffsetUnit

_SPAN_BYTES = 2 * ID_BYTES
# Peak bytes for each id of a reply, in its costliest form, JSON. loadtest/request_memory.py checks them.
_IDS_COST = 10
_OFFSETS_COST = 40
_TOKENS_COST = 32
# In these modes, vLLM does not encode with tokenizer.json, or not with that alone.
_OWN_TOKENIZERS = frozenset({"alpamayo2_super", "ergo", "kimi_audio", "mistral"})
# The options that a backend meets by itself. Any other, a new one included, goes through `apply_options`.
_BACKEND_OPTIONS = frozenset(
    EncodeOptions(add_special_tokens=add, split_special_tokens=split)
    for add in (False, True)
    for split in (False, True)
)


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    # Of every file and setting that changes a result.
    fingerprint: str
    # From config.json, such as "gpt_oss"; empty without one.
    model_type: str
    # The one that `transformers` would load the files with, such as "GemmaTokenizer".
    tokenizer_class: str
    backend: Backend
    backend_reason: str
    # tokenizer.json without the vocabulary, the merges and the added tokens.
    pipeline: Json
    added_tokens: tuple[AddedToken, ...]
    # The config's special tokens by role, such as {"bos_token": "<bos>"}, and the ids of those that have one.
    special_tokens: dict[str, str]
    special_ids: dict[str, int]
    # What the post-processor puts around a text.
    prefix_ids: tuple[int, ...]
    suffix_ids: tuple[int, ...]
    # The context length: --max-model-len, or else what vLLM derives, if the configs tell.
    max_length: int | None
    # Jinja sources by name; the usual one is "default".
    chat_templates: dict[str, str]
    # Added tokens that the files declare to be control tokens, whatever they look like.
    declared_controls: frozenset[str] = frozenset()
    # Other names that requests may use, such as those of LoRA adapters.
    aliases: tuple[str, ...] = ()
    # Why the ids may differ from an engine's.
    warnings: tuple[str, ...] = ()
    # The mode in which vLLM renders this model with its own code, such as "mistral"; empty for a template.
    tokenizer_mode: str = ""
    # If the tokenizer is a tekken.json.
    tekken: Tekken | None = None
    render_settings: RenderSettings = field(default_factory=RenderSettings)
    # Those of its `transformers` object, such as padding_side. They decide no id here.
    attributes: Json = field(default_factory=dict)
    # Or why images are refused.
    image_family: ImageFamily | str = "it has no image processor"
    # The engine's model argument, which is part of an image's hash, if it is not `name`.
    mm_hash_model: str = ""
    # The pipeline and added tokens of the files as written, if loading changed them. Checkpoints name them.
    as_written: tuple[Json, tuple[AddedToken, ...]] | None = None

    def encode(
        self, texts: Sequence[bytes], options: EncodeOptions, threads: int = 1
    ) -> list[Encoded | InvalidInput]:
        results = self.backend.encode(
            texts,
            add_special_tokens=options.add_special_tokens,
            split_special_tokens=options.split_special_tokens,
            threads=threads,
        )
        if options in _BACKEND_OPTIONS:
            return [Encoded(ids, len(ids) // ID_BYTES) if isinstance(ids, bytes) else ids for ids in results]
        return [
            self.apply_options(text, ids, options) if isinstance(ids, bytes) else ids
            for text, ids in zip(texts, results, strict=True)
        ]

    def memory_to_encode(self, size: int, options: EncodeOptions) -> int:
        """Peak bytes for the worst text of this size, which has an id for each byte, and for its reply."""
        memory = self.backend.memory_to_encode(size)
        if options.count_only:
            return memory
        kept = size if options.max_tokens is None else min(size, options.max_tokens)
        memory += _IDS_COST * kept
        if options.offsets:
            memory += _SPAN_BYTES * size + _OFFSETS_COST * kept
        if options.return_tokens:
            memory += _TOKENS_COST * kept
        return memory

    def decode(self, sequences: Sequence[bytes], skip_special_tokens: bool) -> list[bytes | InvalidInput]:
        return self.backend.decode(sequences, skip_special_tokens=skip_special_tokens)

    def apply_options(self, text: bytes, ids: bytes, options: EncodeOptions) -> Encoded | InvalidInput:
        """Shapes all the ids of `text` into the answer that `options` asks for."""
        encoded = Encoded(ids, len(ids) // ID_BYTES)
        try:
            if options.offsets and not options.count_only:
                encoded.offsets = self._offsets(text, ids, options.offsets, options)
            return self.finish(encoded, options)
        except InvalidInput as error:
            return error

    def finish(self, encoded: Encoded, options: EncodeOptions) -> Encoded:
        """The options that do not need the text. Raises InvalidInput."""
        if options.max_tokens is not None and encoded.count > options.max_tokens:
            self._truncate(encoded, options.max_tokens, options)
        self.check_length(encoded, options)
        if options.count_only:
            encoded.ids = b""
        elif options.return_tokens:
            encoded.tokens = self.vocabulary.tokens(encoded.ids)
            if options.tokens_as_text:
                encoded.tokens = _as_text(encoded.tokens)
        return encoded

    def check_length(self, encoded: Encoded, options: EncodeOptions) -> None:
        if (limit := options.max_prompt_tokens) is not None and encoded.count > limit:
            raise InvalidInput(
                f"the model's maximum context length is {self.max_length} tokens (--max-model-len), so this "
                f"prompt may have {limit}, and it has {encoded.count}; shorten or truncate it"
            )

    def check_engine_tokenizer(self) -> None:
        """For vLLM's routes that take a plain prompt, or ids. Raises unless this tokenizer is vLLM's."""
        if self.tokenizer_mode in _OWN_TOKENIZERS and not self.tekken:
            raise Unimplemented(
                f"vLLM has a tokenizer of its own for the model '{self.name}' (--tokenizer-mode "
                f"{self.tokenizer_mode}), which may differ from tokenizer.json; send this to the engine"
            )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.backend, self.pipeline, self.added_tokens)

    @cached_property
    def _offset_finder(self) -> OffsetFinder:
        return OffsetFinder(self.vocabulary, self.pipeline)

    def _added_around(self, options: EncodeOptions) -> tuple[int, int]:
        return (len(self.prefix_ids), len(self.suffix_ids)) if options.add_special_tokens else (0, 0)

    def _offsets(self, text: bytes, ids: bytes, unit: OffsetUnit, options: EncodeOptions) -> bytes:
        """The post-processor's ids are nowhere in the text, so each gets (0, 0)."""
        before, after = self._added_around(options)
        own_ids = memoryview(ids)[before * ID_BYTES : len(ids) - after * ID_BYTES]
        # Filled in place: a join, or a buffer that grows, would hold the result twice.
        spans = io.BytesIO(bytes(len(ids) // ID_BYTES * _SPAN_BYTES))
        spans.seek(before * _SPAN_BYTES)
        spans.writelines(self._offset_finder.find(text, own_ids, unit))
        return spans.getvalue()

    def _truncate(self, encoded: Encoded, limit: int, options: EncodeOptions) -> None:
        before, after = self._added_around(options) if options.truncation == "tokenizer" else (0, 0)
        if limit < before + after:
            raise InvalidInput(
                f"cannot truncate to {limit} ids, as the model adds {before + after} special tokens; "
                "keep more, or turn add_special_tokens off"
            )
        start = before if options.truncation_side == "left" else limit - after
        end = start + encoded.count - limit
        for image in encoded.images or ():
            if image.offset >= end:
                image.offset -= end - start
            elif image.offset + image.length > start:
                raise InvalidInput(
                    f"truncation to {limit} ids would cut or drop the image at ids {image.offset} to "
                    f"{image.offset + image.length} of {encoded.count}; keep more, or send fewer images"
                )
        encoded.ids = _without(encoded.ids, start * ID_BYTES, end * ID_BYTES)
        encoded.offsets = _without(encoded.offsets, start * _SPAN_BYTES, end * _SPAN_BYTES)
        encoded.count, encoded.truncated = limit, True


def _as_text(tokens: list[str]) -> list[str]:
    text_of = cache(lambda token: token_to_bytes(token).decode(errors="replace"))
    return [text_of(token) for token in tokens]


def _without(data: bytes, start: int, end: int) -> bytes:
    view = memoryview(data)
    return b"".join([view[:start], view[end:]])
