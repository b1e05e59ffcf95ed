"""vLLM's render fingerprint, which routers compare. It is not the fingerprint that tokend's callers pin."""

import hashlib
from importlib.metadata import version

import rfc8785
from msgspec import Raw

from tokend.errors import RequestError, Unimplemented
from tokend.text.loading.engine_files import FileHashes
from tokend.text.model import Model
from tokend.text.prompts.apis.requests import ChatCompletions, Effort
from tokend.text.prompts.chat_encoder import ChatEncoder
from tokend.text.spec import MODEL_CONFIG, MODEL_CONFIGS, Json

_VERSION = version("tokend")


def renderer_name(model: Model) -> str:
    return "harmony" if model.model_type == "gpt_oss" else model.tokenizer_mode or "hf"


def manifest_of(
    model: Model,
    encoder: ChatEncoder,
    files: FileHashes,
    chat_template: str | None,
    reasoning_parser: str | None,
) -> Json:
    """That of a vLLM with the same files and flags. `chat_template` is the flag's file, as it is stored."""
    settings = model.render_settings
    has_processor = any(files.get(name) for name in MODEL_CONFIGS if name != MODEL_CONFIG)
    flags = {
        "tokenizer_mode": "auto",
        "config_format": "auto",
        "trust_remote_code": False,
        "chat_template": chat_template,
        "chat_template_fallback": None,
        "chat_template_content_format": settings.content_format,
        "default_chat_template_kwargs": settings.template_args or None,
        "reasoning_parser": reasoning_parser,
        "reasoning_effort_map": None,
        "anthropic_disabled_thinking_effort": _disabled_thinking_effort(encoder),
        "exclude_tools_when_tool_choice_none": False,
        "hf_overrides": None,
        "mm_processor_kwargs": settings.mm_processor_kwargs or None,
        "media_io_kwargs": None,
        "language_model_only": False,
        "interleave_mm_strings": False,
        "video_pruning_rate": None,
        "video_pruning_method": None,
        "max_model_len": model.max_length if has_processor else None,
        "trust_request_chat_template": False,
    }
    return {"schema": 1, "files": files, "flags": flags}


def _disabled_thinking_effort(encoder: ChatEncoder) -> str:
    """It is "none", unless the effort that stands in for it gives another prompt."""

    def prompt(effort: Effort) -> str | None:
        try:
            return encoder.render(
                ChatCompletions(messages=Raw(b'[{"role":"user","content":"Hi"}]'), reasoning_effort=effort)
            )
        except RequestError:
            return None

    return "low" if encoder.renderer.lowest_effort == "low" and prompt("low") != prompt("none") else "none"


def fingerprint_reply(manifest: Json, renderer: str, is_from_hub: bool) -> Json:
    try:
        digest = hashlib.sha256(rfc8785.dumps(manifest)).hexdigest()
    except rfc8785.CanonicalizationError:
        raise Unimplemented(
            "a flag has a value that canonical JSON cannot hold, so there is no digest"
        ) from None
    tag = f"tokend/{_VERSION};renderer={renderer};tokenizer=tokend/{_VERSION}"
    return {
        "render_fingerprint": f"rf1:{digest}:{tag}",
        "presence": "hub" if is_from_hub else "local",
        "manifest": manifest,
    }
