"""The rows of a file as tokens, and the batches that a run draws from them."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from plait import seeds
from plait.data.batch import NO_TARGET
from plait.data.records import Ids, read_records
from plait.data.tokens import tokenize
from plait.errors import Refusal

Overlong = Literal["cut", "drop", "error"]


@dataclass(frozen=True)
class Dataset:
    rows: list[np.ndarray]
    """Each is `[2, length]`: ids and labels."""
    overlong: int
    """How many rows were longer than the limit."""
    group_size: int = 1
    """How many rows in turn come from one of the file, and stay together."""

    def __len__(self) -> int:
        return len(self.rows) // self.group_size

    @classmethod
    def read(
        cls, key: str, path: Path, tokenizer: Any | None, vocabulary: int, max_length: int, overlong: Overlong
    ) -> "Dataset":
        """`key` is the setting that named the file."""
        items = ((row,) for row in tokenize(read_records(path), tokenizer, max_length))
        return Dataset.of(f"{key}={path}", items, vocabulary, max_length, overlong)

    @classmethod
    def of(
        cls, source: str, items: Iterable[tuple[Ids, ...]], vocabulary: int, max_length: int, overlong: Overlong
    ) -> "Dataset":
        rows: list[np.ndarray] = []
        too_long, group_size = 0, 1
        for item in items:
            group_size = len(item)
            for row in item:
                check_ids(row, vocabulary)
            if (length := max(len(row.input_ids) for row in item)) > max_length:
                too_long += 1
                if overlong == "error":
                    raise Refusal(
                        f"{item[0].place}: the row has {length} tokens, and data.max_length is {max_length}. "
                        f"Set data.overlong=cut, data.overlong=drop, or data.max_length={length}."
                    )
                if overlong == "drop":
                    continue
            rows += [np.array([row.input_ids[:max_length], row.labels[:max_length]], dtype=np.int32) for row in item]
        dataset = cls(rows, too_long, group_size)
        if not any(dataset.targets):
            if too_long:
                cause = f"{too_long} are longer than data.max_length={max_length}, which leaves no target. Raise it"
            elif rows:
                cause = "none has a target. A row needs a label other than -100 after its first token"
            else:
                cause = 'it is empty. It takes one object a line, such as {"text": "..."}'
            raise Refusal(f"{source} has no usable rows: {cause}.")
        return dataset

    @property
    def targets(self) -> list[int]:
        return [int((labels[1:] != NO_TARGET).sum()) for _, labels in self.rows]

    def steps_per_epoch(self, batch_size: int) -> int:
        return -(-len(self) // batch_size)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for row in self.rows:
            digest.update(row.shape[1].to_bytes(4, "little") + row.astype("<i4").tobytes())
        return digest.hexdigest()

    def epoch(
        self, batch_size: int, shuffle_key: tuple[int, int] | None = None, skipped: int = 0
    ) -> Iterator[dict[str, Any]]:
        order = np.arange(len(self))
        if shuffle_key is not None:
            order = np.random.RandomState(seeds.derive("rows", *shuffle_key) % 2**32).permutation(order)
        for start in range(skipped * batch_size, len(order), batch_size):
            yield self._collate(order[start : start + batch_size])

    def epochs(self, batch_size: int, shuffle: bool, seed: int, skipped: int = 0) -> Iterator[dict[str, Any]]:
        """Batches without end, after the first `skipped`, in an order that follows from the seed alone."""
        first, skipped = divmod(skipped, self.steps_per_epoch(batch_size))
        for number in count(first):
            yield from self.epoch(batch_size, (seed, number) if shuffle else None, skipped * (number == first))

    def _collate(self, indices: Iterable[int]) -> dict[str, Any]:
        size = self.group_size
        rows = [row for index in indices for row in self.rows[index * size : (index + 1) * size]]
        ids, mask, labels = np.zeros((3, len(rows), max(row.shape[1] for row in rows)), dtype=np.int64)
        labels[:] = NO_TARGET
        for place, row in enumerate(rows):
            length = row.shape[1]
            ids[place, :length], labels[place, :length], mask[place, :length] = *row, 1
        return {
            "input_ids": torch.from_numpy(ids),
            "attention_mask": torch.from_numpy(mask),
            "labels": torch.from_numpy(labels),
        } | ({"group": torch.arange(len(rows)) // size} if size > 1 else {})


def check_ids(row: Ids, vocabulary: int) -> None:
    for key, values in (
        ("input_ids", row.input_ids),
        ("labels", [label for label in row.labels if label != NO_TARGET]),
    ):
        if values and not 0 <= min(values) <= max(values) < vocabulary:
            wrong = min(values) if min(values) < 0 else max(values)
            remedy = f", or set model.config.vocab_size={wrong + 1}" if wrong > 0 else ""
            raise Refusal(
                f"{row.place}: `{key}` has {wrong}, but the model's token ids run from 0 to {vocabulary - 1}. "
                f"Use the model's own tokenizer{remedy}."
            )
