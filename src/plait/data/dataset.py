"""The tokenized rows of one or more sources, and the batches that a run draws from them."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from itertools import count
from operator import iadd
from typing import Any

import numpy as np
import torch

from plait import seeds
from plait.config.data_formats import RowKind
from plait.data.batch import NO_TARGET
from plait.data.batch_column import Column
from plait.data.images.loading import ImageLoader
from plait.data.images.pictures import ImageRef
from plait.data.images.rows import IMAGE_INPUTS
from plait.data.images.tokens import PlacedImage
from plait.data.store import DataStats, TokenStore

_ITEMS_AT_ONCE = 2**16


@dataclass(frozen=True)
class Prompt:
    """A row for the model to complete. It keeps its columns, which a reward function may read."""

    place: str
    text: str
    """The text that the model is given, with one placeholder for each image."""
    columns: dict[str, Any]
    """Every column of the data, with `None` for those that this row lacks."""
    messages: list[dict[str, Any]] | None
    """The messages, if the prompt is a chat."""
    images: tuple[ImageRef, ...] = ()
    """Its images in their order. The column that held them has their names."""
    image_column: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """A chat's own variables for the template, other than `tools`."""
    ignored: Sequence[str] = ()
    """What the template may leave out of a chat."""


def pad_left(prompts: Sequence[list[int]]) -> dict[str, Any]:
    """Return `input_ids` and `attention_mask`, padded on the left as generation needs them."""
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts]),
        "attention_mask": torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]),
    }


def decode_completion(tokenizer: Any | None, text: str, prompt: list[int], new: list[int]) -> str:
    """Decode the tokens that follow a prompt's `text`. They are decoded together with the prompt, since many tokenizers
    drop a text's first space.
    """
    if tokenizer is None:
        return "".join(f" {token}" for token in new)
    before, whole, alone = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (prompt, prompt + new, new))
    completion = str(whole.removeprefix(before) if whole.startswith(before) else alone)
    was_left_to_it = text.endswith(" ") and not before.endswith(" ")
    return completion.removeprefix(" ") if was_left_to_it else completion


@dataclass(frozen=True)
class DatasetPart:
    """The items of one source."""

    store: TokenStore
    weight: float | None
    """Its share of an epoch, relative to the other parts. By default that follows its size."""
    kept: np.ndarray | None = None
    """The indices of its items in the store, or `None` for all of them."""


@dataclass(frozen=True)
class Dataset:
    """A mix of sources. An item is a row or a preference pair, and items are numbered through all parts."""

    parts: Sequence[DatasetPart]
    reads: RowKind
    loader: ImageLoader | None = None
    """It is set in a run that has images."""
    keys: Mapping[str, str] | None = None
    """Each column's key in the batches, if they have the columns."""

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def summary(self) -> DataStats:
        """The statistics of all sources, including any rows that are held out."""
        return reduce(iadd, (part.store.summary for part in self.parts), DataStats())

    def rows(self, item: int) -> list[np.ndarray]:
        """Return the item's rows, each as `[2, length]`: ids and labels."""
        store, number = self._locate(item)
        return [store.row(number * self._group_size + side) for side in range(self._group_size)]

    def images(self, item: int) -> list[list[PlacedImage]]:
        """Return the images of each of the item's rows."""
        store, number = self._locate(item)
        return [store.images(number * self._group_size + side) for side in range(self._group_size)]

    def label(self, item: int) -> bool:
        """Tell whether an unpaired row is desirable."""
        return bool(self._note(item)["label"])

    def columns(self, item: int) -> dict[str, Any]:
        """Return the columns that the item has. That of its images has their names."""
        store, number = self._locate(item)
        if self.reads == "prompts":
            return _read_prompt(store, number, {}).columns
        values, image_column = store.columns(number)
        return values | ({image_column: [own.ref.name for own in self.images(item)[0]]} if image_column else {})

    def longest_row(self) -> tuple[int, str]:
        """Return the length and the place of the first of the longest rows."""
        longest, place, sides = 0, "", self._group_size
        for part, size in zip(self.parts, self.sizes, strict=True):
            for start in range(0, size, _ITEMS_AT_ONCE):
                items = np.arange(start, min(size, start + _ITEMS_AT_ONCE))
                items = items if part.kept is None else part.kept[items]
                lengths = part.store.lengths(sides * items[:, None] + np.arange(sides)).max(axis=1)
                if lengths.max() > longest:
                    longest, place = int(lengths.max()), part.store.place(int(items[lengths.argmax()]))
                part.store.release_pages()
        return longest, place

    def without_repeats(self) -> "Dataset":
        """Keep the first of the items that have the same tokens, targets, pictures and note. Call it before `split`."""
        hashes = np.concatenate([part.store.hashes for part in self.parts])
        _, groups, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        is_kept, seen = np.ones(len(hashes), bool), set[bytes]()
        for item in map(int, np.flatnonzero(counts[groups] > 1)):  # a hash covers only the first row's ids and pictures
            note = self.label(item) if self.reads == "unpaired" else self.reads == "prompts" and self.columns(item)
            content = hashes[item], [row.tobytes() for row in self.rows(item)], note
            digest = hashlib.sha256(repr(content).encode()).digest()
            is_kept[item] = digest not in seen
            seen.add(digest)
        masks = zip(self.parts, np.split(is_kept, np.cumsum(self.sizes)[:-1]), strict=True)
        return replace(self, parts=[replace(part, kept=np.flatnonzero(own)) for part, own in masks if own.any()])

    def split(self, share: float) -> tuple["Dataset", "Dataset"]:
        """Return the items to train on, and a share of each source to hold out, chosen by their hashes.

        Above 1, `share` is a number of items, which may take up to half of them.
        """
        kept, held = [], []
        share = share if share < 1 else min(share / len(self), 0.5)
        for part, size in zip(self.parts, self.sizes, strict=True):
            items = np.arange(size) if part.kept is None else part.kept
            order = items[np.argsort(part.store.hashes[items], kind="stable")]
            size_held = min(max(round(share * size), 1), size - 1)
            kept.append(replace(part, kept=np.sort(order[size_held:])))
            held.append(DatasetPart(part.store, None, np.sort(order[:size_held])))
        return replace(self, parts=kept), replace(self, parts=held)

    def mean_tokens(self) -> float:
        """Return the mean number of tokens in the items that an epoch draws."""
        stores, draws = [part.store for part in self.parts], self.samples_per_epoch
        means = [store.summary.counts["tokens"] * self._group_size / len(store) for store in stores]
        return float(np.average(means, weights=draws))

    def steps_per_epoch(self, batch_size: int) -> int:
        return -(-sum(self.samples_per_epoch) // batch_size)

    @property
    def samples_per_epoch(self) -> list[int]:
        """The number of items that an epoch takes from each part."""
        if not self._is_weighted:
            return self.sizes
        weights = [1.0 if part.weight is None else part.weight for part in self.parts]
        return [max(1, round(len(self) * weight / sum(weights))) for weight in weights]

    def fingerprint(self) -> str:
        """Return a digest of the tokens and the mix. Checkpoints store it, to notice other data on resuming."""
        first, *others = (part.store.fingerprint for part in self.parts)
        if not others and self.parts[0].kept is None:
            return first
        return hashlib.sha256(repr((first, others, self.sizes, self.samples_per_epoch)).encode()).hexdigest()

    def columns_digest(self) -> str | None:
        """Return a digest of the columns that the batches have and the fingerprint leaves out."""
        digests = [part.store.columns_digest for part in self.parts]
        return hashlib.sha256(repr(digests).encode()).hexdigest() if any(digests) else None

    def labels_per_epoch(self) -> tuple[int, int]:
        """Return about how many desirable and undesirable rows an epoch has."""
        shares = (part.store.summary.counts["desirable"] / len(part.store) for part in self.parts)
        desirable = round(sum(share * draws for share, draws in zip(shares, self.samples_per_epoch, strict=True)))
        return desirable, sum(self.samples_per_epoch) - desirable

    def sequential_batches(self, batch_size: int) -> Iterator[dict[str, Any]]:
        """Yield each item once, in order."""
        return self._batches(np.arange(len(self)), batch_size)

    def sequential_sources(self, batch_size: int) -> Iterator[torch.Tensor]:
        """Yield for each of `sequential_batches` the index of the part that each of its rows is from."""
        ends = np.cumsum(self.sizes)
        for start in range(0, len(self), batch_size):
            items = self._in_batch_order(list(range(start, min(start + batch_size, len(self)))))
            yield torch.from_numpy(np.searchsorted(ends, items, side="right").repeat(self._group_size))

    def iter_batches(self, batch_size: int, shuffle: bool, seed: int, skipped: int = 0) -> Iterator[dict[str, Any]]:
        """Yield batches without end, after the first `skipped`, in an order that follows from the seed alone."""
        first, skipped = divmod(skipped, self.steps_per_epoch(batch_size))
        for epoch in count(first):
            order = self._epoch_order(epoch, seed if shuffle else None)
            yield from self._batches(order[skipped * batch_size :] if epoch == first else order, batch_size)

    def batch_locations(self, batch_size: int, shuffle: bool, seed: int, step: int) -> list[str]:
        """Return the file and line of each item in a step's batch. Steps count from 1."""
        epoch, skipped = divmod(step - 1, self.steps_per_epoch(batch_size))
        items = self._epoch_order(epoch, seed if shuffle else None)[skipped * batch_size :][:batch_size]
        return [store.place(number) for store, number in map(self._locate, items.tolist())]

    def _epoch_order(self, epoch: int, seed: int | None) -> np.ndarray:
        def one_pass(size: int, *key: int) -> np.ndarray:
            return np.arange(size) if seed is None else shuffled(size, seed, *key)

        if not self._is_weighted:
            return one_pass(len(self), epoch)
        # Each part goes on where the last epoch left it, so all its items come before any comes again.
        items, times = [], []
        for number, (size, draws) in enumerate(zip(self.sizes, self.samples_per_epoch, strict=True)):
            first, start = divmod(epoch * draws, size)
            passes = [one_pass(size, first + later, number) for later in range(-(-(start + draws) // size))]
            items.append(sum(self.sizes[:number]) + np.concatenate(passes)[start : start + draws])
            times.append((np.arange(draws) + 0.5) / draws)
        return np.concatenate(items)[np.argsort(np.concatenate(times), kind="stable")]

    def _batches(self, order: np.ndarray, batch_size: int) -> Iterator[dict[str, Any]]:
        for start in range(0, len(order), batch_size):
            batch = self._collate(order[start : start + batch_size].tolist())
            for part in self.parts:
                part.store.release_pages()
            yield batch

    def _in_batch_order(self, items: list[int]) -> list[int]:
        """As in TRL, a pair's sides don't lie side by side, where KTO would take them for rows of two prompts."""
        return sorted(items, key=lambda item: self._note(item)["is_second_side"]) if self.reads == "unpaired" else items

    def _collate(self, items: list[int]) -> dict[str, Any]:
        items, labels = self._in_batch_order(items), {}
        if self.reads == "unpaired":
            labels["label"] = torch.tensor(list(map(self.label, items)))
        return self._collate_tokens(items) | self._collate_images(items) | labels | self._collate_columns(items)

    def _collate_columns(self, items: list[int]) -> dict[str, Column]:
        if self.keys is None:
            return {}
        rows = [columns for columns in map(self.columns, items) for _ in range(self._group_size)]
        return {key: Column(row.get(name) for row in rows) for name, key in self.keys.items()}

    def _note(self, item: int) -> Any:
        store, number = self._locate(item)
        return store.note(number)

    def _collate_images(self, items: list[int]) -> dict[str, Any]:
        if not self.loader:
            return {}
        row = cache(self.loader.row)  # the tower runs once for the two sides of a pair if they have the same object
        entries = [
            row(tuple(image.ref for image in own), store.place(number)) if own else None
            for item, (store, number) in zip(items, map(self._locate, items), strict=True)
            for own in self.images(item)
        ]
        return {IMAGE_INPUTS: entries} if any(entry is not None for entry in entries) else {}

    def _collate_tokens(self, items: list[int]) -> dict[str, Any]:
        rows = [row for item in items for row in self.rows(item)]
        if self.reads == "prompts":
            blank = dict.fromkeys(column for part in self.parts for column in part.store.summary.columns)
            prompts = [_read_prompt(store, number, blank) for store, number in map(self._locate, items)]
            return pad_left([ids.tolist() for ids, _ in rows]) | {"prompts": prompts}
        ids, mask, labels = np.zeros((3, len(rows), max(1, *(row.shape[1] for row in rows))), dtype=np.int64)
        labels[:] = NO_TARGET
        for index, row in enumerate(rows):
            length = row.shape[1]
            ids[index, :length], labels[index, :length], mask[index, :length] = *row, 1
        return {
            "input_ids": torch.from_numpy(ids),
            "attention_mask": torch.from_numpy(mask),
            "labels": torch.from_numpy(labels),
        } | ({"group": torch.arange(len(rows)) // 2} if self.reads == "pairs" else {})

    def _locate(self, item: int) -> tuple[TokenStore, int]:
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


def _read_prompt(store: TokenStore, number: int, blank: dict[str, None]) -> Prompt:
    note, images = store.note(number), tuple(image.ref for image in store.images(number))
    names = {column: [ref.name for ref in images]} if (column := note.get("image_column")) else {}
    return Prompt(**note | {"columns": blank | note["columns"] | names}, images=images)


def shuffled(size: int, *key: int) -> np.ndarray:
    return np.random.RandomState(seeds.derive("rows", *key) % 2**32).permutation(size)
