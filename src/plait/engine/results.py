"""What a loss gives to the engine, and what its calls give back."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Loss:
    """A loss over some rows. The engine adds up all sums and all counts, and divides once.

    `metrics` are further sums, added up in the same way and never divided.
    """

    sum: torch.Tensor
    count: torch.Tensor | float
    metrics: Mapping[str, torch.Tensor | float] = field(default_factory=dict)


@dataclass(frozen=True)
class Result:
    """One step or evaluation. It is the same on every rank."""

    loss: float
    """The sum over the count, before the update; 0 if the count is."""
    count: float
    """The losses' counts added up: targets, for the built-in loss."""
    tokens: int
    """Real tokens, without padding or filler."""
    metrics: dict[str, float]
    grad_norm: float | None = None
    """Before clipping; `None` from `evaluate`."""
    lr: float | None = None
    """The rate of the first parameter group in this step; `None` from `evaluate`."""
    skipped: bool = False
    """Whether the step changed nothing, because it was empty or its gradient wasn't finite."""

    @property
    def empty(self) -> bool:
        return self.count == 0


@dataclass(frozen=True)
class Generated:
    sequences: torch.Tensor
    """Each prompt as it was given, then its new tokens, then padding."""
    lengths: torch.Tensor
    """How many new tokens each sequence has, an EOS at its end included."""
