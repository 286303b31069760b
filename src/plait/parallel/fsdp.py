"""Data parallel: every ZeRO stage and hybrid sharding (HSDP), as settings of FSDP2.

| stage | parameters are all-gathered | gradients are reduce-scattered |
| 0 | never: the mesh has one shard | after the last micro-batch |
| 1 | once a step | after the last micro-batch |
| 2 | once a step | after every micro-batch |
| 3 | for each use of a block | after every micro-batch |

Below stage 3, a CPU rank that computes in master precision holds its shards inside the gathered parameters.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from math import prod
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from plait import compat
from plait.compat import fsdp
from plait.config.layout import Layout
from plait.cpu import allocator, gloo
from plait.distributed.comm import alias
from plait.distributed.mesh import FSDPAxes, Mesh
from plait.kernels.fp64 import at_least_fp32
from plait.models.structure import get_tensor, tensors_with_names
from plait.names import is_inside, parent
from plait.parallel.cpu_offload import Offload
from plait.parallel.pipeline.stage import mutable_arguments, with_arguments
from plait.parallel.sharding import ParamSpec, ShardingTable, shard_by_fsdp

_MAX_IN_ROOT, _MAX_SHARE_IN_ROOT = 2**25, 0.05
"""The most of the blocks' weights that the root's unit takes, whose reduction copies all their gradients."""


class DataParallel:
    """Applies `fully_shard` to each block and then to `root`, and records the shards in the table.

    Args:
        absent: the placeholders for other pipeline stages' tensors.
        in_fp32: the names of the parameters that aren't cast to `dtype`.
        unit_axes: blocks, or modules inside them, that are FSDP units on a mesh of their own. All ranks must name the
            same. Their gradients are left to `ReplicaSync` along the data-parallel axes that their mesh lacks.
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
        unit_axes: Mapping[nn.Module, FSDPAxes] | None = None,
    ) -> None:
        assert layout.zero is not None
        self._root, self._mesh, self._zero = root, mesh, layout.zero
        self._is_offloaded = layout.offload != "none"
        self._is_streamed = layout.offload in ("parameters", "auto")
        self.reshards_blocks = layout.zero == 3 or self._is_streamed
        """Whether a block is all-gathered for each use."""
        self.offload: Offload | None = None
        self._units: dict[str, Any] = {}
        """By path, with each before those that contain it. The root's path is empty."""
        self._block_of: dict[nn.Module, nn.Module] = {}
        """For each unit, the block with which it gets its gradients. The root stands for itself."""
        self._unallocated: dict[torch.Tensor, tuple[str, fsdp.ManagedParam]] = {}
        self._scalars: list[str] = []
        self._reduced: set[nn.Module] = set()
        """The blocks that have had their last backward pass of this step."""
        self._computes_with_masters = dtype == at_least_fp32(dtype) and not self._is_offloaded
        self._keeps_gathered = mesh.device.type == "cpu" and self._computes_with_masters and layout.zero < 3
        self._others_shards: list[torch.Tensor] = []
        overlaps = self._keeps_gathered or (gloo.can_overlap() and not self._is_offloaded)
        self._large_units = gloo.LargeUnits(overlaps, shards_last=self._keeps_gathered)
        if not self._needs_fsdp(mesh.fsdp_axes):
            return
        uncast = {spec.path for spec in table.values() if spec.name in in_fp32 and dtype.itemsize < 4}
        uncast.update(path for spec in table.values() if spec.quantized for path in spec.paths)
        is_plain = layout.zero < 3 and not self._is_offloaded and layout.pipeline == 1 and not unit_axes
        if is_plain and _are_mostly_frozen(root, blocks, table, dtype, uncast):
            blocks = []  # one collective serves all adapters, and ranks don't wait for each other at every block
        axes_by_path = _find_units(root, blocks, unit_axes or {}, mesh.fsdp_axes)
        dims = self._shard_table(table, axes_by_path, dtype, uncast)
        sharded = {tensor: dim for path, dim in dims.items() if (tensor := get_tensor(root, path)) not in absent}
        axes_by_path = {path: axes for path, axes in axes_by_path.items() if self._needs_fsdp(axes)}
        self._scalars = [name for name, own in root.named_parameters() if not own.ndim and own.requires_grad]
        present = [block for block in blocks if not absent.issuperset(block.parameters())]
        for module in dict.fromkeys([*present, *(unit_axes or ())]):
            module.register_forward_hook(_copy_aliased_outputs)
        with _keeping_mutable_arguments(present):
            self._fully_shard(axes_by_path, present, sharded, dtype)
        if isinstance(root.model, nn.Sequential):
            for layer in present:
                layer.register_forward_pre_hook(_make_inputs_writable)
        for name, unit in self._units.items():
            self._unallocated |= {managed.parameter: (name, managed) for managed in fsdp.managed_params(unit)}
        for path in uncast:
            if (tensor := get_tensor(root, path)) in self._unallocated:
                self._unallocated[tensor][1].keep_dtype()
        if self._is_offloaded:
            self.offload = Offload(self._units, layout.offload, self.reshards_blocks, mesh.device, dtype)

    def _needs_fsdp(self, axes: FSDPAxes) -> bool:
        """One rank needs it only to compute in a narrower dtype than that of the master weights, or apart from them."""
        return self._mesh.shape.size_of(axes.reduced) > 1 or not self._computes_with_masters

    def _shard_table(
        self, table: ShardingTable, axes_by_path: dict[str, FSDPAxes], dtype: torch.dtype, uncast: set[str]
    ) -> dict[str, int]:
        """Record in the table how FSDP will shard the parameters, and return by path the dimensions that it shards."""
        by_path: dict[str, list[ParamSpec]] = {}
        for spec in table.values():
            if spec.shape and isinstance(get_tensor(self._root, spec.path), nn.Parameter):
                by_path.setdefault(spec.path, []).append(spec)
        dims: dict[str, int] = {}
        for path, specs in by_path.items():
            axes = axes_by_path[_innermost(path, axes_by_path)]
            stays_gathered = not self._is_streamed and (self._zero < 3 or self._mesh.shape.size_of(axes.shard) == 1)
            # A frozen weight that is ready to compute with would only be held twice, and gathered at every step.
            if stays_gathered and all(_is_ready(spec, dtype, uncast) for spec in specs):
                continue
            unreduced = self._mesh.shape.ordered(set(self._mesh.fsdp_axes.reduced) - set(axes.reduced))
            sharded, dim = shard_by_fsdp(specs, axes)
            table.update({spec.name: spec.partial(*unreduced) for spec in sharded})
            if self._needs_fsdp(axes):
                dims |= dict.fromkeys(specs[0].paths, dim)
        return dims

    def _fully_shard(
        self,
        axes_by_path: dict[str, FSDPAxes],
        present: list[nn.Module],
        dims: dict[torch.Tensor, int],
        dtype: torch.dtype,
    ) -> None:
        ignored = {own for own in self._root.parameters() if own not in dims or not own.numel()}
        # Every rank makes every mesh, even for a unit on another stage, since making a process group is a collective.
        meshes = {axes: self._mesh.device_mesh(axes) for axes in dict.fromkeys(axes_by_path.values())}
        block_of = {module: block for block in present for module in block.modules()} | {self._root: self._root}
        for name, axes in axes_by_path.items():
            if (module := self._root.get_submodule(name)) not in block_of:
                continue
            self._block_of[module] = block_of[module]
            self._units[name] = unit = fully_shard(
                module,
                mesh=meshes[axes],
                reshard_after_forward=self.reshards_blocks and name != "",
                mp_policy=MixedPrecisionPolicy(dtype, at_least_fp32(dtype), cast_forward_inputs=False),
                shard_placement_fn=lambda parameter: Shard(dims[parameter]),
                ignored_params=ignored,
            )
            _set_collectives(unit, self._large_units if self._mesh.device.type == "cpu" else None)
            if self._mesh.shape.size_of(axes.reduced) == 1 and not self._is_offloaded:
                fsdp.skip_reduction(unit)
            # FSDP leaves a parameter without a gradient out of the reduction, which misaligns the ranks.
            fsdp.before_reduction(unit, _give_zero_gradient)
        in_order = [module for module in self._root.modules() if module in self._block_of]
        _set_prefetch(in_order, self._block_of, self._mesh)
        if self._keeps_gathered and self._mesh.shape.pipeline == 1:
            # These take no memory, so all start at once, and no rank waits for another in forward.
            self._units[""].set_modules_to_forward_prefetch(self._large_units.gathered_in_place)

    def on_allocated(self, meta: torch.Tensor) -> None:
        """Note that a tensor on the meta device has just been replaced by one with storage."""
        if meta in self._unallocated:
            name, managed = self._unallocated.pop(meta)
            managed.follow_module()
            if self.offload:
                self.offload.take_over(name, managed)
            elif self._keeps_gathered and managed.parameter.requires_grad:
                self._others_shards += managed.keep_in_gathered()

    def release_others_shards(self) -> None:
        """Between calls, give back the memory of other ranks' shards, which the next call gathers again anyway."""
        for shards in self._others_shards:
            allocator.discard_pages(shards.data_ptr(), shards.nbytes)

    def on_first_unshard(self, paths: list[str], visit: Callable[[str, torch.Tensor], None]) -> None:
        """For each parameter's path, call `visit` once with the tensor that forward computes with."""
        units: dict[str, list[str]] = {}
        for path in paths:
            units.setdefault(_innermost(path, self._units), []).append(path)
        for name, own in units.items():

            def visit_own(*_: Any, own: list[str] = own) -> None:
                while own:
                    visit(own[-1], get_tensor(self._root, own.pop()))

            self._root.get_submodule(name).register_forward_pre_hook(visit_own)

    def before_backward(self, modules: Collection[nn.Module], is_last: bool) -> None:
        """Switch gradient sync on for the blocks, or the root, that are about to get gradients, and off for the rest.

        As a backward pass ends, FSDP reduce-scatters every unit that has it on. `is_last` says that these are the
        modules' last gradients of the step.
        """
        for name, unit in self._units.items():
            gets_gradients = self._block_of[unit] in modules
            finishes = is_last and gets_gradients
            unit.set_requires_gradient_sync(finishes or (self._zero >= 2 and gets_gradients), recurse=False)
            unit.set_requires_all_reduce(finishes, recurse=False)
            unit.set_reshard_after_backward(finishes or (self.reshards_blocks and name != ""), recurse=False)
        if is_last:
            self._reduced.update(modules)

    def after_backward(self) -> None:
        """Finish the reductions that have run beside the pass, so that the next one doesn't hold their buffers."""
        self._large_units.finish_reductions()

    def reduce_deferred_grads(self, modules: Collection[nn.Module], is_last: bool) -> None:
        """Reduce gradients that came with no backward pass through the units. The arguments are `before_backward`'s."""
        if self._units:
            self.before_backward(modules, is_last)
            fsdp.end_backward(self._units[""])

    @contextmanager
    def keep_unsharded(self) -> Iterator[None]:
        """Inside this context, a block is all-gathered only the first time that it runs."""
        blocks = [unit for name, unit in self._units.items() if name and self.reshards_blocks]
        for unit in blocks:
            unit.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for unit in blocks:
                unit.set_reshard_after_forward(True, recurse=False)

    @contextmanager
    def root_gathered(self) -> Iterator[None]:
        """Between calls, gather the parameters outside the blocks, so that the LM head can run by itself."""
        try:
            if self._units:
                self._units[""].unshard()
            yield
        finally:
            self.finish(with_gradients=False)

    def without_hooks(self) -> AbstractContextManager[None]:
        """Surround a pass without gradients on weights that stay gathered.

        FSDP's hooks have nothing to do there, but they take time, and their streams would break a CUDA graph.
        """
        return fsdp.without_hooks(self._units.values())

    def reset_after_error(self) -> None:
        """After an exception in the middle of a pass, put the master shards back into the modules."""
        self._large_units.abandon()
        for unit in self._units.values():
            fsdp.reset_pass(unit)
        self.finish(with_gradients=False)

    def finish(self, with_gradients: bool) -> None:
        """End a call: leave no gradient unreduced, and no parameter gathered, which an update would make stale."""
        if with_gradients:
            self.reduce_deferred_grads(set(self._block_of.values()) - self._reduced, is_last=True)
        self._reduced.clear()
        for unit in self._units.values():
            fsdp.end_gathering(unit)
            unit.reshard()
            fsdp.forget_forward_passes(unit)
        self._large_units.finish()
        if self.offload:
            self.offload.finish(with_gradients)
        if with_gradients:
            self._reduce_scalar_grads()

    def _reduce_scalar_grads(self) -> None:
        """FSDP can't shard a parameter without dimensions, and so doesn't reduce its gradient either."""
        for path in self._scalars:
            scalar = attrgetter(path)(self._root)
            gradient = torch.zeros_like(scalar) if scalar.grad is None else scalar.grad
            for axis in reversed(self._mesh.fsdp_axes.reduced):
                gradient = self._mesh.group(axis).all_reduce(gradient)
            scalar.grad = gradient


def _is_ready(spec: ParamSpec, dtype: torch.dtype, uncast: set[str]) -> bool:
    """Return whether a weight is frozen, and stored as forward computes with it."""
    return not spec.trains and (spec.dtype == dtype or spec.path in uncast)


def _are_mostly_frozen(
    root: nn.Module, blocks: list[nn.Module], table: ShardingTable, dtype: torch.dtype, uncast: set[str]
) -> bool:
    """Return whether what FSDP would manage in the blocks is small enough to join the root's unit, as adapters are."""
    inside = {own for block in blocks for own in block.parameters()}
    specs = [spec for spec in table.values() if get_tensor(root, spec.path) in inside]
    managed = sum(prod(spec.shape) for spec in specs if not _is_ready(spec, dtype, uncast))
    return managed <= min(_MAX_IN_ROOT, _MAX_SHARE_IN_ROOT * sum(prod(spec.shape) for spec in specs))


def _find_units(
    root: nn.Module, blocks: list[nn.Module], unit_axes: Mapping[nn.Module, FSDPAxes], default: FSDPAxes
) -> dict[str, FSDPAxes]:
    """Return each unit's axes by path, inner units first. A module that shares a parameter with others is no unit."""
    tied = [
        names
        for tensor, names in tensors_with_names(root).items()
        if len(names) > 1 and isinstance(tensor, nn.Parameter)
    ]
    paths, wanted = {module: path for path, module in root.named_modules()}, set(blocks)
    units = {}
    for block in filter(wanted.__contains__, paths):
        inner = [module for module in block.modules() if module in unit_axes and module is not block]
        for module in [*reversed(inner), block]:
            if not any(len({is_inside(name, paths[module]) for name in names}) > 1 for names in tied):
                units[paths[module]] = unit_axes.get(module, default)
    return units | {"": default}


def _innermost(path: str, units: Collection[str]) -> str:
    """Return the path of the unit that manages a parameter."""
    while path and path not in units:
        path = parent(path)
    return path


def _copy_aliased_outputs(_: nn.Module, args: Any, output: Any) -> Any:
    """FSDP frees a parameter that a block returns, and loses its hook on a view that the next one writes into."""
    tensors = [leaf for leaf in compat.tree_leaves(output) if isinstance(leaf, torch.Tensor)]
    aliased = {tensor for tensor in tensors if isinstance(tensor, nn.Parameter) or compat.is_view(tensor)}
    return compat.with_copies(output, aliased.__contains__) if aliased else output


@contextmanager
def _keeping_mutable_arguments(blocks: list[nn.Module]) -> Iterator[None]:
    """Put hooks around those that FSDP adds inside. It copies dicts and lists, so a block's writes would be lost."""
    originals: dict[int | str, Any] = {}

    def remember(_: nn.Module, args: Any, kwargs: Any) -> None:
        originals.clear()
        originals.update(mutable_arguments(args, kwargs))

    def restore(_: nn.Module, args: Any, kwargs: Any) -> Any:
        restored = with_arguments(args, kwargs, originals) if originals else None
        originals.clear()
        return restored

    for block in blocks:
        block.register_forward_pre_hook(restore, prepend=True, with_kwargs=True)
        block.register_forward_hook(_make_output_last, with_kwargs=True)
    yield
    for block in blocks:
        block.register_forward_pre_hook(remember, prepend=True, with_kwargs=True)


def _make_output_last(_: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    """FSDP all-gathers at the output's gradient, and autograd would begin with state that a block wrote after it."""
    is_sharing = torch.is_grad_enabled() and mutable_arguments(args, kwargs)
    return compat.with_copies(output, lambda tensor: tensor.requires_grad, alias) if is_sharing else output


def _make_inputs_writable(_: nn.Module, args: Any) -> Any:
    """FSDP passes inputs on as views that a layer can't write into. For those that overlap, torch's error must stay."""
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in compat.tensors_in(args))
    return compat.with_copies(
        args, lambda tensor: tensor.requires_grad and users[tensor.untyped_storage().data_ptr()] == 1, alias
    )


def _set_collectives(unit: Any, on_cpu: gloo.LargeUnits | None) -> None:
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)
    if on_cpu:
        gloo.install_fsdp_collectives(unit, on_cpu)


def _set_prefetch(units: list[Any], block_of: Mapping[nn.Module, nn.Module], mesh: Mesh) -> None:
    """`units` are in the order in which their forward passes begin, the root first."""
    if mesh.device.type != "cpu":
        # The host runs ahead, and so gathers the next block early by itself. But it then waits for expert parallel.
        for unit, following in pairwise(units):
            if block_of[following] is block_of[unit]:
                unit.set_modules_to_forward_prefetch([following])
    elif gloo.can_overlap() and mesh.shape.pipeline == 1:
        for unit, following in pairwise(units):
            unit.set_modules_to_forward_prefetch([following])
    else:
        for unit in units:
            unit.set_modules_to_backward_prefetch([unit])  # in place of the one before it


def _give_zero_gradient(parameter: torch.Tensor) -> None:
    parameter.grad = torch.zeros_like(parameter)
