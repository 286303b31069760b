"""Saving an engine's state and loading it, on any layout. A rank touches only its own regions."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from plait.distributed import background
from plait.distributed.collectives import all_gather_call, run_on_all, run_on_rank0
from plait.distributed.memory import free_memory
from plait.distributed.mesh import Mesh
from plait.engine.base import BaseWeights, check_base
from plait.engine.build import ParallelModel
from plait.engine.checkpoint import folder
from plait.engine.checkpoint.contents import CheckpointState, plain_copy, weight_key
from plait.engine.checkpoint.optimizer import Parameters, check_optimizer, describe_optimizer, restore_optimizer
from plait.engine.checkpoint.shards import SliceReader, TensorSlice, write_slices
from plait.engine.export.description import ExportMetadata
from plait.engine.passes import StepRunner
from plait.engine.update import MasterOptimizer
from plait.errors import Refusal, list_some, writing
from plait.models.token_rows import TOKEN_ROWS
from plait.models.tree import get_tensor
from plait.plan.box import Region
from plait.plan.table import ParamSpec, to_local

log = logging.getLogger("plait")

_FREE_SHARE = 0.9
"""Of the host's free memory, for the copy that a save in the background writes."""
_ONLY_THE_SAME = "A checkpoint loads only into the same model, with the same heads, LoRA and replacements."


@dataclass(frozen=True)
class _Snapshot:
    """One rank's part of a checkpoint."""

    contents: CheckpointState
    optimizer: str | None
    parameters: Parameters
    shards: list[TensorSlice]

    def can_be_copied(self) -> bool:
        """With offload, the state itself may take most of the host's memory."""
        return sum(shard.values.nbytes for shard in self.shards) <= _FREE_SHARE * free_memory(torch.device("cpu"))

    def copy_to_host(self) -> None:
        self.shards[:] = [shard._replace(values=shard.values.to("cpu", copy=True)) for shard in self.shards]


@dataclass(frozen=True)
class Checkpointer:
    built: ParallelModel
    mesh: Mesh
    passes: StepRunner
    updater: MasterOptimizer | None
    describe: Callable[[], ExportMetadata]
    base: BaseWeights

    def save(self, path: Path, extra: Any, is_waited_for: bool) -> background.BackgroundTask:
        background.finish()
        with writing("The checkpoint", path):
            _agree_on("save", path)
            snapshot = run_on_all("save", lambda: self._snapshot(extra))
            if copies := all(all_gather_call("save", lambda: not is_waited_for and snapshot.can_be_copied())):
                run_on_all("save", snapshot.copy_to_host)
            staging = all_gather_call("save", lambda: folder.begin(path) if self.mesh.rank == 0 else path)[0]
        task = background.start(lambda group: self._write(snapshot, staging, path, group))
        if not copies:
            if not is_waited_for:
                log.info("The host has no room for a copy of the state, so training waits for this checkpoint.")
            task.wait()
        return task

    def load(self, path: Path) -> Any:
        background.finish()
        _agree_on("load", path)
        path = run_on_rank0("load", lambda: folder.locate(path))
        run_on_all("load", lambda: folder.verify(path, self.mesh.rank, self.mesh.size))
        contents, stored = run_on_all("load", lambda: self._open(path))
        run_on_all("load", lambda: self._restore(contents, stored))
        return contents.extra

    @property
    def _entries(self) -> list[ParamSpec]:
        return [entry for entry in self.built.table.values() if entry.saved and entry.name not in self.base.names]

    def _weight(self, entry: ParamSpec, box: Region, own: Region) -> TensorSlice:
        return TensorSlice(
            weight_key(entry.name), entry.shape, box, to_local(get_tensor(self.built.root, entry.path))[own.index]
        )

    def _snapshot(self, extra: Any) -> _Snapshot:
        rank, updater = self.mesh.rank, self.updater
        parameters, shards = describe_optimizer(updater, rank) if updater else ({}, [])
        for entry in self._entries:
            shards += [self._weight(entry, own.box, own.holders[rank]) for own in entry.chunks if own.owner == rank]
            if not entry.chunks and rank == 0:
                empty = torch.empty(entry.shape, dtype=entry.dtype)
                shards.append(TensorSlice(weight_key(entry.name), entry.shape, Region.whole(entry.shape), empty))
        training = {"updates": updater.updates, "loss_scale": updater.loss_scale.state()} if updater else None
        names = [entry.name for entry in self._entries]
        contents = CheckpointState(
            names, {}, {}, self.passes.random_state(), training, plain_copy("`extra`", extra), self.base.digest
        )
        kind = type(updater.optimizer).__name__ if updater and updater.optimizer else None
        return _Snapshot(contents, kind, plain_copy("The optimizer's state", parameters), shards)

    def _write(self, snapshot: _Snapshot, staging: Path, path: Path, group: dist.ProcessGroup) -> None:
        is_first = self.mesh.rank == 0

        def finish_own(files: list[Path], optimizers: list[tuple[str | None, Parameters]]) -> folder.Digests:
            if is_first:
                description = self.describe()
                files = files + _completed(snapshot.contents, optimizers, description).write(staging, description)
            return folder.digests_of(staging, files)

        try:
            with writing("The checkpoint", path):
                optimizers = all_gather_call("save", lambda: (snapshot.optimizer, snapshot.parameters), group)
                files = write_slices(staging, snapshot.shards, group)
                snapshot.shards.clear()
                everyones = all_gather_call("save", lambda: finish_own(files, optimizers), group)
                digests = {name: digest for own in everyones for name, digest in own.items()}
                all_gather_call("save", lambda: folder.commit(staging, path, digests) if is_first else None, group)
        except Exception:
            snapshot.shards.clear()
            shutil.rmtree(staging, ignore_errors=True)
            raise

    def _open(self, path: Path) -> tuple[CheckpointState, SliceReader]:
        """Whatever is refused, is refused before a value has changed."""
        contents, stored = CheckpointState.read(path), SliceReader(path)
        saved = set(contents.weights)
        entries = self._to_load(contents)
        own = {entry.name for entry in entries}
        if missing := sorted(own - saved):
            raise Refusal(f"The checkpoint {path} lacks this engine's {list_some(missing)}. {_ONLY_THE_SAME}")
        if foreign := sorted(saved - own - self.base.names):
            raise Refusal(f"The checkpoint {path} has {list_some(foreign)}, which this engine lacks. {_ONLY_THE_SAME}")
        for entry in entries:
            if (shape := stored.blank(weight_key(entry.name)).shape) != entry.shape:
                raise Refusal(
                    f"{entry.name} has shape {list(shape)} in the checkpoint {path}, "
                    f"but {list(entry.shape)} in this engine. {_ONLY_THE_SAME}"
                )
        check_base(contents.base, self.base.digest)
        if self.updater and contents.training:
            check_optimizer(self.updater, contents.training)
        return contents, stored

    def _to_load(self, contents: CheckpointState) -> list[ParamSpec]:
        """Rows of tokens that were frozen under the checkpoint's adapters keep the values that they start with."""
        saved, has_stepped = set(contents.weights), bool(self.updater and self.updater.updates)
        return [
            entry
            for entry in self._entries
            if has_stepped or entry.name in saved or not entry.name.endswith(TOKEN_ROWS)
        ]

    def _restore(self, contents: CheckpointState, stored: SliceReader) -> None:
        rank, entries = self.mesh.rank, self._to_load(contents)
        stored.fill(self._weight(entry, own.box, own.local) for entry in entries for own in entry.shards_of(rank))
        self.passes.restore_random_state(contents.random)
        if self.updater:
            training = contents.training or {"parameters": {}, "updates": 0, "loss_scale": None}
            self.updater.loss_scale.restore(training["loss_scale"])
            restore_optimizer(self.updater, training["parameters"], training["updates"], stored, rank)


def _completed(
    contents: CheckpointState, optimizers: list[tuple[str | None, Parameters]], description: ExportMetadata
) -> CheckpointState:
    kind = next((kind for kind, _ in optimizers if kind), None)
    parameters = {name: state for _, own in optimizers for name, state in own.items()}
    training = contents.training and contents.training | {"optimizer": kind, "parameters": parameters}
    return replace(contents, dtypes=description.dtypes, repeats=description.repeats, training=training)


def _agree_on(call: str, path: Path) -> None:
    paths = all_gather_call(call, lambda: path)
    if other := next((other for other in paths if other != paths[0]), None):
        raise Refusal(
            f"One rank gave `{call}` {paths[0]}, and another {other}. All ranks share one checkpoint: pass one path."
        )
