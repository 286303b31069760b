"""An optimizer's state by logical parameter. What has a piece's shape is sharded like it; the rest goes whole."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import optim

from plait.engine.checkpoint.contents import state_key
from plait.engine.checkpoint.shards import SliceReader, TensorSlice
from plait.engine.update import MasterOptimizer, MasterShard
from plait.errors import Refusal
from plait.plan.box import Region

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
            owned = [(each.box, each.holders[rank]) for each in entry.chunks if each.owner == rank]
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
            held = [(each.box, each.local) for each in piece.entry.shards_of(rank)]
            for key in saved["sharded"]:
                state[key] = torch.zeros_like(piece.value, dtype=stored.blank(state_key(piece.entry.name, key)).dtype)
                stored.fill(_shards(piece, key, state[key], held))
    optimizer.load_state_dict(loaded)


def _groups(updater: MasterOptimizer) -> list[tuple[dict[str, Any], list[MasterShard]]]:
    pieces = {piece.value: piece for piece in updater.pieces}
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
        within = own.carried(piece.box, Region.whole(values.shape))
        yield TensorSlice(state_key(piece.entry.name, key), piece.entry.shape, box, values[within.index])
