"""SDPA's fused CPU kernel with the signatures of `blockwise_attention`, for queries that follow a prefix of keys.

Its causal mask can't be shifted. So the prefix, which every query sees, gets a call of its own without a mask, and the
two logsumexps weigh the results. Tensors are `[tokens, heads, head_dim]`.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from plait import compat
from plait.kernels.blockwise_attention import AttentionOptions, Results
from plait.kernels.fp64 import at_least_fp32


def supports(qkv: Sequence[Tensor], options: AttentionOptions) -> bool:
    is_causal = options.mask is None and (options.window is None or options.window >= max(options.lengths))
    return is_causal and not options.softcap and not options.dropout and qkv[1].shape[2] == qkv[2].shape[2]


def forward(qkv: Sequence[Tensor], options: AttentionOptions) -> Results:
    query, key, value = qkv
    output, logsumexp = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=at_least_fp32(query.dtype))
    for queries, keys, is_causal in _calls(len(query), options):
        inputs = [_heads_first(each) for each in (query[queries], key[keys], value[keys])]
        found = compat.cpu_flash_forward(*inputs, 0.0, is_causal, scale=options.scale)
        own, own_logsumexp = map(_tokens_first, found)
        if is_causal:
            output[queries], logsumexp[queries] = own, own_logsumexp
        else:
            output[queries].lerp_(own, (own_logsumexp - logsumexp[queries]).sigmoid()[..., None].to(own.dtype))
            logsumexp[queries] = torch.logaddexp(logsumexp[queries], own_logsumexp)
    return output, logsumexp.T.contiguous(), query.new_empty(2, dtype=torch.uint64)


def backward(
    grad_output: Tensor, results: Sequence[Tensor], qkv: Sequence[Tensor], options: AttentionOptions
) -> list[Tensor]:
    """Given the merged output and logsumexp, each call finds its own part of the softmax."""
    grads, by_query = [torch.zeros_like(each) for each in qkv], (grad_output, results[0], results[1].T.contiguous())
    for queries, keys, is_causal in _calls(len(grad_output), options):
        spans = queries, keys, keys
        grad, output, logsumexp = (_heads_first(each[queries]) for each in by_query)
        inputs = [_heads_first(each[span]) for each, span in zip(qkv, spans, strict=True)]
        found = compat.cpu_flash_backward(grad, *inputs, output, logsumexp, 0.0, is_causal, scale=options.scale)
        for total, span, own in zip(grads, spans, found, strict=True):
            total[span] += _tokens_first(own)
    return grads


def _calls(num_queries: int, options: AttentionOptions) -> Iterator[tuple[slice, slice, bool]]:
    """Yield the queries and keys of each call, and whether it is causal. A sequence's prefix comes second."""
    spans = zip(pairwise(options.query_bounds(num_queries)), pairwise(options.bounds), strict=True)
    for (start, stop), (first_key, last_key) in spans:
        first_own = last_key - (stop - start)
        yield slice(start, stop), slice(first_own, last_key), True
        if first_own > first_key:
            yield slice(start, stop), slice(first_key, first_own), False


def _heads_first(states: Tensor) -> Tensor:
    return states[None].transpose(1, 2)


def _tokens_first(states: Tensor) -> Tensor:
    return states[0].transpose(0, 1)
