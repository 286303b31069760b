"""Why a search has found nothing, and what would help."""

from dataclasses import replace

from plait.errors import Refusal
from plait.layout import format_bytes
from plait.tools.planning.hardware import HERE
from plait.tools.planning.request import MOST_RANKS, PlanRequest, as_words, has_free_axis
from plait.tools.planning.search import LayoutSearch


def nothing_fits(request: PlanRequest, search: LayoutSearch, fewest: int | None) -> Refusal:
    hardware, kept = search.forecaster.hardware, as_words(search.space.fixed)
    size = format_bytes(search.forecaster.capacity(request.ranks or 1))
    where = f"on {request.ranks:,} rank(s) of {size}" if request.ranks else f"in {size} a rank"
    said = f"No layout{f' with {kept}' * bool(kept)} fits {where} ({hardware.description})."
    if fewest:
        return Refusal(
            f"{said} The fewest ranks that would fit are {fewest}: give --ranks {fewest} --hardware {hardware.name}."
            + _on_offload(search, fewest)
        )
    remedies = ["a lower data.max_length"]
    if request.memory:
        remedies.append("more --memory")
    elif hardware.name != "h200" and request.recipe.train.device != "cpu":
        remedies.append("--hardware h100" if hardware.name == HERE else "--hardware h200")
    remedies += ["leaving those settings out"] * bool(kept)
    more = f" Nor would more ranks, up to {MOST_RANKS:,}." * has_free_axis(request.recipe)
    return Refusal(f"{said}{more} Try {', or '.join(remedies)}.")


def _on_offload(search: LayoutSearch, fewest: int) -> str:
    if len(search.space.offloads()) == 1:
        return ""
    space = replace(search.space, fixed={**search.space.fixed, "offload": "none"})
    without = replace(search, space=space).fewest_ranks()
    if without == fewest:
        return ""
    host = format_bytes(search.forecaster.hardware.host_memory)
    otherwise = f"; without it, they are {without}" if without else ""
    return f" That takes offload, to a host with up to {host} for each rank{otherwise}."
