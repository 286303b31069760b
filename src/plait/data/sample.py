"""The lengths of a source's first rows. They are the same from its store as from tokenizing only its beginning."""

from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from plait.data.batch import NO_TARGET
from plait.data.files.row import SourceRow
from plait.data.files.source import Source
from plait.data.preparation import PrepareConfig, Transform, prepare
from plait.data.store import DataStats, TokenStore, TokenStoreWriter

_MOST_ROWS, _MOST_TOKENS = 512, 2**17
_MOST_READ = 20_000
"""Of a source's rows, in case nearly all are dropped."""


class _Enough(Exception):
    pass


class LengthSample(TokenStoreWriter):
    def __init__(self) -> None:
        self.summary = DataStats()
        self.lengths: list[int] = []
        self.targets = 0
        self.is_whole = False

    @classmethod
    def from_store(cls, store: TokenStore, rows_per_item: int) -> "LengthSample":
        sample = cls()
        with suppress(_Enough):
            for first in range(0, len(store), rows_per_item):
                sample.add([store.row(first + side) for side in range(rows_per_item)])
        store.let_go()
        return sample

    @classmethod
    def from_source(
        cls, source: Source, rules: PrepareConfig, tokenizer: Any, transform: Transform | None
    ) -> "LengthSample":
        sample, read = cls(), count()

        def bounded(row: SourceRow) -> dict[str, Any] | None:
            if next(read) == _MOST_READ:
                raise _Enough
            return transform(row) if transform else row.fields

        with suppress(_Enough):
            prepare(source, rules, tokenizer, bounded, sample)
            sample.is_whole = True
        return sample

    def add(self, rows: list[np.ndarray], limit: int | None = None, place: str = "") -> None:
        for row in (row[:, :limit] for row in rows):
            self.lengths.append(row.shape[1])
            self.targets += int(np.count_nonzero(row[1, 1:] != NO_TARGET))
        if len(self.lengths) >= _MOST_ROWS or sum(self.lengths) >= _MOST_TOKENS:
            raise _Enough

    def add_note(self, place: str, **content: Any) -> None:
        pass
