"""Rows from CSV and TSV. Every cell stays text."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import Final

from plait.data.files.header import DELIMITERS, Header, find_header
from plait.data.files.opening import DataFile, TextStream
from plait.data.files.row import Knows, SourceRow, row_too_large
from plait.errors import Refusal
from plait.limits import ROW_CHARACTERS, ROW_VALUES

_HEAD_LINES, _HEAD_SIZE = 1000, 2**20
_QUOTING = 'A cell with a delimiter, a line break or a quote in it must be in quotes, with its own quotes doubled ("").'
_WELL_QUOTED = re.compile(r'[^"]*|"(?:[^"]++|"")*+"')


def table_rows(file: DataFile, usual_delimiter: str, knows: Knows, numbered: bool) -> Iterator[SourceRow]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_CHARACTERS))  # it can only be set for the whole process
    header = find_header(file, _head(file), usual_delimiter, knows, numbered)
    if header is None:
        return
    names, width = header.names, len(header.names)
    with file.text() as text:
        for place, cells in _records(_Lines(file, text), header, _has_raw_quotes(file, header)):
            stripped = [cell.strip() for cell in cells]
            if not any(stripped):
                continue
            if len(cells) < width or any(stripped[width:]):
                remedy = "Remove the Markdown fence." if stripped[0] == "```" else f"Mend or remove it. {_QUOTING}"
                raise Refusal(
                    f"{place}: the row has {len(cells)} cell{'s' * (len(cells) > 1)}, where line {header.line} has "
                    f"{width}. {remedy}"
                )
            if numbered or stripped[:width] != names:  # concatenated files repeat the header
                yield SourceRow(place, _fields(names, cells), text.share())


def _fields(names: list[str], cells: list[str]) -> dict[str, str]:
    """A column without a name gets the one that pandas would give it, unless it only counts the rows."""
    own = enumerate(zip(names, cells, strict=False))
    return {name or f"Unnamed: {at}": cell for at, (name, cell) in own if name or cell.strip(" \t0123456789")}


class _Lines:
    """A table's lines, counted, and refused once too many characters have gone into one row."""

    def __init__(self, file: DataFile, text: TextStream) -> None:
        self._file, self._text, self._count = file, text, 0
        self.start_row()

    def start_row(self) -> None:
        self.place, self._room = self._file.line(self._count + 1), ROW_CHARACTERS

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(self._room + 1):
            self._count += 1
            self._room -= len(line)
            if self._room < 0:
                raise row_too_large(
                    self.place, "Close the quote that is open here, or split the row into smaller ones."
                )
            if len(line) > ROW_VALUES and max(map(line.count, DELIMITERS)) > ROW_VALUES:
                raise row_too_large(self.place)
            self._file.refuse_nul(line, self._count)
            yield line.removeprefix("\ufeff")

    def singly(self) -> Iterator[str]:
        for line in self:
            yield line
            self.start_row()


def _head(file: DataFile) -> list[str]:
    head, size = [], 0
    with file.text() as text:
        for line in islice(_Lines(file, text).singly(), _HEAD_LINES):
            head.append(line)
            if (size := size + len(line)) > _HEAD_SIZE:
                break
    return head


def _has_raw_quotes(file: DataFile, header: Header) -> bool:
    """Whether this is a TSV in which quotes are text: every line is a whole row, and some quote breaks CSV's rules.

    One such quote anywhere decides what `"Yes"` means everywhere, so this takes a pass of its own.
    """
    if header.delimiter != "\t" or len(header.names) == 1:
        return False
    breaks_rules = False
    with file.text() as text:
        for line in islice(_Lines(file, text).singly(), header.line - 1, None):
            cells = line.removesuffix("\n").split("\t")
            if line.strip() and (len(cells) < len(header.names) or "".join(cells[len(header.names) :]).strip()):
                return False
            breaks_rules = breaks_rules or ('"' in line and not all(map(_WELL_QUOTED.fullmatch, cells)))
    return breaks_rules


def _records(lines: _Lines, header: Header, has_raw_quotes: bool) -> Iterator[tuple[str, list[str]]]:
    for _ in islice(lines, header.line - 1):
        pass
    lines.start_row()
    quoting: Final = csv.QUOTE_NONE if has_raw_quotes else csv.QUOTE_MINIMAL
    reader = csv.reader(
        lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=header.is_spaced, strict=True
    )
    try:
        for cells in reader:
            yield lines.place, cells
            lines.start_row()
    except csv.Error:
        raise Refusal(f"{lines.place}: a quote in this row isn't closed at the end of its cell. {_QUOTING}") from None
