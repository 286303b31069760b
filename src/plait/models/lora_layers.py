"""What LoRA adds to a layer: its low-rank term, and single rows of the embeddings and the head that train.

peft's own layers wrap the original one, and so would lie outside the hooks that tensor parallel and fusion put on it.
Here the new parameters become children of the original layer, under the names that peft saves them by.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from plait import compat
from plait.models import linear
from plait.models.structure import vocabulary_size
from plait.names import leaf, parent

TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
"""In spite of the name, peft keeps the rows' values there."""
LORA_WEIGHTS = ("lora_A.weight", "lora_B.weight")
MAGNITUDES = "lora_magnitude_vector"
"""DoRA's vector, with a number for each of a layer's outputs."""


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
        self.is_fused = False
        """Set where the layer's forward adds the term, in place of the hook."""
        layer.register_forward_hook(self._hook, with_kwargs=True)

    def add(self, layer: Any, input: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        return self._adapt(layer, input, output) if self.is_on else output

    def can_fuse(self, layer: Any) -> bool:
        """A hook before this one must see the output without the term, and one on A or B needs them to be called."""
        is_first = compat.first_forward_hook(layer) == self._hook
        return is_first and not (compat.has_hooks(layer.lora_A) or compat.has_hooks(layer.lora_B))

    def _hook(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        return output if self.is_fused else self.add(layer, (*args, *kwargs.values())[0], output)

    def _adapt(self, layer: Any, input: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        return output + self._update(layer, layer.lora_dropout(input.to(layer.lora_A.weight.dtype))).to(output.dtype)

    def _update(self, layer: Any, dropped: torch.Tensor) -> torch.Tensor:
        update: torch.Tensor = layer.lora_B(self.reduce_partial(layer.lora_A(dropped)) * self.scale)
        return update


class ParameterLora:
    """Adapts weights that belong to no linear layer: stacked experts, or a router's matrix (peft's `ParamWrapper`).

    For a weight NAME, the module gets `lora_A.NAME` and `lora_B.NAME`. For a stack, these have the experts first.
    """

    def __init__(self, module: Any, ranks: Mapping[str, int], scales: Mapping[str, float], dropout: float) -> None:
        module.lora_dropout = nn.Dropout(dropout)
        module.lora_A, module.lora_B = nn.ParameterDict(), nn.ParameterDict()
        for name, rank in ranks.items():
            weight = getattr(module, name)
            *experts, outputs, inputs = in_weight_order(module, weight).shape
            module.lora_A[name] = nn.Parameter(torch.empty(*experts, rank, inputs, device="meta"))
            module.lora_B[name] = nn.Parameter(torch.empty(*experts, outputs, rank, device="meta"))
        module.lora_adapter, self.scales, self.is_on = self, dict(scales), True

    def adapts(self, name: str) -> bool:
        return self.is_on and name in self.scales

    def merged_weights(self, module: Any) -> dict[str, torch.Tensor]:
        merged = {}
        for name in filter(self.adapts, self.scales):
            weight = getattr(module, name)
            down, up = module.lora_A[name].to(weight.dtype), module.lora_B[name].to(weight.dtype)
            merged[name] = weight + in_weight_order(module, up @ down) * self.scales[name]
        return merged


def in_weight_order(module: nn.Module, matrices: torch.Tensor) -> torch.Tensor:
    """Turn [..., out, in] into the order in which the module stores its weights, or back."""
    return matrices.mT if _is_transposed(module) else matrices


def _is_transposed(module: nn.Module) -> bool:
    return bool(linear.output_dim(module) or getattr(module, "is_transposed", False))


def get_lora_adapter(module: nn.Module) -> LoraAdapter | ParameterLora | None:
    return vars(module).get("lora_adapter")


def is_optional_lora(root: nn.Module, path: str) -> bool:
    """Return whether a checkpoint may lack this tensor: it is of trained rows, or adapts experts or a router."""
    if path.endswith(TOKEN_ROWS):
        return True
    weight = base_weight_name(path)
    return weight != path and isinstance(get_lora_adapter(root.get_submodule(parent(weight))), ParameterLora)


def lora_weight_along(layer: Any, dim: int) -> tuple[torch.Tensor, int]:
    """Return the LoRA matrix that shares dimension `dim` of the layer's weight, and which of its dimensions that is."""
    return (layer.lora_B.weight, 0) if dim == linear.output_dim(layer) else (layer.lora_A.weight, 1)


def lora_matrices_along(module: Any, name: str, dim: int) -> list[tuple[torch.Tensor, int]]:
    """Do the same for a weight under `ParameterLora`. Both matrices share the dimension of the experts."""
    down, up = module.lora_A[name], module.lora_B[name]
    if dim < down.ndim - 2:
        return [(down, dim), (up, dim)]
    is_outputs = (dim == down.ndim - 1) == _is_transposed(module)
    return [(up, up.ndim - 2) if is_outputs else (down, down.ndim - 1)]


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


def lora_names(weight: str) -> tuple[str, str]:
    """Return the names of a weight's matrices A and B."""
    return f"{parent(weight)}.lora_A.{leaf(weight)}", f"{parent(weight)}.lora_B.{leaf(weight)}"


def base_weight_name(name: str) -> str:
    """Return the name of the weight that an adapter's tensor changes. Any other name is returned as it is."""
    for own in (TOKEN_ROWS, MAGNITUDES):
        if name.endswith(f".{own}"):
            return name.removesuffix(own) + "weight"
    return re.sub(r"\.lora_[AB](?=\.\w+$)", "", name)
