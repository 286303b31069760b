"""Splitting a model over its tensor ranks, in the layout's mode."""

from dataclasses import dataclass
from typing import Any

from plait.config.layout import Layout, tensor_mesh_shape
from plait.distributed.comm import Group
from plait.models.structure import find_blocks, get_hidden_size, head_name
from plait.parallel.output import TPState
from plait.parallel.tensor.apply import TensorParallel
from plait.parallel.tensor.sharder import Sharder
from plait.parallel.tensor_nd.apply import TensorParallelND
from plait.parallel.tensor_nd.matmul import TensorMesh
from plait.plan.edits import Edits


@dataclass(frozen=True)
class Outline:
    """What is read from a model before a plan replaces any of its modules."""

    blocks: list[str]
    head: str | None
    width: int

    @classmethod
    def of(cls, model: Any) -> "Outline":
        return cls(find_blocks(model), head_name(model), get_hidden_size(model))


def split_model(cutter: Sharder, edits: Edits, outline: Outline, layout: Layout, group: Group) -> TPState:
    if shape := tensor_mesh_shape(layout):
        grid = TensorMesh.of(group, shape, is_cube=layout.tensor_mode == "3d")
        return TensorParallelND(cutter, grid, outline.width).apply(edits, outline.head)
    return TensorParallel(cutter, group).apply(edits, outline.blocks * layout.sequence_parallel, outline.head)
