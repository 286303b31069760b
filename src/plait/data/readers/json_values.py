"""Decoding JSON within the limits on a row, and with its numbers as they were typed."""

import json
from typing import Any

from plait.limits import DEPTH, ROW_VALUES

PIECE = 2**18
_OTHER_BYTES = bytes(set(range(256)) - set(b'"[]{},'))


class Number(float):
    """One that Python would write otherwise than its file does, such as 2.50."""

    __slots__ = ("typed",)
    typed: str


def number_typed_as(typed: str, value: float | None = None) -> float:
    if repr(value := float(typed) if value is None else value) == typed:
        return value
    number = Number(value)
    number.typed = typed
    return number


decoder = json.JSONDecoder(parse_float=number_typed_as)


def parse_json(text: str) -> Any:
    """Of JSON that lies as text in a row. Raises `ValueError`."""
    if len(text) > ROW_VALUES:
        extent = ValueScanner()
        any(extent.ends_in(text[start : start + PIECE]) for start in range(0, len(text), PIECE))
        if extent.values > ROW_VALUES:
            raise ValueError(f"it has more than {ROW_VALUES:,} values")
    try:
        value = decoder.decode(text)
        if text.count("[") + text.count("{") <= DEPTH or not is_too_deep(value):
            return value
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {DEPTH} levels deep")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEPTH + 1):
        nested = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if not nested:
            return False
        level = [member for members in nested for member in members]
    return True


class ValueScanner:
    """Finds a long value's end piece by piece. Decoding it would take 20 times its size, before it could be refused."""

    def __init__(self) -> None:
        self.values = 0
        self._depth, self._is_quoted, self._escape = 0, False, b""

    def ends_in(self, piece: str) -> bool:
        import numpy as np

        plain = (self._escape + piece.encode("ascii", "replace")).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" * plain.endswith(b"\\")
        if not len(marks := np.frombuffer(plain.translate(None, _OTHER_BYTES), np.uint8)):
            return False
        is_quoted = np.logical_xor.accumulate(marks == ord('"')) ^ self._is_quoted
        opens, closes, commas = (((marks == one) | (marks == two)) & ~is_quoted for one, two in (b"[{", b"]}", b",,"))
        depths = self._depth + np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
        ends = np.flatnonzero((depths <= 0) & ~is_quoted)
        self.values += int(np.count_nonzero((opens | commas)[: ends[0] if len(ends) else None]))
        self._depth, self._is_quoted = int(depths[-1]), bool(is_quoted[-1])
        return bool(len(ends))
