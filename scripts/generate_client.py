"""Derives the blocking client from the asyncio one. With --check, only compares."""

import re
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "client" / "tokend_client"
SOURCES = ["async_client.py", "async_dispatcher.py"]
REWRITES = {
    r"\b(async|await) ": "",
    r"\b__a(enter|exit)__": r"__\1__",
    r"\bAsyncio(?=[A-Z])": "Thread",
    r"\basyncio_(?=backend)": "thread_",
    r"\bAsync(?=[A-Z])|\basync_": "",
    r"belongs to one event loop": "can serve any number of threads",
    r"the asyncio client\. `make client` .*(?=\"\"\")": "the blocking client.",
}


def derive(name: str) -> str:
    code = (PACKAGE / name).read_text(encoding="utf-8")
    for pattern, replacement in REWRITES.items():
        code = re.sub(pattern, replacement, code)
    code = f"# Generated from {name} by `make client`. Do not edit.\n{code}"
    for tidy in (["check", "--select=I", "--fix-only"], ["format"]):
        command = [sys.executable, "-m", "ruff", *tidy, "--quiet", f"--stdin-filename={PACKAGE / name}"]
        code = subprocess.check_output(command, input=code, encoding="utf-8", cwd=PACKAGE.parent.parent)
    return code


if __name__ == "__main__":
    for source in SOURCES:
        target = PACKAGE / source.removeprefix("async_")
        if "--check" not in sys.argv:
            target.write_text(derive(source), encoding="utf-8")
        elif target.read_text(encoding="utf-8") != derive(source):
            sys.exit(f"{target.name} is out of date; edit {source} instead, and run `make client`")
