"""Reads the flags that give a model another name: `--alias` and `--mm-hash-model`."""

from collections.abc import Sequence

from tokend.errors import StartupError


def read_aliases(arguments: Sequence[str], names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Each model's aliases."""
    model_of: dict[str, str] = {}
    for argument in arguments:
        name, alias = _named("--alias", "ALIAS", argument, names)
        if alias in names or model_of.setdefault(alias, name) != name:
            raise StartupError(f"--alias {argument}: '{alias}' already names a model; choose another alias")
    return {name: tuple(alias for alias in model_of if model_of[alias] == name) for name in names}


def read_hash_models(arguments: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    return dict(_named("--mm-hash-model", "MODEL", argument, names) for argument in arguments)


def _named(flag: str, what: str, argument: str, names: Sequence[str]) -> tuple[str, str]:
    """NAME may be left out only where there is one model, so that nothing is misplaced."""
    name, _, value = argument.rpartition("=")
    if not name and len(names) == 1:
        name = names[0]
    if name not in names or not value:
        raise StartupError(f"write {flag} {argument} as NAME={what}, with a NAME from: {', '.join(names)}")
    return name, value
