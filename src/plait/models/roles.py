"""What a layer is probably for, from the model's own `tp_plan`, its name and its shape. A probe checks each guess."""

import re
from typing import Any

from torch import nn

from plait.models import linear
from plait.names import leaf, unnumbered

PER_HEAD_ARGUMENTS = ("alibi", "position_bias")

_CLOSING = r"(o|out|output|c|down)_proj|dense(_4h_to_h)?|fc_?(2|out)|w(o|2)|output_linear"
_KEY_OR_VALUE = r"w?[kv](_\w+)?|key|value"
_QUERY = r"w?q(_\w+)?|query"
_BOTTLENECK = r"\w+_a_proj\w*"


class Roles:
    def __init__(self, model: Any) -> None:
        self._declared = {name: str(style) for name, style in (getattr(model, "tp_plan", None) or {}).items()}

    def closing(self, layers: dict[str, nn.Module]) -> str | None:
        """Of some linear layers, the one that leads back to the width that the others start from."""
        back = [
            name
            for name, layer in layers.items()
            if not re.fullmatch(f"{_QUERY}|{_KEY_OR_VALUE}", leaf(name))
            and any(
                linear.out_features(layer) == linear.in_features(other)
                for other in layers.values()
                if other is not layer
            )
        ]
        return max(
            reversed(back),
            key=lambda name: (self._is("rowwise", name), bool(re.fullmatch(_CLOSING, leaf(name)))),
            default=None,
        )

    def opening(self, layers: dict[str, nn.Module], closing: str) -> list[str]:
        """The layers whose outputs go to the closing one in columns or heads."""
        others = [name for name in layers if name != closing and not re.fullmatch(_BOTTLENECK, leaf(name))]
        return [name for name in others if self._is("colwise", name)] or others

    def _is(self, style: str, name: str) -> bool:
        return style in self._declared.get(unnumbered(name), "")


def is_key_or_value(name: str) -> bool:
    return bool(re.fullmatch(_KEY_OR_VALUE, leaf(name)))


def expert_weights(module: nn.Module) -> tuple[list[str], str] | None:
    """The opening weights and the closing one of a module that stacks its experts' matrices."""
    stacks = [name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3]
    closing = next((name for name in stacks if re.fullmatch(_CLOSING, name)), None)
    return ([name for name in stacks if name != closing], closing) if closing and stacks[1:] else None
