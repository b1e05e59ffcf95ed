"""Jinja's code generator, with limit checks added and the commonest operations written inline.

A sandboxed look-up or call is a chain of Python calls and often an exception, several times a message. The
inline forms apply only to an exact type for which the sandbox's answer is known; all else goes to it.
"""

from collections.abc import Iterable
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame, MacroRef

from tokend.text.prompts.renderers.template.jinja.large_values import MAX_CHARS
from tokend.text.prompts.renderers.template.jinja.loops import apply
from tokend.text.prompts.renderers.template.jinja.tracking import OPAQUE, TURNS_FILTER, top_level_macros

PRINTABLE_FILTER = "_printable"
# The Python before and after the value, for tests without arguments.
_INLINE_TESTS = {
    "string": ("isinstance(", ", str)"),
    "defined": ("(not isinstance(", ", Undefined))"),
    "undefined": ("isinstance(", ", Undefined)"),
    "none": ("isinstance(", ", type(None))"),
}
# What does the same to a `str`, for filters without arguments.
_INLINE_FILTERS = {"trim": ".strip()", "upper": ".upper()", "lower": ".lower()", PRINTABLE_FILTER: ""}
# Methods that make no more than they are given.
_DICT_METHODS = {"get", "items", "keys", "values"}
_STR_METHODS = {"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "lower", "upper"}
_SPECIAL_PARAMETERS = {"caller", "varargs", "kwargs"}


def mark_printed(tree: nodes.Template) -> None:
    """Puts a filter on each value that Jinja makes a string of."""
    printing: list[Any] = list(tree.find_all((nodes.Output, nodes.Concat)))
    for node in printing:
        node.nodes = [
            child if isinstance(child, nodes.TemplateData | nodes.Const) else apply(child, PRINTABLE_FILTER)
            for child in node.nodes
        ]


class BoundedCodeGenerator(CodeGenerator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._repeated_bodies: set[int] = set()
        # Expressions of which only the truth matters, or whether they equal a string. None is as good as
        # Undefined there, and far cheaper.
        self._tested: dict[int, nodes.Node] = {}
        self._macro_depth = 0

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._is_opaque = node.find(OPAQUE) is not None  # type: ignore[arg-type]
        self._macros = {
            name: [parameter.name for parameter in macro.args]
            for name, macro in top_level_macros(node).items()
            if not self._is_opaque
            and name not in (*self.environment.globals, "strftime_now")
            and _SPECIAL_PARAMETERS.isdisjoint(each.name for each in macro.find_all(nodes.Name))
        }
        self._namespaces = {
            getattr(assignment.target, "name", None)
            for assignment in node.find_all(nodes.Assign)
            if isinstance(assignment.node, nodes.Call) and _name_of(assignment.node.node) == "namespace"
        }
        super().visit_Template(node, frame)

    def write_commons(self) -> None:
        super().write_commons()
        self.writeline("budget, clock = environment.budget(), environment.clock")
        self.writeline("Space, new_space, sized, bound, safe_range = environment.inlined")
        if self._is_opaque:
            return
        # A name that the top level sets is never resolved again, so only what was given can be found.
        self.writeline("resolve = context.parent.get")

    def enter_frame(self, frame: Frame) -> None:
        if not self._is_opaque:
            resolved = {ref: name for ref, (how, name) in frame.symbols.loads.items() if how == "resolve"}
            for ref, name in resolved.items():
                self.writeline(f"{ref} = resolve({name!r}, missing)")
            frame = frame.copy()
            frame.symbols.loads = {
                ref: load for ref, load in frame.symbols.loads.items() if ref not in resolved
            }
        super().enter_frame(frame)

    def pop_assign_tracking(self, frame: Frame) -> None:
        # Only blocks and other templates read what is exported.
        super().pop_assign_tracking(frame if self._is_opaque else frame.inner())

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        self._repeated_bodies.add(id(node.body))
        super().visit_For(node, frame)

    def macro_body(self, node: nodes.Macro | nodes.CallBlock, frame: Frame) -> tuple[Frame, MacroRef]:
        self._repeated_bodies.add(id(node.body))
        self._macro_depth += 1
        result = super().macro_body(node, frame)
        self._macro_depth -= 1
        return result

    def blockvisit(self, nodes: Iterable[nodes.Node], frame: Frame) -> None:
        if frame.rootlevel and frame.buffer is None:
            self.writeline("output = context.chunks")
            frame.buffer = "output"
        if id(nodes) in self._repeated_bodies:
            self.writeline("if clock() > budget.deadline: budget.check_time()")
        super().blockvisit(nodes, frame)

    def visit_Output(self, node: nodes.Output, frame: Frame) -> None:
        is_plain = not (frame.eval_ctx.autoescape or frame.eval_ctx.volatile)
        chunks, sizes, constant = [], [], 0
        for child in node.nodes:
            text = child.data if isinstance(child, nodes.TemplateData) else is_plain and _string(child)
            if isinstance(text, str):
                chunks.append(repr(text))
                constant += len(text)
                continue
            chunks.append(name := self.temporary_identifier())
            sizes.append(f"len({name})")
            self.writeline(f"{name} = ", child)
            self._output_child_pre(child, frame, finalize := self._make_finalize())
            self.visit(child, frame)
            self._output_child_post(child, frame, finalize)
            if len(sizes) % 8 == 0:  # Each may be large.
                self._write_chunks(chunks, [str(constant), *sizes], frame)
                chunks, sizes, constant = [], [], 0
        self._write_chunks(chunks, [*sizes, str(constant)] if constant or not sizes else sizes, frame)

    def _write_chunks(self, chunks: list[str], sizes: list[str], frame: Frame) -> None:
        room = "budget.room" if frame.buffer in ("output", None) else "budget.buffer_room"
        self.writeline(f"{room} -= {' + '.join(sizes)}")
        self.writeline(f"if {room} < 0: raise budget.over_limit()")
        for chunk in chunks:
            if chunk.isidentifier():  # Or a loop could fill memory with empty ones.
                self.writeline(f"if {chunk}: ")
            elif chunk == "''":
                continue
            else:
                self.newline()
            self.write(f"yield {chunk}" if frame.buffer is None else f"{frame.buffer}.append({chunk})")

    def visit_Assign(self, node: nodes.Assign, frame: Frame) -> None:
        if not isinstance(target := node.target, nodes.NSRef) or target.attr.startswith("_"):
            super().visit_Assign(node, frame)
            return
        ref = frame.symbols.ref(target.name)
        refusal = 'TemplateRuntimeError("cannot assign attribute on non-namespace object")'
        self.writeline(f"if type({ref}) is not Space: raise {refusal}", node)
        self.writeline(f"{ref}.__dict__[{target.attr!r}] = ")
        self._write_sized(node.node, frame)

    def visit_If(self, node: nodes.If, frame: Frame) -> None:
        for branch in (node, *node.elif_):
            self._mark_tested(branch.test)
        super().visit_If(node, frame)

    def visit_CondExpr(self, node: nodes.CondExpr, frame: Frame) -> None:
        self._mark_tested(node.test)
        super().visit_CondExpr(node, frame)

    def visit_Compare(self, node: nodes.Compare, frame: Frame) -> None:
        match node:
            case nodes.Compare(
                expr=nodes.Getattr() | nodes.Getitem(),
                ops=[nodes.Operand(op="eq" | "ne", expr=nodes.Const(value=str()))],
            ):
                self._mark_tested(node.expr)
        super().visit_Compare(node, frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if (key := _string(node.arg)) is not None:
            self._write_key_lookup(node, key, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if hasattr({}, node.attr):
            super().visit_Getattr(node, frame)
        else:
            self._write_key_lookup(node, node.attr, "getattr", frame)

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        callee, name = node.node, _name_of(node.node)
        is_simple = not (forward_caller or node.dyn_args or node.dyn_kwargs)
        method = callee.attr if is_simple and isinstance(callee, nodes.Getattr) and not node.kwargs else None
        if isinstance(callee, nodes.Getattr) and method in _DICT_METHODS | _STR_METHODS:
            owner = self._variable_for(callee.node, frame)
            kind = "dict" if method in _DICT_METHODS else f"str and len({owner}) <= {MAX_CHARS}"
            slow = "bound(context, environment.getattr(", f", {method!r}))"
            self._write_choice(callee.node, owner, f"{owner}.{method}", kind, slow, frame)
            self._write_arguments(node.args, frame)
        elif is_simple and name == "range" and not node.kwargs:
            ref = frame.symbols.ref(name)
            self.write(f"({ref} if {ref} is safe_range else bound(context, ")
            self.visit(callee, frame)
            self.write("))")
            self._write_arguments(node.args, frame)
        elif is_simple and name == "namespace" and not node.args and _are_public(node.kwargs):
            self.write("new_space(context, ")
            self.visit(callee, frame)
            self.write(", {")
            for keyword in node.kwargs:
                self.write(f"{keyword.key!r}: ")
                self._write_sized(keyword.value, frame)
                self.write(", ")
            self.write("})")
        elif (
            is_simple and name in self._macros and (given := _in_order(node, self._macros[name])) is not None
        ):
            # Its name stands for nothing else, so any other value came with the request.
            macro = self._variable_for(callee, frame)
            self._write_choice(callee, macro, f"{macro}._func", "Macro", ("bound(context, ", ")"), frame)
            # A macro that calls itself could double its argument each time.
            self._write_arguments(given, frame, are_sized=self._macro_depth > 0)
        else:
            super().visit_Call(node, frame, forward_caller=forward_caller)

    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if _has_arguments(node) or node.name not in (*_INLINE_TESTS, "mapping"):
            super().visit_Test(node, frame)
        elif node.name == "mapping":
            value = self.temporary_identifier()
            self.write(f"(type({value} := ")
            self.visit(node.node, frame)
            self.write(f") is dict or type({value}) not in (str, int) and {self.tests['mapping']}({value}))")
        elif node.name == "defined" and (key := _key_of(node.node)) is not None and not hasattr({}, key[1]):
            owner = self._variable_for(key[0], frame)
            slow = f"not isinstance(environment.{key[2]}(", f", {key[1]!r}), Undefined)"
            self._write_choice(key[0], owner, f"{key[1]!r} in {owner}", "dict", slow, frame)
        else:
            before, after = _INLINE_TESTS[node.name]
            self.write(before)
            self.visit(node.node, frame)
            self.write(after)

    def visit_Filter(self, node: nodes.Filter, frame: Frame) -> None:
        if node.name == TURNS_FILTER:
            self._write_turns(node, frame)
        elif node.name not in _INLINE_FILTERS or node.node is None or _has_arguments(node):
            super().visit_Filter(node, frame)
        else:
            text = self._variable_for(node.node, frame)
            kind = f"str and len({text}) <= {MAX_CHARS}" if node.name in ("upper", "lower") else "str"
            slow = f"{self.filters[node.name]}(", ")"
            self._write_choice(node.node, text, text + _INLINE_FILTERS[node.name], kind, slow, frame)

    def _write_turns(self, node: Any, frame: Frame) -> None:
        """Adds the variables that the loop reads. Naming them in the tree would change how they resolve."""
        items, as_list, reads = node.args
        self.write("context.turns(")
        self.visit(items, frame)
        self.write(f", {as_list.value}, {reads.value!r}")
        for name in reads.value[2]:
            self.write(f", {frame.symbols.find_ref(name) or f'resolve({name!r}, missing)'}")
        self.write(")")

    def _write_key_lookup(
        self, node: nodes.Getattr | nodes.Getitem, key: str, how: str, frame: Frame
    ) -> None:
        owner = self._variable_for(node.node, frame)
        if _name_of(node.node) in self._namespaces:
            fast, kind = f"{owner}.__dict__[{key!r}]", f"Space and {key!r} in {owner}.__dict__"
        elif id(node) in self._tested and not hasattr({}, key):
            fast, kind = f"{owner}.get({key!r})", "dict"
        else:
            fast, kind = f"{owner}[{key!r}]", f"dict and {key!r} in {owner}"
        self._write_choice(node.node, owner, fast, kind, (f"environment.{how}(", f", {key!r})"), frame)

    def _variable_for(self, node: nodes.Node, frame: Frame) -> str:
        return frame.symbols.ref(node.name) if isinstance(node, nodes.Name) else self.temporary_identifier()

    def _write_choice(
        self, value: nodes.Node, variable: str, fast: str, kind: str, slow: tuple[str, str], frame: Frame
    ) -> None:
        """`fast` if the value's type is `kind`. Otherwise the value, between the two halves of `slow`."""
        if isinstance(value, nodes.Name):
            self.write(f"({fast} if type({variable}) is {kind} else {slow[0]}")
            self.visit(value, frame)
        else:
            self.write(f"({fast} if type({variable} := ")
            self.visit(value, frame)
            self.write(f") is {kind} else {slow[0]}{variable}")
        self.write(f"{slow[1]})")

    def _write_arguments(
        self, values: Iterable[nodes.Node | None], frame: Frame, are_sized: bool = False
    ) -> None:
        self.write("(")
        for value in values:
            if value is None:
                self.write("missing")
            else:
                (self._write_sized if are_sized else self.visit)(value, frame)
            self.write(", ")
        self.write(")")

    def _write_sized(self, value: nodes.Node, frame: Frame) -> None:
        self.write(
            "(" if isinstance(value, nodes.Const | nodes.Compare | nodes.Not | nodes.Test) else "sized("
        )
        self.visit(value, frame)
        self.write(")")

    def _mark_tested(self, node: nodes.Node) -> None:
        self._tested[id(node)] = node
        if isinstance(node, nodes.And | nodes.Or | nodes.Not):
            for operand in node.iter_child_nodes():
                self._mark_tested(operand)


def _has_arguments(node: nodes.Filter | nodes.Test) -> bool:
    return bool(node.args or node.kwargs or node.dyn_args or node.dyn_kwargs)


def _name_of(node: nodes.Node) -> str:
    return node.name if isinstance(node, nodes.Name) else ""


def _string(node: nodes.Node) -> str | None:
    return node.value if isinstance(node, nodes.Const) and type(node.value) is str else None


def _key_of(node: nodes.Node) -> tuple[nodes.Node, str, str] | None:
    """The owner, the key and the sandbox's method, for `owner.key` and `owner['key']`."""
    if isinstance(node, nodes.Getattr):
        return node.node, node.attr, "getattr"
    if isinstance(node, nodes.Getitem) and (key := _string(node.arg)) is not None:
        return node.node, key, "getitem"
    return None


def _are_public(keywords: list[nodes.Keyword]) -> bool:
    return len({each.key for each in keywords if not each.key.startswith("_")}) == len(keywords)


def _in_order(call: nodes.Call, parameters: list[str]) -> list[nodes.Node | None] | None:
    """An argument or None for each parameter, if the call gives them in that order."""
    rest, given = parameters[len(call.args) :], {each.key: each.value for each in call.kwargs}
    if len(call.args) > len(parameters) or [each.key for each in call.kwargs] != [
        n for n in rest if n in given
    ]:
        return None
    return [*call.args, *map(given.get, rest)]
