"""The sizes of a mixer: a gated delta-rule, Mamba or short-convolution layer, known by its depthwise convolution.

They are read from the module's attributes by name, never matched by value, since sizes that differ in a model may
coincide in its tiny one, and the reverse.
"""

from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple, TypeGuard

from torch import nn

from plait.models import linear, roles

_HEADS = r"(num|n)_(v_|mamba_)?heads"
_GROUPS = r"n_groups|num_k_heads"
_KEY_WIDTH = r"head_(k_)?dim"
_STATE = r"ssm_state_size"
_ALL_HEADS_WIDTH = r"intermediate_size|value_dim|qkv_dim"
_ALL_GROUPS_WIDTH = r"key_dim|groups_time_state_size"
_GROUP_WIDTH = r"group_size"
_CHANNELS = r"conv_dim"

HEADS = ("heads",)
"""The parts of a dimension that has nothing but heads, one after the other."""


class Part(NamedTuple):
    """One of the concatenated parts of a dimension, such as the keys."""

    heads: int
    width: int


@dataclass(frozen=True)
class MixerSizes:
    output: str
    """The name of the output projection."""
    inner: int
    """The number of features that enter it."""
    heads: int = 0
    """The units that ranks share out. There are none if every channel is on its own."""
    groups: int = 0
    """The groups of heads that share Mamba-2's B and C."""
    parts: dict[str, Part] = field(default_factory=dict)
    fused: tuple[tuple[str, ...], ...] = ()
    """The orders in which projections and convolutions concatenate those parts."""

    def parts_of(self, size: int) -> tuple[str, ...]:
        """Name the parts of a dimension of this size, if it is a fused one."""
        sizes = {name: part.heads * part.width for name, part in self.parts.items()}
        return next((names for names in self.fused if sum(sizes[name] for name in names) == size), ())


def is_depthwise(module: nn.Module) -> TypeGuard[nn.Conv1d]:
    return isinstance(module, nn.Conv1d) and module.groups == module.in_channels == module.out_channels


def mixer_sizes(module: nn.Module) -> MixerSizes | None:
    """Read the sizes of a module that is still whole, or return `None` if it is no mixer of a known form."""
    channels = sum(child.out_channels for child in module.children() if is_depthwise(child))
    if not channels or (output := roles.output_projection(module)) is None:
        return None
    inner = linear.in_features(module.get_submodule(output))
    heads, groups, key_width, state = (
        roles.find_size(vars(module), pattern) for pattern in (_HEADS, _GROUPS, _KEY_WIDTH, _STATE)
    )
    if not heads:
        return MixerSizes(output, inner) if channels == inner and not key_width else None
    if state and groups:
        x, shared = Part(heads, inner // heads), Part(groups, state)
        parts = {"z": x, "x": x, "B": shared, "C": shared, "dt": Part(heads, 1)}
        sizes = MixerSizes(output, inner, heads, groups, parts, (("x", "B", "C"), tuple(parts)))
    elif key_width:
        # A key head stays with all of its value heads, since some models store them side by side.
        heads = groups or heads
        parts = {"q": Part(heads, key_width), "k": Part(heads, key_width), "v": Part(heads, inner // heads)}
        sizes = MixerSizes(output, inner, heads, 0, parts, (tuple(parts),))
    else:
        return None
    return sizes if sizes.parts_of(channels) else None


def norm_groups(norm: nn.Module, features: int) -> int:
    """Count the groups of features for which a norm takes separate statistics."""
    width = roles.find_size(vars(norm), _GROUP_WIDTH)
    return features // width if width else roles.find_size(vars(norm), _GROUPS) or 1


def scale_mixer(mixer: nn.Module, heads: Fraction, groups: Fraction, channels: Fraction) -> None:
    """Tell a mixer, and the modules in it, that they have only these fractions of their sizes."""
    factors = {
        f"{_HEADS}|{_ALL_HEADS_WIDTH}": heads,
        f"{_GROUPS}|{_ALL_GROUPS_WIDTH}": groups,
        _GROUP_WIDTH: heads / groups,
        _CHANNELS: channels,
    }
    for module in mixer.modules():
        roles.scale_sizes(vars(module), factors)
