"""From a request to its layouts: the recipe's own, or those that a search finds."""

from dataclasses import dataclass, replace

from plait.engine.choose import choose_layout
from plait.engine.estimate.memory import MemoryEstimate, estimate_rank_memory
from plait.layout import Layout, format_bytes
from plait.tools.planning import cautions
from plait.tools.planning.basis import describe_hardware
from plait.tools.planning.forecast import Forecast, Forecaster
from plait.tools.planning.hardware import HERE
from plait.tools.planning.opening import open_forecaster
from plait.tools.planning.request import PlanRequest, cannot_make, fixed_keys
from plait.tools.planning.search import LayoutSearch
from plait.tools.planning.shortfall import nothing_fits
from plait.tools.planning.space import SearchSpace


@dataclass(frozen=True)
class PlanResult:
    forecasts: list[Forecast]
    """The best first."""
    stages: list[MemoryEstimate]
    """Of the first, for each place in its pipeline."""
    tokens: float
    """Of a step."""
    hardware: str
    capacity: int
    """Of a rank."""
    fits: bool
    """Whether the first does, with the margin. All that a search finds do."""
    basis: list[str]
    """The model, the rows and the hardware that were taken."""
    warnings: list[str]


def run_planner(request: PlanRequest) -> PlanResult:
    forecaster, basis = open_forecaster(request)
    probed, layout = forecaster.probed, request.recipe.layout.as_layout()
    if request.searches:
        forecasts = search_layouts(request, forecaster)
    else:
        probed.confirm(layout := resolve_layout(layout, forecaster))
        forecasts = [forecaster(layout)]
    best, case = forecasts[0], probed.case(forecasts[0].layout)
    return PlanResult(
        forecasts,
        [forecaster.settled(case, estimate_rank_memory(*case, rank))[0] for rank in range(best.layout.pipeline)],
        probed.rows.count * probed.rows.mean,
        forecaster.hardware.name,
        forecaster.capacity(best.layout.ranks),
        forecaster.fits(best.layout),
        [*basis, describe_hardware(request, forecaster, best.layout.ranks)],
        [
            *probed.remarks(best.layout),
            *cautions.memory_warnings(best, forecaster),
            *cautions.idle_warnings(best, forecaster),
            *cautions.coverage_warnings(request.recipe, forecaster),
        ],
    )


def resolve_layout(layout: Layout, forecaster: Forecaster) -> Layout:
    """On the ranks that `plait train` would start, and with its choices."""
    hardware = forecaster.hardware
    gpus = hardware.per_machine if hardware.name == HERE and hardware.device == "cuda" else 0
    layout = layout.on(layout.ranks if layout.data else max(gpus, layout.ranks))
    return choose_layout(layout, forecaster.probed.unprobed, forecaster.capacity(layout.ranks))


def search_layouts(request: PlanRequest, forecaster: Forecaster) -> list[Forecast]:
    space = SearchSpace(fixed_keys(request.recipe), forecaster.hardware, len(forecaster.probed.unprobed.blocks))
    search = LayoutSearch(forecaster, space)
    found = search.fastest(request.ranks) if request.ranks else []
    if not found:
        forecaster.probed.confirm(request.recipe.layout.as_layout())  # the settings may be at fault, not the memory
        if request.ranks and not any(space.meshes(request.ranks)):
            raise cannot_make(request.recipe, request.ranks)
        fewest = search.fewest_ranks()
        if request.ranks or not fewest:
            raise nothing_fits(request, search, fewest)
        found = search.fastest(fewest)
    return [each._replace(layout=_told_the_memory(each.layout, forecaster)) for each in found]


def _told_the_memory(layout: Layout, forecaster: Forecaster) -> Layout:
    """`auto` would fill the whole device."""
    if layout.offload != "auto" or forecaster.given_memory in (None, forecaster.hardware.memory):
        return layout
    told = format_bytes(forecaster.capacity(layout.ranks)).replace(" ", "")
    return replace(layout, device_memory=told) if layout.device_memory == "all" else layout
