"""Running the schedulers' steps on all ranks.

One rank of each replica picks the tokens. It tells the others each prefill or decode step, which they only carry out.
Time goes in rounds, in each of which a step passes one stage. A pipeline has as many schedulers as ranks, which take
turns to begin a step, so each rank works on another's rows.
"""

import pickle
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from plait.distributed.comm import Group
from plait.distributed.mesh import Mesh
from plait.distributed.sync import all_gather_call, reporting_lost_ranks, run_on_all
from plait.engine.generation.images import ImagesByPrompt
from plait.engine.generation.scheduler import Scheduler
from plait.engine.step import StepRunner
from plait.kernels.kv_cache import CacheShape
from plait.parallel.decoder import Decode, Decoder, GenerationStep, Prefill
from plait.parallel.parallelize import ParallelModel
from plait.parallel.pipeline.p2p import GENERATION, FlatTree
from plait.parallel.prompt_images import PromptImages
from plait.parallel.slot_decoder import SlotDecoder
from plait.phases import phase

_REPLICA_AXES = ("pipeline", "tensor")
_DUMMY_STEP = Prefill([[0]])
"""A replica that has finished runs this, to join the others' all-gathers and to run its experts for them."""
_SECONDS_APART = 2.0
"""Replicas that share no collective meet only this often, to learn of a failure or a stop."""


def sampler_rank(mesh: Mesh) -> int:
    """Return the rank that picks the tokens of this rank's prompts."""
    return mesh.shape.rank_of(mesh.coordinate.replace(pipeline=mesh.shape.pipeline - 1, tensor=0))


class _Turn(NamedTuple):
    """What a replica does in a round."""

    step: GenerationStep | None
    """The step that begins."""
    has_work: bool
    has_images_to_load: bool


@dataclass
class _Lane:
    """One scheduler's step on its way through the stages."""

    scheduler: Scheduler
    decoder: Decoder | SlotDecoder | None = None
    step: GenerationStep | None = None
    stage: int = 0
    activations: FlatTree | None = None
    logits: torch.Tensor | None = None


class Passes:
    """Runs one call.

    Args:
        make_decoder: takes the shape of a continuous batch's cache, or `None` for a static batch.
        images: is `None` if no rank's prompts have any.
        shares_passes: whether each pass has collectives with other replicas, which must then all run one.
    """

    def __init__(
        self,
        model: ParallelModel,
        mesh: Mesh,
        runner: StepRunner,
        schedulers: list[Scheduler],
        make_decoder: Callable[[CacheShape | None], Decoder | SlotDecoder],
        images: ImagesByPrompt | None,
        stays_gathered: bool,
        shares_passes: bool,
    ) -> None:
        self._model, self._mesh, self._runner, self._make_decoder = model, mesh, runner, make_decoder
        self._images, self._stays_gathered, self._shares_passes = images, stays_gathered, shares_passes
        self._lanes, self._stages = [*map(_Lane, schedulers)], model.partition.stages
        self._has_replicas = mesh.size > mesh.shape.size_of(_REPLICA_AXES)
        self._replica = mesh.group(*_REPLICA_AXES) if self._has_replicas else Group()
        self._round = 0
        self._error: Exception | None = None

    def run(self) -> None:
        while True:
            turns = all_gather_call("generate", self._next_turn)
            if not any(turn.has_work for turn in turns):
                return
            steps, own = [turn.step for turn in turns], turns[sampler_rank(self._mesh)].step
            loaded: list[PromptImages | None] = []
            if self._images is not None and any(isinstance(step, Prefill) for step in steps):
                # Outside the pass, a picture that can't be read is an error that all ranks share.
                loaded = run_on_all("generate", partial(self._load_images, own))
            must_join = any(steps) and (self._shares_passes or not self._round)  # the first pass gathers the weights
            self._run_round(own or (_DUMMY_STEP if must_join else None), loaded)
            is_bound = self._shares_passes or any(turn.has_images_to_load for turn in turns)
            if self._has_replicas and not is_bound and self._round >= len(self._stages):
                self._run_apart(time.monotonic() + _SECONDS_APART)

    def _run_apart(self, until: float) -> None:
        """Run rounds without the other replicas. An error of the search is kept for the next meeting."""
        shape, is_sampler = self._mesh.shape, self._mesh.rank == sampler_rank(self._mesh)
        source = shape.index_of({"pipeline": shape.pipeline - 1}, _REPLICA_AXES)
        while True:
            turn = None
            try:
                turn = self._next_turn() if is_sampler and time.monotonic() < until else None
            except Exception as error:
                self._error = error
            if (turn := _broadcast(self._replica, source, turn)) is None or not turn.has_work:
                return
            self._run_round(turn.step, [None] * len(turn.step.prompts) if isinstance(turn.step, Prefill) else [])

    @property
    def _next_lane(self) -> _Lane | None:
        """An interleaved pipeline has more stages than lanes, so in some rounds no step begins."""
        index = self._round % len(self._stages)
        return self._lanes[index] if index < len(self._lanes) else None

    def _next_turn(self) -> _Turn:
        if self._error is not None:
            raise self._error
        step, schedulers = None, [lane.scheduler for lane in self._lanes]
        if lane := self._next_lane:
            step, lane.logits = lane.scheduler.next_step(lane.logits), None
        images = self._images
        to_load = bool(images and any(each.number in images for own in schedulers for each in own.waiting))
        return _Turn(step, any(scheduler.has_work for scheduler in schedulers), to_load)

    def _load_images(self, step: GenerationStep | None) -> list[PromptImages | None]:
        found = [(self._images or {}).get(number) for number in step.numbers] if isinstance(step, Prefill) else []
        return found if self._runner.p2p.rank else [own and own.loaded() for own in found]

    def _run_round(self, step: GenerationStep | None, images: list[PromptImages | None]) -> None:
        p2p, beginning = self._runner.p2p, self._next_lane
        self._round += 1
        with self._runner.running(training=False):
            if beginning and step:
                self._begin(beginning, step, images)
            under_way = [lane for lane in self._lanes if lane.step]
            for lane in under_way:
                if lane.stage % p2p.size == p2p.rank:
                    self._run_stage(lane)
            # All ranks have the transfers in one order, in which they finish even if every send blocks.
            for lane in under_way:
                self._pass_on(lane)
            p2p.finish()

    def _begin(self, lane: _Lane, step: GenerationStep, images: list[PromptImages | None]) -> None:
        if isinstance(step, Prefill):
            keeps_cache = isinstance(lane.decoder, SlotDecoder) and lane.decoder.shape == step.shape
            if not keeps_cache:
                lane.decoder = self._make_decoder(step.shape)
        assert lane.decoder is not None
        lane.decoder.begin(step, images)
        lane.step, lane.stage = step, 0

    def _run_stage(self, lane: _Lane) -> None:
        assert lane.decoder is not None
        has_weights = self._stays_gathered and isinstance(lane.step, Decode)
        with self._model.data_parallel.without_hooks() if has_weights else nullcontext():
            output = lane.decoder.run(self._stages[lane.stage], lane.activations)
        lane.activations, lane.logits = (None, output) if isinstance(output, torch.Tensor) else (output, None)

    def _pass_on(self, lane: _Lane) -> None:
        p2p = self._runner.p2p
        lane.stage += 1
        sender, receiver = (lane.stage - 1) % p2p.size, lane.stage % p2p.size
        if lane.stage == len(self._stages):
            lane.step = None
        elif p2p.rank == sender:
            assert lane.activations is not None
            p2p.send(receiver, (GENERATION, lane.stage, 0), lane.activations)
            lane.activations = None
        elif p2p.rank == receiver:
            lane.activations = p2p.receive(sender, (GENERATION, lane.stage, 0))


@phase("waiting")
def _broadcast(group: Group, source: int, turn: _Turn | None) -> _Turn | None:
    if group.size == 1:
        return turn
    data = torch.frombuffer(bytearray(pickle.dumps(turn)), dtype=torch.uint8)
    with reporting_lost_ranks():
        size = group.broadcast(source, torch.tensor([len(data)], device="cpu"), (1,))
        received: _Turn | None = pickle.loads(group.broadcast(source, data, (int(size),)).numpy().tobytes())
    return received
