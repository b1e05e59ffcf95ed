"""What a model's files say about chats. A fault here never stops the model from serving plain text."""

import logging
from pathlib import PurePosixPath
from typing import Any

import msgspec

from tokend.errors import StartupError
from tokend.text.prompts.renderers.template.jinja.sandbox import (
    BrokenTemplate,
    compile_template,
    parse_template,
)
from tokend.text.spec import CONFIG, PROCESSOR_CONFIG, TOKENIZER, Spec, parse_object

logger = logging.getLogger(__name__)

_JINJA = "chat_template.jinja"
_NAMED_FOLDER = "additional_chat_templates/"
_PROCESSOR = "chat_template.json"
# The model types whose own templates vLLM passes over.
_VLLM_HAS_ITS_OWN = ("shieldgemma2", "siglip", "siglip2")


def read_templates(spec: Spec) -> dict[str, str]:
    """Jinja sources by name. As in `transformers`, template files replace all of the config's."""
    try:
        if spec.model_type in _VLLM_HAS_ITS_OWN:
            raise StartupError(f"vLLM has a template of its own for {spec.model_type}")
        templates = _from_files(spec) or _named(spec.config.get("chat_template"), CONFIG)
        if templates and not _has_processor(spec):
            return templates
        of_processor = _from_processor(spec)
    except StartupError as error:
        logger.warning(f"chats will be refused: {error}")
        return {}
    default = templates.get("default")
    if not templates or of_processor.get("default", default) == default:
        return templates or of_processor
    # vLLM takes the processor's for a chat with no tools, and the tokenizer's for one with tools.
    return (
        ({} if default is None else {"tool_use": default}) | templates | {"default": of_processor["default"]}
    )


def checked_override(source: str) -> str:
    """A BOM stays, and reaches the prompt, as it does in vLLM."""
    source = source.replace("\r\n", "\n")
    if not source.strip():
        raise StartupError("the template given with --chat-template is empty; give a Jinja chat template")
    try:
        compile_template(parse_template(source))
    except BrokenTemplate as error:
        raise StartupError(f"the template given with --chat-template is not valid Jinja ({error})") from None
    return source


def declared_controls(spec: Spec) -> frozenset[str]:
    """Tokens under the config's `chat_control_tokens`, or with the library's `control` flag."""
    listed = spec.config.get("chat_control_tokens")
    declared = [token for token in listed if isinstance(token, str)] if isinstance(listed, list) else []
    tokenizer = spec.files[TOKENIZER]
    # The flag is rare, and a search is far cheaper than parsing the file again.
    if b'"control":true' in tokenizer or b'"control": true' in tokenizer:
        added = msgspec.json.decode(
            parse_object(tokenizer, TOKENIZER, msgspec.Raw).get("added_tokens", b"[]")
        )
        declared += [token["content"] for token in added if token.get("control")]
    return frozenset(declared)


def _from_files(spec: Spec) -> dict[str, str]:
    files = {"default": _JINJA} if _JINJA in spec.files else {}
    files |= {PurePosixPath(file).stem: file for file in spec.files if file.startswith(_NAMED_FOLDER)}
    return {name: spec.files[file].decode() for name, file in files.items()}


def _has_processor(spec: Spec) -> bool:
    return bool(spec.preprocessor_config or spec.processor_config or "vision_config" in spec.model_config)


def _from_processor(spec: Spec) -> dict[str, str]:
    return _named(spec.processor_config.get("chat_template"), PROCESSOR_CONFIG) or _named(
        parse_object(spec.files.get(_PROCESSOR, b"{}"), _PROCESSOR).get("chat_template"), _PROCESSOR
    )


def _named(value: Any, file: str) -> dict[str, str]:
    if not value:
        return {}
    if isinstance(value, str):
        return {"default": value}
    try:
        named = value if isinstance(value, dict) else {item["name"]: item["template"] for item in value}
        if all(isinstance(text, str) for pair in named.items() for text in pair):
            return named
    except (KeyError, TypeError):
        pass
    raise StartupError(f"chat_template in {file} is neither a string nor a list of named templates")
