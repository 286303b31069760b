"""Attention of a rank's own queries, for all heads, over all-gathered keys and values.

Only the shards are saved, and backward all-gathers again. B counts sequences, S the tokens of a shard, H heads and D a
head's features.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait.kernels import flash
from plait.kernels.blockwise_attention import AttentionOptions
from plait.parallel.context.zigzag import Zigzag


class Chunk(NamedTuple):
    """Consecutive queries, and the keys that they see. Both count tokens through all sequences."""

    queries: slice
    """In the shard."""
    keys: slice
    """In the whole. They end with the queries' own."""
    lengths: list[int]
    """Of the packed rows among the keys, of which only the first may begin before the queries."""

    @property
    def prefix(self) -> int:
        return self.keys.stop - self.keys.start - (self.queries.stop - self.queries.start)


def chunks_of(rank: int, zigzag: Zigzag, lengths: Sequence[int], window: int | None) -> list[Chunk]:
    """Return a rank's chunks of sequences that are packed with rows of these lengths."""
    bounds, chunks = [0, *accumulate(lengths)], []
    for sequence, offset in enumerate(range(0, bounds[-1], zigzag.length)):
        for half, span in enumerate(zigzag.spans(rank)):
            if not span:
                continue
            start, stop = offset + span.start, offset + span.stop
            row = bisect_right(bounds, start)
            first = max(bounds[row - 1], start - window + 1 if window else 0)
            edges = [first, *bounds[row : bisect_left(bounds, stop)], stop]
            local = sequence * zigzag.shard_size + half * zigzag.chunk_size
            sizes = [end - begin for begin, end in pairwise(edges)]
            chunks.append(Chunk(slice(local, local + len(span)), slice(first, stop), sizes))
    return chunks


def attend(
    zigzag: Zigzag, calls: list[tuple[Chunk, AttentionOptions]], qkv_BSHD: list[Tensor], sinks: Tensor | None
) -> Tensor:
    return _Attention.apply(zigzag, calls, sinks, *qkv_BSHD)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, zigzag: Zigzag, calls: list[tuple[Chunk, AttentionOptions]], sinks: Tensor | None, *qkv_BSHD: Tensor
    ) -> Tensor:
        query, key, value = _with_whole_kv(zigzag, qkv_BSHD)
        output, statistics = query.new_zeros(*qkv_BSHD[0].shape[:3], value.shape[2]), list[Tensor]()
        for (queries, keys, _), options in calls:
            own, *others = flash.forward([query[queries], key[keys], value[keys]], sinks, options)
            output.flatten(0, 1)[queries] = own
            statistics += others
        ctx.zigzag, ctx.calls = zigzag, calls
        ctx.save_for_backward(sinks, output, *qkv_BSHD, *statistics)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        zigzag, (sinks, output, *saved) = ctx.zigzag, ctx.saved_tensors
        qkv, statistics = _with_whole_kv(zigzag, saved[:3]), iter(saved[3:])
        grads = [each.new_zeros(each.shape) for each in (*qkv, sinks) if each is not None]
        grad_output, output_THD = grad_output.flatten(0, 1), output.flatten(0, 1)
        for (queries, keys, _), options in ctx.calls:
            spans = queries, keys, keys, slice(None)
            results = output_THD[queries], next(statistics), next(statistics)
            inputs = [each[span] for each, span in zip(qkv, spans, strict=False)]
            found = flash.backward(grad_output[queries], results, inputs, sinks, options)
            for grad, span, own in zip(grads, spans, found, strict=False):
                grad[span] += own
            del inputs, found, own
        del qkv
        grad_query, grad_key, grad_value = (grad.unflatten(0, (len(output), -1)) for grad in grads[:3])
        grad_key, grad_value = (zigzag.group.reduce_scatter(zigzag.split(grad, 1)) for grad in (grad_key, grad_value))
        return None, None, None if sinks is None else grads[3], grad_query, grad_key, grad_value


def _with_whole_kv(zigzag: Zigzag, qkv_BSHD: Sequence[Tensor]) -> list[Tensor]:
    wholes = (zigzag.join(zigzag.group.all_gather(shard), dim=1) for shard in qkv_BSHD[1:])
    return [each.flatten(0, 1) for each in (qkv_BSHD[0], *wholes)]
