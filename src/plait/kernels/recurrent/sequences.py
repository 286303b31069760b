"""The boundaries of a micro-batch's packed sequences, in each of the forms that recurrent layers take."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait.kernels.uploads import upload, upload_batched

_FLA_CHUNK = 64
_LEAST_FILL = 0.75
"""A sequence joins a batch of longer ones if it fills this share of their length."""


class PaddedBatches(NamedTuple):
    """The sequences in a few batches of similar lengths, padded on the right, where no earlier token sees it."""

    shapes: list[tuple[int, int]]
    sources: Tensor
    """The packed token at each place of the flattened batches. Padding repeats a sequence's last token."""
    places: Tensor
    """The place of each packed token."""


class Chunks(NamedTuple):
    """The first chunks of all sequences, then their second chunks, and so on, with the longest sequence leading."""

    counts: list[int]
    """How many sequences have a first chunk, a second, and so on."""
    sources: Tensor
    places: Tensor
    """Both are as in `PaddedBatches`."""


class PackedSequences:
    """Each form is made on the host when a layer first needs it, and is uploaded without a sync."""

    def __init__(self, lengths: Sequence[Sequence[int]], device: torch.device) -> None:
        self.lengths, self.device = np.array([*chain.from_iterable(lengths)]), device
        self.tokens = int(self.lengths.sum())
        self._starts = self.lengths.cumsum() - self.lengths
        self._longest_first = np.argsort(-self.lengths, kind="stable")
        self._padded: dict[int, PaddedBatches] = {}
        self._chunks: dict[int, Chunks] = {}
        self._first_tokens: dict[int, Tensor] = {}

    @cached_property
    def seq_idx(self) -> dict[str, Tensor]:
        """The arguments for causal-conv1d and mamba-ssm."""
        numbers = np.arange(len(self.lengths), dtype=np.int32).repeat(self.lengths)
        return {"seq_idx": upload(numbers[None], self.device)}

    @cached_property
    def cu_seqlens(self) -> dict[str, Tensor]:
        """The arguments for flash-linear-attention, which would sync with the GPU to work out the last two."""
        on_host, chunks = np.append(self._starts, self.tokens), -(-self.lengths // _FLA_CHUNK)
        numbered = np.column_stack([np.arange(len(chunks)).repeat(chunks), _count_up(chunks)])
        on_device, indices = (upload(each, self.device) for each in (on_host, numbered))
        return {"cu_seqlens": on_device, "cu_seqlens_cpu": torch.from_numpy(on_host), "chunk_indices": indices}

    def padded(self, multiple: int) -> PaddedBatches:
        """Return batches whose lengths are multiples of `multiple`."""
        if multiple not in self._padded:
            order = self._longest_first
            widths = -(-self.lengths[order] // multiple) * multiple
            for number in range(1, len(widths)):
                if widths[number] >= _LEAST_FILL * widths[number - 1]:
                    widths[number] = widths[number - 1]
            last = (self.lengths[order] - 1).repeat(widths)
            sources = self._starts[order].repeat(widths) + np.minimum(_count_up(widths), last)
            places = (widths.cumsum() - widths)[order.argsort()].repeat(self.lengths) + _count_up(self.lengths)
            distinct, counts = np.unique(widths, return_counts=True)
            shapes = [*zip(counts[::-1].tolist(), distinct[::-1].tolist(), strict=True)]
            self._padded[multiple] = PaddedBatches(shapes, *upload_batched([sources, places], self.device))
        return self._padded[multiple]

    def chunks(self, size: int) -> Chunks:
        if size not in self._chunks:
            order = self._longest_first
            counts = np.bincount(_count_up(-(-self.lengths // size)))
            owners, numbers = order[_count_up(counts), None], np.arange(len(counts)).repeat(counts)[:, None]
            sources = self._starts[owners] + np.minimum(numbers * size + np.arange(size), self.lengths[owners] - 1)
            number, offset = np.divmod(_count_up(self.lengths), size)
            places = ((counts.cumsum() - counts)[number] + order.argsort().repeat(self.lengths)) * size + offset
            self._chunks[size] = Chunks(counts.tolist(), *upload_batched([sources.ravel(), places], self.device))
        return self._chunks[size]

    def first_tokens(self, count: int) -> Tensor:
        """Return the indices of each sequence's first `count` tokens."""
        if count not in self._first_tokens:
            self._first_tokens[count] = upload(np.flatnonzero(_count_up(self.lengths) < count), self.device)
        return self._first_tokens[count]


def _count_up(lengths: np.ndarray) -> np.ndarray:
    """Return `arange(length)` for each of the lengths, concatenated."""
    return np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
