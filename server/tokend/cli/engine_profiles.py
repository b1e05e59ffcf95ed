"""Works out how a model's engine replies: from what was learnt of it, or else from the flags and files."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from tokend.cli.model_arguments import ModelFiles
from tokend.text.loading.engine_files import GENERATION_CONFIG
from tokend.text.model import Model
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.prompts.sampling.reply_settings import ReplySettings, generation_defaults
from tokend.text.prompts.sampling.tool_parsers import effects_of
from tokend.text.spec import Json
from tokend.upstream.engine_profile import EngineProfile, Link
from tokend.upstream.render_fingerprint import manifest_of, renderer_name

logger = logging.getLogger(__name__)


def profile_of(
    model: Model,
    encoder: ChatEncoder,
    files: ModelFiles,
    flags: Mapping[str, Any],
    is_from_hub: bool,
    link: Link | None,
) -> EngineProfile:
    if link and link.settings and link.settings.replies:
        replies, manifest = link.settings.replies, link.settings.manifest
    else:
        is_harmony = renderer_name(model) == "harmony"
        parser = flags["reasoning_parser"] or ("openai_gptoss" if is_harmony else None)
        effects = effects_of(flags["tool_call_parser"], parser, is_harmony)
        replies, manifest = ReplySettings(_defaults(model, files), effects, parser), None
        if files.hashes:
            manifest = manifest_of(model, encoder, files.hashes, files.template, flags["reasoning_parser"])
    # These change ids, so the digest must be no engine's.
    own = {"escape_content": flags["escape_content"], "no_like_transformers": not flags["like_transformers"]}
    if manifest and any(own.values()):
        manifest = manifest | {"flags": manifest["flags"] | own}
    return EngineProfile(replies, manifest, is_from_hub, link)


def _defaults(model: Model, files: ModelFiles) -> Json | None:
    if files.generation_config is None:
        return {} if files.hashes else None
    try:
        return generation_defaults(dict(json.loads(files.generation_config)))
    except (ValueError, TypeError, RecursionError):
        message = (
            f"{GENERATION_CONFIG} is not a JSON object, so replies get no sampling_params; save it again"
        )
        logger.warning(message, extra={"model": model.name})
        return None
