"""Ends a search loop once it has found its item.

Templates that avoid `break` guard the whole body with a flag, as in `{% if not ns.found %}`. Gemma 4's does
so for each message, which is quadratic. An iteration that does nothing leaves the flag as it is, so every
later one would do nothing too.
"""

from jinja2 import nodes


def break_finished_scans(tree: nodes.Template) -> None:
    # Only over a range: other iterators are lazy, so their unread items could still raise or be used.
    stored = {name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"}
    if "range" in stored | {macro.name for macro in tree.find_all(nodes.Macro)}:
        return
    for loop in list(tree.find_all(nodes.For)):
        match loop:
            case nodes.For(
                target=nodes.Name(name=counter),
                iter=nodes.Call(node=nodes.Name(name="range")),
                body=[nodes.If() as guard],
                else_=[],
                test=None,
                recursive=False,
            ) if _flag_owner(guard.test) not in (None, counter, "loop"):
                stop: list[nodes.Node] = [nodes.Break(lineno=guard.lineno)]
                if not guard.body:
                    guard.body = stop
                elif not guard.elif_ and not guard.else_:
                    guard.else_ = stop


def _flag_owner(test: nodes.Node) -> str | None:
    """`ns`, for `ns.found` or `not ns.found`."""
    match test.node if isinstance(test, nodes.Not) else test:
        case nodes.Getattr(node=nodes.Name(name=name)):
            return name
    return None
