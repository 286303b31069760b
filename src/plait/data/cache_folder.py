"""The token cache's folder: where it is, who may read it, and when entries are removed. It imports no torch."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from plait.flock import try_lock

DAYS_KEPT = 30
LABEL = "source"
"""The file in each entry that names its source. Processes that use the entry touch it, and hold a lock on it."""
UNFINISHED = "unfinished"
"""The file in which an entry that is being built keeps its work for a later start."""
_DAY = 24 * 3600


def token_cache_dir() -> Path:
    """Return the cache's folder. If another user owns the usual one, this user gets a sibling of it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "plait"
    folder = Path(os.environ.get("PLAIT_CACHE") or default).expanduser() / "tokens"
    with suppress(OSError):
        if folder.stat().st_uid != os.getuid():
            return folder.with_name(f"tokens-{os.getuid()}")
    return folder


def make_private_dir(folder: Path) -> None:
    """Make a folder that only its owner can read, since tokens reveal the text that they were made from."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if (status := folder.stat()).st_mode & 0o077 and status.st_uid == os.getuid():
        folder.chmod(0o700)


@dataclass(frozen=True)
class CacheEntry:
    folder: Path
    source: str | None
    last_use: float

    @property
    def size(self) -> int:
        with suppress(FileNotFoundError):
            return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())
        return 0

    @property
    def is_unfinished(self) -> bool:
        return (self.folder / UNFINISHED).exists()

    def remove(self) -> bool:
        """Remove the entry unless a process uses it. Without locks, it is taken to be in use for a day."""
        try:
            with (self.folder / LABEL).open("ab") as label:
                lock = try_lock(label)
                if lock == "taken" or (lock == "unsupported" and time.time() - self.last_use < _DAY):
                    return False
                shutil.rmtree(self.folder, ignore_errors=True)
            shutil.rmtree(self.folder, ignore_errors=True)  # NFS keeps a file for as long as it is open
            self.folder.with_suffix(".lock").unlink(missing_ok=True)
        except OSError:
            pass
        return not self.folder.exists()


def list_entries() -> list[CacheEntry]:
    """List the entries, the most recently used first."""
    found = []
    for folder in token_cache_dir().glob("[0-9a-f]" * 32 + "*"):
        with suppress(OSError):  # another process may be removing it
            if (label := folder / LABEL).exists():
                found.append(CacheEntry(folder, os.fsdecode(label.read_bytes()), label.stat().st_mtime))
            elif folder.is_dir():
                found.append(CacheEntry(folder, None, folder.stat().st_mtime))
    return sorted(found, key=lambda entry: -entry.last_use)


def prune() -> None:
    """Remove the entries that have been unused for `DAYS_KEPT` days."""
    for entry in list_entries():
        if time.time() - entry.last_use > DAYS_KEPT * _DAY:
            entry.remove()
