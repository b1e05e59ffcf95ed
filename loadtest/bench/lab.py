"""Installs the peers, and starts contenders on the cores that they are allowed."""

import contextlib
import json
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from harness.corpora import INSTALL
from harness.server import TOKEND, Server, wait_until
from loadtest.bench.turns import Contender
from tokend.text.sources import read_files

ROOT = Path(__file__).parents[2]
WORK = ROOT / "build" / "bench"
VLLM = "vllm==0.35.0"

ALL_CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, CALLER_CORE = ALL_CORES[:1], ALL_CORES[1:2]
_PEER_LIBRARIES = ("tokenizers 0.23", "fastokens", "gigatoken")
# vllm-rs insists on a config.json, and reads these from it.
_CONFIG = {"model_type": "gemma3_text", "vocab_size": 262_208, "max_position_embeddings": 1 << 22}


@dataclass
class Peer:
    port: int
    pid: int

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"


class Lab:
    def __init__(self, gemma: str, qwen: str, images: Path) -> None:
        if not CALLER_CORE:
            raise SystemExit("the benchmark needs two cores: one for a server and one for its caller")
        self.images = images
        self.gemma, self.qwen = _copy_model("gemma3", gemma), _copy_model("qwen3", qwen)
        self.missing: list[str] = []
        requirements = ["-r", str(Path(__file__).with_name("requirements.txt"))]
        self.peer_python = self._install("libraries", requirements, "the libraries and the plain sidecar")
        has_vllm = self._install("vllm", ["--no-deps", VLLM], "vllm-rs")
        self.vllm_rs = next((WORK / "vllm").glob("lib/*/site-packages/vllm/vllm-rs")) if has_vllm else None
        self.h2load = shutil.which("h2load")
        if self.h2load is None:
            self.missing.append("h2load")
        self.libraries = ["tokenizers 1.0", *(_PEER_LIBRARIES if self.peer_python else ())]
        os.sched_setaffinity(0, CALLER_CORE)

    def tokend(
        self, *flags: object, model: Path | None = None, cores: Collection[int] = SERVER_CORE
    ) -> Server:
        return Server(model or self.gemma, *flags, workers=len(cores), command=[*_pinned(cores), *TOKEND])

    def empty_server(self) -> contextlib.AbstractContextManager[Peer]:
        return _serving([sys.executable, "-m", "loadtest.bench.programs.empty_server"])

    def plain_sidecar(self, model: Path | None = None) -> contextlib.AbstractContextManager[Peer]:
        return _serving(
            [self.peer_python, "-m", "loadtest.bench.programs.plain_sidecar", model or self.gemma]
        )

    def vllm(self) -> contextlib.AbstractContextManager[Peer]:
        flags = ["--host", "127.0.0.1", "--served-model-name", "gemma3", "--port"]
        return _serving([self.vllm_rs, "render", self.gemma, *flags])

    @contextlib.contextmanager
    def program(
        self, name: str, *arguments: object, as_peer: bool, cores: Collection[int] = SERVER_CORE
    ) -> Iterator[Callable[[Any], Any]]:
        """Starts one of `programs`, and gives a function that asks it a line of JSON and reads one back."""
        python = self.peer_python if as_peer else sys.executable

        def ask(question: Any) -> Any:
            assert process.stdin and process.stdout
            print(json.dumps(question), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        with subprocess.Popen(
            [
                str(part)
                for part in (*_pinned(cores), python, "-m", f"loadtest.bench.programs.{name}", *arguments)
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": str(ROOT / "client")},
        ) as process:
            yield ask

    @contextlib.contextmanager
    def in_process(self, library: str) -> Iterator[tuple[Contender, Contender]]:
        """A library's encode, and its decode of the same texts' ids."""
        with self.program("in_process", library, self.gemma, as_peer=library in _PEER_LIBRARIES) as ask:
            yield lambda texts: ask(["encode", texts]), lambda texts: ask(["decode", texts])

    def setting(self) -> str:
        names = re.findall(r"model name\s*: (.*)\n", Path("/proc/cpuinfo").read_text()) or [
            platform.machine()
        ]
        ours = ", ".join(f"{name} {version(name)}" for name in ("tokenizers", "grpcio", "protobuf", "ngh2"))
        pins = [
            *re.findall(r"^\S+==\S+", Path(__file__).with_name("requirements.txt").read_text(), re.M),
            VLLM,
        ]
        return f"""## Reproducing

```sh
{INSTALL} nghttp2-client
make bench ARGS="--gemma google/gemma-3-1b-it --qwen Qwen/Qwen3-0.6B"
```

Each model is a Hub id or a folder; Gemma is gated, so set `HF_TOKEN`. `--only SECTION` reruns one section.
The prose is Python's documentation, the code its standard library, and the multilingual text the Debian
Reference in Japanese, Chinese and German.

- Machine: {names[0]}, {len(ALL_CORES)} cores, Linux, Python {platform.python_version()}.
- tokend {version("tokend")}, with {ours}.
- Peers, in venvs of their own: {", ".join(pins).replace("==", " ")}.
- The plain sidecar is the obvious design: grpc.aio, a thread pool, `tokenizers` 0.23 and `repeated uint32`.
- Could not be run: {", ".join(self.missing) or "nothing"}.
"""

    def _install(self, name: str, packages: list[str], description: str) -> Path | None:
        python = WORK / name / "bin" / "python"
        print(f"Checking {description}...", file=sys.stderr)
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", WORK / name], check=True)
        if (
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], capture_output=True).returncode
            == 0
        ):
            return python
        self.missing.append(description)
        return None


def cpu_seconds(*pids: int) -> float:
    return float(sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids))


def _pinned(cores: Collection[int]) -> list[str]:
    """Not a `preexec_fn`, which would run Python in a fork of a process that has gRPC's threads."""
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


def _copy_model(name: str, source: str) -> Path:
    folder = WORK / name
    shutil.rmtree(folder, ignore_errors=True)
    for file, content in (read_files(source) | {"config.json": json.dumps(_CONFIG).encode()}).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(content)
    return folder


@contextlib.contextmanager
def _serving(command: list[object]) -> Iterator[Peer]:
    """Runs a command whose last argument is its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_listening() -> bool:
        if process.poll() is not None:
            raise SystemExit(f"a peer stopped at start-up; run it by hand to see why: {process.args!r}")
        with socket.socket() as caller:
            return caller.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(
        [*_pinned(SERVER_CORE), *map(str, command), str(port)],
        cwd=ROOT,
        # A log line for each request would be unfair to vllm-rs: tokend writes none.
        env=os.environ | {"RUST_LOG": "error", "VLLM_LOGGING_LEVEL": "ERROR"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            wait_until(is_listening, 120)
            yield Peer(port, process.pid)
        finally:
            process.kill()
