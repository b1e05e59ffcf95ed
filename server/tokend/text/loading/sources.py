"""Finds a model's tokenizer files, in a folder or on the Hub, and reads them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from tokend.errors import StartupError
from tokend.text.loading.engine_files import (
    GENERATION_CONFIG,
    FileHashes,
    engine_files,
    hash_files,
    is_engine_file,
)
from tokend.text.loading.layout import CONVERT, choose_tokenizer, side_patterns
from tokend.text.spec import TEKKEN, TOKENIZER

DEMO = "demo"

_DEMO_FOLDER = Path(__file__).parents[2] / "demo"
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\S+))?")


@dataclass(frozen=True)
class Source:
    """A `[NAME=]SOURCE` argument."""

    name: str
    location: str
    # What an engine that is given the same argument calls the model: the NAME, or else the SOURCE as typed.
    engine_name: str = ""

    @classmethod
    def parse(cls, argument: str) -> "Source":
        name, equals, location = argument.partition("=")
        if not equals or Path(argument).exists():
            as_typed = argument if _path_of(argument).exists() else argument.partition("@")[0]
            return cls(_default_name(argument) or "model", argument, as_typed)
        if not name or not location:
            raise StartupError(f"'{argument}' is not NAME=SOURCE; write something on both sides of the '='")
        return cls(name, location, name)


@dataclass(frozen=True)
class SourceFiles:
    # What `read_files` gives.
    files: dict[str, bytes]
    # Of all the model's files, weights included.
    names: frozenset[str]
    # None if an offline Hub cache lacks one of the engine's files. Then `generation_config` is unknown too.
    hashes: FileHashes | None
    generation_config: str | None
    # The `files` of a tokenizer.json that gives way to tekken.json. Decode checkpoints may name it.
    displaced: dict[str, bytes] | None


def read_files(location: str) -> dict[str, bytes]:
    """The tokenizer and its side files by relative name, as UTF-8 with LF line ends."""
    return read_source(location).files


def read_source(location: str) -> SourceFiles:
    tokenizer, hub_listing = _locate(location)
    folder = tokenizer.parent
    has_both = tokenizer.name == TEKKEN and (folder / TOKENIZER).is_file()
    is_whole = all((folder / name).exists() for name in hub_listing if is_engine_file(name))
    generation_config = folder / GENERATION_CONFIG
    return SourceFiles(
        _files_of(tokenizer),
        frozenset(hub_listing or (path.name for path in folder.glob("*"))),
        hash_files(tokenizer) if is_whole else None,
        read_text_file(generation_config) if generation_config.is_file() else None,
        _files_of(folder / TOKENIZER) if has_both else None,
    )


def _files_of(tokenizer: Path) -> dict[str, bytes]:
    files = {TEKKEN if tokenizer.name == TEKKEN else TOKENIZER: read_text_file(tokenizer).encode()}
    for path in _side_files(tokenizer):
        text = read_text_file(path, keep_bom=path.suffix == ".jinja")
        files[path.relative_to(tokenizer.parent).as_posix()] = text.encode()
    return files


def local_files(location: str) -> list[Path]:
    """The paths that `read_source` would read now. A model on the Hub has none, nor has the demo."""
    path = _path_of(location)
    try:
        tokenizer = path / choose_tokenizer(os.listdir(path)) if path.is_dir() else path
        if not tokenizer.is_file():
            return []
        return list(dict.fromkeys([tokenizer, *_side_files(tokenizer), *engine_files(tokenizer.parent)]))
    except OSError:
        return []


def _side_files(tokenizer: Path) -> list[Path]:
    return [path for each in side_patterns(tokenizer.name) for path in sorted(tokenizer.parent.glob(each))]


def read_text_file(path: Path, *, keep_bom: bool = False) -> str:
    """With LF line ends. Engines keep a template's BOM, and it reaches their prompts."""
    try:
        text = path.read_text("utf-8" if keep_bom else "utf-8-sig")
    except OSError as error:
        raise StartupError(
            f"cannot read {path}: {error.strerror}; check the path and its permissions"
        ) from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8; save it again as UTF-8") from None
    if text.startswith("version https://git-lfs"):
        raise StartupError(
            f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
        )
    return text


def _path_of(location: str) -> Path:
    """Not `Path.expanduser`, which raises for an unknown user."""
    return Path(os.path.expanduser(location))


def _default_name(location: str) -> str:
    path = _path_of(location)
    if not path.exists():
        return location.partition("@")[0]
    path = path.absolute() if path.name not in ("", "..") else path.resolve()
    if path.is_dir():
        return path.name
    return path.parent.name if path.name in (TOKENIZER, TEKKEN) else path.stem


def _locate(location: str) -> tuple[Path, list[str]]:
    """The tokenizer's path and, for a model on the Hub, the names of the repository's files."""
    path = _path_of(location)
    if location == DEMO and not (path / TOKENIZER).exists():
        return _DEMO_FOLDER / TOKENIZER, []
    if path.is_file():
        if path.suffix == ".model":
            raise StartupError(f"{path} is a SentencePiece model, and tokend needs a {TOKENIZER}; {CONVERT}")
        return path, []
    if path.is_dir():
        return _tokenizer_in(path), []
    hub_id = _HUB_ID.fullmatch(location)
    if hub_id is None or location.endswith(".json"):
        raise StartupError(
            f"{location} does not exist; give a folder, a {TOKENIZER} or a Hub id such as org/model"
        )
    # Imported here, since it is slow and a server that reads folders never needs it.
    from tokend.text.loading.hub import download

    return download(hub_id["repo"], hub_id["revision"])


def _tokenizer_in(folder: Path) -> Path:
    tokenizer = folder / choose_tokenizer([path.name for path in folder.glob("*")])
    if tokenizer.exists():
        return tokenizer
    if (folder / TEKKEN).exists():
        raise StartupError(
            f"the folder {folder} has {TEKKEN} without Mistral's own weights, so vLLM converts it; "
            f"name the file itself if vLLM has --tokenizer-mode mistral, or else {CONVERT}"
        )
    if any(folder.glob("*.model")):
        found = min(folder.glob("*.model")).name
        raise StartupError(f"the folder {folder} has {found} but no {TOKENIZER}; {CONVERT}")
    raise StartupError(f"the folder {folder} has no {TOKENIZER}; name one that has, or {CONVERT}")
