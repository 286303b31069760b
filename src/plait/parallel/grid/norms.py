"""Norms over features that lie on several ranks. The module's own forward runs, with its statistics taken over all."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from plait.distributed.differentiable import with_adjoint
from plait.distributed.group import Group
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.uploads import upload


@dataclass(frozen=True)
class DistributedNorm:
    group: Group
    widths: list[int]
    """Each rank's features."""

    @property
    def functions(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        """What stands in for each of torch's."""
        return {
            torch.mean: self._mean,
            torch.Tensor.mean: self._mean,
            nn.functional.layer_norm: self._layer_norm,
            nn.functional.rms_norm: self._rms_norm,
        }

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """Each rank uses the result for other features, so its gradient is a sum over the ranks too."""
        own = values.sum(-1, keepdim=True, dtype=at_least_fp32(values.dtype)) / sum(self.widths)
        return with_adjoint(own, self.group.sum, self.group.sum)

    def mean_and_variance(self, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From those of each rank. A sum of squares would lose digits where the mean is large."""
        variances, means = self.group.gather(torch.stack(torch.var_mean(values, -1, correction=0))).unbind(1)
        widths = upload(torch.tensor(self.widths, dtype=values.dtype, device="cpu"), values.device)
        shares = (widths / sum(self.widths)).view(-1, *[1] * (values.ndim - 1))
        mean = (shares * means).sum(0)
        return mean[..., None], (shares * (variances + (means - mean).square())).sum(0)[..., None]

    def _mean(self, input: torch.Tensor, dim: Any = None, keepdim: bool = False) -> torch.Tensor:
        if dim not in (-1, input.ndim - 1, (-1,), [-1]):
            return input.mean(dim, keepdim)
        mean = self.mean(input).to(input.dtype)
        return mean if keepdim else mean[..., 0]

    def _layer_norm(
        self, input: torch.Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> torch.Tensor:
        normed = _Standardised.apply(input, self, eps)
        scaled = normed if weight is None else normed * weight
        return scaled if bias is None else scaled + bias

    def _rms_norm(self, input: torch.Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> torch.Tensor:
        wide = input.to(at_least_fp32(input.dtype))
        spread = self.mean(wide.square()) + (torch.finfo(wide.dtype).eps if eps is None else eps)
        normed = (wide * spread.rsqrt()).to(input.dtype)
        return normed if weight is None else normed * weight


class _Standardised(torch.autograd.Function):
    """One collective each way, and only the result is kept for backward."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, statistics: DistributedNorm, eps: float) -> torch.Tensor:
        wide = values.to(at_least_fp32(values.dtype))
        mean, variance = statistics.mean_and_variance(wide)
        scale = (variance + eps).rsqrt()
        normed = ((wide - mean) * scale).to(values.dtype)
        ctx.statistics = statistics
        ctx.save_for_backward(normed, scale)
        return normed

    @staticmethod
    def backward(ctx: Any, slopes: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        normed, scale = ctx.saved_tensors
        wide = slopes.to(scale.dtype)
        of_mean, of_variance = ctx.statistics.mean(torch.stack([wide, wide * normed]))
        return ((wide - of_mean - normed * of_variance) * scale).to(slopes.dtype), None, None
