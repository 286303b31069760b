"""Cuts a file into spans that can each be read alone, where its format shows from the middle where a row begins."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from plait.config.data_formats import file_format, strip_compression
from plait.data.readers.files import Cursor, DataFile, SourceRow, last_word, read_plain_text

JSON_BYTES = 2**16
_MOST_OF_PARQUET = 256
"""Each reading of a span parses the footer, which grows with the row groups."""
_LONGEST_FIRST_ROW = 2**22
_SEARCH_BYTES, _NEAR_BYTES = 2**14, 2**12

_FIRST_ROW = re.compile(rb"(?:\xef\xbb\xbf)?\s*?(\[\s*?)?([ \t]*)\{")
# No token spans the first kind of boundary. The others serve text without spaces, and the last any text.
_TEXT_BOUNDARIES = [
    re.compile(pattern) for pattern in (rb"\w(?= \w)", rb"\S\r?\n(?=\S)", rb"\S(?= )", rb"(?s)[^\r](?=[^\x80-\xbf])")
]


class JsonSpans(NamedTuple):
    """Rows that each begin a line, at one indentation. No string of JSON holds a line break, so none can look so."""

    file: DataFile
    total: int
    row_start: str

    def cursor(self, number: int) -> Cursor:
        """A span has the rows whose lines begin in its share of the bytes."""
        low, high = number * JSON_BYTES, (number + 1) * JSON_BYTES
        with self.file.open_binary() as raw:
            size, wanted = os.fstat(raw.fileno()).st_size, self.row_start.encode()
            start = _find_line(raw.fileno(), wanted, low, high) if number else 0
            stop = None if start is None else _find_line(raw.fileno(), wanted, high, size) or size
        return Cursor(span=(start or 0, stop or 0), row_start=self.row_start)


@dataclass(frozen=True)
class TextSpans:
    """Stretches of a plain text, each of which is one chunk."""

    file: DataFile
    total: int
    size: int

    def cursor(self, number: int) -> Cursor:
        return Cursor(span=(self._boundary(number), self._boundary(number + 1)))

    def read(self, cursor: Cursor) -> Iterator[SourceRow]:
        assert cursor.span
        start, stop = cursor.span
        with self.file.open_binary() as raw:
            before = os.pread(raw.fileno(), min(start, 256), max(0, start - 256)).decode(errors="ignore")
            has_more = stop < os.fstat(raw.fileno()).st_size
        context = last_word(re.sub("\r\n?", "\n", before)) if start else None
        for row in read_plain_text(self.file, cursor, max(1, stop - start)):
            yield replace(row, left_context=context, has_more=has_more)

    def _boundary(self, number: int) -> int:
        offset = number * self.size
        with self.file.open_binary() as raw:
            if not 0 < number < self.total:
                return os.fstat(raw.fileno()).st_size if number else 0
            near = os.pread(raw.fileno(), min(_NEAR_BYTES, self.size), offset)
        return offset + next((found.end() for each in _TEXT_BOUNDARIES if (found := each.search(near))), 0)


class ParquetSpans(NamedTuple):
    """Runs of row groups."""

    total: int
    bounds: list[int]

    def cursor(self, number: int) -> Cursor:
        return Cursor(span=(self.bounds[number], self.bounds[number + 1]))


Spans = JsonSpans | TextSpans | ParquetSpans


def find_spans(file: DataFile, text_bytes: int) -> Spans | None:
    """Return the file's spans, or `None` if it can only be read from its beginning. Little of it is read."""
    kind, size = file_format(file.name) or "json", file.path.stat().st_size
    if kind == "parquet":
        from plait.data.readers.arrow import row_group_ends

        ends = sorted({0, *row_group_ends(file)})
        bounds = [*ends[: -1 : -(-len(ends) // _MOST_OF_PARQUET)], ends[-1]]
        return ParquetSpans(len(bounds) - 1, bounds) if bounds[2:] else None
    if strip_compression(name := file.name.lower()) != name:
        return None
    if kind == "text" and size >= 2 * text_bytes:
        return TextSpans(file, size // text_bytes, text_bytes)
    if kind == "json" and size > JSON_BYTES and (row_start := _find_row_start(file, size)):
        return JsonSpans(file, -(-size // JSON_BYTES), row_start)
    return None


def _find_row_start(file: DataFile, size: int) -> str | None:
    """Take the first row's indentation for that of all, if the next line that has it follows one whole object."""
    with file.open_binary() as raw:
        if not (first := _FIRST_ROW.match(os.pread(raw.fileno(), _NEAR_BYTES, 0))):
            return None
        if first[1] and not os.pread(raw.fileno(), _NEAR_BYTES, max(0, size - _NEAR_BYTES)).rstrip().endswith(b"]"):
            return None  # it is cut short, which only a reading of the whole array reports
        row_start = b"\n" + first[2] + b"{"
        if not (second := _find_line(raw.fileno(), row_start, first.end(), _LONGEST_FIRST_ROW)):
            return None
        row = os.pread(raw.fileno(), second - first.end() + 1, first.end() - 1)
    try:
        json.loads(row.rstrip().rstrip(b",]"))
    except (ValueError, RecursionError):
        return None
    return row_start.decode()


def _find_line(descriptor: int, row_start: bytes, low: int, high: int) -> int | None:
    """Return the offset of the first line that begins a row, from `low` and before `high`."""
    for offset in range(low - 1, high - 1, _SEARCH_BYTES):
        read = os.pread(descriptor, min(_SEARCH_BYTES, high - 1 - offset) + len(row_start) - 1, offset)
        if (found := read.find(row_start)) >= 0:
            return offset + found + 1
        if not read:
            break
    return None
