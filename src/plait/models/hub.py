"""Fetching the files of a model's folder or hub name. A failed download is never taken for a missing file."""

import errno
import re
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors

from plait.errors import Refusal, first_line

_absent: set[tuple[str, str | None, str]] = set()
"""The name, commit and file of each known miss. The hub's cache notes these too, but not behind every mirror."""


class Unreachable(Refusal):
    """The file isn't in the cache, and the hub couldn't be asked whether it exists."""


def is_commit(revision: str | None) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision or "") is not None


def commit_of(name: str, revision: str | None) -> str | None:
    """Resolve a hub model's branch or tag to its commit. For a folder, return `revision` as it is."""
    if _is_local(name) or is_commit(revision):
        return revision
    config = fetch(name, "config.json", revision=revision)
    return config.parent.name if config else revision  # the cache has a folder for each commit


def fetch(name: str, *files: str, revision: str | None) -> Path | None:
    """Return the first of `files` that the model has, downloaded if need be, or `None` if it is known to have none."""
    if _is_local(name):
        return next(filter(Path.is_file, (Path(name, file) for file in files)), None)
    failure = None
    for file in files:
        try:
            if path := _download(name, file, revision, only_cached=failure is not None):
                return path
        except Unreachable as error:
            failure = failure or error
    if failure:
        raise failure
    return None


def fetch_optional(name: str, file: str, revision: str | None) -> Path | None:
    """Like `fetch`, but with `HF_HUB_OFFLINE` a file that isn't cached counts as missing."""
    try:
        return fetch(name, file, revision=revision)
    except Unreachable:
        if hub.is_offline_mode():
            return None
        raise


def has_file(name: str, file: str, revision: str | None) -> bool:
    return fetch_optional(name, file, revision) is not None


def refuse_missing_folder(name: str) -> None:
    if _is_local(name) and not Path(name).exists():
        raise Refusal(f"model.name={name} can't be opened: there is no such folder. Correct the path.")


def _is_local(name: str) -> bool:
    return name.startswith((".", "/")) or Path(name).exists()


def _download(name: str, file: str, revision: str | None, only_cached: bool) -> Path | None:
    try:
        if is_commit(revision) and _is_known_absent(name, file, revision):
            return None
        return Path(hub.hf_hub_download(name, file, revision=revision, local_files_only=only_cached))
    except errors.RemoteEntryNotFoundError:
        pass
    except errors.LocalEntryNotFoundError as error:
        # A mirror's 404 may lack the header by which the hub says what is missing.
        status = error.__cause__.response.status_code if isinstance(error.__cause__, errors.HfHubHTTPError) else None
        if status != 404 and not _is_known_absent(name, file, revision):
            raise Unreachable(f"{file} of {name} can't be fetched: {_why_unreachable(error)}") from error
    except Exception as error:
        raise Refusal(f"{file} of {name} can't be fetched: {_why(error, name, revision)}") from error
    if is_commit(revision):
        _absent.add((name, revision, file))
    return None


def _is_known_absent(name: str, file: str, revision: str | None) -> bool:
    if (name, revision, file) in _absent:
        return True
    if (cached := hub.try_to_load_from_cache(name, file, revision=revision)) is not None:
        return not isinstance(cached, str)
    with suppress(Exception):  # `hf download` leaves a listing, in releases that have this function
        return file not in {entry.path for entry in hub.get_cached_repo_tree(name, revision=revision)}
    return False


def _why_unreachable(error: Exception) -> str:
    if hub.is_offline_mode():
        return "it isn't in the cache, and HF_HUB_OFFLINE is set. Run once without that, or give the model's folder."
    return (
        f"it isn't in the cache, and asking the hub failed ({first_line(error.__cause__ or error)}). "
        "Check the connection and try again. To use only the cache, set HF_HUB_OFFLINE=1."
    )


def _why(error: Exception, name: str, revision: str | None) -> str:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    match error:
        case errors.GatedRepoError():
            return f"the model is gated. Ask for access at https://huggingface.co/{name}, and {log_in}."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                "there is no such folder, and no such model on the hub. A hub name is like distilbert/distilgpt2. "
                f"For a private model, {log_in}."
            )
        case errors.RevisionNotFoundError():
            return f"it has no revision {revision}. Set model.revision to one of its branches, tags or commits."
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EACCES | errno.EROFS):
            return f"{error.strerror} in {constants.HF_HUB_CACHE}. Set HF_HOME to a place of your own that has room."
    return f"{first_line(error).rstrip('.')}. Check the connection and the disk, and try again."
