"""The twin under the layout, as an engine whose steps can be repeated from the same weights."""

from dataclasses import replace

import torch

from plait.data.feed import TokenMicroBatcher
from plait.distributed.group import Group
from plait.engine.passes import SplitBatch, StepRunner
from plait.engine.results import Result
from plait.engine.update import MasterOptimizer
from plait.models.tree import get_tensor
from plait.plan.table import to_local
from plait.tools.check.candidate import EngineUnderTest
from plait.tools.check.on_device.sharing import gather
from plait.tools.check.reference import Tensors, TokenBatch

_AXES = {"shard": "data ranks", "replica": "replicas", "tensor": "tensor ranks"}


class DeviceEngineUnderTest(EngineUnderTest):
    @property
    def groups(self) -> dict[str, Group]:
        return {name: self._mesh.group(axis) for axis, name in _AXES.items()}

    def full_step(self, batch: TokenBatch, tokens: int | None = None) -> Result:
        """In micro-batches of at most `tokens`. As in a run, fp16's loss scale falls until the step goes through."""
        feed = self._model.feed
        assert isinstance(feed, TokenMicroBatcher)
        packing = replace(feed.packing, budget=min(feed.packing.budget, tokens or feed.packing.budget))
        self._passes = StepRunner(replace(self._model, feed=replace(feed, packing=packing)), self._mesh, seed=0)
        while (result := self.step(batch)).skipped and self.loss_scale > 1:
            pass
        return result

    def set_training(self, mode: bool) -> None:
        self._model.root.has_dropout = mode

    def stop_learning(self) -> None:
        for group in self.optimizer.param_groups if self.optimizer else ():
            group["lr"] = 0.0

    def trained_weights(self) -> Tensors:
        """On rank 0, each region from its owner."""
        trained = [entry for entry in self.table.values() if entry.trains]
        own = [
            (
                entry.name,
                region.box,
                to_local(get_tensor(self._model.root, entry.path))[region.holders[self.rank].index],
            )
            for entry in trained
            for region in entry.chunks
            if region.owner == self.rank
        ]
        weights = {entry.name: torch.zeros(entry.shape, dtype=entry.dtype) for entry in trained if self.rank == 0}
        for regions in gather([(name, box, values.detach().to("cpu", copy=True)) for name, box, values in own]):
            for name, box, values in regions:
                weights[name][box.index] = values
        return weights

    def _settle_offload(self, updater: MasterOptimizer, portion: SplitBatch) -> None:
        """Under `offload=auto` so small a twin would move to the device for good, and nothing would travel."""
