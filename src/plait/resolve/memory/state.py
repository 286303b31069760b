"""The bytes that weights, gradients and optimizer state cost a rank under ZeRO, offload and expert parallel."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, wraps
from math import ceil, prod
from operator import attrgetter
from typing import Any, Concatenate, ParamSpec

from plait.config.layout import Layout
from plait.parallel.sharding import fsdp_dim
from plait.resolve.memory.counts import WEIGHT_FIELDS, Counts, TPShape
from plait.resolve.memory.stats import ModelStats

P = ParamSpec("P")

_weights_of = attrgetter(*WEIGHT_FIELDS, *WEIGHT_FIELDS.values())


def _summed_over_parts(
    count: Callable[Concatenate["StateBytes", Counts, P], float],
) -> Callable[Concatenate["StateBytes", Counts, P], float]:
    """Count a mixture's experts apart from its other parameters. A search asks for the same sums again and again."""

    @wraps(count)
    def total(state: "StateBytes", counts: Counts, /, *args: P.args, **kwargs: P.kwargs) -> float:
        if state.experts is None:
            return count(state, counts, *args, **kwargs)
        if (known := state.sums.get(key := (count, _weights_of(counts), args, *kwargs.items()))) is None:
            known = state.sums[key] = sum(count(own, part, *args, **kwargs) for own, part in state.parts(counts))
        return known

    return total


@dataclass(frozen=True)
class StateBytes:
    """How a layout keeps a model's parameters."""

    size: int
    """The bytes of a value in the compute dtype. The next two fields are those of master and frozen weights."""
    master: int
    frozen: int
    zero: int
    offload: str
    is_cpu: bool
    holders: int
    """The data and context ranks that compute with the same parameters. They form `holders / shards` replicas."""
    shards: int
    padding: float = 1
    """FSDP gives all shards equally many experts, which makes a stack larger by this factor."""
    shards_rows: bool = False
    """Whether it avoids that by sharding each expert's rows, which it must then rearrange in a copy."""
    experts: "StateBytes | None" = None
    """How the experts are kept, if that differs."""
    sums: dict[Any, float] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def of(cls, stats: ModelStats, layout: Layout, rounds_frozen: bool) -> "StateBytes":
        size, zero, holders = stats.dtype.itemsize, layout.zero or 0, layout.data_ranks * layout.context
        master, shards = max(4, size), layout.shard_ranks if zero else 1
        sizes = size, master, size if rounds_frozen else master
        state = cls(*sizes, zero, layout.offload, stats.device == "cpu", holders, shards)
        if stats.mixture is None or not (stacks := stats.expert_stacks(TPShape.of(layout))):
            return state
        return _with_experts(state, stats.mixture.experts, layout.expert, stacks)

    def parts(self, counts: Counts) -> list[tuple["StateBytes", Counts]]:
        """Divide parameters into those that are kept in this way, and the experts."""
        if self.experts is None or not any(counts.experts):
            return [(self, counts)]
        return [(self, counts.others), (self.experts, counts.experts)]

    @property
    def has_fsdp(self) -> bool:
        return self.holders > 1 or self.size < self.master or self.offload != "none"

    @property
    def has_reduction(self) -> bool:
        return self.holders > 1 or self.offload != "none"

    @property
    def is_unbuffered(self) -> bool:
        """Whether gloo moves tensors as they lie, without FSDP's buffers."""
        return self.is_cpu and self.shards > 1

    @property
    def is_streamed(self) -> bool:
        return self.offload in ("parameters", "auto")

    @property
    def reshards_blocks(self) -> bool:
        return self.zero == 3 or self.is_streamed

    @property
    def keeps_gathered(self) -> bool:
        """Whether the master shards lie inside the gathered weights, which are then never freed."""
        is_plain = self.zero < 3 and self.offload == "none" and not self.shards_rows
        return self.is_cpu and self.size == self.master and is_plain

    @property
    def accumulates_unsharded(self) -> bool:
        """Whether gradients add up unsharded, and are reduced only after the last micro-batch."""
        return self.zero < 2 or not self.has_fsdp

    @property
    def _leaves_frozen_whole(self) -> bool:
        return self.frozen == self.size and not self.is_streamed and (self.zero < 3 or self.shards == 1)

    def _sharded(self, numel: float) -> float:
        return numel * self.padding / self.shards

    def _frozen_as_sent(self, counts: Counts) -> float:
        """Quantized weights are all-gathered and uploaded as they are packed."""
        return self.size * counts.frozen + counts.packed_bytes

    def adds_in_place(self, has_grads: bool) -> bool:
        """In master precision, autograd adds a gradient to an earlier pass's at once."""
        return has_grads and self.accumulates_unsharded and self.size == self.master

    @_summed_over_parts
    def shard(self, counts: Counts) -> float:
        """This rank's shard of the master weights. Their gradients are as large."""
        return self.master * self._sharded(counts.trained)

    @_summed_over_parts
    def optimizer_state(self, counts: Counts) -> float:
        return self._sharded(counts.state_bytes)

    @_summed_over_parts
    def frozen_shard(self, counts: Counts) -> float:
        whole = self.frozen * counts.frozen + counts.packed_bytes
        return whole if self._leaves_frozen_whole else self._sharded(whole)

    @_summed_over_parts
    def gathered(self, counts: Counts) -> float:
        frozen = 0 if self._leaves_frozen_whole else self._frozen_as_sent(counts)
        return self.has_fsdp * self.padding * (self.size * counts.trained + frozen)

    @_summed_over_parts
    def gathered_copy(self, counts: Counts) -> float:
        """What gathering adds to the resident weights."""
        return 0 if self.keeps_gathered else self.gathered(counts)

    @_summed_over_parts
    def resident(self, counts: Counts) -> float:
        """The shards of weights that stay on the device."""
        if self.offload == "none":
            return self.shard(counts) * (self.shards if self.keeps_gathered else 1) + self.frozen_shard(counts)
        if self.is_streamed:
            return 0
        return self.frozen_shard(counts) + self.reshards_blocks * self.size * self._sharded(counts.trained)

    @_summed_over_parts
    def uploaded(self, counts: Counts) -> float:
        """The offloaded shards of weights, in the dtype of the computation."""
        return self._sharded(self.size * counts.trained + self.is_streamed * self._frozen_as_sent(counts))

    @_summed_over_parts
    def on_host(self, counts: Counts) -> float:
        if self.offload == "none":
            return 0
        narrowed = counts.trained * (self.master > self.size) + self.is_streamed * counts.frozen * (
            self.frozen > self.size
        )
        masters = 2 * self.shard(counts) + self.optimizer_state(counts) + self.is_streamed * self.frozen_shard(counts)
        return masters + self.size * self._sharded(narrowed)

    @_summed_over_parts
    def grad_sums(self, counts: Counts) -> float:
        """The gradients to which each micro-batch adds its own."""
        return self.master * counts.trained if self.accumulates_unsharded else self.shard(counts)

    @_summed_over_parts
    def grads_kept(self, counts: Counts, is_last: bool) -> float:
        """The gradients that stay on the device after a backward pass."""
        if self.accumulates_unsharded and not (is_last and self.has_fsdp):
            return self.master * counts.trained
        return (self.offload == "none") * self.shard(counts)

    @_summed_over_parts
    def reducing(self, counts: Counts) -> float:
        """The buffers of one unit's reduction: a copy of its gradients, and this rank's shard of their sum."""
        shard = self.shard(counts)
        copies = (self.shards > 2) + 2 * (self.size < self.master) if self.is_unbuffered else self.shards
        return self.has_reduction * (copies + 1) * shard


@lru_cache(2**10)
def _with_experts(state: StateBytes, experts: int, ranks: int, stacks: tuple[tuple[int, ...], ...]) -> StateBytes:
    """The experts are sharded over the ranks that expert parallel leaves."""
    shards, held = max(1, state.shards // ranks), ceil(experts / ranks)
    whole = [
        shape for shape in stacks if not fsdp_dim([(each, *shape[1:]) for each in (experts // ranks, held)], shards)
    ]
    padding = 1 + (ceil(held / shards) * shards / held - 1) * sum(map(prod, whole)) / sum(map(prod, stacks))
    own = replace(
        state, holders=state.holders // ranks, shards=shards, padding=padding, shards_rows=len(whole) < len(stacks)
    )
    return state if own == state else replace(state, experts=own)
