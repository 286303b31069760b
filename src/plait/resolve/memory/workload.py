"""What a run asks of its model: the rows of a step, and the micro-batches that a layout makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, sqrt
from statistics import fmean, pstdev
from typing import NamedTuple

from plait.config.layout import Layout, tensor_mesh_shape

_UNLUCKY = 2
"""Standard deviations by which a rank's tokens lie above their mean in the fullest step."""


@dataclass(frozen=True)
class BatchStats:
    """Those of one step, over all ranks."""

    count: int
    longest: int
    mean: float
    deviation: float = 0.0
    targets: float = 1.0
    """As a share of the tokens."""
    together: int = 1
    """So many always share a micro-batch, as the two of a pair do."""

    @classmethod
    def like(cls, lengths: Sequence[int], count: int, targets: float = 1.0, together: int = 1) -> "BatchStats":
        return cls(count, max(lengths), fmean(lengths), pstdev(lengths), targets, together)


@dataclass(frozen=True)
class Workload:
    rows: BatchStats | None = None
    """An engine of a user's script doesn't know them before its first step."""
    longest_row: int = 0
    """That all the data has or may have, where `rows` are from a sample."""
    trains: bool = True
    num_optim_states: int = 2
    """Tensors of a parameter's size that the optimizer keeps. It doesn't exist yet, so by default those of Adam."""
    has_reference: bool = False
    """Whether a frozen copy of the model lies on the same ranks."""
    reads_logits: bool = True
    has_dropout: bool = True
    is_pretrained: bool = False
    tokenizer_size: int = 0

    def at_worst(self, rows: BatchStats) -> BatchStats:
        return replace(rows, longest=max(rows.longest, self.longest_row))


class MicroBatchStats(NamedTuple):
    """Those of the busiest data rank. Tokens are those of one rank, which on a grid has only some lanes."""

    number: int
    tokens: float
    """In a typical one, filler included."""
    most_tokens: float
    length: float
    """Of the rows that attention sees in the fullest."""
    targets: float = 1.0
    attended: float = 0
    """The length of a typical token's row."""


def num_batch_shards(layout: Layout) -> int:
    depth, side, _ = tensor_mesh_shape(layout) or (1, 1, 1)
    return depth * side


def estimate_micro_batches(rows: BatchStats, layout: Layout, is_packed: bool = True) -> MicroBatchStats:
    """As `data/packing.py` makes them. Unless `is_packed`, each row has a forward pass to itself."""
    lanes, budget = num_batch_shards(layout), layout.micro_batch_tokens or 1
    own = rows.together * ceil(rows.count / rows.together / layout.data_ranks)
    fewest = rows.together * ceil(lanes / rows.together) if is_packed else rows.together
    of_rows = rows.longest, rows.targets, rows.mean + rows.deviation**2 / rows.mean
    if not is_packed or not rows.deviation:
        each = min(own, max(fewest, budget // rows.longest // fewest * fewest) if is_packed else fewest)
        number, deepest = ceil(own / each), ceil(each / lanes)
        mean_depth = ((number - 1) * deepest + ceil((own - (number - 1) * each) / lanes)) / number
        return MicroBatchStats(number, mean_depth * rows.mean, deepest * rows.longest, *of_rows)
    # Dealing evens the ranks out, but only a rank that has several rows.
    typical = max(own * rows.mean, rows.mean + rows.deviation * (rows.count > 1))
    fullest = min(own * rows.longest, max(rows.longest, own * rows.mean + _UNLUCKY * sqrt(own) * rows.deviation))
    number = max(1, min(ceil(own / fewest), ceil(typical / budget)))
    tokens = max(typical / number / lanes, min(rows.longest, rows.mean + rows.deviation) * (lanes > 1))
    most = max(min(budget, fullest) / lanes, rows.longest * ceil(rows.together / lanes))
    return MicroBatchStats(number, tokens, most, *of_rows)
