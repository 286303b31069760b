"""Ranks that compute on parts of the same tensors, and the collectives among them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from plait import compat
from plait.cpu import gloo
from plait.distributed import job, shutdown


class Group:
    """A rank on its own, and what all groups have in common. No collective changes its argument."""

    rank = 0
    size = 1

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, stacked in rank order."""
        return tensor[None]

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same bits on every rank."""
        return tensor if self.size == 1 else self.all_gather(tensor).sum(0)

    def reduce_scatter(self, parts: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's `parts[self.rank]`."""
        return self.all_reduce(parts)[self.rank]

    def broadcast(self, source: int, own: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """The tensor of rank `source`, which has `shape`."""
        return self.all_gather(own if source == self.rank else own.new_empty(shape))[source]

    def reduce(self, target: int, tensor: torch.Tensor) -> torch.Tensor | None:
        """The sum, which only rank `target` gets."""
        total = self.all_reduce(tensor)
        return total if target == self.rank else None

    def subgroups(self, shape: tuple[int, ...]) -> list["Group"]:
        """With the ranks arranged in `shape`, for each axis those that differ from this one on it alone."""
        return [Group() for _ in shape]


class DistGroup(Group):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        stacked = tensor.new_empty((self.size, *tensor.shape))
        stacked[self.rank] = tensor
        collective = gloo.AllGather() if tensor.is_cpu else compat.all_gather_single
        collective(stacked.view(-1), stacked[self.rank].view(-1), self._group)
        return stacked

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)  # gloo is silently wrong on any other
        dist.all_reduce(total, group=self._group)
        return total

    def reduce_scatter(self, parts: torch.Tensor) -> torch.Tensor:
        own = parts.new_empty(parts.shape[1:])
        collective = gloo.ReduceScatter() if parts.is_cpu else compat.reduce_scatter_single
        collective(own.view(-1), parts.clone(memory_format=torch.contiguous_format).view(-1), group=self._group)
        return own

    def broadcast(self, source: int, own: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = own.detach().contiguous() if source == self.rank else own.new_empty(shape)
        dist.broadcast(tensor, group=self._group, group_src=source)
        return tensor

    def reduce(self, target: int, tensor: torch.Tensor) -> torch.Tensor | None:
        # gloo's own reduce goes round the ring twice.
        terms = tensor.new_empty((self.size, *tensor.shape)) if target == self.rank else None
        dist.gather(tensor.contiguous(), None if terms is None else list(terms), group=self._group, group_dst=target)
        return None if terms is None else terms.sum(0)

    def subgroups(self, shape: tuple[int, ...]) -> list[Group]:
        """For a group of neighbours. All of the job's ranks must ask at once."""
        return [
            DistGroup(get_subgroup(dist.group.WORLD, shape, axis)) if size > 1 else Group()
            for axis, size in enumerate(shape)
        ]


def subgroup_ranks(ranks: int, shape: tuple[int, ...], axis: int) -> list[list[int]]:
    """With the ranks arranged in `shape` again and again, those that differ on one axis alone."""
    return torch.arange(ranks).view(-1, *shape).movedim(1 + axis, -1).flatten(0, -2).tolist()


@cache
def get_subgroup(world: dist.ProcessGroup, shape: tuple[int, ...], axis: int, copy: int = 0) -> dist.ProcessGroup:
    """This rank's of those lines. Engines share it, for as long as `world` lasts and no run fails."""
    group = dist.new_subgroups_by_enumeration(
        subgroup_ranks(world.size(), shape, axis), timeout=job.collective_timeout()
    )[0]
    shutdown.abortable_groups.members.append(group)
    return group


TensorOp = Callable[[torch.Tensor], torch.Tensor]


def with_adjoint(tensor: torch.Tensor, forward: TensorOp, backward: TensorOp) -> torch.Tensor:
    return _WithAdjoint.apply(tensor, forward, backward)


def reduce_from_tp_region(partial: torch.Tensor, group: Group) -> torch.Tensor:
    """From a term on each rank to their sum on all."""
    return with_adjoint(partial, group.all_reduce, _unchanged)


def copy_to_tp_region(shared: torch.Tensor, group: Group) -> torch.Tensor:
    """For a tensor that all ranks have, and that each uses for its own part of the work."""
    return with_adjoint(shared, _unchanged, group.all_reduce)


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same numbers in the same storage, as a result that may be written into."""
    return with_adjoint(tensor, _unchanged, _unchanged)


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class _WithAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, forward: TensorOp, backward: TensorOp) -> torch.Tensor:
        ctx.backward_move = backward
        # Autograd forbids writing into a view that a function returns, and models do write into their inputs.
        return forward(tensor).detach()

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.backward_move(slopes), None, None


T = TypeVar("T")


class _OutOfStep(Exception):
    pass


class ThreadGroup(Group):
    def __init__(self, own: int, members: list[int], mail: list[list[SimpleQueue[torch.Tensor | None]]]) -> None:
        self.rank, self.size = members.index(own), len(members)
        self._own, self._members, self._mail = own, members, mail

    @classmethod
    def connected(cls, size: int) -> list["ThreadGroup"]:
        mail: list[list[SimpleQueue[torch.Tensor | None]]] = [[SimpleQueue() for _ in range(size)] for _ in range(size)]
        return [cls(rank, list(range(size)), mail) for rank in range(size)]

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        self.post(tensor.detach().clone())
        received = []
        for sender in self._members:
            if (part := self._mail[sender][self._own].get()) is None:
                raise _OutOfStep("a rank waits for one that has ended")
            received.append(part)
        return torch.stack(received)

    def subgroups(self, shape: tuple[int, ...]) -> list[Group]:
        everyones = (line for axis in range(len(shape)) for line in subgroup_ranks(self.size, shape, axis))
        return [ThreadGroup(self._own, line, self._mail) for line in everyones if self._own in line]

    def post(self, tensor: torch.Tensor | None) -> None:
        """`None` says that nothing more will come."""
        for member in self._members:
            self._mail[self._own][member].put(tensor)


def run_on_threads(ranks: list[ThreadGroup], work: Callable[[int], T]) -> list[T]:
    """Each rank's result of `work(rank)`."""

    def run(rank: ThreadGroup) -> T:
        try:
            return work(rank.rank)
        finally:
            rank.post(None)

    with ThreadPoolExecutor(len(ranks)) as pool:
        outcomes = [pool.submit(run, rank) for rank in ranks]
    # The failure that stopped the others is the one to raise.
    for outcome in sorted(outcomes, key=lambda outcome: isinstance(outcome.exception(), _OutOfStep)):
        outcome.result()
    return [outcome.result() for outcome in outcomes]
