"""One micro-batch on one stage: taking over from the stage before, and leaving the forward after the last own block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from plait.distributed.differentiable import alias
from plait.distributed.parcel import FlatTree
from plait.errors import PlaitError
from plait.parallel.pipeline.staging import Stage


class StageCall:
    def __init__(self, stage: Stage, arrived: FlatTree | None) -> None:
        self.stage = stage
        self.leaving: FlatTree | None = None
        self.caching: dict[str, Any] = {"use_cache": False}
        """Arguments of the model's forward. In generation each stage has a cache of its own."""
        self._leaves = arrived.differentiable if arrived else []
        # Blocks may write into their inputs, which autograd forbids for leaves.
        contents: Any = arrived.through(lambda own: [*map(alias, own)]).opened() if arrived else (None, [])
        self._output = contents[0]
        self.carried: list[torch.Tensor] = contents[1]
        """What the stages collect for the last one."""

    @contextmanager
    def confining(self, model: nn.Module) -> Iterator[None]:
        """Inside, the model's forward runs only this stage's blocks. Except on the last stage it ends after them."""
        calls: dict[str, Callable[..., Any]] = dict.fromkeys(self.stage.earlier, lambda *args, **kwargs: self._output)
        if not self.stage.is_last:
            calls[self.stage.own[-1]] = partial(self._leave_after, model.get_submodule(self.stage.own[-1]))
        blocks = {name: model.get_submodule(name) for name in calls}
        try:
            for name, call in calls.items():
                model.set_submodule(name, _StandIn(blocks[name], call))
            with suppress(_Left):
                yield
        finally:
            for name, block in blocks.items():
                model.set_submodule(name, block)
        if self.leaving is None and not self.stage.is_last:
            raise PlaitError(f"The model's forward never calls {self.stage.own[-1]}, where a stage ends.")

    def slopes(self) -> list[torch.Tensor | None]:
        """After backward, the gradients of what has arrived."""
        return [leaf.grad for leaf in self._leaves]

    def _leave_after(self, block: nn.Module, *args: Any, **kwargs: Any) -> None:
        output = block(*args, **kwargs)
        if type(output) in (tuple, list) and not self.stage.sends_all:
            output = type(output)([output[0], *[None] * (len(output) - 1)])
        self.leaving = FlatTree.of((output, self.carried))
        raise _Left


class _Left(BaseException):
    """No error, so no `except Exception` in a model may stop it."""


class _StandIn(nn.Module):
    """Has a block's attributes, which models read, and none of its hooks."""

    def __init__(self, block: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_block=block, forward=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_block"], name)
