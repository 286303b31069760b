"""Pipeline stages: which layers and parameters each has, and running the unmodified model on one stage alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from plait.distributed.mesh import Mesh
from plait.errors import PlaitError
from plait.models.lora_layers import base_weight_name
from plait.models.structure import get_tensor, set_tensor, tensors_with_names, wrap_like
from plait.names import block_glob, enclosing
from plait.parallel.sharding import ShardingTable


@dataclass(frozen=True)
class StageDeps:
    """Which stages need the parameters outside the layers, as the probe has found. Names are unnumbered."""

    before: frozenset[str] = frozenset()
    """Those that feed the first layer."""
    throughout: frozenset[str] = frozenset()
    """Those that feed later layers directly, so that every stage needs them."""
    after: frozenset[str] = frozenset()
    """Those that come after the last layer."""
    sends_all: bool = True
    """Whether the next stage needs all that a layer returns, or only its first element."""


@dataclass(frozen=True)
class Stage:
    index: int
    earlier: list[str]
    own: list[str]
    is_last: bool
    sends_all: bool


@dataclass(frozen=True)
class StagePartition:
    layers: list[str]
    split_points: list[int] = field(default_factory=list)
    """The split points: how many layers lie before each stage but the first."""
    deps: StageDeps = field(default_factory=StageDeps)

    @cached_property
    def stages(self) -> list[Stage]:
        spans, blocks = pairwise([0, *self.split_points, len(self.layers)]), self.layers
        return [
            Stage(index, blocks[:start], blocks[start:stop], index == len(self.split_points), self.deps.sends_all)
            for index, (start, stop) in enumerate(spans)
        ]

    def stages_using(self, names: list[str], tensor: torch.Tensor) -> set[int]:
        """Return the stages that need a tensor, which has several names if it is tied."""
        found: set[int] = set()
        for name in map(base_weight_name, names):
            kind = block_glob(name)
            if block := enclosing(name, self.layers):
                found.add(sum(cut <= self.layers.index(block) for cut in self.split_points))
            elif kind in self.deps.throughout or not isinstance(tensor, nn.Parameter):
                found.update(range(len(self.stages)))
            elif kind in self.deps.after or name.startswith("heads."):
                found.update([0, len(self.split_points)] if kind in self.deps.before else [len(self.split_points)])
            else:
                found.add(0)
        return found


def keep_own_stages(
    root: nn.Module, table: ShardingTable, staging: StagePartition, mesh: Mesh, dtype: torch.dtype
) -> set[torch.Tensor]:
    """Enter the stages in the table. Returns the placeholders that now stand for the other ranks' tensors."""
    paths, absent = tensors_with_names(root), set()
    tensors = {name: get_tensor(root, entry.path) for name, entry in table.items()}
    for name, entry in list(table.items()):
        holders = {stage % mesh.shape.pipeline for stage in staging.stages_using([name, *entry.aliases], tensors[name])}
        table[name] = entry.restrict("pipeline", holders)
        if mesh.coordinate.pipeline not in holders:
            absent.add(tensors[name])
    placeholders = {tensor: placeholder(tensor, dtype, mesh.device) for tensor in absent}
    for tensor, stand_in in placeholders.items():
        for path in paths[tensor]:
            set_tensor(root, path, stand_in)
    return set(placeholders.values())


def placeholder(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return zeros that take no memory. A later stage embeds its tokens with them, to make its masks and tables."""
    is_computed_with = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    zero = torch.zeros((), dtype=dtype if is_computed_with else tensor.dtype, device=device)
    return wrap_like(tensor, zero.expand(tensor.shape)).requires_grad_(False)


class StageExit(BaseException):
    """Leaves the model's forward with a stage's output. It is no error, so no `except Exception` may stop it."""

    def __init__(self, output: Any) -> None:
        self.output = output


@contextmanager
def only_stage(model: nn.Module, stage: Stage, stage_input: Any) -> Iterator[None]:
    """Inside, the model's forward runs only this stage's layers, and before the last stage it raises `StageExit`.

    Every stage runs that forward from the token ids, and so makes its own masks and rotary tables.
    """

    def exit_after(layer: nn.Module, *args: Any, **kwargs: Any) -> None:
        output = layer(*args, **kwargs)
        if type(output) in (tuple, list) and not stage.sends_all:
            output = type(output)([output[0], *[None] * (len(output) - 1)])
        raise StageExit(output)

    calls: dict[str, Callable[..., Any]] = dict.fromkeys(stage.earlier, lambda *args, **kwargs: stage_input)
    if not stage.is_last:
        calls[stage.own[-1]] = partial(exit_after, model.get_submodule(stage.own[-1]))
    layers = {name: model.get_submodule(name) for name in calls}
    try:
        for name, call in calls.items():
            model.set_submodule(name, _LayerStub(layers[name], call))
        yield
    finally:
        for name, layer in layers.items():
            model.set_submodule(name, layer)
    if not stage.is_last:
        raise PlaitError(f"The model's forward never calls {stage.own[-1]}, where a stage ends.")


class _LayerStub(nn.Module):
    """Has a layer's attributes, which models read, and none of its hooks."""

    def __init__(self, layer: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_layer=layer, forward=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)
