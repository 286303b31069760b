"""The engine of a check on the device, and transfers between ranks that need no shared file system.

The transfers don't use the collectives under test. `wrong_collective` tries those on known numbers.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from plait.data.packing import TokenMicroBatcher
from plait.distributed.comm import Group
from plait.distributed.mesh import CONTEXT_AXES, EXPERT_AXES
from plait.distributed.sync import all_gather_call, reporting_lost_ranks, run_on_all, run_on_rank0
from plait.engine.loss import Result
from plait.engine.optim.factories import OptimizerFactory
from plait.errors import explain_write_errors
from plait.parallel.sharding import local_tensor
from plait.plan.edits import Edits
from plait.tools.check.compare import CheckSetup, EngineUnderTest, Tensors
from plait.tools.check.images import TokenBatch
from plait.tools.check.models import TinyModel


def broadcast(value: Any) -> Any:
    """Return rank 0's value. `run_on_rank0` would take a buffer of its size for each rank, on each rank."""
    box = [value]
    with reporting_lost_ranks():
        dist.broadcast_object_list(box, src=0)
    return box[0]


def gather(value: Any) -> list[Any]:
    """Return every rank's value on rank 0, and an empty list elsewhere."""
    values: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    with reporting_lost_ranks():
        dist.gather_object(value, values, dst=0)
    return values or []


def with_own_files(tiny: TinyModel, folder: Path) -> TinyModel:
    """Copy rank 0's files of the tiny model into this rank's `folder`, and return the model with those paths."""
    first = run_on_rank0("check", lambda: folder)
    sources = folder.rglob("*") if dist.get_rank() == 0 else ()
    files = broadcast({path.relative_to(folder): path.read_bytes() for path in sources if path.is_file()})

    def write() -> None:
        with explain_write_errors("The check's tiny model", folder):
            for name, content in files.items():
                if not (path := folder / name).exists():
                    path.parent.mkdir(exist_ok=True)
                    path.write_bytes(content)

    def moved(path: Any) -> Any:
        return folder / path.relative_to(first) if isinstance(path, Path) else path

    run_on_all("check", write)
    if base := tiny.quantized:
        base = replace(base, values=moved(base.values), checkpoint=moved(base.checkpoint))
    return replace(tiny, model=moved(tiny.model), adapter=moved(tiny.adapter), quantized=base)


_AXES = {
    "data ranks": ("dp_shard",),
    "replicas": ("dp_replicate",),
    "expert ranks": EXPERT_AXES,
    "context ranks": CONTEXT_AXES,
    "tensor ranks": ("tensor",),
}


class DeviceEngineUnderTest(EngineUnderTest):
    """Its steps can be repeated from the same weights."""

    def __init__(self, setup: CheckSetup, user_edits: Edits, optimizer: OptimizerFactory) -> None:
        super().__init__(setup, user_edits, optimizer)
        self._full_batcher = self._runner.batcher
        if offload := self._model.data_parallel.offload:
            offload.is_placed = True  # `auto` would keep so small a model on the device, and nothing would be tested.

    @property
    def groups(self) -> dict[str, Group]:
        return {name: self._mesh.group(*axes) for name, axes in _AXES.items()}

    def full_step(self, batch: TokenBatch, tokens: int | None = None) -> Result:
        """Step in micro-batches of at most `tokens`. As in a run, fp16's loss scale falls until it goes through."""
        batcher = self._full_batcher
        assert isinstance(batcher, TokenMicroBatcher)
        packing = replace(batcher.packing, budget=min(batcher.packing.budget, tokens or batcher.packing.budget))
        self._runner.batcher = replace(batcher, packing=packing)
        self._runner.restore_random_state(self._runner.random_state() | {"seed": 0, "calls": {}})
        while (result := self.step(batch)).skipped and self.loss_scale > 1:
            pass
        return result

    def set_training(self, mode: bool) -> None:
        self._model.root.has_dropout = mode

    def trained_weights(self) -> Tensors:
        """Gather the trained weights on rank 0, each region from its owner."""
        trained = [spec for spec in self.table.values() if spec.trains]
        own = [
            (spec.name, shard.region, local_tensor(self._model.root, spec)[shard.local.index])
            for spec in trained
            for shard in spec.owned_by(self.rank)
        ]
        weights = {spec.name: torch.zeros(spec.shape, dtype=spec.dtype) for spec in trained if self.rank == 0}
        for regions in gather([(name, box, values.detach().to("cpu", copy=True)) for name, box, values in own]):
            for name, box, values in regions:
                weights[name][box.index] = values
        return weights


_NUMBERS = 4096


def wrong_collective(groups: Mapping[str, Group], device: torch.device) -> str | None:
    """Name a collective that goes wrong on whole numbers, whose sums are exact. `groups` are by their ranks' name."""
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
        if _AXES.get(name) in (EXPERT_AXES, CONTEXT_AXES):
            sizes = (1 + (ranks + group.rank) % 3).tolist()  # two ranks send each other as many rows, and not all alike
            peers = ranks.repeat_interleave(torch.tensor(sizes))
            received = group.all_to_all(own[peers.to(device)], sizes, sizes)
            outcomes["all-to-all"] = received, (1 + peers[:, None]) * pattern[group.rank]
        wrong += [
            f"the {kind} of the {name}" for kind, (got, right) in outcomes.items() if not torch.equal(got.cpu(), right)
        ]
    return next((found for own in all_gather_call("check", lambda: wrong) for found in own), None)
