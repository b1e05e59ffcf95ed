"""Installs and runs the real vLLM. Its render server needs neither weights nor a GPU."""

import contextlib
import functools
import http.client
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from conformance.answers import post
from conformance.suites import BUILD, DATE, Suite
from harness.server import wait_until

VERSION = "0.36.0"
PLUGIN_FLAGS = ["--tokenizer-mode", "tokend"]
RECONFIGURABLE = ["--middleware", "conformance.vllm_middleware.reconfigure"]

_HERE = Path(__file__).parent
# Their own requirements would bring CUDA.
_WITHOUT_DEPENDENCIES = [f"vllm=={VERSION}", "xgrammar==0.2.9", "compressed-tensors==0.20.1", "triton"]
_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_SYSTEM_START_DATE": DATE,
    "HF_HUB_OFFLINE": "1",
    "PYTHONPATH": str(_HERE.parent),
}
_DEFAULT_FLAGS = {"chat_template_content_format": "auto", "default_chat_template_kwargs": None}


def environment() -> Path:
    """The one that TOKEND_VLLM_ENV names, or else one that is installed on first use."""
    if named := os.environ.get("TOKEND_VLLM_ENV"):
        return Path(named).absolute()
    prefix = BUILD / f"vllm-{VERSION}"
    if not (prefix / "bin" / "vllm").exists():
        print(f"Installing vLLM {VERSION} in {prefix}, which takes 4 GB...", flush=True)
        create = ["micromamba", "create", "-q", "-y", "-p", str(prefix), "-c", "conda-forge"]
        subprocess.run([*create, "python=3.11", "torchvision=0.28.0=cpu*", "uv"], check=True)
        uv = [f"{prefix}/bin/uv", "pip", "install", "-q", "-p", f"{prefix}/bin/python"]
        subprocess.run([*uv, "-r", str(_HERE / "vllm-requirements.txt")], check=True)
        subprocess.run([*uv, "--no-deps", *_WITHOUT_DEPENDENCIES], check=True)
    return prefix


def trl_templates() -> Path:
    target = BUILD / "trl"
    if not target.exists():
        install(target, "--no-deps", "trl==1.20.0")
    return target / "trl" / "chat_templates"


@functools.cache
def installed_plugin() -> Path:
    """A folder for PYTHONPATH, so that vLLM finds the entry point and its own environment stays as it is."""
    target = BUILD / "plugin"
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:  # pip builds in the source's folder.
        sources = [shutil.copytree(_HERE.parent / name, Path(scratch, name)) for name in ("client", "plugin")]
        install(target, "--no-deps", *map(str, sources))
    return target


def install(target: Path, *arguments: str) -> None:
    pip = [f"{environment()}/bin/python", "-m", "pip", "install", "-q", "--disable-pip-version-check"]
    subprocess.run([*pip, "--target", str(target), *arguments], check=True)


def plugin_variables(tokend_address: str) -> dict[str, str]:
    path = os.pathsep.join(map(str, [installed_plugin(), _HERE.parent]))
    return {"PYTHONPATH": path, "TOKEND_ADDRESS": tokend_address}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return int(free.getsockname()[1])


@contextlib.contextmanager
def running(
    name: str,
    folder: Path,
    flags: Sequence[str],
    variables: Mapping[str, str] | None = None,
    subcommand: Sequence[str] = ("launch", "render"),
    port: int | None = None,
) -> Iterator[tuple[str, int]]:
    """Gives its address and its process id. On leaving, it is killed with all of its children."""
    port = port or free_port()
    # The folder is named from its parent, so that hashes that cover the name are the same on any machine.
    command = [f"{environment()}/bin/vllm", *subcommand, folder.name, "--served-model-name", name]
    command += ["--host", "127.0.0.1", "--port", str(port), "--enable-auto-tool-choice", *flags]
    BUILD.mkdir(parents=True, exist_ok=True)
    log = BUILD / f"{name}.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command,
            cwd=folder.parent,
            env={**os.environ, **_VARIABLES, **(variables or {})},
            stdout=output,
            stderr=output,
            process_group=0,
        ) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or "startup complete" in log.read_text(), 900)
            if process.poll() is not None:
                raise RuntimeError(f"vLLM did not start; see {log}")
            yield f"127.0.0.1:{port}", process.pid
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_module(name: str, *arguments: str) -> None:
    """Runs one of this package's modules in vLLM's environment."""
    command = [f"{environment()}/bin/python", "-m", name, *arguments]
    quiet = {"VLLM_LOGGING_LEVEL": "ERROR", "TRANSFORMERS_VERBOSITY": "error"}
    subprocess.run(command, env={**os.environ, **_VARIABLES, **quiet}, check=True)


def flags_for(suite: Suite) -> list[str]:
    return [*suite.vllm_flags, "--trust-request-mm-kwargs", *(RECONFIGURABLE if suite.template else [])]


def reconfigure(address: str, suite: Suite) -> None:
    set_flags(address, {"chat_template": str(suite.template), **suite.shared_flags})


def set_flags(address: str, flags: Mapping[str, object]) -> None:
    """By argparse's names. With "model" among them, it loads that model."""
    with contextlib.closing(http.client.HTTPConnection(address, timeout=300)) as connection:
        status, reply = post(connection, "/reconfigure", {**_DEFAULT_FLAGS, **flags})
    if status != 200:
        raise RuntimeError(f"vLLM did not take the flags {flags}: {reply}")
