"""Every use of a private name of torch or transformers. Those of FSDP2 are in `compat.fsdp` and `cpu.gloo`."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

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
"""The names, by module, that the pickled metadata of a distributed checkpoint refers to, besides dtypes."""

# torch 2.13 has renamed these two, and warns of the old names.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


# A step calls these often, so they are bound once, and have no wrapper.
foreach_mul_, foreach_norm = torch._foreach_mul_, torch._foreach_norm
step_pre_hooks = attrgetter("_optimizer_step_pre_hooks")
global_step_pre_hooks = _global_optimizer_pre_hooks
is_view: Callable[[torch.Tensor], bool] = torch.Tensor._is_view
tensor_version: Callable[[torch.Tensor], int] = attrgetter("_version")
"""Returns how often a tensor has been written in place."""
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
cpu_flash_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
"""SDPA's CPU kernel, which returns its output and logsumexp."""
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
onednn_linear: Callable[..., torch.Tensor] = nn.functional.linear
if hasattr(torch.ops.mkldnn, "_linear_pointwise"):  # not every build has oneDNN
    onednn_linear = partial(torch.ops.mkldnn._linear_pointwise, attr="none", scalars=[], algorithm="")


def onednn_packed(weight: torch.Tensor, rows: int) -> torch.Tensor:
    """Return a copy of an `[out, in]` weight for `onednn_linear`, laid out for products with about so many rows."""
    packed: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return packed


def end_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Tell the GPU's allocator that the capture of a CUDA graph has ended."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


def set_allocator_settings(settings: str) -> None:
    """Configure the GPU's allocator, which may have read its environment variable before plait could set it."""
    torch._C._accelerator_setAllocatorSettings(settings)


def storage_info(file: str, offset: int, length: int) -> Any:
    """Return the record that tells a distributed checkpoint where one tensor is stored."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def dump_nccl_trace() -> bytes:
    """Return the pickled buffer of NCCL's flight recorder. Only builds of torch that have NCCL can."""
    return torch._C._distributed_c10d._dump_nccl_trace()  # type: ignore[attr-defined]


def process_groups() -> list[Any]:
    return list(torch.distributed.distributed_c10d._world.pg_map)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """List the tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def with_copies(
    value: Any, is_copied: Callable[[torch.Tensor], bool], copy: Callable[[torch.Tensor], torch.Tensor] = torch.clone
) -> Any:
    """Return `value` with some of its nested tensors copied. One that occurs twice is copied once."""
    copies = {tensor: copy(tensor) for tensor in dict.fromkeys(tensors_in(value)) if is_copied(tensor)}
    return tree_map_only(torch.Tensor, lambda tensor: copies.get(tensor, tensor), value) if copies else value


def flash_forward(
    qkv: Sequence[Any], sizes: Sequence[Any], scale: float | None, window: int | None, dropout: float
) -> Any:
    """Run causal flash attention. torch's public `varlen_attn` has no dropout, and in 2.11 no grouped queries.

    `sizes` are the queries' and the keys' `cu_seqlens`, and then their `max_seqlen`.
    """
    options = _flash_options(scale, window)
    return torch.ops.aten._flash_attention_forward(*qkv, *sizes, dropout, True, False, **options)[:3]


def flash_backward(
    grad_output: Any,
    results: Sequence[Any],
    qkv: Sequence[Any],
    sizes: Sequence[Any],
    scale: float | None,
    window: int | None,
    dropout: float,
) -> Any:
    options = _flash_options(scale, window)
    return torch.ops.aten._flash_attention_backward(
        grad_output, *qkv, *results[:2], *sizes, dropout, True, results[2], grad_output.new_empty(0), **options
    )


def _flash_options(scale: float | None, window: int | None) -> dict[str, Any]:
    return {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})


def cudnn_forward(qkv: Sequence[Any], scale: float | None) -> Any:
    """Run cuDNN's causal attention, and return its output and logsumexp."""
    return torch.ops.aten._scaled_dot_product_cudnn_attention(*qkv, None, True, 0.0, True, scale=scale)[:2]


def cudnn_backward(grad_output: Any, output: Any, logsumexp: Any, qkv: Sequence[Any], scale: float | None) -> Any:
    no_seed, length = grad_output.new_empty((), dtype=torch.int64), grad_output.shape[2]
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        grad_output, *qkv, output, logsumexp, no_seed, no_seed, None, None, None, length, length, 0.0, True, scale=scale
    )


def efficient_forward(qkv: Sequence[Any], scale: float) -> Any:
    """Run causal memory-efficient attention, and return its output and logsumexp."""
    return torch.ops.aten._scaled_dot_product_efficient_attention(*qkv, None, True, 0.0, True, scale=scale)[:2]


def efficient_backward(grad_output: Any, output: Any, logsumexp: Any, qkv: Sequence[Any], scale: float) -> Any:
    no_seed, wanted = grad_output.new_empty((), dtype=torch.int64), [True, True, True, False]
    return torch.ops.aten._scaled_dot_product_efficient_attention_backward(
        grad_output, *qkv, None, output, logsumexp, no_seed, no_seed, 0.0, wanted, True, scale=scale
    )[:3]


def mark_dynamic(tensor: torch.Tensor, dim: int) -> None:
    """Have `torch.compile` expect other sizes in this dimension from the start."""
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def recompile_limit(graphs: int) -> AbstractContextManager[Any]:
    """Inside, `torch.compile` makes at least this many graphs of one function before it gives up."""
    config = torch._dynamo.config
    patch: AbstractContextManager[Any] = config.patch(recompile_limit=max(graphs, config.recompile_limit))
    return patch


def prefer_older_graphs() -> None:
    """Have `torch.compile` run the oldest graph that fits, so that a recomputation meets the one that forward ran."""
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]


@contextmanager
def on_fake_tensors(inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """In a backend of `torch.compile`, give its inputs as fake tensors with symbolic sizes, and compute with such."""
    mode: Any = torch._guards.TracingContext.get().fake_mode
    fakes = [torch._dynamo.utils.to_fake_tensor(each, mode) if torch.is_tensor(each) else each for each in inputs]
    with mode, enable_python_dispatcher():
        yield fakes


class _OperatorRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Any] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if result is None or tensors_in(result):  # others only ask for a size or a device
            self.operators.append(func)
        return result


@contextmanager
def recording_operators() -> Iterator[list[Any]]:
    with _OperatorRecorder() as recorder:
        yield recorder.operators


def has_effects(operator: Any) -> bool:
    """Return whether an operator writes into an argument, or may draw random numbers."""
    return bool(operator._schema.is_mutable or torch.Tag.nondeterministic_seeded in operator.tags)


def compile_subgraph(graph: torch.fx.GraphModule, fakes: list[Any], options: dict[str, Any]) -> Any:
    """In a backend of `torch.compile`, give a part of the graph to inductor."""
    # Backward is compiled later, and then reads from the context which buffers it may overwrite. So none is shared.
    context = torch._guards.TracingContext(torch._guards.TracingContext.get().fake_mode)
    with torch._guards.tracing(context):
        return torch._inductor.compile(graph, fakes, options)


def compiler_switch() -> str | None:
    """Return the environment variable that has switched `torch.compile` off, if one has."""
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


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules at once."""
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return any(getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)


def clear_module(module: nn.Module) -> None:
    for members in (module._modules, module._parameters, module._buffers):
        members.clear()


def call_with_tensors(module: nn.Module, tensors: dict[str, torch.Tensor], call: Callable[[], Any]) -> Any:
    """Call with other tensors in the place of a module's own. torch 2.11 can compile no write into `vars(module)`."""
    parameters: dict[str, Any] = module._parameters
    before = {name: parameters.get(name) for name in tensors}
    for name, tensor in tensors.items():
        # A quantized weight is no parameter, but an attribute of the class.
        (vars(module) if before[name] is None else parameters)[name] = tensor
    try:
        return call()
    finally:
        for name, own in before.items():
            if own is None:
                del vars(module)[name]
            else:
                parameters[name] = own


def first_forward_hook(module: nn.Module) -> Any:
    return next(iter(module._forward_hooks.values()), None)


def has_hooks(module: nn.Module) -> bool:
    """Return whether code other than transformers' own output recorder runs around this module's forward."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


# --- transformers ---


def construct(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Build a model of a known class as `from_config` does, with eager attention and experts, which all models have."""
    with without_timm():
        return model_class._from_config(
            config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
        )


class TimmTower(nn.Module):
    """Stands in for a vision tower of timm, which text doesn't reach and no config key shrinks."""


@contextmanager
def without_timm() -> Iterator[None]:
    """Build wrappers with a `TimmTower` in place of such a tower, so that they open where timm isn't installed."""
    from transformers import AutoModel
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    build = AutoModel.from_config

    def from_config(config: Any, **options: Any) -> Any:
        is_timm = MODEL_MAPPING_NAMES.get(config.model_type) == "TimmWrapperModel"
        return TimmTower() if is_timm else build(config, **options)

    with mock.patch.object(AutoModel, "from_config", from_config):
        yield


@contextmanager
def without_bitsandbytes_in_peft() -> Iterator[None]:
    """For a model that has none of its layers. peft would import it to look for them, which takes over a second."""
    from peft.tuners.lora import model

    with mock.patch.multiple(model, create=True, is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False):
        yield


def set_attention(model: nn.Module, name: str, only: Callable[[str], bool] = lambda path: True) -> None:
    """Set `attn_implementation` without asking whether the model supports it, which the probe finds out."""
    for config in _configs(model, only):
        config._attn_implementation_internal = name


def _configs(model: nn.Module, only: Callable[[str], bool] = lambda path: True) -> Iterator[Any]:
    from transformers import PreTrainedConfig

    for path, module in model.named_modules():
        if only(path) and isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            yield config


def swap_packed_sequence_finder(finder: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    """Replace the function by which masks find packed sequences in `position_ids`, and return the previous one."""
    from transformers import masking_utils

    before, masking_utils.find_packed_sequence_indices = masking_utils.find_packed_sequence_indices, finder
    return before


def block_class_names(model: nn.Module) -> set[str]:
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def possible_ties(model: Any) -> dict[str, str]:
    """Map each tensor that `tie_word_embeddings` would tie to the one that it would be tied to."""
    return dict(model._tied_weights_keys or {})


def listed_for_fp32(model: Any, dtype: torch.dtype) -> Callable[[str], bool]:
    """Return a test of whether `_keep_in_fp32_modules`, or its strict form, covers a tensor's name at this dtype."""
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
    """Return patterns of the keys that weight files may have and the model has no use for."""
    return [*(model._keys_to_ignore_on_load_unexpected or ()), *_COMPUTED]


def keys_that_may_be_missing(model: Any) -> list[str]:
    """Return patterns of the keys that the model's class doesn't expect weight files to have."""
    return [*(model._keys_to_ignore_on_load_missing or ()), *_COMPUTED]
