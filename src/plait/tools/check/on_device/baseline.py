"""What the run's precision costs the stock twin on this device, and the limits that follow from that."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import hypot
from statistics import median
from typing import NamedTuple

import torch

from plait import compat
from plait.engine.update import OptimizerFactory
from plait.errors import Refusal
from plait.kernels.flash import MIN_SAVED_SEQLEN
from plait.plan.edits import Factory
from plait.tools.check.reference import Measurement, Reference, Tensors, TokenBatch, untrainable
from plait.tools.check.toy import TinyModel
from plait.tools.check.verdict import TOLERANCES

MULTIPLE = 3
"""Of the stock model's own error, that passes."""
_SMALLEST_SHARE = 1e-2
"""Of the largest gradient. A smaller one may be all rounding in the reference too."""


class Allowance(NamedTuple):
    """Errors are relative to `size`."""

    size: float
    stock: float
    limit: float


@dataclass(frozen=True)
class Expected:
    """The sizes of the loss and of the norm are their values."""

    loss: Allowance
    norm: Allowance
    tensors: dict[str, Allowance]
    gradients: Tensors


class Baseline:
    def __init__(
        self,
        toy: TinyModel,
        precision: str,
        device: torch.device,
        replacements: Mapping[str, Factory],
        optimizer: OptimizerFactory,
        sample: TokenBatch,
        has_sdpa: bool,
    ) -> None:
        self._has_sdpa = has_sdpa
        self.stock = Reference(toy, precision, replacements, optimizer, device)
        for self.exact_precision in TOLERANCES:
            try:
                self.exact = Reference(toy, self.exact_precision, replacements, optimizer, device)
                self.exact.model.eval()
                if not self.exact.measure(sample).is_finite:
                    raise FloatingPointError("its loss or gradient isn't finite")
            except Refusal:
                raise
            except Exception as error:
                failure = error
            else:
                self._least = TOLERANCES["fp64" if precision == self.exact_precision == "fp64" else "fp32"]
                return
        raise untrainable(self.stock.model, failure) from failure

    def train(self, mode: bool) -> None:
        for reference in (self.exact, self.stock):
            reference.model.train(mode)

    @torch.no_grad()
    def follow(self, weights: Tensors) -> None:
        """Updates of their own would part the models by more than rounding does."""
        for reference in (self.exact, self.stock):
            for name in reference.parameters.keys() & weights.keys():
                reference.parameters[name].copy_(weights[name])

    def expect(self, batch: TokenBatch, loss_scale: float) -> Expected:
        """Errors may cancel by luck. So the loss gets the mean of its targets', and the norm the whole gradient's."""
        exact = self.exact.measure(batch)
        norms = {name: _norm(gradient) for name, gradient in exact.gradients.items()}
        losses, by_tensor = zip(*self._stock_errors(batch, loss_scale, exact), strict=True)
        errors = {name: max(each[name] for each in by_tensor) for name in norms}
        loss, norm = exact.losses.mean().item(), hypot(*norms.values())
        is_narrow = self._least > TOLERANCES["fp64"]
        return Expected(
            self._allowance(loss, max(losses) / loss),
            self._allowance(norm, hypot(*errors.values()) / norm),
            self._allowances(norms, errors),
            {name: own.float() if is_narrow else own for name, own in exact.gradients.items()},
        )

    def _stock_errors(
        self, batch: TokenBatch, loss_scale: float, exact: Measurement
    ) -> list[tuple[float, dict[str, float]]]:
        """Row by row under eager attention; and in batches under torch's fused one, which rounds in other places."""

        def errors(attention: str, tokens: int) -> tuple[float, dict[str, float]]:
            compat.set_attention(self.stock.model, attention)
            scale = loss_scale
            while not (found := self.stock.measure(batch, scale, tokens)).is_finite:
                if (scale := scale / 4) < 1:
                    raise FloatingPointError("the stock model's own loss or gradient isn't finite")
            by_tensor = {name: _norm(found.gradients[name] - own) for name, own in exact.gradients.items()}
            return (found.losses - exact.losses).abs().mean().item(), by_tensor

        eager = errors("eager", 0)
        with suppress(Exception):  # a model or a GPU without such kernels has only the one figure
            batched = errors("sdpa" if self._has_sdpa else "eager", MIN_SAVED_SEQLEN)
            # A kernel that is wrong, or that leaves out a soft cap, must not widen the limits.
            if hypot(*batched[1].values()) <= 2 * hypot(*eager[1].values()):
                return [eager, batched]
        return [eager]

    def _allowances(self, norms: dict[str, float], errors: dict[str, float]) -> dict[str, Allowance]:
        largest = max(norms.values())
        rounding = self._least * _SMALLEST_SHARE * largest
        # A gradient that is 0 in theory, as that of a key's bias, has no size of its own.
        sizes = {name: norm if norm > max(2 * errors[name], rounding) else largest for name, norm in norms.items()}
        # The error of a tensor with few numbers may be small by luck.
        typical = median(errors[name] / size for name, size in sizes.items() if size == norms[name])
        return {
            name: self._allowance(size, max(errors[name] / size, typical), rounding / size)
            for name, size in sizes.items()
        }

    def _allowance(self, size: float, stock: float, least: float = 0.0) -> Allowance:
        return Allowance(size, stock, max(MULTIPLE * stock, self._least, least))


def _norm(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
