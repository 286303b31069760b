"""The bytes that each parameter costs a rank, and where they lie."""

from dataclasses import dataclass

from plait.engine.estimate.anatomy import ModelStats
from plait.engine.estimate.counts import Counts
from plait.layout import Layout


def releases_freed_memory(layout: Layout, device: str) -> bool:
    """Whether freed tensors go back to the system. Whoever sets both of these trades time for memory."""
    return device == "cpu" and layout.zero == 3 and bool(layout.recompute)


@dataclass(frozen=True)
class StateBytes:
    """`parallel/data.py` and `parallel/offload/` in numbers."""

    size: int
    """Of a number in the computation."""
    master: int
    frozen: int
    moments: int
    zero: int
    shards: int
    offload: str
    has_fsdp: bool
    is_direct: bool
    """Whether gloo moves tensors as they lie, without FSDP's buffers."""

    @classmethod
    def of(cls, anatomy: ModelStats, layout: Layout, rounds_frozen: bool) -> "StateBytes":
        size, zero = anatomy.dtype.itemsize, layout.zero or 0
        master, shards = max(4, size), layout.data_ranks // layout.replicas if zero else 1
        has_fsdp = layout.data_ranks > 1 or size < master or layout.offload != "none"
        frozen, is_direct = size if rounds_frozen else master, anatomy.device == "cpu" and shards > 1
        return cls(size, master, frozen, anatomy.demand.moments, zero, shards, layout.offload, has_fsdp, is_direct)

    @property
    def is_streamed(self) -> bool:
        return self.offload in ("parameters", "auto")

    @property
    def reshards_blocks(self) -> bool:
        return self.zero == 3 or self.is_streamed

    @property
    def sums_whole(self) -> bool:
        """Whether gradients add up unsharded, and are reduced only after the last micro-batch."""
        return self.zero < 2 or not self.has_fsdp

    @property
    def _leaves_frozen_whole(self) -> bool:
        return self.frozen == self.size and not self.is_streamed and (self.zero < 3 or self.shards == 1)

    def shard(self, counts: Counts) -> float:
        """This rank's part of what trains: of the master weights, of their gradients, or of one moment."""
        return self.master * counts.trained / self.shards

    def frozen_shard(self, counts: Counts) -> float:
        return self.frozen * counts.frozen / (1 if self._leaves_frozen_whole else self.shards)

    def gathered(self, counts: Counts) -> float:
        return self.has_fsdp * self.size * (counts.trained + (0 if self._leaves_frozen_whole else counts.frozen))

    def resident(self, counts: Counts) -> float:
        """The shards of weights that stay on the device."""
        if self.offload == "none":
            return self.shard(counts) + self.frozen_shard(counts)
        if self.is_streamed:
            return 0
        return self.frozen_shard(counts) + self.reshards_blocks * self.size * counts.trained / self.shards

    def uploaded(self, counts: Counts) -> float:
        """The offloaded shards of weights, in the dtype of the computation."""
        return self.size * (counts.trained + self.is_streamed * counts.frozen) / self.shards

    def on_host(self, counts: Counts) -> float:
        if self.offload == "none":
            return 0
        narrowed = counts.trained * (self.master > self.size) + self.is_streamed * counts.frozen * (
            self.frozen > self.size
        )
        masters = (2 + self.moments) * self.shard(counts) + self.is_streamed * self.frozen_shard(counts)
        return masters + self.size * narrowed / self.shards

    def reducing(self, counts: Counts) -> float:
        """The buffers of one unit's reduction: a copy of its gradients, and this rank's part of their sum."""
        whole, shard = self.master * counts.trained, self.shard(counts)
        copies = shard * ((self.shards > 2) + 2 * (self.size < self.master)) if self.is_direct else whole
        return self.has_fsdp * (copies + shard)
