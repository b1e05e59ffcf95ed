"""Jinja's filters, bounded in the memory that they take and in how long they hold the GIL."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

from jinja2 import pass_eval_context
from jinja2.filters import do_dictsort, sync_do_join

from tokend.text.prompts.json_output import MAX_SORTED
from tokend.text.prompts.renderers.template.jinja.growth import FILTER_GROWTH, check_size
from tokend.text.prompts.renderers.template.jinja.large_values import (
    MAX_CHARS,
    call_method,
    check_length,
    printable,
    tojson,
)

Filter = Callable[..., Any]

# These start by making their value a string.
_TEXT_FILTERS = (
    *("string", "safe", "trim", "replace", "upper", "lower", "indent", "capitalize", "title", "center"),
    *("e", "escape", "forceescape", "format", "striptags", "urlencode", "urlize", "wordcount", "wordwrap"),
)


def bounded_filters(jinja: Mapping[str, Filter]) -> dict[str, Filter]:
    filters: dict[str, Filter] = {**jinja, "tojson": tojson, "join": _join, "dictsort": _dictsort}
    filters |= {name: _prepared(filters[name], name, _listable) for name in ("list", "join")}
    filters |= {name: _prepared(filters[name], name, _sortable) for name in ("sort", "dictsort", "groupby")}
    filters |= {name: _on_long_text(filters[name], name) for name in ("trim", "replace", "upper", "lower")}
    filters |= {name: _bounded(filters[name], growth) for name, growth in FILTER_GROWTH.items()}
    return filters | {name: _prepared(filters[name], name, _text) for name in _TEXT_FILTERS}


@pass_eval_context
def _join(context: Any, value: Iterable[Any], d: Any = "", attribute: Any = None) -> str:
    items = list(value)
    check_size((len(items) - 1) * len(str(d)))
    if attribute is None:
        items = [item if isinstance(item, str) else str(printable(item)) for item in items]
    return sync_do_join(context, items, d, attribute)


def _dictsort(value: Any, *args: Any, **kwargs: Any) -> list[tuple[Any, Any]]:
    if type(value) is dict and not args and not kwargs and set(map(type, value)) <= {str}:
        return [(key, value[key]) for key in sorted(value, key=str.lower)]
    return do_dictsort(value, *args, **kwargs)


def _listable(value: Any, name: str) -> Any:
    if isinstance(value, str):
        check_length(value, MAX_CHARS, name)
    return value


def _sortable(value: Any, name: str) -> Any:
    check_length(items := value if isinstance(value, Sized) else list(value), MAX_SORTED, name)
    return items


def _text(value: Any, name: str) -> Any:
    if isinstance(value := printable(value), str) and len(value) > MAX_CHARS:
        if name == "indent":
            call_method(value, "splitlines")
        elif name not in ("string", "safe", "trim", "replace", "upper", "lower"):
            check_length(value, MAX_CHARS, name)
    return value


def _prepared(function: Filter, name: str, prepare: Callable[[Any, str], Any]) -> Filter:
    at = _value_position(function)

    @functools.wraps(function)
    def prepared(*args: Any, **kwargs: Any) -> Any:
        return function(*args[:at], prepare(args[at], name), *args[at + 1 :], **kwargs)

    return prepared


def _on_long_text(function: Filter, name: str) -> Filter:
    """For a filter that is a method of `str`."""
    at, method = _value_position(function), "strip" if name == "trim" else name

    @functools.wraps(function)
    def sliced(*args: Any, **kwargs: Any) -> Any:
        if type(text := args[at]) is str and len(text) > MAX_CHARS and not kwargs:
            return call_method(text, method, *args[at + 1 :])
        return function(*args, **kwargs)

    return sliced


def _bounded(function: Filter, growth: Callable[..., int]) -> Filter:
    at = _value_position(function)

    @functools.wraps(function)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        check_size(growth(*args[at:], **kwargs))
        return function(*args, **kwargs)

    return bounded


def _value_position(function: Filter) -> int:
    return 1 if hasattr(function, "jinja_pass_arg") else 0
