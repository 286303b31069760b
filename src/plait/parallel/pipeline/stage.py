"""Pipeline stages: which layers and parameters each has, and running the unmodified model on one stage alone."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from operator import is_
from typing import Any

import torch
from torch import nn

from plait.distributed.mesh import Mesh
from plait.errors import PlaitError
from plait.models.lora_layers import base_weight_name
from plait.models.structure import get_tensor, set_tensor, tensors_with_names, wrap_like
from plait.names import block_glob, enclosing
from plait.parallel.sharding import ShardingTable


@dataclass(frozen=True)
class StageDeps:
    """Which stages need the parameters outside the layers, as the probe has found. Names are unnumbered."""

    before: frozenset[str] = frozenset()
    """Those that feed the first layer."""
    throughout: frozenset[str] = frozenset()
    """Those that feed later layers directly, so that every stage needs them."""
    after: frozenset[str] = frozenset()
    """Those that come after the last layer."""
    sends_all: bool = True
    """Whether the next stage needs all that a layer returns, or only its first element."""
    sent_embeddings: frozenset[str] = frozenset()
    """The token embeddings that feed later layers. Their outputs are sent on, so only the first stage holds them."""
    skipped: frozenset[str] = frozenset()
    """The classes of the layers that text never passes, such as those that attend to an image."""
    sends_image_features: bool = False
    """Whether later layers read the images' features again, and not only through the first layer's input."""


@dataclass(frozen=True)
class Stage:
    index: int
    earlier: list[str]
    own: list[str]
    is_last: bool
    deps: StageDeps


@dataclass(frozen=True)
class StagePartition:
    layers: list[str]
    split_points: list[int] = field(default_factory=list)
    """The split points: how many layers lie before each stage but the first."""
    deps: StageDeps = field(default_factory=StageDeps)

    @cached_property
    def stages(self) -> list[Stage]:
        spans, blocks = pairwise([0, *self.split_points, len(self.layers)]), self.layers
        return [
            Stage(index, blocks[:start], blocks[start:stop], index == len(self.split_points), self.deps)
            for index, (start, stop) in enumerate(spans)
        ]

    def stages_using(self, names: list[str], tensor: torch.Tensor) -> set[int]:
        """Return the stages that need a tensor, which has several names if it is tied."""
        found: set[int] = set()
        for name in map(base_weight_name, names):
            kind = block_glob(name)
            if block := enclosing(name, self.layers):
                found.add(sum(cut <= self.layers.index(block) for cut in self.split_points))
            elif kind in self.deps.throughout or not isinstance(tensor, nn.Parameter):
                found.update(range(len(self.stages)))
            elif kind in self.deps.after or name.startswith("heads."):
                found.update([0, len(self.split_points)] if kind in self.deps.before else [len(self.split_points)])
            else:
                found.add(0)
        return found


def keep_own_stages(
    root: nn.Module, table: ShardingTable, staging: StagePartition, mesh: Mesh, dtype: torch.dtype
) -> set[torch.Tensor]:
    """Enter the stages in the table. Returns the placeholders that now stand for the other ranks' tensors."""
    paths, absent = tensors_with_names(root), set[torch.Tensor]()
    tensors = {name: get_tensor(root, entry.path) for name, entry in table.items()}
    for name, entry in list(table.items()):
        holders = {stage % mesh.shape.pipeline for stage in staging.stages_using([name, *entry.aliases], tensors[name])}
        table[name] = entry.restrict("pipeline", holders)
        if mesh.coordinate.pipeline not in holders:
            absent.update(get_tensor(root, path) for path in entry.paths)
    placeholders = {tensor: placeholder(tensor, dtype, mesh.device) for tensor in absent}
    for tensor, stand_in in placeholders.items():
        for path in paths[tensor]:
            set_tensor(root, path, stand_in)
    return set(placeholders.values())


def placeholder(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return zeros that take no memory. A later stage embeds its tokens with them, to make its masks and tables."""
    is_computed_with = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    zero = torch.zeros((), dtype=dtype if is_computed_with else tensor.dtype, device=device)
    return wrap_like(tensor, zero.expand(tensor.shape)).requires_grad_(False)


class StageExit(BaseException):
    """Leaves the model's forward with a stage's output. It is no error, so no `except Exception` may stop it."""

    def __init__(self, output: Any) -> None:
        self.output = output


@contextmanager
def only_stage(model: nn.Module, stage: Stage, stage_input: Any) -> Iterator[None]:
    """Inside, the model's forward runs only this stage's layers, and before the last stage it raises `StageExit`.

    Every stage runs that forward from the token ids, and so makes its own masks and rotary tables. A stage's output is
    what its last layer returns, what layers have written into their arguments, and the outputs of `sent_embeddings`.
    """
    if stage.is_last and not stage.earlier:
        yield
        return
    hidden, written, embedded = stage_input or (None, [], [])
    shared, embeddings = SharedState(), sorted(stage.deps.sent_embeddings)
    embedded = list(embedded) or [None] * len(embeddings)

    def skip(name: str, *args: Any, **kwargs: Any) -> Any:
        shared.watch(name, layers[name], args, kwargs)
        shared.write(written)
        return hidden

    def exit_after(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        output = layer(*args, **kwargs)
        if type(output) in (tuple, list) and not stage.deps.sends_all:
            output = type(output)([output[0], *[None] * (len(output) - 1)])
        raise StageExit((output, shared.written(), embedded))

    def pass_on(index: int, _: nn.Module, args: Any, output: torch.Tensor) -> Any:
        if not stage.index:
            embedded[index] = output
        return embedded[index]

    layers = {name: model.get_submodule(name) for name in [*stage.earlier, *stage.own]}
    calls: dict[str, Callable[..., Any]] = {name: partial(skip, name) for name in stage.earlier}
    with ExitStack() as stack:
        if not stage.is_last:
            last = next((name for name in reversed(layers) if not _is_skipped(layers[name], stage.deps)), stage.own[-1])
            calls[last] = partial(exit_after, calls.get(last, layers[last]))
            for name in stage.own:
                hook = partial(shared.watch, name)
                stack.enter_context(layers[name].register_forward_pre_hook(hook, prepend=True, with_kwargs=True))
        for index, name in enumerate(embeddings):
            stack.enter_context(model.get_submodule(name).register_forward_hook(partial(pass_on, index)))
        for name, call in calls.items():
            stack.callback(model.set_submodule, name, layers[name])
            model.set_submodule(name, _LayerStub(layers[name], call))
        yield
    if not stage.is_last:
        raise PlaitError(f"The model's forward never calls {last}, where a stage ends.")


def _is_skipped(layer: nn.Module, deps: StageDeps) -> bool:
    return any(kind.__name__ in deps.skipped for kind in type(layer).__mro__)  # FSDP gives a layer a subclass


def mutable_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int | str, Any]:
    """Return the dicts and lists that a layer gets beside its input, by position or name.

    Layers share state through these, such as the keys and values that later layers reuse.
    """
    named: list[tuple[int | str, Any]] = [*enumerate(args[1:], 1), *kwargs.items()]
    return {key: value for key, value in named if isinstance(value, MutableMapping | list)}


def with_arguments(
    args: Sequence[Any], kwargs: Mapping[str, Any], changes: Mapping[int | str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a call's arguments with some replaced, by position or name."""
    positional = tuple(changes.get(index, value) for index, value in enumerate(args))
    return positional, {name: changes.get(name, value) for name, value in kwargs.items()}


class SharedState:
    """The dicts and lists that layers get as arguments in one forward pass, and what layers have written into them.

    Each is known by the first layer and argument that it is passed as, which are the same on every stage.
    """

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Any, Any]] = {}
        """By id: its key, the object itself, and its contents when it was first passed."""

    def watch(self, layer: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        """With the layer's name bound, this is its forward pre-hook."""
        for argument, value in mutable_arguments(args, kwargs).items():
            if id(value) not in self._seen:
                self._seen[id(value)] = (layer, argument), value, _contents(value)

    def write(self, written: list[tuple[Any, Any]]) -> None:
        """Put in place what `written` has returned on the previous stage."""
        contents = dict(written)
        for key, value, _ in self._seen.values():
            if key in contents:
                value.clear()
                (value.extend if isinstance(value, list) else value.update)(contents[key])

    def written(self) -> list[tuple[Any, Any]]:
        """Return the keys and contents of those that have changed."""
        now = [(key, _contents(value), first) for key, value, first in self._seen.values()]
        return [(key, contents) for key, contents, first in now if not _is_unchanged(contents, first)]


def _contents(shared: Any) -> Any:
    return list(shared) if isinstance(shared, list) else dict(shared)


def _is_unchanged(now: Any, first: Any) -> bool:
    if isinstance(now, dict):
        return now.keys() == first.keys() and all(value is first[key] for key, value in now.items())
    return len(now) == len(first) and all(map(is_, now, first))


class _LayerStub(nn.Module):
    """Has a layer's attributes, which models read, and none of its hooks."""

    def __init__(self, layer: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_layer=layer, forward=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)
