"""Works out whether a template wants a message's content as a string or as a list of parts."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from jinja2 import nodes

from tokend.text.chat.messages import ContentFormat, ContentFormats
from tokend.text.spec import Json

_PROBE = "a probe of the template"
_PARTS = [{"type": "text", "text": _PROBE}]
# The shortest conversation that has each role.
_CONVERSATIONS = {
    "system": ("system", "user"),
    "user": ("user",),
    "assistant": ("user", "assistant"),
    "tool": ("user", "assistant", "tool"),
}


def detect_formats(tree: nodes.Template, try_render: Callable[[list[Json]], str]) -> ContentFormats:
    """Many templates take parts in some roles only, so each role is tried both ways."""
    if not _loops_over_content(tree):
        return ContentFormats({}, ContentFormat.STRING)

    def reads(role: str, content: Any) -> bool:
        for filler in ("x", [{"type": "text", "text": "x"}]):
            turns = [{"role": r, "content": content if r == role else filler} for r in _CONVERSATIONS[role]]
            prompt = try_render(turns)
            if _PROBE in prompt:
                return content is _PROBE or not (str(_PARTS) in prompt or json.dumps(_PARTS) in prompt)
        return False

    only = {(True, False): ContentFormat.STRING, (False, True): ContentFormat.PARTS}
    by_role = {role: only.get((reads(role, _PROBE), reads(role, _PARTS))) for role in _CONVERSATIONS}
    return ContentFormats({role: found for role, found in by_role.items() if found}, ContentFormat.EITHER)


def _loops_over_content(tree: nodes.Template) -> bool:
    """vLLM's sign that a template takes parts: a loop over content, directly or in a macro given it."""
    if any(_is_content(loop.iter) for loop in tree.find_all(nodes.For)):
        return True
    in_macros: set[int] = set()
    for macro in tree.find_all(nodes.Macro):
        given_content = set(_parameters_given_content(macro, tree))
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if isinstance(loop.iter, nodes.Name) and loop.iter.name in given_content:
                return True
    return any(
        id(loop) not in in_macros and isinstance(loop.iter, nodes.Name) and loop.iter.name == "content"
        for loop in tree.find_all(nodes.For)
    )


def _parameters_given_content(macro: nodes.Macro, tree: nodes.Template) -> Iterator[str]:
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name == macro.name:
            yield from (
                name.name for name, value in zip(macro.args, call.args, strict=False) if _is_content(value)
            )
            yield from (keyword.key for keyword in call.kwargs if _is_content(keyword.value))


def _is_content(node: nodes.Node | None) -> bool:
    match node:
        case nodes.Getattr(attr="content") | nodes.Getitem(arg=nodes.Const(value="content")):
            return True
        case nodes.Filter() | nodes.Getitem(arg=nodes.Slice()):
            return _is_content(node.node)
    return False
