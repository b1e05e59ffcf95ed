"""Jinja's code generator, with budget checks added and the commonest look-ups written inline.

A sandboxed look-up is a chain of Python calls and often an exception, several times a message. The
inline forms apply only to an exact type for which the sandbox's answer is known; all else goes to it.
"""

from collections.abc import Iterable
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame, MacroRef

_LOOP_FIELDS = frozenset({"index", "index0", "revindex", "revindex0", "first", "last", "length"})


class BoundedCodeGenerator(CodeGenerator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._repeated_bodies: set[int] = set()

    def write_commons(self) -> None:
        super().write_commons()
        self.writeline("budget, clock = environment.budget(), environment.clock")

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        self._repeated_bodies.add(id(node.body))
        super().visit_For(node, frame)

    def macro_body(self, node: nodes.Macro | nodes.CallBlock, frame: Frame) -> tuple[Frame, MacroRef]:
        self._repeated_bodies.add(id(node.body))
        return super().macro_body(node, frame)

    def blockvisit(self, nodes: Iterable[nodes.Node], frame: Frame) -> None:
        if id(nodes) in self._repeated_bodies:
            self.writeline("if clock() > budget.deadline: budget.check_time()")
        super().blockvisit(nodes, frame)

    def _output_child_pre(self, node: nodes.Expr, frame: Frame, finalize: Any) -> None:
        if frame.buffer is not None:
            self.write("budget.buffered(")
        super()._output_child_pre(node, frame, finalize)

    def _output_child_post(self, node: nodes.Expr, frame: Frame, finalize: Any) -> None:
        super()._output_child_post(node, frame, finalize)
        if frame.buffer is not None:
            self.write(")")

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and isinstance(node.arg.value, str):
            self._write_key_lookup(node.node, node.arg.value, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if isinstance(node.node, nodes.Name) and node.node.name == "loop" and node.attr in _LOOP_FIELDS:
            owner = self.temporary_identifier()
            self.write(f"({owner}.{node.attr} if type({owner} := ")
            self.visit(node.node, frame)
            self.write(f") is LoopContext else environment.getattr({owner}, {node.attr!r}))")
        elif hasattr({}, node.attr):
            super().visit_Getattr(node, frame)
        else:
            self._write_key_lookup(node.node, node.attr, "getattr", frame)

    def _write_key_lookup(self, node: nodes.Node, key: str, fallback: str, frame: Frame) -> None:
        owner = self.temporary_identifier()
        self.write(f"({owner}[{key!r}] if type({owner} := ")
        self.visit(node, frame)
        self.write(f") is dict and {key!r} in {owner} else environment.{fallback}({owner}, {key!r}))")
