"""Every use of a private name of torch or transformers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves, tree_map_only

# --- torch ---

CHECKPOINT_METADATA = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}
"""By module, what the pickled metadata of a distributed checkpoint is made of, besides dtypes."""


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
        has_sums = any(managed.unsharded_accumulated_grad is not None for managed in group.fsdp_params)
        for managed in group.fsdp_params if group.reduce_grads else ():
            gathered = managed.unsharded_param
            if gathered.requires_grad and gathered.grad is None and managed.unsharded_accumulated_grad is None:
                visit(gathered)
            if has_sums and managed.unsharded_accumulated_grad is None:
                managed.to_accumulated_grad_if_needed()  # sums are fp32, and FSDP reduces only one dtype
        post_backward()

    group.post_backward = visit_first


def after_reduction(unit: FSDPModule, visit: Callable[[Any], None]) -> None:
    """Whenever a unit may have reduced its gradients, call `visit` with the event at which they are ready."""
    group = _parameter_group(unit)
    post_backward = group.post_backward

    def visit_afterwards(*unused: Any) -> None:
        post_backward()
        visit(group._post_reduce_event)

    group.post_backward = visit_afterwards


def around_gathering(unit: FSDPModule, before: Callable[[bool], bool], after: Callable[[], None]) -> None:
    """`before` is told whether it is for backward, and says whether it has put shards in place on the current stream.

    By `after`, that stream has waited until they were read.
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
    """Or about to be."""
    group = _parameter_group(unit)
    return bool(group.is_unsharded or group._all_gather_result is not None or "plait_wait" in vars(group))


def stays_gathered(unit: FSDPModule) -> bool:
    """After a forward pass."""
    return not _parameter_group(unit)._reshard_after_forward


@dataclass(frozen=True)
class Slot:
    """Where FSDP looks for this rank's shard of one parameter."""

    _managed: Any

    @property
    def parameter(self) -> Any:
        return self._managed.sharded_param

    @property
    def padded_shape(self) -> torch.Size:
        return torch.Size(self._managed.padded_sharded_param_size)

    def follow_module(self) -> None:
        """Take the parameter that its module has now."""
        self._managed.reset_sharded_param()

    def keep_in(self, padded: torch.Tensor) -> None:
        relocate(self.parameter, padded)
        self.gather_from(padded)

    def gather_from(self, padded: torch.Tensor) -> None:
        self._managed._sharded_param_data = padded.view(-1)


def slots_of(unit: FSDPModule) -> list[Slot]:
    group = _parameter_group(unit)
    return [Slot(managed) for managed in group.fsdp_params] if group else []


def relocate(sharded: Any, padded: torch.Tensor) -> None:
    """Make `padded` hold a DTensor's own numbers. It still reports the device that it had, as models expect."""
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


def gather_in_place(unit: FSDPModule, fewest: int, start: Callable[[list[Any], Any], Callable[[], None]]) -> None:
    """If a unit has `fewest` elements, `start` gets pairs of a whole and its shard, and their group, and returns a wait.

    FSDP would copy the shards into a buffer, gather that, and copy the result out.
    """
    group = _parameter_group(unit)
    if group is None or sum(managed.sharded_param.numel() for managed in group.fsdp_params) < fewest:
        return
    ranks = group._all_gather_process_group

    @torch.no_grad()
    def unshard(*_: Any, **__: Any) -> None:
        if is_gathered(unit):
            return
        pairs = []
        for managed in group.fsdp_params:
            (shard,) = managed.all_gather_inputs
            managed.init_all_gather_outputs([shard.numel()], [shard.dtype], ranks.size(), group.device)
            managed.alloc_all_gather_outputs()
            pairs.append((managed.all_gather_outputs[0].data, shard))  # autograd must not see it as an edit
        group.plait_wait = start(pairs, ranks)

    def wait_for_unshard() -> None:
        if (wait := vars(group).pop("plait_wait", None)) is not None:
            wait()
            for managed in group.fsdp_params:
                managed.init_unsharded_param()
            group._to_unsharded()

    if ranks.size() > 1:
        group.unshard, group.wait_for_unshard = unshard, wait_for_unshard


def end_gathering(unit: FSDPModule) -> None:
    """Of a unit that was sent for, and then not used. Its weights would be stale at its next use."""
    if (group := _parameter_group(unit)) is not None:
        group.wait_for_unshard()


@cache
def offer_gradients() -> None:
    """From now on, FSDP hands a buffer that has a list `gradients` the gradients themselves, in place of copies."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives

    copy_in = collectives.foreach_reduce_scatter_copy_in

    def offer(unsharded_grads: list[torch.Tensor], reduce_scatter_input: Any, world_size: int) -> None:
        if world_size > 1 and hasattr(reduce_scatter_input, "gradients"):
            reduce_scatter_input.gradients.extend(unsharded_grads)
            reduce_scatter_input.untyped_storage().resize_(0)
        else:
            copy_in(unsharded_grads, reduce_scatter_input, world_size)

    collectives.foreach_reduce_scatter_copy_in = offer


def _parameter_group(unit: Any) -> Any:
    return unit._get_fsdp_state()._fsdp_param_group


def edits_of(tensor: torch.Tensor) -> int:
    """How often a tensor has been written in place."""
    return tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def with_copies(
    value: Any, is_copied: Callable[[torch.Tensor], bool], copy: Callable[[torch.Tensor], torch.Tensor] = torch.clone
) -> Any:
    """`value` with copies of some tensors in its tuples, lists and dicts. One that occurs twice is copied once."""
    copies = {tensor: copy(tensor) for tensor in dict.fromkeys(tensors_in(value)) if is_copied(tensor)}
    return tree_map_only(torch.Tensor, lambda tensor: copies.get(tensor, tensor), value) if copies else value


def multiply_all(tensors: list[torch.Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def onednn_linear(states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


def flash_forward(
    states: Sequence[Any], bounds: Any, longest: int, scale: float | None, window: int | None, dropout: float
) -> Any:
    """torch's public `varlen_attn` has no dropout, nor in 2.11 shared key heads."""
    rows, options = (bounds, bounds, longest, longest), _flash_options(scale, window)
    return torch.ops.aten._flash_attention_forward(*states, *rows, dropout, True, False, **options)[:3]


def flash_backward(
    slopes: Any,
    results: Sequence[Any],
    states: Sequence[Any],
    bounds: Any,
    longest: int,
    scale: float | None,
    window: int | None,
    dropout: float,
) -> Any:
    rows, options = (bounds, bounds, longest, longest), _flash_options(scale, window)
    return torch.ops.aten._flash_attention_backward(
        slopes, *states, *results[:2], *rows, dropout, True, results[2], slopes.new_empty(0), **options
    )


def _flash_options(scale: float | None, window: int | None) -> dict[str, Any]:
    return {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})


def cudnn_forward(states: Sequence[Any], scale: float | None) -> Any:
    """Causal attention, and its softmax's log-sums."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(*states, None, True, 0.0, True, scale=scale)[:2]


def cudnn_backward(slopes: Any, output: Any, log_sums: Any, states: Sequence[Any], scale: float | None) -> Any:
    no_seed, length = slopes.new_empty((), dtype=torch.int64), slopes.shape[2]
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        slopes, *states, output, log_sums, no_seed, no_seed, None, None, None, length, length, 0.0, True, scale=scale
    )


def let_vary(tensor: torch.Tensor, dim: int) -> None:
    """Have `torch.compile` expect other sizes there from the start."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def compile_errors() -> tuple[type[Exception], ...]:
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def has_hooks(module: nn.Module) -> bool:
    """Whether code other than transformers' own output recorder runs around this module's forward."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


# --- transformers ---


def construct(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """A model of a known class, as `from_config` builds it, with the code paths that every model has."""
    return model_class._from_config(config, dtype=dtype, attn_implementation="eager", experts_implementation="eager")


def set_attention(model: nn.Module, name: str) -> None:
    """Switch attention without asking the model whether it can: a probe has the last word on that."""
    for config in _configs(model):
        config._attn_implementation_internal = name


def _configs(model: nn.Module) -> Iterator[Any]:
    from transformers import PreTrainedConfig

    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            yield config


def swap_row_finder(finder: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    """Set how the mask code numbers packed rows from their positions, and return the way that it had."""
    from transformers import masking_utils

    before, masking_utils.find_packed_sequence_indices = masking_utils.find_packed_sequence_indices, finder
    return before


def block_class_names(model: nn.Module) -> set[str]:
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def possible_ties(model: Any) -> dict[str, str]:
    """Which tensor is tied to which when the config says so."""
    return dict(model._tied_weights_keys or {})


def initialise(owner: Any, module: nn.Module) -> None:
    """Run the initialiser of the model `owner` on one of its modules."""
    owner._init_weights(module)


def remember_conversions(model: Any, conversions: list[Any]) -> None:
    """Make transformers save this model's tensors under the keys that they were loaded from."""
    model._weight_conversions = conversions


def keys_ignored_on_load(model: Any) -> list[str]:
    """Patterns of keys that weight files may have and the model has no use for."""
    return [
        *(model._keys_to_ignore_on_load_unexpected or ()),
        r"inv_freq$",
        r"position_ids$",
        r"masked_bias$",
    ]
