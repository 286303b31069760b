"""The layouts that a search tries."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import gcd, isqrt
from typing import Any, NamedTuple

from plait.config.hardware import Hardware
from plait.config.layout import TENSOR_MODES, Layout, divisors
from plait.errors import Refusal
from plait.resolve.auto_layout import MAX_MICRO_BATCH_TOKENS, MIN_MICRO_BATCH_TOKENS, TILE_TOKENS
from plait.tools.planner.forecast import Forecaster
from plait.tools.planner.imbalance import LONG_ROW

_MOST_TENSOR_RANKS = 64
_FEWEST_SHARD_TOKENS = {"cpu": 256, "cuda": 1024}
"""A context rank gets at least so many of the longest row's tokens."""
_OFF: dict[str, Any] = {"tile_tokens": 0, "offload_activations": False, "recompute_attention": False}


class Saving(NamedTuple):
    """The settings that trade time for the memory of activations."""

    recompute: float
    tile_tokens: int
    offload_activations: bool

    def applied_to(self, layout: Layout) -> Layout:
        return replace(layout, **self._asdict())


@dataclass(frozen=True)
class SearchSpace:
    """The layouts that keep the settings that the user has `fixed`."""

    fixed: Mapping[str, Any]
    hardware: Hardware
    blocks: int
    most_expert_ranks: int
    longest: int
    """The longest row that the data may have."""
    groups: int
    """The rows or pairs of a step, and so the most data ranks that have work."""
    is_wide: bool
    """Whether it has context ranks, tiles and activation offload. Short rows get them only if nothing else fits."""

    @classmethod
    def of(cls, forecaster: Forecaster, fixed: Mapping[str, Any]) -> "SearchSpace":
        probed, hardware = forecaster.probed, forecaster.hardware
        workload, rows = probed.stats.workload, probed.rows
        longest, fixed = workload.at_worst(rows).longest, {**workload.optimizer_spec.fixed_layout, **fixed}
        fixed = {"share_prefixes": True, **fixed} if workload.repeats_prompts else fixed
        sizes = len(probed.stats.blocks), probed.most_expert_ranks, longest, rows.count // rows.together
        return cls(fixed, hardware, *sizes, is_wide=longest > LONG_ROW[hardware.device])

    def widened(self) -> "SearchSpace":
        return replace(self, is_wide=True)

    def widest(self) -> "SearchSpace":
        """Also recompute attention, unless the user has decided that. Only GPUs would save its output."""
        last_resort = {"recompute_attention": True} if self.hardware.device != "cpu" else {}
        return replace(self.widened(), fixed={**last_resort, **self.fixed})

    @property
    def fewest_named(self) -> int:
        """The ranks that the fixed keys alone ask for."""
        fixed = self.fixed
        tensor_nd = {"2d": 4, "2.5d": 4 * fixed.get("tensor_depth", 2), "3d": 8}.get(fixed.get("tensor_mode", "1d"), 1)
        context, expert = fixed.get("context", 1), fixed.get("expert", 1)
        data = fixed.get("data", fixed.get("replicas", 1) * expert // gcd(expert, context))
        return int(data * context * fixed.get("tensor", tensor_nd) * fixed.get("pipeline", 1))

    def meshes(self, ranks: int, is_lean: bool = False) -> Iterator[Layout]:
        """Yield each way to arrange the ranks, with each expert size, pipeline schedule and tensor-parallel mode.

        With `is_lean`, the only context sizes are the least and the greatest, of which one needs the least memory.
        """
        tensors = self.options("tensor", [size for size in divisors(ranks) if size <= _MOST_TENSOR_RANKS])
        pipelines = self.options("pipeline", [size for size in divisors(ranks) if size <= max(1, self.blocks)])
        for tensor, pipeline in product(tensors, pipelines):
            holders, left_over = divmod(ranks, tensor * pipeline)
            if left_over or not (contexts := self._contexts(holders)):
                continue
            # gpipe is never faster than 1f1b, and keeps more.
            schedules = ["1f1b", "zero-bubble"] if pipeline > 1 else ["1f1b"]
            if 2 < 2 * pipeline <= self.blocks:
                schedules.append("interleaved")
            schedules = list(self.options("pipeline_schedule", schedules))
            experts = self.options("expert", [size for size in divisors(holders) if size <= self.most_expert_ranks])
            contexts = sorted({contexts[0], contexts[-1]}) if is_lean else contexts
            for context, expert, split, schedule in product(contexts, experts, self._splits(tensor), schedules):
                # 2D and 3D tensor parallel need several rows in a micro-batch, and context ranks are for single ones.
                if context > 1 and split["tensor_mode"] != "1d" and not self.fixed.keys() & {"context", "tensor_mode"}:
                    continue
                axes = {"data": holders // context, "context": context, "expert": expert, "tensor": tensor}
                stages = {"pipeline": pipeline, "pipeline_schedule": schedule}
                with suppress(Refusal):
                    yield Layout(**{**_OFF, **self.fixed, **axes, **split, **stages})

    def _contexts(self, holders: int) -> list[int]:
        """Return the ways to take context ranks from these. Short rows get them only where data ranks would idle."""
        most = max(1, self.longest // _FEWEST_SHARD_TOKENS[self.hardware.device])
        sizes = [size for size in divisors(holders) if size <= most]
        if not self.is_wide:
            enough = next((size for size in sizes if holders // size <= self.groups), most)
            sizes = [size for size in sizes if size <= enough]
        sizes = [size for size in self.options("context", sizes) if holders % size == 0]
        if "replicas" in self.fixed:
            sizes = [size for size in sizes if holders // size % self.fixed["replicas"] == 0]
        return [size for size in sizes if self.fixed.get("data", holders // size) == holders // size]

    def offloads(self) -> Sequence[str]:
        """The CPU is its own host. `auto` needs no more of a device than `parameters`, and is never slower."""
        return self.options("offload", ["none"] if self.hardware.device == "cpu" else ["none", "optimizer", "auto"])

    def shardings(self, mesh: Layout, offload: str) -> list[Layout]:
        """Return the choices of ZeRO stage and replicas. The one that needs the least memory comes last."""
        data, context, is_cpu = mesh.data_ranks, mesh.context, self.hardware.device == "cpu"
        # Hybrid sharding pays where it keeps a group within one machine or a few.
        sizes = [count * self.hardware.per_machine // mesh.tensor // context for count in (1, 4, 16) if not is_cpu]
        sizes = [size for size in sizes if size * context > 1 and size * context % mesh.expert == 0]
        groups = [data // size for size in sizes if size < data and data % size == 0]
        stages = {"none": (0, 1, 2, 3) if data * context > 1 else (0, 3), "optimizer": (2, 3)}.get(offload, (3,))
        return [
            replace(mesh, offload=offload, zero=zero, replicas=replicas)
            for zero in self.options("zero", stages)
            for replicas in self.options("replicas", [*groups, 1] if zero > 1 else [1])
        ]

    def recomputes(self) -> Sequence[float]:
        """Only recomputed blocks offload their activations."""
        return self.options("recompute", (0.0, 0.25, 0.5, 0.75, 1.0)[bool(self.fixed.get("offload_activations")) :])

    def savings(self, fractions: Sequence[float]) -> list[Saving]:
        """Return the ways to save activations, each leaner on the device than the one before."""
        tile, offloads = self.fixed.get("tile_tokens", 0), self.fixed.get("offload_activations", False)
        found = [Saving(fraction, tile, offloads) for fraction in fractions]
        if found and self.is_wide:
            if "tile_tokens" not in self.fixed:
                found.append(found[-1]._replace(tile_tokens=TILE_TOKENS[self.hardware.device]))
            if "offload_activations" not in self.fixed and self.hardware.device != "cpu" and fractions[-1]:
                found.append(found[-1]._replace(offload_activations=True))
        return found

    @staticmethod
    def leanest(savings: Sequence[Saving]) -> Sequence[Saving]:
        """Return the last, and the one before if the last differs from it by needing room on the host."""
        return savings[-2:] if len({each.offload_activations for each in savings}) > 1 else savings[-1:]

    def budgets(self, mesh: Layout) -> Sequence[int]:
        """Return the choices of `micro_batch_tokens`, the largest first. Context ranks share those tokens."""
        limits = MAX_MICRO_BATCH_TOKENS, MIN_MICRO_BATCH_TOKENS
        most, fewest = (mesh.context * tokens[self.hardware.device] for tokens in limits)
        return self.options(
            "micro_batch_tokens", [most >> halved for halved in range((4 * most // fewest).bit_length())]
        )

    def options(self, key: str, free: Sequence[Any]) -> Sequence[Any]:
        return [self.fixed[key]] if key in self.fixed else free

    def _splits(self, tensor: int) -> Iterator[dict[str, Any]]:
        for mode in self.options("tensor_mode", TENSOR_MODES if tensor > 1 else ["1d"]):
            if mode != "1d" and tensor == 1 and "tensor" not in self.fixed:
                continue
            depths = [depth for depth in divisors(tensor) if 1 < depth <= isqrt(tensor // depth)]
            switches = [False, True] if mode == "1d" and tensor > 1 else [False]
            for depth in self.options("tensor_depth", depths if mode == "2.5d" else [1]):
                for switch in self.options("sequence_parallel", switches):
                    yield {"tensor_mode": mode, "tensor_depth": depth, "sequence_parallel": switch}
