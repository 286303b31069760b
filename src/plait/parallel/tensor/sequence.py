"""Sequence parallel: outside the split parts of a block, each rank has only its own stretch of the tokens."""

import torch
from torch import nn

from plait.distributed.comm import Group, with_adjoint
from plait.parallel.output import ActivationLayout


class SequenceParallel(ActivationLayout):
    """Moves between whole lanes and equal stretches of them. The last stretches are filled up with zeros."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._length = 0

    def turn_to(self, length: int) -> None:
        self._length = length

    def scatter(self, whole: torch.Tensor) -> torch.Tensor:
        """Before the first block."""
        length = whole.shape[-2]
        return with_adjoint(whole, self._own, lambda slopes: self._join(slopes, length))

    def gather(self, own: torch.Tensor) -> torch.Tensor:
        """After the last block, where all ranks do the same again."""
        return with_adjoint(own, lambda own: self._join(own, self._length), self._own)

    def enter_part(self, own: torch.Tensor) -> torch.Tensor:
        """In place of a sum in backward."""
        # Lanes that the model has flattened have their filling all over, and it comes to no harm there.
        length = self._length if own.ndim > 2 else len(own) * self._group.size
        return with_adjoint(own, lambda own: self._join(own, length), self._sum_own)

    def leave_part(self, partial: torch.Tensor) -> torch.Tensor:
        """In place of a sum in forward."""
        length = partial.shape[-2]
        return with_adjoint(partial, self._sum_own, lambda slopes: self._join(slopes, length))

    def _all(self, whole: torch.Tensor) -> torch.Tensor:
        missing = -whole.shape[-2] % self._group.size
        filled = nn.functional.pad(whole, (0, 0, 0, missing)) if missing else whole
        return filled.unflatten(-2, (self._group.size, -1)).movedim(-3, 0)

    def _own(self, whole: torch.Tensor) -> torch.Tensor:
        return self._all(whole)[self._group.rank].clone(memory_format=torch.contiguous_format)

    def _sum_own(self, partial: torch.Tensor) -> torch.Tensor:
        return self._group.reduce_scatter(self._all(partial))

    def _join(self, own: torch.Tensor, length: int) -> torch.Tensor:
        return self._group.all_gather(own).movedim(0, -3).flatten(-3, -2)[..., :length, :].contiguous()
