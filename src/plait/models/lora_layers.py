"""What LoRA adds to a layer: its low-rank term, and single rows of the embeddings and the head that train.

peft's own layers wrap the original one, and so would lie outside the hooks that tensor parallel and fusion put on it.
Here the new parameters become children of the original layer, under the names that peft saves them by.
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
LORA_WEIGHTS = ("lora_A.weight", "lora_B.weight")


class LoraAdapter:
    """Adds `scale * B(A(dropout(x)))` to a linear layer's output, in the layer's first hook."""

    def __init__(self, layer: Any, rank: int, scale: float, dropout: float) -> None:
        with torch.device("meta"):
            layer.lora_dropout = nn.Dropout(dropout)
            layer.lora_A = nn.Linear(linear.in_features(layer), rank, bias=False)
            layer.lora_B = nn.Linear(rank, linear.out_features(layer), bias=False)
        layer.lora_adapter, self.scale, self.is_on = self, scale, True
        self.reduce_partial: Callable[[torch.Tensor], torch.Tensor] = lambda low_rank: low_rank
        """Where the input's features are sharded over a mesh, this sums A's partial outputs."""
        layer.register_forward_hook(self._add, with_kwargs=True)

    def _add(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        if not self.is_on:
            return output
        input = (*args, *kwargs.values())[0].to(layer.lora_A.weight.dtype)
        low_rank = self.reduce_partial(layer.lora_A(layer.lora_dropout(input)))
        return output + layer.lora_B(low_rank * self.scale).to(output.dtype)


def get_lora_adapter(layer: nn.Module) -> LoraAdapter | None:
    return vars(layer).get("lora_adapter")


def lora_weight_along(layer: Any, dim: int) -> tuple[torch.Tensor, int]:
    """Return the LoRA matrix that shares dimension `dim` of the layer's weight, and which of its dimensions that is."""
    return (layer.lora_B.weight, 0) if dim == linear.output_dim(layer) else (layer.lora_A.weight, 1)


class TrainableTokens:
    """Trains a few rows of a frozen embedding or head, by replacing the layer's results for those tokens.

    peft copies the whole table for each call, and so takes a gradient for all of it. Every rank has these rows whole.
    """

    def __init__(self, layer: Any, tokens: list[int], values: nn.Parameter) -> None:
        layer.token_adapter = self._holder = nn.ParameterDict({leaf(TOKEN_ROWS): values})
        layer.trainable_tokens, self._tokens, self.is_on = self, tokens, True
        self.local_vocab = range(len(layer.weight))
        """The tokens that this rank's shard of the layer has."""
        self.local_features = slice(None)
        """The hidden features that this rank has."""
        self.reduce_partial: Callable[[torch.Tensor], torch.Tensor] = lambda logits: logits
        """Where those are only some of the features, this sums the partial logits."""
        if not isinstance(layer, nn.Embedding):
            layer.register_forward_hook(self._replace_logits, with_kwargs=True)

    @property
    def values(self) -> torch.Tensor:
        values: torch.Tensor = getattr(self._holder, leaf(TOKEN_ROWS))
        return values

    def build_indices(self, device: torch.device) -> None:
        """Map the trained tokens to rows of the local shard. Call it once the layer is sharded."""
        self._slot_at = {
            token - self.local_vocab.start: slot for slot, token in enumerate(self._tokens) if token in self.local_vocab
        }
        local_ids, slots = torch.tensor([[*self._slot_at], [*self._slot_at.values()]], dtype=torch.long)
        self._local_ids, self._slots = local_ids.to(device), slots.to(device)
        self._all_slots = torch.full((len(self.local_vocab),), -1).index_copy_(0, local_ids, slots).to(device)

    def embedding(
        self, local_ids: torch.Tensor, table: torch.Tensor, padding_idx: Any = None, **more: Any
    ) -> torch.Tensor:
        """Stand in for torch's `embedding`, so that whatever the layer does to its rows is done to the trained ones."""
        found = nn.functional.embedding(local_ids, table, padding_idx, **more)
        if not self.is_on:
            return found
        slots, values = self._all_slots[local_ids], self.values[:, self.local_features].to(found.dtype)
        trained = nn.functional.embedding(slots.clamp(min=0), values, self._slot_at.get(padding_idx))
        return trained.where(slots[..., None] >= 0, found)

    def _replace_logits(
        self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], logits: torch.Tensor
    ) -> torch.Tensor:
        if not self.is_on:
            return logits
        input = (*args, *kwargs.values())[0]
        own = self.reduce_partial(input @ self.values[:, self.local_features].T.to(input.dtype)).index_select(
            -1, self._slots
        )
        own = own if layer.bias is None else own + layer.bias.index_select(0, self._local_ids)
        return logits.index_copy_(-1, self._local_ids, own.to(logits.dtype))


def get_trainable_tokens(layer: nn.Module) -> TrainableTokens | None:
    return vars(layer).get("trainable_tokens")


def token_tables(model: Any) -> dict[str, Any]:
    """Return the modules with a row for each token: the embeddings, any per-block embeddings, and last the head."""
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
    """Return whether `TrainableTokens` can replace rows of this module."""
    return isinstance(table, nn.Embedding) or type(table) is nn.Linear


def peft_replaces_alike(table: nn.Module) -> bool:
    """Return whether peft gets the same results. It skips an embedding's own forward, but for a scale."""
    return type(table).forward in (nn.Embedding.forward, nn.Linear.forward) or hasattr(table, "embed_scale")


def base_weight_name(name: str) -> str:
    """Return the name of the weight that a LoRA matrix or trained rows change. Any other name is returned as it is."""
    return next(
        (name.removesuffix(own) + "weight" for own in (*LORA_WEIGHTS, TOKEN_ROWS) if name.endswith(f".{own}")), name
    )
