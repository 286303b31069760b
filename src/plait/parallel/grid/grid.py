"""The three axes of a grid, and which of them divides what.

| | lanes | features |
| the residual stream | depth, row | column |
| heads, inner widths and logits, in 2D and 2.5D | depth, row | column |
| the same in 3D | depth, column | row |
"""

from dataclasses import dataclass

from plait.distributed.group import Group


@dataclass(frozen=True)
class TensorMesh:
    """Each axis is this rank and those that differ from it in that number alone."""

    everyone: Group
    depth: Group
    row: Group
    column: Group
    is_cube: bool

    @classmethod
    def of(cls, group: Group, shape: tuple[int, int, int], is_cube: bool) -> "TensorMesh":
        depth, row, column = group.axes(shape)
        return cls(group, depth, row, column, is_cube)

    @property
    def side(self) -> int:
        return self.row.size

    @property
    def inner_features(self) -> Group:
        return self.row if self.is_cube else self.column

    @property
    def inner_lanes(self) -> Group:
        return self.column if self.is_cube else self.row

    def number(self, axis: Group, rank: int) -> int:
        """Where on `axis` one of all the grid's ranks lies."""
        stride = self.side**2 if axis is self.depth else self.side if axis is self.row else 1
        return rank // stride % axis.size


def chunk_range(whole: range, count: int, number: int) -> range:
    return whole[len(whole) * number // count : len(whole) * (number + 1) // count]
