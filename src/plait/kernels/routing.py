"""A `topk` that can choose as it did in an earlier run.

Logits that are computed again may round otherwise on a GPU. Near a tie, backward would then go through other experts
than forward has.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

_active: ContextVar[tuple["RoutingReplay", ...]] = ContextVar("active", default=())


class RoutingReplay:
    """A context that records the routers' choices when it is first entered, and replays them whenever it is again."""

    def __init__(self) -> None:
        self._choices: list[Tensor] = []
        self._runs = self._position = 0

    @property
    def is_replaying(self) -> bool:
        return self._runs > 1

    def __enter__(self) -> None:
        self._runs, self._position = self._runs + 1, 0
        self._token = _active.set((*_active.get(), self))

    def __exit__(self, *_: Any) -> None:
        _active.reset(self._token)

    def choose(self, indices: Tensor) -> Tensor:
        if not self.is_replaying:
            self._choices.append(indices)
        self._position += 1
        return self._choices[self._position - 1]


@contextmanager
def paused() -> Iterator[None]:
    token = _active.set(())
    try:
        yield
    finally:
        _active.reset(token)


class Choice(NamedTuple):
    values: Tensor
    indices: Tensor


def replayed_topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """This is `torch.topk`. In a replay the values follow the earlier indices, and so do their gradients."""
    if not _may_replay():
        return torch.topk(input, k, dim, largest, sorted)
    indices = _replay(torch.topk(input.detach(), k, dim, largest, sorted)[1])
    return Choice(input.gather(dim, indices), indices)


def replayed_max(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """This is `torch.max`, with which some routers choose one expert after the other."""
    if args or "dim" not in kwargs or not _may_replay():
        return torch.max(input, *args, **kwargs)
    dim = kwargs["dim"]
    indices = _replay(input.argmax(dim, keepdim=True))
    values = input.gather(dim, indices)
    return Choice(values, indices) if kwargs.get("keepdim") else Choice(values.squeeze(dim), indices.squeeze(dim))


def _may_replay() -> bool:
    return torch.compiler.is_compiling() or bool(_active.get())


@torch.library.custom_op("plait::replay_routing", mutates_args=())
def _replay(indices: Tensor) -> Tensor:
    """As an operator it runs in compiled blocks too, which may write into its input and its result."""
    if not (active := _active.get()):
        return indices.clone()
    indices = indices.clone()
    for replay in active:  # a checkpointed module may lie inside another
        indices = replay.choose(indices)
    return indices.clone()


_replay.register_fake(lambda indices: torch.empty_like(indices))
