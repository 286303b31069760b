"""A source's files or hub shards, as pieces that can be read in any order, and what tells that they have changed."""

import hashlib
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from plait.config.data_formats import file_format
from plait.data.group_tokenizer import PrepareConfig
from plait.data.readers.files import Cursor, DataFile, SourceRow, read_plain_text
from plait.data.readers.source import Source
from plait.data.readers.spans import JSON_BYTES, JsonSpans, Spans, TextSpans, find_spans
from plait.errors import Refusal

if TYPE_CHECKING:
    from plait.data.readers.hub import HubShards

HASHED_BYTES = 2**24
"""A source up to this size is known by all its content, and a larger one by its files' sizes and samples."""
_SAMPLED_FILES, _SAMPLES, _SAMPLE_BYTES = 32, 8, 2**12
TEXT_BYTES, _MOST_TEXT_BYTES, _BYTES_PER_BLOCK_TOKEN = 2**16, 2**22, 32
"""A stretch of shuffled text ends in a short block, so it is to hold about eight whole ones."""
_MOST_COUNTED_BYTES = 2**30


class Unreadable(Refusal):
    """Reading has failed through no fault of a row, so nothing is skipped for it."""


class Piece(NamedTuple):
    """A whole shard, or one of its spans."""

    shard: int
    span: int | None = None


class Identity(NamedTuple):
    """What a checkpoint knows a source by."""

    content: str
    times: str | None = None
    """They hint at an edit between the samples, but change with a copy too."""
    commit: str | None = None


def open_shards(source: Source, config: PrepareConfig, is_shuffled: bool) -> "Shards":
    found = source.shards()
    return FileShards(source, found, config, is_shuffled) if isinstance(found, list) else RemoteShards(found)


class FileShards:
    def __init__(self, source: Source, files: list[DataFile], config: PrepareConfig, is_shuffled: bool) -> None:
        self._source, self._files, self._columns, self._is_shuffled = source, files, config.columns, is_shuffled
        self._stamps = list(map(_stamp, files))
        self._sizes = [size for size, _ in self._stamps]
        self._text_bytes = min(max(TEXT_BYTES, _BYTES_PER_BLOCK_TOKEN * config.lengths.block_size), _MOST_TEXT_BYTES)
        self._spans: dict[int, Spans | None] = {}

    def __len__(self) -> int:
        return len(self._files)

    def count_spans(self, shard: int) -> int | None:
        return spans.total if (spans := self._spans_of(shard)) else None

    def _spans_of(self, shard: int) -> Spans | None:
        if shard not in self._spans:
            try:
                self._spans[shard] = find_spans(self._files[shard], self._text_bytes)
            except Refusal as refusal:
                _raise_if_of_system(refusal)
                self._spans[shard] = None  # reading it refuses it again, where it can be skipped
        return self._spans[shard]

    def open(
        self, piece: Piece, start: Any, on_bad_row: Callable[[Refusal], None] | None
    ) -> tuple[Cursor, Iterator[SourceRow]]:
        """Return the piece's rows from `start` on, with the cursor that tells where they have come to."""
        self.check(piece.shard)
        spans = None if piece.span is None else self._spans_of(piece.shard)
        cursor = spans.cursor(min(piece.span or 0, spans.total - 1)) if spans else Cursor()
        cursor = replace(cursor, start=start, on_bad_row=on_bad_row)
        return cursor, self._read(self._files[piece.shard], spans, cursor)

    def _read(self, file: DataFile, spans: Spans | None, cursor: Cursor) -> Iterator[SourceRow]:
        try:
            if isinstance(spans, TextSpans):
                yield from spans.read(cursor)
            elif self._is_shuffled and file_format(file.name) == "text":
                yield from read_plain_text(file, cursor, 2 * self._text_bytes)
            else:
                yield from self._source.read_file(file, self._columns.is_usable, self._columns.are_numbered, cursor)
        except Refusal as refusal:
            _raise_if_of_system(refusal)
            if not cursor.on_bad_row:
                if isinstance(spans, JsonSpans) and cursor.span:  # a span's end looks like that of a file cut short
                    wider = replace(cursor, start=None, span=(cursor.span[0], cursor.span[1] + JSON_BYTES))
                    deque(self._source.read_file(file, self._columns.is_usable, False, wider), maxlen=0)
                raise
            rest = "these row groups" if spans and file_format(file.name) == "parquet" else "the file"
            cursor.on_bad_row(Refusal(f"{refusal} No row can be found after that, so the rest of {rest} is left out."))

    def check(self, shard: int) -> None:
        if _stamp(file := self._files[shard]) != self._stamps[shard]:
            raise Unreadable(f"{file.name} has changed or gone while it was streamed.")

    def estimate_rows(self, rows: int, progress: dict[Piece, float]) -> float | None:
        """Return about how many rows there are in all, if so many came from reading these pieces so far."""
        read = sum(share * self._bytes_in(piece) for piece, share in progress.items())
        return rows * sum(self._sizes) / max(1, read)

    def _bytes_in(self, piece: Piece) -> float:
        return self._sizes[piece.shard] / (1 if piece.span is None else self.count_spans(piece.shard) or 1)

    def identity(self) -> Identity:
        """Names don't count, so files may move."""
        digest, is_small = hashlib.sha256(repr(self._sizes).encode()), sum(self._sizes) <= HASHED_BYTES
        step = 1 if is_small else -(-len(self) // _SAMPLED_FILES)
        for file, size in zip(self._files[::step], self._sizes[::step], strict=True):
            with file.open_binary() as raw:
                last = max(0, size - _SAMPLE_BYTES)
                offsets = [0] if is_small else [last * number // (_SAMPLES - 1) for number in range(_SAMPLES)]
                for offset in offsets:
                    digest.update(os.pread(raw.fileno(), size if is_small else _SAMPLE_BYTES, offset))
        seconds = [time // 10**9 for _, time in self._stamps]  # a copy that keeps times may round them
        return Identity(digest.hexdigest(), None if is_small else hashlib.sha256(repr(seconds).encode()).hexdigest())

    def number_lines(self, texts: list[str], in_passing: bool = False) -> list[str]:
        """Turn `line 3 after byte 65540` into a line of the file, as far as counting takes only a moment.

        A text that is logged `in_passing` mustn't make the start of a large corpus slower.
        """
        budget, whole = HASHED_BYTES if in_passing else _MOST_COUNTED_BYTES, "\n".join(texts)
        if " after byte " not in whole:
            return texts
        for file in (file for file in self._files if f"{file.name}, line" in whole):
            named = re.compile(rf"(?<!\S){re.escape(file.name)}, line \d+ after byte (\d+)")
            before = _count_lines(file, {int(offset) for offset in named.findall(whole) if int(offset) <= budget})
            budget -= max(before, default=0)

            def numbered(found: re.Match[str], before: dict[int, int] = before) -> str:
                return f"line {int(found[1]) + before[int(found[2])]}" if int(found[2]) in before else found[0]

            texts = [
                re.sub(r"line (\d+) after byte (\d+)", numbered, own) if named.search(own) else own for own in texts
            ]
        return texts


class RemoteShards:
    """The shards of a hub data set. None has spans, since finding them would take a request for each."""

    def __init__(self, hub: "HubShards") -> None:
        self._hub = hub

    def __len__(self) -> int:
        return len(self._hub)

    def count_spans(self, shard: int) -> int | None:
        return None

    def open(
        self, piece: Piece, start: Any, on_bad_row: Callable[[Refusal], None] | None
    ) -> tuple[Cursor, Iterator[SourceRow]]:
        cursor = Cursor(start)
        return cursor, self._read(piece.shard, cursor)

    def _read(self, shard: int, cursor: Cursor) -> Iterator[SourceRow]:
        try:
            yield from self._hub.read(shard, cursor)
        except Refusal as refusal:
            raise Unreadable(*refusal.args) from refusal.__cause__

    def check(self, shard: int) -> None:
        """A shard's address names a commit, so it can't change."""

    def estimate_rows(self, rows: int, progress: dict[Piece, float]) -> float | None:
        return self._hub.rows

    def identity(self) -> Identity:
        return Identity(hashlib.sha256(repr(self._hub.addresses).encode()).hexdigest(), commit=self._hub.commit)

    def number_lines(self, texts: list[str], in_passing: bool = False) -> list[str]:
        return texts


Shards = FileShards | RemoteShards


def _stamp(file: DataFile) -> tuple[int, int]:
    try:
        status = file.path.stat()
    except OSError:
        return -1, 0
    return status.st_size, status.st_mtime_ns


def _raise_if_of_system(refusal: Refusal) -> None:
    if isinstance(cause := refusal.__context__, OSError) and cause.errno:
        raise Unreadable(*refusal.args) from None


def _count_lines(file: DataFile, offsets: set[int]) -> dict[int, int]:
    """Return how many lines end before each offset."""
    counts, lines = {}, 0
    with file.open_binary() as raw:
        for offset in sorted(offsets):
            while read := raw.read(min(2**20, offset - raw.tell())):
                lines += read.count(b"\n")
            counts[offset] = lines
    return counts
