"""Installs and runs the real vLLM. Its render server needs neither weights nor a GPU."""

import contextlib
import http.client
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from conformance.answers import post
from conformance.suites import BUILD, DATE, Suite
from harness.server import wait_until

VERSION = "0.36.0"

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
        install = [f"{prefix}/bin/uv", "pip", "install", "-q", "-p", f"{prefix}/bin/python"]
        subprocess.run([*install, "-r", str(_HERE / "vllm-requirements.txt")], check=True)
        subprocess.run([*install, "--no-deps", *_WITHOUT_DEPENDENCIES], check=True)
    return prefix


def trl_templates() -> Path:
    target = BUILD / "trl"
    if not target.exists():
        pip = [f"{environment()}/bin/python", "-m", "pip", "install", "-q", "--disable-pip-version-check"]
        subprocess.run([*pip, "--no-deps", "--target", str(target), "trl==1.20.0"], check=True)
    return target / "trl" / "chat_templates"


@contextlib.contextmanager
def running(
    name: str, folder: Path, flags: Sequence[str], variables: Mapping[str, str] | None = None
) -> Iterator[tuple[str, int]]:
    """Gives its address and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The folder is named from its parent, so that hashes that cover the name are the same on any machine.
    command = [f"{environment()}/bin/vllm", "launch", "render", folder.name, "--served-model-name", name]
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
        ) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or "startup complete" in log.read_text(), 900)
            if process.poll() is not None:
                raise RuntimeError(f"vLLM did not start; see {log}")
            yield f"127.0.0.1:{port}", process.pid
        finally:
            process.kill()


def run_module(name: str, *arguments: str) -> None:
    """Runs one of this package's modules in vLLM's environment."""
    command = [f"{environment()}/bin/python", "-m", name, *arguments]
    quiet = {"VLLM_LOGGING_LEVEL": "ERROR", "TRANSFORMERS_VERBOSITY": "error"}
    subprocess.run(command, env={**os.environ, **_VARIABLES, **quiet}, check=True)


def flags_for(suite: Suite) -> list[str]:
    reconfigurable = ["--middleware", "conformance.vllm_middleware.reconfigure"] if suite.template else []
    return [*suite.vllm_flags, "--trust-request-mm-kwargs", *reconfigurable]


def reconfigure(address: str, suite: Suite) -> None:
    flags = {**_DEFAULT_FLAGS, "chat_template": str(suite.template), **suite.shared_flags}
    with contextlib.closing(http.client.HTTPConnection(address, timeout=300)) as connection:
        status, reply = post(connection, "/reconfigure", flags)
    if status != 200:
        raise RuntimeError(f"vLLM did not take the flags of {suite.name}: {reply}")
