"""Rows that are only prompts, for the model to complete. They keep their columns, which a reward may read."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count
from operator import iadd
from typing import Any

import numpy as np
import torch

from plait import seeds
from plait.data.batch import NO_TARGET
from plait.data.columns import RowKind
from plait.data.store import DataStats, TokenStore


@dataclass(frozen=True)
class Prompt:
    place: str
    text: str
    """As the model is given it."""
    columns: dict[str, Any]
    """Every key of the data, with `None` for those that this row lacks."""
    messages: list[dict[str, Any]] | None
    """Of a chat."""


def pad_left(prompts: Sequence[list[int]]) -> dict[str, Any]:
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts]),
        "attention_mask": torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]),
    }


def decode_completion(tokenizer: Any | None, text: str, prompt: list[int], new: list[int]) -> str:
    """What follows the prompt's `text`. It is decoded after that, since many tokenizers drop a text's first space."""
    if tokenizer is None:
        return "".join(f" {token}" for token in new)
    before, whole, alone = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + new, new))
    completion = str(whole.removeprefix(before) if whole.startswith(before) else alone)
    was_left_to_it = text.endswith(" ") and not before.endswith(" ")
    return completion.removeprefix(" ") if was_left_to_it else completion


@dataclass(frozen=True)
class DatasetPart:
    store: TokenStore
    weight: float | None
    """Its share of an epoch, beside those of the other parts; by default that of its size."""
    kept: np.ndarray | None = None
    """The numbers of its items, unless it has all of the store's."""


@dataclass(frozen=True)
class Dataset:
    """Its items are rows, or pairs of them. They are numbered through all parts."""

    parts: Sequence[DatasetPart]
    reads: RowKind

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def summary(self) -> DataStats:
        """Of the sources, with whatever is held out."""
        return reduce(iadd, (part.store.summary for part in self.parts), DataStats())

    def rows(self, item: int) -> list[np.ndarray]:
        """Each is `[2, length]`: ids and labels."""
        store, number = self._find(item)
        return [store.row(number * self._group_size + side) for side in range(self._group_size)]

    def split(self, share: float) -> tuple["Dataset", "Dataset"]:
        """The items to train on, and a share of each source to hold out. Which is which follows from the tokens."""
        kept, held = [], []
        for part, size in zip(self.parts, self.sizes, strict=True):
            order, cut = np.argsort(part.store.lots, kind="stable"), min(max(round(share * size), 1), size - 1)
            kept.append(replace(part, kept=np.sort(order[cut:])))
            held.append(DatasetPart(part.store, None, np.sort(order[:cut])))
        return replace(self, parts=kept), replace(self, parts=held)

    def steps_per_epoch(self, batch_size: int) -> int:
        return -(-sum(self.samples_per_epoch) // batch_size)

    @property
    def samples_per_epoch(self) -> list[int]:
        """How many items of each part an epoch has."""
        if not self._is_weighted:
            return self.sizes
        weights = [1.0 if part.weight is None else part.weight for part in self.parts]
        return [max(1, round(len(self) * weight / sum(weights))) for weight in weights]

    def fingerprint(self) -> str:
        first, *others = (part.store.fingerprint for part in self.parts)
        if not others and self.parts[0].kept is None:
            return first
        return hashlib.sha256(repr((first, others, self.sizes, self.samples_per_epoch)).encode()).hexdigest()

    def sequential_batches(self, batch_size: int) -> Iterator[dict[str, Any]]:
        """Each item once."""
        return self._batches(np.arange(len(self)), batch_size)

    def iter_batches(self, batch_size: int, shuffle: bool, seed: int, skipped: int = 0) -> Iterator[dict[str, Any]]:
        """Batches without end, after the first `skipped`, in an order that follows from the seed alone."""
        first, skipped = divmod(skipped, self.steps_per_epoch(batch_size))
        for epoch in count(first):
            order = self._order(epoch, seed if shuffle else None)
            yield from self._batches(order[skipped * batch_size * (epoch == first) :], batch_size)

    def batch_locations(self, batch_size: int, shuffle: bool, seed: int, step: int) -> list[str]:
        """Where the items of a step's batch come from; for a block of text, where it begins. Steps count from 1."""
        epoch, skipped = divmod(step - 1, self.steps_per_epoch(batch_size))
        items = self._order(epoch, seed if shuffle else None)[skipped * batch_size :][:batch_size]
        return [store.place(number) for store, number in map(self._find, items.tolist())]

    def _order(self, epoch: int, seed: int | None) -> np.ndarray:
        def one_pass(size: int, *key: int) -> np.ndarray:
            return np.arange(size) if seed is None else _shuffled(size, seed, *key)

        if not self._is_weighted:
            return one_pass(len(self), epoch)
        # Each part goes on where the last epoch left it, so all its items come before any comes again.
        items, moments = [], []
        for number, (size, draws) in enumerate(zip(self.sizes, self.samples_per_epoch, strict=True)):
            first, start = divmod(epoch * draws, size)
            passes = [one_pass(size, first + later, number) for later in range(-(-(start + draws) // size))]
            items.append(sum(self.sizes[:number]) + np.concatenate(passes)[start : start + draws])
            moments.append((np.arange(draws) + 0.5) / draws)
        return np.concatenate(items)[np.argsort(np.concatenate(moments), kind="stable")]

    def _batches(self, order: np.ndarray, batch_size: int) -> Iterator[dict[str, Any]]:
        for start in range(0, len(order), batch_size):
            batch = self._collate(order[start : start + batch_size].tolist())
            for part in self.parts:
                part.store.let_go()
            yield batch

    def _collate(self, items: list[int]) -> dict[str, Any]:
        rows = [row for item in items for row in self.rows(item)]
        if self.reads == "prompts":
            blank = dict.fromkeys(column for part in self.parts for column in part.store.summary.columns)
            notes = [store.note(number) for store, number in map(self._find, items)]
            prompts = [Prompt(**note | {"columns": blank | note["columns"]}) for note in notes]
            return pad_left([ids.tolist() for ids, _ in rows]) | {"prompts": prompts}
        ids, mask, labels = np.zeros((3, len(rows), max(1, *(row.shape[1] for row in rows))), dtype=np.int64)
        labels[:] = NO_TARGET
        for place, row in enumerate(rows):
            length = row.shape[1]
            ids[place, :length], labels[place, :length], mask[place, :length] = *row, 1
        return {
            "input_ids": torch.from_numpy(ids),
            "attention_mask": torch.from_numpy(mask),
            "labels": torch.from_numpy(labels),
        } | ({"group": torch.arange(len(rows)) // 2} if self.reads == "pairs" else {})

    def _find(self, item: int) -> tuple[TokenStore, int]:
        for part, size in zip(self.parts, self.sizes, strict=True):
            if item < size:
                return part.store, item if part.kept is None else int(part.kept[item])
            item -= size
        raise IndexError(item)

    @property
    def _group_size(self) -> int:
        return 2 if self.reads == "pairs" else 1

    @property
    def sizes(self) -> list[int]:
        return [len(part.store) // self._group_size if part.kept is None else len(part.kept) for part in self.parts]

    @property
    def _is_weighted(self) -> bool:
        return len(self.parts) > 1 and any(part.weight is not None for part in self.parts)


def _shuffled(size: int, *key: int) -> np.ndarray:
    return np.random.RandomState(seeds.derive("rows", *key) % 2**32).permutation(size)
