"""The model that is planned for, with what the probe says about it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import torch

from plait.config.layout import Layout
from plait.config.lora import Lora
from plait.config.user_code import attribute_errors, load_function
from plait.data.packing import PackingMode
from plait.errors import Refusal
from plait.models.positions import rotary_threshold
from plait.models.source import WeightLoader
from plait.models.structure import find_blocks, meta_copy
from plait.models.tiny import Unshrinkable, shrink
from plait.parallel.fuse import check_fusions
from plait.parallel.pipeline.partition import refuse_too_many_stages, split_point_indices
from plait.parallel.replace import replace_modules
from plait.parallel.tensor.sharder import check_pairing
from plait.plan.plan import Plan, edits, replacements, set_tp_regions, split_points
from plait.resolve.memory.counts import TPShape, splits_in
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import BatchStats, MicroBatchStats, Workload, estimate_micro_batches
from plait.resolve.probe.probe import ProbeResult, cached_probe
from plait.resolve.resolve import (
    freeze_parameters,
    make_plan,
    open_source,
    refuse_if_all_frozen,
    refuse_unsupported_config,
)
from plait.training.inputs import make_model_ref
from plait.training.recipe import ModelSection


class EstimateInputs(NamedTuple):
    """All that an estimate reads."""

    stats: ModelStats
    layout: Layout
    """As it runs: without sequence parallel, if the probe switches that off."""
    micro: MicroBatchStats
    starts: tuple[int, ...] | None


class _Probed(NamedTuple):
    found: ProbeResult
    anatomy: ModelStats


class ProbedModel:
    """A probe takes seconds, and a search tries thousands of layouts. So one with every axis stands in for them."""

    def __init__(
        self, section: ModelSection, dtype: torch.dtype, device: str, demand: Workload, tokenizer: Any = None
    ) -> None:
        source = _opened(section, dtype, demand, tokenizer)
        assert demand.rows is not None
        self.rows: BatchStats = demand.rows
        self.model: Any = source.hf_model
        self.unprobed = ModelStats(self.model, dtype, device, demand, source.adapters)
        """What an engine chooses by."""
        self._file = section.plan
        self._edit: Callable[[Plan], object] | None = load_function("model.plan", self._file) if self._file else None
        self._outcomes: dict[Layout, _Probed | Refusal] = {}
        self._starts: dict[tuple[int, str], tuple[int, ...]] = {}
        self._is_long = self.rows.longest > (rotary_threshold(self.model.config) or self.rows.longest)

    def case(self, layout: Layout, at_worst: bool = False) -> EstimateInputs:
        """Raises a refusal where `plait train` would; but for a grid, only `confirm` can tell."""
        refuse_unsupported_config(self.model, layout)
        refuse_too_many_stages(layout, len(self.unprobed.blocks))
        found, anatomy = self._probe(layout) if layout in self._outcomes else self._standing_in(layout)
        is_packed = found.execution.packing is not PackingMode.ALONE and not self._is_long
        if layout.sequence_parallel and not (found.tensor.sequence_parallel and layout.tensor > 1):
            layout = replace(layout, sequence_parallel=False)
        rows = anatomy.workload.at_worst(self.rows) if at_worst else self.rows
        return EstimateInputs(anatomy, layout, estimate_micro_batches(rows, layout, is_packed), self._own_cuts(layout))

    def confirm(self, layout: Layout) -> list[str]:
        """Probe this very layout. Returns the remarks that `plait train` would make, or raises its refusal."""
        refuse_unsupported_config(self.model, layout)
        return self._probe(layout).found.warnings

    def remarks(self, layout: Layout) -> list[str]:
        if layout not in self._outcomes and not self._standing_in(layout).found.warnings:
            return []
        remarks = self.confirm(layout)
        return [*remarks, *self._on_twin()] if remarks else []

    def _on_twin(self) -> list[str]:
        try:
            shrink(self.model)
        except Unshrinkable as reason:
            return [f"No small twin of this model runs ({reason}). If its config is at fault, it won't train either."]
        return []

    def _standing_in(self, layout: Layout) -> _Probed:
        """Each axis is probed apart from the others, so more of them can only add refusals."""
        # plait's own splits are never refused, and hold on any number of ranks. Those of a user's plan may not.
        tensor = TPShape.of(layout).inner if self._edit else 2
        pipelines, shares = (2, 1)[: 1 + (layout.pipeline == 1)], (1, 0)[: 1 + (not layout.recompute)]
        *wider, narrowest = (
            Layout(tensor=tensor, sequence_parallel=True, pipeline=pipeline, recompute=share)
            for pipeline, share in product(pipelines, shares)
        )
        for each in wider:
            with suppress(Refusal):
                return self._probe(each)
        return self._probe(narrowest)

    def _probe(self, layout: Layout) -> _Probed:
        if layout not in self._outcomes:
            try:
                with attribute_errors("model.plan", self._file), _on_one_thread():
                    self._outcomes[layout] = self._tried(self._plan(layout), layout)
            except Refusal as refusal:
                self._outcomes[layout] = refusal
        if isinstance(outcome := self._outcomes[layout], Refusal):
            raise outcome.with_traceback(None)
        return outcome

    def _tried(self, plan: Plan, layout: Layout) -> _Probed:
        if own := edits(plan, by_user=True):
            modules = replace_modules(meta_copy(self.model), replacements(plan), 0)
            check_pairing(own, modules, find_blocks(self.model))
            check_fusions(own, modules)
        found = cached_probe(self.model, plan, layout)
        set_tp_regions(plan, found.tensor.regions)
        return _Probed(found, replace(self.unprobed, execution=found.execution, splits=splits_in(edits(plan))))

    def _own_cuts(self, layout: Layout) -> tuple[int, ...] | None:
        if not self._edit or layout.pipeline == 1:
            return None
        if (key := (layout.pipeline, layout.pipeline_schedule)) not in self._starts:
            with attribute_errors("model.plan", self._file):
                plan = self._plan(Layout(pipeline=layout.pipeline, pipeline_schedule=layout.pipeline_schedule))
            self._starts[key] = 0, *split_point_indices(split_points(plan), self.model, layout)
        return self._starts[key]

    def _plan(self, layout: Layout) -> Plan:
        return make_plan(self.model, layout, torch.device(self.unprobed.device), self._edit)


def _opened(section: ModelSection, dtype: torch.dtype, demand: Workload, tokenizer: Any) -> WeightLoader:
    lora = None if section.lora is None else Lora.of(section.lora.model_dump())
    labels = None if demand.reads_logits else 1
    source = open_source(replace(make_model_ref(section), pretrained=False), dtype, lora, labels, tokenizer, seed=0)
    source.release()
    freeze_parameters(source.hf_model, section.freeze)
    refuse_if_all_frozen(source.hf_model, source.adapters)
    return source


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """On a busy machine a team of threads spends most of a probe waiting for its members."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
