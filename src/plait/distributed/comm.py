"""Groups of ranks and their collectives, which have torch's names but return new tensors.

A `Group` is one rank alone, a `DistGroup` is backed by a process group, and a `ThreadGroup` by threads, so that the
probe runs the same parallel code in one process. `with_adjoint` makes a collective differentiable, and `uncompiled`
keeps it out of compiled code.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import accumulate
from math import prod
from queue import SimpleQueue
from threading import Lock
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from plait import compat
from plait.cpu import gloo
from plait.distributed import job, shutdown
from plait.phases import phase
from plait.watched import Waits, waits

T = TypeVar("T")
TensorOp = Callable[[torch.Tensor], torch.Tensor]
Pending = Callable[[], torch.Tensor]
"""Waits for a collective, and returns its result. On a GPU it is the stream that waits, and not the host."""


class Group:
    """A group of one rank, and the base of all groups. No collective modifies its argument."""

    rank = 0
    size = 1

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return every rank's tensor, stacked in rank order."""
        return tensor[None]

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum over the ranks, with the same bits on each."""
        return tensor if self.size == 1 else self.all_gather(tensor).sum(0)

    def reduce_scatter(self, parts: torch.Tensor) -> torch.Tensor:
        """Return the sum of every rank's `parts[self.rank]`."""
        return self.all_reduce(parts)[self.rank]

    def start_all_reduce(self, tensor: torch.Tensor) -> Pending:
        return partial(self.all_reduce, tensor)

    def start_reduce_scatter(self, parts: torch.Tensor) -> Pending:
        """`parts` must stay as they are until the wait."""
        return partial(self.reduce_scatter, parts)

    def broadcast(self, source: int, own: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """Return the tensor of rank `source`, which has `shape`."""
        return self.all_gather(own if source == self.rank else own.new_empty(shape))[source]

    def reduce(self, target: int, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return the sum on rank `target`, and `None` on the others."""
        total = self.all_reduce(tensor)
        return total if target == self.rank else None

    def all_to_all(self, rows: torch.Tensor, send_sizes: list[int], receive_sizes: list[int]) -> torch.Tensor:
        """Send each rank in turn so many of the rows, and return those received, in rank order."""
        return rows

    def subgroups(self, shape: tuple[int, ...]) -> list["Group"]:
        """Arrange the ranks in `shape`, and return this rank's group along each dimension."""
        return [Group() for _ in shape]


class DistGroup(Group):
    """A torch process group, on gloo or NCCL."""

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

    def start_all_reduce(self, tensor: torch.Tensor) -> Pending:
        total = tensor.clone(memory_format=torch.contiguous_format)
        return partial(_wait, dist.all_reduce(total, group=self._group, async_op=True), total)

    def start_reduce_scatter(self, parts: torch.Tensor) -> Pending:
        parts = parts.contiguous()
        if parts.is_cpu:  # gloo's own is an all-reduce, which moves twice the bytes
            terms = torch.empty_like(parts)
            work = dist.all_to_all_single(terms.view(-1), parts.view(-1), group=self._group, async_op=True)
            return lambda: _wait(work, terms).sum(0)
        own = parts.new_empty(parts.shape[1:])
        work = compat.reduce_scatter_single(own.view(-1), parts.view(-1), group=self._group, async_op=True)
        return partial(_wait, work, own)

    def broadcast(self, source: int, own: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = own.detach().contiguous() if source == self.rank else own.new_empty(shape)
        dist.broadcast(tensor, group=self._group, group_src=source)
        return tensor

    def reduce(self, target: int, tensor: torch.Tensor) -> torch.Tensor | None:
        # gloo's own reduce goes round the ring twice.
        terms = tensor.new_empty((self.size, *tensor.shape)) if target == self.rank else None
        dist.gather(tensor.contiguous(), None if terms is None else list(terms), group=self._group, group_dst=target)
        return None if terms is None else terms.sum(0)

    def all_to_all(self, rows: torch.Tensor, send_sizes: list[int], receive_sizes: list[int]) -> torch.Tensor:
        received = rows.new_empty((sum(receive_sizes), *rows.shape[1:]))
        dist.all_to_all_single(received, rows.contiguous(), receive_sizes, send_sizes, group=self._group)
        return received

    def subgroups(self, shape: tuple[int, ...]) -> list[Group]:
        """The group's ranks must be consecutive, and all of the job's ranks must call this together."""
        return [
            DistGroup(get_subgroup(dist.group.WORLD, shape, (dim,))) if size > 1 else Group()
            for dim, size in enumerate(shape)
        ]


@phase("waiting")
@waits(Waits.FOR_RANKS)
def _wait(work: Any, result: torch.Tensor) -> torch.Tensor:
    work.wait()
    return result


def subgroup_ranks(ranks: int, shape: tuple[int, ...], dims: tuple[int, ...]) -> list[list[int]]:
    """Arrange the ranks in as many meshes of `shape` as they fill, and list those that differ on `dims` alone."""
    meshes = torch.arange(ranks).view(-1, *shape).movedim([1 + dim for dim in dims], list(range(-len(dims), 0)))
    return meshes.reshape(-1, prod(shape[dim] for dim in dims)).tolist()


@cache
def get_subgroup(
    world: dist.ProcessGroup, shape: tuple[int, ...], dims: tuple[int, ...], copy: int = 0
) -> dist.ProcessGroup:
    """Return this rank's group among `subgroup_ranks`. Engines share it until `world` ends or a run fails."""
    group = dist.new_subgroups_by_enumeration(
        subgroup_ranks(world.size(), shape, dims), timeout=job.collective_timeout()
    )[0]
    shutdown.abortable_groups.members.append(group)
    if job.is_on_gpus() and group.size() > 1 and not copy:  # a pipeline connects its own copies, rank by rank
        # NCCL connects at the first collective, where no abort frees a rank whose peer has failed before it.
        connected = DistGroup(group)
        connected.all_reduce(connected.all_gather(torch.zeros(1, device="cuda")))
    return group


def all_to_all(
    sends: Sequence[tuple[int, torch.Tensor]],
    receives: Sequence[tuple[int, Sequence[int]]],
    dtype: torch.dtype,
    device: torch.device,
    destinations: Sequence[torch.device] | None = None,
) -> list[torch.Tensor]:
    """Send tensors to single ranks, and return those received, in one collective that all of the job's ranks join.

    `sends` has pairs of a rank and a tensor, and `receives` of a rank and a shape. Between two ranks, tensors arrive in
    the order in which they were sent. They travel on `device`, and `destinations` may name another for each result.
    """
    send_bytes, receive_bytes = [0] * dist.get_world_size(), [0] * dist.get_world_size()
    for rank, tensor in sends:
        send_bytes[rank] += tensor.nbytes
    for rank, shape in receives:
        receive_bytes[rank] += prod(shape) * dtype.itemsize
    parts = [tensor.flatten().to(device, non_blocking=True) for _, tensor in sorted(sends, key=lambda send: send[0])]
    outgoing = torch.cat(parts) if parts else torch.empty(0, dtype=dtype, device=device)
    del parts
    incoming = outgoing.new_empty(sum(receive_bytes) // dtype.itemsize)
    # As bytes, since the backends lack some dtypes.
    dist.all_to_all_single(incoming.view(torch.uint8), outgoing.view(torch.uint8), receive_bytes, send_bytes)
    destinations = destinations or [device] * len(receives)
    buffers = {destination: incoming.to(destination) for destination in set(destinations)}
    starts = [start // dtype.itemsize for start in accumulate(receive_bytes, initial=0)]
    received = []
    for (rank, shape), destination in zip(receives, destinations, strict=True):
        received.append(buffers[destination].narrow(0, starts[rank], prod(shape)).view(shape))
        starts[rank] += prod(shape)
    return received


def with_adjoint(tensor: torch.Tensor, forward: TensorOp, backward: TensorOp) -> torch.Tensor:
    """Apply `forward` to the tensor, and in the backward pass apply `backward` to its gradient."""
    return _WithAdjoint.apply(tensor, forward, backward)


def reduce_from_tp_region(term: torch.Tensor, group: Group) -> torch.Tensor:
    """All-reduce in forward, and do nothing in backward: Megatron's `g`, after a row-parallel layer."""
    return with_adjoint(term, group.all_reduce, _unchanged)


def copy_to_tp_region(shared: torch.Tensor, group: Group) -> torch.Tensor:
    """Do nothing in forward, and all-reduce in backward: Megatron's `f`, before a column-parallel layer."""
    return with_adjoint(shared, _unchanged, group.all_reduce)


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same storage as a tensor that autograd allows to be modified in place."""
    return with_adjoint(tensor, _unchanged, _unchanged)


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class _WithAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, forward: TensorOp, backward: TensorOp) -> torch.Tensor:
        ctx.backward_op = backward
        # Autograd forbids writing into a view that a function returns, and models do write into their inputs.
        return forward(tensor).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.backward_op(grad_output), None, None


def _like_first(*args: Any, **kwargs: Any) -> torch.Tensor:
    first: torch.Tensor = (*args, *kwargs.values())[0]
    return first.new_empty(first.shape)


def uncompiled(
    function: Callable[..., T], like: Callable[..., Any] = _like_first, is_local: bool = False, trains: bool = False
) -> Callable[..., T]:
    """Return `function` as a call that a compiled block makes eagerly, between its compiled pieces.

    It takes tensors and constants. It doesn't see the attributes that the block's own code has set before it.

    Args:
        like: takes the same arguments, and returns new empty tensors in the place of the results.
        is_local: whether it joins no collective, in forward or backward.
        trains: whether it has weights that train, beside its arguments.
    """
    # To the compiler this is an input like any other, so one graph serves all blocks, each with its own function.
    handle = torch.empty(0, device="cpu")
    vars(handle)["function"] = function

    def call(*args: Any, **kwargs: Any) -> T:
        if not torch.compiler.is_compiling():
            return function(*args, **kwargs)
        return trace_uncompiled(handle, like(*args, **kwargs), is_local, trains, *args, **kwargs)

    return call


def trace_uncompiled(handle: torch.Tensor, empty: T, is_local: bool, trains: bool, *args: Any, **kwargs: Any) -> T:
    """Stand for an `uncompiled` call in a graph, until `parallel/piecewise.py` puts the call itself there."""
    has_grad = trains or any(each.requires_grad for each in compat.tensors_in((args, kwargs)))

    def result(tensor: torch.Tensor) -> torch.Tensor:
        return alias(tensor.detach().requires_grad_(has_grad and tensor.is_floating_point()))

    results: T = compat.with_copies(empty, lambda tensor: True, result)
    return results


class _PeerEnded(Exception):
    pass


class ThreadGroup(Group):
    """Threads in place of ranks. A mismatch of collectives ends in an exception here, never in a hang.

    One runs at a time, until it has to wait. Otherwise they would pass the interpreter's lock on at every operator.
    """

    def __init__(
        self, own: int, members: list[int], queues: list[list[SimpleQueue[torch.Tensor | None]]], turn: Lock
    ) -> None:
        self.rank, self.size = members.index(own), len(members)
        self._own, self._members, self._queues = own, members, queues
        self.turn = turn

    @classmethod
    def connected(cls, size: int) -> list["ThreadGroup"]:
        """Return each rank's view of a new group."""
        queues = [[SimpleQueue[torch.Tensor | None]() for _ in range(size)] for _ in range(size)]
        turn = Lock()
        return [cls(rank, list(range(size)), queues, turn) for rank in range(size)]

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        self._send_to_all(tensor.detach().clone())
        return torch.stack([self._receive(sender) for sender in self._members])

    def all_to_all(self, rows: torch.Tensor, send_sizes: list[int], receive_sizes: list[int]) -> torch.Tensor:
        for member, part in zip(self._members, rows.detach().clone().split(send_sizes), strict=True):
            self._queues[self._own][member].put(part)
        return torch.cat([self._receive(sender) for sender in self._members])

    def subgroups(self, shape: tuple[int, ...]) -> list[Group]:
        groups = (ranks for dim in range(len(shape)) for ranks in subgroup_ranks(self.size, shape, (dim,)))
        own = ([self._members[rank] for rank in ranks] for ranks in groups if self.rank in ranks)
        return [ThreadGroup(self._own, members, self._queues, self.turn) for members in own]

    def close(self) -> None:
        """Tell the other ranks that this one will join no further collective."""
        self._send_to_all(None)

    def _send_to_all(self, tensor: torch.Tensor | None) -> None:
        for member in self._members:
            self._queues[self._own][member].put(tensor)

    def _receive(self, sender: int) -> torch.Tensor:
        if (queue := self._queues[sender][self._own]).empty():
            self.turn.release()
            tensor = queue.get()
            self.turn.acquire()
        else:
            tensor = queue.get()
        if tensor is None:
            raise _PeerEnded("a rank waits for one that has ended")
        return tensor


def run_on_threads(ranks: list[ThreadGroup], work: Callable[[int], T]) -> list[T]:
    """Run `work(rank)` for each rank in a thread, and return the results in rank order."""

    def run(rank: ThreadGroup) -> T:
        try:
            with rank.turn:
                return work(rank.rank)
        finally:
            rank.close()

    with ThreadPoolExecutor(len(ranks)) as pool:
        outcomes = [pool.submit(run, rank) for rank in ranks]
    # The failure that stopped the others is the one to raise.
    for outcome in sorted(outcomes, key=lambda outcome: isinstance(outcome.exception(), _PeerEnded)):
        outcome.result()
    return [outcome.result() for outcome in outcomes]
