"""Attention over packed sequences from plain matmuls, for one block of queries at a time.

It takes what no fused kernel does, on any device and in any dtype. As in flash attention, backward computes each
block's scores again, so memory grows only in step with the length. Blocks run across the ends of sequences, so many
short sequences cost no more launches than a long one.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from plait.kernels.fp64 import at_least_fp32

_MAX_SCORES = 2**25
_MIN_QUERIES = 64
_MAX_QUERIES = {"cuda": 512, "cpu": 128}
"""Larger blocks need fewer launches, but compute more scores that the mask hides."""
_SPLITMIX64 = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)

Results = tuple[Tensor, Tensor, Tensor]
"""The output, and for backward the softmax's logsumexp as `[heads, tokens]` and dropout's random state."""


class AttentionOptions(NamedTuple):
    """All that an attention kernel needs besides queries, keys and values, which are `[tokens, heads, head_dim]`.

    The lengths count keys. The first sequence may begin with a prefix of keys that have no queries.
    """

    cu_seqlens: Tensor
    bounds: list[int]
    """The same numbers on the host."""
    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    mask: Callable[[slice, slice], Tensor] | None = None
    """It replaces the causal mask, and says which of some keys are seen by some queries of the same sequence."""
    is_partial: bool = False
    """Whether queries see further keys in another call. Backward then gets the results of both calls, merged."""
    queries: tuple[Tensor, list[int]] | None = None
    """The queries' own `cu_seqlens` and `bounds`, if any sequence may begin with a prefix. Only flash attention and the
    CPU's kernel take that."""

    @property
    def lengths(self) -> list[int]:
        return [end - start for start, end in pairwise(self.bounds)]

    def query_bounds(self, num_queries: int) -> list[int]:
        prefix = self.bounds[-1] - num_queries
        return self.queries[1] if self.queries else [0, *(bound - prefix for bound in self.bounds[1:])]


def queries_per_block(heads: float, keys: float, device: str) -> int:
    """Return the size of a block whose queries see up to `keys` keys each."""
    return int(min(max(_MAX_SCORES // max(1, heads * keys) // _MIN_QUERIES, 1) * _MIN_QUERIES, _MAX_QUERIES[device]))


def forward(qkv: Sequence[Tensor], options: AttentionOptions) -> Results:
    query, key, value = qkv
    (tokens, heads, _), kv_heads = query.shape, key.shape[1]
    output = query.new_empty(tokens, heads, value.shape[-1])
    logsumexp = query.new_empty((heads, tokens), dtype=at_least_fp32(query.dtype))
    seeds = torch.randint(2**62, (2,), device=query.device) if options.dropout else query.new_zeros(2, dtype=torch.long)
    for queries, keys, is_hidden in _blocks(query, options):
        scores = _scores(_fold(query[queries], kv_heads), key[keys].transpose(0, 1), options)
        weights = _hide(scores, is_hidden).softmax(-1)
        # The largest weight is exp(largest score - logsumexp), which spares a second pass of exponentials.
        logsumexp[:, queries] = (scores.amax(-1) - weights.amax(-1).log()).view(heads, -1)
        if options.dropout:
            weights *= _is_kept(seeds, query, len(key), queries, keys, options.dropout).view_as(weights)
        output[queries] = _unfold(weights.to(value.dtype) @ value[keys].transpose(0, 1), heads)
        del scores, weights  # or they would live beside the next block's
    return output.div_(1 - options.dropout) if options.dropout else output, logsumexp, seeds.view(torch.uint64)


def backward(
    grad_output: Tensor, results: Sequence[Tensor], qkv: Sequence[Tensor], options: AttentionOptions
) -> list[Tensor]:
    (output, logsumexp, seeds), (query, key, value) = results, qkv
    heads, kv_heads, wide = query.shape[1], key.shape[1], logsumexp.dtype
    grad_query = query.new_empty(query.shape)
    grad_key, grad_value = (each.new_zeros(each.shape, dtype=wide) for each in (key, value))
    for queries, keys, is_hidden in _blocks(query, options):
        own_query, own_grad = (_fold(each[queries], kv_heads) for each in (query, grad_output))
        own_key, own_value = key[keys].transpose(0, 1), value[keys].transpose(0, 1)
        scores = _scores(own_query, own_key, options)
        slopes = (scores / options.softcap).square_().neg_().add_(1) if options.softcap else None
        weights = _hide(scores, is_hidden).sub_(logsumexp[:, queries].reshape(kv_heads, -1, 1)).exp_()
        grad_scores, kept_weights = (own_grad @ own_value.mT).to(wide), weights
        if options.dropout:
            is_kept = _is_kept(seeds.view(torch.long), query, len(key), queries, keys, options.dropout)
            is_kept = is_kept.view_as(weights)
            grad_scores.mul_(is_kept).div_(1 - options.dropout)
            kept_weights = (weights * is_kept).div_(1 - options.dropout)
        grad_value[keys].add_((kept_weights.to(value.dtype).mT @ own_grad).transpose(0, 1))
        grad_scores.mul_(weights)
        # If a block has all of its queries' keys, this sum needn't come from the rounded output.
        terms = own_grad.to(wide) * _fold(output[queries], kv_heads) if options.is_partial else grad_scores
        grad_scores.addcmul_(weights, terms.sum(-1, keepdim=True), value=-1)
        grad_scores = (grad_scores if slopes is None else grad_scores.mul_(slopes)).to(query.dtype)
        grad_query[queries] = _unfold(_matmul(grad_scores, own_key, options.scale), heads)
        grad_key[keys].add_(_matmul(grad_scores.mT, own_query, options.scale).transpose(0, 1))
        del scores, slopes, weights, kept_weights, grad_scores, terms
    return [grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)]


def _blocks(query: Tensor, options: AttentionOptions) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each block's queries, the keys that any of them sees, and which pairs of those are hidden."""
    heads, bounds = query.shape[1], options.bounds
    tokens, prefix = bounds[-1], bounds[-1] - len(query)
    window = min(options.window or tokens, max(options.lengths))
    size = queries_per_block(heads, window, query.device.type)
    if options.mask is not None:
        for first, last in pairwise(bounds):
            for start in range(first, last, size):
                queries, keys = slice(start, min(start + size, last)), slice(first, last)
                yield queries, keys, ~options.mask(queries, keys)
        return
    indices = torch.arange(tokens, device=query.device, dtype=torch.int32)
    sequence_starts = options.cu_seqlens[torch.bucketize(indices, options.cu_seqlens, right=True) - 1]
    first_keys = torch.maximum(sequence_starts, indices - (window - 1))
    for start in range(prefix, tokens, size):
        queries = slice(start, min(start + size, tokens))
        first = max(bounds[bisect_right(bounds, start) - 1], start - window + 1)
        keys = slice(first // 8 * 8, queries.stop)  # cuBLAS is the faster on multiples of 8
        is_hidden = (indices[keys] < first_keys[queries, None]) | (indices[keys] > indices[queries, None])
        yield slice(start - prefix, queries.stop - prefix), keys, is_hidden


def _fold(states_THD: Tensor, kv_heads: int) -> Tensor:
    """Make `[kv_heads, group * tokens, head_dim]`. Heads that share keys share a matmul, so no key is repeated."""
    return states_THD.transpose(0, 1).reshape(kv_heads, -1, states_THD.shape[-1])


def _unfold(folded: Tensor, heads: int) -> Tensor:
    return folded.view(heads, -1, folded.shape[-1]).transpose(0, 1)


def _matmul(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """The product is scaled before it is rounded, so fp16 doesn't overflow."""
    return left.new_empty(*left.shape[:2], right.shape[2]).baddbmm_(left, right, beta=0, alpha=scale)


def _scores(query: Tensor, key: Tensor, options: AttentionOptions) -> Tensor:
    scores = _matmul(query, key.mT, options.scale / (options.softcap or 1)).to(at_least_fp32(query.dtype))
    return scores.tanh_().mul_(options.softcap) if options.softcap else scores


def _hide(scores: Tensor, is_hidden: Tensor) -> Tensor:
    scores.view(-1, *is_hidden.shape).masked_fill_(is_hidden, torch.finfo(scores.dtype).min)
    return scores


def _is_kept(seeds: Tensor, query: Tensor, num_keys: int, queries: slice, keys: slice, rate: float) -> Tensor:
    """Hash each weight's index with the seed. Backward then gets the same mask, and the host needn't read the seed."""
    (tokens, heads, _), (step, *factors) = query.shape, _SPLITMIX64
    rows = torch.arange(heads * tokens, device=query.device).view(heads, tokens, 1)[:, queries]
    bits = (rows * num_keys * step + seeds[0]) + torch.arange(keys.start, keys.stop, device=query.device) * step
    for factor in factors:
        bits.bitwise_xor_((bits >> 32).bitwise_and_(2**32 - 1)).mul_(factor)
    return bits >= min(int(rate * 2**64), 2**64 - 1) - 2**63
