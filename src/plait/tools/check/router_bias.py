"""Bias-based balancing in the reference. It counts what the experts receive, where the engine counts at the routers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from plait import compat
from plait.errors import Refusal
from plait.models.structure import named_tensors
from plait.names import parent
from plait.tools.check.models import hf_name

BIAS_UPDATE_RATE = 1 / 16
"""It is large enough to change the second step's routing, and exact in any precision."""


class ReferenceBias:
    def __init__(self, model: nn.Module, num_experts: Mapping[str, int]) -> None:
        """`num_experts` has the name of each bias that moves."""
        found = {hf_name(path): (path, own) for path, own in named_tensors(model) if hf_name(path) in num_experts}
        self.tensors = {name: own.detach() for name, (_, own) in found.items()}
        self._experts = {name: _experts_beside(model, path) for name, (path, _) in found.items()}
        self._num_experts = num_experts

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Count the experts' tokens in this block, and then move each bias by the sign of its expert's shortfall."""
        chosen: dict[str, list[torch.Tensor]] = {name: [] for name in self.tensors}

        def record(name: str, experts: nn.Module, *arguments: Any) -> None:
            if len(tensors := [*compat.tensors_in(arguments)]) == 3:
                _, indices, weights = tensors
                chosen[name].append(indices[weights != 0])  # a router may pass its choice of no expert as weightless

        with ExitStack() as hooks:
            for name, experts in self._experts.items():
                hooks.enter_context(experts.register_forward_pre_hook(partial(record, name), with_kwargs=True))
            yield
        for name, bias in self.tensors.items():
            if not chosen[name]:
                raise _uncountable(name)
            size = self._num_experts[name]
            counts = torch.cat(chosen[name]).bincount(minlength=size)[:size].double()
            bias.view(-1)[:size] += BIAS_UPDATE_RATE * (counts.mean() - counts).sign()


def _experts_beside(model: nn.Module, bias: str) -> nn.Module:
    owner = bias
    while owner := parent(owner):
        if experts := dict(model.get_submodule(owner).named_children()).get("experts"):
            return experts
    raise _uncountable(bias)


def _uncountable(bias: str) -> Refusal:
    return Refusal(
        f"The update of {bias} can't be checked, since no module of experts is given its router's choices. "
        "Set model.moe_router_bias_update_rate=0 to check the rest."
    )
