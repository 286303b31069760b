"""Splitting a model over its tensor ranks, in the layout's mode."""

from dataclasses import dataclass
from typing import Any

from plait.distributed.group import Group
from plait.layout import Layout, grid_shape
from plait.models.tree import find_blocks, head_name, hidden_width
from plait.parallel.grid.apply import GridParallel
from plait.parallel.grid.grid import Grid
from plait.parallel.stream import Shares
from plait.parallel.tensor.apply import TensorParallel
from plait.parallel.tensor.cutter import Cutter
from plait.plan.edits import Edits


@dataclass(frozen=True)
class Outline:
    """What is read from a model before a plan replaces any of its modules."""

    blocks: list[str]
    head: str | None
    width: int

    @classmethod
    def of(cls, model: Any) -> "Outline":
        return cls(find_blocks(model), head_name(model), hidden_width(model))


def split_model(cutter: Cutter, edits: Edits, outline: Outline, layout: Layout, group: Group) -> Shares:
    if shape := grid_shape(layout):
        grid = Grid.of(group, shape, is_cube=layout.tensor_mode == "3d")
        return GridParallel(cutter, grid, outline.width).apply(edits, outline.head)
    return TensorParallel(cutter, group).apply(edits, outline.blocks * layout.sequence_parallel, outline.head)
