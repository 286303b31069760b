"""`plait plan --try`: which layouts are run, in what order, and how their times rank them."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from math import inf
from statistics import median
from typing import Any

import torch

from plait.config.layout import Layout, format_bytes, format_layout
from plait.config.recipe import LayoutSection, Recipe
from plait.config.values import parse_duration
from plait.cpu.threads import processors
from plait.distributed import job
from plait.distributed.launch import launch_apart
from plait.distributed.sync import all_gather_call, run_with_heartbeat
from plait.errors import Refusal
from plait.models.files import find_weight_files
from plait.models.hub import Unreachable
from plait.tools.planner.forecast import Forecast, Forecaster
from plait.tools.planner.search import best_by_mesh, mesh_key
from plait.tools.planner.trial import StepTimes, run_trial

log = logging.getLogger("plait")

_TIE = 0.03
"""Rounds disagree if the winner has lost one of them by more than this fraction."""
_OUT_OF_MEMORY = re.compile(r"out of memory|allocate memory|not enough memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE)
"""What CUDA, the CPU's allocator, cuBLAS and C++ say, and plait of a rank that was killed."""


def pick_distinct(forecasts: Sequence[Forecast], count: int) -> list[Layout]:
    """Take the best layout of each mesh, and then those of the same meshes that do other work."""
    distinct = list({_work_key(each): each for each in reversed(forecasts)}.values())
    leaders = best_by_mesh(forecasts).values()
    distinct.sort(key=lambda each: (each not in leaders, forecasts.index(each)))
    return [each.layout for each in distinct[:count]]


def _work_key(forecast: Forecast) -> tuple[Any, ...]:
    """Layouts with the same key are near-copies. ZeRO-1 and 2 differ only in how they sum several micro-batches."""
    layout = forecast.layout
    zero = 0 if layout.shard_ranks == 1 else 1 if layout.zero == 2 and forecast.micro.number == 1 else layout.zero
    saving = layout.recompute, layout.tile_tokens, layout.offload, layout.offload_activations
    return mesh_key(layout), zero, layout.replicas, layout.sequence_parallel, layout.pipeline_schedule, saving


@dataclass
class Trial:
    """What has become of one layout."""

    capacity: int
    rounds: list[StepTimes] = field(default_factory=list)
    error: Exception | None = None

    @property
    def seconds(self) -> float | None:
        return None if self.error else median(each.seconds for each in self.rounds)

    @property
    def peak_memory(self) -> int | None:
        return max((each.peak_memory for each in self.rounds), default=None)

    @property
    def is_out_of_memory(self) -> bool:
        is_typed = isinstance(self.error, MemoryError | torch.OutOfMemoryError)
        return is_typed or bool(_OUT_OF_MEMORY.search(str(self.error)))

    @property
    def fits(self) -> bool:
        return self.outcome == "ok"

    @property
    def outcome(self) -> str:
        if self.error:
            return "out of memory" if self.is_out_of_memory else "failed"
        return "over the limit" if (self.peak_memory or 0) > self.capacity else "ok"


class Race:
    """Each round runs every layout in new processes. Under torchrun or srun all ranks hold the same race."""

    def __init__(self, recipe: Recipe, forecaster: Forecaster) -> None:
        self._recipe, self._forecaster = recipe.model_copy(deep=True), forecaster
        self._recipe.data.eval = []  # opening a stream would tokenize it
        self._device = job.pick_device(forecaster.hardware.device, 1)
        self._lacks_weights = bool(recipe.model.pretrained) and not _has_weights(recipe)
        if self._lacks_weights:
            self._recipe.model.pretrained = False
        self.trials: dict[Layout, Trial] = {}
        """After `run` they are ranked: those that fit by their time, then those over the limit, then the failed."""

    def run(self, layouts: Sequence[Layout]) -> None:
        """After Ctrl-C too, `trials` is left with the layouts that have finished a round, or failed."""
        self.trials = {layout: Trial(self._forecaster.capacity(layout.ranks)) for layout in layouts}
        try:
            self._run_rounds(layouts)
        finally:
            tried = ((layout, each) for layout, each in self.trials.items() if each.rounds or each.error)
            self.trials = dict(sorted(tried, key=lambda item: (not item[1].fits, item[1].seconds or inf)))
        if all(each.outcome == "failed" for each in self.trials.values()):
            raise self._common_error()

    def _run_rounds(self, layouts: Sequence[Layout]) -> None:
        """Rounds come in pairs, the second in reverse, so that a steady drift of the machine's speed cancels out."""
        for number, order in enumerate([layouts, layouts[::-1]] * 2):
            if self._is_decided(number):
                break
            for layout in order:
                if not self.trials[layout].error:
                    log.info("Round %d: trying %s.", number + 1, format_layout(layout))
                    self._add_round(layout)

    def _is_decided(self, rounds: int) -> bool:
        if rounds and sum(each.fits for each in self.trials.values()) < 2:
            return True
        return rounds == 2 and self._rounds_agree()

    def _rounds_agree(self) -> bool:
        fitting = sorted((each for each in self.trials.values() if each.fits), key=lambda each: each.seconds or inf)
        by_round = zip(*([own.seconds for own in each.rounds] for each in fitting), strict=True)
        return all(seconds[0] <= (1 + _TIE) * min(seconds) for seconds in by_round)

    def _add_round(self, layout: Layout) -> None:
        try:
            self.trials[layout].rounds.append(self.time_once(layout))
        except Exception as error:
            self.trials[layout].error = error

    def time_once(self, layout: Layout) -> StepTimes:
        probed = self._forecaster.probed
        recipe = self._recipe.model_copy(update={"layout": LayoutSection(**asdict(layout))})
        rows_read = len(probed.lengths) and max(len(probed.lengths) // probed.rows.together, recipe.train.batch_size)
        work = partial(run_trial, recipe, rows_read, probed.rows)
        return launch_apart(work, layout.ranks, self._device, parse_duration(recipe.train.hang_timeout))

    def _common_error(self) -> Exception:
        """If no layout runs, the recipe is at fault."""
        error = next(each.error for each in self.trials.values() if each.error)
        if self._forecaster.probed.lengths or not isinstance(error, Refusal):
            return error
        return Refusal(f"{error}\nNo data was read, so --try ran on random tokens, without columns. Give data.train.")

    def describe(self) -> Iterator[str]:
        rows = "batches from the first rows" if self._forecaster.probed.lengths else "random tokens"
        weights = ", with fresh weights since the model's aren't at hand" * self._lacks_weights
        rounds = max(1, *(len(each.rounds) for each in self.trials.values()))
        yield f"Tried: {len(self.trials)} layout(s) in {rounds} round(s), on the same {rows}{weights}."

    def log_standings(self) -> None:
        for place, (layout, each) in enumerate(self.trials.items(), 1):
            result = f"{each.seconds:.3g} s a step in {len(each.rounds)} round(s)" if each.fits else each.outcome
            log.warning("So far, %d. %s: %s", place, result.capitalize(), format_layout(layout))

    def warnings(self, wanted: int) -> Iterator[str]:
        layout, first = next(iter(self.trials.items()))
        if not first.fits:
            yield (
                f"None of the layouts that were tried ran within {format_bytes(first.capacity)} a rank. "
                "A lower --memory makes the search choose leaner ones, and a higher --try runs more."
            )
        if len(self.trials) < wanted:
            more = "" if layout.ranks > 1 else " --ranks gives it more ranks."
            yield f"The search found only {len(self.trials)} layout(s) that fit and really differ.{more}"
        if not self._rounds_agree():
            yield "The rounds disagree on the fastest layout, so take close times as ties. Is something else running?"
        if first.rounds and not any(each.has_trained for each in first.rounds):
            yield "No timed step had any target to learn from, so the times leave out backward and the update."
        if self._device == "cpu" and not job.running_ranks() and layout.ranks > processors():
            yield f"The {layout.ranks} ranks shared {processors()} core(s), so the times hold only for such a run."


def _has_weights(recipe: Recipe) -> bool:
    """Those of a hub model are downloaded, as the run would. All ranks must have them."""

    def find() -> bool:
        try:
            return bool(find_weight_files(recipe.model.name, recipe.model.revision))
        except Unreachable:
            return False

    is_found = run_with_heartbeat("plan", find)
    return all(all_gather_call("plan", lambda: is_found))
