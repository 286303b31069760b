"""Attention over sequences whose tokens lie on several ranks, by Ulysses or with all-gathered keys and values."""

from torch import Tensor

from plait.errors import Refusal
from plait.kernels import flash
from plait.kernels.attention import Attention, VarlenMask
from plait.kernels.blockwise_attention import AttentionOptions
from plait.parallel.context import cost, gathered_kv, ulysses
from plait.parallel.context.gathered_kv import Chunk
from plait.parallel.context.zigzag import Zigzag


class ContextAttention:
    """Serves one micro-batch. Layers of one shape and mask share the choice of algorithm, and its uploads."""

    def __init__(self, zigzag: Zigzag, gathers_kv: bool | None = None) -> None:
        self._zigzag, self._gathers_kv = zigzag, gathers_kv
        self._chunks: dict[object, list[tuple[Chunk, flash.CuSeqlens]] | None] = {}

    def __call__(self, attention: Attention, qkv_BSHD: list[Tensor], sinks: Tensor | None) -> Tensor:
        """Return the output for this rank's tokens, `[batch, shard, heads, head_dim]` like the inputs."""
        mask, (query, key, _) = attention.mask, qkv_BSHD
        if mask.rule and mask.shape[2] != self._zigzag.length:
            raise Refusal(
                "Context ranks have only their own token_type_ids, from which this model makes a mask over whole "
                "rows. Leave that key out of the batch, or set layout.context=1."
            )
        if mask.rule or mask.lookahead:
            return _with_all_to_all(self._zigzag, attention, qkv_BSHD, sinks)
        shape = cost.AttentionShape(query.shape[2], key.shape[2], query.shape[3], mask.window)
        if (layer := (shape, *mask.lengths)) not in self._chunks:
            self._chunks[layer] = self._chunks_to_gather_for(shape, mask, query)
        if (chunks := self._chunks[layer]) is None:
            return _with_all_to_all(self._zigzag, attention, qkv_BSHD, sinks)
        options = attention.scale, mask.window, attention.softcap, attention.dropout
        calls = [(chunk, AttentionOptions(own.on_device, own.on_host.tolist(), *options)) for chunk, own in chunks]
        return gathered_kv.attend(self._zigzag, calls, qkv_BSHD, sinks)

    def _chunks_to_gather_for(
        self, shape: cost.AttentionShape, mask: VarlenMask, query: Tensor
    ) -> list[tuple[Chunk, flash.CuSeqlens]] | None:
        zigzag = self._zigzag
        if (gathers_kv := self._gathers_kv) is None:
            gathers_kv = cost.gathers_kv(shape, zigzag, mask.lengths, query.device.type, query.dtype.itemsize)
        if not gathers_kv:
            return None
        chunks = gathered_kv.chunks_of(zigzag.group.rank, zigzag, mask.lengths, mask.window)
        return [(chunk, flash.CuSeqlens.of(chunk.lengths, query.device)) for chunk in chunks]


def _with_all_to_all(zigzag: Zigzag, attention: Attention, qkv_BSHD: list[Tensor], sinks: Tensor | None) -> Tensor:
    query, key, value = qkv_BSHD
    group_size, rank = query.shape[2] // key.shape[2], zigzag.group.rank
    heads = ulysses.heads_by_rank(query.shape[2], zigzag.group.size)
    kv_heads, own = [ulysses.kv_heads_of(each, group_size) for each in heads], heads[rank]
    query = ulysses.to_heads(query, heads, zigzag)
    key, value = (ulysses.to_heads(each, kv_heads, zigzag) for each in (key, value))
    if own:
        key, value = (ulysses.in_equal_groups(each, own, group_size) for each in (key, value))
        output = attention([query, key, value], None if sinks is None else sinks[own.start : own.stop])
    else:
        output = ulysses.without_heads(value, [query, key, sinks])
    return ulysses.to_tokens(output, heads, zigzag)
