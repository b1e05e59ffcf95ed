"""Jinja's code generator, with limit checks added and the commonest look-ups written inline.

A sandboxed look-up is a chain of Python calls and often an exception, several times a message. The
inline forms apply only to an exact type for which the sandbox's answer is known; all else goes to it.
"""

from collections.abc import Iterable
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame, MacroRef

from tokend.text.prompts.renderers.template.jinja.large_values import MAX_CHARS

PRINTABLE_FILTER = "_printable"
# The Python before and after the value, for tests without arguments.
_INLINE_TESTS = {
    "string": ("isinstance(", ", str)"),
    "defined": ("(not isinstance(", ", Undefined))"),
    "undefined": ("isinstance(", ", Undefined)"),
}
# What does the same to a `str`, for filters without arguments.
_INLINE_FILTERS = {"trim": ".strip()", "upper": ".upper()", "lower": ".lower()", PRINTABLE_FILTER: ""}


def mark_printed(tree: nodes.Template) -> None:
    """Puts a filter on each value that Jinja makes a string of."""
    printing: list[Any] = list(tree.find_all((nodes.Output, nodes.Concat)))
    for node in printing:
        node.nodes = [
            child
            if isinstance(child, nodes.TemplateData | nodes.Const)
            else nodes.Filter(child, PRINTABLE_FILTER, [], [], None, None, lineno=child.lineno)
            for child in node.nodes
        ]


class BoundedCodeGenerator(CodeGenerator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._repeated_bodies: set[int] = set()

    def write_commons(self) -> None:
        super().write_commons()
        self.writeline("limits, clock = environment.limits(), environment.clock")
        # Loops resolve their free names again at each turn, though nothing can have set them.
        self.writeline("resolve = environment.memoize(resolve)")

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        self._repeated_bodies.add(id(node.body))
        super().visit_For(node, frame)

    def macro_body(self, node: nodes.Macro | nodes.CallBlock, frame: Frame) -> tuple[Frame, MacroRef]:
        self._repeated_bodies.add(id(node.body))
        return super().macro_body(node, frame)

    def blockvisit(self, nodes: Iterable[nodes.Node], frame: Frame) -> None:
        if id(nodes) in self._repeated_bodies:
            self.writeline("if clock() > limits.deadline: limits.check_time()")
        super().blockvisit(nodes, frame)

    def _output_child_pre(self, node: nodes.Expr, frame: Frame, finalize: Any) -> None:
        if frame.buffer is not None:
            self.write("limits.buffered(")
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
        if hasattr({}, node.attr):
            super().visit_Getattr(node, frame)
        else:
            self._write_key_lookup(node.node, node.attr, "getattr", frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        match node:
            case nodes.Call(
                node=nodes.Getattr(node=owner, attr="get"),
                args=[nodes.Const(value=str(key))],
                kwargs=[],
                dyn_args=None,
                dyn_kwargs=None,
            ) if not forward_caller:
                name = self.temporary_identifier()
                self.write(f"({name}.get({key!r}) if type({name} := ")
                self.visit(owner, frame)
                self.write(
                    f") is dict else environment.call(context, environment.getattr({name}, 'get'), {key!r}))"
                )
            case _:
                super().visit_Call(node, frame, forward_caller=forward_caller)

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name not in _INLINE_TESTS or _has_arguments(node):
            super().visit_Test(node, frame)
            return
        before, after = _INLINE_TESTS[node.name]
        self.write(before)
        self.visit(node.node, frame)
        self.write(after)

    def visit_Filter(self, node: nodes.Filter, frame: Frame) -> None:
        if node.name not in _INLINE_FILTERS or node.node is None or _has_arguments(node):
            super().visit_Filter(node, frame)
            return
        text = self.temporary_identifier()
        self.write(f"({text}{_INLINE_FILTERS[node.name]} if type({text} := ")
        self.visit(node.node, frame)
        is_short = f" and len({text}) <= {MAX_CHARS}" if node.name in ("upper", "lower") else ""
        self.write(f") is str{is_short} else {self.filters[node.name]}({text}))")

    def _write_key_lookup(self, node: nodes.Node, key: str, fallback: str, frame: Frame) -> None:
        owner = self.temporary_identifier()
        self.write(f"({owner}[{key!r}] if type({owner} := ")
        self.visit(node, frame)
        self.write(f") is dict and {key!r} in {owner} else environment.{fallback}({owner}, {key!r}))")


def _has_arguments(node: nodes.Filter | nodes.Test) -> bool:
    return bool(node.args or node.kwargs or node.dyn_args or node.dyn_kwargs)
