"""Reads a source in windows, which are its shuffle buffer.

A window follows from where the reading stood before it. So a checkpoint keeps that position in place of the rows, and
a resumed run reads one window again.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from itertools import accumulate, islice
from typing import Any, NamedTuple

from plait import seeds
from plait.data.dataset import shuffled
from plait.data.readers.files import Cursor, SourceRow
from plait.data.streaming.shards import Piece, Shards
from plait.errors import Refusal

WINDOW_SIZE, WINDOW_SIZE_IN_ORDER, TURN_SIZE = 2**24, 2**20, 2**18
"""These are in the units of `_size_of`. Like the next two, they decide the order of the rows."""
OPEN_PIECES = 8
SHARDS_AT_ONCE = 64
"""So many shards are cut into pieces and shuffled together. Opening all of them would delay the first step."""

_ROW_SIZE = 256

Position = dict[str, Any]
"""Plain JSON, from which a reading goes on."""


class Window(NamedTuple):
    start: Position
    rows: list[tuple[SourceRow, int]]
    """Each row with its size, in the order of training."""
    ends_pass: bool
    skipped: list[str]
    """The refusals of the rows that were left out."""
    total_rows: float | None
    """About how many rows the source has. Only the first window tells."""


class _OpenPiece:
    def __init__(self, piece: Piece, done: int = 0, start: Any = None) -> None:
        self.piece, self.done, self.cursor = piece, done, Cursor(start)
        self.rows: Iterator[SourceRow] | None = None

    def tell(self) -> list[Any]:
        return [*self.piece, self.done, deepcopy(self.cursor.tell() if self.cursor.tell else self.cursor.start)]


class _PieceOrder:
    """The pieces of some shards, in an order that takes no memory, since a large file has millions."""

    def __init__(self, shards: Shards, chosen: list[int], key: tuple[int, ...] | None) -> None:
        self._chosen, self._key = chosen, key
        self._spans = [shards.count_spans(shard) if key else None for shard in chosen]
        self._starts = [0, *accumulate(spans or 1 for spans in self._spans)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Piece:
        index = _permute(index, len(self), self._key) if self._key else index
        own = bisect_right(self._starts, index) - 1
        return Piece(self._chosen[own], index - self._starts[own] if self._spans[own] else None)


class Windows:
    """Yields a source's windows, pass after pass. Without a `key` to shuffle by, its rows keep their order."""

    def __init__(
        self, shards: Shards, key: tuple[int, ...] | None, skips_bad_rows: bool, start: Position | None
    ) -> None:
        self._shards, self._key, self._skips = shards, key, skips_bad_rows
        self._skipped: list[str] = []
        start = start or _start_of_pass(0)
        self._pass, self._rows, self._taken = start["pass"], start["rows"], start["taken"]
        self._shard_order = self._shuffle_shards()
        self._enter_set(start["set"])
        self._open = deque(_OpenPiece(Piece(shard, span), *rest) for shard, span, *rest in start["open"])

    @classmethod
    def after_change(cls, shards: Shards, key: tuple[int, ...] | None, start: Position) -> Position:
        """Return the nearest position in other files. Offsets mean nothing there, so rows are counted off instead."""
        if key and (start["shards"] != len(shards) or start["pieces"] != len(cls(shards, key, False, start)._order)):
            return _start_of_pass(start["pass"] + 1)
        return start | {"open": [[*own[:-1], None] for own in start["open"] if own[0] < len(shards)]}

    def __iter__(self) -> "Windows":
        return self

    def __next__(self) -> Window:
        start, room, self._skipped = self._tell(), WINDOW_SIZE if self._key else WINDOW_SIZE_IN_ORDER, []
        rows: list[tuple[SourceRow, int]] = []
        progress: dict[Piece, float] = {}
        while self._open_more() and room > 0:
            own = self._open.popleft()
            taken, has_more = self._take_turn(own)
            rows += taken
            room -= sum(size for _, size in taken)
            progress[own.piece] = taken[-1][0].progress if has_more else 1.0
            if has_more:
                self._open.append(own)
        if self._key:
            rows = [rows[index] for index in shuffled(len(rows), *self._key, self._pass, self._rows).tolist()]
        ends_pass, total = not self._open, None
        if not self._rows:
            total = len(rows) if ends_pass else self._shards.estimate_rows(len(rows), progress)
        self._rows += len(rows)
        if ends_pass:
            self._pass, self._rows, self._taken = self._pass + 1, 0, 0
            self._shard_order = self._shuffle_shards()
            self._enter_set(0)
        return Window(start, rows, ends_pass, self._skipped, total)

    def _take_turn(self, own: _OpenPiece) -> tuple[list[tuple[SourceRow, int]], bool]:
        """Return a piece's next rows, and whether it may have more."""
        if own.rows is None:
            own.cursor, rows = self._shards.open(own.piece, own.cursor.start, self._skip if self._skips else None)
            own.rows = rows if own.cursor.start else islice(rows, own.done, None)
        else:
            self._shards.check(own.piece.shard)
        taken, room = [], TURN_SIZE
        for row in own.rows:
            taken.append((row, size := _ROW_SIZE + _size_of(row.fields)))
            if (room := room - size) <= 0:
                own.done += len(taken)
                return taken, True
        own.cursor.tell = None  # it holds the reader's buffers, in a cycle
        return taken, False

    def _skip(self, refusal: Refusal) -> None:
        self._skipped.append(str(refusal))

    def _open_more(self) -> bool:
        while len(self._open) < (OPEN_PIECES if self._key else 1):
            if self._taken < len(self._order):
                self._open.append(_OpenPiece(self._order[self._taken]))
                self._taken += 1
            elif self._set + 1 < self._sets:
                self._enter_set(self._set + 1)
                self._taken = 0
            else:
                break
        return bool(self._open)

    @property
    def _sets(self) -> int:
        return max(1, -(-len(self._shards) // SHARDS_AT_ONCE)) if self._key else 1

    def _shuffle_shards(self) -> list[int]:
        count = len(self._shards)
        return shuffled(count, *self._key, self._pass).tolist() if self._key else list(range(count))

    def _enter_set(self, number: int) -> None:
        key = self._key and (*self._key, self._pass, number)
        self._set, self._order = number, _PieceOrder(self._shards, self._shard_order[number :: self._sets], key)

    def _tell(self) -> Position:
        sizes = {"shards": len(self._shards), "pieces": len(self._order)}
        counters = {"pass": self._pass, "rows": self._rows, "set": self._set, "taken": self._taken}
        return counters | sizes | {"open": [own.tell() for own in self._open]}


def _start_of_pass(number: int) -> Position:
    """`rows` counts those of the earlier windows, and `taken` the pieces of this `set` of shards that were opened."""
    return {"pass": number, "rows": 0, "set": 0, "taken": 0, "open": []}


def _size_of(value: Any) -> int:
    """Return about how many bytes a value takes. It depends on nothing but the value, since it ends a window."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return 32 * len(value) + sum(map(_size_of, value.values()))
    if isinstance(value, list):
        return 8 * len(value) if value and isinstance(value[0], int | float) else sum(map(_size_of, value))
    return 8


def _permute(index: int, size: int, key: tuple[int, ...]) -> int:
    """Return an entry of a random permutation: a Feistel network, applied again until it gives one below `size`."""
    bits = ((size - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for stage in range(4):
            left, right = right, left ^ seeds.derive("pieces", *key, stage, right) % (1 << bits)
        if (index := left << bits | right) < size:
            return index
