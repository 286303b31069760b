"""A group of threads in place of ranks. A probe that goes wrong here ends in an exception, never in a hang."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import TypeVar

import torch

from plait.distributed.group import Group

T = TypeVar("T")


class _OutOfStep(Exception):
    pass


class Threads(Group):
    def __init__(self, rank: int, mail: list[list[SimpleQueue[torch.Tensor | None]]]) -> None:
        self.rank, self.size, self._mail = rank, len(mail), mail

    @classmethod
    def connected(cls, size: int) -> list["Threads"]:
        mail: list[list[SimpleQueue[torch.Tensor | None]]] = [[SimpleQueue() for _ in range(size)] for _ in range(size)]
        return [cls(rank, mail) for rank in range(size)]

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        self.post(tensor.detach().clone())
        received = []
        for sender in self._mail:
            if (part := sender[self.rank].get()) is None:
                raise _OutOfStep("a rank waits for one that has ended")
            received.append(part)
        return torch.stack(received)

    def post(self, tensor: torch.Tensor | None) -> None:
        """`None` says that nothing more will come."""
        for queue in self._mail[self.rank]:
            queue.put(tensor)


def simulate(ranks: list[Threads], work: Callable[[int], T]) -> list[T]:
    """Each rank's result of `work(rank)`."""

    def run(rank: Threads) -> T:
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
