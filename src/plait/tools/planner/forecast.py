"""Forecasting one layout's memory and time on some hardware, and telling the user what the forecast assumes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

from torch import nn

from plait.config.hardware import Hardware
from plait.config.layout import Layout, format_bytes
from plait.config.recipe import Recipe
from plait.models.mixer_sizes import mixer_sizes
from plait.models.structure import count_parameters
from plait.resolve.auto_layout import MAX_MEMORY_FRACTION, expert_advice, image_advice
from plait.resolve.memory.counts import IMBALANCE_MARGIN
from plait.resolve.memory.kv_cache import kv_cache_bytes
from plait.resolve.memory.mixers import kernel_packages
from plait.resolve.memory.peak import MemoryEstimate, TensorBytes, estimate_peak_memory
from plait.resolve.memory.remedies import Remedy
from plait.resolve.memory.state import StateBytes
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import MicroBatchStats, Workload, num_batch_shards
from plait.tools.planner.imbalance import LONG_ROW, step_costs
from plait.tools.planner.model import EstimateInputs, ProbedModel
from plait.tools.planner.request import PlanRequest
from plait.tools.planner.timing import PassCounts, Seconds, Traffic, attention_over_products, time_generation, time_step
from plait.training.objectives.registry import ObjectiveFactory


class Forecast(NamedTuple):
    layout: Layout
    memory: MemoryEstimate
    seconds: Seconds
    traffic: Traffic
    micro: MicroBatchStats
    correction: float = 1.0
    """The factor by which earlier measurements have changed `seconds`."""

    @property
    def step_seconds(self) -> float:
        return sum(self.seconds)


class RemedyForecast(NamedTuple):
    """A remedy that makes a run fit, with the layout that the run would then have."""

    remedy: Remedy
    forecast: Forecast

    def __str__(self) -> str:
        offload = self.forecast.layout.offload
        keys = [f"layout.offload={offload}"] * (offload != "none")
        switches = ("offload_activations", "recompute_attention")
        keys += [f"layout.{key}=true" for key in switches if getattr(self.forecast.layout, key)]
        how = f", under {' '.join(keys)}" if keys else ""
        return f"With {self.remedy}, it would need about {format_bytes(self.forecast.memory.peak)}{how}."


@dataclass(frozen=True)
class Forecaster:
    probed: ProbedModel
    hardware: Hardware
    passes: PassCounts
    given_memory: int | None
    """The memory of each rank, if the user has given it in place of the hardware's."""

    def capacity(self, ranks: int) -> int:
        return self.given_memory or self.hardware.memory_of_a_rank(ranks)

    def __call__(self, layout: Layout) -> Forecast:
        inputs = self.probed.estimate_inputs(layout)
        memory, offloaded = self.after_auto_offload(inputs, estimate_peak_memory(*inputs))
        seconds, traffic = time_step(inputs, self.hardware, self.passes, offloaded)
        return Forecast(layout, memory, self._with_waiting(inputs, seconds), traffic, inputs.micro)

    def _with_waiting(self, inputs: EstimateInputs, seconds: Seconds) -> Seconds:
        """The times so far are for typical rows. A far longer one holds up other data ranks, and later stages."""
        (stats, layout, micro, _), rows = inputs, self.probed.rows
        if not (rows.deviation and self.probed.lengths) or rows.longest <= LONG_ROW[stats.device]:
            return seconds
        square = attention_over_products(inputs, self.hardware)
        typical = micro.tokens * layout.context * num_batch_shards(layout) * (1 + square * micro.attended)
        is_lockstep = (
            (layout.zero or 0) >= 2 or layout.offload in ("parameters", "auto") or layout.context % layout.expert
        )
        costs = step_costs(
            self.probed.lengths,
            rows.count,
            layout.data_ranks,
            square,
            layout.micro_batch_tokens if is_lockstep else None,
        )
        working = seconds.computing + seconds.recomputing + seconds.exchanging
        return seconds._replace(
            waiting=working * max(0, costs.busiest_rank / typical / micro.number - 1) * (layout.data_ranks > 1),
            idling=seconds.idling * max(1, costs.longest_row / typical),
        )

    def with_remedy(self, remedy: Remedy) -> "Forecaster":
        return replace(self, probed=self.probed.with_remedy(remedy))

    def fits(self, layout: Layout, length: int | None = None) -> bool:
        """With `length`, all rows have that many tokens, in place of those of the data."""
        return self.has_room(layout, length) and self.fits_host(layout, length)

    def has_room(self, layout: Layout, length: int | None = None) -> bool:
        return self.within_margin(self.worst_peak(layout, length), layout)

    def within_margin(self, peak: float, layout: Layout) -> bool:
        return peak <= MAX_MEMORY_FRACTION * self.capacity(layout.ranks)

    def worst_peak(self, layout: Layout, length: int | None = None) -> float:
        """Return the peak with the longest row that the data may have, and with `auto` leaving all on the host."""
        return estimate_peak_memory(*self.probed.estimate_inputs(layout, worst_case=True, length=length)).peak

    def fits_host(self, layout: Layout, length: int | None = None) -> bool:
        return self.host_bytes(layout, length) <= MAX_MEMORY_FRACTION * self.hardware.host_memory

    def host_bytes(self, layout: Layout, length: int | None = None) -> float:
        """On the CPU the peak includes them."""
        if self.hardware.device == "cpu" or not (layout.offload != "none" or layout.offload_activations):
            return 0
        inputs = self.probed.estimate_inputs(layout, worst_case=bool(layout.offload_activations), length=length)
        return self.after_auto_offload(inputs, estimate_peak_memory(*inputs))[0].host

    def after_auto_offload(self, inputs: EstimateInputs, memory: MemoryEstimate) -> tuple[MemoryEstimate, float]:
        """Return the memory once `auto` has filled the device, and the fraction of the state left on the host."""
        if inputs.layout.offload != "auto" or memory.is_cpu or not memory.host:
            return memory, 1
        room = MAX_MEMORY_FRACTION * self.capacity(inputs.layout.ranks) - memory.peak
        whole = estimate_peak_memory(*inputs._replace(layout=replace(inputs.layout, offload="none"))).tensors
        state = memory.host - memory.host_activations
        fraction = min(1.0, max(0.0, room / max(1, state)))
        tensors = TensorBytes(
            *(least + fraction * (most - least) for least, most in zip(memory.tensors, whole, strict=True))
        )
        # The first step runs with all weights and gradients on the host.
        host = memory.host_activations + max(state - whole.optimizer, (1 - fraction) * state)
        return memory._replace(tensors=tensors, host=host), 1 - fraction


def format_count(count: int) -> str:
    return f"{count / 1e9:,.1f}B" if count >= 1e9 else f"{count / 1e6:,.1f}M" if count >= 1e6 else f"{count:,}"


def describe_model(recipe: Recipe, probed: ProbedModel, precision: str) -> str:
    size, blocks = format_count(count_parameters(probed.model)), len(probed.stats.blocks)
    how = f"{precision}, {recipe.optimizer.name}"
    if adapters := probed.stats.adapters:
        how += ", DoRA" if adapters.config.use_dora else ", LoRA"
    if quantization := probed.stats.quantization:
        how += f" on {quantization.type.name} weights"
    if probed.stats.workload.has_reference:
        how += ", and a frozen copy as the reference"
    if teacher := probed.stats.teacher:
        how += f", and a teacher of {format_count(count_parameters(teacher.model))} parameters"
    return f"Model: {recipe.model.name}, {size} parameters in {blocks} blocks; {how}."


def describe_rows(recipe: Recipe, workload: Workload, is_sampled: bool, unread: str | None) -> str:
    rows, batch_size = workload.rows, recipe.train.batch_size
    assert rows is not None
    each = f"{rows.count // batch_size} for each of " if rows.count > batch_size else ""
    counted = f"Rows: {rows.count:,} a step ({each}train.batch_size)"
    setting = "data.max_length" if recipe.data.max_length else "set data.max_length for another length"
    if not is_sampled:
        full = f"{counted}, each taken to have {rows.longest:,} tokens ({setting})."
        return f"{full} The data wasn't read: {unread}" if unread else full
    later = f" Later ones are unread, and must fit with up to {workload.longest_row:,} ({setting})."
    return (
        f"{counted}, like the first of data.train: {rows.mean:,.0f} tokens on average and {rows.longest:,} at most, "
        f"{rows.targets:.0%} of them targets.{later if workload.longest_row > rows.longest else ''}"
    )


def describe_experts(stats: ModelStats, layout: Layout) -> Iterator[str]:
    if (mixture := stats.mixture) is None:
        return
    said = f"Experts: {mixture.experts:,} in a block, of which {mixture.active:,} run on each token."
    if layout.expert > 1:
        said += f" Under layout.expert, the busiest rank is taken to get {IMBALANCE_MARGIN:.0%} more than its share."
    yield said


def describe_hardware(request: PlanRequest, forecaster: Forecaster, ranks: int) -> str:
    hardware, capacity = forecaster.hardware, forecaster.capacity(ranks)
    fewest = ", the fewest that fit," if request.searches and not request.ranks else ""
    chosen = " --hardware names another." if request.hardware is None and not request.tries else ""
    return f"Hardware: {hardware.description}; {ranks:,} rank(s){fewest} of {format_bytes(capacity)}.{chosen}"


def memory_warnings(forecast: Forecast, forecaster: Forecaster, found: list[RemedyForecast]) -> Iterator[str]:
    layout, memory, hardware = forecast.layout, forecast.memory, forecaster.hardware
    capacity, worst = forecaster.capacity(layout.ranks), forecaster.worst_peak(layout)
    if capacity > (own := hardware.memory_of_a_rank(layout.ranks)):
        yield (
            f"The memory given is for each rank, and is more than the {format_bytes(own)} that "
            "this hardware has for one."
        )
    if not forecaster.has_room(layout):
        size = format_bytes(capacity).replace(" ", "")
        verdict = "won't fit" if worst > capacity else "only just fits"
        fits_sampled_rows = worst > memory.peak and forecaster.within_margin(memory.peak, layout)
        when = " a row of data.max_length" if fits_sampled_rows else ""
        advice = expert_advice(*forecaster.probed.estimate_inputs(layout, worst_case=True)[:3])
        advice += image_advice(*forecaster.probed.estimate_inputs(layout)[:2])
        advice += "".join(f" {each}" for each in found)
        yield (
            f"This layout {verdict}{when}: {format_bytes(worst)} of {format_bytes(capacity)}.{advice} "
            f"For others, add layout=null --ranks {layout.ranks} --memory {size} --hardware {hardware.name}."
        )
    if host := forecaster.host_bytes(layout):
        verdict = "Offload takes" if forecaster.fits_host(layout) else "The host may not hold what is offloaded:"
        yield (
            f"{verdict} {format_bytes(host)} of the {format_bytes(hardware.host_memory)} "
            "that a host has for a rank." + "".join(f" {each}" for each in found if forecaster.has_room(layout))
        )


_MANY_EXPERTS = 32
_MUCH_PADDING = 1.5


def expert_warnings(forecast: Forecast, forecaster: Forecaster) -> Iterator[str]:
    stats, layout = forecaster.probed.estimate_inputs(forecast.layout).stats, forecast.layout
    if stats.mixture is None:
        return
    experts, ranks = stats.mixture.experts, stats.by_pipeline_rank(layout).values()
    is_looped = layout.expert == 1 and any(rank.blocks.host_waits for rank in ranks)
    if is_looped and experts >= _MANY_EXPERTS and stats.device != "cpu":
        yield f"A block's {experts} experts run one after another, so the GPU may wait for its host most of the time."
    state = StateBytes.of(stats, layout, stats.rounds_frozen).experts
    if state and state.padding >= _MUCH_PADDING and any(state.gathered(rank.block) for rank in ranks):
        yield (
            f"ZeRO pads {ceil(experts / layout.expert)} expert(s) to shard them over {state.shards} ranks, "
            f"so they take {state.padding:.1f} times the memory and traffic. "
            "More layout.replicas, layout.tensor or layout.pipeline would avoid that."
        )


def idle_warnings(forecast: Forecast, forecaster: Forecaster) -> Iterator[str]:
    layout, rows = forecast.layout, forecaster.probed.rows
    # A pipeline idles for under a fifth of the time with four micro-batches for each stage.
    wanted = (
        layout.data_ranks
        * max(num_batch_shards(layout), rows.together)
        * (4 * layout.pipeline if layout.pipeline > 1 else 1)
    )
    if rows.count < wanted:
        yield (
            f"With {rows.count:,} row(s) a step, ranks idle. This layout has work for {wanted:,}, so a "
            f"train.batch_size that is {ceil(wanted / rows.count):,} times as large would use it better."
        )


def generation_warnings(forecast: Forecast, forecaster: Forecaster) -> Iterator[str]:
    if not (group_size := forecaster.passes.samples_per_prompt):
        return
    probed, tensors = forecaster.probed, forecast.memory.tensors
    cache = kv_cache_bytes(probed.stats, forecast.layout, probed.rows, group_size)
    total = cache + tensors.parameters + tensors.optimizer + forecast.memory.process
    size = (
        f"Sampling's KV cache takes up to {format_bytes(cache)} on a rank, "
        f"or {format_bytes(total)} with the weights and the optimizer."
    )
    if forecaster.within_margin(total, forecast.layout):
        yield size
    else:
        yield f"{size} That may not fit: lower layout.micro_batch_tokens or generate.max_new_tokens."


def sample_prompt_warnings(forecast: Forecast, forecaster: Forecaster) -> Iterator[str]:
    inputs = forecaster.probed.estimate_inputs(forecast.layout)
    if rows := inputs.stats.workload.samples:
        cache = kv_cache_bytes(inputs.stats, forecast.layout, rows, rows.together)
        seconds = time_generation(inputs, forecaster.hardware, rows, rows.together)
        yield (
            f"train.sample_prompts: {rows.count:,} row(s) of up to {rows.longest:,} tokens take about {seconds:.2g} s "
            f"at each evaluation, and a KV cache of {format_bytes(cache)} on a rank, which the peak counts."
        )


def coverage_warnings(
    recipe: Recipe, objective: ObjectiveFactory, forecaster: Forecaster, is_measured: bool
) -> Iterator[str]:
    probed = forecaster.probed
    if forecaster.hardware.device != "cpu" and not is_measured:
        yield "Times and memory on GPUs are estimates that no measurement backs."
    if objective.traits.samples_per_prompt and recipe.rollout.server:
        yield "rollout.server samples, so the ranks don't. Not counted: sending it the weights, and reward models."
    elif objective.traits.samples_per_prompt:
        yield "Sampling is timed roughly, with all completions at their full length. Not counted: rewards and tools."
    if not objective.declares_traits:
        yield "Your objective is counted as supervised training, without any further models or passes."
    if recipe.model.plan:
        yield "Of model.plan only splits and split points are counted, not what it replaces, fuses or recomputes."
    modules = [module for name in probed.stats.blocks for module in probed.model.get_submodule(name).modules()]
    yield from _mixer_warnings(modules, probed.stats)


def _mixer_warnings(modules: list[nn.Module], stats: ModelStats) -> Iterator[str]:
    mixers = [each for each in modules if any(isinstance(child, nn.Conv1d) for child in each.children())]
    if not all(map(mixer_sizes, mixers)):
        yield "Not counted: the states of this model's convolutions or scans, which may outweigh its other activations."
    elif mixers and stats.device != "cpu":
        packages = kernel_packages(mixers[0], stats.device, stats.dtype.itemsize)
        if missing := [name for name, runs in packages.items() if not runs]:
            yield (
                f"Recurrent layers are counted without the kernels of {' and '.join(sorted(missing))}. "
                "Those need less memory, and count where plait's extra `hybrid` is installed."
            )
