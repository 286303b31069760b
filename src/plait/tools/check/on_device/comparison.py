"""Holding a step against the reference, tensor by tensor. All ranks come to the same errors."""

from collections import defaultdict
from dataclasses import dataclass
from math import inf, isfinite, sqrt
from typing import NamedTuple

import torch

from plait.distributed.collectives import all_gather_call
from plait.engine.results import Result
from plait.names import leaf, parent
from plait.plan.box import Region
from plait.tools.check.candidate import EngineUnderTest
from plait.tools.check.comparison import relative_error
from plait.tools.check.on_device.baseline import Allowance, Expected
from plait.tools.check.verdict import Difference


class Deviation(NamedTuple):
    error: float
    allowance: Allowance
    tensor: str | None = None
    factor: float | None = None
    """By which the reference would have to be scaled to come within the limit, if there is one."""

    @property
    def share(self) -> float:
        """Of its limit."""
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
    """In the model's order."""

    @classmethod
    def of(cls, engine: EngineUnderTest, result: Result, expected: Expected) -> "Comparison":
        loss = Deviation(relative_error(result.loss, expected.loss.size), expected.loss)
        norm = Deviation(relative_error(result.grad_norm, expected.norm.size), expected.norm)
        return cls(loss, norm, [] if result.skipped else _gradients(engine, result, expected))

    @property
    def rows(self) -> dict[str, Deviation]:
        worst = {"gradients": max(self.gradients, key=lambda each: each.share)} if self.gradients else {}
        return {"loss": self.loss, **worst, "norm": self.norm}

    @property
    def difference(self) -> Difference | None:
        if self.loss.share > 1:
            return Difference(f"the loss {self.loss}", None, "forward")
        if not self.gradients:
            return Difference("the gradients aren't finite", None, "backward")
        if wrong := [each for each in self.gradients if each.share > 1]:
            last = wrong[-1]  # backward goes wrong from some point on, and the last parameter is nearest to that
            assert last.tensor is not None
            others = f"; {len(wrong) - 1} of the {len(self.gradients) - 1} other tensors differ too" * bool(wrong[1:])
            return Difference(
                f"the gradient of its {leaf(last.tensor)} {last}{others}", parent(last.tensor), "backward"
            )
        return Difference(f"the gradients agree, but their norm {self.norm}") if self.norm.share > 1 else None


def _gradients(engine: EngineUnderTest, result: Result, expected: Expected) -> list[Deviation]:
    """Over all of a tensor's shards, and of each shard's copies the worst. What the reference lacks counts as zeros."""

    def on_rank() -> list[tuple[str, Region, list[float]]]:
        found = []
        for entry, box, gradient in engine.gradients(result):
            got = gradient.cpu().double()
            wanted = expected.gradients[entry.name][box.index].double() if entry.name in expected.gradients else 0 * got
            products = (got - wanted).square(), (got - wanted) * wanted, wanted.square()
            found.append((entry.name, box, [each.sum().item() for each in products]))
        return found

    copies = defaultdict[str, dict[Region, list[list[float]]]](lambda: defaultdict(list))
    for own in all_gather_call("check", on_rank):
        for name, box, sums in own:
            copies[name][box].append(sums)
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
