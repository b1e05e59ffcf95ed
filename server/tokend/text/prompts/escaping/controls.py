"""Which added tokens steer a model, as opposed to those that only shorten ordinary text.

The `special` flag does not tell: Qwen's `<tool_call>` lacks it, and so does Gemma's `<table>`.
"""

import re
from collections.abc import Iterable
from itertools import groupby

from tokend.text.model import Model
from tokend.text.spec import AddedToken

_HTML_TAG = re.compile(
    "</?(a|abbr|article|aside|b|blockquote|body|br|button|caption|code|dd|div|dl|dt|em|figure|footer|form|"
    "h[1-6]|head|header|hr|html|i|iframe|img|label|li|nav|ol|p|pre|s|script|section|span|strong|style|"
    "sub|sup|table|tbody|td|tfoot|th|thead|title|tr|u|ul)>"
)
_NAME_IN_BRACKETS = re.compile(r"[^\w\s▁].*\w.*[^\w\s▁]", re.DOTALL)
_PUNCTUATION = re.compile(r"[^\w\s▁]")


def control_tokens(model: Model, template_text: str) -> list[AddedToken]:
    def is_control(token: AddedToken) -> bool:
        text = token.content
        if token.special or text in model.declared_controls:
            return True
        if _NAME_IN_BRACKETS.fullmatch(text.strip()) and not _HTML_TAG.fullmatch(text):
            return True
        return len(text) > 1 and text in template_text and _PUNCTUATION.search(text) is not None

    return [token for token in model.added_tokens if token.content and is_control(token)]


def longest_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of `texts`, shaped as a trie: Gemma has 6,000, too many to try in turn."""
    return _trie(sorted(set(texts))) or "(?!)"


def _trie(texts: list[str]) -> str:
    if len(texts) <= 1:
        return "".join(map(re.escape, texts))
    branches = [
        re.escape(first) + _trie([text[1:] for text in group])
        for first, group in groupby(filter(None, texts), key=lambda text: text[0])
    ]
    if texts[0] == "":
        return f"(?:{'|'.join(branches)})?"
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
