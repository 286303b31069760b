"""The tokens that each expert gets in a step, over all ranks: their imbalance, and the routers' bias that evens it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

import torch
import torch.distributed as dist

from plait.distributed.sync import reporting_lost_ranks
from plait.errors import PlaitError
from plait.kernels.uploads import upload
from plait.models.moe import MoELayer
from plait.parallel.parallelize import ParallelModel
from plait.parallel.sharding import local_tensor
from plait.phases import phase


class ExpertLoad:
    """It is the same on every rank."""

    def __init__(self, layers: Sequence[MoELayer], counts: torch.Tensor) -> None:
        rows = {layer: row[: layer.num_experts] for layer, row in zip(layers, counts, strict=True)}
        self.tokens_per_expert = {layer: row for layer, row in rows.items() if row.any()}

    @classmethod
    @phase("waiting")
    def all_reduce(cls, layers: Sequence[MoELayer], counts: torch.Tensor) -> "ExpertLoad":
        """Add up the ranks' counts on the host. This shares no error, so call it right after a call that does."""
        if dist.get_world_size() > 1:
            with reporting_lost_ranks():
                dist.all_reduce(counts)
        return cls(layers, counts)

    @property
    def imbalance(self) -> float | None:
        """The busiest expert's tokens over the mean expert's, averaged over the layers."""
        ratios = [int(row.max()) * len(row) / int(row.sum()) for row in self.tokens_per_expert.values()]
        return fmean(ratios) if ratios else None


class RouterBias:
    """Balancing without a loss, as in DeepSeek V3: a bias on each expert's score, which bears only on the choice."""

    def __init__(self, model: ParallelModel, rank: int, names: Sequence[str], rate: float) -> None:
        self._root, self._rank, self._rate = model.root, rank, rate
        self._specs = {name: model.table[name] for name in names}
        self._initial = {name: own.clone() for name, own in self._local().items()}
        self.is_on = True
        """Whether passes see the bias as it has become, and not as it was loaded."""

    def update(self, load: ExpertLoad) -> None:
        """Raise the bias of each expert that has had fewer tokens than the mean, and lower that of those with more."""
        moved = {layer.bias: row for layer, row in load.tokens_per_expert.items() if layer.bias in self._specs}
        if not moved:
            raise PlaitError("No router's tokens could be counted. Set model.moe_router_bias_update_rate=0.")
        for name, local in self._local().items():
            if (counts := moved.get(name)) is None:
                continue
            spec = self._specs[name]
            signs = torch.zeros(spec.shape, dtype=local.dtype, device="cpu")
            # Some routers can also choose no expert. Those choices come last, and keep their bias.
            signs.view(-1)[: len(counts)] = (counts.sum() - counts * len(counts)).sign()
            for shard in spec.shards_of(self._rank):
                local[shard.local.index].add_(upload(signs[shard.region.index] * self._rate, local.device))

    @contextmanager
    def in_passes(self) -> Iterator[None]:
        """Surround passes through the model. Saves and exports lie outside, and so always get the trained bias."""
        trained = {} if self.is_on else {name: own.clone() for name, own in self._local().items()}
        try:
            if trained:
                self._set(self._initial)
            yield
        finally:
            if trained:
                self._set(trained)

    def _set(self, values: dict[str, torch.Tensor]) -> None:
        for name, local in self._local().items():
            local.copy_(values[name])

    def _local(self) -> dict[str, torch.Tensor]:
        held = (spec for spec in self._specs.values() if spec.shards_of(self._rank))
        return {spec.name: local_tensor(self._root, spec) for spec in held}
