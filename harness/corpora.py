"""Real text, from packages that Debian ships."""

import gzip
import sysconfig
from pathlib import Path

INSTALL = "apt-get install python3-doc debian-reference-ja debian-reference-zh-cn debian-reference-de"

_FILES = {
    "prose": ("/usr/share/doc/python3/html/_sources", "**/*.txt"),
    "code": (sysconfig.get_path("stdlib"), "*.py"),
    "multilingual": ("/usr/share/debian-reference", "*.txt.gz"),
}
CORPORA = tuple(_FILES)


def read_documents(name: str) -> list[str]:
    folder, pattern = _FILES[name]
    paths = sorted(Path(folder).glob(pattern))
    files = [
        gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in paths
    ]
    return [content.decode(errors="replace") for content in files]


def read_corpus(name: str) -> str:
    """Empty if its package is not installed."""
    return "".join(read_documents(name))
