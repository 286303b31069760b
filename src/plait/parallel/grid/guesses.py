"""The parts that only a grid must deal with, since only there the residual stream is split."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from plait.models.tree import hidden_width
from plait.plan.edits import LEAVE, STATISTICS, Part
from plait.plan.split import Split


def stream_parts(model: Any) -> Iterator[Part]:
    """Norms of the hidden state, and the tables that are added to it, such as that of positions."""
    width, tokens = hidden_width(model), model.get_input_embeddings().weight
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding):
            if module.weight is not tokens and module.embedding_dim == width:
                yield Part((name,), ((name, Split("weight", 0)), (name, LEAVE)))
        elif "norm" in type(module).__name__.lower() and all(each.shape == (width,) for each in module.parameters()):
            yield Part((name,), ((name, STATISTICS),))
