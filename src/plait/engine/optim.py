"""The one update path: norm, clipping, loss scale and optimizer, on the master pieces that the table hands out."""

import inspect
import logging
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil, isfinite, log2, sqrt
from typing import Any

import torch
from torch import nn, optim
from torch.optim.lr_scheduler import LRScheduler

from plait import compat
from plait.distributed.memory import naming_remedies
from plait.distributed.mesh import Mesh
from plait.engine.build import ParallelModel
from plait.engine.loss import Result
from plait.errors import Refusal
from plait.kernels.fused import enable_fused_optimizer
from plait.models.structure import get_tensor
from plait.parallel.sharding import ParamSpec, Region, local_shards, to_local
from plait.phases import phase


class LossScaler:
    """fp16's gradient scale: halved at an overflow, doubled after a stretch without one. Otherwise it is 1."""

    _STRETCH = 1000

    def __init__(self, dtype: torch.dtype) -> None:
        self.is_dynamic = dtype == torch.float16
        self.value = 2.0**14 if self.is_dynamic else 1.0
        self._good_steps = 0

    def for_sum_over(self, targets: int) -> float:
        """Backward starts from a sum, whose count isn't known yet. A power of two near it keeps the range."""
        return self.value / 2 ** ceil(log2(max(1, targets))) if self.is_dynamic else 1.0

    def note(self, overflowed: bool) -> None:
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if overflowed:
            self.value = max(1.0, self.value / 2)  # any lower, and good gradients would vanish unnoticed
        elif self.is_dynamic and self._good_steps % self._STRETCH == 0:
            self.value *= 2

    def state(self) -> tuple[float, int] | None:
        return (self.value, self._good_steps) if self.is_dynamic else None

    def restore(self, state: tuple[float, int] | None) -> None:
        if self.is_dynamic and state is not None:
            self.value, self._good_steps = state


log = logging.getLogger("plait")

ALL_FROZEN = "Every parameter is frozen, so the optimizer has nothing to train. Freeze fewer."

OptimizerFactory = Callable[[list[tuple[str, nn.Parameter]]], optim.Optimizer]
SchedulerFactory = Callable[[optim.Optimizer], LRScheduler]

_ELEMENTWISE = (
    *(optim.SGD, optim.ASGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop),
)


@dataclass(frozen=True)
class MasterShard:
    """This rank's master values of one logical parameter: the region `box` of its own tensor."""

    entry: ParamSpec
    box: Region
    value: nn.Parameter
    counted: list[Region]
    """The regions of its own tensor that this rank counts in the norm."""


@dataclass(frozen=True)
class Gradients:
    """What one rank tells the others after backward."""

    squared_norm: float
    unused: set[str]
    """Paths of the parameters that no loss has reached on this rank."""
    lr: float | None


class MasterOptimizer:
    def __init__(
        self,
        built: ParallelModel,
        mesh: Mesh,
        optimizer: OptimizerFactory,
        scheduler: SchedulerFactory | None,
        clip: float | None,
    ) -> None:
        self._root, self._copies, self._clip = built.root, built.replicas, clip
        self.loss_scale = LossScaler(built.root.dtype)
        trained = [entry for entry in built.table.values() if entry.trains]
        if not trained:
            raise Refusal(ALL_FROZEN)
        self.shards = [
            self._piece(entry, [holding.local for holding in held], mesh.rank)
            for entry, held in local_shards(built.table, mesh.rank)
            if entry.trains
        ]
        self.optimizer = self.scheduler = None
        self.updates, self._make_scheduler = 0, scheduler
        self.updates_begun = 0
        """By this process. One that fails leaves the weights and the optimizer's state half changed."""
        if self.shards:
            self.optimizer = _make_optimizer(optimizer, [(piece.entry.name, piece.value) for piece in self.shards])
            if any(len(entry.chunks) > 1 for entry in trained):
                _refuse_unless_elementwise(self.optimizer, optimizer, [piece.entry for piece in self.shards])
            enable_fused_optimizer(self.optimizer)
            self.scheduler = scheduler(self.optimizer) if scheduler else None
            _refuse_if_step_needs_arguments(self.optimizer)
            if self.scheduler:
                _refuse_if_step_needs_arguments(self.scheduler)
        self._paths = {entry.path for entry in trained}
        self._unused = set(self._paths)
        built.data_parallel.on_first_unshard(sorted(self._paths), self._watch)

    @phase("update")
    def describe_gradients(self) -> Gradients:
        rate = self.optimizer.param_groups[0].get("lr") if self.optimizer else None
        return Gradients(self._squared_norm(), self._unused, None if rate is None else float(rate))

    @phase("update")
    def update(self, result: Result, ranks: Sequence[Gradients], scale: float) -> Result:
        """Every rank has the same arguments here, so all skip or none does."""
        result = replace(result, lr=next((rank.lr for rank in ranks if rank.lr is not None), None))
        if result.empty:
            return replace(result, grad_norm=0.0, skipped=True)
        unused = set.intersection(*(rank.unused for rank in ranks))
        if unused == self._paths:
            raise Refusal("The loss's sum has no gradient. Compute it from `out` without .item() or .detach().")
        factor = 1 / (scale * result.count)
        norm = sqrt(sum(rank.squared_norm for rank in ranks)) * abs(factor)
        is_finite = isfinite(norm) and isfinite(result.loss)
        self.loss_scale.note(overflowed=not is_finite)
        if is_finite:
            self._apply(factor * (min(1.0, self._clip / (norm + 1e-6)) if self._clip else 1.0), unused)
        elif self.loss_scale.value == 1:
            log.warning("A step changes nothing: its loss is %s and its gradient norm %s.", result.loss, norm)
        return replace(result, grad_norm=norm, skipped=not is_finite)

    def move_to(self, updates: int, options: list[dict[str, Any]]) -> None:
        """Give each parameter group its options, as they were after so many updates.

        A scheduler's own state is by group, and ranks differ in their groups. So a new one is stepped that far.
        """
        self.updates = updates
        groups = list(zip(self.optimizer.param_groups, options, strict=True)) if self.optimizer else []
        if self.optimizer and self._make_scheduler:
            for group, saved in groups:
                group["lr"] = saved.get("initial_lr", group.pop("initial_lr", group["lr"]))
            with warnings.catch_warnings(action="ignore"):  # that the optimizer hasn't stepped
                self.scheduler = self._make_scheduler(self.optimizer)
                for _ in range(updates):
                    self.scheduler.step()
        for group, saved in groups:
            group.update(saved)

    def follow_masters(self) -> None:
        """After offload has moved some of them to the device, where their state then goes too."""
        for piece in self.shards:
            piece.value.data = to_local(get_tensor(self._root, piece.entry.path))[piece.box.index]
        if self.optimizer and self.optimizer.state:
            self.optimizer.load_state_dict(self.optimizer.state_dict())

    def _squared_norm(self) -> float:
        """This rank's part of the squared gradient norm."""
        norms = defaultdict[torch.device, list[torch.Tensor]](list)
        for piece in self.shards:
            if (gradient := self._gradient(piece)) is None:
                continue
            for box in piece.counted:
                # By rows: one fp32 sum over a whole large tensor loses digits on the CPU.
                rows = torch.atleast_2d(gradient[box.index])
                norms[rows.device].append(torch.linalg.vector_norm(rows, dim=-1).flatten())
        return sum(torch.cat(own).double().square().sum().item() for own in norms.values())

    def _apply(self, factor: float, unused: set[str]) -> None:
        """Step on the gradients times `factor`. Parameters that no rank used have none, as in one process."""
        for piece in self.shards:
            gradient = None if piece.entry.path in unused else self._gradient(piece)
            piece.value.grad = None if gradient is None else gradient[piece.box.index]
        compat.multiply_all([piece.value.grad for piece in self.shards if piece.value.grad is not None], factor)
        self.updates_begun += 1
        if self.optimizer:
            with naming_remedies():  # its first step makes its state
                self.optimizer.step()
        self._copies.broadcast_params()
        self.updates += 1
        if self.scheduler:
            self.scheduler.step()

    def clear(self) -> None:
        for piece in self.shards:
            piece.value.grad = None
        for path in self._paths:
            get_tensor(self._root, path).grad = None
        self._unused = set(self._paths)

    def _piece(self, entry: ParamSpec, regions: list[Region], rank: int) -> MasterShard:
        box = Region.bounding(regions)
        counted = [rectangle.holders[rank] for rectangle in entry.chunks if rectangle.owner == rank]
        return MasterShard(entry, box, nn.Parameter(to_local(get_tensor(self._root, entry.path))[box.index]), counted)

    def _gradient(self, piece: MasterShard) -> torch.Tensor | None:
        gradient = get_tensor(self._root, piece.entry.path).grad
        return None if gradient is None else to_local(gradient)

    def _watch(self, path: str, parameter: torch.Tensor) -> None:
        def note_use(own: torch.Tensor) -> None:
            # The hook also runs where no gradient has come, as for a vision tower that the head's function has taken.
            if (updater := alive()) is not None and own.grad is not None and not updater._root.is_dummy:
                updater._unused.discard(path)

        alive = weakref.ref(self)  # the collector can't see through this hook, and would never free the model
        if parameter.requires_grad:  # or it stands for another stage's
            parameter.register_post_accumulate_grad_hook(note_use)


def _make_optimizer(factory: OptimizerFactory, named: list[tuple[str, nn.Parameter]]) -> optim.Optimizer:
    optimizer = factory(named)
    if not isinstance(optimizer, optim.Optimizer):
        raise Refusal(f"The optimizer function returned a {type(optimizer).__name__}; return a torch optimizer.")
    pieces = {value for _, value in named}
    if any(value not in pieces for group in optimizer.param_groups for value in group["params"]):
        raise Refusal(
            "The optimizer holds tensors that the engine doesn't train. Build it from the pairs that the function "
            "gets, not from the model: lambda named: torch.optim.AdamW(named, lr=1e-4)."
        )
    return optimizer


def _refuse_if_step_needs_arguments(stepper: optim.Optimizer | LRScheduler) -> None:
    try:
        inspect.signature(type(stepper).step).bind(stepper)
    except TypeError as error:
        raise Refusal(
            f"{type(stepper).__name__}.step() is {error}, which the engine can't give. Use one that needs none; "
            "a scheduler can also be built on engine.optimizer and stepped by you."
        ) from None


def _refuse_unless_elementwise(optimizer: optim.Optimizer, factory: OptimizerFactory, entries: list[ParamSpec]) -> None:
    if type(optimizer) in _ELEMENTWISE:
        return
    whole, half = (_toy_updates(factory, entries, rows) for rows in (4, 2))
    if not all(torch.allclose(one[:2], other, atol=1e-12, rtol=1e-6) for one, other in zip(whole, half, strict=True)):
        raise Refusal(
            f"{type(optimizer).__name__}'s update changes when a matrix is split, as this layout splits them. "
            "Set layout.zero=0 and layout.tensor=1, or use an elementwise optimizer such as AdamW."
        )


def _toy_updates(factory: OptimizerFactory, entries: Iterable[ParamSpec], rows: int) -> list[torch.Tensor]:
    """How the first `rows` rows of small stand-ins for the parameters move in two steps."""
    named, starts = [], []
    for entry in entries:
        if ndim := len(entry.shape):
            starts.append(torch.arange(1, 4**ndim + 1, dtype=entry.dtype).view((4,) * ndim)[:rows].square().sin())
            named.append((entry.name, nn.Parameter(starts[-1].clone())))
    if named:
        optimizer = factory(named)
        for step in (1, 2):
            for (_, toy), start in zip(named, starts, strict=True):
                toy.grad = (3 * step * start).cos()
            optimizer.step()
    return [toy.detach() - start for (_, toy), start in zip(named, starts, strict=True)]


class UserParamGuard:
    """It keeps none of them alive."""

    def __init__(self, parameters: Iterable[torch.Tensor], complaint: str) -> None:
        self._parameters, self._complaint = [weakref.ref(parameter) for parameter in parameters], complaint

    def watch(self) -> Callable[[], None]:
        """Returns a check that no gradient has reached them since."""
        before = self._edits()

        def check() -> None:
            if any(now not in (None, then) for now, then in zip(self._edits(), before, strict=True)):
                raise Refusal(self._complaint)

        return check

    def _edits(self) -> list[int | None]:
        gradients = (getattr(parameter(), "grad", None) for parameter in self._parameters)
        return [None if gradient is None else compat.tensor_version(gradient) for gradient in gradients]
