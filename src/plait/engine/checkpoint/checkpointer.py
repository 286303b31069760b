"""Saving an engine's state and loading it, on any layout. A rank touches only its own regions."""

import json
import logging
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import optim

from plait.distributed import background
from plait.distributed.memory import free_memory
from plait.distributed.mesh import Mesh
from plait.distributed.sync import all_gather_call, run_on_all, run_on_rank0
from plait.engine.checkpoint import folder
from plait.engine.checkpoint.state import (
    MODEL_FOLDER,
    CheckpointState,
    migrate_to_wrapper,
    plain_copy,
    state_key,
    weight_key,
)
from plait.engine.checkpoint.storage import SliceReader, TensorSlice, write_slices
from plait.engine.export.metadata import ExportMetadata
from plait.engine.optim.master import MasterOptimizer, OptimizedTensor
from plait.engine.optim.state import shared_state, tensor_subclass_in
from plait.engine.step import StepRunner
from plait.engine.untrained import UntrainedTensors, read_untrained
from plait.engine.weights import BaseWeights, check_base, refuse_other_quantization
from plait.errors import Refusal, explain_write_errors, list_some
from plait.models.adapters import ADAPTER_CONFIG
from plait.models.lora_layers import LORA_WEIGHTS, base_weight_name, is_optional_lora
from plait.models.quantization.saved import SavedQuantization
from plait.models.source import WeightLoader
from plait.models.structure import dropped_modules
from plait.models.vision import is_vision
from plait.models.weights import PretrainedWeights
from plait.names import enclosing
from plait.parallel.parallelize import ParallelModel
from plait.parallel.quantize import region_to_read, write_shard
from plait.parallel.sharding import ParamSpec, Region, Shard, local_tensor

log = logging.getLogger("plait")

_FREE_SHARE = 0.9
"""The share of the host's free memory that an asynchronous save may take for its copy of the state."""
_MOVES_BIAS = "moves_router_bias"
_SAME_MODEL_HINT = "A checkpoint loads only into the same model, with the same heads, LoRA and replacements."
_LEAN_HINT = "For quantized state, a recipe has optimizer.name=adamw8bit, and an Engine takes bitsandbytes' AdamW8bit."
_UNSAVED_OPTIONS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
"""Options that say how the optimizer runs, not what it computes."""

OptimizerState = dict[str, dict[str, Any]]
"""For each parameter's name: its group's `options`, its `whole` state, and the keys of its `sharded` state.

Some optimizers also have `blockwise` keys, and `shared` state that belongs to no parameter.
"""


@dataclass(frozen=True)
class _Snapshot:
    """One rank's part of a checkpoint."""

    saved_state: CheckpointState
    optimizer: str | None
    parameters: OptimizerState
    slices: list[TensorSlice]

    def can_be_copied(self) -> bool:
        """With offload, the state itself may take most of the host's memory."""
        return sum(part.values.nbytes for part in self.slices) <= _FREE_SHARE * free_memory(torch.device("cpu"))

    def copy_to_host(self) -> None:
        self.slices[:] = [part._replace(values=part.values.to("cpu", copy=True)) for part in self.slices]


@dataclass(frozen=True)
class Checkpointer:
    """Implements `Engine.save` and `Engine.load`."""

    model: ParallelModel
    mesh: Mesh
    runner: StepRunner
    master_optimizer: MasterOptimizer | None
    get_metadata: Callable[[], ExportMetadata]
    base: BaseWeights
    untrained: UntrainedTensors

    def save(self, path: Path, extra: Any, is_waited_for: bool) -> background.BackgroundTask:
        """Take a snapshot, and write it in a background thread, which needs nothing more from the main thread."""
        background.finish()
        with explain_write_errors("The checkpoint", path):
            _check_same_path("save", path)
            snapshot = run_on_all("save", lambda: self._snapshot(extra))
            if copies := all(all_gather_call("save", lambda: not is_waited_for and snapshot.can_be_copied())):
                self.model.data_parallel.release_others_shards()
                run_on_all("save", snapshot.copy_to_host)
            staging = all_gather_call("save", lambda: folder.begin(path) if self.mesh.rank == 0 else path)[0]
        task = background.start(lambda group: self._write(snapshot, staging, path, group))
        if not copies:
            if not is_waited_for:
                log.info("The host has no room for a copy of the state, so training waits for this checkpoint.")
            task.wait()
        return task

    def load(self, path: Path) -> Any:
        """Verify the checkpoint, read the regions that this rank holds now, and return the saved `extra`."""
        background.finish()
        _check_same_path("load", path)
        path = run_on_rank0("load", lambda: folder.locate(path))
        run_on_all("load", lambda: folder.verify(path, self.mesh.rank, self.mesh.size))
        saved_state, stored, towers = run_on_all("load", lambda: self._open(path))
        run_on_all("load", lambda: self._restore(saved_state, stored, towers))
        run_on_rank0("load", lambda: self.untrained.load(path, self._read_unheld(saved_state, stored)))
        return saved_state.extra

    @property
    def source(self) -> WeightLoader:
        return self.untrained.source

    @property
    def _specs(self) -> list[ParamSpec]:
        return [spec for spec in self.model.table.values() if spec.saved and spec.name not in self.base.names]

    def _weight(self, spec: ParamSpec, own: Shard) -> TensorSlice:
        values = local_tensor(self.model.root, spec)[own.local.index]
        return TensorSlice(weight_key(spec.name), spec.shape, own.region, values.cpu() if spec.quantized else values)

    def _restore_weight(self, spec: ParamSpec, own: Shard, stored: SliceReader) -> None:
        if not spec.quantized:
            stored.read_into([self._weight(spec, own)])
            return
        # It is saved as its dequantized values, from which quantizing gives the same codes.
        region = region_to_read(spec, own)
        values = torch.empty(region.size, dtype=spec.dtype)
        stored.read_into([TensorSlice(weight_key(spec.name), spec.shape, region, values)])
        write_shard(self.model.root, spec, own, values, self.mesh.device)

    def _snapshot(self, extra: Any) -> _Snapshot:
        rank, master_optimizer = self.mesh.rank, self.master_optimizer
        parameters, slices = _optimizer_snapshot(master_optimizer) if master_optimizer else ({}, [])
        specs = [spec for spec in self._specs if spec.name not in self.source.rounded]
        for spec in specs:
            slices += [self._weight(spec, own) for own in spec.owned_by(rank)]
            if not spec.chunks and rank == 0:
                empty = torch.empty(spec.shape, dtype=spec.dtype)
                slices.append(TensorSlice(weight_key(spec.name), spec.shape, Region.whole(spec.shape), empty))
        training: dict[str, Any] | None = (
            {"updates": master_optimizer.updates, "loss_scale": master_optimizer.loss_scale.state()}
            if master_optimizer
            else None
        )
        if training and self.runner.router_bias:
            training[_MOVES_BIAS] = True
        names = [spec.name for spec in specs]
        saved_state = CheckpointState(
            names, {}, {}, self.runner.random_state(), training, plain_copy("`extra`", extra), self.base.digest
        )
        kind = type(master_optimizer.optimizer).__name__ if master_optimizer and master_optimizer.optimizer else None
        return _Snapshot(saved_state, kind, plain_copy("The optimizer's state", parameters), slices)

    def _write(self, snapshot: _Snapshot, staging: Path, path: Path, group: dist.ProcessGroup) -> None:
        is_rank0 = self.mesh.rank == 0

        def finish_own(files: list[Path], optimizers: list[tuple[str | None, OptimizerState]]) -> folder.Digests:
            if is_rank0:
                metadata = self.get_metadata()
                files = files + _merge_rank_states(snapshot.saved_state, optimizers, metadata).write(staging, metadata)
                files += self.untrained.save(staging)
            return folder.digests_of(staging, files)

        try:
            with explain_write_errors("The checkpoint", path):
                optimizers = all_gather_call("save", lambda: (snapshot.optimizer, snapshot.parameters), group)
                files = write_slices(staging, snapshot.slices, group)
                snapshot.slices.clear()
                by_rank = all_gather_call("save", lambda: finish_own(files, optimizers), group)
                digests = {name: digest for own in by_rank for name, digest in own.items()}
                all_gather_call("save", lambda: folder.commit(staging, path, digests) if is_rank0 else None, group)
        except Exception:
            snapshot.slices.clear()
            shutil.rmtree(staging, ignore_errors=True)
            raise

    def _open(self, path: Path) -> tuple[CheckpointState, SliceReader, PretrainedWeights | None]:
        """Check that the checkpoint fits this engine, so that any refusal comes before a value has changed.

        The last result has the towers that the checkpoint's own engine didn't hold.
        """
        saved_state, stored = CheckpointState.read(path), SliceReader(path)
        whole, towers = self.source.whole_model, None
        if whole is not self.source.hf_model:
            saved_state = migrate_to_wrapper(saved_state, stored, self.model.table)
            towers = PretrainedWeights(whole, read_untrained(path, []))
        saved = {name: stored.meta_tensor(weight_key(name)) for name in saved_state.weights}
        found = (towers.meta_tensors if towers else {}) | saved
        shapes = {spec.name: spec.shape for spec in self._to_load(found)}
        if missing := sorted(shapes.keys() - found):
            raise Refusal(f"The checkpoint {path} lacks this engine's {list_some(missing)}. {_SAME_MODEL_HINT}")
        unheld = [name for name in saved if name not in shapes]
        shapes |= {name: own.shape for name, own in whole.state_dict().items() if name in saved and name not in shapes}
        if foreign := sorted(name for name in unheld if name not in shapes and not self._adapts_a_tower(name)):
            raise Refusal(
                f"The checkpoint {path} has {list_some(foreign)}, which this engine lacks. {_SAME_MODEL_HINT}"
            )
        for name, own in shapes.items():
            if (shape := found[name].shape) != own:
                raise Refusal(
                    f"{name} has shape {list(shape)} in the checkpoint {path}, "
                    f"but {list(own)} in this engine. {_SAME_MODEL_HINT}"
                )
        if self.base.digest and not self.runner.router_bias and _MOVES_BIAS in (saved_state.training or ()):
            raise Refusal(
                f"The checkpoint {path} has changed the routers' bias, which this engine's adapter would lose. "
                "Give the engine the checkpoint's moe_router_bias_update_rate."
            )
        check_base(saved_state.base, self.base.digest)
        self._refuse_lost_training(path, unheld, stored)
        refuse_other_quantization(SavedQuantization.read(path / MODEL_FOLDER), self.base.quantization)
        if self.master_optimizer and saved_state.training:
            _check_optimizer(self.master_optimizer, saved_state.training)
        return saved_state, stored, towers

    def _adapts_a_tower(self, name: str) -> bool:
        model = self.source.hf_model
        return base_weight_name(name) != name and bool(
            is_vision(model, name) or enclosing(name, dropped_modules(model))
        )

    def _refuse_lost_training(self, path: Path, unheld: list[str], stored: SliceReader) -> None:
        """Beside an adapter, what this engine doesn't load must be as the base has it, since exports would lose it."""
        file = path / MODEL_FOLDER / ADAPTER_CONFIG
        whole = json.loads(file.read_bytes()).get("modules_to_save") if self.source.adapters and file.exists() else None
        for name in unheld:
            if name.endswith(LORA_WEIGHTS[1]):
                is_trained = bool(stored.read_whole(weight_key(name)).any())
            else:
                is_whole = bool(enclosing(name, whole or ()))
                is_trained = is_whole and not self.source.files_have(name, stored.read_whole(weight_key(name)))
            if is_trained:
                raise Refusal(
                    f"The checkpoint {path} has trained {name}, which this engine would lose. Give the engine the "
                    "checkpoint's lora, images and train_vision, or continue the adapter that `plait export` writes."
                )

    def _read_unheld(self, saved_state: CheckpointState, stored: SliceReader) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the saved tensors that this engine's ranks lack or hold rounded, in the dtype that they came in."""
        held = self.model.table.keys() - self.source.rounded
        for name in saved_state.weights:
            if name not in held and name in saved_state.dtypes:
                yield name, stored.read_whole(weight_key(name)).to(saved_state.dtypes[name])

    def _to_load(self, found: Collection[str]) -> list[ParamSpec]:
        """Token rows, experts' adapters and towers that the checkpoint lacks keep their first values, if they can."""
        has_stepped = bool(self.master_optimizer and self.master_optimizer.updates)

        def is_optional(spec: ParamSpec) -> bool:
            if is_vision(self.source.hf_model, spec.name):
                return not (has_stepped and spec.trains)
            return not has_stepped and is_optional_lora(self.model.root, spec.path)

        return [spec for spec in self._specs if spec.name in found or not is_optional(spec)]

    def _restore(self, saved_state: CheckpointState, stored: SliceReader, towers: PretrainedWeights | None) -> None:
        saved = set(saved_state.weights)
        for spec in self._to_load(saved.union(towers.meta_tensors if towers else ())):
            for own in spec.shards_of(self.mesh.rank):
                if towers and spec.name not in saved:
                    (values,) = towers.read(spec.name, [region_to_read(spec, own).index])
                    write_shard(self.model.root, spec, own, values, self.mesh.device)
                else:
                    self._restore_weight(spec, own, stored)
        self.runner.restore_random_state(saved_state.random)
        if self.master_optimizer:
            training = saved_state.training or {"parameters": {}, "updates": 0, "loss_scale": None}
            self.master_optimizer.loss_scale.restore(training["loss_scale"])
            _restore_optimizer(self.master_optimizer, training["parameters"], training["updates"], stored)


def _merge_rank_states(
    saved_state: CheckpointState, optimizers: list[tuple[str | None, OptimizerState]], metadata: ExportMetadata
) -> CheckpointState:
    kind = next((kind for kind, _ in optimizers if kind), None)
    parameters = {name: state for _, own in optimizers for name, state in own.items()}
    training = saved_state.training and saved_state.training | {"optimizer": kind, "parameters": parameters}
    return replace(saved_state, dtypes=metadata.dtypes, repeats=metadata.repeats, training=training)


def _check_same_path(call: str, path: Path) -> None:
    paths = all_gather_call(call, lambda: path)
    if other := next((other for other in paths if other != paths[0]), None):
        raise Refusal(
            f"One rank gave `{call}` {paths[0]}, and another {other}. All ranks share one checkpoint: pass one path."
        )


def refuse_unsavable(optimizer: optim.Optimizer) -> None:
    """Refuse an optimizer that a save would refuse. It must have stepped, and be small: its state is copied."""
    _refuse_tensor_subclass(optimizer)
    options = [{key: group[key] for key in group.keys() - _UNSAVED_OPTIONS} for group in optimizer.param_groups]
    try:
        plain_copy(f"The state of {type(optimizer).__name__}", [options, *optimizer.state.values()])
    except Refusal as refusal:
        raise Refusal(f"{refusal} {_LEAN_HINT}") from None


def _refuse_tensor_subclass(optimizer: optim.Optimizer) -> None:
    if subclass := tensor_subclass_in(optimizer.state):
        raise Refusal(
            f"{type(optimizer).__name__} keeps its state in tensors of the class {subclass.__name__}, which a "
            f"checkpoint can't hold. Use an optimizer whose state is plain tensors. {_LEAN_HINT}"
        )


def _optimizer_snapshot(master_optimizer: MasterOptimizer) -> tuple[OptimizerState, list[TensorSlice]]:
    """Return this rank's part of the optimizer's state.

    State that has its parameter's shape, or a number for each block of it, is saved in slices, as the parameter is.
    The rest, such as a step count, is saved whole by the rank that saves the parameter's first value.
    """
    parameters: OptimizerState = {}
    slices: list[TensorSlice] = []
    if (optimizer := master_optimizer.optimizer) is None:
        return parameters, slices
    _refuse_tensor_subclass(optimizer)
    shared = shared_state(optimizer)
    for group, tensors in _groups(master_optimizer):
        options = {key: value for key, value in group.items() if key not in _UNSAVED_OPTIONS}
        for tensor in tensors:
            spec, state = tensor.spec, optimizer.state.get(tensor.value, {})
            blockwise = [key for key in getattr(optimizer, "blockwise_state", ()) if key in state]
            others = {key: value for key, value in state.items() if key not in blockwise}
            sharded = [key for key, value in others.items() if spec.shape and _has_shape(value, tensor.value.shape)]
            for key in sharded:
                slices += _state_slices(spec, key, state[key], tensor.saved)
            for key in blockwise:
                slices += _block_slices(spec, key, state[key], tensor.saved, optimizer)
            if any(not any(shard.region.start) for shard in tensor.saved):
                whole = {key: value for key, value in others.items() if key not in sharded}
                optional = {key: value for key, value in (("blockwise", blockwise), ("shared", shared)) if value}
                parameters[spec.name] = {"options": options, "whole": whole, "sharded": sharded, **optional}
    return parameters, slices


def _check_optimizer(master_optimizer: MasterOptimizer, training: dict[str, Any]) -> None:
    if (
        master_optimizer.optimizer is not None
        and (kind := type(master_optimizer.optimizer).__name__) != training["optimizer"]
    ):
        raise Refusal(
            f"The checkpoint has the state of {training['optimizer']}, but this engine's optimizer is {kind}. "
            "Use the same, or start from the weights alone: `plait export` makes a model of them."
        )
    for _, tensors in _groups(master_optimizer):
        saved = {repr(options): name for name, options in _options(tensors, training["parameters"]).items()}
        if len(saved) > 1:
            one, other, *_ = saved.values()
            raise Refusal(
                f"{one} and {other} share a parameter group, but have different settings in the checkpoint. "
                "Group the parameters as they were."
            )


def _restore_optimizer(
    master_optimizer: MasterOptimizer, parameters: OptimizerState, updates: int, stored: SliceReader
) -> None:
    if (optimizer := master_optimizer.optimizer) is not None:
        if master_optimizer.updates:  # otherwise it has only what it starts with, as Adagrad does
            optimizer.state.clear()
        _load_state(optimizer, master_optimizer, parameters, stored)
    options = [next(iter(_options(tensors, parameters).values()), {}) for _, tensors in _groups(master_optimizer)]
    master_optimizer.restore_schedule(updates, options)


def _load_state(
    optimizer: optim.Optimizer, master_optimizer: MasterOptimizer, parameters: OptimizerState, stored: SliceReader
) -> None:
    loaded = optimizer.state_dict()
    for number, tensor in enumerate(tensor for _, tensors in _groups(master_optimizer) for tensor in tensors):
        spec, value = tensor.spec, tensor.value
        if saved := parameters.get(spec.name):
            loaded["state"][number] = state = dict(saved["whole"])
            loaded["state"].update(saved.get("shared", {}))
            for key in saved["sharded"]:
                state[key] = value.new_zeros(value.shape, dtype=stored.meta_tensor(state_key(spec.name, key)).dtype)
                stored.read_into(_state_slices(spec, key, state[key], tensor.held))
            for key in saved.get("blockwise", ()):
                dtype = stored.meta_tensor(state_key(spec.name, key)).dtype
                state[key] = value.new_zeros(_count_blocks(value.numel(), optimizer), dtype=dtype)
                stored.read_into(_block_slices(spec, key, state[key], tensor.held, optimizer))
    optimizer.load_state_dict(loaded)


def _groups(master_optimizer: MasterOptimizer) -> list[tuple[dict[str, Any], list[OptimizedTensor]]]:
    tensors = {tensor.value: tensor for tensor in master_optimizer.tensors}
    groups = master_optimizer.optimizer.param_groups if master_optimizer.optimizer else []
    return [(group, [tensors[value] for value in group["params"]]) for group in groups]


def _options(tensors: list[OptimizedTensor], parameters: OptimizerState) -> dict[str, dict[str, Any]]:
    return {name: parameters[name]["options"] for tensor in tensors if (name := tensor.spec.name) in parameters}


def _has_shape(value: Any, shape: torch.Size) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == shape


def _state_slices(spec: ParamSpec, key: str, values: torch.Tensor, shards: Iterable[Shard]) -> Iterator[TensorSlice]:
    for region, local in shards:
        yield TensorSlice(state_key(spec.name, key), spec.shape, region, values[local.index])


def _block_slices(
    spec: ParamSpec, key: str, values: torch.Tensor, shards: Iterable[Shard], optimizer: optim.Optimizer
) -> Iterator[TensorSlice]:
    """Yield slices of state that has a number for each block. The shards are rows that begin where a block does."""
    row, shape = prod(spec.shape[1:]), (_count_blocks(prod(spec.shape), optimizer),)
    for region, local in shards:
        first, own_first = (_count_blocks(each.start[0] * row, optimizer) for each in (region, local))
        count = _count_blocks(region.numel, optimizer)
        yield TensorSlice(
            state_key(spec.name, key), shape, Region((first,), (count,)), values.narrow(0, own_first, count)
        )


def _count_blocks(numel: int, optimizer: Any) -> int:
    return int(-(-numel // optimizer.block_size))
