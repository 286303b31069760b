"""Putting off the gradients of linear layers' weights, which no other stage waits for, into time that would be idle."""

from collections.abc import Iterable

from torch import nn

from plait.models import linear
from plait.parallel.multiplication import DeferredWeightGrad, linear_forward


class WeightGradStore:
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._owed: dict[nn.Module, list[DeferredWeightGrad]] = {block: [] for block in blocks}
        for block, owed in self._owed.items():
            for layer in block.modules():
                if linear.is_plain(layer):
                    linear_forward(layer).owed = owed

    def take(self, blocks: Iterable[nn.Module]) -> dict[nn.Module, list[DeferredWeightGrad]]:
        """What the last backward pass through these blocks has left to do."""
        taken = {block: self._owed[block].copy() for block in blocks}
        for block in taken:
            self._owed[block].clear()
        return taken
