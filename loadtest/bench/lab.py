"""Installs the peers, and starts contenders on the cores that they are allowed."""

import contextlib
import functools
import json
import os
import platform
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import psutil

from conformance import engine
from conformance.suites import DATE, SUITES, Suite
from harness.corpora import INSTALL
from harness.server import TOKEND, Server, wait_until
from loadtest.bench.models import HEADLINE, copy_model
from loadtest.bench.turns import Contender

T = TypeVar("T")

ROOT = Path(__file__).parents[2]
WORK = ROOT / "build" / "bench"
VLLM = f"vllm=={engine.VERSION}"

ALL_CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, CALLER_CORE = ALL_CORES[:1], ALL_CORES[1:2]
LIBRARIES = ("tokenizers 1.0", "tokenizers 0.23", "fastokens", "gigatoken")
_REQUIREMENTS = Path(__file__).with_name("requirements.txt")


@dataclass
class Peer:
    port: int
    pid: int

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"


class Lab:
    """Every server knows its model by the name that it has here, such as "gemma4"."""

    def __init__(self, sources: Mapping[str, str], quick: bool) -> None:
        if not CALLER_CORE:
            raise SystemExit("the benchmark needs two cores: one for a server and one for its caller")
        self.quick = quick
        self.images = WORK / "quick" if quick else ROOT / "docs" / "images"
        self._sources = sources
        self._folders: dict[str, Path] = {}
        WORK.mkdir(parents=True, exist_ok=True)
        os.sched_setaffinity(0, CALLER_CORE)

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def model(self, name: str = HEADLINE) -> Path:
        if name not in self._folders:
            self._folders[name] = copy_model(name, self._sources[name], WORK / "models" / name)
        return self._folders[name]

    @functools.cached_property
    def peer_python(self) -> Path:
        return _install("libraries", "-r", str(_REQUIREMENTS)) / "bin" / "python"

    @functools.cached_property
    def _vllm_rs(self) -> Path:
        if named := os.environ.get("TOKEND_TEST_VLLM_RS"):
            return Path(named).absolute()
        return next(_install("vllm", "--no-deps", VLLM).glob("lib/*/site-packages/vllm/vllm-rs"))

    def tokend(self, *flags: object, model: str = HEADLINE, cores: Collection[int] = SERVER_CORE) -> Server:
        return Server(
            f"{model}={self.model(model)}",
            *("--system-start-date", DATE, *flags),
            workers=len(cores),
            command=[*pinned(cores), *TOKEND],
        )

    def vllm_rs(self, *flags: object, model: str = HEADLINE) -> contextlib.AbstractContextManager[Peer]:
        command = [self._vllm_rs, "render", self.model(model), "--served-model-name", model, *flags]
        return _serving(
            [*command, "--host", "127.0.0.1", "--port"],
            TIKTOKEN_ENCODINGS_BASE=str(self.model(model)),
            VLLM_SYSTEM_START_DATE=DATE,
            # A log line for each request would be unfair to vllm-rs: tokend writes none.
            RUST_LOG="error",
            VLLM_LOGGING_LEVEL="ERROR",
        )

    @contextlib.contextmanager
    def vllm_python(self, *flags: str, model: str = HEADLINE) -> Iterator[Peer]:
        """`vllm launch render`, as the conformance suite runs it. It takes a minute to start."""
        suite = next((suite for suite in SUITES if suite.model == model), Suite(model, model))
        every_flag = [*suite.vllm_flags, "--disable-uvicorn-access-log", *flags]
        with contextlib.ExitStack() as stack:
            os.sched_setaffinity(0, SERVER_CORE)  # For the child to inherit.
            try:
                address, pid = stack.enter_context(engine.running(model, self.model(model), every_flag))
            finally:
                os.sched_setaffinity(0, CALLER_CORE)
            yield Peer(int(address.rpartition(":")[2]), pid)

    def plain_sidecar(self) -> contextlib.AbstractContextManager[Peer]:
        return _serving([self.peer_python, "-m", "loadtest.bench.programs.plain_sidecar", self.model()])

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
                for part in (*pinned(cores), python, "-m", f"loadtest.bench.programs.{name}", *arguments)
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": str(ROOT / "client")},
        ) as process:
            yield ask

    @contextlib.contextmanager
    def in_process(self, library: str, model: str = HEADLINE) -> Iterator[tuple[Contender, Contender]]:
        """A library's encode, and its decode of the same texts' ids."""
        with self.program("in_process", library, self.model(model), as_peer=library in LIBRARIES[1:]) as ask:
            yield lambda texts: ask(["encode", texts]), lambda texts: ask(["decode", texts])


def setting() -> str:
    [cpu, *_] = re.findall(r"model name\s*: (.*)\n", Path("/proc/cpuinfo").read_text()) or [
        platform.machine()
    ]
    ours = ", ".join(f"{name} {version(name)}" for name in ("tokend", "tokenizers", "grpcio", "ngh2"))
    pins = [*re.findall(r"^(?:\S*token\S*)==\S+", _REQUIREMENTS.read_text(), re.M), VLLM]
    return f"""## Reproducing

```sh
{INSTALL} nghttp2-client
make bench    # ARGS="--help" lists the sections
```

Models come from the Hub (Gemma needs `HF_TOKEN`), or from `--models FOLDER`. The prose is Python's
documentation, the code its standard library, and the multilingual text the Debian Reference in Japanese,
Chinese and German.

Measured on {cpu}, {len(ALL_CORES)} cores, Python {platform.python_version()}, with {ours}.
Peers: {", ".join(pins).replace("==", " ")}.
"""


def _install(name: str, *packages: str) -> Path:
    """Gives a venv that has the packages."""
    venv = WORK / name
    if not (venv / "bin" / "python").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [f"{venv}/bin/python", "-m", "pip", "install", "-q", "--disable-pip-version-check"]
    subprocess.run([*pip, *packages], check=True)
    return venv


def cpu_seconds(*pids: int) -> float:
    return float(sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids))


def pinned(cores: Collection[int]) -> list[str]:
    """Not a `preexec_fn`, which would run Python in a fork of a process that has gRPC's threads."""
    return ["taskset", "--cpu-list", ",".join(map(str, cores))]


@contextlib.contextmanager
def _serving(command: list[object], **variables: str) -> Iterator[Peer]:
    """Runs a command whose last argument is its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_listening() -> bool:
        if process.poll() is not None:
            raise SystemExit(f"a peer stopped at start-up; run it by hand to see why: {process.args!r}")
        with socket.socket() as caller:
            return caller.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(
        [*pinned(SERVER_CORE), *map(str, command), str(port)],
        cwd=ROOT,
        env=os.environ | variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            wait_until(is_listening, 120)
            yield Peer(port, process.pid)
        finally:
            process.kill()
