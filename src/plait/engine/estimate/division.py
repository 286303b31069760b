"""How tensor ranks divide a model's weights, and the values that flow through them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn

from plait.layout import Layout, tensor_mesh_shape
from plait.parallel.tensor.guesses import infer_tp_regions
from plait.plan.edits import Edits
from plait.plan.plan import of_kind
from plait.plan.split import Split

TensorSplits = Mapping[str, Split]
"""By the name of the tensor."""


def splits_in(edits: Edits) -> TensorSplits:
    return {f"{module}.{split.tensor}": split for module, split in of_kind(edits, Split)}


def guessed_splits(model: Any) -> TensorSplits:
    """Those that the probe will try first."""
    kinds = [] if isinstance(model, nn.Sequential) else infer_tp_regions(model)
    return splits_in([edit for guesses in kinds for part in guesses[0] for edit in part.edits])


@dataclass(frozen=True)
class TPShape:
    inner: int = 1
    """The ranks over which heads, inner widths and the vocabulary are dealt out."""
    outer: int = 1
    """Those that divide the hidden features, as only a grid does."""
    depth: int = 1
    is_cube: bool = False
    stretches: int = 1
    """Those that divide the tokens outside the split parts."""

    @classmethod
    def of(cls, layout: Layout) -> "TPShape":
        if shape := tensor_mesh_shape(layout):
            return cls(shape[1], shape[2], shape[0], layout.tensor_mode == "3d")
        return cls(layout.tensor, stretches=layout.tensor if layout.sequence_parallel else 1)

    @property
    def is_grid(self) -> bool:
        return self.outer > 1

    def dealt(self, split: Split | None, size: int) -> int:
        """What the fullest rank gets of a dimension."""
        return size if split is None or self.inner == 1 else _fullest(split, size, self.inner)

    def held(self, split: Split | None, shape: tuple[int, ...], numel: int) -> float:
        """What the fullest rank stores of a tensor."""
        if split is None or not numel or split.dim >= len(shape):
            return numel / self.outer
        others = self.outer * (self.depth if self.is_cube else 1) if len(shape) > 1 else 1
        return numel * self.dealt(split, shape[split.dim]) / shape[split.dim] / others


@cache
def _fullest(split: Split, size: int, ranks: int) -> int:
    deal = split.deal(size, ranks)
    return max(sum(map(len, deal.spans(rank))) for rank in range(ranks))
