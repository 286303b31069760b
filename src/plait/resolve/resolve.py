"""Everything that is decided about a run before any weights load: the layout, the plan and the probe's result.

`Engine`, and so `plait train`, calls `resolve`. `plait plan` and `plait check` take the same steps from a `Resolver`,
because the one tries many layouts on a model and the other shrinks the layout that is chosen.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from typing import TypeVar

import torch

from plait.config.layout import Layout, parse_bytes
from plait.distributed.sync import all_gather_call, run_on_all, run_on_rank0
from plait.errors import Refusal
from plait.models.source import WeightLoader
from plait.models.vision import get_vision, set_vision
from plait.parallel.pipeline.partition import split_point_indices
from plait.parallel.recompute import disable_hf_checkpointing
from plait.plan.plan import Plan, recomputed, set_tp_regions, split_points
from plait.resolve.auto_layout import PRECISIONS, choose_layout, warn_if_too_large
from plait.resolve.long_rows import LongestRow
from plait.resolve.memory.quantized import quantization_of_run
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import Workload
from plait.resolve.model import ModelSpec, open_model, refuse_unsupported_config
from plait.resolve.plan import default_plan, validate_edits
from plait.resolve.probe.expert import refuse_quantized_without_grouped_products, refuse_unfit_expert_size
from plait.resolve.probe.probe import ProbeResult, cached_probe, probe

log = logging.getLogger("plait")

T = TypeVar("T")


@dataclass(frozen=True)
class DeviceSpec:
    """The kind of device that a run is for. It needn't be present on this machine."""

    type: str
    precision: str

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]


@dataclass(frozen=True)
class Resolved:
    """All that an engine is built from. The layout has no open fields, and the plan has the proven splits."""

    source: WeightLoader
    device: DeviceSpec
    layout: Layout
    plan: Plan
    probe: ProbeResult
    stats: ModelStats


def resolve(
    spec: ModelSpec,
    layout: Layout,
    workload: Workload,
    device: DeviceSpec,
    memory: int,
    collective: bool = False,
    host_memory: float = inf,
) -> Resolved:
    """Decide how to run a model, or refuse to.

    Args:
        layout: has its number of data ranks set. Its other open fields are chosen.
        memory: the bytes that each rank's device has, unless the layout says otherwise.
        collective: whether all ranks of a job make this call. Rank 0 then probes for all, and errors reach all.
        host_memory: the bytes that a host has for each of its ranks.
    """
    resolver = Resolver(spec, workload, device, collective)
    try:
        return _resolve(resolver, spec, layout, memory, host_memory)
    except Refusal as refusal:
        if spec.images or spec.train_vision or not get_vision(resolver.hf_model):
            raise
        reason = str(refusal)  # nobody has asked for images, and the batches may never have any
    resolver = Resolver(replace(spec, images=False), workload, device, collective)
    set_vision(resolver.hf_model, reason)
    return _resolve(resolver, spec, layout, memory, host_memory)


def _resolve(resolver: "Resolver", spec: ModelSpec, layout: Layout, memory: int, host_memory: float) -> Resolved:
    given, layout = layout, resolver.choose_layout(layout, memory, host_memory)
    plan = resolver.make_plan(layout)
    split_point_indices(split_points(plan), resolver.hf_model, layout)  # It refuses split points that don't fit.
    result = resolver.probe(plan, layout)
    for warning in result.warnings:
        log.warning(warning)
    probed = replace(resolver.stats, execution=result.execution, context=result.context if layout.context > 1 else None)
    # The estimate doesn't know what a user's plan recomputes or replaces.
    if not LongestRow(probed, given, layout, memory, host_memory).check(may_refuse=spec.plan is None):
        warn_if_too_large(layout, resolver.stats, parse_bytes(layout.device_memory) or memory, given)
    return Resolved(resolver.source, resolver.device, layout, plan, result, resolver.stats)


class Resolver:
    """An opened model, with the steps of `resolve` as methods."""

    def __init__(self, spec: ModelSpec, workload: Workload, device: DeviceSpec, collective: bool = False) -> None:
        self.device, self._edit, self._collective = device, spec.plan, collective
        self.source = self._run(run_on_all, lambda: open_model(spec, device.dtype))
        self.hf_model = self.source.hf_model
        self._had_checkpointing = disable_hf_checkpointing(self.hf_model)
        adapters, quantization = self.source.adapters, quantization_of_run(self.source, workload)
        self.stats = ModelStats(
            self.hf_model, device.dtype, device.type, workload, adapters, quantization, self.source.origin
        )

    def choose_layout(self, layout: Layout, memory: int, host_memory: float = inf) -> Layout:
        """Fill in the layout's open fields. A model that came with gradient checkpointing on keeps it."""
        refuse_unsupported_config(self.hf_model, layout)
        refuse_unfit_expert_size(self.hf_model, layout)
        if self._had_checkpointing and layout.recompute is None:
            layout = replace(layout, recompute=1.0)
        chosen = choose_layout(layout, self.stats, parse_bytes(layout.device_memory) or memory, host_memory)
        self.stats.workload.optimizer_spec.check_layout(chosen)
        return chosen

    def make_plan(self, layout: Layout) -> Plan:
        """Return the built-in plan, as the user's function has edited it."""
        plan = self._edited_plan(layout)
        self.refuse_offload_without_recompute(plan, layout)
        return plan

    def refuse_offload_without_recompute(self, plan: Plan, layout: Layout) -> None:
        if layout.offload_activations and self.stats.workload.trains and not recomputed(plan):
            raise Refusal(
                "layout.offload_activations=true moves what recomputed blocks save, and no block is recomputed. "
                "Set layout.recompute=1, or layout.offload_activations=false."
            )

    def _edited_plan(self, layout: Layout) -> Plan:
        adapters = self.source.adapters
        costs = self.stats.layer_costs(layout) if layout.pipeline > 1 else ()
        plan = default_plan(self.hf_model, layout, self.device.type, adapters.layers if adapters else (), costs)
        if (edit := self._edit) is None:
            return plan
        if not callable(edit):
            raise Refusal("plan= takes a function that gets the built-in Plan and edits it.")
        if layout.tensor > 1:  # The function may print the plan, to see the built-in splits.
            one_stage = replace(layout, pipeline=1)
            unedited = self._run(run_on_rank0, lambda: cached_probe(self.hf_model, plan, one_stage, adapters))
            set_tp_regions(plan, unedited.tensor.regions)

        def edit_and_print() -> str:
            edit(plan)
            return str(plan)

        tables = all_gather_call("Engine", edit_and_print) if self._collective else [edit_and_print()]
        if len(set(tables)) > 1:
            raise Refusal("The plan differs between ranks. Its function must make the same edits on all of them.")
        return plan

    def probe(self, plan: Plan, layout: Layout, use_cache: bool = True) -> ProbeResult:
        """Refuse what can be seen to be wrong with the plan, probe the rest, and add the proven splits to it."""

        def validate_and_probe() -> ProbeResult:
            validate_edits(self.source, plan, layout)
            return (cached_probe if use_cache else probe)(self.hf_model, plan, layout, self.source.adapters)

        result = self._run(run_on_rank0, validate_and_probe)
        refuse_quantized_without_grouped_products(self.hf_model, self.source.quantization, result.execution)
        set_tp_regions(plan, result.tensor.regions)
        return result

    def _run(self, on_ranks: Callable[[str, Callable[[], T]], T], work: Callable[[], T]) -> T:
        return on_ranks("Engine", work) if self._collective else work()
