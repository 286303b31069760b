"""The fastest layouts that fit, and the fewest ranks on which any does."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import heapify, heappop, heappush
from math import inf
from typing import Any

from plait.engine.estimate.demand import MicroBatchStats, estimate_micro_batches, num_batch_shards
from plait.errors import Refusal
from plait.layout import Layout, tensor_mesh_shape
from plait.tools.planning.forecast import Forecast, Forecaster
from plait.tools.planning.probed import EstimateInputs
from plait.tools.planning.request import MOST_RANKS
from plait.tools.planning.space import SearchSpace
from plait.tools.planning.timing import ZERO_BUBBLE_GAIN, time_step

_ARRANGEMENTS = 6
"""The search ends once no other can beat so many."""


def mesh_key(layout: Layout) -> tuple[Any, ...]:
    """Layouts that share it are variants of each other."""
    return layout.data, layout.tensor, layout.tensor_mode, layout.tensor_depth, layout.pipeline


@dataclass(frozen=True)
class LayoutSearch:
    forecaster: Forecaster
    space: SearchSpace

    def fastest(self, ranks: int) -> list[Forecast]:
        """Those that fit, best first."""
        found: list[Forecast] = []
        for variants in self._best_first(ranks):
            if len({mesh_key(each.layout) for each in found + variants}) > _ARRANGEMENTS:
                break
            found += variants if self._is_confirmed(variants[0].layout) else []
        return _in_order(found)

    def fewest_ranks(self) -> int | None:
        """More ranks don't always fit better, since a number may divide badly. So all below the first hit are tried."""
        floor = self._floor()
        doubled = (self.space.fewest_named << power for power in range(MOST_RANKS.bit_length()))
        enough = next((ranks for ranks in doubled if floor <= ranks <= MOST_RANKS and self._any_fits(ranks)), None)
        return enough and next(filter(self._any_fits, range(floor, enough)), enough)

    def _best_first(self, ranks: int) -> Iterator[list[Forecast]]:
        """The variants of each mesh. They are worked out only once its bound is the lowest time left."""
        meshes = list(self.space.meshes(ranks))
        queue: list[tuple[float, int, list[Forecast]]] = [(self._bound(mesh), n, []) for n, mesh in enumerate(meshes)]
        heapify(queue)
        while queue:
            _, number, variants = heappop(queue)
            if variants:
                yield variants
            elif variants := self._variants(meshes[number]):
                heappush(queue, (variants[0].step_seconds, number, variants))

    def _bound(self, mesh: Layout) -> float:
        """One data rank's rows on even stages, with the best of each size of micro-batch, and no memory to save."""
        probed, budgets = self.forecaster.probed, self.space.budgets()
        large, small = (
            estimate_micro_batches(probed.rows, replace(mesh, micro_batch_tokens=budgets[end])) for end in (0, -1)
        )
        alone = replace(mesh, data=1, replicas=1, pipeline=1, zero=0, offload="none", recompute=0)
        case = EstimateInputs(probed.unprobed, alone, large, None)
        seconds = time_step(case, self.forecaster.hardware, self.forecaster.passes).seconds
        idle = (mesh.pipeline - 1) / ZERO_BUBBLE_GAIN / small.number
        return (seconds.computing + seconds.sending) / mesh.pipeline * (1 + idle)

    def _variants(self, mesh: Layout) -> list[Forecast]:
        """For each sharding, the fastest micro-batch with the least recompute that lets it fit."""
        found: dict[tuple[float, float], Forecast] = {}
        shares = self._shares(mesh)
        sizes = self._sizes(mesh) if shares else []
        for offload in self.space.offloads():
            # Offload is worth its trouble only where nothing else fits, or where it saves recompute.
            least = min((each.layout.recompute or 0 for each in found.values()), default=inf)
            lower = [share for share in shares if share < least]
            for sharding in (each for each in self.space.shardings(mesh, offload) if self._can_fit(each, lower)):
                layouts = (self._least_recompute(replace(sharding, micro_batch_tokens=size), lower) for size in sizes)
                for best in _in_order([self.forecaster(layout) for layout in layouts if layout])[:1]:
                    found.setdefault(_merit(best), best)  # some stages of ZeRO are alike on one data rank
        return _in_order(list(found.values()))

    def _least_recompute(self, layout: Layout, shares: Sequence[float]) -> Layout | None:
        place = bisect_left(shares, True, key=lambda share: self.forecaster.fits(replace(layout, recompute=share)))
        return replace(layout, recompute=shares[place]) if place < len(shares) else None

    def _sizes(self, mesh: Layout) -> list[int]:
        """Of budgets that make the same micro-batches, the one that is nearest to their size."""
        budgets: dict[MicroBatchStats, list[int]] = {}
        for tokens in self.space.budgets():
            micro = self.forecaster.probed.case(replace(mesh, micro_batch_tokens=tokens)).micro
            budgets.setdefault(micro, []).append(tokens)
        lanes = num_batch_shards(mesh)
        return [min(own, key=lambda tokens: abs(tokens - lanes * micro.most_tokens)) for micro, own in budgets.items()]

    def _shares(self, mesh: Layout) -> list[float]:
        """Of recompute, as far as the model allows it on this mesh."""
        shares = []
        for share in self.space.recomputes():
            try:
                case = self.forecaster.probed.case(replace(mesh, recompute=share))
            except Refusal:
                break
            if case.layout.sequence_parallel == mesh.sequence_parallel or "sequence_parallel" in self.space.fixed:
                shares.append(share)
        return shares

    def _floor(self) -> int:
        """No rank can do with less than its share of the state."""
        forecaster = self.forecaster
        room = forecaster.capacity(1) + forecaster.hardware.host_memory * (forecaster.hardware.device != "cpu")
        return max(1, int(forecaster.probed.unprobed.least_state // room))

    def _any_fits(self, ranks: int) -> bool:
        return any(self._leanest_fits(mesh) and self._is_confirmed(mesh) for mesh in self.space.meshes(ranks))

    def _leanest_fits(self, mesh: Layout) -> bool:
        shares = self._shares(mesh)
        return any(self._can_fit(self.space.shardings(mesh, each)[-1], shares) for each in self.space.offloads())

    def _can_fit(self, sharding: Layout, shares: Sequence[float]) -> bool:
        """With the smallest micro-batch and the most recompute."""
        smallest = replace(sharding, micro_batch_tokens=self.space.budgets()[-1])
        return bool(shares) and self.forecaster.fits(replace(smallest, recompute=shares[-1]))

    def _is_confirmed(self, layout: Layout) -> bool:
        if tensor_mesh_shape(layout):
            grid = {key: getattr(layout, key) for key in ("tensor", "tensor_mode", "tensor_depth")}
            try:
                self.forecaster.probed.confirm(Layout(**grid))
            except Refusal:
                return False
        return True


def _merit(forecast: Forecast) -> tuple[float, float]:
    return forecast.step_seconds, forecast.memory.peak


def _in_order(forecasts: list[Forecast]) -> list[Forecast]:
    return sorted(forecasts, key=_merit)
