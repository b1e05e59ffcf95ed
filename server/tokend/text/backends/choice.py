"""Decides which backend serves a model: the kernel, if it implements the pipeline and passes the probe."""

from typing import Literal

from tokend.errors import StartupError
from tokend.text.backends.interface import Backend, Unsupported
from tokend.text.backends.kernel.backend import KernelBackend
from tokend.text.backends.kernel.config import read_config
from tokend.text.backends.library import LibraryBackend
from tokend.text.backends.probe import check_agreement
from tokend.text.spec import Spec

BackendChoice = Literal["auto", "kernel", "library"]


def choose_backend(spec: Spec, library: LibraryBackend, choice: BackendChoice) -> tuple[Backend, str]:
    """The backend, and the reason for it in words."""
    if choice == "library":
        return library, "--engine library was given"
    try:
        kernel = KernelBackend(read_config(spec, library))
        check_agreement(kernel, library)
    except Unsupported as reason:
        if choice == "auto":
            return library, f"not kernel: {reason}"
        raise StartupError(f"--engine kernel cannot serve this model ({reason}); use --engine auto") from None
    # Otherwise every forked worker would copy the cache that the probe filled.
    kernel.drop_caches()
    return kernel, "it implements this pipeline and agrees with the library on the probe set"
