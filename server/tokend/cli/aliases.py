"""Reads `--alias [NAME=]ALIAS`."""

from collections.abc import Sequence

from tokend.errors import StartupError


def read_aliases(arguments: Sequence[str], names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Each model's aliases. NAME may be left out only where there is one model, so no alias is misplaced."""
    model_of: dict[str, str] = {}
    for argument in arguments:
        name, _, alias = argument.rpartition("=")
        if not name and len(names) == 1:
            name = names[0]
        if name not in names or not alias:
            raise StartupError(
                f"write --alias {argument} as NAME=ALIAS, with a NAME from: {', '.join(names)}"
            )
        if alias in names or model_of.setdefault(alias, name) != name:
            raise StartupError(f"--alias {argument}: '{alias}' already names a model; choose another alias")
    return {name: tuple(alias for alias in model_of if model_of[alias] == name) for name in names}
