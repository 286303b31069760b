"""Recording the numbers that go into and out of every module, forward and backward."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from plait import compat
from plait.distributed.differentiable import with_adjoint
from plait.tools.check.verdict import Direction


class TracePoint(NamedTuple):
    module: str
    side: str
    """`input` or `output`."""
    direction: Direction


class Trace:
    """Of each call it takes the first tensor of floats on either side. The hooks stay, so the model is spent."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.values: dict[TracePoint, dict[int, torch.Tensor]] = defaultdict(dict)
        """By the number of the call."""
        self.order: dict[str, None] = {}
        for name, module in modules.items():
            if name:
                # Outermost, so that a module's syncs count as its own work.
                module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True, prepend=True)
                module.register_forward_hook(partial(self._leave, name))

    def _enter(self, name: str, _: nn.Module, args: Any, kwargs: Any) -> Any:
        self.order.setdefault(name)
        return self._tapped((args, kwargs), TracePoint(name, "input", "forward"))

    def _leave(self, name: str, _: nn.Module, args: Any, output: Any) -> Any:
        return self._tapped(output, TracePoint(name, "output", "forward"))

    def _tapped(self, value: Any, point: TracePoint) -> Any:
        first = next((tensor for tensor in compat.tensors_in(value) if tensor.is_floating_point()), None)
        if first is None:
            return value
        call = len(self.values[point])
        self.values[point][call] = first.detach().clone()

        def note(slopes: torch.Tensor) -> torch.Tensor:
            self.values[point._replace(direction="backward")][call] = slopes.detach().clone()
            return slopes

        # A hook on the tensor would see the gradients of all its users together.
        tap = partial(with_adjoint, forward=lambda tensor: tensor, backward=note)
        return compat.with_copies(value, lambda tensor: tensor is first and tensor.requires_grad, tap)
