"""What a loss gives to the engine, and what its calls give back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import isclose, isfinite
from numbers import Real
from typing import Any

import torch

from plait.data.batch import BaseBatch
from plait.distributed.comm import Group
from plait.distributed.mesh import Mesh
from plait.errors import Refusal
from plait.parallel.output import Output, cross_entropy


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


LossFunction = Callable[[Any, dict[str, Any]], Loss]
ScoreFunction = Callable[[Any, dict[str, Any]], Any]
"""Both get an `Output`, or what the last layer of an `nn.Sequential` returns."""

_MOST_PINNED = 2**20
"""Bytes of one micro-batch's scores. A download that doesn't block takes pinned memory, which torch then keeps."""


@dataclass
class Totals:
    sum: Any = 0.0
    count: Any = 0.0
    metrics: dict[str, Any] = field(default_factory=dict)

    def add(self, other: "Totals | Loss") -> None:
        self.sum += _number("sum", other.sum)
        self.count += _number("count", other.count)
        for name, value in other.metrics.items():
            self.metrics[name] = self.metrics.get(name, 0.0) + _number(f"metric {name!r}", value)

    def as_floats(self) -> "Totals":
        """Until now they stay on the device, so that the host needn't wait for it."""
        total, count, *metrics = _as_floats([self.sum, self.count, *self.metrics.values()])
        return Totals(total, count, dict(zip(self.metrics, metrics, strict=True)))


def _as_floats(numbers: list[torch.Tensor | float]) -> list[float]:
    """With one wait for all that are on a GPU."""
    on_gpu = {place: each for place, each in enumerate(numbers) if isinstance(each, torch.Tensor) and each.is_cuda}
    read = dict(zip(on_gpu, torch.stack(list(on_gpu.values())).tolist(), strict=True)) if on_gpu else {}
    return [float(read.get(place, each)) for place, each in enumerate(numbers)]


def add_up(reports: Sequence[Totals], mesh: Mesh) -> Totals:
    """Every rank's totals, with each data rank counted once."""
    spoken, totals = mesh.from_loss_ranks(reports), Totals()
    for rank, report in enumerate(reports):
        sums = report.sum, spoken[mesh.data_rank_of(rank)].sum
        if mesh.is_last_stage(rank) and all(map(isfinite, sums)) and not isclose(*sums, rel_tol=1e-4, abs_tol=1e-6):
            raise Refusal(
                f"The loss is {sums[1]:g} on one tensor rank and {sums[0]:g} on another, for the same rows. Make it "
                "the same on all: it can't depend on engine.rank, nor on random numbers other than torch's."
            )
    for report in spoken:
        totals.add(report)
    return totals


def _number(what: str, value: Any) -> torch.Tensor | float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().double().reshape(())
    if isinstance(value, Real):
        return float(value)
    kind = f"has shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"is a {type(value).__name__}"
    raise Refusal(f"The loss's {what} {kind}; it must be one number. Add it up over the rows with .sum().")


class LossAccumulator:
    def __init__(
        self, function: LossFunction | None, batch: BaseBatch, device: torch.device, scale: float = 1.0
    ) -> None:
        self._function, self._batch, self._device, self._scale = function, batch, device, scale
        self.totals = Totals()

    def __call__(self, output: Output, indices: list[int]) -> torch.Tensor | None:
        if self._function is None:
            if "shift_labels" in self._batch.given:
                raise Refusal(
                    "The batch has `shift_labels`, which the built-in loss doesn't read. Give unshifted `labels`."
                )
            loss = Loss(*cross_entropy(output, self._scale))
        else:
            loss = self._function(output, self._batch.select(indices, self._device))
        if not isinstance(loss, Loss):
            raise Refusal(
                f"The loss function returned a {type(loss).__name__}. Return plait.Loss(sum=..., count=...): "
                "a mean can't be added up over micro-batches and ranks."
            )
        self.totals.add(loss)
        if not (isinstance(loss.sum, torch.Tensor) and loss.sum.requires_grad):
            return None
        return loss.sum.reshape(()) * self._scale


class ScoreCollector:
    def __init__(self, function: ScoreFunction, batch: BaseBatch, device: torch.device) -> None:
        self._function, self._batch, self._device = function, batch, device
        self.parts: list[tuple[list[int], Any]] = []

    def __call__(self, output: Output, indices: list[int]) -> None:
        def keep(values: list[Any]) -> torch.Tensor:
            (value,) = values
            if not isinstance(value, torch.Tensor) or value.shape[:1] != (len(indices),):
                kind = f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
                raise Refusal(
                    f"The score function returned {kind} for {len(indices)} rows. "
                    "Return a tensor with one entry a row, or a tuple or dict of them."
                )
            return value.detach().to("cpu", copy=True, non_blocking=value.nbytes <= _MOST_PINNED)

        scores = self._function(output, self._batch.select(indices, self._device))
        self.parts.append((indices, _across([scores], keep)))

    def downloaded(self) -> list[tuple[list[int], Any]]:
        """`parts`, which the host may not read before this."""
        if self.parts and self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return self.parts


def in_order(parts: list[tuple[list[int], Any]], device: torch.device) -> Any:
    if not parts:
        return torch.empty(0, device=device)
    order = torch.tensor([index for indices, _ in parts for index in indices]).argsort()
    return _across([scores for _, scores in parts], lambda tensors: torch.cat(tensors)[order].to(device))


def _across(trees: list[Any], combine: Callable[[list[Any]], torch.Tensor]) -> Any:
    """Combine the corresponding leaves of several tensors, tuples or dicts."""
    if isinstance(trees[0], Mapping):
        return {key: _across([tree[key] for tree in trees], combine) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(_across(list(leaves), combine) for leaves in zip(*trees, strict=True))
    return combine(trees)


_WORDS = ("logprobs", "entropy", "logits", "hidden", "nothing more", "failed")


class OtherRankFailed(Exception):
    """That rank reports its own error."""


class TPConsistencyCheck:
    """Once ranks have said different things, they say no more."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._error: Exception | None = None

    def announce(self, word: str) -> None:
        """Tell the others what this rank reads next."""
        if self._error is None and self._group.size > 1:
            said = [_WORDS[number] for number in self._group.all_gather(torch.tensor(_WORDS.index(word), device="cpu"))]
            if "failed" in said:
                self._error = OtherRankFailed()
            elif other := next((other for other in said if other != said[0]), None):
                self._error = Refusal(
                    f"A loss or score function reads {said[0]} of `out` on one tensor rank, and {other} on another. "
                    "These ranks compute each value together, so read the same on all, whatever engine.rank is."
                )
        if self._error is not None and word != "failed":
            raise self._error
