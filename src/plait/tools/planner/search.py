"""The layouts of a number of ranks that keep to what the user has set."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from heapq import heapify, heappop, heappush
from itertools import product
from math import inf, isqrt
from typing import Any

from plait.config.layout import TENSOR_MODES, Layout, format_bytes, tensor_mesh_shape
from plait.errors import Refusal
from plait.resolve.auto_layout import MAX_MICRO_BATCH_TOKENS, MIN_MICRO_BATCH_TOKENS
from plait.resolve.memory.workload import MicroBatchStats, estimate_micro_batches, num_batch_shards
from plait.tools.planner.forecast import Forecast, Forecaster
from plait.tools.planner.hardware import HERE, Hardware
from plait.tools.planner.model import EstimateInputs
from plait.tools.planner.request import MOST_RANKS, PlanRequest, as_words, has_free_axis
from plait.tools.planner.timing import ZERO_BUBBLE_GAIN, time_step

_MOST_TENSOR_RANKS = 64


@dataclass(frozen=True)
class SearchSpace:
    fixed: Mapping[str, Any]
    hardware: Hardware
    blocks: int

    @property
    def fewest_named(self) -> int:
        """The ranks that the fixed keys alone ask for."""
        fixed = self.fixed
        grid = {"2d": 4, "2.5d": 4 * fixed.get("tensor_depth", 2), "3d": 8}.get(fixed.get("tensor_mode", "1d"), 1)
        return int(fixed.get("data", fixed.get("replicas", 1)) * fixed.get("tensor", grid) * fixed.get("pipeline", 1))

    def meshes(self, ranks: int) -> Iterator[Layout]:
        """Each way to arrange the ranks, with what else decides the blocks and values that a rank has."""
        tensors = self.options("tensor", [size for size in _divisors(ranks) if size <= _MOST_TENSOR_RANKS])
        pipelines = self.options("pipeline", [size for size in _divisors(ranks) if size <= max(1, self.blocks)])
        for tensor, pipeline in product(tensors, pipelines):
            data, left_over = divmod(ranks, tensor * pipeline)
            if left_over or self.fixed.get("data", data) != data:
                continue
            # gpipe is never faster than 1f1b, and keeps more.
            schedules = [
                "1f1b",
                *["zero-bubble"] * (pipeline > 1),
                *["interleaved"] * (2 < 2 * pipeline <= self.blocks),
            ]
            for split, schedule in product(self._splits(tensor), self.options("pipeline_schedule", schedules)):
                axes = {"data": data, "tensor": tensor, "pipeline": pipeline, "pipeline_schedule": schedule}
                with suppress(Refusal):
                    yield Layout(**{**self.fixed, **axes, **split})

    def offloads(self) -> Sequence[str]:
        """The CPU is its own host. `auto` needs no more of a device than `parameters`, and is never slower."""
        return self.options("offload", ["none"] if self.hardware.device == "cpu" else ["none", "optimizer", "auto"])

    def shardings(self, mesh: Layout, offload: str) -> list[Layout]:
        """The leanest last."""
        data, is_cpu = mesh.data_ranks, self.hardware.device == "cpu"
        # Hybrid sharding pays where it keeps a group within one machine or a few.
        sizes = [count * self.hardware.per_machine // mesh.tensor for count in (1, 4, 16)] * (not is_cpu)
        groups = [data // size for size in sizes if 1 < size < data and data % size == 0]
        stages = {"none": (0, 1, 2, 3) if data > 1 else (0, 3), "optimizer": (2, 3)}.get(offload, (3,))
        return [
            replace(mesh, offload=offload, zero=zero, replicas=replicas)
            for zero in self.options("zero", stages)
            for replicas in self.options("replicas", [*groups, 1] if zero > 1 else [1])
        ]

    def recomputes(self) -> Sequence[float]:
        return self.options("recompute", (0.0, 0.25, 0.5, 0.75, 1.0))

    def budgets(self) -> Sequence[int]:
        """The largest first."""
        most, fewest = (tokens[self.hardware.device] for tokens in (MAX_MICRO_BATCH_TOKENS, MIN_MICRO_BATCH_TOKENS))
        return self.options(
            "micro_batch_tokens", [most >> halved for halved in range((4 * most // fewest).bit_length())]
        )

    def options(self, key: str, free: Sequence[Any]) -> Sequence[Any]:
        return [self.fixed[key]] if key in self.fixed else free

    def _splits(self, tensor: int) -> Iterator[dict[str, Any]]:
        for mode in self.options("tensor_mode", TENSOR_MODES if tensor > 1 else ["1d"]):
            if mode != "1d" and tensor == 1 and "tensor" not in self.fixed:
                continue
            depths = [depth for depth in _divisors(tensor) if 1 < depth <= isqrt(tensor // depth)]
            switches = [False, True] if mode == "1d" and tensor > 1 else [False]
            for depth in self.options("tensor_depth", depths if mode == "2.5d" else [1]):
                for switch in self.options("sequence_parallel", switches):
                    yield {"tensor_mode": mode, "tensor_depth": depth, "sequence_parallel": switch}


def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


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
        case = EstimateInputs(probed.stats, alone, large, None)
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
            micro = self.forecaster.probed.estimate_inputs(replace(mesh, micro_batch_tokens=tokens)).micro
            budgets.setdefault(micro, []).append(tokens)
        lanes = num_batch_shards(mesh)
        return [min(own, key=lambda tokens: abs(tokens - lanes * micro.most_tokens)) for micro, own in budgets.items()]

    def _shares(self, mesh: Layout) -> list[float]:
        """Of recompute, as far as the model allows it on this mesh."""
        shares = []
        for share in self.space.recomputes():
            try:
                case = self.forecaster.probed.estimate_inputs(replace(mesh, recompute=share))
            except Refusal:
                break
            if case.layout.sequence_parallel == mesh.sequence_parallel or "sequence_parallel" in self.space.fixed:
                shares.append(share)
        return shares

    def _floor(self) -> int:
        """No rank can do with less than its share of the state."""
        forecaster = self.forecaster
        room = forecaster.capacity(1) + forecaster.hardware.host_memory * (forecaster.hardware.device != "cpu")
        return max(1, int(forecaster.probed.stats.min_state_bytes // room))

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
