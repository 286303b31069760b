"""A few rows of the embeddings and the head that train under LoRA, while their tables stay frozen.

peft copies the whole table for each call, and so takes a gradient for all of it. Here the rows' results replace
those of the stock layer. They are its child, under the name that peft saves them by, and every rank has them whole.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from plait.models import linear
from plait.models.structure import vocabulary_size
from plait.names import leaf

TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
"""In spite of the name, peft keeps the rows' values there."""


class TrainableTokens:
    def __init__(self, layer: Any, tokens: list[int], values: nn.Parameter) -> None:
        layer.token_adapter = self._holder = nn.ParameterDict({leaf(TOKEN_ROWS): values})
        layer.token_rows, self._tokens, self.is_on = self, tokens, True
        self.own = range(len(layer.weight))
        """The tokens that this rank's shard of the layer has."""
        self.features = slice(None)
        """Those of the hidden state that this rank has."""
        self.between: Callable[[torch.Tensor], torch.Tensor] = lambda logits: logits
        """Takes a product with those features to the product with all."""
        if not isinstance(layer, nn.Embedding):
            layer.register_forward_hook(self._replace_logits, with_kwargs=True)

    @property
    def values(self) -> torch.Tensor:
        values: torch.Tensor = getattr(self._holder, leaf(TOKEN_ROWS))
        return values

    def settle(self, device: torch.device) -> None:
        """Once the layer is split."""
        self._slot_at = {token - self.own.start: slot for slot, token in enumerate(self._tokens) if token in self.own}
        places, slots = torch.tensor([[*self._slot_at], [*self._slot_at.values()]], dtype=torch.long)
        self._places, self._slots = places.to(device), slots.to(device)
        self._all_slots = torch.full((len(self.own),), -1).index_copy_(0, places, slots).to(device)

    def look_up(self, places: torch.Tensor, table: torch.Tensor, padding_idx: Any = None, **more: Any) -> torch.Tensor:
        """In place of torch's `embedding`, so that whatever the layer does to its rows is done to these."""
        found = nn.functional.embedding(places, table, padding_idx, **more)
        if not self.is_on:
            return found
        slots, values = self._all_slots[places], self.values[:, self.features].to(found.dtype)
        trained = nn.functional.embedding(slots.clamp(min=0), values, self._slot_at.get(padding_idx))
        return trained.where(slots[..., None] >= 0, found)

    def _replace_logits(
        self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], logits: torch.Tensor
    ) -> torch.Tensor:
        if not self.is_on:
            return logits
        states = (*args, *kwargs.values())[0]
        own = self.between(states @ self.values[:, self.features].T.to(states.dtype)).index_select(-1, self._slots)
        own = own if layer.bias is None else own + layer.bias.index_select(0, self._places)
        return logits.index_copy_(-1, self._places, own.to(logits.dtype))


def get_trainable_tokens(layer: nn.Module) -> TrainableTokens | None:
    return vars(layer).get("token_rows")


def token_tables(model: Any) -> dict[str, Any]:
    """The modules with a row for each token: the embeddings, any more of them for each block, and last the head."""
    modules, first, head = dict(model.named_modules()), model.get_input_embeddings(), model.get_output_embeddings()
    kind = next(leaf(name) for name, module in modules.items() if module is first)
    tables = {
        name: module
        for name, module in modules.items()
        if module is first
        or (isinstance(module, nn.Embedding) and kind in leaf(name) and len(module.weight) == vocabulary_size(model))
    }
    return tables | {name: module for name, module in modules.items() if module is head}


def is_replaceable(table: nn.Module) -> bool:
    return isinstance(table, nn.Embedding) or type(table) is nn.Linear


def peft_replaces_alike(table: nn.Module) -> bool:
    """peft doesn't call an embedding's own forward, and knows only of a scale there."""
    return type(table).forward in (nn.Embedding.forward, nn.Linear.forward) or hasattr(table, "embed_scale")


# LoRA's term in a linear layer's output.
#
# peft's own layer wraps the stock one, and so would lie outside the syncs, fusions and repeated heads that the axes put
# on that. Here its two matrices become children of the stock layer, under the names that peft saves them by.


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
