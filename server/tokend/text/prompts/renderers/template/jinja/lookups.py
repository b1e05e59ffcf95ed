"""Gives a loop that looks an item up by its id only the items that have the id.

Gemma 4's template finds each result's call with `{% for call in calls %}{% if call.get('id') == ... %}`,
which is quadratic in the calls of one message. The `if` stays, so only turns that would do nothing are lost.
"""

from typing import Any

from jinja2 import nodes, pass_eval_context

CANDIDATES_FILTER = "_candidates"
_LONGEST_SCAN = 16


def index_lookups(tree: nodes.Template) -> None:
    for loop in list(tree.find_all(nodes.For)):
        match loop:
            case nodes.For(
                target=nodes.Name(name=item),
                body=[
                    nodes.If(test=nodes.Compare(expr=left, ops=[nodes.Operand(op="eq", expr=right)])) as guard
                ],
                else_=[],
                test=None,
                recursive=False,
            ) if not guard.elif_ and not guard.else_ and (own := _get(left)) and (wanted := _get(right)):
                names = list(guard.find_all(nodes.Name))
                if own[0] == item != wanted[0] and all(n.name != "loop" and n.ctx == "load" for n in names):
                    arguments = [nodes.Const(own[1]), nodes.Name(wanted[0], "load"), nodes.Const(wanted[1])]
                    loop.iter = nodes.Filter(loop.iter, CANDIDATES_FILTER, arguments, [], None, None)
                    loop.set_lineno(loop.lineno)


def _get(node: nodes.Node) -> tuple[str, str] | None:
    """The name and the key of `name.get('key')`."""
    match node:
        case nodes.Call(
            node=nodes.Getattr(node=nodes.Name(name=name), attr="get"),
            args=[nodes.Const(value=str(key))],
            kwargs=[],
            dyn_args=None,
            dyn_kwargs=None,
        ):
            return name, key
    return None


@pass_eval_context
def candidates(render: Any, items: Any, key: str, other: Any, other_key: str) -> Any:
    if type(items) is not list or len(items) <= _LONGEST_SCAN or type(other) is not dict:
        return items
    if type(wanted := other.get(other_key)) is not str:
        return items
    # Templates cannot change a list, so the last index of this render holds while the list is the same.
    indexed, indexed_key, index = getattr(render, "last_index", (None, None, None))
    if indexed is not items or indexed_key != key:
        render.last_index = items, key, (index := _index(items, key))
    return items if index is None else index.get(wanted, ())


def _index(items: list[Any], key: str) -> dict[str, list[Any]] | None:
    index: dict[str, list[Any]] = {}
    for item in items:
        if type(item) is not dict:
            return None
        if isinstance(value := item.get(key), str):
            index.setdefault(value, []).append(item)
    return index
