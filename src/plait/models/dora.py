"""DoRA: a layer computes with `magnitude * (W + scale * BA) / norm`, where each output has a magnitude and a norm.

As in peft, the norms are constants to autograd. They follow from products of the adapter's rank, so BA is never built.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from plait.models import linear
from plait.models.lora_layers import MAGNITUDES, LoraAdapter, get_lora_adapter, in_weight_order

SquaredNorms = Callable[[Tensor, Tensor], Tensor]
"""Takes the parts of A and B that go with this rank's weight, and returns its term of each output's squared norm."""

_CAST_AT_ONCE = 2**20


def _own_weight(layer: Any) -> Tensor:
    return in_weight_order(layer, layer.weight)


def _own_forward(layer: Any, input: Tensor) -> Tensor:
    output: Tensor = layer.forward(input)
    return output


def _unsharded(squared_norms: SquaredNorms, down: Tensor, up: Tensor) -> Tensor:
    return squared_norms(down, up)


class DoraAdapter(LoraAdapter):
    """Adds LoRA's term to a linear layer's output, and then rescales all of that output but the bias."""

    def __init__(self, layer: Any, rank: int, scale: float, dropout: float) -> None:
        super().__init__(layer, rank, scale, dropout)
        layer.register_parameter(MAGNITUDES, nn.Parameter(torch.empty(linear.out_features(layer), device="meta")))
        self.base_weight: Callable[[Any], Tensor] = _own_weight
        """Returns the layer's local weight as [out, in]. A fusion has moved it into another layer."""
        self.base_forward: Callable[[Any, Tensor], Tensor] = _own_forward
        """Runs the layer once more, without its hooks."""
        self.bias_factor = 1.0
        """It is 0 where the layer's output lacks the bias, which another rank or the activation adds."""
        self.sum_over_shards: Callable[[SquaredNorms, Tensor, Tensor], Tensor] = _unsharded
        """Where the weight's inputs are sharded, this adds up the ranks' terms of the squared norms."""
        self.norms: Callable[[Any], Tensor] = self._norms
        """Returns the norm of each of the layer's outputs."""
        self.keeps_norms = False
        self.kept_norms: Tensor | None = None

    def _adapt(self, layer: Any, input: Tensor, output: Tensor) -> Tensor:
        dropped = layer.lora_dropout(input.to(layer.lora_A.weight.dtype))
        update = self._update(layer, dropped).to(output.dtype)
        scaled = output = output + update
        if layer.lora_dropout.training and layer.lora_dropout.p:  # peft rescales what the dropped input gives
            scaled = self.base_forward(layer, dropped.to(input.dtype)) + update
        if layer.bias is not None:
            scaled = scaled - layer.bias.to(output.dtype) * self.bias_factor
        # The factor is near 1, so only its difference from 1 survives 16 bits. A row of zeros has no direction to keep.
        norms = self.norms(layer)
        gain = (getattr(layer, MAGNITUDES) - norms) / norms.where(norms > 0, inf)
        return torch.addcmul(output, scaled, gain.to(output.dtype))

    def _norms(self, layer: Any) -> Tensor:
        if torch.compiler.is_compiling() or not self.keeps_norms:  # a block and its recomputation need one graph
            return self._compute_norms(layer)
        if self.kept_norms is None:
            self.kept_norms = self._compute_norms(layer)
        return self.kept_norms

    def _compute_norms(self, layer: Any) -> Tensor:
        with torch.no_grad():
            own = partial(_squared_norms, self.base_weight(layer), self.scale)
            return self.sum_over_shards(own, layer.lora_A.weight, layer.lora_B.weight).clamp(min=0).sqrt()


def _squared_norms(weight: Tensor, scale: float, down: Tensor, up: Tensor) -> Tensor:
    """For each row, |W + sBA|^2 = |W|^2 + <2 W A^T + sB A A^T, sB>."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    overlap = (weight @ down.T.to(weight.dtype)).to(wide)
    down, up = down.to(wide), up.to(wide) * scale
    return squared_row_norms(weight, wide) + ((2 * overlap + up @ (down @ down.T)) * up).sum(1)


def empty_norms(layer: Any) -> Tensor:
    """Return a tensor with the shape and dtype of a layer's norms."""
    magnitudes: Tensor = getattr(layer, MAGNITUDES)
    return magnitudes.new_empty(magnitudes.shape, dtype=torch.promote_types(magnitudes.dtype, torch.float32))


def squared_row_norms(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Add up in `dtype`. Only a GPU reads 16 bits straight into fp32, so otherwise a few rows are cast at a time."""
    is_cast = dtype != matrix.dtype and (matrix.is_cpu or dtype == torch.float64)
    parts = matrix.split(-(-_CAST_AT_ONCE // max(1, matrix.shape[1]))) if is_cast else [matrix]
    return torch.cat([torch.linalg.vector_norm(part, dim=1, dtype=dtype) for part in parts]).square()


def row_norms(layer: Any) -> Tensor:
    """Return the magnitudes with which a whole layer stays as it is."""
    return _own_weight(layer).detach().norm(dim=1)


def with_magnitudes(layer: nn.Module, weight: Tensor, magnitudes: Tensor) -> Tensor:
    """Rescale a weight into which LoRA's update has been merged."""
    rows = in_weight_order(layer, weight)
    norms = rows.norm(dim=1)
    return in_weight_order(layer, rows * (magnitudes / norms.where(norms > 0, inf))[:, None])


def get_dora_adapter(module: nn.Module) -> DoraAdapter | None:
    adapter = get_lora_adapter(module)
    return adapter if isinstance(adapter, DoraAdapter) else None


def dora_adapters(root: nn.Module) -> list[DoraAdapter]:
    return list(filter(None, map(get_dora_adapter, root.modules())))


@contextmanager
def keeping_norms(adapters: Sequence[DoraAdapter]) -> Iterator[None]:
    """Inside, no weight may change, and each layer computes its norms once for all micro-batches or decoded tokens."""
    own = [adapter for adapter in adapters if not adapter.keeps_norms]
    for adapter in own:
        adapter.keeps_norms = True
    try:
        yield
    finally:
        for adapter in own:
            adapter.keeps_norms, adapter.kept_norms = False, None
