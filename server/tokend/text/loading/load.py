"""Turns a source into a Model. Everything that reads a file or the network happens here, in no worker."""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from tokend.errors import StartupError
from tokend.text.backends.choice import BackendChoice, choose_backend
from tokend.text.backends.library import LibraryBackend
from tokend.text.loading.auto_tokenizer import Rebuild, Unsupported, choose_class, read_attributes
from tokend.text.loading.context_length import context_length
from tokend.text.loading.discrepancies import find_discrepancies, not_reproduced, transformers_differences
from tokend.text.loading.fingerprint import fingerprints
from tokend.text.loading.sources import Source, read_source
from tokend.text.loading.template_files import checked_override, declared_controls, read_templates
from tokend.text.loading.tokenizer_mode import tokenizer_mode
from tokend.text.model import Model
from tokend.text.prompts.apis.settings import RenderSettings
from tokend.text.prompts.images.families import choose_family
from tokend.text.spec import SPECIAL_TOKENS, Spec, parse_object

logger = logging.getLogger(__name__)


def load_model(
    source: Source | str,
    backend: BackendChoice = "auto",
    chat_template: str | None = None,
    *,
    like_transformers: bool = True,
    render_settings: RenderSettings | None = None,
) -> Model:
    """`chat_template` is Jinja source that replaces the model's own templates.

    `like_transformers` changes the tokenizer as `AutoTokenizer` does when it loads the same files.
    """
    override = None if chat_template is None else checked_override(chat_template)
    source = Source.parse(source) if isinstance(source, str) else source
    files, file_names = read_source(source.location)
    render_settings = render_settings or RenderSettings()
    try:
        spec = Spec.parse(files)
        model = _build(source, spec, file_names, backend, override, like_transformers, render_settings)
    except StartupError as error:
        raise StartupError(f"{source.location}: {error}") from None
    for warning in model.warnings:
        logger.warning(warning, extra={"model": model.name})
    return model


def _build(
    source: Source,
    spec: Spec,
    file_names: Collection[str],
    choice: BackendChoice,
    override: str | None,
    like_transformers: bool,
    render_settings: RenderSettings,
) -> Model:
    settings = ([] if override is None else [override]) + render_settings.changes()
    served, special_tokens = spec, _special_tokens(spec)
    tokenizer_class = choose_class(spec, source.location)
    rebuild, warnings = None, []
    try:
        rebuild = Rebuild.plan(spec, tokenizer_class)
    except Unsupported as reason:
        warnings.append(not_reproduced(str(reason)))
    if rebuild and like_transformers:
        served, special_tokens = rebuild.apply(), rebuild.tokens.by_role
        settings.append(f"like-transformers={tokenizer_class}")

    library = LibraryBackend(spec) if served is spec else _compile_rebuilt(served, spec, tokenizer_class)
    backend, backend_reason = choose_backend(served, library, choice)
    prefix, suffix = library.ids_around_text
    fingerprint, _ = fingerprints(spec.files, settings)
    attributes = read_attributes(spec, None if served is spec else tokenizer_class)
    model = Model(
        name=source.name,
        fingerprint=fingerprint,
        tokenizer_mode=tokenizer_mode(spec, file_names),
        model_type=spec.model_type,
        tokenizer_class=tokenizer_class,
        backend=backend,
        backend_reason=backend_reason,
        pipeline=served.pipeline,
        added_tokens=library.added_tokens,
        special_tokens=special_tokens,
        special_ids=_special_ids(special_tokens, library),
        prefix_ids=prefix,
        suffix_ids=suffix,
        max_length=render_settings.max_model_len or context_length(spec),
        chat_templates=read_templates(spec) if override is None else {"default": override},
        declared_controls=declared_controls(spec),
        render_settings=render_settings,
        attributes=attributes | {"vocab_size": library.base_vocab_size},
        image_family=choose_family(spec, backend, render_settings.mm_processor_kwargs),
    )
    if rebuild and not like_transformers:
        warnings += transformers_differences(model, rebuild)
    return replace(model, warnings=(*find_discrepancies(model, spec, file_names), *warnings))


def _compile_rebuilt(rebuilt: Spec, original: Spec, tokenizer_class: str) -> LibraryBackend:
    try:
        return LibraryBackend(rebuilt)
    except StartupError as error:
        LibraryBackend(original)  # Raises if the file itself is at fault.
        raise StartupError(
            "--like-transformers cannot serve it, since tokenizers 1.0 does not run the pipeline that "
            f"{tokenizer_class} builds from these files; serve it without the flag"
        ) from error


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
