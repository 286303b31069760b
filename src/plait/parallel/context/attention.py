"""Attention over sequences whose tokens lie on several ranks."""

from collections import Counter
from math import gcd

import torch
from torch import Tensor

from plait.kernels.attention import Attention
from plait.parallel.context import ulysses
from plait.parallel.context.zigzag import Zigzag


def context_attention(zigzag: Zigzag, attention: Attention, qkv_BSHD: list[Tensor], sinks: Tensor | None) -> Tensor:
    """Return attention's output for this rank's tokens, `[batch, shard, heads, head_dim]` like the inputs."""
    return _with_all_to_all(zigzag, attention, qkv_BSHD, sinks)


def _with_all_to_all(zigzag: Zigzag, attention: Attention, qkv_BSHD: list[Tensor], sinks: Tensor | None) -> Tensor:
    query, key, value = qkv_BSHD
    group_size, rank = query.shape[2] // key.shape[2], zigzag.group.rank
    heads = ulysses.heads_by_rank(query.shape[2], zigzag.group.size)
    kv_heads, own = [ulysses.kv_heads_of(each, group_size) for each in heads], heads[rank]
    query = ulysses.to_heads(query, heads, zigzag)
    key, value = (ulysses.to_heads(each, kv_heads, zigzag) for each in (key, value))
    if own:
        key, value = (_in_equal_groups(each, own, group_size) for each in (key, value))
        output = attention([query, key, value], None if sinks is None else sinks[own.start : own.stop])
    else:  # a rank without heads still joins the all-to-alls of backward
        output = value + query.sum() + key.sum()
    return ulysses.to_tokens(output, heads, zigzag)


def _in_equal_groups(kv_BLHD: Tensor, query_heads: range, group_size: int) -> Tensor:
    """Kernels want as many query heads for each key/value head, and a rank may have only a part of a group."""
    counts = [*Counter(head // group_size for head in query_heads).values()]
    if min(counts) == max(counts):
        return kv_BLHD
    copies = [head for head, count in zip(kv_BLHD.unbind(2), counts, strict=True) for _ in range(count // gcd(*counts))]
    return torch.stack(copies, dim=2)
