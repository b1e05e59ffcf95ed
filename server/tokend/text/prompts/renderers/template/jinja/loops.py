"""Rewrites loops that use `loop` only for its counters, so that they count in C, not in Python."""

from collections.abc import Iterable, Iterator
from itertools import count, repeat
from typing import Any

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

NUMBERED_FILTER = "_numbered"
# No template can spell these names.
_POSITION, _LENGTH = "0position", "0length"
_NEED_LENGTH = {"length", "last", "revindex", "revindex0"}
_COUNTERS = {"index", "index0", "first", *_NEED_LENGTH}


def numbered(items: Iterable[Any], with_length: bool) -> Iterator[tuple[int, int, Any]]:
    if not with_length:
        return zip(count(), repeat(0), items)
    listed = items if isinstance(items, str) else list(items)
    return zip(count(), repeat(len(listed)), listed)


class LoopRewriter(NodeTransformer):
    def visit_For(self, loop: nodes.For) -> nodes.For:
        # Inner loops first: then any `loop` that is left in them shows that they kept theirs.
        self.generic_visit(loop)
        body = nodes.Scope(loop.body)
        fields = [node.attr for node in body.find_all(nodes.Getattr) if _is_loop(node.node)]
        if (
            not fields
            or loop.recursive
            or loop.test
            or len(fields) != _count_uses(body)
            or not _COUNTERS.issuperset(fields)
            or body.find(nodes.Block)
            or any(_count_uses(inner) > _count_uses(inner.iter) for inner in body.find_all(nodes.For))
        ):
            return loop
        loop.body = _CounterRewriter().visit(body).body
        counters = [nodes.Name(name, "store") for name in (_POSITION, _LENGTH)]
        loop.target = nodes.Tuple([*counters, loop.target], "store")
        with_length = nodes.Const(not _NEED_LENGTH.isdisjoint(fields))
        loop.iter = nodes.Filter(loop.iter, NUMBERED_FILTER, [with_length], [], None, None)
        loop.set_lineno(loop.lineno)
        return loop


class _CounterRewriter(NodeTransformer):
    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        if not _is_loop(node.node):
            return self.generic_visit(node)
        position, length = nodes.Name(_POSITION, "load"), nodes.Name(_LENGTH, "load")
        index = nodes.Add(position, nodes.Const(1))
        return {
            "index0": position,
            "index": index,
            "length": length,
            "revindex": nodes.Sub(length, position),
            "revindex0": nodes.Sub(length, index),
            "first": nodes.Not(position),
            "last": nodes.Compare(index, [nodes.Operand("eq", length)]),
        }[node.attr]


def _is_loop(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Name) and node.name == "loop"


def _count_uses(node: nodes.Node) -> int:
    return sum(map(_is_loop, [node, *node.find_all(nodes.Name)]))
