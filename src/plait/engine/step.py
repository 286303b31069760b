"""Taking one batch through the model: the same micro-batches and collectives for step, evaluate and score."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from plait import seeds
from plait.data.batch import BaseBatch
from plait.data.packing import LocalBatch
from plait.distributed.memory import naming_remedies
from plait.distributed.mesh import Mesh
from plait.distributed.sync import all_gather_call, run_and_all_gather
from plait.engine.build import ParallelModel
from plait.engine.loss import OtherRankFailed, TPConsistencyCheck
from plait.errors import PlaitError, Refusal
from plait.kernels.attention import disable_cudnn_sdpa, sync_free_masks
from plait.parallel.linear import DeferredWeightGrad
from plait.parallel.output import Output, announce_reads
from plait.parallel.pipeline.p2p import FlatTree
from plait.parallel.pipeline.schedule import Action, Phase, actions
from plait.parallel.pipeline.stage import Stage, StageCall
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
        built, links, stages = self.built, self.built.p2p, self.built.partition.stages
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
            built.replicas.reduce_grads()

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
        filled = blocks.copy() if built.weight_grads is None else []
        if (stage.is_last or not stage.index) and not is_last:
            filled.append(built.root)  # its last gradients wait for those of the rank's other stages
        if built.weight_grads is not None:
            built.weight_grads.take(blocks)  # from gradients that a layer took for itself, in its forward
        if objective.requires_grad:
            built.data_parallel.before_backward(filled, is_last)
            torch.autograd.backward(list(starts), list(starts.values()))
        else:
            built.data_parallel.reduce_deferred_grads(filled, is_last)  # other data ranks may have had a loss
        if built.weight_grads is not None:
            owed = built.weight_grads.take(blocks)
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
        return self.built.p2p.receive(stage % self.built.p2p.size, turn)


T = TypeVar("T")
U = TypeVar("U")

Reader = Callable[[Output, list[int]], torch.Tensor | None]
"""Gets a micro-batch's output and the indices of its rows; returns what backward starts from, if anything."""

_is_reading = ContextVar("is_reading", default=False)


@dataclass(frozen=True)
class SplitBatch:
    """This rank's part of a batch, and the totals that the ranks agreed on."""

    call: str
    share: LocalBatch
    count: int
    """Of micro-batches. Every rank runs as many, the last as filler if need be."""
    sample: Any
    tokens: int
    targets: int


class StepRunner:
    def __init__(self, built: ParallelModel, mesh: Mesh, seed: int) -> None:
        self._model, self._mesh, self._seed = built, mesh, seed
        self._calls: Counter[str] = Counter()
        self._is_out_of_step = False
        self.has_masters = True
        """Whether the modules hold the master shards between calls. After a failed pass they have to be put back."""

    def random_state(self) -> dict[str, Any]:
        """Every mask follows from the seed and from the number of its call."""
        return {"seed": self._seed, "calls": dict(self._calls)}

    def restore_random_state(self, state: Mapping[str, Any]) -> None:
        self._seed, self._calls = state["seed"], Counter(state["calls"])

    def next_key(self, call: str) -> tuple[int, str, int]:
        self._calls[call] += 1
        return self._seed, call, self._calls[call]

    def agree(self, call: str, local: bool, propose: Callable[[], tuple[T, BaseBatch, U]]) -> tuple[T, list[U]]:
        """Begin a call. `propose` gives what this rank keeps, its batch, and what its data rank tells the others."""
        mesh = self._mesh
        refuse_if_nested(call)
        if self._is_out_of_step:
            raise PlaitError(
                "An earlier call ended in the middle of its collectives, so the ranks may be out of step. "
                "The weights are whole: save or export them, and build a new engine."
            )

        def with_fingerprint() -> tuple[T, tuple[bytes | None, U]]:
            kept, batch, told = propose()
            return kept, (None if mesh.size == (mesh.data_size if local else 1) else batch.fingerprint(), told)

        own, proposals = run_and_all_gather(f"{call}(local=True)" if local else call, with_fingerprint)
        firsts: dict[int, int] = {}
        for rank, (fingerprint, _) in enumerate(proposals):
            first = firsts.setdefault(mesh.data_rank_of(rank) if local else 0, rank)
            if fingerprint != proposals[first][0]:
                remedy = (
                    "They hold one model between them, so pick a rank's rows by engine.data_rank."
                    if local
                    else "Pass the whole batch on every rank, or pass local=True if each rank has rows of its own."
                )
                raise Refusal(f"Ranks {first} and {rank} passed different batches to `{call}`. {remedy}")
        return own, [told for _, told in mesh.from_loss_ranks(proposals)]

    @phase("data")
    def share_out(self, call: str, given: Mapping[str, Any], local: bool, has_function: bool) -> SplitBatch:
        def propose() -> tuple[LocalBatch, BaseBatch, tuple[int, int, int, Any]]:
            ranks, rank = (1, 0) if local else (self._mesh.data_size, self._mesh.data_rank)
            share = self._model.batcher.share(given, ranks, rank, has_function)
            return share, share.batch, (share.count, share.tokens, share.targets, share.sample if local else None)

        own, proposals = self.agree(call, local, propose)
        counts, tokens, targets, samples = zip(*proposals, strict=True)
        sample = next((sample for sample in samples if sample is not None), None)
        return SplitBatch(call, own, max(counts), sample, sum(tokens), sum(targets))

    def run(self, portion: SplitBatch, read: Reader, report: Callable[[], T], training: bool = False) -> list[T]:
        """Run this rank's micro-batches, and collect every rank's report on them.

        After an error in `read`, the rank first finishes the collectives that the others wait in.
        """
        failures: list[Exception] = []

        lockstep = TPConsistencyCheck(self._mesh.group("tensor"))

        @phase("loss")
        def work(indices: list[int], output: Output) -> torch.Tensor | None:
            if failures or not indices:
                return None
            reading = _is_reading.set(True)
            announce_reads(output, lockstep.announce)
            try:
                objective = read(output, indices)
                lockstep.announce("nothing more")
                return objective
            except Exception as error:
                lockstep.announce("failed")
                failures.append(error)
                return None
            finally:
                _is_reading.reset(reading)

        def report_or_fail() -> T:
            if failures and not isinstance(failures[0], OtherRankFailed):
                raise failures[0]
            return report()

        @phase("data")
        def micro_batch(number: int) -> Any:
            return portion.share.micro_batch(number, self._mesh.device, portion.sample)

        with self.running(training), sync_free_masks(self._model.probe.execution.attention, self._mesh.device):
            key = (*self.next_key(portion.call), self._mesh.data_rank)
            ScheduleRunner(self._model, portion.count, micro_batch, work, training).run(key, self._mesh.device)
        return all_gather_call(portion.call, report_or_fail)

    @contextmanager
    def running(self, training: bool) -> Iterator[None]:
        """Around passes through the model, which an exception leaves in the middle of their collectives."""
        # The engine's precision and gradients are its own, whatever the caller has switched on around it.
        with torch.inference_mode(False), torch.autocast(self._mesh.device.type, enabled=False):
            try:
                with torch.set_grad_enabled(training), naming_remedies(), disable_cudnn_sdpa():
                    yield
            except BaseException as error:
                self._is_out_of_step, self.has_masters = self._mesh.size > 1, False
                self._model.p2p.fail(error)
                self._model.data_parallel.reset_after_error()
                self.has_masters = True
                raise


def refuse_if_nested(call: str) -> None:
    """Ranks call a loss different numbers of times, so collectives inside one would hang."""
    if _is_reading.get():
        raise Refusal(
            f"`{call}` was called inside a loss or score function. Call it before, and put its result in the batch."
        )
