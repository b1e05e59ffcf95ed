"""Rewrites loops that use `loop` only for its counters and neighbours, so that they count in C."""

from collections.abc import Iterable, Iterator
from itertools import count, repeat
from typing import Any

from jinja2 import Undefined, nodes
from jinja2.visitor import NodeTransformer

NUMBERED_FILTER, NEIGHBOUR_FILTER = "_numbered", "_neighbour"
_NEED_LIST = {"length", "last", "revindex", "revindex0", "previtem", "nextitem"}
_FIELDS = {"index", "index0", "first", *_NEED_LIST}


def numbered(items: Iterable[Any], as_list: bool) -> Iterator[tuple[int, int, Any, Any]]:
    """Each item, after its index, the last index and all the items."""
    if not as_list:
        return zip(count(), repeat(0), repeat(items), items)
    listed = items if isinstance(items, str) else list(items)
    return zip(count(), repeat(len(listed) - 1), repeat(listed), listed)


def neighbour(items: list[Any], index: int) -> Any:
    if 0 <= index < len(items):
        return items[index]
    return Undefined(f"there is no {'previous' if index < 0 else 'next'} item")


def number_loops(tree: nodes.Template, also: list[nodes.For]) -> None:
    """Those in `also` are numbered even if they use no counter."""
    for serial, loop in enumerate(list(tree.find_all(nodes.For))):
        own = [node for statement in loop.body for node in _outside_inner_loops(statement)]
        fields = [node.attr for node in own if isinstance(node, nodes.Getattr) and _is_loop(node.node)]
        if (
            not (fields or any(loop is each for each in also))
            or loop.recursive
            or loop.test
            or len(fields) != sum(map(_is_loop, own))
            or not _FIELDS.issuperset(fields)
            or loop.find(nodes.Block)
        ):
            continue
        # No template can spell these names.
        names = [f"{serial}{name}" for name in ("index", "last", "items")]
        rewriter = _FieldRewriter(names, {id(node) for node in own})
        loop.body = [rewriter.visit(statement) for statement in loop.body]
        loop.target = nodes.Tuple([*(nodes.Name(name, "store") for name in names), loop.target], "store")
        loop.iter = apply(loop.iter, NUMBERED_FILTER, nodes.Const(not _NEED_LIST.isdisjoint(fields)))
        loop.set_lineno(loop.lineno)


def apply(value: nodes.Node, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, name, list(arguments), [], None, None, lineno=value.lineno)


class _FieldRewriter(NodeTransformer):
    def __init__(self, names: list[str], own: set[int]) -> None:
        self._names, self._own = names, own

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if not (_is_loop(node.node) and id(node) in self._own):
            return self.generic_visit(node)
        index, last, items = (nodes.Name(name, "load") for name in self._names)
        following, length = nodes.Add(index, nodes.Const(1)), apply(items, "length")
        return {
            "index0": index,
            "index": following,
            "length": length,
            "revindex": nodes.Sub(length, index),
            "revindex0": nodes.Sub(length, following),
            "first": nodes.Not(index),
            "last": nodes.Compare(index, [nodes.Operand("eq", last)]),
            "previtem": apply(items, NEIGHBOUR_FILTER, nodes.Sub(index, nodes.Const(1))),
            "nextitem": apply(items, NEIGHBOUR_FILTER, following),
        }[node.attr]


def _outside_inner_loops(node: nodes.Node) -> Iterator[nodes.Node]:
    yield node
    for child in node.iter_child_nodes(exclude=("body",) if isinstance(node, nodes.For) else None):
        yield from _outside_inner_loops(child)


def _is_loop(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name) and node.name == "loop"
