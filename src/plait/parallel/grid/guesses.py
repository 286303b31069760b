"""The parts that only a grid must deal with, since only there the residual stream is split."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from plait.models.tree import get_hidden_size
from plait.plan.edits import REDUCE_FROM_TP, SYNC_STATISTICS, TPRegion
from plait.plan.split import Split


def infer_residual_regions(model: Any) -> Iterator[TPRegion]:
    """Norms of the hidden state, and the tables that are added to it, such as that of positions."""
    width, tokens = get_hidden_size(model), model.get_input_embeddings().weight
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding):
            if module.weight is not tokens and module.embedding_dim == width:
                yield TPRegion((name,), ((name, Split("weight", 0)), (name, REDUCE_FROM_TP)))
        elif "norm" in type(module).__name__.lower() and all(each.shape == (width,) for each in module.parameters()):
            yield TPRegion((name,), ((name, SYNC_STATISTICS),))
