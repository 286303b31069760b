"""Searching for the fastest layouts that fit, and for the fewest ranks on which any does."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import heapify, heappop, heappush
from itertools import product
from math import ceil, gcd, inf
from typing import Any

from plait.config.hardware import HERE
from plait.config.layout import Layout, format_bytes, format_layout, tensor_mesh_shape
from plait.errors import Refusal
from plait.resolve.auto_layout import MAX_MEMORY_FRACTION, SMALLER_IMAGES
from plait.resolve.memory.remedies import remedies
from plait.resolve.memory.workload import MicroBatchStats, estimate_micro_batches, num_batch_shards
from plait.tools.planner.forecast import Forecast, Forecaster, RemedyForecast
from plait.tools.planner.longest_row import LongestRow, longest_row_on
from plait.tools.planner.model import EstimateInputs
from plait.tools.planner.request import MAX_SEARCH_RANKS, PlanRequest, format_settings, has_free_axis
from plait.tools.planner.space import Saving, SearchSpace
from plait.tools.planner.timing import ZERO_BUBBLE_GAIN, time_sampling, time_step

_MAX_MESHES = 6
"""The search ends once it has this many meshes that no other can beat."""


def mesh_key(layout: Layout) -> tuple[Any, ...]:
    """Layouts with the same key are variants of one mesh."""
    tensor = layout.tensor, layout.tensor_mode, layout.tensor_depth
    return layout.data, layout.context, layout.expert, tensor, layout.pipeline


def best_by_mesh(forecasts: Sequence[Forecast]) -> dict[tuple[Any, ...], Forecast]:
    """Given the fastest first, return the best of each `mesh_key`."""
    return {mesh_key(each.layout): each for each in reversed(forecasts)}


@dataclass(frozen=True)
class LayoutSearch:
    """The search is best-first, on a lower bound of each mesh's step time."""

    forecaster: Forecaster
    space: SearchSpace

    def fastest(self, ranks: int) -> list[Forecast]:
        """Return the layouts that fit, the fastest first."""
        found: list[Forecast] = []
        for variants in self._best_first(ranks):
            if len({mesh_key(each.layout) for each in found + variants}) > _MAX_MESHES:
                break
            found += variants if self._is_confirmed(variants[0].layout) else []
        wider = self.space.widest() if self.space.is_wide else self.space.widened()
        return _sorted(found) if found or wider == self.space else replace(self, space=wider).fastest(ranks)

    def fewest_ranks(self) -> int | None:
        """More ranks don't always fit better, since a number may divide badly. So all below the first hit are tried."""
        floor = self._min_ranks()
        doubled = (self.space.fewest_named << power for power in range(MAX_SEARCH_RANKS.bit_length()))
        enough = next(
            (ranks for ranks in doubled if floor <= ranks <= MAX_SEARCH_RANKS and self._any_fits(ranks)), None
        )
        return enough and next(filter(self._any_fits, range(floor, enough)), enough)

    def least_drastic_remedies(self, ranks: int) -> list[RemedyForecast]:
        """Find the first remedy with which a layout fits. If that takes offload, also find the first that doesn't."""
        found, search = [], self
        for remedy in remedies(self.forecaster.probed.stats):
            search = replace(search, forecaster=self.forecaster.with_remedy(remedy))
            if not search._any_fits(ranks):
                continue
            unoffloaded = search.without_offload()
            is_last = unoffloaded._any_fits(ranks)
            found.append(RemedyForecast(remedy, (unoffloaded if is_last else search).fastest(ranks)[0]))
            if is_last:
                break
            search = unoffloaded
        return found

    def without_offload(self) -> "LayoutSearch":
        """A kind of offload that the user has set stays."""
        fixed = {"offload": "none", "offload_activations": False, **self.space.fixed}
        return replace(self, space=replace(self.space, fixed=fixed))

    def host_needed(self, ranks: int) -> float | None:
        """Return the host's memory with which a layout would fit, if that is all that it lacks."""
        forecaster = replace(self.forecaster, hardware=replace(self.forecaster.hardware, host_memory=inf))
        search = replace(self, forecaster=forecaster)._widest()
        needs = (forecaster.host_bytes(layout) for layout in search._leanest_fitting(ranks))
        return min((need / MAX_MEMORY_FRACTION for need in needs), default=None)

    def _widest(self) -> "LayoutSearch":
        return replace(self, space=self.space.widest())

    def _best_first(self, ranks: int) -> Iterator[list[Forecast]]:
        """Yield the variants of each mesh. A closer bound, and then they, are worked out once no time left is lower."""
        meshes, bounded = list(self.space.meshes(ranks)), set()
        queue: list[tuple[float, int, list[Forecast]]] = [
            (self._lower_bound(mesh), n, []) for n, mesh in enumerate(meshes)
        ]
        heapify(queue)
        while queue:
            _, number, variants = heappop(queue)
            if variants:
                yield variants
            elif number not in bounded:
                bounded.add(number)
                heappush(queue, (self._time_in_ample_memory(meshes[number]), number, []))
            elif variants := self._variants(meshes[number]):
                heappush(queue, (variants[0].step_seconds, number, variants))

    def _lower_bound(self, mesh: Layout) -> float:
        """Time one data rank's rows on even stages, without memory options, and with ideal micro-batch sizes."""
        probed, budgets = self.forecaster.probed, self.space.budgets(mesh)
        large, small = (
            estimate_micro_batches(probed.rows, replace(mesh, micro_batch_tokens=budgets[end])) for end in (0, -1)
        )
        rates = self.forecaster.hardware, self.forecaster.passes
        plain = replace(mesh, replicas=1, pipeline=1, zero=0, offload="none", recompute=0)
        alone = replace(plain, data=1, context=1, expert=1)
        # Summing the micro-batches' gradients takes less where they are sharded, so only the first is timed.
        unsplit, spread = (
            time_step(EstimateInputs(probed.stats, each, large._replace(number=1), None), *rates).seconds
            for each in (alone, replace(plain, data=mesh.expert // gcd(mesh.expert, mesh.context)))
        )
        idle = (mesh.pipeline - 1) / ZERO_BUBBLE_GAIN / small.number
        sending = unsplit.sending + large.number * (spread.dispatching + spread.exchanging)
        with_largest_cache = EstimateInputs(probed.stats, replace(mesh, micro_batch_tokens=budgets[0]), large, None)
        training = (large.number * (spread.computing + spread.encoding) + sending) / mesh.pipeline * (1 + idle)
        return training + time_sampling(with_largest_cache, *rates)

    def _time_in_ample_memory(self, mesh: Layout) -> float:
        """Time the mesh's fastest layout, whether or not it fits. That takes far less than to find what fits."""
        forecaster, fractions = self.forecaster, self._recompute_fractions(mesh)
        sizes = self._micro_batch_sizes(mesh) if fractions else []
        inputs = (
            forecaster.probed.estimate_inputs(replace(sharding, micro_batch_tokens=size, recompute=fractions[0]))
            for sharding, size in product(self.space.shardings(mesh, self.space.offloads()[0]), sizes)
        )
        timings = (time_step(each, forecaster.hardware, forecaster.passes, offloaded=0) for each in inputs)
        return min((sum(each.seconds) for each in timings), default=inf)

    def _variants(self, mesh: Layout) -> list[Forecast]:
        """For each sharding, find the fastest micro-batch with the least saving that lets it fit."""
        found: dict[tuple[float, float], Forecast] = {}
        savings = self.space.savings(self._recompute_fractions(mesh))
        sizes = self._micro_batch_sizes(mesh) if savings else []
        for offload in self.space.offloads():
            # Offload is worth its trouble only where nothing else fits, or where it spares recompute or what follows.
            taken = {
                (each.layout.recompute, each.layout.tile_tokens, each.layout.offload_activations)
                for each in found.values()
            }
            lower = savings[: min((savings.index(each) for each in savings if each in taken), default=len(savings))]
            for sharding in (each for each in self.space.shardings(mesh, offload) if self._leanest(each, lower)):
                layouts = (self._least_saving(replace(sharding, micro_batch_tokens=size), lower) for size in sizes)
                for best in _sorted([self.forecaster(layout) for layout in layouts if layout])[:1]:
                    found.setdefault(_sort_key(best), best)  # some stages of ZeRO are alike on one data rank
        return _sorted(list(found.values()))

    def _least_saving(self, layout: Layout, savings: Sequence[Saving]) -> Layout | None:
        index = bisect_left(savings, True, key=lambda saving: self.forecaster.has_room(saving.applied_to(layout)))
        # Under `auto`, fewer activations leave room for more of the state, which relieves the host.
        return next(filter(self.forecaster.fits_host, (each.applied_to(layout) for each in savings[index:])), None)

    def _micro_batch_sizes(self, mesh: Layout) -> list[int]:
        """Where several budgets make the same micro-batches, keep the one that is nearest to their size."""
        budgets: dict[MicroBatchStats, list[int]] = {}
        for tokens in self.space.budgets(mesh):
            micro = self.forecaster.probed.estimate_inputs(replace(mesh, micro_batch_tokens=tokens)).micro
            budgets.setdefault(micro, []).append(tokens)
        batch_shards = num_batch_shards(mesh) * mesh.context
        return [
            min(own, key=lambda tokens: abs(tokens - batch_shards * micro.max_tokens)) for micro, own in budgets.items()
        ]

    def _recompute_fractions(self, mesh: Layout) -> list[float]:
        """A mesh with sequence parallel has none if the probe switches that off, unless the user has asked for it."""
        probed = self.forecaster.probed
        return [
            fraction
            for fraction in probed.recompute_fractions(mesh, self.space.recomputes())
            if "sequence_parallel" in self.space.fixed
            or probed.estimate_inputs(replace(mesh, recompute=fraction)).layout.sequence_parallel
            == mesh.sequence_parallel
        ]

    def _min_ranks(self) -> int:
        """No rank can do with less than its share of the state."""
        forecaster = self.forecaster
        room = forecaster.capacity(1) + forecaster.hardware.host_memory * (forecaster.hardware.device != "cpu")
        return max(1, int(forecaster.probed.stats.min_state_bytes // room))

    def _any_fits(self, ranks: int) -> bool:
        return any(self._widest()._leanest_fitting(ranks))

    def _leanest_fitting(self, ranks: int) -> Iterator[Layout]:
        for mesh in self.space.meshes(ranks, is_lean=True):
            savings = self.space.savings(self._recompute_fractions(mesh))
            for offload in self.space.offloads():
                if (found := self._leanest(self.space.shardings(mesh, offload)[-1], savings)) and self._is_confirmed(
                    mesh
                ):
                    yield found

    def _leanest(self, sharding: Layout, savings: Sequence[Saving]) -> Layout | None:
        """Return it with the smallest micro-batch and the greatest saving, if that fits."""
        smallest = replace(sharding, micro_batch_tokens=self.space.budgets(sharding)[-1])
        return next(
            filter(self.forecaster.fits, (each.applied_to(smallest) for each in self.space.leanest(savings))), None
        )

    def _is_confirmed(self, layout: Layout) -> bool:
        if tensor_mesh_shape(layout):
            tensor_nd = {key: getattr(layout, key) for key in ("tensor", "tensor_mode", "tensor_depth")}
            try:
                self.forecaster.probed.confirm(Layout(**tensor_nd))
            except Refusal:
                return False
        return True


def _sort_key(forecast: Forecast) -> tuple[float, float]:
    return forecast.step_seconds, forecast.memory.peak


def _sorted(forecasts: list[Forecast]) -> list[Forecast]:
    return sorted(forecasts, key=_sort_key)


class NothingFits(Refusal):
    """A search has found no layout. It carries what `--json` prints."""

    hardware: str
    capacity: int
    remedies: list[RemedyForecast]
    longest: LongestRow | None


def nothing_fits(request: PlanRequest, search: LayoutSearch, fewest: int | None) -> NothingFits:
    ranks = request.ranks or (None if has_free_axis(request.recipe) else search.space.fewest_named)
    found = search.least_drastic_remedies(ranks) if ranks else []
    longest = longest_row_on(search.forecaster, ranks) if ranks else None
    said = _explain(request, search, fewest, found) + (_long_row_note(search, ranks, longest) if ranks else "")
    refusal = NothingFits(f"{said} {SMALLER_IMAGES}" if search.forecaster.probed.rows.images.most else said)
    refusal.hardware, refusal.capacity = search.forecaster.hardware.name, search.forecaster.capacity(ranks or 1)
    refusal.remedies, refusal.longest = found, longest
    return refusal


def _explain(request: PlanRequest, search: LayoutSearch, fewest: int | None, found: list[RemedyForecast]) -> str:
    hardware, kept = search.forecaster.hardware, format_settings(search.space.fixed)
    size = format_bytes(search.forecaster.capacity(request.ranks or 1))
    where = f"on {request.ranks:,} rank(s) of {size}" if request.ranks else f"in {size} a rank"
    said = f"No layout{f' with {kept}' if kept else ''} fits {where} ({hardware.description})."
    said += "".join(f" {each}" for each in found)
    if fewest:
        said += " As the recipe is, the" if found else " The"
        return (
            f"{said} fewest ranks that would fit are {fewest}: give --ranks {fewest} --hardware {hardware.name}."
            + _offload_note(search, fewest)
        )
    if found:
        return said
    others = ["a lower data.max_length"]
    if request.memory:
        others.append("more --memory")
    elif hardware.name != "h200" and request.recipe.train.device != "cpu":
        others.append("--hardware h100" if hardware.name == HERE else "--hardware h200")
    if kept:
        others.append("leaving those settings out")
    more = f" Nor would more ranks, up to {MAX_SEARCH_RANKS:,}." if has_free_axis(request.recipe) else ""
    return f"{said}{more} Try {', or '.join(others)}."


def _long_row_note(search: LayoutSearch, ranks: int, longest: LongestRow | None) -> str:
    said, hardware = "", search.forecaster.hardware
    if longest and longest.tokens < search.space.longest:
        said += f" The longest row that fits there has {longest}: {format_layout(longest.layout)}."
    if hardware.device != "cpu" and (needed := search.host_needed(ranks)):
        said += (
            f" The run would fit there if the host had {ceil(needed / 2**30):,} GiB for each rank, in place of "
            f"{format_bytes(hardware.host_memory)}. If it has, give --host-memory {ceil(needed / 2**30)}GiB."
        )
    return said


def _offload_note(search: LayoutSearch, fewest: int) -> str:
    if len(search.space.offloads()) == 1:
        return ""
    without = search.without_offload().fewest_ranks()
    if without == fewest:
        return ""
    host = format_bytes(search.forecaster.hardware.host_memory)
    otherwise = f"; without it, they are {without}" if without else ""
    return f" That takes offload, to a host with up to {host} for each rank{otherwise}."
