"""What users install, built from a copy of the source and run outside it."""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

import pytest

from tests.serving import Server
from tests.tokenizer_files import reference

ROOT = Path(__file__).parent.parent
CXX = os.environ.get("CXX") or sysconfig.get_config_var("CXX")


@pytest.fixture
def source(tmp_path):
    junk = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__", "node_modules")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=junk)


def install(source, target, **environment):
    pip = [sys.executable, "-m", "pip", "install", "--verbose", "--no-deps", "--no-build-isolation"]
    command = [
        "env",
        *(f"{name}={value}" for name, value in environment.items()),
        *pip,
        "--target",
        target,
        source,
    ]
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


def isolated(target):
    """A Python with the dependencies but not this checkout: without `site`, no editable install applies."""
    paths = [str(target), *(path for path in sys.path if path.endswith("site-packages"))]
    return {
        "command": [sys.executable, "-S", "-m", "tokend"],
        "env": {"PYTHONPATH": ":".join(paths)},
        "cwd": target,
    }


# Optimizing is most of a build's time, and the last flag wins.
@pytest.mark.parametrize(
    ("compiler", "engine"), [(f'{CXX} "$@" -O0 -g0', "kernel"), ("false", "library")], ids=["with", "without"]
)
def test_an_installed_server_runs_with_or_without_a_compiler(source, tmp_path, compiler, engine):
    (script := tmp_path / "compiler").write_text(f"#!/bin/sh\nexec {compiler}\n")
    script.chmod(0o755)
    output = install(source, tmp_path / "site", CC=script, CXX=script)
    shutil.rmtree(source)
    assert ("kernel was not built" in output) == (engine == "library")
    with Server(**isolated(tmp_path / "site")) as server, server.client() as client:
        assert client.info().models[0].engine == engine
        assert client.encode("Hello world").ids == reference("demo").encode("Hello world").ids
        assert client.encode_chat([{"role": "user", "content": "Hi"}]).ids[0] == 2


def imports_of(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def test_the_client_stands_alone(source, tmp_path):
    install(source / "client", tmp_path / "site", CC="false", CXX="false")
    assert (tmp_path / "site" / "tokend_client" / "proto" / "wire_pb2.pyi").exists()
    [distribution] = distributions(path=[str(tmp_path / "site")])
    assert not distribution.entry_points
    needed = {name.split(".")[0] for name in imports_of(tmp_path / "site")} - sys.stdlib_module_names
    assert needed == {"google", "grpc", "tokend_client"}


@pytest.mark.parametrize("layer", ["text", "scheduling"])
def test_the_lower_layers_know_no_transport(layer):
    """`make lint` checks the order of the layers."""
    forbidden = ["grpc", "google", "socket", "tokend_client", "ngh2", "httptools"]
    if layer == "text":
        forbidden += ["asyncio"]
    assert not [
        name for name in imports_of(ROOT / "server" / "tokend" / layer) if name.startswith(tuple(forbidden))
    ]


def test_the_plugin_registers_itself_with_vllm(source, tmp_path):
    install(source / "plugin", tmp_path / "site")
    [distribution] = distributions(path=[str(tmp_path / "site")])
    [plugin] = distribution.entry_points.select(group="vllm.general_plugins")
    assert callable(plugin.load())
