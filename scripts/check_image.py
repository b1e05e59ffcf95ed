"""Builds the image from the last commit with buildah, and checks it. Needs root, and no registry.

    .venv/bin/python scripts/check_image.py FOLDER

FOLDER keeps a base made by debootstrap and the layers, several GB in all, for the next run. Without
a container engine, the image runs in namespaces of its own, set up as its configuration says.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

from tokend.text.loading.sources import read_files
from tokend.text.spec import TOKENIZER
from tokend_client import Client

REPOSITORY = Path(__file__).parent.parent
BASE = "localhost/tokend-base"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Grüße from a container, 世界!"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
# The demo model is served without these, so a missing one would not show otherwise.
OPTIONAL_MODULES = [
    "opentelemetry.sdk.trace",
    "tokend.text.prompts.images.files",
]

# Run as `sh -c ISOLATE ROOT USER VOLUME COMMAND...`, in new namespaces.
ISOLATE = """
set -e
user=$1 volume=$2; shift 2
ip link set lo up
mount --bind -o ro "$0" "$0"
mount -t tmpfs tmpfs "$0/tmp"
mount -t proc proc "$0/proc"
mount --rbind /dev "$0/dev"
mount --bind "$volume" "$0/run/tokend"
exec chroot --userspec="$user" --groups= "$0" "$@"
"""


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def check(claim: str, holds: object) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


class Store:
    """Images in a folder of their own, apart from the machine's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._buildah = [
            "buildah",
            "--storage-driver=vfs",
            f"--root={folder}/root",
            f"--runroot={folder}/run",
        ]

    def buildah(self, *arguments: str | Path) -> str:
        return run(*self._buildah, *arguments)

    def make_base(self) -> None:
        """Stands in for debian:bookworm-slim. It trusts this machine's CAs, in case of a proxy."""
        if BASE in self.buildah("images"):
            return
        container = self.buildah("from", "scratch")
        root = Path(self.buildah("mount", container))
        run("debootstrap", "--variant=minbase", "bookworm", root)
        run("chroot", root, "apt-get", "clean")
        if (own_cas := Path("/usr/local/share/ca-certificates")).is_dir():
            shutil.copytree(own_cas, root / own_cas.relative_to("/"), dirs_exist_ok=True)
        variables = ["PATH=/usr/sbin:/usr/bin", f"PIP_CERT={CERTIFICATES}", f"SSL_CERT_FILE={CERTIFICATES}"]
        self.buildah("config", *(f"--env={variable}" for variable in variables), container)
        self.buildah("commit", "--quiet", "--rm", "--format=docker", container, BASE)

    def build(self, commit: str, tag: str, *options: str) -> None:
        with tempfile.TemporaryDirectory() as context:
            run("git", "-C", REPOSITORY, "archive", f"--output={self._folder}/source.tar", commit)
            run("tar", "-xf", self._folder / "source.tar", "-C", context)
            # The OCI format has no health check.
            build = ["bud", "--format=docker", "--isolation=chroot", "--pull-never", "--layers"]
            arguments = [*build, f"--build-arg=BASE={BASE}", f"--tag={tag}", *options, context]
            subprocess.run([*self._buildah, *arguments], check=True)


class Container:
    """The image's own command, as the first process, with a read-only root and no network."""

    def __init__(self, store: Store, image: str, volume: Path, cleanup: contextlib.ExitStack) -> None:
        name = store.buildah("from", "--pull-never", image)
        cleanup.callback(store.buildah, "rm", name)
        self.root = Path(store.buildah("mount", name))
        self.config = json.loads(store.buildah("inspect", "--type=image", image))["Docker"]["config"]
        self.address = f"unix:{volume}/grpc.sock"
        self._variables = ["env", "-i", *self.config["Env"]]
        user = self.config["User"]
        os.chown(volume, *map(int, user.split(":")))
        self._process = subprocess.Popen(
            [
                *("unshare", "--mount", "--net", "--pid", "--kill-child"),
                *("sh", "-c", ISOLATE, self.root, user, volume, *self._variables),
                "TOKEND_LISTEN=0.0.0.0:50051 unix:/run/tokend/grpc.sock",
                "TOKEND_DRAIN_DELAY=5",
                *self.config["Entrypoint"],
                *self.config["Cmd"],
            ]
        )
        cleanup.callback(self._process.kill)
        children = Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children")
        while self._process.poll() is None and not children.read_text():
            time.sleep(0.01)
        self.pid = int(children.read_text())

    def execute(self, *command: str) -> subprocess.CompletedProcess[str]:
        user, group = self.config["User"].split(":")
        enter = ["nsenter", f"--target={self.pid}", "--mount", "--net", "--pid", "--root", "--wd"]
        identity = [f"--setuid={user}", f"--setgid={group}"]
        return subprocess.run(
            [*enter, *identity, *self._variables, *command], capture_output=True, text=True, timeout=60
        )

    def health_becomes(self, healthy: bool, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            if (self.execute(*self.config["Healthcheck"]["Test"][1:]).returncode == 0) == healthy:
                return True
            time.sleep(0.2)
        return False

    def wait(self) -> int:
        return self._process.wait(30)


@contextlib.contextmanager
def running(store: Store, image: str) -> Iterator[tuple[Container, Client]]:
    with contextlib.ExitStack() as cleanup:
        volume = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        container = Container(store, image, volume, cleanup)
        check(f"{image} becomes healthy, read-only and offline", container.health_becomes(True, 120))
        with Client(container.address) as client:
            yield container, client
            ids = client.encode(TEXT).ids
            os.kill(container.pid, signal.SIGTERM)
            check("SIGTERM fails the health check", container.health_becomes(False, 4))
            check("it serves while it drains", client.encode(TEXT).ids == ids)
        check("it then exits with 0, and leaves no socket", container.wait() == 0 and not os.listdir(volume))


def check_plain(container: Container, client: Client) -> None:
    check("the first process is tokend", "tokend" in container.execute("cat", "/proc/1/comm").stdout)
    check("it is not root", Path(f"/proc/{container.pid}").stat().st_uid != 0)
    check("the root is read-only", "Read-only" in container.execute("touch", "/var/tmp/file").stderr)
    check("the Hub's cache can be made", container.execute("sh", "-c", "mkdir $HF_HOME").returncode == 0)
    tools = container.execute("sh", "-c", "for tool in cc gcc g++ as pip; do command -v $tool; done").stdout
    check("no compiler, pip or source is left", not tools and not (container.root / "source").exists())
    check("the kernel serves the demo tokenizer", client.info().models[0].engine == "kernel")
    loaded = container.execute("python", "-c", f"import {', '.join(OPTIONAL_MODULES)}")
    check("every engine and extra loads", loaded.returncode == 0)
    count = container.execute("tokend", "count", TEXT).stdout
    check("TCP and the shared socket agree", count.strip() == str(client.count(TEXT)))


def check_baked(client: Client) -> None:
    check("the baked model keeps its name", [model.name for model in client.info().models] == [MODEL])
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(read_files(MODEL)[TOKENIZER])
        expected = Tokenizer.from_file(file.name).compile().encode(TEXT).ids
    check("it gives the library's ids", client.encode(TEXT).ids == list(expected))
    check("it has its chat template", client.encode_chat([{"role": "user", "content": TEXT}]).ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    store = Store(folder)
    store.make_base()
    commit = run("git", "-C", REPOSITORY, "rev-parse", "HEAD")
    store.build(commit, "tokend")
    with running(store, "tokend") as (container, client):
        check_plain(container, client)
    store.build(commit, "tokend:baked", "--target=baked", f"--build-arg=MODELS={MODEL}")
    with running(store, "tokend:baked") as (_, client):
        check_baked(client)


if __name__ == "__main__":
    main()
