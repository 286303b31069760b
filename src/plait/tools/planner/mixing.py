"""What attention and recurrent layers cost on long rows: their windows, and their exchanges between context ranks."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from math import ceil, inf
from typing import Any, NamedTuple

from torch import nn

from plait.config.layout import Layout
from plait.kernels.attention import VARLEN_ATTENTION
from plait.models import linear, roles
from plait.models.mixer_sizes import mixer_sizes
from plait.models.structure import count_parameters
from plait.parallel.context import cost
from plait.parallel.context.cost import AttentionShape
from plait.parallel.context.zigzag import Zigzag
from plait.resolve.memory.counts import TPShape
from plait.resolve.memory.mixers import scan_exchange
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import MicroBatchStats
from plait.resolve.row_cost import attention_windows


class MixingCost(NamedTuple):
    """Of the busiest rank, for an average block and a token of the rank's own."""

    attention: float = 0
    """The scores that it computes, as a multiple of an even share of full causal attention."""
    weights: float = 0
    """The weights of the modules that mix tokens, which are never tiled."""
    repeated_weights: float = 0
    """The further weights that a token costs because every context rank runs a gathered module on whole rows."""
    all_to_all: float = 0
    """The values that go into all-to-alls, in forward and backward together."""
    gathered: float = 0
    """The values that it receives in all-gathers and reduce-scatters."""
    collectives: float = 0


class _Mixer(NamedTuple):
    """An attention module, or a recurrent layer, which has no `shape`."""

    module: nn.Module
    weights: int
    shape: AttentionShape | None
    number: int
    """How many like it the model has."""


def mixing_cost(stats: ModelStats, layout: Layout, micro: MicroBatchStats) -> MixingCost:
    tokens = max(1, round(micro.tokens * layout.context))
    length = max(1, min(tokens, round(micro.attended)))
    rows = _Rows(round(tokens / length) if layout.context > 1 else 1, length)
    return _mixing_cost(stats, TPShape.of(layout).inner, layout.context, rows)


class _Rows(NamedTuple):
    number: int
    length: int


@lru_cache(2**12)
def _mixing_cost(stats: ModelStats, tensor: int, context: int, rows: _Rows) -> MixingCost:
    costs, widths = [MixingCost()], 0
    for module, weights, shape, count in _mixers(stats.model, tuple(stats.blocks)):
        is_gathered = context > 1 and stats.is_gathered(module)
        own = _attention(stats, shape, tensor, 1 if is_gathered else context, rows) if shape else MixingCost()
        if is_gathered:  # its input is all-gathered, and that input's gradient reduce-scattered
            repeated, received = (context - 1) * weights / tensor, 2 * (context - 1) * stats.width
            own = MixingCost(own.attention * context, repeated_weights=repeated, gathered=received, collectives=2)
        elif context > 1 and (sizes := mixer_sizes(module)):
            values, messages = scan_exchange(module, sizes, 1 / tensor, context)
            own = MixingCost(all_to_all=2 * values, collectives=2 * messages)
        width = shape.heads * shape.head_dim if shape else 0
        widths += count * width
        own = own._replace(attention=own.attention * width, weights=weights / tensor)
        costs.append(MixingCost._make(count * part for part in own))
    total = MixingCost._make(map(sum, zip(*costs, strict=True)))
    average = MixingCost._make(part / max(1, len(stats.blocks)) for part in total)
    return average._replace(attention=total.attention / widths if widths else context)


def _attention(stats: ModelStats, shape: AttentionShape, tensor: int, context: int, rows: _Rows) -> MixingCost:
    """Only plait's own attention skips what lies outside a window. The model's own code masks it."""
    kv_heads = ceil(shape.kv_heads / tensor)
    heads = max(kv_heads, ceil(shape.heads / tensor))
    skips = stats.execution is None or stats.execution.attention == VARLEN_ATTENTION
    shape = AttentionShape(heads, kv_heads, shape.head_dim, shape.window if skips else None)
    lengths, tokens = [rows.length] * rows.number, rows.length * rows.number
    zigzag = Zigzag.planned(context, tokens)
    even = cost.ulysses_cost(shape._replace(window=None), Zigzag.planned(1, tokens), lengths).macs / context
    if context > 1 and cost.gathers_kv(shape, zigzag, lengths, stats.device, stats.dtype.itemsize):
        macs, sent = cost.gather_cost(shape, zigzag, lengths)
        return MixingCost(macs / even, gathered=sent * context / tokens, collectives=3)
    macs, sent = cost.ulysses_cost(shape, zigzag, lengths)
    if context == 1:
        return MixingCost(macs / even)
    return MixingCost(macs / even, all_to_all=sent * context / (context - 1) * context / tokens, collectives=8)


@lru_cache(8)
def _mixers(model: Any, blocks: tuple[str, ...]) -> list[_Mixer]:
    examples: dict[tuple[type, int, AttentionShape | None], nn.Module] = {}
    counts: Counter[tuple[type, int, AttentionShape | None]] = Counter()
    for name, window in zip(blocks, attention_windows(model.config, len(blocks)), strict=True):
        for module, shape in _find_mixers(model, name, None if window == inf else int(window)):
            examples[kind := (type(module), count_parameters(module), shape)] = module
            counts[kind] += 1
    return [_Mixer(examples[kind], *kind[1:], count) for kind, count in counts.items()]


def _find_mixers(model: Any, block: str, window: int | None) -> Iterator[tuple[nn.Module, AttentionShape | None]]:
    for name, module in model.get_submodule(block).named_modules(prefix=block):
        linears = {f"{name}.{own}": child for own, child in module.named_children() if linear.is_linear(child)}
        if mixer_sizes(module):
            yield module, None
        elif "att" in type(module).__name__.lower() and len(linears) > 1:
            output = roles.Roles(model).row_parallel(linears)
            width = linear.in_features(linears[output]) if output else 0
            if width and (heads := roles.head_counts(module, width)):
                yield module, AttentionShape(*heads, width // heads[0], window)


@lru_cache(8)
def reruns_tiles(stats: ModelStats) -> bool:
    """Whether a norm follows the MLP. A recomputed block's rerun can't stop before its tiles then."""
    children = stats.model.get_submodule(stats.blocks[-1]).named_children() if stats.blocks else ()
    return any(re.match(r"post_(f|mlp).*norm", name) for name, _ in children)
