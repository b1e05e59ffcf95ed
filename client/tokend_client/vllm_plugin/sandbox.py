"""Caches the verdicts of Jinja's sandbox. Once tokenizing is gone, they are a third of a long chat's time."""

from importlib import import_module
from typing import Any

_MAX_VERDICTS = 4096
_MAX_NAME = 64


def cache_verdicts(environment_class: Any) -> None:
    """Jinja still decides each one. For these exact types, it looks at only the type and the name."""
    runtime = import_module("jinja2.runtime")
    types = {dict, list, str, runtime.Namespace, runtime.LoopContext}
    decide = environment_class.is_safe_attribute
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self: Any, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr
        if (verdict := verdicts.get(key)) is None:
            verdict = decide(self, obj, attr, value)
            if type(obj) in types and len(attr) <= _MAX_NAME and len(verdicts) < _MAX_VERDICTS:
                verdicts[key] = verdict
        return verdict

    environment_class.is_safe_attribute = is_safe_attribute
