"""Ulysses: all-to-alls turn a rank's tokens of all heads into all tokens of some heads, and back.

B counts sequences, L their tokens, S the tokens of a shard, H heads and D a head's features.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from math import gcd

import torch
from torch import Tensor

from plait.distributed.comm import with_adjoint
from plait.parallel.context.zigzag import Zigzag


def heads_by_rank(heads: int, ranks: int) -> list[range]:
    """Deal heads out as evenly as they go. With more ranks than heads, some get none."""
    return [range(heads * rank // ranks, heads * (rank + 1) // ranks) for rank in range(ranks)]


def kv_heads_of(query_heads: range, group_size: int) -> range:
    """Return the key/value heads that some query heads read, of which `group_size` share one."""
    return range(query_heads.start // group_size, -(-query_heads.stop // group_size)) if query_heads else range(0)


def in_equal_groups(kv_BLHD: Tensor, query_heads: range, group_size: int) -> Tensor:
    """Kernels want as many query heads for each key/value head, and a rank may have only a part of a group."""
    counts = [*Counter(head // group_size for head in query_heads).values()]
    if min(counts) == max(counts):
        return kv_BLHD
    copies = [head for head, count in zip(kv_BLHD.unbind(2), counts, strict=True) for _ in range(count // gcd(*counts))]
    return torch.stack(copies, dim=2)


def to_heads(shard_BSHD: Tensor, heads: Sequence[range], zigzag: Zigzag) -> Tensor:
    """Give each rank its `heads` for all tokens, as `[B, L, H, D]`. A head may go to several ranks."""
    backward = partial(_to_tokens, heads=heads, total=shard_BSHD.shape[2], zigzag=zigzag)
    return with_adjoint(shard_BSHD, partial(_to_heads, heads=heads, zigzag=zigzag), backward)


def to_tokens(own_BLHD: Tensor, heads: Sequence[range], zigzag: Zigzag) -> Tensor:
    """Give each rank its tokens of all heads, as `[B, S, H, D]`."""
    forward = partial(_to_tokens, heads=heads, total=max(own.stop for own in heads), zigzag=zigzag)
    return with_adjoint(own_BLHD, forward, partial(_to_heads, heads=heads, zigzag=zigzag))


def without_heads(empty: Tensor, inputs: Iterable[Tensor | None]) -> Tensor:
    """Return the output of a rank that has no head, so that it reaches the same collectives as those that have.

    It depends on all inputs, for backward. A product saves tensors, at which a recomputation begins and ends.
    """
    return empty * sum(each.sum().to(empty.dtype) for each in inputs if each is not None)


def _to_heads(shard_BSHD: Tensor, heads: Sequence[range], zigzag: Zigzag) -> Tensor:
    group, (batch, tokens, _, features) = zigzag.group, shard_BSHD.shape
    sizes = [batch * tokens * len(own) for own in heads]
    rows = shard_BSHD.new_empty(sum(sizes), features)
    for own, part in zip(heads, rows.split(sizes), strict=True):
        part.view(batch, tokens, len(own), features).copy_(shard_BSHD[:, :, own.start : own.stop])
    rows = group.all_to_all(rows, sizes, [sizes[group.rank]] * group.size)
    return zigzag.join(rows.view(group.size, batch, tokens, len(heads[group.rank]), features), dim=1)


def _to_tokens(own_BLHD: Tensor, heads: Sequence[range], total: int, zigzag: Zigzag) -> Tensor:
    """Where several ranks have a head, their values add up."""
    group, batch, tokens, features = zigzag.group, len(own_BLHD), zigzag.shard_size, own_BLHD.shape[3]
    sizes = [batch * tokens * len(own) for own in heads]
    rows = group.all_to_all(zigzag.split(own_BLHD, dim=1).flatten(0, 3), [sizes[group.rank]] * group.size, sizes)
    shard_BSHD, filled = rows.new_empty(batch, tokens, total, features), 0
    for own, part in zip(heads, rows.split(sizes), strict=True):
        part, shared = part.view(batch, tokens, len(own), features), max(0, min(filled, own.stop) - own.start)
        if shared:
            shard_BSHD[:, :, own.start : own.start + shared] += part[:, :, :shared]
        shard_BSHD[:, :, own.start + shared : own.stop] = part[:, :, shared:]
        filled = max(filled, own.stop)
    return shard_BSHD
