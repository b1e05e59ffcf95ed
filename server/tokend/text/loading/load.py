"""Reads a source's files and assembles its Model."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from msgspec import structs

from tokend.errors import StartupError, Unimplemented
from tokend.text.backends.choice import BackendChoice, choose_backend
from tokend.text.backends.library import LibraryBackend
from tokend.text.loading.auto_tokenizer import (
    GENERIC,
    NotReproduced,
    Rebuilt,
    choose_class,
    read_attributes,
    rebuild,
)
from tokend.text.loading.auto_tokenizer.classes import CLASSES
from tokend.text.loading.auto_tokenizer.splitting import always_splitting
from tokend.text.loading.context_length import context_length
from tokend.text.loading.fingerprint import fingerprint
from tokend.text.loading.sources import Source, SourceFiles, read_source
from tokend.text.loading.tekken import convert_tekken
from tokend.text.loading.template_files import checked_override, declared_controls, read_templates
from tokend.text.loading.tokenizer_mode import tokenizer_mode
from tokend.text.model import Model
from tokend.text.prompts.images.families import choose_family
from tokend.text.prompts.renderers.table import renderer_for
from tokend.text.prompts.request_limits import DEFAULT_LIMITS
from tokend.text.render_settings import RenderSettings
from tokend.text.spec import (
    SPECIAL_TOKENS,
    TEKKEN,
    TOKENIZER,
    AddedToken,
    Json,
    Spec,
    is_byte_level,
    parse_object,
    steps_of,
)

logger = logging.getLogger(__name__)


def load_model(
    source: Source | str,
    backend: BackendChoice = "auto",
    chat_template: str | None = None,
    *,
    like_transformers: bool = True,
    render_settings: RenderSettings | None = None,
    escape_content: bool = False,
    mm_hash_model: str | None = None,
    read: SourceFiles | None = None,
) -> Model:
    """`chat_template` is Jinja source that replaces the model's own templates.

    Without `like_transformers`, tokenizer.json is taken as written, not as `AutoTokenizer` changes it.
    `read` is what `read_source` gave, if the caller has it. The rest are flags of `tokend serve`.
    """
    override = None if chat_template is None else checked_override(chat_template)
    source = Source.parse(source) if isinstance(source, str) else source
    read = read or read_source(source.location)
    files, file_names = read.files, read.names
    render_settings = render_settings or RenderSettings()
    try:
        converted, tekken = convert_tekken(files[TEKKEN]) if TEKKEN in files else ({}, None)
        if tekken and override:
            raise StartupError(f"no text becomes a control token with {TEKKEN}; leave out --chat-template")
        spec = Spec.parse(files | converted)
        mode = "mistral" if tekken else tokenizer_mode(spec, file_names)
        chosen = choose_class(spec, source.location)
        # vLLM does not ask AutoTokenizer in these modes.
        if tekken or (chosen and mode.startswith("deepseek")):
            chosen = GENERIC
        class_name = chosen or GENERIC
        is_rebuilt = like_transformers and not tekken
        library, rebuilt = _compile(spec, class_name) if is_rebuilt else (LibraryBackend(spec), None)
        served = rebuilt.spec if rebuilt else spec
        chosen_backend, backend_reason = choose_backend(served, library, backend)
        if (rebuilt or tekken) and spec.config.get("split_special_tokens"):
            chosen_backend = always_splitting(chosen_backend)
        special_tokens = rebuilt.special_tokens if rebuilt else _special_tokens(spec)
        hash_model = mm_hash_model or source.engine_name
        settings = [
            *([] if override is None else [override]),
            *render_settings.changes(),
            *(_rebuild_settings(spec, chosen, rebuilt) if rebuilt else []),
            *(["escape-content"] if escape_content else []),
            *([] if hash_model == source.engine_name else [f"mm-hash-model={hash_model}"]),
        ]
        prefix, suffix = library.ids_around_text
        attributes = read_attributes(spec, class_name if rebuilt else None)
        model = Model(
            name=source.name,
            fingerprint=fingerprint(files, settings),
            tokenizer_mode=mode,
            tekken=tekken,
            model_type=spec.model_type,
            tokenizer_class=class_name,
            backend=chosen_backend,
            backend_reason=backend_reason,
            pipeline=served.pipeline,
            added_tokens=library.added_tokens,
            as_written=_as_written(spec, rebuilt, read.displaced),
            special_tokens=special_tokens,
            special_ids=_special_ids(special_tokens, library),
            prefix_ids=prefix,
            suffix_ids=suffix,
            max_length=render_settings.max_model_len or context_length(spec),
            chat_templates=read_templates(spec) if override is None else {"default": override},
            declared_controls=declared_controls(spec),
            render_settings=render_settings,
            attributes=attributes | {"vocab_size": library.base_vocab_size},
            image_family=choose_family(spec, chosen_backend, render_settings.mm_processor_kwargs),
            mm_hash_model=hash_model,
        )
    except StartupError as error:
        raise StartupError(f"{source.location}: {error}") from None
    warnings = tuple(_warnings(model))
    for warning in warnings:
        logger.warning(warning, extra={"model": model.name})
    return replace(model, warnings=warnings)


def _compile(spec: Spec, class_name: str) -> tuple[LibraryBackend, Rebuilt]:
    try:
        rebuilt = rebuild(spec, class_name)
        if skipped := _skipped_decoders(rebuilt.spec.pipeline):
            raise NotReproduced(skipped)
        return LibraryBackend(rebuilt.spec), rebuilt
    except NotReproduced as error:
        reason = str(error)
    except StartupError:
        reason = f"tokenizers 1.0 does not run the pipeline that {class_name} builds from these files"
    LibraryBackend(spec)  # Raises if the file itself is at fault.
    raise StartupError(
        f"{reason}, so its results may not be an engine's; "
        f"--no-like-transformers serves {TOKENIZER} as written"
    )


def _rebuild_settings(spec: Spec, chosen: str | None, rebuilt: Rebuilt) -> list[str]:
    """Empty for files with no class, or with one that leaves them alone: their pin is as without the flag."""
    is_unchanged = (
        rebuilt.is_as_written
        and rebuilt.special_tokens == _special_tokens(spec)
        and not spec.config.get("split_special_tokens")
    )
    if is_unchanged and chosen != GENERIC and not CLASSES[chosen or GENERIC].build:
        return []
    return [f"like-transformers={chosen or GENERIC}", *["fix_mistral_regex"] * rebuilt.has_mistral_regex]


def _as_written(
    spec: Spec, rebuilt: Rebuilt | None, displaced: dict[str, bytes] | None
) -> tuple[Json, tuple[AddedToken, ...]] | None:
    """The library spells a `normalized` token as the normalizer leaves it, so then it has to be asked."""
    if rebuilt:
        tokens = rebuilt.written_tokens
        if not (steps_of(spec.pipeline, "normalizer") and any(token.normalized for token in tokens)):
            return spec.pipeline, tokens
    elif not displaced:
        return None
    try:
        library = LibraryBackend(spec := Spec.parse(displaced) if displaced else spec)
    except StartupError:  # Then no server took the files as written.
        return None
    spelled = (
        structs.replace(token, content=library.token(token.id) or "") for token in library.added_tokens
    )
    return spec.pipeline, tuple(spelled)


def _warnings(model: Model) -> Iterator[str]:
    if model.tokenizer_mode:
        try:
            renderer_for(model)(model, DEFAULT_LIMITS).check()
        except Unimplemented as refusal:
            yield f"request bodies with a chat are refused: {refusal}"
    if skipped := _skipped_decoders(model.pipeline):
        yield f"{skipped}; apply them yourself"


def _skipped_decoders(pipeline: Json) -> str:
    kinds = [step.get("type") for step in steps_of(pipeline, "decoder")]
    skipped = [kind for kind in kinds if kind not in ("ByteLevel", "Fuse")] if is_byte_level(pipeline) else []
    return f"tokenizers 1.0 skips the decoders {skipped} of a byte-level model" if skipped else ""


def _special_ids(special_tokens: dict[str, str], library: LibraryBackend) -> dict[str, int]:
    # `token_id` misses an added token that the normalizer changes.
    added = {token.content: token.id for token in library.added_tokens}
    ids = {role: added.get(token, library.token_id(token)) for role, token in special_tokens.items()}
    return {role: token_id for role, token_id in ids.items() if token_id is not None}


def _special_tokens(spec: Spec) -> dict[str, str]:
    roles: dict[str, Any] = dict(spec.config)
    # As in `transformers`: the older file counts only where the config predates added_tokens_decoder.
    if "added_tokens_decoder" not in roles and SPECIAL_TOKENS in spec.files:
        roles |= parse_object(spec.files[SPECIAL_TOKENS], SPECIAL_TOKENS)
    if isinstance(extra := roles.get("extra_special_tokens"), dict):
        roles |= extra
    contents = {
        role: value.get("content") if isinstance(value, dict) else value for role, value in roles.items()
    }
    return {
        role: token for role, token in contents.items() if role.endswith("_token") and isinstance(token, str)
    }
