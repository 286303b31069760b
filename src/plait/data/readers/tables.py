"""Reads CSV and TSV with the `csv` module, after finding the delimiter and the header. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Final, NamedTuple

from plait.data.readers.files import ColumnTest, Cursor, DataFile, SourceRow, TextStream, row_too_large
from plait.errors import Refusal, list_some
from plait.limits import ROW_CHARACTERS, ROW_VALUES

_DELIMITERS = ",;\t|"
_HEAD_LINES, _HEAD_CHARACTERS, _HEAD_RECORDS = 1000, 2**20, 30  # how far the search for the header goes
_QUOTE_CHARACTERS = 2**22  # how far a stream looks for literal quotes
_QUOTING = 'A cell with a delimiter, a line break or a quote in it must be in quotes, with its own quotes doubled ("").'
_WELL_QUOTED = re.compile(r'[^"]*|"(?:[^"]++|"")*+"')

_Record = tuple[int, list[str]]  # the line on which it starts, and its cells


class _Header(NamedTuple):
    delimiter: str
    names: list[str]  # with "" for a column without a name
    line: int  # of the header, or of the first row where columns are numbered
    skip_initial_space: bool = False


def read_table(
    file: DataFile, default_delimiter: str, is_usable: ColumnTest, numbered: bool, cursor: Cursor | None = None
) -> Iterator[SourceRow]:
    """With `numbered`, the table has no header, and its columns are called "0", "1" and so on."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_CHARACTERS))  # it can only be set for the whole process
    if cursor and cursor.start:
        position, stored, has_literal_quotes = cursor.start
        header = _Header(*stored)
    else:
        with file.open_text(cursor) as text:
            if (found := _find_header(text, default_delimiter, is_usable, numbered)) is None:
                return
        position, header, has_literal_quotes = None, found, _has_literal_quotes(file, found, cursor)
    names, width, refuse = header.names, len(header.names), (cursor or Cursor()).skip
    with file.open_text(cursor) as text:
        if cursor:
            cursor.tell = lambda: [text.tell(text.line), list(header), has_literal_quotes]
        if position:
            text.seek(*position)
        for line, cells in _read_records(text, header, has_literal_quotes, refuse):
            stripped = [cell.strip() for cell in cells]
            if not any(stripped):
                continue
            if len(cells) < width or any(stripped[width:]):
                remedy = "Remove the Markdown fence." if stripped[0] == "```" else f"Mend or remove it. {_QUOTING}"
                count = f"{len(cells)} cells" if len(cells) > 1 else "1 cell"
                refuse(
                    Refusal(f"{text.place(line)}: the row has {count}, where line {header.line} has {width}. {remedy}")
                )
            elif numbered or stripped[:width] != names:  # concatenated files repeat the header
                yield SourceRow(text.place(line), _name_cells(names, cells), text.progress, file=file)


def _name_cells(names: list[str], cells: list[str]) -> dict[str, str]:
    """A column without a name gets the one that pandas would give it, unless it only counts the rows."""
    columns = enumerate(zip(names, cells, strict=False))
    return {name or f"Unnamed: {index}": cell for index, (name, cell) in columns if name or cell.strip(" \t0123456789")}


def _read_line(text: TextStream, row_start: int, room: int) -> str:
    """Read the next line of the row that starts on line `row_start`, and may still grow by `room` characters."""
    line = text.readline(room + 1)
    if len(line) > room:
        remedy = "Close the quote that is open here, or split the row into smaller ones."
        raise row_too_large(text.place(row_start), remedy)
    if len(line) > ROW_VALUES and max(map(line.count, _DELIMITERS)) > ROW_VALUES:
        raise row_too_large(text.place(row_start))
    return line


def _read_lines(text: TextStream) -> Iterator[str]:
    while line := _read_line(text, text.line, ROW_CHARACTERS):
        yield line.removeprefix("\ufeff")


def _read_records(
    text: TextStream, header: _Header, has_literal_quotes: bool, refuse: Callable[[Refusal], None]
) -> Iterator[_Record]:
    for _ in islice(_read_lines(text), max(0, header.line - text.line)):
        pass
    start, room = text.line, ROW_CHARACTERS

    def lines() -> Iterator[str]:
        nonlocal room
        while line := _read_line(text, start, room):
            room -= len(line)
            yield line.removeprefix("\ufeff")

    quoting: Final = csv.QUOTE_NONE if has_literal_quotes else csv.QUOTE_MINIMAL
    reader = csv.reader(
        lines(), delimiter=header.delimiter, quoting=quoting, skipinitialspace=header.skip_initial_space, strict=True
    )
    while True:
        with suppress(csv.Error):
            for cells in reader:
                yield start, cells
                start, room = text.line, ROW_CHARACTERS
            return
        refuse(Refusal(f"{text.place(start)}: a quote in this row isn't closed at the end of its cell. {_QUOTING}"))
        start, room = text.line, ROW_CHARACTERS


def _has_literal_quotes(file: DataFile, header: _Header, cursor: Cursor | None) -> bool:
    """Tell whether this is a TSV in which quotes are text: every line is a whole row, and a quote breaks CSV's rules.

    One such quote anywhere decides what `"Yes"` means everywhere, so this takes a pass of its own. A stream
    can't wait for that, and goes by the file's beginning.
    """
    width, breaks_rules, size = len(header.names), False, 0
    if header.delimiter != "\t" or width == 1:
        return False
    with file.open_text(cursor) as text:
        for line in islice(_read_lines(text), header.line - 1, None):
            if cursor and (size := size + len(line)) > _QUOTE_CHARACTERS:
                break
            cells = line.removesuffix("\n").split("\t")
            if line.strip() and (len(cells) < width or "".join(cells[width:]).strip()):
                return False
            breaks_rules = breaks_rules or ('"' in line and not all(map(_WELL_QUOTED.fullmatch, cells)))
    return breaks_rules


def _find_header(text: TextStream, default_delimiter: str, is_usable: ColumnTest, numbered: bool) -> _Header | None:
    """Parse the first lines with each delimiter. Usable column names decide, or else the most regular parse does.

    `csv.Sniffer` can't do this: it guesses from the frequencies of characters, which prose in the cells misleads.
    """
    lines, size = [], 0
    for line in islice(_read_lines(text), _HEAD_LINES):
        lines.append(line)
        if (size := size + len(line)) > _HEAD_CHARACTERS:
            break
    delimiters = list(dict.fromkeys(default_delimiter + _DELIMITERS))
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', lines[0], re.IGNORECASE)):
        delimiters, lines = [declared[1]], ["\n", *lines[1:]]
    parses = [(delimiter, _parse_head(lines, delimiter)) for delimiter in delimiters]
    if not all(records for _, records in parses):
        return None  # the table is empty
    usable = [(each, found) for each, records in parses if not numbered and (found := _find_usable(records, is_usable))]
    if usable:
        delimiter, (start, cells) = min(usable, key=lambda found: (found[1][0], -len(_non_empty(found[1][1]))))
    else:
        if "\t" in delimiters:
            parses.append(("\t", _parse_head(lines, "\t", quoted=False)))
        delimiter, records = max(parses, key=lambda parse: (_regularity(parse[1]), parse[0] == default_delimiter))
        start, cells = _skip_titles(records, numbered)
        if numbered:
            return _Header(delimiter, [str(number) for number in range(len(cells))], start)
        if not all(map(_looks_like_name, _non_empty(cells))):
            raise _no_header(text.place(start), [cells for line, cells in records if line >= start])
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    name, count = Counter(name.lower() for name in names if name).most_common(1)[0]
    if count > 1:
        raise Refusal(f"{text.place(start)}: {count} columns are named {name[:40]!r}. Give each its own name.")
    return _Header(delimiter, names, start, lines[start - 1].count(delimiter + " ") >= len(names) - 1 > 0)


def _parse_head(lines: list[str], delimiter: str, quoted: bool = True) -> list[_Record]:
    quoting: Final = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True)
    records, start = [], 1
    for cells in reader:
        if _non_empty(cells):
            records.append((start, cells))
        start = reader.line_num + 1
    return records[:_HEAD_RECORDS]


def _non_empty(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells if cell.strip()]


def _find_usable(records: list[_Record], is_usable: ColumnTest) -> _Record | None:
    widest_above = 0
    for line, cells in records:
        names = _non_empty(cells)
        # A row of data may well hold the one word `text`, so a single known name counts only below narrower titles.
        if is_usable(names) and (
            not widest_above
            or (len(names) > widest_above and all(map(_looks_like_name, names)))
            or not any(is_usable([name]) for name in names)
        ):
            return line, cells
        widest_above = max(widest_above, len(names))
    return None


def _most_common_width(records: list[_Record]) -> tuple[int, int]:
    """Return the most frequent number of cells, and how many records have it."""
    return max(Counter(len(cells) for _, cells in records).items(), key=lambda item: item[::-1])


def _regularity(records: list[_Record]) -> float:
    width, count = _most_common_width(records)
    # A delimiter that never occurs gives one column, so that wins only over a ragged parse.
    return count / len(records) if width > 1 else 0.49


def _skip_titles(records: list[_Record], numbered: bool) -> _Record:
    width, _ = _most_common_width(records)
    has_several_columns = 2 * sum(len(_non_empty(cells)) > 1 for _, cells in records) >= len(records)
    for line, cells in records:
        # Without a header, a row of full width may be data with empty cells.
        if not (has_several_columns and len(_non_empty(cells)) == 1 and (len(cells) < width or not numbered)):
            return line, cells
    return records[0]


def _looks_like_name(cell: str) -> bool:
    return len(cell) <= 40 and len(cell.split()) <= 4 and not re.fullmatch(r"[\d\W]+|.*[.?!。]", cell, re.DOTALL)


def _no_header(place: str, rows: list[list[str]]) -> Refusal:
    """The message suggests the columns with the most text."""
    shown = [f"{number}: {cell[:30] + ('...' if cell[30:] else '')!r}" for number, cell in enumerate(rows[0])]
    sizes = {number: sum(len(row[number]) for row in rows if number < len(row)) for number in range(len(rows[0]))}
    longest = sorted(sorted((number for number in sizes if sizes[number]), key=lambda number: -sizes[number])[:2])
    roles = ("prompt", "completion") if len(longest) > 1 else ("text",)
    guess = " ".join(f"data.columns.{role}={number}" for role, number in zip(roles, longest, strict=True))
    return Refusal(
        f"{place}: the table has no header row. Its first cells are {list_some(shown, 8)}. "
        f"Add a header, or name the columns by number, such as {guess}"
    )
