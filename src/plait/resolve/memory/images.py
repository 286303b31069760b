"""The bytes that the images of the largest micro-batch cost a rank."""

from math import ceil
from typing import NamedTuple

from plait.config.layout import Layout
from plait.data.images.loading import BYTES_AHEAD
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import MicroBatchStats


class ImageBytes(NamedTuple):
    sent: float = 0
    """The features that every stage holds until its backward, if the decoder's layers read some."""
    inputs: float = 0
    """The pixels and features, which live until the first stage's forward ends."""
    forward: float = 0
    """The most that is held during the tower's calls, beyond what they save."""
    saved: float = 0
    later_calls: float = 0
    """The part of `saved` that is left once backward has gone through one call."""
    backward: float = 0
    """What one of the tower's blocks holds in backward, beyond `saved`."""
    prefetched: float = 0
    """The pixels that a recipe's loader holds on the host, for this step and the next."""

    @classmethod
    def of(cls, stats: ModelStats, layout: Layout, micro: MicroBatchStats, has_tower: bool) -> "ImageBytes":
        if not (tokens := micro.max_image_tokens) or not (tower := stats.tower):
            return cls()
        sent = tokens * tower.feature_bytes / layout.context if tower.deep_bytes and layout.pipeline > 1 else 0
        if not has_tower:
            return cls(sent)
        call = min(tokens, max(tower.shared_tokens, micro.row_image_tokens))
        loaded = tokens * tower.loaded_bytes * (stats.device == "cpu")
        waiting = (tokens - call) * (tower.pixel_bytes + tower.returned_bytes)
        recomputed = ceil((layout.recompute or 0) * tower.blocks) / max(1, tower.blocks)
        of_a_block = 0 if recomputed else tower.block_bytes / max(1, tower.blocks)
        ahead = min(BYTES_AHEAD, 2 * micro.number * micro.image_tokens * tower.loaded_bytes)
        return cls(
            sent,
            inputs=loaded + tokens * (tower.pixel_bytes + tower.feature_bytes),
            forward=loaded + waiting + call * (tower.call_bytes - of_a_block),
            saved=tokens * tower.saved(recomputed),
            later_calls=(tokens - call) * tower.saved(recomputed),
            backward=tokens * tower.feature_bytes + call * (tower.backward_bytes - of_a_block),
            prefetched=max(ahead, micro.row_image_tokens * tower.loaded_bytes),
        )
