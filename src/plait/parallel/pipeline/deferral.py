"""Putting off the gradients of linear layers' weights, which no other stage waits for, into time that would be idle."""

from collections.abc import Iterable

from torch import nn

from plait.models import linear
from plait.parallel.multiplication import Owed, multiplication_of


class Deferral:
    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._owed: dict[nn.Module, list[Owed]] = {block: [] for block in blocks}
        for block, owed in self._owed.items():
            for layer in block.modules():
                if linear.is_plain(layer):
                    multiplication_of(layer).owed = owed

    def take(self, blocks: Iterable[nn.Module]) -> dict[nn.Module, list[Owed]]:
        """What the last backward pass through these blocks has left to do."""
        taken = {block: self._owed[block].copy() for block in blocks}
        for block in taken:
            self._owed[block].clear()
        return taken
