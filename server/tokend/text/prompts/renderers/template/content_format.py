"""Works out whether a template wants a message's content as a string or as a list of parts."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from jinja2 import nodes

from tokend.text.prompts.renderers.template.template_messages import ContentFormat, ContentFormats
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
    if not _loops_over_content(tree, lambda owner: True):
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


def loops_over_parts(tree: nodes.Template) -> bool:
    """vLLM's one test for all roles. It sees only the content of a loop's variable over the messages."""
    lists = _names_of_messages(tree)
    targets = [loop.target for loop in tree.find_all(nodes.For) if _name_of(_source(loop.iter)) in lists]
    names = set(map(_name_of, targets))
    # It gives up on a loop that unpacks its messages.
    return None not in names and _loops_over_content(tree, lambda owner: _name_of(owner) in names)


def _names_of_messages(tree: nodes.Template) -> set[str | None]:
    """`messages`, and each variable or attribute of a namespace that is set from it."""
    copies: list[tuple[str | None, str | None]] = []
    for assignment in tree.find_all(nodes.Assign):
        target, value = _name_of(assignment.target), assignment.node
        copies.append((target, _name_of(_source(value))))
        if isinstance(value, nodes.Call) and _name_of(value.node) == "namespace":
            copies += [(f"{target}.{each.key}", _name_of(_source(each.value))) for each in value.kwargs]
    names: set[str | None] = {"messages"}
    while found := {target for target, source in copies if target and source in names} - names:
        names |= found
    return names


def _loops_over_content(tree: nodes.Template, is_message: Callable[[nodes.Node], bool]) -> bool:
    """The sign that a template takes parts: a loop over content, directly or in a macro given it."""

    def is_content(node: nodes.Node) -> bool:
        match _source(node):
            case (
                nodes.Getattr(node=owner, attr="content")
                | nodes.Getitem(node=owner, arg=nodes.Const(value="content"))
            ):
                return is_message(owner)
        return False

    if any(is_content(loop.iter) for loop in tree.find_all(nodes.For)):
        return True
    in_macros: set[int] = set()
    for macro in tree.find_all(nodes.Macro):
        given_content = {name for name, value in _arguments_of(macro, tree) if is_content(value)}
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if _name_of(loop.iter) in given_content:
                return True
    return any(
        id(loop) not in in_macros and _name_of(loop.iter) == "content" for loop in tree.find_all(nodes.For)
    )


def _arguments_of(macro: nodes.Macro, tree: nodes.Template) -> Iterator[tuple[str, nodes.Node]]:
    for call in tree.find_all(nodes.Call):
        if _name_of(call.node) == macro.name:
            yield from zip((parameter.name for parameter in macro.args), call.args, strict=False)
            yield from ((keyword.key, keyword.value) for keyword in call.kwargs)


def _source(node: nodes.Node | None) -> nodes.Node | None:
    """The expression without its filters, tests and slices."""
    match node:
        case nodes.Filter() | nodes.Test() | nodes.Getitem(arg=nodes.Slice()):
            return _source(node.node)
    return node


def _name_of(node: nodes.Node | None) -> str | None:
    """Of a variable, or of its attribute, as in `ns.turns`."""
    match node:
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Getattr() if owner := _name_of(node.node):
            return f"{owner}.{node.attr}"
    return None
