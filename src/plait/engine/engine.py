"""The engine: one model under one layout, used as if there were one process."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import isfinite, sqrt
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from plait.distributed import job, memory
from plait.distributed.collectives import everywhere, together
from plait.distributed.mesh import Mesh
from plait.engine import passes
from plait.engine.build import build, freeze_parameters, make_plan, refuse_what_ranks_would_change
from plait.engine.choose import PRECISIONS, choose_layout, choose_precision
from plait.engine.export import export
from plait.engine.readers import LossFunction, LossReader, ScoreFunction, ScoreReader, Totals, in_order
from plait.engine.results import Result
from plait.engine.tensors import gather
from plait.engine.update import LossScale, OptimizerFactory, SchedulerFactory, Updater
from plait.errors import PlaitError, Refusal
from plait.kernels.fp64 import at_least_fp32
from plait.layout import Layout
from plait.models.source import Source
from plait.parallel.recompute import take_over_checkpointing
from plait.plan.plan import Plan

T = TypeVar("T")

log = logging.getLogger("plait")


class Engine:
    """Every rank makes the same calls with the same arguments, and gets the same results.

    Args:
        model: a hub name, a folder, or a causal language model already built. A built model is copied, with
            rank 0's values, and left as it is.
        layout: where the numbers live. What it leaves open is chosen; `engine.layout` has the outcome.
        optimizer: gets this rank's trainable pieces as (original name, tensor) pairs, and returns a torch
            optimizer. Without it the engine is frozen.
        scheduler: gets the optimizer, and returns a torch scheduler, which is stepped after each update.
        clip: the largest global gradient norm; `None` or 0 for no clipping.
        precision: `"fp32"`, `"bf16"`, `"fp16"` or `"fp64"`; by default bf16 on GPUs that have it, else fp32.
        seed: of fresh weights and of dropout.
        heads: extra modules on the last hidden state, trained with the model; a loss reads `out.heads[name]`.
        plan: gets the built-in `Plan`, and edits it.
        freeze: globs of parameters that don't train.
        config: overrides for the model's config. This and the next three need a name or a folder.
        pretrained: `False` draws fresh weights.
        revision: of a hub model.
        trust_remote_code: whether a model may bring its own code.
        device: `"cpu"` or `"cuda"`; by default that of the job.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        *,
        layout: Layout | None = None,
        optimizer: OptimizerFactory | None = None,
        scheduler: SchedulerFactory | None = None,
        clip: float | None = None,
        precision: str | None = None,
        seed: int = 0,
        heads: Mapping[str, nn.Module] | None = None,
        plan: Callable[[Plan], object] | None = None,
        freeze: str | Sequence[str] = (),
        config: Mapping[str, Any] | None = None,
        pretrained: bool = True,
        revision: str | None = None,
        trust_remote_code: bool = False,
        device: job.DeviceType | None = None,
    ) -> None:
        _check_arguments(layout, optimizer, scheduler, clip, heads)
        ranks = job.join(device)
        layout = (layout or Layout()).on(ranks.size)
        self.rank, self.device = ranks.rank, ranks.device
        self.precision = choose_precision(precision, self.device)
        dtype = PRECISIONS[self.precision]
        origin = Source.describe(
            model,
            config=config or {},
            pretrained=pretrained,
            revision=revision,
            trust_remote_code=trust_remote_code,
        )
        self._source = source = everywhere("Engine", lambda: Source(origin, dtype, at_least_fp32(dtype)))
        refuse_what_ranks_would_change(source.stock.config, layout)
        freeze_parameters(source.stock, freeze)
        if take_over_checkpointing(source.stock) and layout.recompute is None:
            layout = replace(layout, recompute=1.0)
        least_memory = _agree_on(layout, self.precision, seed, memory.capacity(self.device))
        self.layout = choose_layout(layout, source.stock, dtype, self.device, least_memory, optimizer is not None)
        self.plan = make_plan(source.stock, self.layout, self.device, plan)
        self._mesh = Mesh.of(ranks, self.layout)
        self._built = build(source, heads or {}, self.plan, self.layout, self._mesh, dtype, seed)
        source.built.clear()  # the caller's model may now be freed
        self._updater = optimizer and everywhere(
            "Engine", lambda: Updater(self._built, self._mesh, optimizer, scheduler)
        )
        self._loss_scale = LossScale() if dtype == torch.float16 else None
        self._clip, self._seed, self._steps = clip, seed, 0
        self._interrupted = False

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        """What the `optimizer` function returned; `None` on a frozen engine, or a rank with no pieces."""
        return self._updater.optimizer if self._updater else None

    @property
    def loss_scale(self) -> float:
        """The factor on the loss in backward: dynamic in fp16, and 1 otherwise."""
        return self._loss_scale.value if self._loss_scale else 1.0

    def step(self, batch: Mapping[str, Any], loss: LossFunction | None = None, *, local: bool = False) -> Result:
        """One update on the whole batch. With `local`, each data rank passes rows of its own, any number.

        `loss(out, rows)` runs once per micro-batch and returns a `Loss`; by default it is cross-entropy.
        """
        if not (updater := self._updater):
            raise Refusal("This engine is frozen. To train, pass optimizer=lambda named: torch.optim.AdamW(named).")
        share = passes.share_out("step", self._built, self._mesh, batch, local)
        scale = self._loss_scale.for_sum_over(share.targets) if self._loss_scale else 1.0
        reader = LossReader(loss, share.batch, self.device, scale)
        self._steps += 1
        try:
            reports = self._run(
                "step",
                share,
                reader,
                lambda: (
                    reader.totals.as_floats(),
                    reader.has_gradient,
                    updater.squared_norm(),
                    updater.unused,
                    updater.lr,
                ),
            )
            totals, has_gradient, squared_norms, unused, rates = zip(*reports, strict=True)
            result = replace(_result(totals, share), lr=next((rate for rate in rates if rate is not None), None))
            if result.empty:
                return replace(result, grad_norm=0.0, skipped=True)
            if not any(has_gradient):
                raise Refusal("The loss's sum has no gradient. Compute it from `out` without .item() or .detach().")
            factor = 1 / (scale * result.count)
            norm = sqrt(sum(squared_norms)) * abs(factor)
            is_finite = isfinite(norm) and isfinite(result.loss)
            if self._loss_scale:
                self._loss_scale.note(overflowed=not is_finite)
            if is_finite:
                clipping = min(1.0, self._clip / (norm + 1e-6)) if self._clip else 1.0
                updater.apply(factor * clipping, set.intersection(*unused))
            elif not self._loss_scale:
                log.warning(
                    "Step %d changes nothing: its loss is %s and its gradient norm %s.",
                    self._steps,
                    result.loss,
                    norm,
                )
            return replace(result, grad_norm=norm, skipped=not is_finite)
        finally:
            updater.clear()

    def evaluate(self, batch: Mapping[str, Any], loss: LossFunction | None = None, *, local: bool = False) -> Result:
        """`step` without gradients, dropout or update."""
        share = passes.share_out("evaluate", self._built, self._mesh, batch, local)
        reader = LossReader(loss, share.batch, self.device)
        return _result(self._run("evaluate", share, reader, lambda: reader.totals.as_floats()), share)

    def score(self, batch: Mapping[str, Any], function: ScoreFunction, *, local: bool = False) -> Any:
        """`function(out, rows)` for all rows in order, without gradients or dropout; with `local`, for one's own.

        It returns a tensor with one entry a row, or a tuple or dict of them. They come back on the batch's device.
        """
        share = passes.share_out("score", self._built, self._mesh, batch, local)
        reader = ScoreReader(function, share.batch, self.device)
        gathered = self._run("score", share, reader, lambda: [] if local else reader.parts)
        parts = reader.parts if local else [part for parts in gathered for part in parts]
        ids = batch.get("input_ids")
        return in_order(parts, ids.device if isinstance(ids, torch.Tensor) else torch.device("cpu"))

    def full_state_dict(self) -> dict[str, torch.Tensor]:
        """Whole master tensors on the CPU under their original names; those of heads under `heads.NAME.`."""
        together("full_state_dict", lambda: None)
        entries = [entry for entry in self._built.table.values() if entry.saved]
        tensors: dict[str, torch.Tensor] = {}
        for entry, whole in gather(self._built.root, entries, self._mesh):
            tensors |= dict.fromkeys((entry.name, *entry.aliases), whole.cpu())
        return tensors

    def export(self, path: str | os.PathLike[str], *, dtype: torch.dtype | str | None = None) -> None:
        """Write a folder for stock `from_pretrained`, by default in the dtype that the weights came in."""
        if dtype is not None and (dtype := PRECISIONS.get(str(dtype), dtype)) not in PRECISIONS.values():
            raise Refusal(f"dtype is {dtype!r}; it takes one of {', '.join(map(repr, PRECISIONS))}, or torch's.")
        assert not isinstance(dtype, str)
        export(self._built, self._source, self._mesh, Path(path).expanduser(), dtype)

    def _run(self, call: str, share: passes.Share, read: passes.Reader, report: Callable[[], T]) -> list[T]:
        """Run this rank's micro-batches, and collect every rank's report on them."""
        if self._interrupted:
            raise PlaitError("An earlier call ended in the middle of its collectives. Build a new engine.")
        self._interrupted = self._built.data_parallel.is_active
        key = (self._seed, call, self._steps)
        failure = passes.run(self._built, self._mesh, share, read, call == "step", key)
        self._interrupted = False

        def report_or_fail() -> T:
            if failure is not None:
                raise failure
            return report()

        return together(call, report_or_fail)


def _result(reports: Sequence[Totals], share: passes.Share) -> Result:
    totals = Totals()
    for report in reports:
        totals.add(report)
    loss = totals.sum / totals.count if totals.count else 0.0
    return Result(loss=loss, count=totals.count, tokens=share.tokens, metrics=totals.metrics)


def _agree_on(layout: Layout, precision: str, seed: int, capacity: int) -> int:
    """Check that the ranks were given the same settings, and return the memory of the smallest."""
    settings, capacities = zip(*together("Engine", lambda: ((layout, precision, seed), capacity)), strict=True)
    for rank, own in enumerate(settings):
        if own != settings[0]:
            raise Refusal(
                f"Rank 0 has the layout, precision and seed {settings[0]}, but rank {rank} has {own}. "
                "Pass the same on every rank; plait derives each rank's randomness from the one seed."
            )
    return int(min(capacities))


def _check_arguments(layout: object, optimizer: object, scheduler: object, clip: object, heads: object) -> None:
    if not isinstance(layout, Layout | None):
        raise Refusal(f"layout is a {type(layout).__name__}; pass a plait.Layout, such as Layout(data=2, zero=3).")
    if optimizer is not None and not callable(optimizer):
        raise Refusal("optimizer takes a function, not an optimizer: lambda named: torch.optim.AdamW(named, lr=1e-4).")
    if scheduler is not None and not (callable(scheduler) and optimizer is not None):
        raise Refusal("scheduler takes a function of the optimizer, and needs optimizer= too.")
    if clip is not None and not (isinstance(clip, Real) and float(clip) >= 0):
        raise Refusal(f"clip is {clip!r}; it takes a gradient norm such as 1.0, or None.")
    if heads is not None and not (
        isinstance(heads, Mapping | nn.ModuleDict) and all(isinstance(head, nn.Module) for head in heads.values())
    ):
        raise Refusal("heads takes modules by name, such as {'value': torch.nn.Linear(hidden_size, 1)}.")
