"""The twin under the layout: an engine that shows each rank's own gradients and weights, copies included."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from plait.distributed.job import DeviceType
from plait.engine.engine import Engine
from plait.engine.prepare import make_plan
from plait.engine.probe import ProbeResult
from plait.engine.results import Result
from plait.engine.update import OptimizerFactory
from plait.layout import Layout
from plait.models.tree import get_tensor
from plait.plan.box import Region
from plait.plan.edits import Edits
from plait.plan.plan import Plan, copy_edits
from plait.plan.table import ParamSpec, local_shards, to_local
from plait.tools.check.reference import CLIP, TokenBatch
from plait.tools.check.toy import TinyModel

Regions = Iterator[tuple[ParamSpec, Region, torch.Tensor]]
"""Values, each with the region of the logical tensor that they are."""


@dataclass(frozen=True)
class CheckSetup:
    """What rank 0 settles for all."""

    toy: TinyModel
    layout: Layout
    found: ProbeResult
    precision: str
    has_dropout: bool
    batches: list[TokenBatch]
    device: DeviceType = "cpu"


class _OwnCopy(str):
    """The path of a rank's own copy of the adapter. An engine refuses ranks whose settings aren't equal."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _OwnCopy)


class EngineUnderTest(Engine):
    def __init__(self, setting: CheckSetup, own: Edits, optimizer: OptimizerFactory) -> None:
        self._found, self._own, toy = setting.found, own, setting.toy
        super().__init__(
            toy.model,
            layout=setting.layout,
            optimizer=optimizer,
            clip=CLIP,
            precision=setting.precision,
            lora={"adapter": _OwnCopy(toy.adapter)} if toy.adapter else None,
            dropout=setting.has_dropout,
            freeze=toy.frozen,
            trust_remote_code=isinstance(toy.model, Path) and toy.trust_remote_code,
            device=setting.device,
        )
        self.modules, self.table, self.place = self._model.modules, self._model.table, self._mesh.place
        self._seen: dict[str, torch.Tensor] = {}
        if self.optimizer:
            self.optimizer.register_step_pre_hook(self._note_gradients)

    def _planned(self, stock: nn.Module, edit: Callable[[Plan], object] | None) -> tuple[Plan, ProbeResult]:
        plan, present = make_plan(stock, self.layout, self.device, None), dict(stock.named_modules())
        copy_edits(self._own, plan)
        parts = [part for part in self._found.splitting.parts if part.scope[0] in present]
        return plan, replace(self._found, splitting=replace(self._found.splitting, parts=parts))

    def weights(self) -> Regions:
        for entry, holdings in local_shards(self.table, self.rank):
            if isinstance(own := get_tensor(self._model.root, entry.path), nn.Parameter):
                yield from ((entry, held.box, to_local(own)[held.local.index]) for held in holdings)

    def gradients(self, result: Result) -> Regions:
        """Those that the optimizer got in the step with this result, as they were before clipping."""
        assert result.grad_norm is not None
        clipping = min(1.0, CLIP / (result.grad_norm + 1e-6))
        for entry, holdings in local_shards(self.table, self.rank):
            for held in holdings if entry.name in self._seen else ():
                yield entry, held.box, self._seen[entry.name][held.local.index] / clipping

    def _note_gradients(self, *_: Any) -> None:
        assert self._updater is not None
        for piece in self._updater.pieces:
            self._seen[piece.entry.name] = own = piece.value.new_zeros(piece.box.stop)
            own[piece.box.index] = 0 if piece.value.grad is None else piece.value.grad
