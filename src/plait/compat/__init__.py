"""Every use of a private name of torch or transformers, but for those of FSDP2."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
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

# torch 2.13 has renamed these two, and warns of the old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def set_allocator_settings(settings: str) -> None:
    """The environment variable is read only once, which may have been before plait had a say."""
    torch._C._accelerator_setAllocatorSettings(settings)


def storage_info(file: str, offset: int, length: int) -> Any:
    """Where a distributed checkpoint has put one tensor."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def process_groups() -> list[Any]:
    return list(torch.distributed.distributed_c10d._world.pg_map)


def tensor_version(tensor: torch.Tensor) -> int:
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


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Have `torch.compile` expect other sizes there from the start."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def compiler_switch() -> str | None:
    """The variable by which `torch.compile` is switched off, if it is."""
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return "TORCHDYNAMO_DISABLE"
    return (
        "TORCH_COMPILE_DISABLE"
        if torch._dynamo.config.disable or os.environ.get("TORCH_COMPILE_DISABLE") == "1"
        else None
    )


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


def swap_packed_sequence_finder(finder: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    """Set how the mask code numbers packed rows from their positions, and return the way that it had."""
    from transformers import masking_utils

    before, masking_utils.find_packed_sequence_indices = masking_utils.find_packed_sequence_indices, finder
    return before


def block_class_names(model: nn.Module) -> set[str]:
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def possible_ties(model: Any) -> dict[str, str]:
    """Which tensor is tied to which when the config says so."""
    return dict(model._tied_weights_keys or {})


def listed_for_fp32(model: Any, dtype: torch.dtype) -> Callable[[str], bool]:
    """Whether `_keep_in_fp32_modules`, or its strict form, covers a tensor's name in a model of this dtype."""
    globs = [*(model._keep_in_fp32_modules_strict or ())]
    globs += (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    return lambda name: any(re.search(glob.replace("*", ".*"), name) for glob in globs)


def init_weights(owner: Any, module: nn.Module) -> None:
    """Run the initialiser of the model `owner` on one of its modules."""
    owner._init_weights(module)


def remember_conversions(model: Any, conversions: list[Any]) -> None:
    """Make transformers save this model's tensors under the keys that they were loaded from."""
    model._weight_conversions = conversions


_COMPUTED = (r"inv_freq$", r"position_ids$", r"masked_bias$")


def keys_ignored_on_load(model: Any) -> list[str]:
    """Patterns of keys that weight files may have and the model has no use for."""
    return [*(model._keys_to_ignore_on_load_unexpected or ()), *_COMPUTED]


def keys_that_may_be_missing(model: Any) -> list[str]:
    """Patterns of keys that the model's class doesn't expect weight files to have."""
    return [*(model._keys_to_ignore_on_load_missing or ()), *_COMPUTED]
