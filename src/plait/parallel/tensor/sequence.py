"""Sequence parallel: outside the tensor-parallel regions, each rank has only its own shard of the sequence."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from plait import compat
from plait.data.packing import MicroBatch
from plait.distributed.comm import Group, Pending, uncompiled, with_adjoint
from plait.parallel.output import ActivationLayout


class SequenceParallel(ActivationLayout):
    """Moves between whole sequences and equal shards of them. The last shards are padded with zeros."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._micro_batch: MicroBatch | None = None
        self.all_gather_to_tp_region = uncompiled(self._to_tp_region, self.empty_whole)
        """All-gather before a column-parallel layer, and reduce-scatter in backward."""
        self.reduce_scatter_from_tp_region = uncompiled(self._from_tp_region, self._empty_shard)
        """Reduce-scatter after a row-parallel layer, and all-gather in backward."""

    @contextmanager
    def activate(self, micro_batch: MicroBatch) -> Iterator[None]:
        self._micro_batch = micro_batch
        if (ids := micro_batch.inputs["input_ids"]).is_cuda:  # a compiled block reads the length from them
            compat.mark_dynamic(ids, dim=1)
        try:
            yield
        finally:
            self._micro_batch = None

    @property
    def _length(self) -> int:
        """The length to which an all-gather trims its padding."""
        assert self._micro_batch is not None, "the pass must run inside `root.activate(context)`"
        return self._micro_batch.inputs["input_ids"].shape[1]

    def scatter(self, whole: torch.Tensor) -> torch.Tensor:
        """Keep this rank's shard, before the first layer."""
        length = whole.shape[-2]
        return with_adjoint(whole, self._own_shard, lambda grad: self._all_gather(grad, length))

    def gather(self, shard: torch.Tensor) -> torch.Tensor:
        """All-gather after the last layer, from where all ranks do the same again."""
        return with_adjoint(shard, lambda shard: self._all_gather(shard, self._length), self._own_shard)

    def empty_whole(self, shard: torch.Tensor) -> torch.Tensor:
        return shard.new_empty(*shard.shape[:-2], self._whole_length(shard), shard.shape[-1])

    def _empty_shard(self, whole: torch.Tensor) -> torch.Tensor:
        *batch, length, features = whole.shape
        return whole.new_empty(*batch, (length + self._group.size - 1) // self._group.size, features)

    def _whole_length(self, shard: torch.Tensor) -> int:
        # Where the model has flattened the batch, padding lies all over it, and does no harm.
        return self._length if shard.ndim > 2 else shard.shape[0] * self._group.size

    def _to_tp_region(self, shard: torch.Tensor) -> torch.Tensor:
        return with_adjoint(shard, self.all_gather, self._reduce_scatter)

    def all_gather(self, shard: torch.Tensor) -> torch.Tensor:
        return self._all_gather(shard, self._whole_length(shard))

    def start_reduce_scatter(self, partial: torch.Tensor) -> Pending:
        return self._group.start_reduce_scatter(self._shards(partial))

    def _from_tp_region(self, partial: torch.Tensor) -> torch.Tensor:
        length = partial.shape[-2]
        return with_adjoint(partial, self._reduce_scatter, lambda grad: self._all_gather(grad, length))

    def _shards(self, whole: torch.Tensor) -> torch.Tensor:
        missing = -whole.shape[-2] % self._group.size
        padded = nn.functional.pad(whole, (0, 0, 0, missing)) if missing else whole
        return padded.unflatten(-2, (self._group.size, -1)).movedim(-3, 0)

    def _own_shard(self, whole: torch.Tensor) -> torch.Tensor:
        return self._shards(whole)[self._group.rank].clone(memory_format=torch.contiguous_format)

    def _reduce_scatter(self, partial: torch.Tensor) -> torch.Tensor:
        return self._group.reduce_scatter(self._shards(partial))

    def _all_gather(self, shard: torch.Tensor, length: int) -> torch.Tensor:
        return self._group.all_gather(shard).movedim(0, -3).flatten(-3, -2)[..., :length, :].contiguous()
