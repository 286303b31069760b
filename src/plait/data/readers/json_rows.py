"""Rows from JSON: objects one after another, in arrays, or in a wrapper such as {"data": [...]}."""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from plait.data.readers.files import DataFile, Knows, SourceRow, TextStream, row_too_large
from plait.data.readers.json_values import PIECE, ValueScanner, decoder, is_too_deep
from plait.data.readers.listing import SplitRequest
from plait.errors import Refusal, Undecided, list_some
from plait.limits import DEPTH, ROW_CHARACTERS, ROW_VALUES

_CHUNK = 2**18
_LONGEST_TOKEN = 32  # a number, constant or escape that stops this near the buffer's end may just be cut off
# Concatenated files leave byte-order marks between values. Commas say nothing there, so none is missing or too many.
_GAP = re.compile(r"[ \t\n,\ufeff\x1a]*")
_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "instances")
_KINDS = {str: "string", list: "list", bool: "boolean", type(None): "null"}
_MOST_BEFORE_ROWS = 50_000  # values of an object that is too large for a row, before it shows itself to be a wrapper
_TOO_LARGE = object()


def json_rows(file: DataFile, knows: Knows, split: SplitRequest) -> Iterator[SourceRow]:
    with file.text() as text:
        cursor = _Cursor(file, text)
        if cursor.peek() == "{" and (keys := _wrapper_keys(cursor, knows, split)) is not None:
            yield from _unwrapped(cursor, keys, knows, split)
        while start := cursor.peek():
            if start == "[":
                yield from (cursor.row() for _ in cursor.members("]"))
            else:
                yield cursor.row()


def _wrapper_keys(cursor: "_Cursor", knows: Knows, split: SplitRequest) -> list[str] | None:
    """The keys under which the first object holds rows: none if it is too large to tell, None if it is a row itself."""
    first, end = cursor.look()
    if first is _TOO_LARGE:
        return []
    if not cursor.ends_at(end):
        return None
    lists = [key for key, value in first.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if splits := [key for key in lists if split.word_in(key) == key]:
        return [split.among(cursor.file.name, splits)] if len(lists) > 1 or split.name else splits
    if first and all(isinstance(value, dict) and "0" in value for value in first.values()):
        raise Refusal(f'{cursor.place}: this table is stored by columns. Save it with to_json(orient="records").')
    if knows(list(first)):
        return [key for key in lists if key in _WRAPPER_KEYS and knows(list(first[key][0]))] or None
    known = [key for key in lists if knows(list(first[key][0]))]
    return known or [key for key in lists if key in _WRAPPER_KEYS or len(lists) == 1] or None


def _unwrapped(cursor: "_Cursor", keys: list[str], knows: Knows, split: SplitRequest) -> Iterator[SourceRow]:
    place, is_wrapper, passed = cursor.place, False, count()
    remedy = f"If it is a wrapper, put its rows under one of the keys {list_some(_WRAPPER_KEYS, 6)}."

    def pass_over(key: str) -> None:
        if not (is_wrapper or keys or split.word_in(key) == key) and next(passed) > _MOST_BEFORE_ROWS:
            raise row_too_large(place, remedy)
        cursor.value()

    for _ in cursor.members("}"):
        key = cursor.key()
        if cursor.peek() != "[":
            pass_over(key)
            continue
        holds_rows = None
        for _ in cursor.members("]"):
            if holds_rows is None:
                holds_rows = key in keys if keys else _holds_rows(key, cursor.look()[0], knows, split)
                if holds_rows and not keys and key in split.wanted:
                    keys = [key]  # one split is enough
                if not (holds_rows or is_wrapper or keys) and knows([key]):
                    raise row_too_large(place)
                if not holds_rows and keys and keys[0] in split.wanted and not split.name:
                    _check_other_list(cursor, key, keys[0], knows, split)
            if holds_rows:
                is_wrapper = True
                yield cursor.row()
            else:
                pass_over(key)
    if not is_wrapper:
        raise row_too_large(place, remedy)


def _check_other_list(cursor: "_Cursor", key: str, chosen: str, knows: Knows, split: SplitRequest) -> None:
    if split.word_in(key) is None and isinstance(first := cursor.look()[0], dict) and knows(list(first)):
        raise Undecided(
            f"{cursor.place}: the rows under {key[:40]!r} would be left out, beside those under {chosen!r}. Put them "
            f"into one list, or choose with the source's `split`, as in '{split.key}={{path: FILE, split: {chosen}}}'.",
            {"split": chosen},
        )


def _holds_rows(key: str, first: Any, knows: Knows, split: SplitRequest) -> bool:
    if split.word_in(key) == key:
        return key in split.wanted
    return isinstance(first, dict) and (key in _WRAPPER_KEYS or knows(list(first)))


class _Cursor:
    """A position in a stream of JSON, which holds little more than the next value in memory."""

    def __init__(self, file: DataFile, text: TextStream) -> None:
        self.file, self._text = file, text
        self._buffer, self._at, self._line, self._share = "", 0, 1, 0.0

    @property
    def place(self) -> str:
        return self.file.line(self._line)

    def peek(self) -> str:
        """Move to the next character that says something. There is none at the end of the file."""
        while True:
            self._move(self._after_gap(self._at))
            if self._at < len(self._buffer) or not self._read_on():
                return self._buffer[self._at : self._at + 1]

    def members(self, closer: str) -> Iterator[None]:
        """Enter an array or an object, and stop before each member, which the caller must take."""
        place = self.place
        self._at += 1
        while (start := self.peek()) != closer:
            if not start:
                raise Refusal(f"{place}: the file ends before the `{closer}` that closes this. Is it cut short?")
            yield
        self._at += 1

    def key(self) -> str:
        key = self.value()
        if not isinstance(key, str) or self.peek() != ":":
            raise Refusal(f"{self.place}: not JSON (expecting a key and a colon). Mend this line.")
        self._at += 1
        return key

    def row(self) -> SourceRow:
        place, fields = self.place, self.value()
        if not isinstance(fields, dict):
            kind = _KINDS.get(type(fields), "number")
            raise Refusal(f'{place}: a JSON {kind}. Each row must be an object, as {{"text": "..."}} is.')
        return SourceRow(place, fields, self._share)

    def value(self) -> Any:
        value, size = self.look()
        if value is _TOO_LARGE:
            raise row_too_large(self.place)
        span = (self._at, self._at + size)
        if self._buffer.count("[", *span) + self._buffer.count("{", *span) > DEPTH and is_too_deep(value):
            raise self._too_deep()
        self._move(span[1])
        return value

    def look(self) -> tuple[Any, int]:
        """The next value and its size, without moving past it."""
        is_measured = False
        while True:
            near_end = len(self._buffer) - _LONGEST_TOKEN
            try:
                value, end = decoder.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                is_cut_off = error.pos >= near_end or error.msg.startswith("Unterminated")
                if is_cut_off and near_end - self._at > ROW_CHARACTERS:
                    return _TOO_LARGE, 0
                if is_cut_off and near_end - self._at > PIECE and not is_measured:
                    if not (is_measured := self._is_within_limits()):
                        return _TOO_LARGE, 0
                elif not (is_cut_off and self._read_on()):
                    raise self._not_json(error) from None
            except RecursionError:
                raise self._too_deep() from None
            except ValueError:
                raise Refusal(f"{self.place}: a number has thousands of digits. Put it in quotes.") from None
            else:
                size = end - self._at
                if size > ROW_CHARACTERS or (size > ROW_VALUES and not (is_measured or self._is_within_limits())):
                    return _TOO_LARGE, 0
                if end < near_end or not self._read_on():
                    return value, size

    def _is_within_limits(self) -> bool:
        """Read on to the end of the next value, or of the file, without decoding it."""
        extent, size = ValueScanner(), 0
        while size <= ROW_CHARACTERS and extent.values <= ROW_VALUES:
            piece = self._buffer[self._at + size : self._at + size + PIECE]
            if extent.ends_in(piece) if piece else not self._read_on():
                return extent.values <= ROW_VALUES
            size += len(piece)
        return False

    def ends_at(self, size: int) -> bool:
        """Whether nothing follows the next `size` characters."""
        while self._after_gap(self._at + size) == len(self._buffer):
            if len(self._buffer) > 2 * ROW_CHARACTERS or not self._read_on():
                return True
        return False

    def _after_gap(self, start: int) -> int:
        return _GAP.match(self._buffer, start).end()  # type: ignore[union-attr]

    def _move(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_on(self) -> bool:
        # Doubling keeps the time linear, though a long value is decoded anew after each read.
        held = len(self._buffer) - self._at
        more = self._text.read(max(_CHUNK, min(held, ROW_CHARACTERS - held)))
        if more:
            self._buffer, self._at, self._share = self._buffer[self._at :] + more, 0, self._text.share()
        return bool(more)

    def _too_deep(self) -> Refusal:
        return Refusal(f"{self.place}: the row is nested more than {DEPTH} levels deep. Flatten or remove it.")

    def _not_json(self, error: json.JSONDecodeError) -> Refusal:
        line = self._line + self._buffer.count("\n", self._at, error.pos)
        found = self._buffer[error.pos : error.pos + 30].partition("\n")[0]
        cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
        remedy = "Mend or remove this row."
        if error.msg.startswith("Unterminated") or not self._buffer[error.pos :].strip():
            cause, remedy = "the file ends within this row", "Is it cut short? " + remedy
        elif error.msg.startswith("Invalid control"):
            cause = "a string isn't closed, or holds a raw line break or control character"
        elif found.startswith(("'", "None", "True", "False")):
            remedy = "This looks like Python's own notation: write the rows with json.dumps."
        elif found.startswith(("//", "/*", "#", "```")):
            remedy = "JSON has no comments or Markdown fences: remove them."
        elif self._buffer[self._at : error.pos + 1].rstrip("]} \t\n").endswith(",") and found[:1] in ",]}":
            remedy = "Remove the comma before the closing bracket."
        elif error.pos == 0 and self._line == 1:
            remedy = "A table's name must end in .csv or .tsv, and a plain text's in .txt."
        where = (f" at {found!r}" if found else "") + (f" on line {line}" if found and line != self._line else "")
        return Refusal(f"{self.place}: not JSON ({cause}{where}). {remedy}")
