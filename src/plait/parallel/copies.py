"""Adding up the gradients of copies that did different work, once a step and in the masters' precision."""

import torch
import torch.distributed as dist
from torch import nn

from plait.distributed.mesh import Mesh
from plait.models.tree import tensor_at
from plait.plan.table import Entry, Rectangle, Table, local


class Copies:
    """Every holder adds the same terms in the same order, so copies stay bit-equal."""

    def __init__(self, root: nn.Module, table: Table, mesh: Mesh) -> None:
        self._root, self._mesh = root, mesh
        summed = [entry for entry in table.values() if entry.trains and entry.is_summed]
        self._dtype = summed[0].dtype if summed else None
        self._shared = [
            (entry, rectangle, ranks)
            for entry in summed
            for rectangle in entry.rectangles
            if mesh.rank in rectangle.holders and len(ranks := self._terms(entry, rectangle)) > 1
        ]

    def add_up(self) -> None:
        if self._dtype is None:
            return
        me = self._mesh.rank
        own = [self._gradient(entry)[rectangle.holders[me].index] for entry, rectangle, _ in self._shared]
        letters: list[list[torch.Tensor]] = [[] for _ in range(self._mesh.size)]
        for gradient, (_, _, ranks) in zip(own, self._shared, strict=True):
            for rank in ranks:
                letters[rank].append(gradient.flatten())
        sizes = [sum(map(len, letter)) for letter in letters]
        nothing = torch.empty(0, dtype=self._dtype, device=self._mesh.device)
        outgoing = torch.cat([nothing, *(term for letter in letters for term in letter)])
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, sizes, sizes)
        terms = [
            iter(received.split([len(term) for term in letter]))
            for received, letter in zip(incoming.split(sizes), letters, strict=True)
        ]
        for gradient, (_, _, ranks) in zip(own, self._shared, strict=True):
            gradient.zero_()
            for rank in ranks:
                gradient += next(terms[rank]).view(gradient.shape)

    def _terms(self, entry: Entry, rectangle: Rectangle) -> list[int]:
        """The holders to add up. Data parallel has already done so over replicas, and for scalars over shards."""
        here = self._mesh.place_of(self._mesh.rank)
        places = {rank: self._mesh.place_of(rank) for rank in sorted(rectangle.holders)}
        return [
            rank
            for rank, place in places.items()
            if place.replica == here.replica and (entry.shape or place.shard == here.shard)
        ]

    def _gradient(self, entry: Entry) -> torch.Tensor:
        parameter = tensor_at(self._root, entry.path)
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return local(parameter.grad)
