"""The layouts of a number of ranks that keep to what the user has set."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from math import isqrt
from typing import Any

from plait.engine.choose import MAX_MICRO_BATCH_TOKENS, MIN_MICRO_BATCH_TOKENS
from plait.errors import Refusal
from plait.layout import TENSOR_MODES, Layout
from plait.tools.planning.hardware import Hardware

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
