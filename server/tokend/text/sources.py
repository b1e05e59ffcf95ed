"""Finds a model's tokenizer files, in a folder or on the Hub, and reads them."""

import codecs
import os
import re
from dataclasses import dataclass
from pathlib import Path

from tokend.errors import StartupError

DEMO = "demo"
TOKENIZER = "tokenizer.json"
CONFIG = "tokenizer_config.json"
ADDED_TOKENS = "added_tokens.json"

_DEMO_FOLDER = Path(__file__).parent.parent / "demo"
_COMPANIONS = (
    CONFIG,
    ADDED_TOKENS,
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>\S+))?")
_CONVERT = "convert it with transformers: AutoTokenizer.from_pretrained(SOURCE).save_pretrained(FOLDER)"


@dataclass(frozen=True)
class Source:
    """A `[NAME=]SOURCE` argument."""

    name: str
    location: str

    @classmethod
    def parse(cls, argument: str) -> "Source":
        name, equals, location = argument.partition("=")
        if not equals or Path(argument).exists():
            return cls(_default_name(argument) or "model", argument)
        if not name or not location:
            raise StartupError(f"'{argument}' is not NAME=SOURCE; write something on both sides of the '='")
        return cls(name, location)


def read_files(location: str) -> dict[str, bytes]:
    """The tokenizer and its companions by relative name, as UTF-8 with LF line ends."""
    tokenizer = _locate(location)
    folder = tokenizer.parent
    files = {TOKENIZER: read_text_file(tokenizer)}
    for pattern in _COMPANIONS:
        for path in sorted(folder.glob(pattern)):
            files[path.relative_to(folder).as_posix()] = read_text_file(path)
    return files


def read_text_file(path: Path) -> bytes:
    """The same bytes whichever editor or Git setting saved the file."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise StartupError(
            f"cannot read {path}: {error.strerror}; check the path and its permissions"
        ) from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", errors="replace").encode()
    content = content.removeprefix(codecs.BOM_UTF8)
    if content.startswith(b"version https://git-lfs"):
        raise StartupError(
            f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
        )
    if b"\r" in content:
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return content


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
    return path.parent.name if path.name == TOKENIZER else path.stem


def _locate(location: str) -> Path:
    path = _path_of(location)
    if location == DEMO and not (path / TOKENIZER).exists():
        return _DEMO_FOLDER / TOKENIZER
    if path.is_file():
        if path.suffix == ".model":
            raise StartupError(f"{path} is a SentencePiece model, and tokend needs a {TOKENIZER}; {_CONVERT}")
        return path
    if path.is_dir():
        return _tokenizer_in(path, f"the folder {path}")
    hub_id = _HUB_ID.fullmatch(location)
    if hub_id is None or location.endswith(".json"):
        raise StartupError(
            f"{location} does not exist; give a folder, a {TOKENIZER} or a Hub id such as org/model"
        )
    return _tokenizer_in(_download(hub_id["repo"], hub_id["revision"]), f"the Hub model {location}")


def _tokenizer_in(folder: Path, description: str) -> Path:
    if (folder / TOKENIZER).exists():
        return folder / TOKENIZER
    if any(folder.glob("*.model")):
        found = min(folder.glob("*.model")).name
        raise StartupError(f"{description} has {found} but no {TOKENIZER}; {_CONVERT}")
    raise StartupError(f"{description} has no {TOKENIZER}; name one that has, or {_CONVERT}")


def _download(repo: str, revision: str | None) -> Path:
    # Imported here, since it is slow and a server that reads folders never needs it.
    from huggingface_hub import errors, hf_hub_download, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        # First on its own: a snapshot hides why a file is missing.
        hf_hub_download(repo, TOKENIZER, revision=revision)
        return Path(snapshot_download(repo, revision=revision, allow_patterns=[TOKENIZER, *_COMPANIONS]))
    except errors.GatedRepoError:
        problem = f"is gated; accept its licence at huggingface.co/{repo} and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision '{revision}'; name a branch, tag or commit after the '@'"
    except errors.RepositoryNotFoundError:
        problem = (
            "is neither a local path nor on the Hub; check the spelling, or set HF_TOKEN if it is private"
        )
    except errors.RemoteEntryNotFoundError:
        problem = f"has no {TOKENIZER} on the Hub; {_CONVERT}"
    except Exception as error:  # The Hub client lets its HTTP library's errors through.
        reason = str(error.__cause__ or error).strip().partition("\n")[0][:120]
        problem = (
            f"is not a local path and could not be fetched from the Hub ({reason}); "
            "check the spelling, the network and HF_TOKEN, or serve a local folder"
        )
    raise StartupError(f"{repo} {problem}")
