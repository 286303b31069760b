"""The bytes per token that a mixer's convolution, scan and gated norm save for backward.

The makers' kernels save little but their inputs, and work the states out again. torch's code saves every step, in fp32.
"""

import sys
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

from torch import nn

from plait import fast_paths
from plait.compat.hub_kernels import installed_packages
from plait.fast_paths import FastPath
from plait.kernels.recurrent.scans import LONGEST_CHUNK
from plait.models.mixer_sizes import MixerSizes
from plait.names import leaf
from plait.parallel.context import ulysses

_FLA_CHUNK = 64


class MixerBytes(NamedTuple):
    saved: float
    temporary: float = 0
    """What the scan's backward holds besides."""


def kernel_packages(mixer: nn.Module, device: str, itemsize: int) -> dict[str, bool]:
    """Map each package whose kernels the mixer's model calls to whether they would run."""
    may_run = device == "cuda" and itemsize < 8 and fast_paths.is_allowed(FastPath.RECURRENT_KERNELS)
    modules = (sys.modules[base.__module__] for base in type(mixer).__mro__ if "transformers." in base.__module__)
    return {name: may_run and found for module in modules for name, found in installed_packages(module).items()}


class _ScanShape(NamedTuple):
    """The per-token arguments of a scan on one tensor rank."""

    heads: int
    head_values: float
    """What goes in and out for each head."""
    groups: int
    group_values: int
    """What the heads of a group share: a delta rule's query and key, or Mamba's B and C."""
    tensors: int

    @classmethod
    def of(cls, mixer: nn.Module, sizes: MixerSizes, share: float) -> "_ScanShape | None":
        decays = _numel(mixer, "A_log")
        if "q" in sizes.parts:
            heads, groups = decays or sizes.heads, ceil(round(sizes.heads * share, 6))
            gates = 1 + max(1, _numel(mixer, "dt_bias") / heads)
            return cls(
                groups * heads // sizes.heads, 2 * sizes.inner / heads + gates, groups, 2 * sizes.parts["k"].width, 6
            )
        if sizes.groups:
            heads, groups = (ceil(round(each * share, 6)) for each in (sizes.heads, sizes.groups))
            return cls(heads, 2 * sizes.inner / sizes.heads + 1, groups, 2 * sizes.parts["B"].width, 5)
        if decays > sizes.inner:
            return cls(ceil(round(sizes.inner * share, 6)), 4, 1, 2 * decays // sizes.inner, 6)
        return None

    def groups_by_rank(self, context: int) -> list[int]:
        group_size = ceil(self.heads / self.groups)
        return [len(ulysses.kv_heads_of(own, group_size)) for own in ulysses.heads_by_rank(self.heads, context)]


def scan_exchange(mixer: nn.Module, sizes: MixerSizes, share: float, context: int) -> tuple[float, int]:
    """Return the values per token that enter context parallel's all-to-alls in a forward pass, and all its collectives.

    `share` is the tensor rank's fraction of the heads. The convolution all-gathers only a few tokens.
    """
    if (scan := _ScanShape.of(mixer, sizes, share)) is None:
        return 0, 1
    return scan.heads * scan.head_values + sum(scan.groups_by_rank(context)) * scan.group_values, scan.tensors + 1


def _numel(mixer: nn.Module, name: str) -> int:
    return sum(parameter.numel() for own, parameter in mixer.named_parameters() if leaf(own) == name)


@dataclass(frozen=True)
class MixerCounter:
    mixer: nn.Module
    sizes: MixerSizes
    device: str
    size: int
    """The bytes of a value in the compute dtype."""
    projected: float
    """The outputs of the input projections. This width and the next two are those of one tensor rank."""
    channels: float
    inner: float
    context: int = 1
    """The ranks that shard the tokens. The counts are for each of a rank's own."""

    def count(self) -> MixerBytes:
        if "q" in self.sizes.parts:
            scan = self._delta_rule()
        elif self.sizes.groups:
            scan = self._mamba2()
        elif _numel(self.mixer, "A_log") > self.sizes.inner:
            scan = self._mamba1()
        else:  # two gates and a convolution with no activation
            return MixerBytes(self.size * (self.projected + 3 * self.inner))
        activation_input = 0 if self._kernels.get("causal_conv1d") else self._wide * self.channels
        return scan._replace(saved=scan.saved + activation_input + self.size * (self.projected + self.inner))

    def _delta_rule(self) -> MixerBytes:
        (inner, grouped), key_width = self._scanned, self.sizes.parts["k"].width
        heads = (_numel(self.mixer, "A_log") or self.sizes.heads) * inner / self.sizes.inner
        keys, repeated, state = grouped / 2, heads * key_width, inner * key_width
        decays_by_channel = _numel(self.mixer, "dt_bias") > _numel(self.mixer, "A_log")
        norm = self._gated_norm(2 * self._wide + self.size)
        if self._kernels.get("fla"):
            saved = self.size * (grouped + inner + heads * _FLA_CHUNK) + self._wide * 2 * repeated * decays_by_channel
            return MixerBytes(norm + saved, self.size * (2 * state / _FLA_CHUNK + 4 * inner + 4 * repeated))
        chunk = LONGEST_CHUNK[self.device]
        values = 2 * keys + 2 * repeated * (repeated > keys) + 6 * inner + 9 * heads * chunk + state / chunk
        if not decays_by_channel:
            return MixerBytes(norm + self._wide * values)
        # Each pair of tokens in a chunk has a decay for each channel, and a loop inverts the chunk's matrix.
        pairs = repeated * chunk
        return MixerBytes(norm + self._wide * (values + 3 * pairs + heads * chunk**2 / 2), self._wide * 2 * pairs)

    def _mamba2(self) -> MixerBytes:
        (inner, grouped), state_width = self._scanned, self.sizes.parts["B"].width
        heads, state = self.sizes.heads * inner / self.sizes.inner, inner * state_width
        chunk = vars(self.mixer).get("chunk_size", LONGEST_CHUNK[self.device])
        norm = self._gated_norm(3 * self._wide)
        if self._kernels.get("mamba_ssm"):
            return MixerBytes(norm + self.size * (grouped + 2 * inner), self._wide * (3 * state / chunk + 2 * inner))
        chunk = min(chunk, LONGEST_CHUNK[self.device])
        values = 5 * inner + heads * (5 * state_width + 3 * chunk) + 2 * state / chunk
        return MixerBytes(norm + self._wide * values, self._wide * 2 * state / chunk)

    def _mamba1(self) -> MixerBytes:
        """torch's code keeps every token's state, with its decay and its input."""
        inner, grouped = self._scanned
        # The scan gets a copy of what the convolution gave, and every context rank gets all of B and C.
        exchanged = self.size * (inner + grouped) * (self.context > 1)
        if self._kernels.get("mamba_ssm"):
            return MixerBytes(self.size * 4 * inner + exchanged, self.size * 4 * inner)
        state = _numel(self.mixer, "A_log") * inner / self.sizes.inner
        each = 3 * self._wide + self.size * (self.size < self._wide)
        return MixerBytes(each * state + 6 * self._wide * inner, 3 * self._wide * state)

    def _gated_norm(self, each: float) -> float:
        """Besides `each`, it saves the gate in fp32, and the normalised values for its weight's gradient."""
        norms = [child for child in self.mixer.children() if "norm" in type(child).__name__.lower()]
        trains = any(parameter.requires_grad for norm in norms for parameter in norm.parameters())
        return self.inner * (each + self._wide * (self.size < self._wide) + self.size * trains)

    @cached_property
    def _scanned(self) -> tuple[float, float]:
        """The widths of the busiest context rank's heads and of their groups, times the tokens scanned for each own."""
        scan = _ScanShape.of(self.mixer, self.sizes, self.inner / self.sizes.inner)
        assert scan is not None
        inner = self.inner * ceil(scan.heads / self.context) / scan.heads
        return inner * self.context, max(scan.groups_by_rank(self.context)) * scan.group_values * self.context

    @property
    def _wide(self) -> int:
        return max(4, self.size)

    @cached_property
    def _kernels(self) -> dict[str, bool]:
        return kernel_packages(self.mixer, self.device, self.size)
