"""Decides which engine serves a model: the first that implements it and passes the probe."""

from collections.abc import Callable
from typing import Literal, Protocol

from tokend.errors import StartupError
from tokend.text.engine import Engine, Unsupported
from tokend.text.engine_probe import check_agreement
from tokend.text.fastokens.engine import FastokensEngine
from tokend.text.kernel.config import read_config
from tokend.text.kernel.engine import KernelEngine
from tokend.text.library import LibraryEngine
from tokend.text.spec import Spec

EngineChoice = Literal["auto", "kernel", "fastokens", "library"]


class Candidate(Engine, Protocol):
    def drop_caches(self) -> None: ...


# Each raises Unsupported for a model that it cannot serve exactly.
_CANDIDATES: dict[str, Callable[[Spec, LibraryEngine], Candidate]] = {
    "kernel": lambda spec, library: KernelEngine(read_config(spec, library)),
    "fastokens": FastokensEngine,
}


def choose_engine(spec: Spec, library: LibraryEngine, choice: EngineChoice) -> tuple[Engine, str]:
    """The engine, and the reason for it in words."""
    if choice == "library":
        return library, "--engine library was given"
    reasons = []
    for name in _CANDIDATES if choice == "auto" else [choice]:
        try:
            engine = _CANDIDATES[name](spec, library)
            check_agreement(engine, library)
        except Unsupported as reason:
            if choice != "auto":
                raise StartupError(
                    f"--engine {name} cannot serve this model ({reason}); use --engine auto"
                ) from None
            reasons.append(f"not {name}: {reason}")
        else:
            # Otherwise every forked worker would copy the cache that the probe filled.
            engine.drop_caches()
            return engine, "it implements this pipeline and agrees with the library on the probe set"
    return library, "; ".join(reasons)
