"""One training step, from top to bottom: forward, backward, reduce, clip, update.

`StepRunner.train_step` is the same for every layout, since a model without a pipeline is a pipeline of one stage.
`evaluate` and `score` run the same forward passes.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import isfinite, isnan, sqrt
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from plait import seeds
from plait.data.batch import BaseBatch
from plait.data.packing import LocalBatch, MicroBatcher, TokenMicroBatcher
from plait.distributed.memory import add_oom_advice
from plait.distributed.mesh import Mesh
from plait.distributed.sync import Message, all_gather_call, all_gather_message
from plait.engine.expert_load import ExpertLoad, RouterBias
from plait.engine.loss import (
    LossAccumulator,
    LossCaller,
    LossFunction,
    Result,
    ScoreCollector,
    ScoreFunction,
    TotalsReducer,
    concat_scores,
    refuse_if_nested,
)
from plait.engine.optim.master import MasterOptimizer, UsedParameters, UserParamGuard
from plait.errors import PlaitError, Refusal
from plait.kernels.attention import disable_cudnn_sdpa, sync_free_masks
from plait.parallel.linear import DeferredWeightGrad
from plait.parallel.model import MicroBatchContext
from plait.parallel.parallelize import ParallelModel
from plait.parallel.pipeline.p2p import P2P, FlatTree, MessageId
from plait.parallel.pipeline.schedule import Action, Phase, actions
from plait.parallel.pipeline.stage import Stage
from plait.phases import phase

log = logging.getLogger("plait")

T = TypeVar("T")


@dataclass(frozen=True)
class SplitBatch:
    """This rank's part of a batch, and the totals over all ranks."""

    call: str
    local: LocalBatch
    num_micro_batches: int
    """The most that any rank has. The others make up the difference with dummy micro-batches."""
    tokens: int
    targets: int


class _GradStats(NamedTuple):
    """What each rank tells the others after backward. The fields travel as floats."""

    squared_norm: float
    lr: float
    misses_any: float


class StepRunner:
    def __init__(self, model: ParallelModel, batcher: MicroBatcher, mesh: Mesh, seed: int) -> None:
        self._model, self._mesh, self._seed = model, mesh, seed
        self.batcher, self.p2p = batcher, P2P(mesh)
        self._loss_group, self._totals = mesh.group(*mesh.loss_axes), TotalsReducer(mesh)
        self._calls: Counter[str] = Counter()
        self._balances_attention = True
        """A row's place decides its dropout masks, so a run that began without this keeps its places to the end."""
        self._is_out_of_step = False
        self.has_masters = True
        """Whether the modules hold the master shards between calls. After a failed pass they have to be put back."""
        self.flops = 0
        """The model FLOPs of all ranks in the steps, evaluations and scorings so far."""
        self.router_bias: RouterBias | None = None
        self.around_passes: list[Callable[[], AbstractContextManager[None]]] = []

    def train_step(
        self,
        batch: Mapping[str, Any],
        loss_fn: LossFunction | None,
        local: bool,
        optimizer: MasterOptimizer,
        guard: UserParamGuard,
        before_update: Callable[[SplitBatch], None],
    ) -> Result:
        model = self._model
        split = self._split_batch("step", batch, local, has_function=loss_fn is not None)
        loss_scale = optimizer.loss_scale.scale_for(split.targets)
        losses = LossAccumulator(loss_fn, split.local.batch, self._mesh.device, self._loss_group, loss_scale)
        check_user_params, routers = guard.watch(), model.root.routers

        def grad_stats() -> _GradStats:
            check_user_params()  # its refusal reaches all ranks with the totals
            return _GradStats(optimizer.squared_grad_norm(), optimizer.lr, optimizer.used.misses_any)

        try:
            with self.running(training=True):
                losses.expert_counts = routers.new_counts(self._mesh.device) if routers else None
                # Forward and backward. Gradients are those of the loss's sum, so micro-batches and ranks just add up.
                self._run_schedule(split, losses, optimizer.used)
                # Reduce: FSDP sums over the data ranks, and then replicas sum over tensor ranks and stages.
                model.data_parallel.finish(with_gradients=split.num_micro_batches > 0)
                self.p2p.finish()
                if split.num_micro_batches:
                    model.replicas.reduce_grads()
            # From here on all ranks have the same numbers, or the same error, so they all decide alike.
            result, gathered = self._totals.gather("step", losses, split.tokens, grad_stats)
            by_rank = [_GradStats(*floats) for floats in gathered]
            result = replace(result, lr=next((rank.lr for rank in by_rank if not isnan(rank.lr)), None))
            # These all-reduces share no errors, so nothing that can fail on one rank may come before them.
            move_bias = None
            if routers and losses.expert_counts is not None:
                load = ExpertLoad.all_reduce(routers.layers, losses.expert_counts)
                result = replace(result, expert_imbalance=load.imbalance)
                move_bias = partial(self.router_bias.update, load) if self.router_bias else None
            has_unused = not result.empty and any(rank.misses_any for rank in by_rank)
            unused = optimizer.used.unused_on_all_ranks() if has_unused else set()
            before_update(split)
            if result.empty:
                return replace(result, grad_norm=0.0, skipped=True)

            # Clip. This factor is also the only division by the count.
            factor = 1 / (loss_scale * result.count)
            grad_norm = sqrt(sum(rank.squared_norm for rank in by_rank)) * abs(factor)
            is_finite = isfinite(grad_norm) and isfinite(result.loss)
            if is_finite and optimizer.max_grad_norm:
                factor *= min(1.0, optimizer.max_grad_norm / (grad_norm + 1e-6))

            # Update.
            optimizer.loss_scale.update(overflowed=not is_finite)
            if is_finite:
                optimizer.step(factor, unused, move_bias)
            elif optimizer.loss_scale.value == 1:
                log.warning("A step changes nothing: its loss is %s and its gradient norm %s.", result.loss, grad_norm)
            return replace(result, grad_norm=grad_norm, skipped=not is_finite)
        finally:
            optimizer.zero_grad()

    def evaluate(self, batch: Mapping[str, Any], loss_fn: LossFunction | None, local: bool) -> Result:
        split = self._split_batch("evaluate", batch, local, has_function=loss_fn is not None)
        losses = LossAccumulator(loss_fn, split.local.batch, self._mesh.device, self._loss_group)
        self._forward_only(split, losses)
        return self._totals.gather("evaluate", losses, split.tokens)[0]

    def score(self, batch: Mapping[str, Any], function: ScoreFunction, local: bool) -> Any:
        mesh = self._mesh
        split = self._split_batch("score", batch, local, has_function=True)
        scores = ScoreCollector(function, split.local.batch, mesh.device, self._loss_group)
        self._forward_only(split, scores)
        has_own = local and self.p2p.size == 1

        def scores_to_send() -> list[Any] | None:
            scores.raise_error()
            parts = scores.downloaded()
            return parts if mesh.is_loss_rank(mesh.rank) and not has_own else None

        gathered: list[Any] = mesh.from_loss_ranks(all_gather_call("score", scores_to_send))
        parts = scores.parts if has_own else gathered[mesh.data_rank] if local else [*chain.from_iterable(gathered)]
        ids = batch.get("input_ids")
        return concat_scores(parts, ids.device if isinstance(ids, torch.Tensor) else torch.device("cpu"))

    def local_batch(self, batch: Mapping[str, Any], local: bool, has_function: bool, trains: bool = True) -> LocalBatch:
        """Return this rank's part of a batch, whose images begin to load if the tower is here. It is no collective."""
        ranks, rank = (1, 0) if local else (self._mesh.data_size, self._mesh.data_rank)
        batcher = self.batcher
        if not self._balances_attention and isinstance(batcher, TokenMicroBatcher):
            batcher = batcher.by_linear_cost()
        if trains and isinstance(batcher, TokenMicroBatcher):
            batcher = batcher.for_training(self._model.root.has_dropout)
        own = batcher.split(batch, ranks, rank, has_function)
        if self.p2p.rank == 0:
            for images in own.images:
                images.prefetch()
        return own

    @phase("data")
    def _split_batch(self, call: str, batch: Mapping[str, Any], local: bool, has_function: bool) -> SplitBatch:
        """Every rank balances the batch over the data ranks in the same way, and keeps its own micro-batches."""

        def split() -> tuple[LocalBatch, BaseBatch, tuple[int, ...]]:
            own = self.local_batch(batch, local, has_function, trains=call == "step")
            flops = round(sum(own.flops) if call == "step" else own.flops[0])
            return own, own.batch, (own.count, own.tokens, own.targets, own.lacks_inputs, flops)

        own, by_data_rank = self.begin_call(call, local, split)
        counts, tokens, targets, lacks_inputs, flops = zip(*by_data_rank, strict=True)
        self.flops += sum(flops)
        if any(lacks_inputs) and any(counts):
            examples = all_gather_call(call, own.example)
            own = replace(own, micro_batch=partial(own.micro_batch, example=next(filter(None, examples))))
        return SplitBatch(call, own, max(counts), sum(tokens), sum(targets))

    def _run_schedule(self, split: SplitBatch, loss: LossCaller, used: UsedParameters | None) -> None:
        device = self._mesh.device
        with sync_free_masks(self._model.config.attention, device):
            seed_key = (*self.next_key(split.call), self._mesh.data_rank)
            ScheduleRunner(self._model, self.p2p, split, loss, used, device).run(seed_key)

    def _forward_only(self, split: SplitBatch, loss: LossCaller) -> None:
        with self.running(training=False):
            self._run_schedule(split, loss, None)
            self._model.data_parallel.finish(with_gradients=False)
            self.p2p.finish()

    def begin_call(
        self, call: str, local: bool, prepare: Callable[[], tuple[T, BaseBatch, Sequence[int]]]
    ) -> tuple[T, list[list[int]]]:
        """Check that the ranks make the same call on the same batch.

        `prepare` returns a value for this rank, its batch, and some counts, which come back for each data rank.
        """
        mesh, kept = self._mesh, list[T]()
        refuse_if_nested(call)
        if self._is_out_of_step:
            raise PlaitError(
                "An earlier call ended in the middle of its collectives, so the ranks may be out of step. "
                "The weights are whole: save or export them, and build a new engine."
            )

        def fingerprint_and_counts() -> Message:
            own, batch, counts = prepare()
            kept.append(own)
            is_compared = mesh.size > (mesh.data_size if local else 1)
            return Message([batch.fingerprint() if is_compared else 0, *counts])

        gathered = all_gather_message(f"{call}(local=True)" if local else call, fingerprint_and_counts)
        firsts: dict[int, int] = {}
        for rank, message in enumerate(gathered):
            first = firsts.setdefault(mesh.data_rank_of(rank) if local else 0, rank)
            if message.floats[0] != gathered[first].floats[0]:
                remedy = (
                    "They hold one model between them, so pick a rank's rows by engine.data_rank."
                    if local
                    else "Pass the whole batch on every rank, or pass local=True if each rank has rows of its own."
                )
                raise Refusal(f"Ranks {first} and {rank} passed different batches to `{call}`. {remedy}")
        return kept[0], [[*map(int, message.floats[1:])] for message in mesh.from_loss_ranks(gathered)]

    @contextmanager
    def running(self, training: bool) -> Iterator[None]:
        """Surround passes through the model, which an exception leaves in the middle of their collectives."""
        # The engine's precision and gradients are its own, whatever the caller has switched on around it.
        with torch.inference_mode(False), torch.autocast(self._mesh.device.type, enabled=False), ExitStack() as stack:
            try:
                for context in self.around_passes:
                    stack.enter_context(context())
                with torch.set_grad_enabled(training), disable_cudnn_sdpa():
                    yield
            except BaseException as error:
                add_oom_advice(error)
                self._is_out_of_step, self.has_masters = self._mesh.size > 1, False
                self.p2p.fail(error)
                self._model.data_parallel.reset_after_error()
                self.has_masters = True
                raise

    def next_key(self, call: str) -> tuple[int, str, int]:
        """Every dropout mask and sample follows from the seed, and from the name and number of its call."""
        self._calls[call] += 1
        return self._seed, call, self._calls[call]

    def random_state(self) -> dict[str, Any]:
        return {"seed": self._seed, "calls": dict(self._calls), "balances_attention": self._balances_attention}

    def restore_random_state(self, state: Mapping[str, Any]) -> None:
        self._seed, self._calls = state["seed"], Counter(state["calls"])
        self._balances_attention = state.get("balances_attention", False)


class ScheduleRunner:
    """Runs one batch's micro-batches through this rank's stages, in the schedule's order.

    Without `used` no gradients are computed. The schedule stays the same, and the empty messages of its backward
    passes keep early stages from running ahead.
    """

    def __init__(
        self,
        model: ParallelModel,
        p2p: P2P,
        split: SplitBatch,
        loss: LossCaller,
        used: UsedParameters | None,
        device: torch.device,
    ) -> None:
        self._model, self._split, self._loss, self._used, self._device = model, split, loss, used, device
        self._p2p = p2p
        self._in_flight: dict[tuple[int, int], tuple[MicroBatchContext, torch.Tensor]] = {}
        self._deferred: dict[tuple[int, int], dict[nn.Module, list[DeferredWeightGrad]]] = {}
        self._outgoing: dict[Action, FlatTree] = {}
        """Activations and gradients that wait to be sent, by the action that needs them."""

    def run(self, seed_key: tuple[int | str, ...]) -> None:
        model, p2p, stages = self._model, self._p2p, self._model.partition.stages
        passes = {Phase.FORWARD: self._forward, Phase.BACKWARD: self._backward, Phase.WEIGHTS: self._backward_weight}
        model.root.train(self._used is not None)
        for action in actions(model.schedule, p2p.rank, p2p.size, len(stages), self._split.num_micro_batches):
            if isinstance(action, Action):
                with seeds.keyed(*seed_key, action.phase.value, action.stage, action.micro_batch, device=self._device):
                    passes[action.phase](action, stages[action.stage])
            elif action.source % p2p.size == p2p.rank:
                p2p.send(action.target.stage % p2p.size, _message_id(action.target), self._outgoing.pop(action.target))
            else:
                p2p.prefetch(action.source % p2p.size, _message_id(action.target))

    @phase("forward")
    def _forward(self, action: Action, stage: Stage) -> None:
        with phase("data"):
            micro_batch = self._split.local.micro_batch(action.micro_batch, self._device)
        received = self._receive(action, stage.index - 1) if stage.index else None
        context = MicroBatchContext(micro_batch, stage, partial(self._loss, micro_batch.indices), received)
        context.expert_counts, context.reads_only_targets = self._loss.expert_counts, self._loss.reads_only_targets
        self._in_flight[stage.index, action.micro_batch] = context, self._model.root(context)
        if context.to_send is not None:
            self._outgoing[action._replace(stage=stage.index + 1)] = context.to_send

    @phase("backward")
    def _backward(self, action: Action, stage: Stage) -> None:
        context, loss = self._in_flight.pop((stage.index, action.micro_batch))
        grad_outputs: dict[torch.Tensor, torch.Tensor | None] = {loss: None}
        if context.to_send is not None and (grads := self._receive(action, stage.index + 1).unflatten()):
            pairs = zip(context.to_send.differentiable, grads, strict=True)
            grad_outputs |= {tensor: grad for tensor, grad in pairs if grad is not None}
        if self._used is not None:
            with self._model.root.activate(context), self._used.watching(context):
                self._compute_grads(context, action.micro_batch, loss, grad_outputs)
        if stage.index:
            self._outgoing[action._replace(stage=stage.index - 1)] = FlatTree.flatten(context.input_grads())

    def _compute_grads(
        self, context: MicroBatchContext, number: int, loss: torch.Tensor, grad_outputs: dict[torch.Tensor, Any]
    ) -> None:
        model, stage, store = self._model, context.stage, self._model.weight_grads
        is_last_micro_batch = number == self._split.num_micro_batches - 1
        layers = [model.modules[name] for name in stage.own]

        def backward(units: list[nn.Module]) -> None:
            # FSDP reduces every unit whose gradient sync is on, so it is switched on only for this stage's.
            if (stage.is_last or not stage.index) and not is_last_micro_batch:
                units = [*units, model.root]  # its last gradients wait for those of the rank's other stages
            if loss.requires_grad:
                model.data_parallel.before_backward(units, is_last_micro_batch)
                torch.autograd.backward(list(grad_outputs), list(grad_outputs.values()))
            else:
                model.data_parallel.reduce_deferred_grads(units, is_last_micro_batch)  # others may have had a loss
            model.data_parallel.after_backward()

        if store is None:
            backward(layers)
            return
        # Zero-bubble: the layers' weight gradients, and so their reduce-scatters, are left to `_backward_weight`.
        store.take(layers)  # drops those of a layer that has run autograd inside its own forward
        backward([])
        deferred = store.take(layers)
        self._deferred[stage.index, number] = {layer: [] for layer in deferred} if context.got_no_grad else deferred

    @phase("backward")
    def _backward_weight(self, action: Action, stage: Stage) -> None:
        """Compute the weight gradients that zero-bubble's backward pass has deferred, last layer first."""
        deferred = self._deferred.pop((stage.index, action.micro_batch), {})
        while deferred:
            layer, weight_grads = deferred.popitem()
            for each in weight_grads:
                each.weight.backward(each.gradient())
            is_last_micro_batch = action.micro_batch == self._split.num_micro_batches - 1
            self._model.data_parallel.reduce_deferred_grads([layer], is_last_micro_batch)
        self._model.data_parallel.after_backward()

    def _receive(self, action: Action, source_stage: int) -> FlatTree:
        return self._p2p.receive(source_stage % self._p2p.size, _message_id(action))


def _message_id(action: Action) -> MessageId:
    return int(action.phase is Phase.BACKWARD), action.stage, action.micro_batch
