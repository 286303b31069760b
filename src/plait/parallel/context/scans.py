"""The convolutions and scans of recurrent layers, over sequences whose tokens lie on several ranks.

The rest of such a layer works on each token alone. A scan exchanges tokens for heads, as Ulysses does for attention. A
convolution looks back only a few tokens, so each chunk just gets those before it, which are called its halo.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from plait.kernels.recurrent.scans import ScanCall, ShardedSequences
from plait.kernels.recurrent.sequences import PackedSequences
from plait.parallel.context import ulysses
from plait.parallel.context.zigzag import Zigzag


class ContextSequences(ShardedSequences):
    """Unpacked sequences go the same way as packed ones, since their padding is a segment of its own."""

    def __init__(self, zigzag: Zigzag, lengths: Sequence[Sequence[int]], device: torch.device, is_packed: bool) -> None:
        self._zigzag, self._lengths, self._sequences = zigzag, lengths, PackedSequences(lengths, device)
        self.tokens, self.whole = len(lengths) * zigzag.shard_size, self._sequences if is_packed else None
        self._with_halos: dict[int, PackedSequences] = {}

    def run(self, call: ScanCall) -> Tensor:
        return (
            self._scan(call) if call.scan.look_back is None else self._convolve(call, call.scan.look_back(call.others))
        )

    def _convolve(self, call: ScanCall, halo: int) -> Tensor:
        [(name, tokens)], group, size = call.tokens.items(), self._zigzag.group, self._zigzag.chunk_size
        chunks_B2SC = tokens.unflatten(0, (-1, 2, size))
        # Chunks that are shorter than the halo are sent whole, and it then spans several of them.
        tail = min(max(halo, 1), size)
        tails = Zigzag(group, 2 * group.size * tail).all_gather(chunks_B2SC[:, :, -tail:].flatten(1, 2), dim=1)
        tails = nn.functional.pad(tails, (0, 0, halo, 0))
        halos = torch.stack([tails.narrow(1, chunk * tail, halo) for chunk in self._own_chunks()], dim=1)
        extended = torch.cat([halos, chunks_B2SC], dim=2).flatten(0, 2)
        output = replace(call, tokens={name: extended}).run(self._segments_with_halos(halo))
        return output.unflatten(0, (-1, halo + size))[:, halo:].flatten(0, 1)

    def _own_chunks(self) -> tuple[int, int]:
        group = self._zigzag.group
        return group.rank, 2 * group.size - 1 - group.rank

    def _segments_with_halos(self, halo: int) -> PackedSequences:
        if halo not in self._with_halos:
            size = self._zigzag.chunk_size
            windows = [(chunk * size - halo, (chunk + 1) * size) for chunk in self._own_chunks()]
            edges = [np.cumsum([0, *lengths]) for lengths in self._lengths]
            cut = [np.diff(np.union1d(own.clip(*window), window)).tolist() for own in edges for window in windows]
            self._with_halos[halo] = PackedSequences(cut, self._sequences.device)
        return self._with_halos[halo]

    def _scan(self, call: ScanCall) -> Tensor:
        like = call.tokens[call.scan.like_output]
        heads = ulysses.heads_by_rank(like.shape[1], self._zigzag.group.size)
        own = heads[self._zigzag.group.rank]
        tokens = {
            name: self._to_heads(each[:, None], heads).squeeze(1)
            if name in call.scan.shared
            else self._to_heads(each, heads)
            for name, each in call.tokens.items()
        }
        names = [name for name in call.scan.per_head if call.others.get(name) is not None]
        weights = {name: call.others[name][own.start : own.stop] for name in names}
        if own:
            output = replace(call, tokens=tokens, others=call.others | weights).run(self._sequences)
        else:
            output = ulysses.without_heads(tokens[call.scan.like_output], (tokens | weights).values())
        # torch's code may return fp32 where a kernel doesn't, and each rank decides alone which of them runs.
        output_BLHD = output.to(like.dtype).reshape(
            len(self._lengths), self._zigzag.length, len(own), like[0, 0].numel()
        )
        return ulysses.to_tokens(output_BLHD, heads, self._zigzag).view(like.shape)

    def _to_heads(self, shard: Tensor, heads: list[range]) -> Tensor:
        """Turn `[tokens, groups, ...]` of this rank's tokens into all tokens of the groups that its heads read."""
        group_size, own = heads[-1].stop // shard.shape[1], heads[self._zigzag.group.rank]
        shard_BSHD = shard.reshape(len(self._lengths), self._zigzag.shard_size, shard.shape[1], -1)
        whole = ulysses.to_heads(shard_BSHD, [ulysses.kv_heads_of(each, group_size) for each in heads], self._zigzag)
        whole = ulysses.in_equal_groups(whole, own, group_size) if own else whole
        return whole.reshape(self._sequences.tokens, whole.shape[2], *shard.shape[2:])
