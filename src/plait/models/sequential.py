"""A plain `nn.Sequential` in the place of a language model."""

import copy
from collections import OrderedDict

from torch import nn

from plait import compat
from plait.errors import Refusal
from plait.models.tree import named_tensors


def as_distinct_layers(model: nn.Sequential) -> nn.Sequential:
    """A layer that is used twice becomes two with tied tensors, which may lie on different stages."""
    _refuse_unless_plain(model)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for name, layer in model.named_modules(remove_duplicate=False):
        if name and "." not in name:
            tied = {id(tensor): tensor for _, tensor in named_tensors(layer)}
            layers[name] = copy.deepcopy(layer, tied) if layer in layers.values() else layer
    return nn.Sequential(layers)


def _refuse_unless_plain(model: nn.Sequential) -> None:
    has_tensors = any("." not in name for name, _ in named_tensors(model))
    if type(model).forward is not nn.Sequential.forward or compat.has_hooks(model) or has_tensors:
        raise Refusal(
            f"The {type(model).__name__} has a forward, hooks or tensors of its own, beside its layers. "
            "Move those into a layer."
        )
    if not any(parameter.numel() for parameter in model.parameters()):
        raise Refusal("The nn.Sequential has no parameters. Give it layers whose sizes are known, not lazy ones.")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise Refusal(f"Layer {name} has sparse gradients, which ranks can't add up. Build it with sparse=False.")
        if compat.is_batch_norm(module):
            raise Refusal(
                f"Layer {name} is a {type(module).__name__}, whose numbers depend on how a batch is split. "
                "Use nn.GroupNorm or nn.LayerNorm."
            )
