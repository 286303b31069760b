"""What a user should know before trusting a plan: what is tight or wasteful, and what isn't counted."""

from collections.abc import Iterator
from math import ceil

from torch import nn

from plait.engine.estimate.demand import num_batch_shards
from plait.layout import format_bytes
from plait.models.roles import expert_weights
from plait.tools.planning.forecast import Forecast, Forecaster
from plait.training.recipe import OBJECTIVES, Recipe

_MANY_EXPERTS = 32


def memory_warnings(forecast: Forecast, forecaster: Forecaster) -> Iterator[str]:
    layout, memory, hardware = forecast.layout, forecast.memory, forecaster.hardware
    capacity, worst = forecaster.capacity(layout.ranks), forecaster.worst_peak(layout)
    if capacity > (own := hardware.memory_of_a_rank(layout.ranks)):
        yield f"The memory given is for each rank, and is more than the {format_bytes(own)} that this hardware has for one."
    if not forecaster.has_room(layout):
        size = format_bytes(capacity).replace(" ", "")
        verdict = "won't fit" if worst > capacity else "only just fits"
        when = " a row of data.max_length" * (worst > memory.peak and forecaster.within_margin(memory.peak, layout))
        yield (
            f"This layout {verdict}{when}: {format_bytes(worst)} of {format_bytes(capacity)}. "
            f"For others, add layout=null --ranks {layout.ranks} --memory {size} --hardware {hardware.name}."
        )
    if memory.host and not memory.is_cpu:
        verdict = "Offload takes" if forecaster.fits_host(memory) else "The host may not hold what is offloaded:"
        yield f"{verdict} {format_bytes(memory.host)} of the {format_bytes(hardware.host_memory)} that a host has for a rank."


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


def coverage_warnings(recipe: Recipe, forecaster: Forecaster) -> Iterator[str]:
    objective, probed = recipe.train.objective, forecaster.probed
    if forecaster.hardware.device != "cpu":
        yield "Times and memory on GPUs are estimates that no measurement backs: plait has never been run on one."
    if objective in ("ppo", "grpo"):
        yield "Not counted: the time of generation and its cache, and reward models."
    if objective not in OBJECTIVES:
        yield "Your objective is counted as supervised training, without any further models or passes."
    if recipe.model.plan:
        yield "Of model.plan only splits and cuts are counted, not what it replaces, fuses or recomputes."
    modules = [module for name in probed.unprobed.blocks for module in probed.model.get_submodule(name).modules()]
    if any(isinstance(module, nn.Conv1d) for module in modules):
        yield "Not counted: the states of this model's convolutions or scans, which may outweigh its other activations."
    experts = max((len(each.get_parameter(own[1])) for each in modules if (own := expert_weights(each))), default=0)
    if experts >= _MANY_EXPERTS and forecaster.hardware.device != "cpu":
        yield f"A block's {experts} experts run one after another, so the GPU may wait for its host most of the time."
