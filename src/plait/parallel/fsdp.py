"""Data parallel: every ZeRO stage and hybrid sharding, as settings of FSDP2.

| stage | parameters are gathered | gradients are reduced |
| 0 | never: the mesh has one shard | after the last micro-batch |
| 1 | once a step | after the last micro-batch |
| 2 | once a step | after every micro-batch |
| 3 | for each use of a block | after every micro-batch |
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from plait import compat
from plait.compat import fsdp
from plait.config.layout import Layout
from plait.cpu import gloo
from plait.distributed.comm import alias
from plait.distributed.mesh import Mesh
from plait.kernels.fp64 import at_least_fp32
from plait.models.structure import get_tensor, tensors_with_names
from plait.names import is_inside
from plait.parallel.cpu_offload import Offload
from plait.parallel.sharding import ParamSpec, Shard, ShardingTable, extents


class DataParallel:
    """Shards `root`, each block as one unit and the rest as another, and enters that in the table.

    `absent` are the placeholders for other stages' tensors. `in_fp32` names those that aren't cast to `dtype`.
    """

    def __init__(
        self,
        root: nn.Module,
        blocks: list[nn.Module],
        absent: set[torch.Tensor],
        table: ShardingTable,
        mesh: Mesh,
        layout: Layout,
        dtype: torch.dtype,
        in_fp32: Collection[str] = (),
    ) -> None:
        assert layout.zero is not None
        self._mesh, self._zero = mesh, layout.zero
        is_streamed = layout.offload in ("parameters", "auto")
        self.reshards_blocks = layout.zero == 3 or is_streamed
        """Whether a block is gathered for each use."""
        self.offload: Offload | None = None
        self._slots: dict[torch.Tensor, tuple[str, fsdp.ManagedParam]] = {}
        self._units: dict[str, Any] = {}
        self._scalars: list[str] = []
        self._root = root
        self._finished: set[nn.Module] = set()
        # One rank needs FSDP only to compute in a narrower dtype than that of the master weights, or apart from them.
        if mesh.data_size == 1 and dtype == at_least_fp32(dtype) and layout.offload == "none":
            return
        scalars = {parameter: name for name, parameter in root.named_parameters() if not parameter.ndim}
        self._scalars = [name for parameter, name in scalars.items() if parameter.requires_grad]
        is_gathered_anyway = not is_streamed and (layout.zero < 3 or mesh.shape.shard == 1)
        rows = extents(table, dim=0)
        uncast = {entry.path for entry in table.values() if entry.name in in_fp32}
        # A frozen weight that is ready to compute with would only be held twice, and gathered at every step.
        ready = {entry.path for entry in table.values() if is_gathered_anyway}
        ready -= {own.path for own in table.values() if own.trains or (own.dtype != dtype and own.path not in uncast)}
        for entry in list(table.values()):
            if entry.shape and entry.path not in ready and isinstance(get_tensor(root, entry.path), nn.Parameter):
                table[entry.name] = _sharded(entry, rows, mesh)
        present = [block for block in blocks if not absent.issuperset(block.parameters())]
        empty = (parameter for parameter in root.parameters() if not parameter.numel())
        left_alone = {*scalars, *empty, *absent, *(get_tensor(root, path) for path in ready)}
        ignored = {parameter for parameter in root.parameters() if parameter in left_alone}
        for block in present:
            block.register_forward_hook(_own_storage)
        for name in [*_self_contained(root, present), ""]:
            self._units[name] = unit = fully_shard(
                root.get_submodule(name),
                mesh=mesh.grid["replica", "shard"] if mesh.shape.replica > 1 else mesh.grid["shard"],
                reshard_after_forward=self.reshards_blocks and name != "",
                mp_policy=MixedPrecisionPolicy(dtype, at_least_fp32(dtype), cast_forward_inputs=False),
                ignored_params=ignored,
            )
            _set_collectives(unit, mesh.device)
            # FSDP leaves a parameter without a gradient out of the reduction, which misaligns the ranks.
            fsdp.before_reduction(unit, _give_zero_gradient)
        _set_prefetch([unit for name, unit in self._units.items() if name], root, mesh)
        for layer in present if isinstance(root.model, nn.Sequential) else ():
            layer.register_forward_pre_hook(_writable)
        self._slots = {
            own.parameter: (name, own) for name, unit in self._units.items() for own in fsdp.managed_params(unit)
        }
        for tensor in filter(self._slots.__contains__, (get_tensor(root, path) for path in uncast)):
            self._slots[tensor][1].keep_dtype()
        if layout.offload != "none":
            self.offload = Offload(self._units, layout.offload, self.reshards_blocks, mesh.device, dtype)

    def on_allocated(self, blank: torch.Tensor) -> None:
        """A tensor on the meta device has just been replaced by one with storage."""
        if blank in self._slots:
            name, slot = self._slots.pop(blank)
            slot.follow_module()
            if self.offload:
                self.offload.take_over(name, slot)

    def on_first_unshard(self, paths: list[str], visit: Callable[[str, torch.Tensor], None]) -> None:
        """Call `visit` once with the tensor that forward computes with, for each parameter's path."""
        units: dict[str, list[str]] = {}
        for path in paths:
            units.setdefault(next((name for name in self._units if is_inside(path, name)), ""), []).append(path)
        for name, own in units.items():

            def visit_own(*_: Any, own: list[str] = own) -> None:
                while own:
                    visit(own[-1], get_tensor(self._root, own.pop()))

            self._root.get_submodule(name).register_forward_pre_hook(visit_own)

    def before_backward(self, modules: Collection[nn.Module], is_last: bool) -> None:
        """The units among `modules` are about to get gradients, with `is_last` their last of this step."""
        for name, unit in self._units.items():
            finishes = is_last and unit in modules
            unit.set_requires_gradient_sync(finishes or (self._zero >= 2 and unit in modules), recurse=False)
            unit.set_requires_all_reduce(finishes, recurse=False)
            unit.set_reshard_after_backward(finishes or (self.reshards_blocks and name != ""), recurse=False)
        self._finished.update(modules if is_last else ())

    def reduce_deferred_grads(self, modules: Collection[nn.Module], is_last: bool) -> None:
        """As above, for gradients that come with no backward pass through the units."""
        if self._units:
            self.before_backward(modules, is_last)
            fsdp.end_backward(self._units[""])

    @contextmanager
    def keep_unsharded(self) -> Iterator[None]:
        """Inside, a block is gathered only the first time that it runs."""
        blocks = [unit for name, unit in self._units.items() if name and self.reshards_blocks]
        for unit in blocks:
            unit.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for unit in blocks:
                unit.set_reshard_after_forward(True, recurse=False)

    def reset_after_error(self) -> None:
        """After an exception in the middle of a pass, put the master shards back into the modules."""
        for unit in self._units.values():
            fsdp.reset_pass(unit)
        self.finish(with_gradients=False)

    def finish(self, with_gradients: bool) -> None:
        """Leave no gradient unreduced, and nothing gathered, which an update would make stale."""
        if with_gradients:
            self.reduce_deferred_grads(set(self._units.values()) - self._finished, is_last=True)
        self._finished.clear()
        for unit in self._units.values():
            fsdp.end_gathering(unit)
            unit.reshard()
            fsdp.forget_forward_passes(unit)
        if self.offload:
            self.offload.finish(with_gradients)
        for path in self._scalars if with_gradients else ():
            scalar = get_tensor(self._root, path)
            gradient = torch.zeros_like(scalar) if scalar.grad is None else scalar.grad
            scalar.grad = self._mesh.group("replica").all_reduce(self._mesh.group("shard").all_reduce(gradient))


def _self_contained(root: nn.Module, blocks: list[nn.Module]) -> list[str]:
    """The paths of the blocks that share no parameter with the rest. The others stay in the root's unit."""
    shared = [
        names
        for tensor, names in tensors_with_names(root).items()
        if len(names) > 1 and isinstance(tensor, nn.Parameter)
    ]
    paths = [path for path, module in root.named_modules() if module in blocks]
    return [path for path in paths if not any(len({is_inside(name, path) for name in names}) > 1 for names in shared)]


def _own_storage(_: nn.Module, args: Any, output: Any) -> Any:
    """FSDP frees a parameter that a block returns, and loses its hook on a view that the next one writes into."""
    return compat.with_copies(output, lambda tensor: isinstance(tensor, nn.Parameter) or compat.is_view(tensor))


def _writable(_: nn.Module, args: Any) -> Any:
    """FSDP passes inputs on as views that a layer can't write into. For those that overlap, torch's error must stay."""
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in compat.tensors_in(args))
    return compat.with_copies(
        args, lambda tensor: tensor.requires_grad and users[tensor.untyped_storage().data_ptr()] == 1, alias
    )


def _set_collectives(unit: Any, device: torch.device) -> None:
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)
    if device.type == "cpu":
        gloo.install_fsdp_collectives(unit)


def _set_prefetch(blocks: list[Any], root: Any, mesh: Mesh) -> None:
    """On a GPU the host runs ahead, and so gathers the next block early by itself."""
    if mesh.device.type != "cpu":
        return
    if gloo.can_overlap() and mesh.shape.pipeline == 1:
        for unit, following in pairwise([root, *blocks]):
            unit.set_modules_to_forward_prefetch([following])
    else:
        for unit in (root, *blocks):
            unit.set_modules_to_backward_prefetch([unit])  # in place of the one before it


def _give_zero_gradient(parameter: torch.Tensor) -> None:
    parameter.grad = torch.zeros_like(parameter)


def _sharded(entry: ParamSpec, rows: dict[tuple[str, int], int], mesh: Mesh) -> ParamSpec:
    """FSDP cuts each rank's tensor along its first dimension into equal chunks; the last may be short."""
    holdings = []
    for held in entry.shards:
        chunk = -(-rows[entry.path, held.rank] // mesh.shape.shard)
        first = chunk * mesh.coordinate_of(held.rank).shard
        shard = held.local.along(0, first, first + chunk)
        if (kept := held.local.intersect(shard)).numel:
            holdings.append(Shard(held.rank, kept.translate(held.local, held.region), kept.shifted(0, -first)))
    return replace(entry, shards=tuple(holdings))
