"""Which of a model's frozen weights QLoRA holds quantized."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from plait import compat
from plait.config.quantization import QuantType
from plait.models import linear
from plait.models.experts import find_experts, is_experts
from plait.models.moe import router_modules
from plait.models.structure import find_blocks, tensors_with_names
from plait.names import enclosing


@dataclass(frozen=True)
class Quantization:
    type: QuantType
    weights: Mapping[str, bool]
    """By name, whether a weight is quantized transposed. bitsandbytes turns a `Conv1D` into an `nn.Linear` first."""
    absmax_dtype: torch.dtype
    """An absmax is one of the weights, so the dtype that those are stored in holds it exactly."""

    @classmethod
    def of(cls, type: QuantType, weights: Mapping[str, bool], stored: Mapping[str, torch.dtype]) -> "Quantization":
        return cls(type, weights, common_dtype(weights, stored) if type.bits == 4 else torch.float32)


def common_dtype(weights: Iterable[str], stored: Mapping[str, torch.dtype]) -> torch.dtype:
    """Return the 16-bit dtype that all of these weights are stored in, or else fp32."""
    dtypes = {stored.get(name, torch.float32) for name in weights}
    return dtypes.pop() if dtypes in ({torch.bfloat16}, {torch.float16}) else torch.float32


def quantizable_weights(model: Any) -> dict[str, bool]:
    """Return the blocks' linear layers' weights and stacks of experts, as `Quantization.weights` has them.

    Routers are left out, since they are small and a rounded one chooses other experts. So are tied weights, and
    those that the model's class keeps in fp32, which transformers doesn't quantize in any precision.
    """
    blocks = find_blocks(model)
    routers = router_modules(model)
    found = {
        f"{name}.weight": bool(linear.output_dim(module))
        for name, module in model.named_modules()
        if linear.is_plain(module) and linear.is_linear(module) and not enclosing(name, routers)
    }
    for name, experts in find_experts(model).items():
        found |= {f"{name}.{own}": False for own in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")}
    untied = {names[0] for tensor, names in tensors_with_names(model).items() if not names[1:] and tensor.numel()}
    if isinstance(model, PreTrainedModel):
        is_listed = compat.listed_for_fp32(model, torch.float16)
        untied = {name for name in untied if not is_listed(name)}
    return {name: transposed for name, transposed in found.items() if name in untied and enclosing(name, blocks)}


def unquantized_stacks(model: Any) -> list[str]:
    """Name the modules that stack their experts for code of their own, which would keep them dequantized."""
    return [
        name
        for name, module in model.named_modules()
        if not is_experts(module) and "Expert" in type(module).__name__ and [*module.parameters(recurse=False)]
    ]
