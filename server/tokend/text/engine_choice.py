"""Decides which engine serves a model."""

from typing import Literal

from tokend.errors import StartupError
from tokend.text.engine import Engine
from tokend.text.kernel.engine import KernelEngine
from tokend.text.kernel.probe import check_agreement
from tokend.text.kernel.recipe import Unsupported, read_recipe
from tokend.text.library import LibraryEngine
from tokend.text.spec import Spec

EngineChoice = Literal["auto", "kernel", "library"]


def choose_engine(spec: Spec, library: LibraryEngine, choice: EngineChoice) -> tuple[Engine, str]:
    """The engine, and the reason for it in words."""
    if choice == "library":
        return library, "--engine library was given"
    try:
        kernel = KernelEngine(read_recipe(spec, library))
        check_agreement(kernel, library)
    except Unsupported as reason:
        if choice == "kernel":
            raise StartupError(
                f"--engine kernel cannot serve this model ({reason}); use --engine auto"
            ) from None
        return library, str(reason)
    # Otherwise every forked worker would copy the cache that the probe filled.
    kernel.drop_caches()
    return kernel, "the kernel implements the whole pipeline and agrees with the library on the probe set"
