"""Taking a rank's micro-batches through its stages, in the schedule's order. No pipeline is a pipeline of one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from plait import seeds
from plait.distributed.parcel import FlatTree
from plait.engine.build import ParallelModel
from plait.parallel.multiplication import DeferredWeightGrad
from plait.parallel.pipeline.schedule import Action, Phase, actions
from plait.parallel.pipeline.staging import Stage
from plait.parallel.pipeline.visit import StageCall
from plait.phases import phase


class _InFlight(NamedTuple):
    micro: Any
    visit: StageCall
    objective: torch.Tensor


@dataclass
class ScheduleRunner:
    built: ParallelModel
    count: int
    micro_batch: Callable[[int], Any]
    work: Callable[[list[int], Any], torch.Tensor | None]
    """Gets the indices of a micro-batch's rows and its output, on the last stage."""
    training: bool
    _in_flight: dict[tuple[int, int], _InFlight] = field(default_factory=dict)
    _outgoing: dict[Action, FlatTree] = field(default_factory=dict)
    """By the turn that needs it."""
    _owed: dict[tuple[int, int], dict[nn.Module, list[DeferredWeightGrad]]] = field(default_factory=dict)

    def run(self, key: tuple[int | str, ...], device: torch.device) -> None:
        """Without gradients the turns are the same, and the empty letters back keep early stages from running away."""
        built, links, stages = self.built, self.built.links, self.built.staging.stages
        phases = {Phase.FORWARD: self._forward, Phase.BACKWARD: self._backward, Phase.WEIGHTS: self._pay}
        built.root.train(self.training)
        for action in actions(built.schedule, links.rank, links.size, len(stages), self.count):
            if isinstance(action, Action):
                with seeds.keyed(*key, action.phase.value, action.stage, action.number, device=device):
                    phases[action.phase](action, stages[action.stage])
            elif action.source % links.size == links.rank:
                links.send(action.target.stage % links.size, action.target, self._outgoing.pop(action.target))
            else:
                links.prefetch(action.source % links.size, action.target)
        built.data_parallel.finish(with_gradients=self.training and self.count > 0)
        links.finish()
        if self.training and self.count:
            built.copies.add_up()

    @phase("forward")
    def _forward(self, turn: Action, stage: Stage) -> None:
        micro = self.micro_batch(turn.number)
        visit = StageCall(stage, self._receive(turn, stage.index - 1) if stage.index else None)
        objective = self.built.root(micro, partial(self.work, micro.indices), visit)
        if visit.leaving is not None:
            self._hand_on(turn, stage.index + 1, visit.leaving)
        self._in_flight[stage.index, turn.number] = _InFlight(micro, visit, objective)

    @phase("backward")
    def _backward(self, turn: Action, stage: Stage) -> None:
        micro, visit, objective = self._in_flight.pop((stage.index, turn.number))
        starts: dict[torch.Tensor, torch.Tensor | None] = {objective: None}
        if visit.leaving is not None and (slopes := self._receive(turn, stage.index + 1).opened()):
            pairs = zip(visit.leaving.differentiable, slopes, strict=True)
            starts |= {tensor: slope for tensor, slope in pairs if slope is not None}
        root = self.built.root
        root.turn_to(micro)
        if self.training:
            self._differentiate(turn, stage, objective, starts)
        if stage.index:
            self._hand_on(turn, stage.index - 1, FlatTree.of([] if root.is_dummy else visit.slopes()))

    def _differentiate(
        self, turn: Action, stage: Stage, objective: torch.Tensor, starts: dict[torch.Tensor, Any]
    ) -> None:
        built, is_last = self.built, turn.number == self.count - 1
        blocks = [built.modules[name] for name in stage.own]
        filled = blocks.copy() if built.deferral is None else []
        if (stage.is_last or not stage.index) and not is_last:
            filled.append(built.root)  # its last gradients wait for those of the rank's other stages
        if built.deferral is not None:
            built.deferral.take(blocks)  # from gradients that a layer took for itself, in its forward
        if objective.requires_grad:
            built.data_parallel.before_backward(filled, is_last)
            torch.autograd.backward(list(starts), list(starts.values()))
        else:
            built.data_parallel.reduce_deferred_grads(filled, is_last)  # other data ranks may have had a loss
        if built.deferral is not None:
            owed = built.deferral.take(blocks)
            self._owed[stage.index, turn.number] = {block: [] for block in owed} if built.root.is_dummy else owed

    @phase("backward")
    def _pay(self, turn: Action, stage: Stage) -> None:
        self.built.root.is_dummy = False
        owed = self._owed.pop((stage.index, turn.number), {})
        while owed:
            block, debts = owed.popitem()
            for debt in debts:
                debt.weight.backward(debt.gradient())
            self.built.data_parallel.reduce_deferred_grads([block], is_last=turn.number == self.count - 1)

    def _hand_on(self, turn: Action, stage: int, parcel: FlatTree) -> None:
        self._outgoing[turn._replace(stage=stage)] = parcel

    def _receive(self, turn: Action, stage: int) -> FlatTree:
        return self.built.links.receive(stage % self.built.links.size, turn)
