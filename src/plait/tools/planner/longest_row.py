"""The longest row that fits one layout, and the layout of some ranks that fits the longest."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from plait.config.layout import Layout, divisors
from plait.errors import Refusal
from plait.tools.planner.forecast import Forecaster
from plait.tools.planner.space import SearchSpace

_LENGTHS = (*range(1000), *(digits * 10**power for power in range(1, 7) for digits in range(100, 1000)))
"""An estimate deserves three digits at most."""


class LongestRow(NamedTuple):
    tokens: int
    layout: Layout
    limit: str
    """Whose memory a longer row would exceed: `device` or `host`."""

    def __str__(self) -> str:
        return f"{self.tokens:,} tokens" + ", limited by the host's memory" * (self.limit == "host")


def longest_row(forecaster: Forecaster, layout: Layout, beyond: int = 0) -> LongestRow | None:
    """Return `None` unless it is longer than `beyond`. All of a step's rows are taken to be that long."""
    first = bisect_left(_LENGTHS, beyond + 1)
    if first == len(_LENGTHS) or not forecaster.fits(layout, _LENGTHS[first]):
        return None
    end = bisect_left(_LENGTHS, True, lo=first + 1, key=lambda length: not forecaster.fits(layout, length))
    is_host = end < len(_LENGTHS) and forecaster.has_room(layout, _LENGTHS[end])
    return LongestRow(_LENGTHS[end - 1], layout, "host" if is_host else "device")


def longest_row_on(forecaster: Forecaster, ranks: int, known: LongestRow | None = None) -> LongestRow | None:
    """Try every layout of these ranks, whatever the recipe sets. Of equals, the one that gives up least is kept."""
    best, layouts = known, list(_leanest_layouts(forecaster, ranks))
    if forecaster.hardware.device != "cpu":
        layouts += [replace(layout, recompute_attention=True) for layout in layouts]
    for layout in layouts:
        best = longest_row(forecaster, layout, best.tokens if best else 0) or best
    if best is None or best is known:
        return best
    # So long a row goes alone under any smaller budget, and shorter ones run faster under a large one.
    sizes = [size for size in SearchSpace.of(forecaster, {}).budgets(best.layout) if size <= best.tokens]
    return best._replace(layout=replace(best.layout, micro_batch_tokens=sizes[0])) if sizes else best


def _leanest_layouts(forecaster: Forecaster, ranks: int) -> Iterator[Layout]:
    probed = forecaster.probed
    space = SearchSpace.of(forecaster, {"tensor_mode": "1d", "pipeline_schedule": "1f1b"})
    space = replace(space.widened(), longest=_LENGTHS[-1])
    meshes = [mesh for mesh in space.meshes(ranks, is_lean=True) if mesh.sequence_parallel == (mesh.tensor > 1)]
    for mesh in sorted(meshes, key=lambda mesh: -mesh.context):
        if mesh.expert not in (1, max(size for size in divisors(mesh.shard_ranks) if size <= space.most_expert_ranks)):
            continue
        try:
            mesh = probed.estimate_inputs(mesh).layout
        except Refusal:
            continue
        if mesh.context == 1 < mesh.data_ranks and probed.shards_all_tokens:
            continue
        savings = space.savings(probed.recompute_fractions(mesh, [1.0]) or [0.0])
        for offload in space.offloads():
            sharding = replace(space.shardings(mesh, offload)[-1], micro_batch_tokens=space.budgets(mesh)[-1])
            yield from (saving.applied_to(sharding) for saving in space.leanest(savings))
