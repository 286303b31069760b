"""Which tokens of a sequence each context rank holds, and moving between its shard and the whole.

As in Megatron, a sequence is cut into two chunks for each rank, which gets one from the front and its mirror image from
the back. Causal attention, and the targets of a reply at a row's end, then cost every rank about the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from plait.distributed.comm import Group, with_adjoint


@dataclass(frozen=True)
class Zigzag:
    """The shards of sequences of one length. All have the same size, and what lies past the end is zeros."""

    group: Group
    length: int

    @classmethod
    def planned(cls, ranks: int, length: int) -> "Zigzag":
        """Return one for counting, which has no ranks to talk to."""
        group = Group()
        group.size = ranks
        return cls(group, length)

    @property
    def chunk_size(self) -> int:
        return -(-self.length // (2 * self.group.size))

    @property
    def shard_size(self) -> int:
        return 2 * self.chunk_size

    def spans(self, rank: int) -> list[range]:
        """Return the tokens of a rank's two chunks. Those at the end may be short or empty."""
        starts = (chunk * self.chunk_size for chunk in (rank, 2 * self.group.size - 1 - rank))
        return [range(min(start, self.length), min(start + self.chunk_size, self.length)) for start in starts]

    def locate(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return which of some indices into the flattened `[batch, length]` lie in this rank's shard, and where."""
        sequences, tokens = np.divmod(indices, self.length)
        chunks, offsets = np.divmod(tokens, self.chunk_size)
        is_back = chunks == 2 * self.group.size - 1 - self.group.rank
        found = np.flatnonzero(is_back | (chunks == self.group.rank))
        return found, (sequences * self.shard_size + is_back * self.chunk_size + offsets)[found]

    def chunks(self, whole: Tensor, dim: int, rank: int) -> list[Tensor]:
        """Return the views and the padding that make up a rank's shard."""
        parts = []
        for span in self.spans(rank):
            parts.append(whole.narrow(dim, span.start, len(span)))
            if missing := self.chunk_size - len(span):
                shape = list(whole.shape)
                shape[dim] = missing
                parts.append(whole.new_zeros(shape))
        return parts

    def own(self, whole: Tensor, dim: int) -> Tensor:
        """Keep this rank's shard. The other tokens get no gradient from this rank."""
        return torch.cat(self.chunks(whole, dim, self.group.rank), dim)

    def split(self, whole: Tensor, dim: int) -> Tensor:
        """Return all ranks' shards, stacked."""
        shape = list(whole.shape)
        shape[dim] = self.shard_size
        shards = whole.new_empty(self.group.size, *shape)
        for rank, shard in enumerate(shards):
            torch.cat(self.chunks(whole, dim, rank), dim, out=shard)
        return shards

    def join(self, shards: Sequence[Tensor] | Tensor, dim: int) -> Tensor:
        """Put all ranks' shards together, in the order of their tokens and without padding."""
        chunks = [
            (span.start, shard.narrow(dim, half * self.chunk_size, len(span)))
            for rank, shard in enumerate(shards)
            for half, span in enumerate(self.spans(rank))
        ]
        return torch.cat([chunk for _, chunk in sorted(chunks, key=lambda pair: pair[0])], dim).contiguous()

    def all_gather(self, shard: Tensor, dim: int) -> Tensor:
        """Return the whole sequences. Backward reduce-scatters, since each rank goes on to do other work with them."""
        return with_adjoint(
            shard,
            lambda shard: self.join(self.group.all_gather(shard), dim),
            lambda grad: self.group.reduce_scatter(self.split(grad, dim)),
        )
