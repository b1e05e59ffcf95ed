"""Turns a source into a Model. Everything that reads a file or the network happens here, at start-up."""

import logging
from typing import Any

from tokend.errors import StartupError
from tokend.text.chat.files import checked_override, declared_controls, read_templates
from tokend.text.context_length import context_length
from tokend.text.discrepancies import find_discrepancies
from tokend.text.engine import view_ids
from tokend.text.engine_choice import EngineChoice, choose_engine
from tokend.text.fingerprint import fingerprints
from tokend.text.library import LibraryEngine
from tokend.text.model import Model
from tokend.text.requests.settings import RenderSettings
from tokend.text.sources import Source, read_files
from tokend.text.spec import Spec, parse_object

logger = logging.getLogger(__name__)


def load_model(
    source: Source | str,
    engine: EngineChoice = "auto",
    chat_template: str | None = None,
    *,
    render_settings: RenderSettings | None = None,
) -> Model:
    """`chat_template` is Jinja source that replaces the model's own templates."""
    override = None if chat_template is None else checked_override(chat_template)
    source = Source.parse(source) if isinstance(source, str) else source
    files = read_files(source.location)
    try:
        return _build(source.name, Spec.parse(files), engine, override, render_settings or RenderSettings())
    except StartupError as error:
        raise StartupError(f"{source.location}: {error}") from None


def _build(
    name: str, spec: Spec, choice: EngineChoice, override: str | None, render_settings: RenderSettings
) -> Model:
    library = LibraryEngine(spec)
    engine, reason = choose_engine(spec, library, choice)
    prefix, suffix = _ids_around_text(library)
    special_tokens = _special_tokens(spec)
    settings = ([] if override is None else [override]) + render_settings.changes()
    fingerprint, tokenizer_fingerprint = fingerprints(spec.files, settings)
    model = Model(
        name=name,
        fingerprint=fingerprint,
        tokenizer_fingerprint=tokenizer_fingerprint,
        model_type=spec.model_type,
        engine=engine,
        engine_reason=reason,
        pipeline=spec.pipeline,
        added_tokens=library.added_tokens,
        special_tokens=special_tokens,
        special_ids={
            role: token_id
            for role, token in special_tokens.items()
            if (token_id := library.token_id(token)) is not None
        },
        prefix_ids=prefix,
        suffix_ids=suffix,
        max_length=context_length(spec),
        chat_templates=read_templates(spec) if override is None else {"default": override},
        declared_controls=declared_controls(spec),
        tokenizer_class=str(spec.config.get("tokenizer_class") or "PreTrainedTokenizerFast"),
        render_settings=render_settings,
    )
    for discrepancy in find_discrepancies(model, spec):
        logger.warning(discrepancy, extra={"model": name})
    return model


def _ids_around_text(library: LibraryEngine) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Asks the library rather than reading the post-processor, which has four formats."""

    def encode(text: str, add: bool) -> tuple[int, ...]:
        [ids] = library.encode([text.encode()], add_special_tokens=add, split_special_tokens=False)
        return tuple(view_ids(ids)) if isinstance(ids, bytes) else ()

    specials = encode("", True)
    for token_id in reversed(range(library.vocab_size)):
        text = library.token(token_id) or ""
        if (bare := encode(text, False)) and not set(bare) & set(specials):
            start = encode(text, True).index(bare[0])
            return specials[:start], specials[start:]
    return specials, ()


def _special_tokens(spec: Spec) -> dict[str, str]:
    roles: dict[str, Any] = dict(spec.config)
    # As in `transformers`: the older file counts only where the config predates added_tokens_decoder.
    if "added_tokens_decoder" not in roles and "special_tokens_map.json" in spec.files:
        roles |= parse_object(spec.files["special_tokens_map.json"], "special_tokens_map.json")
    if isinstance(extra := roles.get("extra_special_tokens"), dict):
        roles |= extra
    contents = {
        role: value.get("content") if isinstance(value, dict) else value for role, value in roles.items()
    }
    return {
        role: token for role, token in contents.items() if role.endswith("_token") and isinstance(token, str)
    }
