"""Stores tokenized rows on disk. They are memory-mapped, so their number costs no memory."""

import hashlib
import json
import mmap
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from plait.data.batch import NO_TARGET
from plait.data.file_watcher import FileStamps, stamps_match
from plait.data.images.tokens import PlacedImage, count_tokens, cut_before

_SUMMARY, _ARRAYS = "summary.json", ("rows", "notes", "places")
_ROWS_AT_ONCE = 4096
_IMAGES, _LEFT_OUT = "images", "left_out"
"""Only a store with images has these: those of each row, and those that were cut off or dropped with their row."""
_COLUMNS = "columns"
"""Only a store for a user's objective has these. Prompts have theirs in their notes."""


@dataclass
class DataStats:
    """What tokenizing has counted about a source."""

    counts: Counter[str] = field(default_factory=Counter)
    """The numbers of `rows`, `tokens`, `targets`, `images` and `image tokens`, and of the rows for each warning."""
    lengths: Counter[str] = field(default_factory=Counter)
    """How many rows have each length."""
    shapes: Counter[str] = field(default_factory=Counter)
    """How many of the source's rows were read from which columns."""
    columns: Counter[str] = field(default_factory=Counter)
    """How many rows have each column."""
    unused_columns: Counter[str] = field(default_factory=Counter)
    """The columns that went into no tokens, and hold only metadata or repeats."""
    too_long: Counter[str] = field(default_factory=Counter)
    """The places and lengths of the first rows that are too long."""

    @classmethod
    def from_dict(cls, stored: dict[str, dict[str, int]]) -> "DataStats":
        return cls(**{name: Counter(counts) for name, counts in stored.items()})

    def __iadd__(self, other: "DataStats") -> "DataStats":
        for name, own in vars(self).items():
            own.update(vars(other)[name])
        return self

    def count_row(self, row: np.ndarray, images: Sequence[PlacedImage]) -> None:
        if images:
            self.counts.update({"images": len(images), "image tokens": count_tokens(images)})
        targets = count_targets(row)
        self.counts.update(rows=1, tokens=row.shape[1], targets=targets, idle=not targets)


def count_targets(row: np.ndarray) -> int:
    return int(np.count_nonzero(row[1, 1:] != NO_TARGET))


class _ByteArrays:
    """A list of byte strings: one file holds their concatenation, and another their end offsets."""

    def __init__(self, path: Path) -> None:
        self._bytes, self._ends = _map_file(path), _map_file(path.with_suffix(".ends"))

    def __len__(self) -> int:
        return len(self._ends) // 8 - 1

    def __getitem__(self, index: int) -> bytes:
        start, end = np.frombuffer(self._ends[8 * index : 8 * index + 16], "<i8")
        return self._bytes[start:end]

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        ends = np.frombuffer(self._ends, "<i8")
        return np.asarray(ends[indices + 1] - ends[indices])

    def release_pages(self) -> None:
        for mapped in (self._bytes, self._ends):
            if isinstance(mapped, mmap.mmap):
                mapped.madvise(mmap.MADV_DONTNEED)


class _ByteArraysWriter:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._bytes, self._ends = (
            stack.enter_context(create_private(own)) for own in (path, path.with_suffix(".ends"))
        )
        self._end = 0
        self.add(b"")

    def add(self, content: bytes) -> None:
        self._end += self._bytes.write(content)
        self._ends.write(self._end.to_bytes(8, "little"))


def create_private(path: Path) -> IO[bytes]:
    path.touch(0o600)
    return path.open("wb")


def _map_file(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""


class TokenStore:
    """Reads a folder that `TokenStoreWriter` has written."""

    def __init__(self, folder: Path) -> None:
        stored = json.loads((folder / _SUMMARY).read_bytes())
        self.folder = folder
        self.file_names: list[str] = [*stored["sizes"], _SUMMARY]
        self.fingerprint: str = stored["fingerprint"]
        self.summary = DataStats.from_dict(stored["summary"])
        self.watched: FileStamps = stored["watched"]
        """The stamps of the files that the transform has read."""
        self._rows, self._notes, self._places = (_ByteArrays(folder / name) for name in _ARRAYS)
        self._images, self._left_out, self._columns = (
            _ByteArrays(folder / name) if name in stored["sizes"] else None for name in (_IMAGES, _LEFT_OUT, _COLUMNS)
        )
        self.columns_digest: str | None = stored.get("columns")
        """The fingerprint leaves the columns out, as it did before objectives got them."""
        self.largest: int | None = stored["largest"]
        """The first row with the most image tokens."""
        self.hashes = np.frombuffer(_map_file(folder / "hashes"), "<u8")
        """A hash of each item's tokens, which decides whether it is held out."""

    @staticmethod
    def is_complete(folder: Path) -> bool:
        """Check the files' sizes, since a crash or a cleaner may have truncated or removed some."""
        try:
            sizes = json.loads((folder / _SUMMARY).read_bytes())["sizes"]
            return all((folder / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError):
            return False

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, index: int) -> np.ndarray:
        """Return `[2, length]`: ids and labels."""
        return np.frombuffer(self._rows[index], "<i4").reshape(2, -1)

    def images(self, index: int) -> list[PlacedImage]:
        return _decode_images(self._images[index]) if self._images and index < len(self._images) else []

    def is_current(self) -> bool:
        """Tell whether the files that the transform has read, and all pictures, are as they were."""
        return stamps_match(self.watched) and all(image.is_current for image in self._all_images())

    def _all_images(self) -> Iterator[PlacedImage]:
        for arrays in filter(None, (self._images, self._left_out)):
            for index in range(len(arrays)):
                yield from _decode_images(arrays[index])
                if index % _ROWS_AT_ONCE == 0:
                    arrays.release_pages()

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return self._rows.sizes(indices) // 8

    def note(self, index: int) -> Any:
        """Return a prompt's text, columns and messages, or an unpaired row's label."""
        return json.loads(self._notes[index])

    def columns(self, item: int) -> tuple[dict[str, Any], str | None]:
        """Return the item's columns, and the name of the one that held its images, which isn't among them."""
        assert self._columns is not None
        values, image_column = json.loads(self._columns[item])
        return values, image_column

    def place(self, item: int) -> str:
        return self._places[item].decode()

    def release_pages(self) -> None:
        """Unmap the pages that have been read, which would count as this process's memory."""
        for arrays in filter(None, (self._rows, self._notes, self._images, self._columns)):
            arrays.release_pages()


def _encode_images(images: Sequence[PlacedImage]) -> bytes:
    return json.dumps([image.to_json() for image in images]).encode() if images else b""


def _decode_images(stored: bytes) -> list[PlacedImage]:
    return list(map(PlacedImage.from_json, json.loads(stored))) if stored else []


def truncate(row: np.ndarray, images: Sequence[PlacedImage], limit: int) -> tuple[np.ndarray, list[PlacedImage]]:
    """Cut a row to at most `limit` tokens, but not through an image. Return it with the images that it keeps."""
    limit = cut_before(images, limit)
    return row[:, :limit], [image for image in images if image.stop <= limit]


def truncate_rows(
    rows: list[np.ndarray], images: Sequence[Sequence[PlacedImage]], limit: int
) -> list[tuple[np.ndarray, list[PlacedImage]]]:
    """`images` has those of each row, if any has some."""
    if not images:
        return [(row[:, :limit], []) for row in rows]
    return [truncate(row, own, limit) for row, own in zip(rows, images, strict=True)]


class RowWriter(ABC):
    """Takes a source's items in order. Notes and columns are encoded here, so that they read alike from any writer."""

    def __init__(self) -> None:
        self.summary = DataStats()

    @abstractmethod
    def add(
        self,
        rows: list[np.ndarray],
        limit: int,
        place: str,
        images: Sequence[Sequence[PlacedImage]] = (),
        is_second_side: bool = False,
    ) -> None:
        """Append one item's rows, truncated to `limit`. `images` has those of each row, if any has some."""

    def add_note(
        self,
        place: str,
        whole: dict[str, Any] | None = None,
        image_column: str | None = None,
        rendering: dict[str, Any] | None = None,
        **content: Any,
    ) -> None:
        """`whole` takes the place of `content` in the fingerprint. `rendering` shows there through the tokens."""
        stored = {"place": place, "image_column": image_column} if image_column else {"place": place}
        self._write_note(json.dumps(stored | content | (rendering or {}), default=str), whole or content)

    def add_columns(self, values: dict[str, Any], image_column: str | None = None) -> None:
        self._write_columns(json.dumps([values, image_column], default=str))

    def leave_out(self, images: Sequence[PlacedImage]) -> None:
        """Note images that no row keeps, since smaller ones in their place might fit."""
        return

    def _write_note(self, note: str, fingerprinted: dict[str, Any]) -> None:
        return

    def _write_columns(self, columns: str) -> None:
        return


class TokenStoreWriter(RowWriter):
    """Writes a store. Its summary file comes last, and only if no exception has ended the `with` block."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.watched: FileStamps = {}
        self._folder, self._files, self._digest = folder, ExitStack(), hashlib.sha256()
        self._rows, self._notes, self._places = (_ByteArraysWriter(folder / name, self._files) for name in _ARRAYS)
        self._hashes = self._files.enter_context(create_private(folder / "hashes"))
        self._rows_with_entry = self._most_image_tokens = 0
        self._largest: int | None = None
        self._columns_digest, self._hash = hashlib.sha256(), b""

    def __enter__(self) -> "TokenStoreWriter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._files.close()
        if kind is None:
            sizes = {file.name: file.stat().st_size for file in self._folder.iterdir()}
            stored = {"fingerprint": self._digest.hexdigest(), "summary": vars(self.summary), "sizes": sizes}
            stored |= {"columns": self._columns_digest.hexdigest()} if _COLUMNS in sizes else {}
            with create_private(self._folder / _SUMMARY) as file:
                file.write(json.dumps(stored | {"watched": self.watched, "largest": self._largest}).encode())

    def add(
        self,
        rows: list[np.ndarray],
        limit: int,
        place: str,
        images: Sequence[Sequence[PlacedImage]] = (),
        is_second_side: bool = False,
    ) -> None:
        """The second side of a pair that has come apart gets the first one's hash, so that both are held out."""
        self._places.add(place.encode(errors="backslashreplace"))
        contents = "".join(image.ref.digest for image in images[0]).encode() if images else b""
        if not is_second_side:
            self._hash = hashlib.blake2b(rows[0][0].tobytes() + contents, digest_size=8).digest()
        self._hashes.write(self._hash)
        for side, (row, kept) in enumerate(truncate_rows(rows, images, limit)):
            if images:
                self._add_images(kept)
                self.leave_out(images[side][len(kept) :])
            length, data = row.shape[1], row.tobytes()
            self._rows.add(data)
            self._digest.update(length.to_bytes(4, "little") + data)  # checkpoints hold this digest
            self.summary.count_row(row, kept)
            self.summary.lengths[str(length)] += 1

    def leave_out(self, images: Sequence[PlacedImage]) -> None:
        if images:
            self._left_out.add(_encode_images(images))

    def _write_note(self, note: str, fingerprinted: dict[str, Any]) -> None:
        self._notes.add(note.encode())
        self._digest.update(json.dumps(fingerprinted, default=str).encode())

    def _write_columns(self, columns: str) -> None:
        self._columns.add(stored := columns.encode())
        self._columns_digest.update(stored)

    def _add_images(self, images: Sequence[PlacedImage]) -> None:
        if not images:
            return
        index, tokens = self.summary.counts["rows"], count_tokens(images)
        for _ in range(self._rows_with_entry, index):
            self._images.add(b"")
        self._images.add(_encode_images(images))
        self._rows_with_entry = index + 1
        if tokens > self._most_image_tokens:
            self._largest, self._most_image_tokens = index, tokens
        self._digest.update("".join(image.ref.digest for image in images).encode())

    @cached_property
    def _images(self) -> _ByteArraysWriter:
        return _ByteArraysWriter(self._folder / _IMAGES, self._files)

    @cached_property
    def _columns(self) -> _ByteArraysWriter:
        return _ByteArraysWriter(self._folder / _COLUMNS, self._files)

    @cached_property
    def _left_out(self) -> _ByteArraysWriter:
        return _ByteArraysWriter(self._folder / _LEFT_OUT, self._files)
