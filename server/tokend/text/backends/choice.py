"""Decides which engine serves a model: the first that implements it and passes the probe."""

from collections.abc import Callable
from typing import Literal, Protocol

from tokend.errors import StartupError
from tokend.text.backends.fastokens.engine import FastokensEngine
from tokend.text.backends.interface import Backend, Unsupported
from tokend.text.backends.kernel.backend import KernelBackend
from tokend.text.backends.kernel.config import read_config
from tokend.text.backends.library import LibraryBackend
from tokend.text.backends.probe import check_agreement
from tokend.text.spec import Spec

BackendChoice = Literal["auto", "kernel", "fastokens", "library"]


class Candidate(Backend, Protocol):
    def drop_caches(self) -> None: ...


# Each raises Unsupported for a model that it cannot serve exactly.
_CANDIDATES: dict[str, Callable[[Spec, LibraryBackend], Candidate]] = {
    "kernel": lambda spec, library: KernelBackend(read_config(spec, library)),
    "fastokens": FastokensEngine,
}


def choose_backend(spec: Spec, library: LibraryBackend, choice: BackendChoice) -> tuple[Backend, str]:
    """The engine, and the reason for it in words."""
    if choice == "library":
        return library, "--engine library was given"
    reasons = []
    for name in _CANDIDATES if choice == "auto" else [choice]:
        try:
            backend = _CANDIDATES[name](spec, library)
            check_agreement(backend, library)
        except Unsupported as reason:
            if choice != "auto":
                raise StartupError(
                    f"--engine {name} cannot serve this model ({reason}); use --engine auto"
                ) from None
            reasons.append(f"not {name}: {reason}")
        else:
            # Otherwise every forked worker would copy the cache that the probe filled.
            backend.drop_caches()
            return backend, "it implements this pipeline and agrees with the library on the probe set"
    return library, "; ".join(reasons)
