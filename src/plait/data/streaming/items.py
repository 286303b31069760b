"""Tokenized rows in memory. They are written and read as a token store's are, so batches come out the same."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait.data.images.tokens import PlacedImage, count_tokens
from plait.data.store import DataStats, RowWriter, TokenStore, truncate_rows


@dataclass(slots=True)
class Item:
    """A row or a preference pair."""

    source: int
    place: str
    rows: list[np.ndarray]
    images: list[list[PlacedImage]]
    note: str = ""
    columns: str = ""
    """These two are JSON, which makes of their values what the store's files do."""


class ItemWriter(RowWriter):
    def __init__(self, source: int) -> None:
        super().__init__()
        self._source = source
        self.items: list[Item] = []

    def add(
        self,
        rows: list[np.ndarray],
        limit: int,
        place: str,
        images: Sequence[Sequence[PlacedImage]] = (),
        is_second_side: bool = False,
    ) -> None:
        cut = truncate_rows(rows, images, limit)
        self.items.append(Item(self._source, place, [row for row, _ in cut], [own for _, own in cut]))
        for row, own in cut:
            self.summary.count_row(row, own)

    def _write_note(self, note: str, fingerprinted: dict[str, Any]) -> None:
        self.items[-1].note = note

    def _write_columns(self, columns: str) -> None:
        self.items[-1].columns = columns


class ItemStore(TokenStore):
    def __init__(self, items: Sequence[Item], summary: DataStats) -> None:
        self._items, self.summary = items, summary
        self._sides = [side for item in items for side in zip(item.rows, item.images, strict=True)]
        with_images = (index for index, (_, own) in enumerate(self._sides) if own)
        self.largest = max(with_images, key=lambda index: count_tokens(self.images(index)), default=None)

    def __len__(self) -> int:
        return len(self._sides)

    def row(self, index: int) -> np.ndarray:
        return self._sides[index][0]

    def images(self, index: int) -> list[PlacedImage]:
        return self._sides[index][1]

    def note(self, index: int) -> Any:
        return json.loads(self._items[index].note)

    def columns(self, item: int) -> tuple[dict[str, Any], str | None]:
        values, image_column = json.loads(self._items[item].columns)
        return values, image_column

    def place(self, item: int) -> str:
        return self._items[item].place

    def release_pages(self) -> None:
        pass


def digest_items(items: Iterable[Item]) -> str:
    digest = hashlib.sha256()
    for item in items:
        for row, images in zip(item.rows, item.images, strict=True):
            digest.update(row.tobytes() + "".join(own.ref.digest for own in images).encode())
    return digest.hexdigest()[:32]
