"""The model that `plait plan` is asked about, with the probe's results for the layouts that it tries."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from plait.config.layout import Layout
from plait.config.user_code import attribute_errors
from plait.data.packing import PackingMode
from plait.errors import Refusal
from plait.models.positions import rotary_threshold
from plait.models.tiny import CannotShrink, shrink
from plait.parallel.pipeline.partition import refuse_too_many_stages, split_point_indices
from plait.plan.plan import edits, split_points
from plait.resolve.auto_layout import TILE_TOKENS
from plait.resolve.memory.counts import TPShape, splits_in
from plait.resolve.memory.remedies import Remedy
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import BatchStats, MicroBatchStats, estimate_micro_batches
from plait.resolve.model import refuse_unsupported_config
from plait.resolve.probe.context import NoContextParallel
from plait.resolve.probe.expert import most_expert_ranks, refuse_unfit_expert_size
from plait.resolve.probe.probe import ProbeResult
from plait.resolve.resolve import Resolver


class EstimateInputs(NamedTuple):
    """All that an estimate of memory or time reads."""

    stats: ModelStats
    layout: Layout
    """The layout as it runs, which is without sequence parallel if the probe switches that off."""
    micro: MicroBatchStats
    starts: tuple[int, ...] | None
    """The first block of each stage, if the user's plan sets the split points."""


class _Probed(NamedTuple):
    result: ProbeResult
    stats: ModelStats


class ProbedModel:
    """A probe takes seconds, and a search tries thousands of layouts. So one probe with every axis stands for most."""

    def __init__(self, resolver: Resolver, plan_file: str | None, lengths: Sequence[int] = ()) -> None:
        self.resolver, self._plan_file = resolver, plan_file
        self.model: Any = resolver.hf_model
        self.stats = resolver.stats
        """They assume the fast paths and the likeliest splits, as they do where an engine chooses its layout."""
        assert self.stats.workload.rows is not None
        self.rows: BatchStats = self.stats.workload.rows
        self.lengths = lengths
        """Those of the rows that have been read."""
        self.most_expert_ranks = most_expert_ranks(self.model)
        self._outcomes: dict[Layout, _Probed | Refusal] = {}
        self._stand_ins: dict[tuple[int, bool, bool, bool, bool], _Probed] = {}
        self._is_context_refused = False
        self._with_tiles = Layout(tile_tokens=TILE_TOKENS[self.stats.device])
        self._starts: dict[tuple[int, str], tuple[int, ...]] = {}
        self._rotary_threshold = rotary_threshold(self.model.config)

    def estimate_inputs(self, layout: Layout, worst_case: bool = False, length: int | None = None) -> EstimateInputs:
        """Raises a refusal where `plait train` would, except for 2D and 3D tensor parallel, which need `confirm`.

        With `length`, all rows of a step have that many tokens, in place of those of the data.
        """
        refuse_unsupported_config(self.model, layout)
        refuse_too_many_stages(layout, len(self.stats.blocks))
        if self.stats.teacher:
            self.stats.teachers_layout(layout)  # it may have fewer blocks
        result, stats = self._outcome(layout)
        is_long = self._rotary_threshold and (length or self.rows.longest) > self._rotary_threshold
        is_packed = result.execution.packing is not PackingMode.ALONE and not is_long
        if layout.sequence_parallel and not (result.tensor.sequence_parallel and layout.tensor > 1):
            layout = replace(layout, sequence_parallel=False)
        rows = stats.workload.at_worst(self.rows) if worst_case else self.rows
        if length:
            rows = replace(rows, longest=length, mean=length, deviation=0)
        return EstimateInputs(stats, layout, estimate_micro_batches(rows, layout, is_packed), self._user_starts(layout))

    def recompute_fractions(self, mesh: Layout, fractions: Sequence[float]) -> Sequence[float]:
        """Return those of these rising fractions of recomputed blocks that the model allows on this mesh."""
        for index, fraction in enumerate(fractions):
            try:
                self.estimate_inputs(replace(mesh, recompute=fraction))
            except Refusal:
                return fractions[:index]
        return fractions

    @property
    def shards_all_tokens(self) -> bool:
        """Whether a probe has found that context ranks gather no module's rows."""
        splits = (own.stats.context for own in self._stand_ins.values())
        return not self._is_context_refused and any(split and not split.gathered for split in splits)

    def max_positions(self, layout: Layout) -> int | None:
        return self._outcome(layout).result.max_positions

    def with_remedy(self, remedy: Remedy) -> "ProbedModel":
        """The probe's results carry over: it neither quantizes nor updates, and adapters are split as layers are."""
        changed = copy.copy(self)
        changed.resolver, changed._stand_ins = copy.copy(self.resolver), {}
        changed.resolver.stats = changed.stats = remedy.applied_to(self.stats)
        changed._outcomes = {
            layout: own if isinstance(own, Refusal) else own._replace(stats=remedy.applied_to(own.stats))
            for layout, own in self._outcomes.items()
        }
        return changed

    def confirm(self, layout: Layout) -> list[str]:
        """Probe this very layout. Return the warnings that `plait train` would give, or raise its refusal."""
        refuse_unsupported_config(self.model, layout)
        refuse_unfit_expert_size(self.model, layout)
        return self._probe(layout).result.warnings

    def warnings(self, layout: Layout) -> list[str]:
        if layout not in self._outcomes and not self._probe_stand_in(layout).result.warnings:
            return []
        warnings = self.confirm(layout)
        return [*warnings, *self._shrink_warnings()] if warnings else []

    def _shrink_warnings(self) -> list[str]:
        try:
            shrink(self.model)
        except CannotShrink as reason:
            return [f"No tiny copy of this model runs ({reason}). If its config is at fault, it won't train either."]
        return []

    def _outcome(self, layout: Layout) -> _Probed:
        return self._probe(layout) if layout in self._outcomes else self._probe_stand_in(layout)

    def _probe_stand_in(self, layout: Layout) -> _Probed:
        """Each axis is probed apart from the others, so more axes can only add refusals."""
        # The built-in splits are never refused, and hold on any number of ranks. Those of a user's plan may not.
        tensor = TPShape.of(layout).inner if self._plan_file else 2
        tensor = tensor if layout.ranks > 1 else 0
        if (
            key := (tensor, layout.context > 1, layout.expert > 1, layout.pipeline > 1, bool(layout.recompute))
        ) not in self._stand_ins:
            self._stand_ins[key] = self._probe_widest(*key)
        if layout.context > 1 and self._is_context_refused:  # perhaps only together with some other axis
            self._probe(Layout(context=2))
            axes: dict[str, Any] = {name: min(2, getattr(layout, name)) for name in ("expert", "tensor", "pipeline")}
            options = replace(self._with_tiles, sequence_parallel=layout.tensor > 1, recompute=int(key[-1]))
            return self._probe(replace(options, context=2, **axes))
        return self._stand_ins[key]

    def _probe_widest(
        self, tensor: int, has_context: bool, has_expert: bool, has_pipeline: bool, has_recompute: bool
    ) -> _Probed:
        """A `tensor` of 0 stands for a single rank, which needs no axis probed."""
        pipelines = (2,) if has_pipeline else (2, 1) if tensor else (1,)
        fractions = (1,) if has_recompute else (1, 0)
        experts = (2,) if has_expert else (2, 1) if tensor and self.most_expert_ranks > 1 else (1,)
        common = replace(self._with_tiles, tensor=tensor or 1, sequence_parallel=bool(tensor))
        *wider, narrowest = (
            replace(common, expert=expert, pipeline=pipeline, recompute=fraction)
            for pipeline, fraction, expert in product(pipelines, fractions, experts)
        )
        probe: Callable[[Layout], _Probed] = (
            partial(self._probe_with_context, is_needed=has_context) if tensor else self._probe
        )
        for each in wider:
            with suppress(Refusal):
                return probe(each)
        return probe(narrowest)

    def _probe_with_context(self, layout: Layout, is_needed: bool) -> _Probed:
        """The result serves layouts without context ranks too, unless those may have cost it sequence parallel."""
        if not self._is_context_refused:
            try:
                probed = self._probe(replace(layout, context=2))
                if is_needed or probed.result.tensor.sequence_parallel:
                    return probed
            except NoContextParallel:
                self._is_context_refused = True
        return self._probe(layout)

    def _probe(self, layout: Layout) -> _Probed:
        if layout not in self._outcomes:
            try:
                with attribute_errors("model.plan", self._plan_file), _on_one_thread():
                    plan = self.resolver.make_plan(layout)
                    result = self.resolver.probe(plan, layout)
                stats = replace(
                    self.stats,
                    execution=result.execution,
                    splits=splits_in(edits(plan)),
                    context=result.context if layout.context > 1 else None,
                )
                self._outcomes[layout] = _Probed(result, stats)
            except Refusal as refusal:
                self._outcomes[layout] = refusal
        if isinstance(outcome := self._outcomes[layout], Refusal):
            raise outcome.with_traceback(None)
        return outcome

    def _user_starts(self, layout: Layout) -> tuple[int, ...] | None:
        if not self._plan_file or layout.pipeline == 1:
            return None
        if (key := (layout.pipeline, layout.pipeline_schedule)) not in self._starts:
            with attribute_errors("model.plan", self._plan_file):
                plan = self.resolver.make_plan(
                    Layout(pipeline=layout.pipeline, pipeline_schedule=layout.pipeline_schedule)
                )
            self._starts[key] = 0, *split_point_indices(split_points(plan), self.model, layout)
        return self._starts[key]


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """On a busy machine a team of threads spends most of a probe waiting for its members."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
