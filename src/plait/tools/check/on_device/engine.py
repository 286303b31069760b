"""Moving large things between rank 0 and the others: with no common file system, and past the collectives on trial."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from plait.data.packing import TokenMicroBatcher
from plait.distributed.comm import Group
from plait.distributed.sync import all_gather_call, reporting_lost_ranks, run_on_all, run_on_rank0
from plait.engine.loss import Result
from plait.engine.optim import MasterOptimizer
from plait.engine.step import SplitBatch, StepRunner
from plait.errors import writing
from plait.models.structure import get_tensor
from plait.parallel.sharding import to_local
from plait.tools.check.compare import EngineUnderTest, Tensors, TokenBatch
from plait.tools.check.models import TinyModel


def broadcast(value: Any) -> Any:
    """Rank 0's. An agreement would take a buffer of its size for each rank, on each rank."""
    box = [value]
    with reporting_lost_ranks():
        dist.broadcast_object_list(box, src=0)
    return box[0]


def gather(value: Any) -> list[Any]:
    """Every rank's on rank 0, and none elsewhere."""
    values: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    with reporting_lost_ranks():
        dist.gather_object(value, values, dst=0)
    return values or []


def with_own_files(toy: TinyModel, folder: Path) -> TinyModel:
    """`toy` is as rank 0 has it, in its own `folder`."""
    first = run_on_rank0("check", lambda: folder)
    sources = folder.rglob("*") if dist.get_rank() == 0 else ()
    files = broadcast({path.relative_to(folder): path.read_bytes() for path in sources if path.is_file()})

    def write() -> None:
        with writing("The check's twin", folder):
            for name, content in files.items():
                if not (path := folder / name).exists():
                    path.parent.mkdir(exist_ok=True)
                    path.write_bytes(content)

    def moved(path: Any) -> Any:
        return folder / path.relative_to(first) if isinstance(path, Path) else path

    run_on_all("check", write)
    return replace(toy, model=moved(toy.model), adapter=moved(toy.adapter))


_AXES = {"dp_shard": "data ranks", "dp_replicate": "replicas", "tensor": "tensor ranks"}


class DeviceEngineUnderTest(EngineUnderTest):
    @property
    def groups(self) -> dict[str, Group]:
        return {name: self._mesh.group(axis) for axis, name in _AXES.items()}

    def full_step(self, batch: TokenBatch, tokens: int | None = None) -> Result:
        """In micro-batches of at most `tokens`. As in a run, fp16's loss scale falls until the step goes through."""
        feed = self._model.batcher
        assert isinstance(feed, TokenMicroBatcher)
        packing = replace(feed.packing, budget=min(feed.packing.budget, tokens or feed.packing.budget))
        self._passes = StepRunner(replace(self._model, batcher=replace(feed, packing=packing)), self._mesh, seed=0)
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
                region.region,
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


_NUMBERS = 4096


def wrong_collective(groups: Mapping[str, Group], device: torch.device) -> str | None:
    """`groups` are by what their ranks are called. The numbers are whole, so their sums are exact."""
    wrong = []
    for name, group in groups.items():
        ranks = torch.arange(group.size)
        pattern = (1 + (ranks[:, None] + torch.arange(_NUMBERS)) % 7).float()
        own, total = ((1 + group.rank) * pattern).to(device), (1 + ranks).sum() * pattern
        outcomes = {
            "all-reduce": (group.all_reduce(own), total),
            "reduce-scatter": (group.reduce_scatter(own), total[group.rank]),
            "all-gather": (group.all_gather(own[0]), (1 + ranks[:, None]) * pattern[0]),
        }
        wrong += [
            f"the {kind} of the {name}" for kind, (got, right) in outcomes.items() if not torch.equal(got.cpu(), right)
        ]
    return next((found for own in all_gather_call("check", lambda: wrong) for found in own), None)
