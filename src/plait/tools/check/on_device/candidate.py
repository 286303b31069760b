"""The twin under the layout, as an engine whose steps can be repeated from the same weights."""

from dataclasses import replace

import torch

from plait.data.feed import TokenFeed
from plait.distributed.group import Group
from plait.engine.passes import Passes, Portion
from plait.engine.results import Result
from plait.engine.update import Updater
from plait.models.tree import tensor_at
from plait.plan.table import local
from plait.tools.check.candidate import Candidate
from plait.tools.check.on_device.sharing import gather
from plait.tools.check.reference import Rows, Tensors

_AXES = {"shard": "data ranks", "replica": "replicas", "tensor": "tensor ranks"}


class DeviceCandidate(Candidate):
    @property
    def groups(self) -> dict[str, Group]:
        return {name: self._mesh.group(axis) for axis, name in _AXES.items()}

    def full_step(self, batch: Rows, tokens: int | None = None) -> Result:
        """In micro-batches of at most `tokens`. As in a run, fp16's loss scale falls until the step goes through."""
        feed = self._built.feed
        assert isinstance(feed, TokenFeed)
        packing = replace(feed.packing, budget=min(feed.packing.budget, tokens or feed.packing.budget))
        self._passes = Passes(replace(self._built, feed=replace(feed, packing=packing)), self._mesh, seed=0)
        while (result := self.step(batch)).skipped and self.loss_scale > 1:
            pass
        return result

    def set_training(self, mode: bool) -> None:
        self._built.root.has_dropout = mode

    def stop_learning(self) -> None:
        for group in self.optimizer.param_groups if self.optimizer else ():
            group["lr"] = 0.0

    def trained_weights(self) -> Tensors:
        """On rank 0, each region from its owner."""
        trained = [entry for entry in self.table.values() if entry.trains]
        own = [
            (entry.name, region.box, local(tensor_at(self._built.root, entry.path))[region.holders[self.rank].index])
            for entry in trained
            for region in entry.rectangles
            if region.owner == self.rank
        ]
        weights = {entry.name: torch.zeros(entry.shape, dtype=entry.dtype) for entry in trained if self.rank == 0}
        for regions in gather([(name, box, values.detach().to("cpu", copy=True)) for name, box, values in own]):
            for name, box, values in regions:
                weights[name][box.index] = values
        return weights

    def _settle_offload(self, updater: Updater, portion: Portion) -> None:
        """Under `offload=auto` so small a twin would move to the device for good, and nothing would travel."""
