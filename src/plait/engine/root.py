"""The module at the top: blocks, head and loss run inside its one forward, where FSDP has them gathered."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import nn

from plait.distributed.parcel import FlatTree
from plait.kernels.fp64 import force_fp64
from plait.parallel.pipeline.visit import StageCall

Work = Callable[[Any], torch.Tensor | None]
"""Reads a micro-batch's output, and returns what backward starts from, if anything."""

Reading = Callable[..., Any]
"""Makes the output that a loss sees, from the values that came with it."""


class ModelWithLoss(nn.Module):
    """As it stands, for a plain `nn.Sequential`, whose loss gets what the last layer returns."""

    def __init__(self, model: Any, heads: Mapping[str, nn.Module], dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.heads = nn.ModuleDict(heads)
        self.dtype = dtype
        self.narrowest = torch.float32
        """What the casts to fp32 in the model become. Those in a user's own layers stay as they are."""
        self.is_dummy = False
        """Whether the backward pass under way only keeps this rank in step with the others."""
        self.has_dropout = True

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.has_dropout)

    def forward(self, micro: Any, work: Work, visit: StageCall) -> torch.Tensor:
        self.turn_to(micro)
        with force_fp64(self.narrowest):
            with visit.confining(self.model):
                reading, values = self._run(micro, visit)
            if visit.leaving is not None:
                anchor, visit.leaving = self._anchored(visit.leaving)
                return anchor
            anchor, parcel = self._anchored(FlatTree.of(values))
            objective = work(reading(*parcel.opened()))
            return anchor if objective is None else objective + anchor

    def turn_to(self, micro: Any) -> None:
        """Before each pass, forward or backward. In a pipeline, other micro-batches have run between the two."""
        self.is_dummy = False

    def _run(self, micro: Any, visit: StageCall) -> tuple[Reading, tuple[Any, ...]]:
        return lambda output: output, (self.model(micro.inputs),)

    def _anchored(self, parcel: FlatTree) -> tuple[torch.Tensor, FlatTree]:
        if not parcel.differentiable:
            return torch.zeros(()), parcel
        anchor, *tensors = _Anchor.apply(self, *parcel.differentiable)
        return anchor, parcel.through(lambda _: tensors)


class _Anchor(torch.autograd.Function):
    """A zero to add to any loss, so that backward runs through every block and its collectives on every rank."""

    @staticmethod
    def forward(ctx: Any, root: ModelWithLoss, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.root, ctx.blank = root, tensors[0].new_zeros(()).expand(tensors[0].shape)
        ctx.set_materialize_grads(False)
        return tensors[0].real.new_zeros(()), *(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, _: Any, *slopes: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.root.is_dummy = all(each is None for each in slopes)
        return None, ctx.blank.contiguous() if ctx.root.is_dummy else slopes[0], *slopes[1:]
