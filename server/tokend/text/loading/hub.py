"""Fetches a model's files from the Hub, all of one commit, or fails.

Only the commit's file listing proves that a file is absent. The Hub client caches that listing, so a
warm cache needs no /api/ call. Without it, `snapshot_download` would return a partial cache in silence.
"""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import (
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    is_offline_mode,
    list_repo_files,
    snapshot_download,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from tokend.errors import StartupError
from tokend.text.loading.engine_files import is_engine_file
from tokend.text.loading.layout import CONVERT, choose_tokenizer, side_patterns
from tokend.text.spec import TEKKEN, TOKENIZER


def download(repo: str, revision: str | None) -> tuple[Path, list[str]]:
    """The tokenizer's path, and the names of all the repository's files."""
    disable_progress_bars()
    try:
        folder = _fetch_a_tokenizer(repo, revision).parent
        commit = folder.name
        cached = _cached_listing(repo, commit)
        listing = cached or list_repo_files(repo, revision=commit)
        for_engine = [name for name in listing if is_engine_file(name) and not (folder / name).exists()]
        if not cached or (_missing(folder, listing) and not is_offline_mode()):
            # This also caches the listing.
            snapshot_download(repo, revision=commit, allow_patterns=[*_patterns(listing), *for_engine])
        elif for_engine and not is_offline_mode():
            with suppress(Exception):  # The ids do not need them, and `read_source` sees what is missing.
                snapshot_download(repo, revision=commit, allow_patterns=for_engine)
    except Exception as error:  # The Hub client lets its HTTP library's errors through.
        raise StartupError(f"{repo} {_explain(error, repo, revision)}") from None

    if missing := _missing(folder, listing):
        raise StartupError(
            f"the Hub cache lacks {', '.join(missing)} of {repo}; "
            "start once with the Hub in reach and without HF_HUB_OFFLINE"
        )
    if (tokenizer := choose_tokenizer(listing)) not in listing:
        raise StartupError(f"{repo} has no {TOKENIZER} on the Hub; {CONVERT}")
    return folder / tokenizer, listing


def _fetch_a_tokenizer(repo: str, revision: str | None) -> Path:
    """First on its own: a snapshot hides why a file is missing."""
    try:
        return Path(hf_hub_download(repo, TOKENIZER, revision=revision))
    except errors.EntryNotFoundError as error:
        is_out_of_reach = isinstance(error, errors.LocalEntryNotFoundError)
        with suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(repo, TEKKEN, revision=revision, local_files_only=is_out_of_reach))
        raise


def _patterns(listing: Sequence[str]) -> tuple[str, ...]:
    tokenizer = choose_tokenizer(listing)
    return (tokenizer, *side_patterns(tokenizer))


def _cached_listing(repo: str, commit: str) -> list[str]:
    try:
        return [file.path for file in get_cached_repo_tree(repo, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return []


def _missing(folder: Path, listing: Sequence[str]) -> list[str]:
    patterns = _patterns(listing)
    wanted = (name for name in listing if any(fnmatchcase(name, pattern) for pattern in patterns))
    return [name for name in wanted if not (folder / name).exists()]


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    match error:
        case errors.GatedRepoError():
            return f"is gated; accept its licence at huggingface.co/{repo} and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"has no revision '{revision}'; name a branch, tag or commit after the '@'"
        case errors.RepositoryNotFoundError():
            return (
                "is neither a local path nor on the Hub; check the spelling, or set HF_TOKEN if it is private"
            )
        case errors.RemoteEntryNotFoundError() if error.response.url.path.endswith(f"/{TOKENIZER}"):
            return f"has no {TOKENIZER} on the Hub; {CONVERT}"
    if is_offline_mode():
        return (
            "is not a local path, and the Hub cache is not known to hold all its files; "
            "start once without HF_HUB_OFFLINE, or serve a local folder, such as the cached snapshot"
        )
    reason = str(error.__cause__ or error).strip().partition("\n")[0][:120]
    return (
        f"is not a local path and could not be fetched whole from the Hub ({reason}); "
        "check the spelling, the network and HF_TOKEN, try again, or serve a local folder"
    )
