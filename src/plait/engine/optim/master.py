"""The user's optimizer on this rank's master shards, with the gradient norm and fp16's loss scale."""

import inspect
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil, inf, log2, nan, prod
from operator import attrgetter
from typing import Any

import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler

from plait import compat
from plait.distributed.memory import add_oom_advice
from plait.distributed.mesh import Mesh
from plait.distributed.sync import all_gather_call, all_reduce_any, run_on_all
from plait.engine.optim.factories import OptimizerFactory, SchedulerFactory
from plait.engine.optim.muon import Muon
from plait.engine.optim.owner_update import OwnedTensors
from plait.engine.optim.sharded_muon import ShardedNewtonSchulz
from plait.engine.optim.trial import Needs, needs_of
from plait.errors import Refusal
from plait.kernels.fused import enable_fused_optimizer
from plait.models.param_roles import role_of, set_role
from plait.models.vision import is_vision
from plait.parallel.model import MicroBatchContext
from plait.parallel.owners import RowRange, assign_owners, block_ranges
from plait.parallel.parallelize import ParallelModel
from plait.parallel.sharding import ParamSpec, Region, Shard, local_shards, local_tensor, to_local
from plait.phases import phase

ALL_FROZEN = "Every parameter is frozen, so the optimizer has nothing to train. Freeze fewer."
_MAX_IN_ONE_SUM = 2**13
"""On the CPU, the norm of a larger tensor is taken by rows, since one long fp32 sum loses digits there."""


@dataclass(frozen=True)
class MasterShard:
    """This rank's master values of one logical parameter: the region `box` of its own tensor."""

    spec: ParamSpec
    region: Region
    value: nn.Parameter
    counted: list[Region]
    """The regions of its own tensor that this rank counts in the norm."""
    parameter: torch.Tensor
    """Its own tensor as the module has it between calls, which gets the gradient."""

    @property
    def grad(self) -> torch.Tensor | None:
        grad = self.parameter.grad
        return to_local(grad) if isinstance(grad, DTensor) else grad


@dataclass(frozen=True)
class OptimizedTensor:
    """A tensor that the optimizer was given. The shards' local regions refer to it, and to state of its shape."""

    spec: ParamSpec
    value: nn.Parameter
    held: list[Shard]
    saved: list[Shard]
    """What this rank writes into a checkpoint. Those of all ranks cover the parameter exactly once."""


class MasterOptimizer:
    """The torch optimizer gets plain tensors that share the master shards' storage, so it knows nothing of FSDP.

    One that needs whole tensors gets those that this rank owns instead. All ranks must make this together.
    """

    def __init__(
        self,
        model: ParallelModel,
        mesh: Mesh,
        optimizer: OptimizerFactory,
        scheduler: SchedulerFactory | None,
        clip: float | None,
    ) -> None:
        self._root, self._replicas, self.max_grad_norm = model.root, model.replicas, clip
        self.loss_scale = LossScaler(model.root.dtype)
        trained = [spec for spec in model.table.values() if spec.trains]
        if not trained:
            raise Refusal(ALL_FROZEN)
        self.shards = [
            self._master_shard(spec, [shard.local for shard in own], mesh.rank)
            for spec, own in local_shards(model.table, mesh.rank)
            if spec.trains
        ]
        self.optimizer: optim.Optimizer | None = None
        self.scheduler: LRScheduler | None = None
        self._owned: OwnedTensors | None = None
        self._newton_schulz: ShardedNewtonSchulz | None = None
        self.updates, self._make_scheduler = 0, scheduler
        self.updates_begun = 0
        """Counted in this process. An update that fails leaves the weights and the optimizer's state half changed."""
        self._rank = mesh.rank
        _set_roles(self.shards, model)
        self._build(optimizer, trained, mesh)
        run_on_all("Engine", self._prepare)
        paths = sorted({spec.path for spec in trained})
        local_paths = [path for path in paths if self._parameter(path).requires_grad]  # others are other stages'
        self._parameters = [*map(self._parameter, local_paths)]
        self.used = UsedParameters(paths, local_paths, all(is_vision(model.root.model, own.name) for own in trained))
        model.data_parallel.on_first_unshard(local_paths, self.used.watch)

    def _build(self, factory: OptimizerFactory, trained: list[ParamSpec], mesh: Mesh) -> None:
        """Make the optimizer on the shards, and again on whole tensors if it turns out to need them."""
        masters = {shard.spec.name: shard.value for shard in self.shards}
        split = [spec for spec in trained if len(spec.chunks) > 1]

        def make_on_shards() -> tuple[Needs, int]:
            if not masters:
                return Needs.SHARDS, 0
            self.optimizer = optimizer = _make_optimizer(factory, list(masters.items()))
            _refuse_if_step_needs_arguments(optimizer)
            if not (isinstance(optimizer, Muon) or any(spec.placement.axes for spec in trained)):
                return Needs.SHARDS, 0
            return needs_of(optimizer, factory, list(masters.items()), bool(split)), getattr(optimizer, "block_size", 0)

        needs, block_size = max(all_gather_call("Engine", make_on_shards))
        if needs == Needs.NEWTON_SCHULZ:
            self._newton_schulz = ShardedNewtonSchulz(trained, masters, mesh, self._root.dtype)
        elif needs > Needs.NEWTON_SCHULZ:
            by_spec = (
                block_ranges(spec, block_size) if needs == Needs.BLOCKS else [RowRange.of(spec)] for spec in split
            )
            if ranges := assign_owners([rows for own in by_spec for rows in own], prod, one_each=True):
                self._rebuild_on(OwnedTensors(ranges, masters, mesh, needs == Needs.TENSORS_AT_ONCE), factory)

    def _rebuild_on(self, owned: OwnedTensors, factory: OptimizerFactory) -> None:
        wanted = self._taken_names()
        self.optimizer, self._owned = None, owned

        def make() -> set[str]:
            named = [(tensor.spec.name, tensor.value) for tensor in self.tensors]
            if any(name in wanted for name, _ in named):  # torch refuses to make an optimizer of nothing
                self.optimizer = _make_optimizer(factory, named)
            return self._taken_names()

        with owned.with_values():
            owned.keep_only(set().union(*all_gather_call("Engine", make)))

    def left_out_names(self) -> list[str]:
        """Return the trainable parameters that no rank's optimizer has taken. This is a collective."""
        ranks = all_gather_call("Engine", lambda: ({shard.spec.name for shard in self.shards}, self._taken_names()))
        given, taken = (set[str]().union(*each) for each in zip(*ranks, strict=True))
        return sorted(given - taken)

    def _taken_names(self) -> set[str]:
        taken = {value for group in self.optimizer.param_groups for value in group["params"]} if self.optimizer else ()
        return {tensor.spec.name for tensor in self.tensors if tensor.value in taken}

    def _prepare(self) -> None:
        if not (optimizer := self.optimizer):
            return
        if isinstance(optimizer, Muon) and self._newton_schulz:
            vars(optimizer)["orthogonalize_grads"] = self._newton_schulz
        enable_fused_optimizer(optimizer, optim.AdamW if isinstance(optimizer, Muon) else None)
        if self._make_scheduler:
            self.scheduler = self._make_scheduler(optimizer)
            _refuse_if_step_needs_arguments(self.scheduler)

    @property
    def tensors(self) -> list[OptimizedTensor]:
        """What the optimizer's function was given."""
        tensors, owned = [], self._owned
        for shard in self.shards:
            spec, name, within = shard.spec, shard.spec.name, Region.whole(shard.region.size)
            if not owned or name in owned.in_place:
                held, saved = (
                    [Shard(region, local.translate(shard.region, within)) for region, local in shards]
                    for shards in (spec.shards_of(self._rank), spec.owned_by(self._rank))
                )
                tensors.append(OptimizedTensor(spec, shard.value, held, saved))
            elif rows := owned.own.get(name):
                held = [Shard(rows.region, Region.whole(rows.region.size))]
                tensors.append(OptimizedTensor(spec, owned.values[name], held, held))
        return tensors

    @property
    def lr(self) -> float:
        """The first group's learning rate, or NaN on a rank that has none."""
        rate = self.optimizer.param_groups[0].get("lr") if self.optimizer else None
        return nan if rate is None else float(rate)

    @phase("update")
    def squared_grad_norm(self) -> float:
        """Return this rank's part of the squared gradient norm. Of a region's replicas, only its owner counts it."""
        by_device = defaultdict[torch.device, list[torch.Tensor]](list)
        for shard in self.shards:
            if (grad := shard.grad) is not None:
                by_device[grad.device] += [region.of(grad) for region in shard.counted]
        return sum(_squared_norm(grads) for grads in by_device.values() if grads)

    @phase("update")
    def step(self, factor: float, unused: set[str], also: Callable[[], None] | None = None) -> None:
        """Update with the gradients times `factor`. Parameters that no rank has used get none, as in one process.

        `also` changes weights that have no gradient, as a part of the same update.
        """
        for shard in self.shards:
            grad = None if shard.spec.path in unused else shard.grad
            shard.value.grad = None if grad is None else shard.region.of(grad)
        grads = [grad for shard in self.shards if (grad := shard.value.grad) is not None]
        self.updates_begun += 1
        try:
            self._update(grads, factor)
        except torch.OutOfMemoryError as error:  # the optimizer's first step makes its state
            add_oom_advice(error)
            raise
        if also:
            also()
        self._replicas.broadcast_params()
        self.updates += 1
        if self.scheduler:
            self.scheduler.step()

    def _update(self, grads: list[torch.Tensor], factor: float) -> None:
        if self._owned:
            if grads:
                compat.foreach_mul_(grads, factor)
            self._owned.step(self.optimizer)
        elif self.optimizer:
            step_on_scaled_grads(self.optimizer, grads, factor)
        if self._newton_schulz and not isinstance(self.optimizer, Muon):
            self._newton_schulz({})  # only to join the collectives

    def zero_grad(self) -> None:
        for shard in self.shards:
            shard.value.grad = None
        for parameter in self._parameters:
            parameter.grad = None
        self.used.clear()

    def restore_schedule(self, updates: int, options: list[dict[str, Any]]) -> None:
        """Give each parameter group its options, as they were after so many updates.

        A scheduler's own state is by group, and ranks differ in their groups. So a new one is stepped that far.
        """
        self.updates = updates
        groups = list(zip(self.optimizer.param_groups, options, strict=True)) if self.optimizer else []
        if self.optimizer and self._make_scheduler:
            for group, saved in groups:
                group["lr"] = saved.get("initial_lr", group.pop("initial_lr", group["lr"]))
            with warnings.catch_warnings(action="ignore"):  # that the optimizer hasn't stepped
                self.scheduler = self._make_scheduler(self.optimizer)
                for _ in range(updates):
                    self.scheduler.step()
        for group, saved in groups:
            group.update(saved)

    def rebind_shards(self) -> None:
        """Point at the master shards anew, after offload has moved some to the device. Their state goes there too."""
        for shard in self.shards:
            shard.value.data = local_tensor(self._root, shard.spec)[shard.region.index]
        if self._owned:
            self._owned.release()
        if self.optimizer and self.optimizer.state:
            self.optimizer.load_state_dict(self.optimizer.state_dict())

    def _master_shard(self, spec: ParamSpec, regions: list[Region], rank: int) -> MasterShard:
        region = Region.bounding(regions)
        counted = [shard.local for shard in spec.owned_by(rank)]
        value = nn.Parameter(local_tensor(self._root, spec)[region.index])
        return MasterShard(spec, region, value, counted, self._parameter(spec.path))

    def _parameter(self, path: str) -> torch.Tensor:
        return attrgetter(path)(self._root)


def _squared_norm(tensors: list[torch.Tensor]) -> float:
    """They are on one device. A GPU takes the norms of all in a few launches."""
    most = _MAX_IN_ONE_SUM if tensors[0].is_cpu else inf
    norms = [torch.linalg.vector_norm(each, dim=-1).flatten() for each in tensors if each.numel() > most]
    if whole := [each for each in tensors if each.numel() <= most]:
        norms.append(torch.stack(compat.foreach_norm(whole)))
    return torch.cat(norms).double().square().sum().item()


class UsedParameters:
    """Notes which parameters a loss reaches in a step. The zeros that FSDP needs for the others would hide that."""

    def __init__(self, paths: list[str], local_paths: list[str], needs_images: bool = False) -> None:
        """With `needs_images`, only the tower or projector trains, which a batch of text leaves unused."""
        self._paths, self._num_local, self._needs_images = paths, len(local_paths), needs_images
        self._used: set[str] = set()
        self._context: MicroBatchContext | None = None

    def watch(self, path: str, parameter: torch.Tensor) -> None:
        def note_use(own: torch.Tensor) -> None:
            # The hook also runs where no gradient has come, as for a vision tower that the head's function has taken.
            if own.grad is not None and not (self._context and self._context.got_no_grad):
                self._used.add(path)

        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(note_use)

    @contextmanager
    def watching(self, context: MicroBatchContext) -> Iterator[None]:
        """Surround a backward pass, whose gradients don't count if it runs only to join the collectives."""
        self._context = context
        try:
            yield
        finally:
            self._context = None

    @property
    def misses_any(self) -> bool:
        """Whether a parameter of this rank's stages is unused here."""
        return len(self._used) < self._num_local

    def unused_on_all_ranks(self) -> set[str]:
        """This is a collective."""
        flags = all_reduce_any([path in self._used for path in self._paths])
        if not any(flags) and not self._needs_images:
            raise Refusal("The loss's sum has no gradient. Compute it from `out` without .item() or .detach().")
        return {path for path, is_used in zip(self._paths, flags, strict=True) if not is_used}

    def clear(self) -> None:
        self._used.clear()


class LossScaler:
    """Dynamic loss scaling for fp16: halved at an overflow, and doubled after many steps without one. Else it is 1."""

    _GROWTH_INTERVAL = 1000

    def __init__(self, dtype: torch.dtype) -> None:
        self.is_dynamic = dtype == torch.float16
        self.value = 2.0**14 if self.is_dynamic else 1.0
        self._good_steps = 0

    def scale_for(self, targets: int) -> float:
        """Backward starts from a sum, whose count isn't known yet. A power of two near it keeps the range."""
        return self.value / 2 ** ceil(log2(max(1, targets))) if self.is_dynamic else 1.0

    def update(self, overflowed: bool) -> None:
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if overflowed:
            self.value = max(1.0, self.value / 2)  # any lower, and good gradients would vanish unnoticed
        elif self.is_dynamic and self._good_steps % self._GROWTH_INTERVAL == 0:
            self.value *= 2

    def state(self) -> tuple[float, int] | None:
        return (self.value, self._good_steps) if self.is_dynamic else None

    def restore(self, state: tuple[float, int] | None) -> None:
        if self.is_dynamic and state is not None:
            self.value, self._good_steps = state


def step_on_scaled_grads(optimizer: Any, grads: list[torch.Tensor], factor: float) -> None:
    """Step with `grads` times `factor`. Fused Adam scales them as it reads them, which saves a pass over memory."""
    scales_itself = (
        type(optimizer) in (optim.Adam, optim.AdamW)
        and all(group["fused"] for group in optimizer.param_groups)
        and all(grad.dtype == torch.float32 for grad in grads)  # its scale is an fp32 number
        and len({grad.device for grad in grads}) == 1
        and not (compat.step_pre_hooks(optimizer) or compat.global_step_pre_hooks)  # which would see the gradients
    )
    if not scales_itself:
        if grads:
            compat.foreach_mul_(grads, factor)
        optimizer.step()
        return
    optimizer.grad_scale = torch.full((), 1 / factor, device=grads[0].device, dtype=torch.float32)  # as GradScaler does
    try:
        optimizer.step()
    finally:
        del optimizer.grad_scale


def _set_roles(shards: list[MasterShard], model: ParallelModel) -> None:
    modules = {name: model.modules.innermost(name) for name in model.modules}
    heads = [*model.architecture.output_layers, *(f"heads.{name}" for name in model.root.heads)]
    for shard in shards:
        spec = shard.spec
        set_role(shard.value, role_of((spec.name, *spec.aliases), len(spec.shape), modules, heads), spec.shape)


def _make_optimizer(factory: OptimizerFactory, named: list[tuple[str, nn.Parameter]]) -> optim.Optimizer:
    optimizer = factory(named)
    if not isinstance(optimizer, optim.Optimizer):
        raise Refusal(f"The optimizer function returned a {type(optimizer).__name__}; return a torch optimizer.")
    shards = {value for _, value in named}
    if any(value not in shards for group in optimizer.param_groups for value in group["params"]):
        raise Refusal(
            "The optimizer holds tensors that the engine doesn't train. Build it from the pairs that the function "
            "gets, not from the model: lambda named: torch.optim.AdamW(named, lr=1e-4)."
        )
    return optimizer


def _refuse_if_step_needs_arguments(stepper: optim.Optimizer | LRScheduler) -> None:
    try:
        inspect.signature(type(stepper).step).bind(stepper)
    except TypeError as error:
        raise Refusal(
            f"{type(stepper).__name__}.step() is {error}, which the engine can't give. Use one that needs none; "
            "a scheduler can also be built on engine.optimizer and stepped by you."
        ) from None


class UserParamGuard:
    """Notices gradients that go to a user's own modules, of which the engine trains copies. It keeps none alive."""

    def __init__(self, parameters: Iterable[torch.Tensor], complaint: str) -> None:
        self._parameters, self._complaint = [weakref.ref(parameter) for parameter in parameters], complaint

    def watch(self) -> Callable[[], None]:
        """Return a check that no gradient has reached them since."""
        before = self._versions()

        def check() -> None:
            if any(now not in (None, then) for now, then in zip(self._versions(), before, strict=True)):
                raise Refusal(self._complaint)

        return check

    def _versions(self) -> list[int | None]:
        gradients = (getattr(parameter(), "grad", None) for parameter in self._parameters)
        return [None if gradient is None else compat.tensor_version(gradient) for gradient in gradients]
