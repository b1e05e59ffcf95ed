"""Prepares a template's top-level loops for resuming.py, by making all that a turn reads known.

A turn can read only variables: those that its body names, and those of the macros that it names. Each is
compared whole, but for lists of messages, which grow. Every use of such a list becomes a call that notes how
far into it the result depends: an index, a scan or a comparison with its length, and anything else on all.
"""

from collections.abc import Iterator
from typing import cast

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from tokend.text.prompts.renderers.template.jinja.loops import NEIGHBOUR_FILTER, NUMBERED_FILTER, apply

TURNS_FILTER = "_turns"
# These reach variables without naming them, or change what all later code does.
OPAQUE = (
    nodes.Block,
    nodes.Extends,
    nodes.Include,
    nodes.Import,
    nodes.FromImport,
    nodes.EvalContextModifier,
)
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "lteq": "gteq", "gteq": "lteq"}


def resumable_loops(tree: nodes.Template) -> list[nodes.For]:
    if tree.find(OPAQUE) or not all(map(_is_decided_by_values, tree.find_all(nodes.Expr))):  # type: ignore[arg-type]
        return []
    loops = [node for node in _top_level(tree.body) if isinstance(node, nodes.For)]
    return [loop for loop in loops if not loop.else_ and loop.find(nodes.Output)]


def track_reads(tree: nodes.Template, loops: list[nodes.For]) -> None:
    """After `number_loops`. A loop that it left alone uses `loop` in some other way, and is not resumed."""
    loops = [loop for loop in loops if getattr(loop.iter, "name", None) == NUMBERED_FILTER]
    macros, lists, read_macros = top_level_macros(tree), _lists_of_messages(tree), set[str]()
    rebinds_range = "range" in bound_names(tree)
    for serial, loop in enumerate(loops):
        assert isinstance(loop.iter, nodes.Filter) and loop.iter.node and isinstance(loop.target, nodes.Tuple)
        items = cast(nodes.Name, loop.target.items[2]).name
        names = _names_read(loop.body, macros)
        called = names & macros.keys()
        read_macros |= called
        reads = nodes.Const((serial, items, sorted(names - {items}), lists | {items}, called))
        loop.iter = apply(nodes.ContextReference(), TURNS_FILTER, loop.iter.node, *loop.iter.args, reads)
        loop.body = [_Tracker(lists | {items}, rebinds_range).visit(node) for node in loop.body]
    for name in read_macros:
        _Tracker(lists, rebinds_range).visit(macros[name])


def top_level_macros(tree: nodes.Template) -> dict[str, nodes.Macro]:
    """Those whose name stands for nothing else, anywhere."""
    bound = bound_names(tree)
    found = [node for node in _top_level(tree.body) if isinstance(node, nodes.Macro)]
    return {macro.name: macro for macro in found if bound.count(macro.name) == 1}


def bound_names(tree: nodes.Template) -> list[str]:
    names = [node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"]
    return names + [macro.name for macro in tree.find_all(nodes.Macro)]


def _top_level(statements: list[nodes.Node]) -> Iterator[nodes.Node]:
    """An `if` has no scope of its own."""
    for node in statements:
        if isinstance(node, nodes.If):
            yield from _top_level([*node.body, *node.elif_, *node.else_])
        else:
            yield node


def _is_decided_by_values(node: nodes.Node) -> bool:
    match node:
        case nodes.Test(name="sameas", args=[nodes.Const(value=bool() | None)]):
            return True
        case nodes.Filter(name=name) | nodes.Test(name=name) | nodes.Const(value=str(name)):
            return name not in ("random", "sameas")
    return not (isinstance(node, nodes.Name) and node.name == "self")


def _names_read(body: list[nodes.Node], macros: dict[str, nodes.Macro]) -> set[str]:
    names: set[str] = set()
    waiting: list[nodes.Node] = [nodes.Scope(body)]
    while waiting:
        found = {node.name for node in waiting.pop().find_all((nodes.Name, nodes.NSRef))} - names  # type: ignore[attr-defined]
        names |= found
        waiting += [macros[name] for name in found & macros.keys()]
    return names


def _lists_of_messages(tree: nodes.Template) -> set[str]:
    """`messages`, and what is set from it. A name that is missed here is only compared whole."""
    names = {"messages"}

    def is_list(node: nodes.Node | None) -> bool:
        match node:
            case nodes.Getitem(arg=nodes.Slice()) | nodes.Filter(name="list" | "selectattr" | "rejectattr"):
                return is_list(node.node)
            case nodes.Add() | nodes.CondExpr():
                return any(map(is_list, node.iter_child_nodes(exclude=("test",))))
        return isinstance(node, nodes.Name) and node.name in names

    for assignment in tree.find_all(nodes.Assign):
        if isinstance(assignment.target, nodes.Name) and is_list(assignment.node):
            names.add(assignment.target.name)
    return names


class _Tracker(NodeTransformer):
    """It goes by names alone. Where one is shadowed, that only notes more than was read."""

    def __init__(self, lists: set[str], rebinds_range: bool) -> None:
        self._lists, self._rebinds_range = lists, rebinds_range

    def visit_Name(self, node: nodes.Name) -> nodes.Node:
        return _noted("_whole", node) if self._is_list(node) else node

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        if (
            isinstance(node.node, nodes.Name)
            and self._is_list(node.node)
            and not isinstance(node.arg, nodes.Slice)
        ):
            return _noted("_item", node.node, self.visit(node.arg))
        return self.generic_visit(node)

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        # A loop resumes only if the item after its last skipped turn is the same too.
        return node if node.name == NEIGHBOUR_FILTER else self.generic_visit(node)

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        if len(node.ops) == 1 and (op := node.ops[0].op) in _MIRRORED:
            left, right = node.expr, node.ops[0].expr
            for value, length, how in ((left, right, op), (right, left, _MIRRORED[op])):
                if found := self._length(length):
                    return _noted(
                        "_compare", found[0], self.visit(value), nodes.Const(how), nodes.Const(found[1])
                    )
        return self.generic_visit(node)

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        outer = (
            loop.iter if isinstance(loop.iter, nodes.Filter) and loop.iter.name == NUMBERED_FILTER else None
        )
        match outer.node if outer else loop.iter:
            case nodes.Call(
                node=nodes.Name(name="range"), args=[*first, stop], kwargs=[], dyn_args=None, dyn_kwargs=None
            ) if (
                len(first) < 2 and not self._rebinds_range and (found := self._length(stop)) and not found[1]
            ):
                scan = _noted("_scan", found[0], self.visit(first[0]) if first else nodes.Const(0))
                loop.iter = nodes.Const(None)
                self.generic_visit(loop)
                loop.iter = apply(scan, NUMBERED_FILTER, *outer.args) if outer else scan
                return loop
        return self.generic_visit(loop)

    def _length(self, node: nodes.Node) -> tuple[nodes.Name, int] | None:
        """The list and the constant of `list|length - constant`."""
        match node:
            case nodes.Sub(left=nodes.Filter() as left, right=nodes.Const(value=int(less))):
                return (found[0], less) if (found := self._length(left)) else None
            case nodes.Filter(
                node=nodes.Name() as name,
                name="length" | "count",
                args=[],
                kwargs=[],
                dyn_args=None,
                dyn_kwargs=None,
            ) if self._is_list(name):
                return name, 0
        return None

    def _is_list(self, node: nodes.Name) -> bool:
        return node.ctx == "load" and node.name in self._lists


def _noted(how: str, name: nodes.Name, *arguments: nodes.Expr) -> nodes.Filter:
    return apply(nodes.ContextReference(), how, nodes.Const(name.name), name, *arguments)
