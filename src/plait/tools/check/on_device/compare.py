"""Comparing a step with the reference, within limits set by the stock model's own error in the run's precision."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import hypot, inf, isfinite, sqrt
from statistics import median
from typing import NamedTuple

import torch

from plait.distributed.sync import all_gather_call
from plait.engine.loss import Result
from plait.engine.optim.factories import OptimizerFactory
from plait.errors import Refusal
from plait.kernels.flash import MIN_SAVED_SEQLEN
from plait.models.vision import set_attention
from plait.names import leaf, parent
from plait.parallel.sharding import Region
from plait.plan.edits import Factory
from plait.tools.check.compare import (
    EngineUnderTest,
    Measurement,
    Reference,
    Tensors,
    relative_error,
    untrainable_refusal,
)
from plait.tools.check.images import TokenBatch
from plait.tools.check.models import TinyModel
from plait.tools.check.verdict import TOLERANCES, Difference

MULTIPLE = 3
"""An error of this many times the stock model's own still passes."""
_SMALLEST_SHARE = 1e-2
"""A gradient below this fraction of the largest may be all rounding, in the reference too."""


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
        tiny: TinyModel,
        precision: str,
        device: torch.device,
        replacements: Mapping[str, Factory],
        optimizer: OptimizerFactory,
        sample: TokenBatch,
        has_sdpa: bool,
    ) -> None:
        self._has_sdpa = has_sdpa
        self.stock = Reference(tiny, precision, replacements, optimizer, device)
        for self.exact_precision in TOLERANCES:
            try:
                self.exact = Reference(tiny, self.exact_precision, replacements, optimizer, device)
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
        raise untrainable_refusal(self.stock.model, failure) from failure

    def train(self, mode: bool) -> None:
        for reference in (self.exact, self.stock):
            reference.model.train(mode)

    @torch.no_grad()
    def follow(self, weights: Tensors) -> None:
        """Copy the engine's weights, since separate updates would part the models by more than rounding does."""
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
        """Measure row by row under eager attention, and in batches under SDPA, which rounds in other places."""

        def errors(attention: str, tokens: int) -> tuple[float, dict[str, float]]:
            set_attention(self.stock.model, attention)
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


class Deviation(NamedTuple):
    error: float
    allowance: Allowance
    tensor: str | None = None
    factor: float | None = None
    """The factor by which the reference would have to be scaled to come within the limit, if there is one."""

    @property
    def fraction_of_limit(self) -> float:
        return self.error / self.allowance.limit

    def __str__(self) -> str:
        if not isfinite(self.error):
            return "isn't finite"
        if self.factor is not None:
            return f"is {self.factor:.3g} times the reference's"
        return f"is off by {self.error:.1e}, and the limit is {self.allowance.limit:.1e}"


@dataclass(frozen=True)
class Comparison:
    loss: Deviation
    norm: Deviation
    gradients: list[Deviation]
    """They are in the model's order."""

    @classmethod
    def of(cls, engine: EngineUnderTest, result: Result, expected: Expected) -> "Comparison":
        loss = Deviation(relative_error(result.loss, expected.loss.size), expected.loss)
        norm = Deviation(relative_error(result.grad_norm, expected.norm.size), expected.norm)
        return cls(loss, norm, [] if result.skipped else _gradients(engine, result, expected))

    @property
    def rows(self) -> dict[str, Deviation]:
        worst = {"gradients": max(self.gradients, key=lambda each: each.fraction_of_limit)} if self.gradients else {}
        return {"loss": self.loss, **worst, "norm": self.norm}

    @property
    def difference(self) -> Difference | None:
        if self.loss.fraction_of_limit > 1:
            return Difference(f"the loss {self.loss}", None, "forward")
        if not self.gradients:
            return Difference("the gradients aren't finite", None, "backward")
        if wrong := [each for each in self.gradients if each.fraction_of_limit > 1]:
            last = wrong[-1]  # backward goes wrong from some point on, and the last parameter is nearest to that
            assert last.tensor is not None
            others = (
                f"; {len(wrong) - 1} of the {len(self.gradients) - 1} other tensors differ too" if wrong[1:] else ""
            )
            return Difference(
                f"the gradient of its {leaf(last.tensor)} {last}{others}", parent(last.tensor), "backward"
            )
        return (
            Difference(f"the gradients agree, but their norm {self.norm}") if self.norm.fraction_of_limit > 1 else None
        )


def _gradients(engine: EngineUnderTest, result: Result, expected: Expected) -> list[Deviation]:
    """Sum over a tensor's shards, taking the worst replica of each. What the reference lacks counts as zeros."""

    def on_rank() -> list[tuple[str, Region, list[float]]]:
        found = []
        for spec, region, gradient in engine.gradients(result):
            got = gradient.cpu().double()
            wanted = (
                expected.gradients[spec.name][region.index].double() if spec.name in expected.gradients else 0 * got
            )
            products = (got - wanted).square(), (got - wanted) * wanted, wanted.square()
            found.append((spec.name, region, [each.sum().item() for each in products]))
        return found

    copies = defaultdict[str, dict[Region, list[list[float]]]](lambda: defaultdict(list))
    for own in all_gather_call("check", on_rank):
        for name, region, sums in own:
            copies[name][region].append(sums)
    deviations = []
    for name in filter(copies.__contains__, engine.table):
        squared, along, whole = torch.tensor([*map(max, copies[name].values())], dtype=torch.float64).sum(0).tolist()
        allowance = expected.tensors.get(name, expected.norm)
        error = sqrt(squared) / allowance.size if isfinite(squared) else inf
        is_scaled = whole > 0 and squared - along**2 / whole <= min(
            (allowance.limit * allowance.size) ** 2, squared / 4
        )
        deviations.append(Deviation(error, allowance, name, 1 + along / whole if is_scaled else None))
    return deviations
