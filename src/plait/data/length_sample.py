"""Samples the lengths of a source's rows, without reading all of them."""

import sys
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from plait.data.groups import GroupWorker
from plait.data.images.tokens import PlacedImage, count_tokens
from plait.data.prepare import prepare_beginning
from plait.data.readers.source import Source
from plait.data.store import RowWriter, TokenStore, count_targets, truncate_rows

_SAMPLE_ROWS, _SAMPLE_TOKENS = 512, 2**17
_SAMPLE_SOURCE_ROWS = 20_000
"""The most source rows that a sample reads, in case a transform drops nearly all."""


class _SampleFull(Exception):
    pass


class LengthSample(RowWriter):
    """The lengths of a source's first rows, for the memory estimate.

    They are the same whether they come from its store or from tokenizing only its beginning.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lengths: list[int] = []
        self.image_tokens: list[int] = []
        """How many of each row's tokens take the tower's features."""
        self.largest: Sequence[PlacedImage] = ()
        """The images of the known row with the most image tokens."""
        self.targets = 0
        self.is_whole = False

    @classmethod
    def from_store(cls, store: TokenStore, rows_per_item: int) -> "LengthSample":
        sample = cls()
        with suppress(_SampleFull):
            for first in range(0, len(store), rows_per_item):
                indices = range(first, first + rows_per_item)
                sample.add(list(map(store.row, indices)), images=list(map(store.images, indices)))
        sample.largest = () if store.largest is None else store.images(store.largest)
        store.release_pages()
        return sample

    @classmethod
    def from_source(cls, source: Source, worker: GroupWorker) -> "LengthSample":
        sample = cls()
        with suppress(_SampleFull):
            sample.is_whole = prepare_beginning(source, worker, sample, lambda read: read > _SAMPLE_SOURCE_ROWS)
        return sample

    def add(
        self,
        rows: list[np.ndarray],
        limit: int = sys.maxsize,
        place: str = "",
        images: Sequence[Sequence[PlacedImage]] = (),
        is_second_side: bool = False,
    ) -> None:
        for row, kept in truncate_rows(rows, images, limit):
            self.image_tokens.append(count_tokens(kept))
            self.largest = max(self.largest, kept, key=count_tokens)
            self.lengths.append(row.shape[1])
            self.targets += count_targets(row)
        if len(self.lengths) >= _SAMPLE_ROWS or sum(self.lengths) >= _SAMPLE_TOKENS:
            raise _SampleFull
