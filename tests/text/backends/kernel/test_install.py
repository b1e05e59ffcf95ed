import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.tokenizer_files import missing

ROOT = Path(__file__).parents[4]


@pytest.fixture
def project(tmp_path):
    for package in ("setuptools", "pybind11"):
        if not importlib.util.find_spec(package):
            missing(f"{package} is not installed")
    ignored = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__", "build")
    for folder in ("server", "client"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=ignored)
    for file in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / file, tmp_path)
    return tmp_path


def build(project, hook, **variables):
    """Calls the build backend as pip does. Returns the file that it made, and its messages."""
    command = [sys.executable, "-c", f"from setuptools import build_meta; build_meta.{hook}('dist')"]
    done = subprocess.run(command, cwd=project, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    [made] = (project / "dist").iterdir()
    return made, done.stderr


def test_without_a_compiler_the_wheel_builds_and_says_what_was_lost(project):
    wheel, messages = build(project, "build_wheel", CC="no-such-compiler", CXX="no-such-compiler")
    assert "kernel was not built" in messages
    names = zipfile.ZipFile(wheel).namelist()
    assert "tokend/text/backends/kernel/backend.py" in names
    assert not [name for name in names if name.endswith(".so")]


def test_the_sdist_has_all_of_the_kernels_source(project):
    sdist, _ = build(project, "build_sdist")
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    sources = {str(path.relative_to(ROOT)) for path in (ROOT / "server/kernel").glob("[a-z]*.*")}
    assert "server/kernel/binding.cpp" in sources
    assert sources <= packed
