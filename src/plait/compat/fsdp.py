"""FSDP2's private names, behind functions that say what plait needs of them.

The patches that only speed gloo up are in `cpu/gloo.py`. It keeps its pending all-gather as a group's `plait_wait`.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule


def before_reduction(unit: FSDPModule, visit: Callable[[nn.Parameter], None]) -> None:
    """Just before an FSDP unit reduces its gradients, call `visit` on each trainable parameter that has no gradient."""
    group = _parameter_group(unit)
    if group is None:
        return
    post_backward = group.post_backward

    def visit_first(*unused: Any) -> None:
        # A unit that no forward pass ever reaches, such as a vision tower, has nothing gathered.
        if not hasattr(group.fsdp_params[0], "_unsharded_param"):
            return
        if group.reduce_grads:
            visit_missing()
        post_backward()

    def visit_missing() -> None:
        has_fp32 = any(
            managed.unsharded_accumulated_grad is not None
            or (ManagedParam(managed).keeps_dtype and managed.sharded_param.requires_grad)
            for managed in group.fsdp_params
        )
        for managed in group.fsdp_params:
            gathered = managed.unsharded_param
            if gathered.requires_grad and gathered.grad is None and managed.unsharded_accumulated_grad is None:
                visit(gathered)
            if has_fp32 and managed.unsharded_accumulated_grad is None:
                managed.to_accumulated_grad_if_needed()  # sums are fp32, and FSDP reduces only one dtype

    group.post_backward = visit_first


def skip_reduction(unit: FSDPModule) -> None:
    """Have a unit that is on one rank add its gradients straight to the master weights'.

    FSDP would copy them three times, and prepare the first copy on the host for longer than a mixture's block computes.
    """
    group = _parameter_group(unit)
    if group is None:
        return
    post_backward = group.post_backward

    def hand_over_first(*unused: Any) -> None:
        for managed in group.fsdp_params if group.reduce_grads else ():
            if (gradient := take_gradient(managed)) is not None:
                add_gradient(managed, gradient)
        post_backward()

    group.post_backward = hand_over_first


@torch.no_grad()
def take_gradient(managed: Any) -> torch.Tensor | None:
    """Take the gathered parameter's gradient from an `FSDPParam`, so that FSDP has none to reduce."""
    managed.accumulate_unsharded_grad_if_needed()
    gathered = managed.unsharded_param
    gradient = gathered.grad if managed.unsharded_accumulated_grad is None else managed.unsharded_accumulated_grad
    gathered.grad = managed.unsharded_accumulated_grad = None
    return gradient


@torch.no_grad()
def add_gradient(managed: Any, gradient: torch.Tensor) -> None:
    """Add to the gradient of an `FSDPParam`'s master shard."""
    if (master := managed.sharded_param).grad is None:
        master.grad = managed.to_sharded_dtensor(gradient.to(master.dtype).contiguous())
    else:
        master.grad._local_tensor.add_(gradient)


def after_reduction(unit: FSDPModule, visit: Callable[[Any], None]) -> None:
    """Whenever a unit may have reduced its gradients, call `visit` with the event at which they are ready."""
    group = _parameter_group(unit)
    post_backward = group.post_backward

    def visit_afterwards(*unused: Any) -> None:
        post_backward()
        visit(group._post_reduce_event)

    group.post_backward = visit_afterwards


def around_gathering(unit: FSDPModule, before: Callable[[bool], bool], after: Callable[[], None]) -> None:
    """Call `before` as a unit's all-gather starts, and `after` once the current stream has waited for it.

    `before` is told whether this is the backward pass. It returns whether it has put new shards in place on the current
    stream; only then does the all-gather wait for that stream, and only then is `after` called.
    """
    group = _parameter_group(unit)
    unshard, wait_for_unshard = group.unshard, group.wait_for_unshard

    is_reading = False

    def begin(async_op: bool = False) -> None:
        nonlocal is_reading
        if not is_gathered(unit) and before(torch._C._current_graph_task_id() >= 0):
            is_reading = True
            group.comm_ctx.all_gather_copy_in_stream.wait_stream(group.device_handle.current_stream())
        unshard(async_op)

    def end() -> None:
        nonlocal is_reading
        wait_for_unshard()
        if is_reading:
            is_reading = False
            after()

    group.unshard, group.wait_for_unshard = begin, end


def is_gathered(unit: FSDPModule) -> bool:
    """Whether a unit's parameters are unsharded, or their all-gather has started."""
    group = _parameter_group(unit)
    return bool(group.is_unsharded or group._all_gather_result is not None or "plait_wait" in vars(group))


@contextmanager
def without_hooks(units: Iterable[Any]) -> Iterator[None]:
    """Skip FSDP's forward hooks in the units that are unsharded. Other hooks keep their order."""
    paused = []
    for unit in units:
        if (group := _parameter_group(unit)) is None or group.is_unsharded:
            state = unit._get_fsdp_state()
            for handle in (state._pre_forward_hook_handle, state._post_forward_hook_handle):
                hooks = handle.hooks_dict_ref()
                paused.append((hooks, handle.id, hooks[handle.id]))
                hooks[handle.id] = lambda *_: None
    try:
        yield
    finally:
        for hooks, key, hook in paused:
            hooks[key] = hook


def stays_gathered(unit: FSDPModule) -> bool:
    """Whether a unit's parameters stay unsharded after its forward pass."""
    return not _parameter_group(unit)._reshard_after_forward


@dataclass(frozen=True)
class ManagedParam:
    """FSDP's record of one parameter (`FSDPParam`), which says where this rank's shard lies."""

    _managed: Any

    @property
    def parameter(self) -> Any:
        return self._managed.sharded_param

    @property
    def padded_shape(self) -> torch.Size:
        return torch.Size(self._managed.padded_sharded_param_size)

    @property
    def keeps_dtype(self) -> bool:
        return "init_dtype_attrs" in vars(self._managed)

    def keep_dtype(self) -> None:
        """All-gather it without a cast. FSDP has one policy for a whole unit, but its all-gather takes mixed dtypes."""
        settle = self._managed.init_dtype_attrs
        self._managed.init_dtype_attrs = lambda policy: settle(replace(policy, param_dtype=None))

    def follow_module(self) -> None:
        """Make FSDP use the parameter that its module has now."""
        self._managed.reset_sharded_param()

    def keep_in(self, padded: torch.Tensor) -> None:
        """Store the shard in `padded`, and all-gather from there."""
        relocate(self.parameter, padded)
        self.gather_from(padded)

    def keep_in_gathered(self) -> list[torch.Tensor]:
        """Make a shard that has no values yet a part of the gathered parameter, which then is never freed.

        Returns the other ranks' parts. A shard of another dimension than the first stays as it is.
        """
        managed, mesh = self._managed, self._managed.mesh_info
        if managed.fsdp_placement.dim:
            return []
        local, rank = self.parameter._local_tensor, mesh.shard_mesh_rank
        whole = local.new_empty((mesh.shard_mesh_size, *self.padded_shape))
        whole[rank, len(local) :] = 0
        self.keep_in(whole[rank])
        managed.all_gather_outputs, managed.free_unsharded_param = [whole.data.view(-1)], lambda: None
        return [whole[:rank], whole[rank + 1 :]]

    def gather_from(self, padded: torch.Tensor) -> None:
        """All-gather from `padded`, a copy of the shard."""
        self._managed._sharded_param_data = padded.view(-1)


def managed_params(unit: FSDPModule) -> list[ManagedParam]:
    group = _parameter_group(unit)
    return [ManagedParam(managed) for managed in group.fsdp_params] if group else []


def relocate(sharded: Any, padded: torch.Tensor) -> None:
    """Make `padded` hold a DTensor's local values. It still reports the device that it had, as models expect."""
    sharded._local_tensor = padded[: len(sharded._local_tensor)]


def end_backward(root: FSDPModule) -> None:
    """Do for all units what FSDP does as a backward pass ends: reduce and reshard, as each is set to."""
    root._get_fsdp_state()._root_post_backward_final_callback()


def forget_forward_passes(unit: FSDPModule) -> None:
    """Drop the record that FSDP keeps for a backward pass, which grows for ever if none comes."""
    if (group := _parameter_group(unit)) is not None:
        getattr(group.comm_ctx, "post_forward_order", []).clear()
        group._post_forward_indices.clear()


def reset_pass(unit: FSDPModule) -> None:
    """Forget a forward or backward pass that an exception cut short, with its gradients."""
    state: Any = unit._get_fsdp_state()
    state._training_state = idle = type(state._training_state).IDLE
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    if (group := _parameter_group(unit)) is not None:
        group._training_state = idle
        group.plait_abandoned = vars(group).pop("plait_wait", None)  # their other ends may never come
        group._all_gather_result = group._partial_reduce_output = None
        for managed in group.fsdp_params:
            managed.unsharded_accumulated_grad = None
            if hasattr(managed, "_unsharded_param"):
                managed.unsharded_param.grad = None


def end_gathering(unit: FSDPModule) -> None:
    """Complete the all-gather of a unit that was prefetched and not used, whose weights would be stale later."""
    if (group := _parameter_group(unit)) is not None:
        group.wait_for_unshard()


def _parameter_group(unit: Any) -> Any:
    return unit._get_fsdp_state()._fsdp_param_group
