"""Builds the kernel. It is optional: without a C++20 compiler, the library serves every model."""

import sys
from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

LOST = (
    "WARNING: tokend's kernel was not built ({error}).\n"
    "tokend works, but is many times slower for Qwen, Llama, Gemma and most others.\n"
    "To get the kernel, install a C++20 compiler and Python's headers, then install tokend again."
)


class BuildOrExplain(build_ext):
    def build_extension(self, extension: Extension) -> None:
        try:
            super().build_extension(extension)
        except (BaseError, CCompilerError) as error:
            print(LOST.format(error=error), file=sys.stderr)


kernel = Pybind11Extension(
    "tokend.text.backends.kernel._native",
    ["server/kernel/binding.cpp"],
    depends=sorted(glob("server/kernel/*.h")),
    cxx_std=20,
    extra_compile_args=["-O3", "-pthread"],
    extra_link_args=["-pthread"],
    optional=True,
)

setup(ext_modules=[kernel], cmdclass={"build_ext": BuildOrExplain})
