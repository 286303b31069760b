"""Folding a layout down to the few ranks that a laptop runs, without losing an axis."""

from dataclasses import replace

from plait.layout import Layout, tensor_mesh_shape

_WANTED = 8
_MOST = 16
"""A cube alone has 8 ranks, and should meet the other axes all the same."""


def shrink_layout(layout: Layout) -> list[Layout]:
    """One layout; or, if its axes don't fit together, one with the data axis and one with the pipeline."""
    if layout.ranks <= _WANTED:
        return [layout]
    small = _smallest(layout)
    if small.ranks > _MOST:
        small = replace(small, data=2, replicas=1)
    if small.ranks > _MOST:
        return [replace(small, pipeline=1), replace(small, data=1)]
    # Tensor ranks come first, since heads divide differently for each number of them.
    for axis in ["tensor"] * (not tensor_mesh_shape(layout)) + ["pipeline"] + ["data"] * (small.replicas == 1):
        size = getattr(small, axis)
        small = replace(small, **{axis: min(getattr(layout, axis), max(size, _WANTED * size // small.ranks))})
    return [small]


def _smallest(layout: Layout) -> Layout:
    replicas, shards = min(2, layout.replicas), min(2, layout.data_ranks // layout.replicas)
    depth = min(2, layout.tensor_depth)
    tensor = {"1d": 2, "3d": 8}.get(layout.tensor_mode, 4 * depth)
    return replace(
        layout,
        data=replicas * shards,
        replicas=replicas,
        tensor=tensor if tensor <= layout.tensor else min(depth, layout.tensor),
        tensor_depth=depth,
        pipeline=min(2, layout.pipeline),
    )
