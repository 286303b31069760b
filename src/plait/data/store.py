"""Tokenized rows on the disk. They are mapped into memory, so their number costs none."""

import hashlib
import json
import mmap
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from plait.data.batch import NO_TARGET
from plait.data.file_watcher import FileStamps

_SUMMARY, _PIECES = "summary.json", ("rows", "notes", "places")


@dataclass
class DataStats:
    counts: Counter[str] = field(default_factory=Counter)
    """Of `rows`, `tokens` and `targets`, and of the rows that there is something to say about."""
    lengths: Counter[str] = field(default_factory=Counter)
    """How many rows have each length."""
    shapes: Counter[str] = field(default_factory=Counter)
    """How many of the source's rows were read from which columns."""
    columns: Counter[str] = field(default_factory=Counter)
    """Those that any row has."""
    unused_columns: Counter[str] = field(default_factory=Counter)
    """Those that have gone into no tokens, and hold only metadata or what other columns do."""
    too_long: Counter[str] = field(default_factory=Counter)
    """The places of the first such rows, and their lengths."""

    @classmethod
    def of(cls, stored: dict[str, dict[str, int]]) -> "DataStats":
        return cls(**{name: Counter(counts) for name, counts in stored.items()})

    def __iadd__(self, other: "DataStats") -> "DataStats":
        for name, own in vars(self).items():
            own.update(vars(other)[name])
        return self


class _ByteArrays:
    """Runs of bytes in one file, and where each ends in another."""

    def __init__(self, path: Path) -> None:
        self._bytes, self._ends = _mapped(path), _mapped(path.with_suffix(".ends"))

    def __len__(self) -> int:
        return len(self._ends) // 8 - 1

    def __getitem__(self, index: int) -> bytes:
        start, end = np.frombuffer(self._ends[8 * index : 8 * index + 16], "<i8")
        return self._bytes[start:end]

    def let_go(self) -> None:
        for mapped in (self._bytes, self._ends):
            if isinstance(mapped, mmap.mmap):
                mapped.madvise(mmap.MADV_DONTNEED)


class _PiecesWriter:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._bytes, self._ends = (stack.enter_context(_created(own)) for own in (path, path.with_suffix(".ends")))
        self._end = 0
        self.add(b"")

    def add(self, piece: bytes) -> None:
        self._end += self._bytes.write(piece)
        self._ends.write(self._end.to_bytes(8, "little"))


def _created(path: Path) -> IO[bytes]:
    path.touch(0o600)
    return path.open("wb")


def _mapped(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


class TokenStore:
    def __init__(self, folder: Path) -> None:
        stored = json.loads((folder / _SUMMARY).read_bytes())
        self.fingerprint: str = stored["fingerprint"]
        self.summary = DataStats.of(stored["summary"])
        self.watched: FileStamps = stored["watched"]
        """The files that the transform has read."""
        self._rows, self._notes, self._places = (_ByteArrays(folder / name) for name in _PIECES)
        self.lots = np.frombuffer(_mapped(folder / "lots"), "<u8")
        """For each item a number that is as good as drawn, but follows from its tokens."""

    @staticmethod
    def is_whole(folder: Path) -> bool:
        """A crash or a cleaner may have cut or removed some of its files."""
        try:
            sizes = json.loads((folder / _SUMMARY).read_bytes())["sizes"]
            return all((folder / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError):
            return False

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int) -> np.ndarray:
        """`[2, length]`: ids and labels."""
        return np.frombuffer(self._rows[index], "<i4").reshape(2, -1)

    def note(self, index: int) -> Any:
        return json.loads(self._notes[index])

    def place(self, item: int) -> str:
        return self._places[item].decode()

    def let_go(self) -> None:
        """Of the pages that have been read, which would count as this process's memory."""
        self._rows.let_go()
        self._notes.let_go()


class TokenStoreWriter:
    def __init__(self, folder: Path) -> None:
        self.summary = DataStats()
        self.watched: FileStamps = {}
        self._folder, self._files, self._digest = folder, ExitStack(), hashlib.sha256()
        self._rows, self._notes, self._places = (_PiecesWriter(folder / name, self._files) for name in _PIECES)
        self._lots = self._files.enter_context(_created(folder / "lots"))

    def __enter__(self) -> "TokenStoreWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._files.close()
        if kind is None:
            sizes = {file.name: file.stat().st_size for file in self._folder.iterdir()}
            stored = {"fingerprint": self._digest.hexdigest(), "summary": vars(self.summary), "sizes": sizes}
            with _created(self._folder / _SUMMARY) as file:
                file.write(json.dumps(stored | {"watched": self.watched}).encode())

    def add(self, rows: list[np.ndarray], limit: int, place: str) -> None:
        """One item's rows, which are cut to `limit`."""
        self._places.add(place.encode(errors="backslashreplace"))
        self._lots.write(hashlib.blake2b(rows[0][0].tobytes(), digest_size=8).digest())
        for row in (row[:, :limit] for row in rows):
            length, data, targets = row.shape[1], row.tobytes(), int(np.count_nonzero(row[1, 1:] != NO_TARGET))
            self._rows.add(data)
            self._digest.update(length.to_bytes(4, "little") + data)  # checkpoints hold this digest
            self.summary.counts.update(rows=1, tokens=length, targets=targets, idle=not targets)
            self.summary.lengths[str(length)] += 1

    def add_note(self, place: str, **content: Any) -> None:
        self._notes.add(json.dumps({"place": place, **content}, default=str).encode())
        self._digest.update(json.dumps(content, default=str).encode())
