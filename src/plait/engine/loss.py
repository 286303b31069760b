"""Calling a loss or score function on each micro-batch, and adding up its results over micro-batches and ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import isclose, isfinite, nan
from numbers import Real
from typing import Any, NamedTuple

import torch

from plait.data.batch import BaseBatch
from plait.distributed.comm import Group
from plait.distributed.mesh import Mesh
from plait.distributed.sync import MAX_FLOATS, Message, all_gather_message
from plait.errors import Refusal
from plait.parallel.output import announce_reads, cross_entropy
from plait.phases import phase


@dataclass(frozen=True)
class Loss:
    """A loss over some rows. The engine adds up all sums and all counts, and divides once.

    `metrics` are further sums. The engine adds them up too, and an `Objective` logs them divided by the count.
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
    """Real tokens, without padding."""
    metrics: dict[str, float]
    grad_norm: float | None = None
    """Before clipping; `None` from `evaluate`."""
    lr: float | None = None
    """The rate of the first parameter group in this step; `None` from `evaluate`."""
    skipped: bool = False
    """Whether the step changed nothing, because it was empty or its gradient wasn't finite."""
    expert_imbalance: float | None = None
    """The busiest expert's tokens over the mean, averaged over a mixture's layers; `None` from `evaluate`."""
    metric_counts: dict[str, float] = field(default_factory=dict)
    """What an objective's metrics are means over, where that isn't `count`. An evaluation weighs them by it."""
    accuracy: float | None = None
    """The share of the targets that are their logits' argmax. Only the built-in loss has one, if it has targets."""

    @property
    def empty(self) -> bool:
        return self.count == 0


LossFunction = Callable[[Any, dict[str, Any]], Loss]
ScoreFunction = Callable[[Any, dict[str, Any]], Any]
"""Both get an `Output`, or what the last layer of an `nn.Sequential` returns, and the rows' fields."""

_MAX_PINNED_BYTES = 2**20
"""Of one micro-batch's scores. A download that doesn't block takes pinned memory, which torch then keeps."""

_is_in_loss = ContextVar("is_in_loss", default=False)


def refuse_if_nested(call: str) -> None:
    """Ranks call a loss different numbers of times, so collectives inside one would hang."""
    if _is_in_loss.get():
        raise Refusal(
            f"`{call}` was called inside a loss or score function. Call it before, and put its result in the batch."
        )


class LossCaller(ABC):
    """Calls a user's function on each micro-batch.

    An error is kept until `raise_error`, so that this rank first finishes the collectives that the others wait in.
    """

    def __init__(self, batch: BaseBatch, device: torch.device, loss_group: Group) -> None:
        self._batch, self._device, self._reads = batch, device, ReadConsistencyCheck(loss_group)
        self._error: Exception | None = None
        self.expert_counts: torch.Tensor | None = None
        """If it is set, forward passes add the tokens that each expert gets. `totals` brings it to the host."""
        self.reads_only_targets = False
        """A user's function may read the hidden states or logits of any token."""

    @phase("loss")
    def __call__(self, indices: list[int], output: Any) -> torch.Tensor | None:
        """Return the tensor that backward starts from, if any. A dummy micro-batch has no `indices`."""
        if self._error is not None or not indices:
            return None
        token = _is_in_loss.set(True)
        announce_reads(output, self._reads.announce)
        try:
            loss = self._call(indices, output)
            self._reads.announce("nothing more")
            return loss
        except Exception as error:
            self._reads.announce("failed")
            self._error = error
            return None
        finally:
            _is_in_loss.reset(token)

    def raise_error(self) -> None:
        if self._error is not None and not isinstance(self._error, _OtherRankFailed):
            raise self._error

    @abstractmethod
    def _call(self, indices: list[int], output: Any) -> torch.Tensor | None: ...


class _Totals(NamedTuple):
    loss: float
    size: float
    correct: float
    """The targets that the model has predicted. It is NaN for a loss of the user's."""
    metrics: dict[str, float]


class LossAccumulator(LossCaller):
    """Its sums stay on the device until `totals`, so that the host needn't wait for each micro-batch."""

    def __init__(
        self,
        function: LossFunction | None,
        batch: BaseBatch,
        device: torch.device,
        loss_group: Group,
        scale: float = 1.0,
    ) -> None:
        super().__init__(batch, device, loss_group)
        self._function, self._scale, self.reads_only_targets = function, scale, function is None
        self._sum: Any = 0.0
        self._count: Any = 0.0
        self._correct: Any = 0.0 if function is None else nan
        self._metrics: dict[str, Any] = {}

    def _call(self, indices: list[int], output: Any) -> torch.Tensor | None:
        if self._function is not None:
            loss = self._function(output, self._batch.select(indices, self._device))
        elif "shift_labels" in self._batch.given:
            raise Refusal(
                "The batch has `shift_labels`, which the built-in loss doesn't read. Give unshifted `labels`."
            )
        else:
            total, count, metrics, correct = cross_entropy(output, self._scale)
            loss = Loss(total, count, metrics)
            self._correct += _as_number("accuracy", correct)
        if not isinstance(loss, Loss):
            raise Refusal(
                f"The loss function returned a {type(loss).__name__}. Return plait.Loss(sum=..., count=...): "
                "a mean can't be added up over micro-batches and ranks."
            )
        self._sum += _as_number("sum", loss.sum)
        self._count += _as_number("count", loss.count)
        for name, value in loss.metrics.items():
            self._metrics[name] = self._metrics.get(name, 0.0) + _as_number(f"metric {name!r}", value)
        if not (isinstance(loss.sum, torch.Tensor) and loss.sum.requires_grad):
            return None
        return loss.sum.reshape(()) * self._scale

    def totals(self) -> _Totals:
        """Return this rank's sums, with one wait for all that are on a GPU."""
        numbers = [self._sum, self._count, self._correct, *self._metrics.values()]
        on_gpu = {index: each for index, each in enumerate(numbers) if isinstance(each, torch.Tensor) and each.is_cuda}
        parts, counts = [each[None] for each in on_gpu.values()], self.expert_counts
        if counts is not None and counts.is_cuda:
            both = torch.cat([*parts, counts.double().flatten()]).cpu()
            parts, self.expert_counts = [both[: len(on_gpu)]], both[len(on_gpu) :].long().view_as(counts)
        read = dict(zip(on_gpu, torch.cat(parts).tolist(), strict=True)) if on_gpu else {}
        total, count, correct, *metrics = (float(read.get(index, each)) for index, each in enumerate(numbers))
        return _Totals(total, count, correct, dict(zip(self._metrics, metrics, strict=True)))


def _as_number(what: str, value: Any) -> torch.Tensor | float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().double().reshape(())
    if isinstance(value, Real):
        return float(value)
    kind = f"has shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"is a {type(value).__name__}"
    raise Refusal(f"The loss's {what} {kind}; it must be one number. Add it up over the rows with .sum().")


class TotalsReducer:
    """Adds up the ranks' sums, counts and metrics with one all-gather of a small tensor.

    A metric's name is pickled the first time that it occurs. After that its index stands for it.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._metric_names: list[str] = []

    def gather(
        self, call: str, losses: LossAccumulator, tokens: int, stats: Callable[[], Sequence[float]] = tuple
    ) -> tuple[Result, list[list[float]]]:
        """Return the result over all ranks, and each rank's `stats`. An error in any rank's loss is raised on all."""
        names = self._metric_names

        def pack() -> Message:
            losses.raise_error()
            total, count, correct, metrics = losses.totals()
            own = stats()
            floats = [total, count, correct, len(own), *own]
            if len(floats) + 2 * len(metrics) > MAX_FLOATS or not metrics.keys() <= set(names):
                return Message(floats, metrics)
            return Message([*floats, *(x for name, value in metrics.items() for x in (names.index(name), value))])

        totals, all_stats = [], []
        for (total, count, correct, num_stats, *rest), pickled in all_gather_message(call, pack):
            pairs = rest[int(num_stats) :]
            metrics = pickled or {names[int(index)]: x for index, x in zip(pairs[::2], pairs[1::2], strict=True)}
            names += [name for name in metrics if name not in names]
            totals.append(_Totals(total, count, correct, metrics))
            all_stats.append(rest[: int(num_stats)])
        return self._add_up(totals, tokens), all_stats

    def _add_up(self, totals: list[_Totals], tokens: int) -> Result:
        """Each data rank counts once. Its other context and tensor ranks have the same loss."""
        mesh = self._mesh
        by_data_rank = mesh.from_loss_ranks(totals)
        for rank, (own, *_) in enumerate(totals):
            sums = own, by_data_rank[mesh.data_rank_of(rank)][0]
            if mesh.is_last_stage(rank) and all(map(isfinite, sums)) and not isclose(*sums, rel_tol=1e-4, abs_tol=1e-6):
                raise Refusal(
                    f"The loss is {sums[1]:g} on one rank and {sums[0]:g} on another, for the same rows. Make "
                    "it the same on all: it can't depend on engine.rank, nor on random numbers other than torch's."
                )
        total, count, correct, metrics = 0.0, 0.0, 0.0, dict[str, float]()
        for own_total, own_count, own_correct, own_metrics in by_data_rank:
            total, count, correct = total + own_total, count + own_count, correct + own_correct
            metrics |= {name: metrics.get(name, 0.0) + value for name, value in own_metrics.items()}
        accuracy = correct / count if count and isfinite(correct) else None
        return Result(total / count if count else 0.0, count, tokens, metrics, accuracy=accuracy)


class ScoreCollector(LossCaller):
    def __init__(self, function: ScoreFunction, batch: BaseBatch, device: torch.device, loss_group: Group) -> None:
        super().__init__(batch, device, loss_group)
        self._function = function
        self.parts: list[tuple[list[int], Any]] = []

    def _call(self, indices: list[int], output: Any) -> None:
        def download(values: list[Any]) -> torch.Tensor:
            (value,) = values
            if not isinstance(value, torch.Tensor) or value.shape[:1] != (len(indices),):
                kind = f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"a {type(value).__name__}"
                raise Refusal(
                    f"The score function returned {kind} for {len(indices)} rows. "
                    "Return a tensor with one entry a row, or a tuple or dict of them."
                )
            return value.detach().to("cpu", copy=True, non_blocking=value.nbytes <= _MAX_PINNED_BYTES)

        scores = self._function(output, self._batch.select(indices, self._device))
        self.parts.append((indices, _map_leaves([scores], download)))

    def downloaded(self) -> list[tuple[list[int], Any]]:
        """Return `parts`, which the host may not read before this call."""
        if self.parts and self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return self.parts


def concat_scores(parts: list[tuple[list[int], Any]], device: torch.device) -> Any:
    """Concatenate the micro-batches' scores in the order of the batch's rows."""
    if not parts:
        return torch.empty(0, device=device)
    order = torch.tensor([index for indices, _ in parts for index in indices]).argsort()
    return _map_leaves([scores for _, scores in parts], lambda tensors: torch.cat(tensors)[order].to(device))


def _map_leaves(trees: list[Any], combine: Callable[[list[Any]], torch.Tensor]) -> Any:
    """Combine the corresponding leaves of several tensors, tuples or dicts."""
    if isinstance(trees[0], Mapping):
        return {key: _map_leaves([tree[key] for tree in trees], combine) for key in trees[0]}
    if isinstance(trees[0], tuple):
        return tuple(_map_leaves(list(leaves), combine) for leaves in zip(*trees, strict=True))
    return combine(trees)


class _OtherRankFailed(Exception):
    """That rank reports its own error."""


class ReadConsistencyCheck:
    """Checks that all context and tensor ranks read the same values of `out`, since each read is a collective."""

    _READS = ("logprobs", "entropy", "logits", "hidden", "balancing_loss", "divergence", "nothing more", "failed")

    def __init__(self, group: Group) -> None:
        self._group = group
        self._error: Exception | None = None

    def announce(self, read: str) -> None:
        """Tell the others what this rank reads next. After a difference nothing more is sent."""
        if self._error is None and self._group.size > 1:
            own = torch.tensor(self._READS.index(read), device="cpu")
            reads = [self._READS[index] for index in self._group.all_gather(own)]
            if "failed" in reads:
                self._error = _OtherRankFailed()
            elif other := next((other for other in reads if other != reads[0]), None):
                self._error = Refusal(
                    f"A loss or score function reads {reads[0]} of `out` on one rank, and {other} on another. "
                    "These ranks compute each value together, so read the same on all, whatever engine.rank is."
                )
        if self._error is not None and read != "failed":
            raise self._error
