"""Finding a table's delimiter and header in its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Final

from plait.data.readers.files import DataFile, Knows, SourceRow, TextStream, row_too_large
from plait.errors import Refusal, list_some
from plait.limits import ROW_CHARACTERS, ROW_VALUES

DELIMITERS = ",;\t|"
_RECORDS_SEARCHED = 30
_Record = tuple[int, list[str]]  # the line on which it starts, and its cells


@dataclass(frozen=True)
class Header:
    delimiter: str
    names: list[str]  # empty for a column without a name
    line: int  # of the header, or of the first row where columns are numbered
    is_spaced: bool = False  # typed with a space after each delimiter


def find_header(file: DataFile, lines: list[str], usual: str, knows: Knows, numbered: bool) -> Header | None:
    """None for a table with nothing in it. `usual` is the delimiter that the file's name suggests."""
    delimiters = list(dict.fromkeys(usual + DELIMITERS))
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', lines[0], re.IGNORECASE)):
        delimiters, lines = [declared[1]], ["\n", *lines[1:]]
    readings = [(delimiter, _first_records(lines, delimiter)) for delimiter in delimiters]
    if not all(records for _, records in readings):
        return None
    known = [] if numbered else [(each, found) for each, records in readings if (found := _known(records, knows))]
    if known:
        delimiter, (line, cells) = min(known, key=lambda found: (found[1][0], -len(_filled(found[1][1]))))
        return _named(file, delimiter, line, cells, lines)
    if "\t" in delimiters:
        readings.append(("\t", _first_records(lines, "\t", quoted=False)))
    delimiter, records = max(readings, key=lambda reading: _regularity(reading[1], reading[0] == usual))
    line, cells = _below_titles(records, numbered)
    if numbered:
        return Header(delimiter, [str(number) for number in range(len(cells))], line)
    if not all(map(_looks_like_name, _filled(cells))):
        raise _no_header(file.line(line), cells, [cells for start, cells in records if start >= line])
    return _named(file, delimiter, line, cells, lines)


def _first_records(lines: list[str], delimiter: str, quoted: bool = True) -> list[_Record]:
    quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True)
    records, start = [], 1
    for cells in reader:
        if _filled(cells):
            records.append((start, cells))
        start = reader.line_num + 1
    return records[:_RECORDS_SEARCHED]


def _filled(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _known(records: list[_Record], knows: Knows) -> _Record | None:
    widest_above = 0
    for line, cells in records:
        names = _filled(cells)
        # A row of data may well hold the one word `text`, so one known name counts only below narrower titles.
        if knows(names) and (
            not widest_above
            or (len(names) > widest_above and all(map(_looks_like_name, names)))
            or not any(knows([name]) for name in names)
        ):
            return line, cells
        widest_above = max(widest_above, len(names))
    return None


def _usual_width(records: list[_Record]) -> tuple[int, int]:
    """The most frequent number of cells, and how many records have it."""
    counts = Counter(len(cells) for _, cells in records)
    return max(counts.items(), key=lambda item: item[::-1])


def _regularity(records: list[_Record], is_usual: bool) -> tuple[float, bool]:
    width, count = _usual_width(records)
    # Any delimiter that never occurs gives one column, so that wins only over a ragged reading.
    return count / len(records) if width > 1 else 0.49, is_usual


def _below_titles(records: list[_Record], numbered: bool) -> _Record:
    width, _ = _usual_width(records)
    has_several = 2 * sum(len(_filled(cells)) > 1 for _, cells in records) >= len(records)
    for line, cells in records:
        # Without a header, a row of full width may be data with empty cells.
        if not (has_several and len(_filled(cells)) == 1 and (len(cells) < width or not numbered)):
            return line, cells
    return records[0]


def _looks_like_name(cell: str) -> bool:
    return len(cell) <= 40 and len(cell.split()) <= 4 and not re.fullmatch(r"[\d\W]+|.*[.?!。]", cell, re.DOTALL)


def _named(file: DataFile, delimiter: str, line: int, cells: list[str], lines: list[str]) -> Header:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    name, count = Counter(name.lower() for name in names if name).most_common(1)[0]
    if count > 1:
        raise Refusal(f"{file.line(line)}: {count} columns are named {name[:40]!r}. Give each its own name.")
    return Header(delimiter, names, line, lines[line - 1].count(delimiter + " ") >= len(names) - 1 > 0)


def _no_header(place: str, first: list[str], rows: list[list[str]]) -> Refusal:
    shown = [f"{number}: {cell[:30] + '...' * (len(cell) > 30)!r}" for number, cell in enumerate(first)]
    sizes = {number: sum(len(row[number]) for row in rows if number < len(row)) for number in range(len(first))}
    longest = sorted(sorted((number for number in sizes if sizes[number]), key=lambda number: -sizes[number])[:2])
    roles = ("prompt", "completion") if len(longest) > 1 else ("text",)
    guess = " ".join(f"data.columns.{role}={number}" for role, number in zip(roles, longest, strict=True))
    return Refusal(
        f"{place}: the table has no header row. Its first cells are {list_some(shown, 8)}. "
        f"Add a header, or name the columns by number, such as {guess}"
    )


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
