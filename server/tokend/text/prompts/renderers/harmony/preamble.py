"""The text of the system message and of the tools, from the Harmony library.

The library gives only ids, and its own tokenizer holds the GIL for a time that grows with the square
of a word's length. So it gets short placeholders for the caller's longer texts.
"""

import re
from functools import lru_cache
from typing import Any

import openai_harmony as harmony

from tokend.errors import BadField
from tokend.text.prompts.apis.conversation import Function

_EFFORTS = {effort.value.lower(): effort for effort in harmony.ReasoningEffort}
_MARK = "\ue000"
# Text that the library writes as it is, whether in a comment, a name or a JSON string.
_VERBATIM = re.compile(rf'[^"\\\x00-\x1f]{{32,}}|{_MARK}')
_PLACEHOLDER = re.compile(rf"{_MARK}(\d+){_MARK}")
_PUNCTUATION = re.compile(r"[\W_]{32,}")
# Within these two, a call of the library takes under 100 ms.
_MAX_PUNCTUATION = 256
_MAX_CHARS = 256 << 10
_CHARS_PER_VALUE = 4

_encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


@lru_cache(maxsize=16)
def system_text(date: str, effort: str | None, has_functions: bool) -> str:
    if effort is not None and effort not in _EFFORTS:
        raise BadField("reasoning_effort", f"cannot be {effort!r} for Harmony; use low, medium or high")
    content = harmony.SystemContent(
        conversation_start_date=date, reasoning_effort=_EFFORTS[effort or "medium"]
    )
    return _text(harmony.Role.SYSTEM, content, has_functions)


def tools_text(functions: list[Function]) -> str:
    texts = _Placeholders()
    tools = [
        harmony.ToolDescription.new(*texts.shorten([each.name, each.description or "", each.parameters]))
        for each in functions
    ]
    try:
        text = _text(harmony.Role.DEVELOPER, harmony.DeveloperContent().with_function_tools(tools), True)
    except (ValueError, RuntimeError) as error:
        raise BadField("tools", f"cannot be written in Harmony ({str(error)[:200]})") from None
    return texts.restore(text)


def _text(role: harmony.Role, content: harmony.Content, has_functions: bool) -> str:
    options = harmony.RenderOptions(conversation_has_function_tools=has_functions)
    ids = _encoding.render(harmony.Message.from_role_and_content(role, content), options)
    # Without <|start|>, the role, <|message|> and <|end|>.
    text: str = _encoding.decode_utf8(ids[3:-1])
    return text


class _Placeholders:
    def __init__(self) -> None:
        # Equal texts get equal placeholders, since the library compares names and descriptions.
        self._numbers: dict[str, int] = {}
        self._chars = 0

    def shorten(self, value: Any) -> Any:
        self._chars += _CHARS_PER_VALUE
        if isinstance(value, str):
            value = _VERBATIM.sub(self._placeholder, value)
            self._chars += len(value)
            if len(value) > _MAX_PUNCTUATION < max(map(len, _PUNCTUATION.findall(value)), default=0):
                raise BadField(
                    "tools", f"have over {_MAX_PUNCTUATION} quotes or line ends in a row; send fewer"
                )
        elif isinstance(value, list):
            value = list(map(self.shorten, value))
        elif isinstance(value, dict):
            value = {self.shorten(key): self.shorten(item) for key, item in value.items()}
        if self._chars > _MAX_CHARS:
            raise BadField("tools", f"have over {_MAX_CHARS} characters of schema for Harmony; send fewer")
        return value

    def restore(self, text: str) -> str:
        texts = list(self._numbers)
        return _PLACEHOLDER.sub(lambda found: texts[int(found[1])], text)

    def _placeholder(self, found: re.Match[str]) -> str:
        return f"{_MARK}{self._numbers.setdefault(found[0], len(self._numbers))}{_MARK}"
