"""Reads JSON rows: objects one after another, in arrays, or in a wrapper such as {"data": [...]}.

The `json` module decodes every value. This module only steps through the array or wrapper around the rows, so that
a file of any size is streamed, and holds each row to the limits.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from plait.data.readers.files import (
    ColumnTest,
    Cursor,
    DataFile,
    RowTooLarge,
    SourceRow,
    TextStream,
    pictures_too_large,
    row_too_large,
)
from plait.data.readers.listing import SplitRequest
from plait.errors import Refusal, Undecided, list_some
from plait.limits import DEPTH, ROW_CHARACTERS, ROW_IMAGE_BYTES, ROW_VALUES

BASE64_MARK = ";base64,"
_BASE64_RUN = re.compile(rf"{BASE64_MARK}[\w+/=\\-]*", re.ASCII)

_CHUNK = 2**18
_LONGEST_TOKEN = 32  # an error this near the buffer's end may only mean that a number or an escape is cut off
# Concatenated files leave byte-order marks between values. Commas carry no meaning there, so they are skipped too.
_GAP = re.compile(r"[ \t\n,\ufeff\x1a]*")
_GAP_IN_SPAN = re.compile(r"[ \t\n,\ufeff\x1a[\]]*")  # an array may begin or end in another span
_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "instances")
_TYPE_NAMES = {str: "string", list: "list", bool: "boolean", type(None): "null"}
_MOST_SKIPPED = 50_000  # values of an oversized object, before it shows itself to be a wrapper
_NOT_STRUCTURAL = bytes(set(range(256)) - set(b'"[]{},'))


def read_json(
    file: DataFile, is_usable: ColumnTest, split: SplitRequest, cursor: Cursor | None = None
) -> Iterator[SourceRow]:
    start, is_span, keys = cursor and cursor.start, bool(cursor and cursor.span), None
    if not (start or is_span):
        keys = _find_wrapper_keys(file, is_usable, split, cursor)
    with file.open_text(cursor) as text:
        stream = _JsonStream(text, _GAP_IN_SPAN if is_span else _GAP)
        if cursor:
            cursor.tell = lambda: [*stream.tell(), keys]
        if start:
            position, opening, keys = start
            stream.seek(position, opening)
        if stream.peek() and keys is not None:
            yield from _unwrap(stream, keys, is_usable, split, is_resumed=bool(start))
        keys = None
        while first := stream.peek():
            stream.opening = "[" * (first == "[")
            try:
                for place, item in stream.items():
                    yield stream.to_row(place, item)
            except Refusal as refusal:
                if not cursor or first == "[":
                    raise
                cursor.skip(refusal)
                stream.skip_to(cursor.row_start)


def read_json_values(file: DataFile) -> Iterator[Any]:
    """Yield all that a file holds, in pieces no larger than its rows, without having to tell what the rows are."""
    with file.open_text() as text:
        stream = _JsonStream(text)
        while start := stream.peek():
            for _ in stream.members("}") if start == "{" else [None]:
                if start == "{":
                    stream.key()
                    stream.peek()
                yield from (item for _, item in stream.items())


def _find_wrapper_keys(
    file: DataFile, is_usable: ColumnTest, split: SplitRequest, cursor: Cursor | None
) -> list[str] | None:
    """Return the keys that hold the rows, `None` if the file is no wrapper, or `[]` if it is too large to tell."""
    with file.open_text(cursor) as text:
        stream = _JsonStream(text)
        if stream.peek() != "{":
            return None
        place = stream.place
        try:
            first = stream.value(check_depth=False)
        except RowTooLarge:
            return []
        except Refusal:
            return None  # reading the rows meets it again
        if stream.peek():
            return None
    lists = [key for key, value in first.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if splits := [key for key in lists if split.is_split_name(key)]:
        return [split.choose(file.name, splits)] if len(lists) > 1 or split.name else splits
    if first and all(isinstance(value, dict) and "0" in value for value in first.values()):
        raise Refusal(f'{place}: this table is stored by columns. Save it with to_json(orient="records").')
    usable = [key for key in lists if is_usable(list(first[key][0]))]
    if is_usable(list(first)):
        return [key for key in usable if key in _WRAPPER_KEYS] or None
    return usable or [key for key in lists if key in _WRAPPER_KEYS or len(lists) == 1] or None


def _unwrap(
    stream: "_JsonStream", keys: list[str], is_usable: ColumnTest, split: SplitRequest, is_resumed: bool
) -> Iterator[SourceRow]:
    """Yield the rows under `keys`. Without keys, each list is judged by its name and first item as it comes."""
    start, has_rows, skipped = stream.place, is_resumed, 0
    remedy = f"If it is a wrapper, put its rows under one of the keys {list_some(_WRAPPER_KEYS, 6)}."
    for _ in stream.members("}"):
        key = stream.key()
        is_list, is_split, holds_rows = stream.peek() == "[", split.is_split_name(key), is_resumed
        stream.opening, is_resumed = f"{{{json.dumps(key)}:[", False
        for index, (place, item) in enumerate(stream.items()):
            if is_list and index == 0 and not holds_rows:
                looks_usable = isinstance(item, dict) and not is_split and is_usable(list(item))
                if keys:
                    holds_rows = key in keys
                    is_doubtful = looks_usable and not holds_rows and split.word_in(key) in (None, keys[0])
                    if is_doubtful and keys[0] in split.candidates and not split.name:
                        raise _rows_left_out(place, key, keys[0], split)
                elif key in split.candidates:
                    holds_rows = True
                    keys.append(key)  # one split is enough
                elif looks_usable or (isinstance(item, dict) and key in _WRAPPER_KEYS):
                    holds_rows = True
                elif not has_rows and is_usable([key]):  # a column such as `messages`, so the object is one row
                    raise row_too_large(start)
            if holds_rows:
                has_rows = True
                yield stream.to_row(place, item)
            elif not (has_rows or keys or is_split) and (skipped := skipped + 1) > _MOST_SKIPPED:
                raise row_too_large(start, remedy)
    if not has_rows:
        raise row_too_large(start, remedy)


def _rows_left_out(place: str, key: str, chosen: str, split: SplitRequest) -> Undecided:
    return Undecided(
        f"{place}: the rows under {key[:40]!r} would be left out, beside those under {chosen!r}. Put them "
        f"into one list, or choose with the source's `split`, as in '{split.key}={{path: FILE, split: {chosen}}}'.",
        {"split": chosen},
    )


class _JsonStream:
    """A position in a stream of JSON. It buffers a chunk ahead, and more only for a value that is longer."""

    def __init__(self, text: TextStream, gap: re.Pattern[str] = _GAP) -> None:
        self._text, self._buffer, self._index, self._line, self._progress = text, "", 0, 1, 0.0
        self._has_begun = False  # whether anything has been read as JSON
        self._gap = gap
        self.opening = ""  # JSON that opens the array or wrapper which the position is in

    def tell(self) -> tuple[list[int], str]:
        return self._text.tell(self._line, len(self._buffer) - self._index), self.opening

    def seek(self, position: list[int], opening: str) -> None:
        self._text.seek(*position)
        self._buffer, self._line, self._has_begun = opening, self._text.line, True

    def skip_to(self, row_start: str) -> None:
        """Move past what is left of a bad row."""
        while (found := self._buffer.find(row_start, self._index)) < 0:
            self._move_to(max(self._index, len(self._buffer) - len(row_start)))
            self._buffer, self._index = self._buffer[self._index :] + (more := self._text.read(_CHUNK)), 0
            if not more:
                found = len(self._buffer)
                break
        self._move_to(found)

    @property
    def place(self) -> str:
        return self._text.place(self._line)

    def peek(self) -> str:
        """Move to the start of the next token, and return its first character, or "" at the end of the file."""
        while True:
            self._move_to(self._gap.match(self._buffer, self._index).end())  # type: ignore[union-attr]
            if len(self._buffer) - self._index >= _CHUNK or not (more := self._text.read(_CHUNK)):
                return self._buffer[self._index : self._index + 1]
            self._buffer, self._index, self._progress = self._buffer[self._index :] + more, 0, self._text.progress

    def members(self, closer: str) -> Iterator[None]:
        """Enter an array or an object, and stop before each member, which the caller must consume."""
        place, self._has_begun = self.place, True
        self._index += 1
        while (start := self.peek()) != closer:
            if not start:
                raise Refusal(f"{place}: the file ends before the `{closer}` that closes this. Is it cut short?")
            yield
        self._index += 1

    def items(self) -> Iterator[tuple[str, Any]]:
        """Yield each item of the next value with its place, or the value itself if it is no array."""
        if self._buffer.startswith("[", self._index):
            for _ in self.members("]"):
                yield self.place, self.value()
        else:
            yield self.place, self.value()

    def key(self) -> str:
        key = self.value()
        if not isinstance(key, str) or self.peek() != ":":
            raise Refusal(f"{self.place}: not JSON (expecting a key and a colon). Mend this line.")
        self._index += 1
        return key

    def to_row(self, place: str, value: Any) -> SourceRow:
        if not isinstance(value, dict):
            kind = _TYPE_NAMES.get(type(value), "number")
            raise Refusal(f'{place}: a JSON {kind}. Each row must be an object, as {{"text": "..."}} is.')
        return SourceRow(place, value, self._progress, file=self._text.file)

    def value(self, check_depth: bool = True) -> Any:
        """Decode the value that `peek` has found, and move past it."""
        try:
            value, end = self._decode()
            if check_depth and _is_too_deep(value, self._buffer, self._index, end):
                raise RecursionError
        except json.JSONDecodeError as error:
            raise self._not_json(error) from None
        except RecursionError:
            problem = f"the row is nested more than {DEPTH} levels deep. Flatten or remove it."
            raise Refusal(f"{self.place}: {problem}") from None
        except Refusal:
            raise
        except ValueError:
            raise Refusal(f"{self.place}: a number has thousands of digits. Put it in quotes.") from None
        if (size := end - self._index) > ROW_CHARACTERS:
            pictures = sum(run.end() - run.start() for run in _BASE64_RUN.finditer(self._buffer, self._index, end))
            if size - min(pictures, ROW_IMAGE_BYTES) > ROW_CHARACTERS:
                raise (pictures_too_large if pictures else row_too_large)(self.place)
        self._move_to(end)
        self._has_begun = True
        return value

    def _decode(self) -> tuple[Any, int]:
        try:
            return _DECODER.raw_decode(self._buffer, self._index)
        except json.JSONDecodeError as error:
            if error.pos < len(self._buffer) - _LONGEST_TOKEN and not error.msg.startswith("Unterminated"):
                raise
        # The value runs past the buffer. Measure it first, since decoding takes up to 20 times its size in memory.
        scanner, chunks, has_pictures = ValueScanner(), [self._buffer[self._index :]], False
        while not scanner.ends_in(chunks[-1]) and chunks[-1] and scanner.values <= ROW_VALUES:
            has_pictures = has_pictures or BASE64_MARK in "".join(chunks[-2:])
            if sum(map(len, chunks)) > ROW_CHARACTERS + has_pictures * ROW_IMAGE_BYTES:
                raise (pictures_too_large if has_pictures else row_too_large)(self.place)
            chunks.append(self._text.read(_CHUNK))
        if scanner.values > ROW_VALUES:
            raise row_too_large(self.place)
        self._buffer, self._index, self._progress = "".join(chunks), 0, self._text.progress
        return _DECODER.raw_decode(self._buffer)

    def _move_to(self, index: int) -> None:
        self._line += self._buffer.count("\n", self._index, index)
        self._index = index

    def _not_json(self, error: json.JSONDecodeError) -> Refusal:
        line = self._line + self._buffer.count("\n", self._index, error.pos)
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
        elif self._buffer[self._index : error.pos + 1].rstrip("]} \t\n").endswith(",") and found[:1] in ",]}":
            remedy = "Remove the comma before the closing bracket."
        elif error.pos == self._index and not self._has_begun:
            remedy = "A table's name must end in .csv or .tsv, and a plain text's in .txt."
        where = (f" at {found!r}" if found else "") + (
            f" on {self._text.name_line(line)}" if found and line != self._line else ""
        )
        return Refusal(f"{self.place}: not JSON ({cause}{where}). {remedy}")


class ValueScanner:
    """Finds the end of a long JSON value and counts its members, chunk by chunk, without decoding it."""

    def __init__(self) -> None:
        self.values = 0
        self._depth, self._is_quoted, self._escape = 0, False, b""

    def ends_in(self, chunk: str) -> bool:
        import numpy as np

        plain = (self._escape + chunk.encode("ascii", "replace")).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if plain.endswith(b"\\") else b""
        if not len(signs := np.frombuffer(plain.translate(None, _NOT_STRUCTURAL), np.uint8)):
            return False
        is_quoted = np.logical_xor.accumulate(signs == ord('"')) ^ self._is_quoted
        opens, closes, commas = (((signs == one) | (signs == two)) & ~is_quoted for one, two in (b"[{", b"]}", b",,"))
        depths = self._depth + np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
        ends = np.flatnonzero((depths <= 0) & ~is_quoted)
        self.values += int(np.count_nonzero((opens | commas)[: ends[0] if len(ends) else None]))
        self._depth, self._is_quoted = int(depths[-1]), bool(is_quoted[-1])
        return bool(len(ends))


class FloatLiteral(float):
    """A float that remembers its spelling, where Python would print it differently, as with 2.50."""

    __slots__ = ("literal",)
    literal: str


def parse_float(literal: str, value: float | None = None) -> float:
    if repr(value := float(literal) if value is None else value) == literal:
        return value
    number = FloatLiteral(value)
    number.literal = literal
    return number


_DECODER = json.JSONDecoder(parse_float=parse_float)


def parse_json(text: str) -> Any:
    """Decode JSON that a row holds as text, within the limits on a row. Raises `ValueError`."""
    if len(text) > ROW_VALUES:
        scanner = ValueScanner()
        any(scanner.ends_in(text[start : start + _CHUNK]) for start in range(0, len(text), _CHUNK))
        if scanner.values > ROW_VALUES:
            raise ValueError(f"it has more than {ROW_VALUES:,} values")
    try:
        if not _is_too_deep(value := _DECODER.decode(text), text, 0, len(text)):
            return value
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {DEPTH} levels deep")


def _is_too_deep(value: Any, text: str, start: int, end: int) -> bool:
    """`value` was decoded from `text[start:end]`, whose few brackets usually spare the walk through it."""
    if text.count("[", start, end) + text.count("{", start, end) <= DEPTH:
        return False
    level = [value]
    for _ in range(DEPTH + 1):
        nested = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if not nested:
            return False
        level = [member for members in nested for member in members]
    return True
