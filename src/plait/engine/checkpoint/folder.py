"""A checkpoint as a folder of files: it appears whole or not at all, and its manifest tells if it has stayed whole."""

import hashlib
import json
import os
import shutil
from functools import lru_cache
from pathlib import Path
from typing import Any

from plait.errors import Refusal

FORMAT = 1
UNTRAINED = "untrained.safetensors"
MANIFEST = "checkpoint.json"

_STAGING, _REPLACED, _REMOVED = "partial", "replaced", "removed"

Digests = dict[str, dict[str, Any]]
"""Each file's bytes and SHA-256."""


class DamagedCheckpoint(Refusal):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"The checkpoint {self.path} is damaged: {self.reason}. Copy it again, or use an earlier one."


def begin(path: Path) -> Path:
    """Create and return the hidden staging folder, which `commit` later renames to `path`."""
    if path.exists() and not (path / MANIFEST).is_file() and (path.is_file() or any(path.iterdir())):
        raise Refusal(f"{path} holds something other than a checkpoint. Save to a new or empty folder.")
    staging = _beside(path, _STAGING)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    return staging


def digests_of(folder: Path, files: list[Path]) -> Digests:
    """Flush the files to the disk, and return their sizes and hashes for the manifest."""
    for file in files:
        flush(file)
    return {str(file.relative_to(folder)): {"bytes": file.stat().st_size, "sha256": _sha256(file)} for file in files}


def commit(staging: Path, path: Path, digests: Digests) -> None:
    """Write the manifest, and rename the staging folder to `path`, in place of any checkpoint there."""
    if unseen := [name for name in digests if not (staging / name).exists()]:
        raise Refusal(f"Rank 0 doesn't see {staging / unseen[0]}, which another wrote. Save to storage that all share.")
    (staging / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": digests}, indent=2, sort_keys=True) + "\n")
    for written in (staging / MANIFEST, staging):
        flush(written)
    replaced = _beside(path, _REPLACED)
    if (path / MANIFEST).exists():
        _carry_over(path, staging)
        shutil.rmtree(replaced, ignore_errors=True)
        path.rename(replaced)
    staging.rename(path)
    flush(path.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def locate(path: Path) -> Path:
    """Return the checkpoint's folder. If a save over it was killed between its two renames, that is the old one."""
    if not path.exists() and (replaced := _beside(path, _REPLACED)).exists():
        return replaced
    if not path.is_dir():
        raise Refusal(f"There is no checkpoint {path}. Give the folder that was saved.")
    if not any(file.name == MANIFEST or file.suffix == ".distcp" for file in path.iterdir()):
        inside = sorted(path.glob(f"checkpoints/*/{MANIFEST}"), key=os.path.getmtime)
        remedy = f"one of its checkpoints, such as {inside[-1].parent}" if inside else "a folder that plait saved"
        raise Refusal(f"{path} is not a checkpoint: it has no {MANIFEST}. Give {remedy}.")
    return path


def verify(path: Path, rank: int = 0, ranks: int = 1) -> None:
    """Check this rank's share of the files against the manifest. An unreadable file doesn't count as damaged."""
    try:
        _verify(path, rank, ranks)
    except OSError as error:
        raise Refusal(
            f"The checkpoint {path} can't be read: {error}. Try again, or move it away and use an earlier one."
        ) from error


def _verify(path: Path, rank: int, ranks: int) -> None:
    for name, digest in sorted(_read_manifest(path).items(), key=lambda item: (item[1]["bytes"], item[0]))[rank::ranks]:
        if not (file := path / name).is_file():
            raise DamagedCheckpoint(path, f"{name} is missing")
        status = file.stat()
        if status.st_size != digest["bytes"]:
            raise DamagedCheckpoint(path, f"{name} has {status.st_size:,} bytes, not {digest['bytes']:,}")
        if _known_sha256(file, status.st_ino, status.st_ctime_ns) != digest["sha256"]:
            raise DamagedCheckpoint(path, f"{name} has changed since it was written")


def remove(path: Path) -> None:
    """Delete a checkpoint. It is hidden first, so that a kill leaves no half of it behind."""
    shutil.rmtree(path.rename(_beside(path, _REMOVED)))


def remove_leftovers(parent: Path) -> list[str]:
    """Delete what killed saves and removals have left, and return the names of those saves."""
    half_written = [path.name[1:].removesuffix(f".{_STAGING}") for path in parent.glob(f".*.{_STAGING}")]
    for path in [*parent.glob(f".*.{_STAGING}"), *parent.glob(f".*.{_REMOVED}")]:
        shutil.rmtree(path)
    return half_written


def _read_manifest(path: Path) -> Digests:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if (found := int(manifest["format"])) <= FORMAT:
            return {
                name: {"bytes": int(own["bytes"]), "sha256": own["sha256"]} for name, own in manifest["files"].items()
            }
    except FileNotFoundError:
        raise DamagedCheckpoint(path, f"it has no {MANIFEST}, so it was never written to its end") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpoint(path, f"its {MANIFEST} can't be read") from None
    raise Refusal(f"The checkpoint {path} has format {found}, and this plait reads up to {FORMAT}. Upgrade plait.")


def _carry_over(old: Path, staging: Path) -> None:
    """What a user has put into a checkpoint's folder outlives the checkpoint."""
    for item in old.iterdir():
        if item.suffix != ".distcp" and item.name != UNTRAINED and not (staging / item.name).exists():
            (shutil.copytree if item.is_dir() else shutil.copy2)(item, staging / item.name)


def _beside(path: Path, role: str) -> Path:
    return path.with_name(f".{path.name}.{role}")


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@lru_cache(maxsize=1024)
def _known_sha256(file: Path, *version: int) -> str:
    """Cache a file's hash, since a run verifies a checkpoint as it picks it, and `load` does so again."""
    return _sha256(file)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
