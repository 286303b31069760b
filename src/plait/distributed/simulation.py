"""A group of threads in place of ranks. A probe that goes wrong here ends in an exception, never in a hang."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

import torch

from plait.distributed.group import Group, subgroup_ranks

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

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        self.post(tensor.detach().clone())
        received = []
        for sender in self._members:
            if (part := self._mail[sender][self._own].get()) is None:
                raise _OutOfStep("a rank waits for one that has ended")
            received.append(part)
        return torch.stack(received)

    def axes(self, shape: tuple[int, ...]) -> list[Group]:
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
