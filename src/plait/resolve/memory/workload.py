"""A workload is what a run asks of its model: the rows of a step, and the micro-batches that a layout makes of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, sqrt
from statistics import fmean, pstdev
from typing import TYPE_CHECKING, Any, NamedTuple

from plait.config.layout import Layout, tensor_mesh_shape
from plait.config.optimizers import OPTIMIZERS, OptimizerSpec, ParamInfo

if TYPE_CHECKING:
    from torch import Tensor

    from plait.config.recipe import OptimizerSection

_UNLUCKY = 2
"""In the largest step, a rank's tokens are taken to lie this many standard deviations above their mean."""


class ImageStats(NamedTuple):
    """The image tokens of a row, over all rows, whether or not they have an image."""

    most: int = 0
    mean: float = 0
    deviation: float = 0
    densest: float = 0
    """The largest fraction of a row's tokens."""

    @classmethod
    def like(cls, image_tokens: Sequence[int], lengths: Sequence[int]) -> "ImageStats":
        densest = max(own / length for own, length in zip(image_tokens, lengths, strict=True))
        return cls(max(image_tokens), fmean(image_tokens), pstdev(image_tokens), densest)


@dataclass(frozen=True)
class BatchStats:
    """The number and lengths of the rows in one step, over all ranks."""

    count: int
    longest: int
    mean: float
    deviation: float = 0.0
    targets: float = 1.0
    """The fraction of the tokens that are targets."""
    together: int = 1
    """This many rows always share a micro-batch, as the two of a preference pair do."""
    images: ImageStats = ImageStats()  # noqa: RUF009

    @classmethod
    def like(cls, lengths: Sequence[int], count: int, targets: float = 1.0, together: int = 1) -> "BatchStats":
        return cls(count, max(lengths), fmean(lengths), pstdev(lengths), targets, together)

    def with_images_scaled(self, factor: float) -> "BatchStats":
        """Return the rows that a processor makes if it gives each image this fraction of its tokens."""
        most, mean, deviation = (factor * own for own in (self.images.most, self.images.mean, self.images.deviation))
        densest = factor * self.images.densest / (1 - (1 - factor) * self.images.densest)
        shorter = self.mean - self.images.mean + mean
        longest = max(ceil(shorter), self.longest - self.images.most + ceil(most))
        return replace(
            self,
            longest=longest,
            mean=shorter,
            deviation=self.deviation * shorter / self.mean,
            targets=min(1, self.targets * self.mean / shorter),
            images=ImageStats(ceil(most), mean, deviation, densest),
        )


@dataclass(frozen=True)
class Workload:
    """What the memory of a run depends on, besides its model and its layout."""

    rows: BatchStats | None = None
    """An engine of a user's script doesn't know them before its first step."""
    longest_row: int = 0
    """The longest row that all the data has or may have, where `rows` come from a sample."""
    trains: bool = True
    optimizer: "OptimizerSection | None" = None
    """A user's script passes a function in its place, which is taken to build Adam."""
    optimizer_spec: OptimizerSpec = OPTIMIZERS["adam"]
    has_reference: bool = False
    """Whether a frozen copy of the model lies on the same ranks."""
    reads_logits: bool = True
    has_dropout: bool = True
    is_pretrained: bool = False
    tokenizer_size: int = 0
    longest_place: str = ""
    """The file and line of `longest_row`, if all the data has been read."""
    reads_hidden: bool = False
    """Whether the loss reads `out.hidden` or a head, for which each rank gathers whole rows."""
    images: "Mapping[str, Tensor] | None" = field(default=None, compare=False, repr=False)
    """The processor's output for the known row with the most image tokens. Without it, an image is made up."""
    train_vision: bool = False
    repeats_prompts: bool = False
    """Whether several rows of a step have the same prompt, as a group's samples and the sides of a pair do."""
    teacher: Any = field(default=None, compare=False, repr=False)
    """A frozen model on the meta device, which runs on the same rows, and whose head runs inside the loss."""
    samples: BatchStats | None = None
    """The rows that are generated at each evaluation, at their full length. A prompt's rows go `together`."""

    def state_bytes(self, param: ParamInfo) -> float:
        return self.optimizer_spec.state_bytes(self.optimizer, param) if self.optimizer else 2 * param.nbytes

    @property
    def known_rows(self) -> BatchStats | None:
        """The batch with the longest row that the data is known to have."""
        return self.rows and (self.at_worst(self.rows) if self.longest_place else self.rows)

    def at_worst(self, rows: BatchStats) -> BatchStats:
        """Return the batch with the longest row that the data may have."""
        return replace(rows, longest=max(rows.longest, self.longest_row))


class MicroBatchStats(NamedTuple):
    """The micro-batches of the busiest data rank. Tokens are those that context, 2D and 3D parallel leave a rank."""

    number: int
    tokens: float
    """The tokens in a typical micro-batch, padding included."""
    max_tokens: float
    length: float
    """The length of the rows that attention sees in the largest micro-batch."""
    targets: float = 1.0
    attended: float = 0
    """The length of a typical token's row."""
    image_tokens: float = 0
    max_image_tokens: float = 0
    """Every tensor and context rank runs the tower on all of these."""
    row_image_tokens: float = 0
    """The most in one row, which the tower gets in one call."""

    def sharded(self, ranks: int) -> "MicroBatchStats":
        """Return one context rank's share. Attention still sees whole rows."""
        return self._replace(tokens=self.tokens / ranks, max_tokens=self.max_tokens / ranks)


def num_batch_shards(layout: Layout) -> int:
    """Return over how many tensor ranks the batch dimension is sharded, which is 1 in 1D tensor parallel."""
    depth, side, _ = tensor_mesh_shape(layout) or (1, 1, 1)
    return depth * side


def estimate_micro_batches(rows: BatchStats, layout: Layout, is_packed: bool = True) -> MicroBatchStats:
    """Predict the micro-batches that `data/packing.py` makes. Unless `is_packed`, each row runs alone."""
    whole = _whole_micro_batches(rows, layout, is_packed)
    if layout.share_prefixes and is_packed and not rows.deviation and layout.context == num_batch_shards(layout) == 1:
        # Without their prefixes, even rows of one length may fill the budget to its end.
        filled = min(layout.micro_batch_tokens or 1, rows.longest * ceil(rows.count / layout.data_ranks))
        whole = whole._replace(max_tokens=max(whole.max_tokens, filled))
    return (_with_images(whole, rows, layout) if rows.images.most else whole).sharded(layout.context)


def _with_images(micro: MicroBatchStats, rows: BatchStats, layout: Layout) -> MicroBatchStats:
    """The two rows of a pair have the same images, on which the tower runs once."""
    images, per_rank = rows.images, ceil(rows.count / rows.together / layout.data_ranks)
    of_rank = min(per_rank * images.most, per_rank * images.mean + _UNLUCKY * sqrt(per_rank) * images.deviation)
    most = max(images.most, min(of_rank, images.densest * micro.max_tokens / rows.together))
    return micro._replace(
        image_tokens=micro.tokens * min(1, images.mean / rows.mean) / rows.together,
        max_image_tokens=min(most, micro.max_tokens),
        row_image_tokens=min(images.most, micro.max_tokens),
    )


def _whole_micro_batches(rows: BatchStats, layout: Layout, is_packed: bool) -> MicroBatchStats:
    batch_shards, budget = num_batch_shards(layout), layout.micro_batch_tokens or 1
    per_rank = rows.together * ceil(rows.count / rows.together / layout.data_ranks)
    min_rows = rows.together * ceil(batch_shards / rows.together) if is_packed else rows.together
    lengths = rows.longest, rows.targets, rows.mean + rows.deviation**2 / rows.mean
    if not is_packed or not rows.deviation:
        each = min(per_rank, max(min_rows, budget // rows.longest // min_rows * min_rows) if is_packed else min_rows)
        number, deepest = ceil(per_rank / each), ceil(each / batch_shards)
        mean_depth = ((number - 1) * deepest + ceil((per_rank - (number - 1) * each) / batch_shards)) / number
        return MicroBatchStats(number, mean_depth * rows.mean, deepest * rows.longest, *lengths)
    # Balancing evens the ranks out, but only a rank that has several rows.
    typical = max(per_rank * rows.mean, rows.mean + rows.deviation * (rows.count > 1))
    busiest = min(
        per_rank * rows.longest, max(rows.longest, per_rank * rows.mean + _UNLUCKY * sqrt(per_rank) * rows.deviation)
    )
    number = max(1, min(ceil(per_rank / min_rows), ceil(typical / budget)))
    tokens = max(typical / number / batch_shards, min(rows.longest, rows.mean + rows.deviation) * (batch_shards > 1))
    most = max(min(budget, busiest) / batch_shards, rows.longest * ceil(rows.together / batch_shards))
    return MicroBatchStats(number, tokens, most, *lengths)
