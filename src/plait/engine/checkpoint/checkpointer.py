"""Saving an engine's state and loading it, on any layout. A rank touches only its own regions."""

import logging
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import optim

from plait.distributed import background
from plait.distributed.memory import free_memory
from plait.distributed.mesh import Mesh
from plait.distributed.sync import all_gather_call, run_on_all, run_on_rank0
from plait.engine.build import ParallelModel
from plait.engine.checkpoint import folder
from plait.engine.checkpoint.state import CheckpointState, plain_copy, state_key, weight_key
from plait.engine.checkpoint.storage import SliceReader, TensorSlice, write_slices
from plait.engine.export.metadata import ExportMetadata
from plait.engine.optim import MasterOptimizer, MasterShard
from plait.engine.step import StepRunner
from plait.engine.weights import BaseWeights, check_base
from plait.errors import Refusal, list_some, writing
from plait.models.lora_layers import TOKEN_ROWS
from plait.models.structure import get_tensor
from plait.parallel.sharding import ParamSpec, Region, to_local

_OF_THIS_ENGINE = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
"""Options that say how the optimizer runs, not what it computes."""

Parameters = dict[str, dict[str, Any]]
"""By name: its group's `options`, its `whole` state, and the keys of its `sharded` state."""


def describe_optimizer(updater: MasterOptimizer, rank: int) -> tuple[Parameters, list[TensorSlice]]:
    """This rank's part. The owner of a parameter's first rectangle speaks for what is whole."""
    parameters, shards = {}, []
    for group, pieces in _groups(updater):
        options = {key: value for key, value in group.items() if key not in _OF_THIS_ENGINE}
        for piece in pieces:
            assert updater.optimizer is not None
            entry, state = piece.entry, updater.optimizer.state.get(piece.value, {})
            sharded = [key for key, value in state.items() if entry.shape and _has_shape(value, piece.value.shape)]
            owned = [(each.region, each.holders[rank]) for each in entry.chunks if each.owner == rank]
            shards += [shard for key in sharded for shard in _shards(piece, key, state[key], owned)]
            if entry.chunks[0].owner == rank:
                whole = {key: value for key, value in state.items() if key not in sharded}
                parameters[entry.name] = {"options": options, "whole": whole, "sharded": sharded}
    return parameters, shards


def check_optimizer(updater: MasterOptimizer, training: dict[str, Any]) -> None:
    if updater.optimizer is not None and (kind := type(updater.optimizer).__name__) != training["optimizer"]:
        raise Refusal(
            f"The checkpoint has the state of {training['optimizer']}, but this engine's optimizer is {kind}. "
            "Use the same, or start from the weights alone: `plait export` makes a model of them."
        )
    for _, pieces in _groups(updater):
        saved = {repr(options): name for name, options in _options(pieces, training["parameters"]).items()}
        if len(saved) > 1:
            one, other, *_ = saved.values()
            raise Refusal(
                f"{one} and {other} share a parameter group, but have different settings in the checkpoint. "
                "Group the parameters as they were."
            )


def restore_optimizer(
    updater: MasterOptimizer, parameters: Parameters, updates: int, stored: SliceReader, rank: int
) -> None:
    if (optimizer := updater.optimizer) is not None:
        if updater.updates:  # otherwise it has only what it starts with, as Adagrad does
            optimizer.state.clear()
        _load_state(optimizer, updater, parameters, stored, rank)
    options = [next(iter(_options(pieces, parameters).values()), {}) for _, pieces in _groups(updater)]
    updater.move_to(updates, options)


def _load_state(
    optimizer: optim.Optimizer, updater: MasterOptimizer, parameters: Parameters, stored: SliceReader, rank: int
) -> None:
    loaded = optimizer.state_dict()
    for number, piece in enumerate(piece for _, pieces in _groups(updater) for piece in pieces):
        if saved := parameters.get(piece.entry.name):
            loaded["state"][number] = state = dict(saved["whole"])
            held = [(each.region, each.local) for each in piece.entry.shards_of(rank)]
            for key in saved["sharded"]:
                state[key] = torch.zeros_like(
                    piece.value, dtype=stored.meta_tensor(state_key(piece.entry.name, key)).dtype
                )
                stored.read_into(_shards(piece, key, state[key], held))
    optimizer.load_state_dict(loaded)


def _groups(updater: MasterOptimizer) -> list[tuple[dict[str, Any], list[MasterShard]]]:
    pieces = {piece.value: piece for piece in updater.shards}
    groups = updater.optimizer.param_groups if updater.optimizer else []
    return [(group, [pieces[value] for value in group["params"]]) for group in groups]


def _options(pieces: list[MasterShard], parameters: Parameters) -> dict[str, dict[str, Any]]:
    return {name: parameters[name]["options"] for piece in pieces if (name := piece.entry.name) in parameters}


def _has_shape(value: Any, shape: torch.Size) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == shape


def _shards(
    piece: MasterShard, key: str, values: torch.Tensor, regions: list[tuple[Region, Region]]
) -> Iterator[TensorSlice]:
    """`regions` are in the logical tensor and in the rank's own, of which the piece may be a part."""
    for box, own in regions:
        within = own.translate(piece.box, Region.whole(values.shape))
        yield TensorSlice(state_key(piece.entry.name, key), piece.entry.shape, box, values[within.index])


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
            shards += [self._weight(entry, own.region, own.holders[rank]) for own in entry.chunks if own.owner == rank]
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
            if (shape := stored.meta_tensor(weight_key(entry.name)).shape) != entry.shape:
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
        stored.read_into(
            self._weight(entry, own.region, own.local) for entry in entries for own in entry.shards_of(rank)
        )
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
