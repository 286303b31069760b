"""Holding what the ranks have against the reference. All ranks come to the same errors."""

from dataclasses import dataclass
from math import inf, isfinite

import torch

from plait.distributed.collectives import all_gather_call
from plait.tools.check.candidate import Regions
from plait.tools.check.reference import Tensors


@dataclass(frozen=True)
class TensorError:
    """A parameter's largest error on any rank, relative to the largest value of all parameters."""

    error: float
    how: str


def relative_error(got: float | None, expected: float) -> float:
    return abs(got / expected - 1) if got is not None and isfinite(got) else inf


def compare_tensors(regions: Regions, expected: Tensors) -> dict[str, TensorError]:
    """What the reference lacks counts as zeros."""
    largest = max(own.abs().max().item() for own in expected.values() if own.numel())

    def on_rank() -> list[tuple[str, TensorError]]:
        return [
            (
                entry.name,
                _tensor_error(got, expected[entry.name][box.index] if entry.name in expected else 0 * got, largest),
            )
            for entry, box, got in regions
            if box.numel
        ]

    found = [pair for own in all_gather_call("check", on_rank) for pair in own]
    return dict(sorted(found, key=lambda pair: pair[1].error))


def max_error(found: dict[str, TensorError]) -> float:
    return max((miss.error for miss in found.values()), default=inf)


def _tensor_error(got: torch.Tensor, expected: torch.Tensor, largest: float) -> TensorError:
    if not got.isfinite().all():
        return TensorError(inf, "isn't finite")
    error = (got - expected).abs().max().item() / largest
    factor = ((got * expected).sum() / expected.square().sum()).nan_to_num().item()
    is_scaled = (got - factor * expected).abs().max().item() <= 1e-4 * error * largest
    return TensorError(error, f"is {factor:.4g} times the reference's" if is_scaled else f"is off by {error:.1e}")
