"""LoRA's term in a linear layer's output.

peft's own layer wraps the stock one, and so would lie outside the syncs, fusions and repeated heads that the axes put
on that. Here its two matrices become children of the stock layer, under the names that peft saves them by.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from plait.models import linear
from plait.models.token_rows import TOKEN_ROWS

LORA_WEIGHTS = ("lora_A.weight", "lora_B.weight")


class LoraAdapter:
    def __init__(self, layer: Any, rank: int, scale: float, dropout: float) -> None:
        with torch.device("meta"):
            layer.lora_dropout = nn.Dropout(dropout)
            layer.lora_A = nn.Linear(linear.in_features(layer), rank, bias=False)
            layer.lora_B = nn.Linear(rank, linear.out_features(layer), bias=False)
        layer.low_rank, self.scale, self.is_on = self, scale, True
        self.between: Callable[[torch.Tensor], torch.Tensor] = lambda narrow: narrow
        """Takes A's output to where B needs it."""
        layer.register_forward_hook(self._add, with_kwargs=True)

    def _add(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        if not self.is_on:
            return output
        states = (*args, *kwargs.values())[0].to(layer.lora_A.weight.dtype)
        narrow = self.between(layer.lora_A(layer.lora_dropout(states)))
        return output + layer.lora_B(narrow * self.scale).to(output.dtype)


def get_lora_adapter(layer: nn.Module) -> LoraAdapter | None:
    return vars(layer).get("low_rank")


def lora_weight_along(layer: Any, dim: int) -> tuple[torch.Tensor, int]:
    """The matrix, and its dimension, that runs along one of the layer's own weight."""
    return (layer.lora_B.weight, 0) if dim == linear.output_dim(layer) else (layer.lora_A.weight, 1)


def base_weight_name(name: str) -> str:
    """For one of the matrices, or for trained rows, the name of the weight that it changes. Any other name stays."""
    return next(
        (name.removesuffix(own) + "weight" for own in (*LORA_WEIGHTS, TOKEN_ROWS) if name.endswith(f".{own}")), name
    )
