"""The Jinja environment: the dialect that `transformers` gives templates, sandboxed and bounded."""

import time
from collections.abc import Callable
from functools import partial
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace

from tokend.text.prompts.renderers.template.jinja.codegen import (
    PRINTABLE_FILTER,
    BoundedCodeGenerator,
    mark_printed,
)
from tokend.text.prompts.renderers.template.jinja.filters import bounded_filters
from tokend.text.prompts.renderers.template.jinja.growth import (
    METHOD_GROWTH,
    check_size,
    current_budget,
    multiply,
    power,
    width_of,
)
from tokend.text.prompts.renderers.template.jinja.large_values import MAX_CHARS, call_method, printable
from tokend.text.prompts.renderers.template.jinja.lookups import CANDIDATES_FILTER, candidates, index_lookups
from tokend.text.prompts.renderers.template.jinja.loops import (
    NEIGHBOUR_FILTER,
    NUMBERED_FILTER,
    neighbour,
    number_loops,
    numbered,
)
from tokend.text.prompts.renderers.template.jinja.resuming import CONTEXT_FILTERS
from tokend.text.prompts.renderers.template.jinja.scans import break_finished_scans
from tokend.text.prompts.renderers.template.jinja.tracking import resumable_loops, track_reads

_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_METHODS: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset(name for name in dir(str) if not name.startswith(("_", "format"))),
}


class BrokenTemplate(Exception):
    """The source is not a template. The message is one line."""


class TemplateRefusal(Exception):
    """The template called `raise_exception`."""


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training. It renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


class _Namespace(Namespace):
    """A namespace is how a value outlives one turn of a loop, so here is where it could keep doubling."""

    # Its fields are plain attributes. All its others start with an underscore, so the sandbox hides them.
    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in (dict(*args, **kwargs) if args else kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name[:1] == "_":
            raise SecurityError(f"a namespace cannot hold {name!r}, which starts with an underscore")
        self.__dict__[name] = _sized(value)

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


def _sized(value: Any) -> Any:
    if isinstance(value, (str, list, tuple)):
        current_budget.get().check_size(len(value))
    return value


def _raise_exception(message: Any) -> NoReturn:
    raise TemplateRefusal(message)


def _bound(context: Context, function: Any) -> Callable[..., Any]:
    return partial(SANDBOX.call, context, function)


def _new_namespace(context: Context, function: Any, fields: dict[str, Any]) -> Any:
    """For fields that are checked already."""
    if function is not _Namespace:
        return SANDBOX.call(context, function, **fields)
    namespace = object.__new__(_Namespace)
    namespace.__dict__ = fields
    return namespace


class _Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = BoundedCodeGenerator
    intercepted_binops = frozenset({"*", "**"})
    # For the generated code.
    budget = staticmethod(current_budget.get)
    clock = staticmethod(time.monotonic)
    inlined = _Namespace, _new_namespace, _sized, _bound, safe_range

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
        self.binop_table |= {"*": multiply, "**": power}
        self.filters |= bounded_filters(self.filters) | {
            CANDIDATES_FILTER: candidates,
            NUMBERED_FILTER: numbered,
            NEIGHBOUR_FILTER: neighbour,
            **CONTEXT_FILTERS,
            PRINTABLE_FILTER: printable,
        }
        self.globals.update(raise_exception=_raise_exception, namespace=_Namespace)
        del self.globals["lipsum"]

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The sandbox's answers for the types that templates meet most, without its checks."""
        kind = type(obj)
        if kind is _Namespace and attribute in obj.__dict__:
            return obj.__dict__[attribute]
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(None, obj, attribute)
        if attribute in _PLAIN_METHODS.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        """Jinja's own raises two exceptions for each key that a dict lacks."""
        if type(obj) is dict and type(argument) is str and argument not in _DICT_ATTRIBUTES:
            return obj[argument] if argument in obj else self.undefined(None, obj, argument)
        return super().getitem(obj, argument)

    def call(
        self,
        context: Context,
        function: Any,
        /,
        *args: Any,
        # Jinja passes these for functions that take the context, and a template can reach none.
        _loop_vars: Any = None,
        _block_vars: Any = None,
        **kwargs: Any,
    ) -> Any:
        if function is _Namespace or function is safe_range:
            return function(*args, **kwargs)
        if type(function) is not BuiltinMethodType or type(owner := function.__self__) not in _PLAIN_METHODS:
            # A macro that calls itself could double its argument each time.
            for argument in (*args, *kwargs.values()) if kwargs else args:
                _sized(argument)
            if type(function) is Macro:
                return function(context.eval_ctx, *args, **kwargs)
            return super().call(context, function, *args, **kwargs)
        if growth := METHOD_GROWTH.get(function.__name__):
            check_size(growth(owner, *args, **kwargs))
        elif function.__name__ == "join" and args:
            args = (list(args[0]), *args[1:])
            check_size((len(args[0]) - 1) * width_of(owner))
        if type(owner) is str and len(owner) > MAX_CHARS:
            return call_method(owner, function.__name__, *args, **kwargs)
        return function(*args, **kwargs)


SANDBOX = _Sandbox()


def parse_template(source: str) -> nodes.Template:
    try:
        source.encode()
        return SANDBOX.parse(source)
    except (TemplateSyntaxError, RecursionError, UnicodeError) as error:
        raise _broken(error) from None


def compile_template(tree: nodes.Template) -> Template:
    """Changes `tree`."""
    try:
        break_finished_scans(tree)
        index_lookups(tree)
        number_loops(tree, loops := resumable_loops(tree))
        track_reads(tree, loops)
        mark_printed(tree)
        tree.set_environment(SANDBOX)
        return SANDBOX.from_string(tree)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise _broken(error) from None


def _broken(error: Exception) -> BrokenTemplate:
    reason = f"line {error.lineno}: {error.message}" if isinstance(error, TemplateSyntaxError) else str(error)
    return BrokenTemplate(" ".join(reason.split()))
