"""Fitting tokenized rows to a length: text is cut into blocks, and other rows only if the user says so."""

import sys
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from plait.data.store import TokenStoreWriter
from plait.errors import Refusal
from plait.limits import BLOCK_TOKENS

_USUAL = 4096
_PLACES_KEPT = 3


@dataclass(frozen=True)
class LengthLimits:
    given: int | None
    """`data.max_length`."""
    positions: int | None
    """The model's, if it has a limit."""
    overlong: Literal["cut", "drop", "error"]

    @property
    def longest(self) -> int:
        """That a row may be."""
        return self.given or self.positions or sys.maxsize

    @property
    def usual(self) -> int:
        """Of a block of text, and of rows that haven't been read."""
        return self.given or min(self.longest, _USUAL)

    def __str__(self) -> str:
        return f"data.max_length={self.given}" if self.given else f"the model's {self.positions} positions"


class Item(NamedTuple):
    """One of a source's rows."""

    place: str
    rows: list[Any]
    """Each is `[2, length]`: ids and labels."""
    is_document: bool
    note: dict[str, Any] | None


class Fitter:
    """Documents are joined and cut into blocks, of which the last is shorter. Other rows follow `data.overlong`."""

    def __init__(self, lengths: LengthLimits, writer: TokenStoreWriter) -> None:
        self._lengths, self._writer = lengths, writer
        self._rest: list[np.ndarray] = []
        self._rest_length, self._rest_place = 0, ""

    def add(self, item: Item) -> None:
        if item.is_document:
            self._add_document(item)
            return
        limit, counts = self._lengths.longest, self._writer.summary.counts
        lengths = [row.shape[1] for row in item.rows]
        if len(lengths) > 1 and not all(lengths):
            raise Refusal(f"{item.place}: a completion and its prompt are both empty. Fill or remove the row.")
        if max(lengths) + (item.note is not None) > limit:
            counts["overlong"] += 1
            if counts["overlong"] <= _PLACES_KEPT:
                self._writer.summary.too_long[item.place] = max(lengths)
            if self._lengths.overlong == "drop":
                return
            self._check_cut(item, max(lengths))
        counts["equal"] += len(lengths) > 1 and np.array_equal(item.rows[0][:, :limit], item.rows[1][:, :limit])
        self._writer.add(item.rows, limit, item.place)
        if item.note is not None:
            self._writer.add_note(item.place, **item.note)

    def finish(self) -> None:
        if self._rest_length > 1:
            self._writer.add([np.concatenate(self._rest, 1)], self._rest_length, self._rest_place)

    def _add_document(self, item: Item) -> None:
        size, (row,) = self._lengths.usual, item.rows
        if size > max(BLOCK_TOKENS, self._lengths.positions or 0):
            raise Refusal(
                f"{item.place}: text is joined and cut into blocks of {self._lengths}, which is more than the model "
                f"can take. Leave data.max_length out, or set it to {self._lengths.positions or _USUAL} or less."
            )
        self._rest_place = self._rest_place if self._rest_length else item.place
        self._rest.append(row)
        self._rest_length += row.shape[1]
        if self._rest_length >= size:
            *blocks, rest = np.split(np.concatenate(self._rest, 1), range(size, self._rest_length + 1, size), 1)
            for block in blocks:
                self._writer.add([block], size, self._rest_place)
                self._rest_place = item.place
            self._rest, self._rest_length = [rest], rest.shape[1]

    def _check_cut(self, item: Item, length: int) -> None:
        lengths = self._lengths
        if item.note is not None:  # a prompt that is cut would ask something else
            raise Refusal(
                f"{item.place}: the prompt has {length} tokens, which leaves no room for new ones within {lengths}. "
                f"Shorten it, {'raise data.max_length, ' * bool(lengths.given)}or set data.overlong=drop."
            )
        if not lengths.given:
            raise Refusal(
                f"{item.place}: the row has {length} tokens, which is more than {lengths}. To cut such rows, set "
                f"data.max_length={lengths.positions}; to leave them out, set data.overlong=drop."
            )
        if lengths.overlong == "error":
            raise Refusal(
                f"{item.place}: the row has {length} tokens, and data.max_length is {lengths.given}. "
                f"Set data.overlong=cut, data.overlong=drop, or data.max_length={length}."
            )
