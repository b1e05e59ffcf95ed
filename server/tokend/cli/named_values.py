"""Reads the flags that take `[NAME=]VALUE`."""

import re
from collections.abc import Sequence
from decimal import Decimal

from tokend.errors import StartupError

_MULTIPLES = {"": 1, "k": 10**3, "K": 1 << 10, "m": 10**6, "M": 1 << 20}


def read_aliases(arguments: Sequence[str], names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Each model's aliases."""
    model_of: dict[str, str] = {}
    for argument in arguments:
        name, alias = _named("--alias", "ALIAS", argument, names)
        if alias in names or model_of.setdefault(alias, name) != name:
            raise StartupError(f"--alias {argument}: '{alias}' already names a model; choose another alias")
    return {name: tuple(alias for alias in model_of if model_of[alias] == name) for name in names}


def read_by_model(flag: str, what: str, arguments: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    return dict(_named(flag, what, argument, names) for argument in arguments)


def read_max_lengths(arguments: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """As vLLM reads them: 32k is 32,000 and 32K is 32,768."""
    lengths = {}
    for name, text in read_by_model("--max-model-len", "N", arguments, names).items():
        number = re.fullmatch(r"(\d{1,10})([kKmM]?)|(\d{1,4}\.\d{1,6})([km])", text)
        length = number and int(Decimal(number[1] or number[3]) * _MULTIPLES[number[2] or number[4] or ""])
        if not length or length >= 1 << 31:
            raise StartupError(
                f"--max-model-len {text} is not a length; write a number of ids, such as 32768"
            )
        lengths[name] = length
    return lengths


def _named(flag: str, what: str, argument: str, names: Sequence[str]) -> tuple[str, str]:
    """NAME may be left out only where there is one model, so that nothing is misplaced."""
    name, _, value = argument.rpartition("=")
    if not name and len(names) == 1:
        name = names[0]
    if name not in names or not value:
        raise StartupError(f"write {flag} {argument} as NAME={what}, with a NAME from: {', '.join(names)}")
    return name, value
