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
from tokend.text.spec import CONFIG, TOKENIZER, Spec, parse_object

logger = logging.getLogger(__name__)

_JINJA = "chat_template.jinja"
_NAMED_FOLDER = "additional_chat_templates/"
_PROCESSOR = "chat_template.json"


def read_templates(spec: Spec) -> dict[str, str]:
    """Jinja sources by name. As in `transformers`, template files replace all of the config's."""
    try:
        return _from_files(spec) or _named(spec.config.get("chat_template"), CONFIG) or _from_processor(spec)
    except StartupError as error:
        logger.warning(f"chats will be refused: {error}")
        return {}


def checked_override(source: str) -> str:
    source = source.removeprefix("\ufeff").replace("\r\n", "\n")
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
    templates = {}
    for name, file in files.items():
        try:
            templates[name] = spec.files[file].decode()
        except UnicodeDecodeError:
            raise StartupError(f"{file} is not UTF-8; save it again as UTF-8") from None
    return templates


def _from_processor(spec: Spec) -> dict[str, str]:
    return _named(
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
