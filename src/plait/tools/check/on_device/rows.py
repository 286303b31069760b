"""Batches that take every rank down each fast path that the run's rows can reach."""

from typing import Any

import torch

from plait import seeds
from plait.data.batch import NO_TARGET
from plait.kernels.flash import CUDNN_MULTIPLE, MIN_SAVED_SEQLEN
from plait.models.tree import vocabulary_size
from plait.models.twin import VOCABULARY, random_tokens
from plait.tools.check.reference import TokenBatch

_LONG = MIN_SAVED_SEQLEN + 77
_SHORTER = (150, 37, 2)
_TARGETS = 64
"""For each data rank. Each costs a product with the whole vocabulary, and its gradient reaches the tokens before it."""


def long_batches(twin: Any, data_ranks: int, longest: int | None, is_by_row: bool) -> list[TokenBatch]:
    """One of ragged rows, and one of even rows. Without attention by row, no fast path asks for length."""
    longest = max(2, min(longest or _LONG, _LONG if is_by_row else CUDNN_MULTIPLE))
    tokens = MIN_SAVED_SEQLEN if is_by_row else CUDNN_MULTIPLE  # which is enough for a block to be compiled, too
    ragged = [longest, *(min(length, longest) for length in _SHORTER)]
    while sum(ragged) < tokens:
        ragged.append(longest)
    even = [CUDNN_MULTIPLE] * (tokens // CUDNN_MULTIPLE) * (is_by_row and longest >= CUDNN_MULTIPLE)
    with seeds.keyed("check", "long"):
        return [_batch(twin, lengths, data_ranks) for lengths in (ragged, even) if lengths]


def _batch(twin: Any, each_ranks: list[int], data_ranks: int) -> TokenBatch:
    lengths = torch.tensor(sorted(each_ranks * data_ranks))[:, None]
    places = torch.arange(max(each_ranks))
    mask = places < lengths
    ids = _tokens(twin, mask.shape) * mask
    stride = (lengths * len(each_ranks) // _TARGETS).clamp(min=1)
    is_target = mask & (places > 0) & ((lengths - 1 - places) % stride == 0)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~is_target, NO_TARGET)}


def _tokens(twin: Any, shape: torch.Size) -> torch.Tensor:
    """From all over the vocabulary. The twin's special tokens lie at its start."""
    settings = vars(twin.config.get_text_config(decoder=True))
    size = min(vocabulary_size(twin), *(settings.get(key) or 2**31 for key in ("vocab_size", "unpadded_vocab_size")))
    return torch.randint(VOCABULARY, size, shape) if size > 2 * VOCABULARY else random_tokens(twin, shape)
