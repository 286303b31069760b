"""Ranks that compute on parts of the same tensors, and the collectives among them."""

import torch
import torch.distributed as dist

from plait.distributed import gloo


class Group:
    """A rank on its own, and what all groups have in common. No collective changes its argument."""

    rank = 0
    size = 1

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked in rank order."""
        return tensor[None]

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same bits on every rank."""
        return tensor if self.size == 1 else self.gather(tensor).sum(0)

    def sum_own(self, parts: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's `parts[self.rank]`."""
        return self.sum(parts)[self.rank]


class Processes(Group):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        stacked = tensor.new_empty((self.size, *tensor.shape))
        stacked[self.rank] = tensor
        collective = gloo.AllGather() if tensor.is_cpu else dist.all_gather_into_tensor
        collective(stacked.view(-1), stacked[self.rank].view(-1), self._group)
        return stacked

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)  # gloo is silently wrong on any other
        dist.all_reduce(total, group=self._group)
        return total

    def sum_own(self, parts: torch.Tensor) -> torch.Tensor:
        own = parts.new_empty(parts.shape[1:])
        collective = gloo.ReduceScatter() if parts.is_cpu else dist.reduce_scatter_tensor
        collective(own.view(-1), parts.clone(memory_format=torch.contiguous_format).view(-1), group=self._group)
        return own
