"""Where the tokens of a micro-batch lie on the tensor ranks, and what the root must know of a split model."""

from dataclasses import dataclass, field

import torch
from torch import nn

from plait.kernels.uploads import Indices
from plait.kernels.vocabulary import VocabShard


class SelectedTokens:
    """Some tokens on their way through the head. Here every rank has them all."""

    def __init__(self, states: torch.Tensor) -> None:
        self.states = states

    def own(self, targets: torch.Tensor) -> torch.Tensor:
        """Those for the logits that this rank gets. Filler has a negative one."""
        return targets

    def whole(self, values: torch.Tensor) -> torch.Tensor:
        """From a value for each of this rank's logits to one for each token."""
        return values

    def total(self, value: torch.Tensor) -> torch.Tensor:
        """From a sum over this rank's logits to that over all."""
        return value


class ActivationLayout:
    """The residual stream, here whole on every rank. Places count through the flattened lanes."""

    batch_multiple = 1

    def turn_to(self, length: int) -> None:
        """Before each pass, forward or backward, over lanes of this length."""

    def enter(self, lanes: int, device: torch.device) -> slice:
        """The lanes whose ids, positions and masks this rank's model gets."""
        return slice(None)

    def leave(self, device: torch.device) -> None:
        """After the body."""

    def pick(self, states: torch.Tensor, places: Indices) -> SelectedTokens:
        return SelectedTokens(states[places.on_device])

    def whole(self, states: torch.Tensor, places: Indices) -> torch.Tensor:
        return states[places.on_device]


@dataclass(frozen=True)
class TPState:
    vocabulary: VocabShard | None = None
    """This rank's tokens, if the head is split."""
    stream: ActivationLayout = field(default_factory=ActivationLayout)
    terms: dict[nn.Module, int] = field(default_factory=dict)
    """The modules whose gradients the ranks add up, each with the number of terms."""
