"""Finds the pictures that a data file holds itself, as bytes or in base64, and notes where in the file they lie."""

import base64
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from plait.data.readers.files import DataFile, FileSpan, SourceRow
from plait.data.readers.json_rows import BASE64_MARK, parse_json

_BARE_STARTS = ("/9j/", "iVBORw0KGg", "UklGR", "R0lGOD", "SUkqA", "TU0AK")  # of JPEG, PNG, WebP, GIF and TIFF
_STARTS = ("data:", *_BARE_STARTS)
_FIRST_CHARACTERS = frozenset(start[0] for start in (*_STARTS, "[", "{"))
_BASE64 = re.compile(rf"data:[^,]{{0,200}}{BASE64_MARK}|(?=({'|'.join(_BARE_STARTS)})[A-Za-z0-9+/]{{32}})")
_SHORTEST = 25
"""No picture has fewer bytes, but ids do."""
_SEARCH_STEP = 2**16
_NUMBER = int | float

_Keys = tuple[str, ...]
"""The keys that lead to a value in a row, without the indices in lists."""


def digest_of(encoded: bytes) -> str:
    return hashlib.sha256(encoded).hexdigest()[:32]


def encoded_picture(value: bytes | str) -> bytes | None:
    """Return the picture's file that a value holds, or `None` for a text that is no base64."""
    head = value[:256] if isinstance(value, str) else value[:256].decode("latin-1")
    if start := _BASE64.match(head):
        with suppress(ValueError):
            payload = value[start.end() :]
            return base64.b64decode((payload.encode() if isinstance(payload, str) else payload) + b"==", b"-_")
    return value if isinstance(value, bytes) else None


def pictures_in(value: Any) -> Iterator[bytes]:
    """Yield all that may be a picture in a row, or in a part of one."""
    return filter(None, (encoded_picture(own) for _, own in _candidates({"": value}, (), [])))


def with_embedded(file: DataFile | None, rows: Iterable[SourceRow], may_search: bool) -> Iterator[SourceRow]:
    """Fill in `embedded`. This comes before `data.transform`, which may move the pictures about in a row."""
    finder = _Finder(file) if file and may_search else None
    for row in rows:
        if not (candidates := _candidates(row.fields, (), [])):
            yield row
            continue
        embedded = {
            digest_of(encoded): finder.find(keys, value) if finder else None
            for keys, value in candidates
            if (encoded := encoded_picture(value))
        }
        yield replace(row, embedded=embedded)


def _candidates(mapping: dict[str, Any], keys: _Keys, found: list[tuple[_Keys, Any]]) -> list[tuple[_Keys, Any]]:
    """Every row of text passes through here, so the usual values are dealt with first."""
    for key, value in mapping.items():
        if isinstance(value, str):
            if value[:1] not in _FIRST_CHARACTERS:
                continue
            if value.startswith(_STARTS):
                found.append(((*keys, key), value))
            elif value[0] in "[{" and BASE64_MARK in value:  # a table's cell holds messages as JSON
                with suppress(ValueError):
                    _candidates({key: parse_json(value)}, keys, found)
        elif isinstance(value, list):
            inner = (*keys, key)
            for member in () if value and isinstance(value[0], _NUMBER) else value:
                if isinstance(member, dict):
                    _candidates(member, inner, found)
                else:
                    _candidates({key: member}, keys, found)
        elif isinstance(value, dict):
            _candidates(value, (*keys, key), found)
        elif isinstance(value, bytes) and len(value) >= _SHORTEST:
            found.append(((*keys, key), value))
    return found


class _Finder:
    """Searches a file's own bytes for the values of its rows. JSON, tables and Arrow mostly store them as they are.

    The values under the same keys come in the order of their rows, so each search goes on where the last one ended.
    """

    def __init__(self, file: DataFile) -> None:
        self._file, self._has_failed = file, False
        self._positions: dict[_Keys, int] = {}

    def find(self, keys: _Keys, value: bytes | str) -> FileSpan | None:
        if self._has_failed:  # values are escaped or compressed here, and each search would read the file to its end
            return None
        wanted = value if isinstance(value, bytes) else value.encode(errors="replace")
        start, step = self._positions.get(keys, 0), max(_SEARCH_STEP, len(wanted))
        with self._file.open_binary() as raw:
            while len(window := os.pread(raw.fileno(), len(wanted) + step, start)) >= len(wanted):
                if (index := window.find(wanted)) >= 0:
                    self._positions[keys] = start + index + len(wanted)
                    return start + index, len(wanted)
                start += step
        self._has_failed = True
        return None
