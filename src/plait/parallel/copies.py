"""Keeping the copies of a parameter that one model's ranks hold bit-equal, once a step and in master precision."""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from plait.distributed.mesh import Mesh
from plait.models.tree import get_tensor
from plait.plan.box import Region
from plait.plan.table import ParamSpec, ShardingTable, to_local


class _Shared(NamedTuple):
    entry: ParamSpec
    own: Region
    """The region of this rank's tensor."""
    ranks: list[int]


def _lie_alike(shared: _Shared) -> bool:
    return len({tuple((held.box, held.local) for held in shared.entry.shards_of(rank)) for rank in shared.ranks}) == 1


class ReplicaSync:
    def __init__(self, root: nn.Module, table: ShardingTable, mesh: Mesh) -> None:
        self._root, self._mesh = root, mesh
        trained = [entry for entry in table.values() if entry.trains]
        self._dtype = trained[0].dtype if trained else None
        self._summed = [
            shared
            for entry in trained
            for shared in self._shared(entry, ("pipeline", "tensor") if entry.is_summed else ("pipeline",))
        ]
        # Copies that get the same sum and lie in the same places, as tied ones on two stages do, round alike.
        self._aligned = [
            shared
            for entry in trained
            for shared in self._shared(entry, ("tensor",))
            if not (entry.is_summed and _lie_alike(shared))
        ]

    def add_up(self) -> None:
        """Sum the gradients of copies that did different work. Every holder adds the terms in the same order."""
        if self._mesh.size > self._mesh.data_size:
            gradients = [self._gradient(shared.entry)[shared.own.index] for shared in self._summed]
            for gradient, terms in zip(gradients, self._exchange(self._summed, gradients, list), strict=True):
                gradient.copy_(reduce(torch.add, terms))

    def align(self) -> None:
        """Give all tensor ranks the first one's values. Kernels round by a number's place, and their places differ."""
        if self._mesh.shape.tensor > 1:
            values = [to_local(get_tensor(self._root, shared.entry.path))[shared.own.index] for shared in self._aligned]
            # Offload's masters are pinned, so their upload could still be reading them when the host next writes.
            sent = [value if value.device == self._mesh.device else value.clone() for value in values]
            firsts = self._exchange(self._aligned, sent, lambda ranks: ranks[:1])
            for value, (first,) in zip(values, firsts, strict=True):
                value.copy_(first)

    def _shared(self, entry: ParamSpec, axes: tuple[str, ...]) -> list[_Shared]:
        """This rank's regions that others along `axes` hold too, in shards that may be cut elsewhere."""
        found, me = [], self._mesh.rank
        ignored = dict.fromkeys(axes, 0) | ({"shard": 0} if entry.shape else {})  # every shard has a scalar
        here = self._mesh.place._replace(**ignored)
        for holders in (rectangle.holders for rectangle in entry.chunks if me in rectangle.holders):
            ranks = [rank for rank in sorted(holders) if self._mesh.place_of(rank)._replace(**ignored) == here]
            found += [_Shared(entry, holders[me], ranks)] * (len(ranks) > 1)
        return found

    def _exchange(
        self, regions: list[_Shared], own: list[torch.Tensor], senders: Callable[[list[int]], list[int]]
    ) -> list[list[torch.Tensor]]:
        """For each region, what its senders have there."""
        me = self._mesh.rank
        letters: list[list[torch.Tensor]] = [[] for _ in range(self._mesh.size)]
        sizes = [0] * self._mesh.size
        for shared, tensor in zip(regions, own, strict=True):
            sending = senders(shared.ranks)
            for other in set(shared.ranks) - {me}:
                letters[other] += [tensor.flatten().to(self._mesh.device, non_blocking=True)] if me in sending else []
                sizes[other] += tensor.numel() if other in sending else 0
        nothing = torch.empty(0, dtype=self._dtype, device=self._mesh.device)
        outgoing = torch.cat([nothing, *(part for letter in letters for part in letter)])
        incoming = nothing.new_empty(sum(sizes))
        dist.all_to_all_single(incoming, outgoing, sizes, [sum(map(len, letter)) for letter in letters])
        copies = {
            device: incoming.to(device) for device in {tensor.device for tensor in own}
        }  # offload's are the host's
        starts = [0, *accumulate(sizes)]

        def next_from(rank: int, like: torch.Tensor) -> torch.Tensor:
            starts[rank] += like.numel()
            return copies[like.device][starts[rank] - like.numel() : starts[rank]].view(like.shape)

        return [
            [tensor if rank == me else next_from(rank, tensor) for rank in senders(shared.ranks)]
            for shared, tensor in zip(regions, own, strict=True)
        ]

    def _gradient(self, entry: ParamSpec) -> torch.Tensor:
        parameter = get_tensor(self._root, entry.path)
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return to_local(parameter.grad)
