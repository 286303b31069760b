"""Splitting a mixer (a gated delta-rule, Mamba or short-convolution layer) by heads, or by channels if it has none.

Its depthwise convolution and its scan treat each head on its own, so it is one TP region, as attention is. Only
Mamba-2's gated norm and Mamba-1's `x_proj` read across heads, and each costs a small all-reduce.
"""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from torch import nn

from plait.models import linear, roles
from plait.models.mixer_sizes import HEADS, MixerSizes, scale_mixer
from plait.plan.edits import REDUCE_FROM_TP, SYNC_STATISTICS, Edit, Partition, Split, Sync


def mixer_edits(name: str, mixer: nn.Module, sizes: MixerSizes) -> Iterator[tuple[str, Edit]]:
    """Yield the splits of a mixer's tensors, and the syncs inside it."""
    for path, module in mixer.named_modules(prefix=name):
        edits: list[Edit] = []
        if path == f"{name}.{sizes.output}":
            edits += _splits(sizes, "weight", 1 - linear.output_dim(module), sizes.inner)
        elif linear.is_linear(module):
            if roles.is_state_projection(path):  # it reads all channels, and each channel reads its whole output
                edits += _splits(sizes, "weight", 1 - linear.output_dim(module), sizes.inner)
                edits += [REDUCE_FROM_TP, Sync("output", "backward")]
            elif not roles.is_bottleneck(path):
                edits += _splits(sizes, "weight", linear.output_dim(module), linear.out_features(module))
        elif "norm" in type(module).__name__.lower():
            # A delta rule's norm serves each head in turn, and Mamba-1's follow `x_proj`. They stay replicated.
            if sizes.groups and hasattr(module, "weight"):
                edits += [*_splits(sizes, "weight", 0, sizes.inner), SYNC_STATISTICS]
        else:
            for own, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if (dim := next((dim for dim, size in enumerate(tensor.shape) if size > 1), None)) is not None:
                    edits += _splits(sizes, own, dim, tensor.shape[dim])
        yield from ((path, edit) for edit in edits)


def _splits(sizes: MixerSizes, tensor: str, dim: int, size: int) -> list[Split]:
    """Return the split of one dimension, or none if it doesn't consist of heads or channels."""
    if not (names := sizes.parts_of(size)) and size % (sizes.heads or sizes.inner):
        return []
    if not sizes.heads:
        return [Split(tensor, dim, parts=size // sizes.inner)]
    return [fit_split(Split(tensor, dim, part_names=names or HEADS), sizes)]


def fit_split(split: Split, sizes: MixerSizes) -> Split:
    """Give a split's named parts the sizes that they have in one mixer, which may be the tiny model's."""
    split = replace(split, queries=sizes.heads, groups=sizes.groups)
    if split.part_names == HEADS:
        return replace(split, heads=(sizes.heads,))
    heads, widths = zip(*(sizes.parts[name] for name in split.part_names), strict=True)
    return replace(split, heads=heads, widths=widths)


def localize_mixer(mixer: nn.Module, convolutions: dict[nn.Module, Partition], rank: int) -> None:
    """Make a mixer's own code run on this rank's shards, given how its convolutions' channels are split."""
    partition = next(iter(convolutions.values()))
    heads = Fraction(len(partition.queries_of(rank)), partition.queries)
    groups = Fraction(len(partition.groups_of(rank)), partition.groups) if partition.groups else heads
    scale_mixer(mixer, heads, groups, Fraction(sum(map(len, partition.spans(rank))), partition.size))
    for convolution, own in convolutions.items():
        vars(convolution).update(
            dict.fromkeys(("in_channels", "out_channels", "groups"), sum(map(len, own.spans(rank))))
        )
