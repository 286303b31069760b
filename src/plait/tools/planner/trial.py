"""A few timed steps of a recipe's objective, on each rank of one layout. Nothing is saved, logged or evaluated."""

import json
import logging
import os
from contextlib import suppress
from itertools import cycle
from math import inf
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch

from plait.config.data_formats import Reading
from plait.config.recipe import Recipe
from plait.data.dataset import Dataset, DatasetPart
from plait.data.feed import Feed, StoredFeed
from plait.data.store import DataStats
from plait.data.streaming.items import Item, ItemStore
from plait.distributed import memory
from plait.distributed.sync import all_gather_floats, reporting_lost_ranks, run_on_all
from plait.resolve.memory.workload import BatchStats
from plait.training.inputs import Inputs
from plait.training.look_ahead import look_ahead
from plait.training.objectives.base import Objective
from plait.training.objectives.registry import ObjectiveFactory
from plait.training.optim import LRSchedule, record_peak_rates
from plait.training.setup import Setup
from plait.training.streamed_inputs import StreamedInputs, inputs_for

_BATCHES_DRAWN, _BATCHES_TIMED = 16, 2
_SECONDS_TIMED, _MOST_PASSES = 1.0, 10
"""Short steps are repeated until they have taken this long, or this often."""


class StepTimes(NamedTuple):
    seconds: float
    """The mean over the timed batches, of which each counts with its fastest step."""
    peak_memory: int
    """That of the fullest rank."""
    has_trained: bool
    """Whether any timed step had something to learn from."""


def run_trial(recipe: Recipe, rows_read: int, planned: BatchStats) -> StepTimes:
    """Call `time_recipe` in a process that ends with it."""
    logging.getLogger("plait").setLevel(logging.ERROR)  # each round would repeat the plan's warnings
    os.dup2(2, 1)  # the user's code may print
    with suppress(OSError):  # if memory runs out, Linux should kill this process rather than any other
        Path("/proc/self/oom_score_adj").write_text("1000")
    return time_recipe(recipe, rows_read, planned)


def time_recipe(recipe: Recipe, rows_read: int, planned: BatchStats) -> StepTimes:
    """Train on the first `rows_read` rows of each source, or without any on random tokens in the `planned` shape."""
    factory = ObjectiveFactory(recipe)
    inputs = run_on_all("plan", lambda: inputs_for(recipe))
    if not rows_read:
        rows = _random_rows(recipe, inputs, factory.reading, planned, bool(factory.traits.samples_per_prompt))
    elif isinstance(inputs, StreamedInputs):
        rows = inputs.stream(factory.reading)[0].take(rows_read)
    else:
        rows, _ = inputs.first_rows(rows_read, *factory.reading)
    if rows.reads == "unpaired" and not any(inputs.labels):  # a stream has counted its own
        inputs.labels = rows.labels_per_epoch()
    setup = Setup(recipe, inputs, factory.traits, trains=True)
    setup.feed = feed = StoredFeed(rows, recipe.train.batch_size, True, recipe.train.seed)
    with reporting_lost_ranks():
        return _time_steps(factory.build(setup), setup, recipe, feed)


def _time_steps(objective: Objective, setup: Setup, recipe: Recipe, feed: Feed) -> StepTimes:
    """Each batch first runs untimed, which compiles for its shapes. The largest runs only then, for the peak."""
    engine, (timed, largest) = objective.engine, _choose_batches(feed)
    seeds = [*timed, *largest, *timed * _MOST_PASSES]
    schedule = LRSchedule.of(recipe.optimizer, max(recipe.train.steps or 0, len(seeds)))
    batches = look_ahead(objective, map(feed.random_batch, seeds))
    if engine.optimizer:
        record_peak_rates(engine.optimizer)
    best, spent, has_trained = dict.fromkeys(timed, inf), 0.0, False
    for done, seed in enumerate(seeds):
        began = perf_counter()
        setup.step_state.begin(done + 1)
        if engine.optimizer:
            schedule.apply(engine.optimizer, recipe.optimizer, done)
        result = objective.step(next(batches))
        torch.get_device_module(engine.device).synchronize()
        own = [perf_counter() - began, memory.peak(engine.device)]
        seconds, peak = map(max, zip(*all_gather_floats("plan", own.copy), strict=True))
        if done >= len(timed) + len(largest):
            best[seed], spent = min(best[seed], seconds), spent + seconds
            has_trained |= result.skipped != "empty"
            if seed == timed[-1] and spent >= _SECONDS_TIMED:
                break
    return StepTimes(fmean(best.values()), int(peak), has_trained)


def _choose_batches(feed: Feed) -> tuple[list[int], list[int]]:
    """Return the seeds of the batches whose tokens are nearest to the mean, and of any that has a longer row."""
    lengths = [feed.random_batch(seed)["attention_mask"].sum(1).tolist() for seed in range(_BATCHES_DRAWN)]
    mean = fmean(map(sum, lengths))
    timed = sorted(range(_BATCHES_DRAWN), key=lambda seed: abs(sum(lengths[seed]) - mean))[:_BATCHES_TIMED]
    largest = max([*timed, *range(_BATCHES_DRAWN)], key=lambda seed: (max(lengths[seed]), sum(lengths[seed])))
    return timed, [largest] * (largest not in timed)


def _random_rows(recipe: Recipe, inputs: Inputs, reading: Reading, planned: BatchStats, samples: bool) -> Dataset:
    """Full rows, as the estimate takes them. A prompt leaves room for its completion."""
    length = max(2, round(planned.mean * (1 - planned.targets * samples)))
    generator, items = np.random.default_rng(0), []
    vocabulary = min(inputs.vocabulary, len(inputs.tokenizer or ()) or inputs.vocabulary)
    summary = DataStats()
    for number, is_desirable in zip(range(_BATCHES_TIMED * recipe.train.batch_size), cycle([True, False])):
        sides = generator.integers(vocabulary, size=(1 + (reading.reads == "pairs"), length))
        place, text = f"Random row {number + 1}", inputs.tokenizer.decode(sides[0]) if inputs.tokenizer else ""
        note: dict[str, object] = {"place": place, "text": text, "columns": {}, "messages": None}
        label = {"label": is_desirable, "is_second_side": False}
        rows = [np.stack([ids, ids]) for ids in sides]
        items.append(
            Item(0, place, rows, [[] for _ in rows], json.dumps(note if reading.reads == "prompts" else label))
        )
        summary.counts.update(desirable=is_desirable)
    return Dataset([DatasetPart(ItemStore(items, summary), None)], reading.reads)
