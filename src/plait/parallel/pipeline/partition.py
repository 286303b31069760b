"""Choosing the split points of a pipeline, the modules at which its stages begin: by cost, or as the plan says."""

import logging
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

from torch import nn

from plait.config.layout import Layout, suggest_fewer_stages
from plait.errors import Refusal, list_some
from plait.models.expert_sizes import expert_sizes_in
from plait.models.structure import find_layers, head_name

log = logging.getLogger("plait")

_HEAD_SHARE = 0.75
"""The head runs only at targets, and its one large product is faster for each weight than a block's several."""


def balanced_split_points(model: Any, layout: Layout, costs: tuple[float, ...] = ()) -> list[str]:
    """Return the modules that begin the stages after the first. The last stage may have only the head.

    `costs` take the place of `layer_costs`, which know nothing of the data's images.
    """
    if layout.pipeline == 1:
        return []
    blocks, layers = find_layers(model), _layers_and_head(model)
    refuse_too_many_stages(layout, len(blocks))
    starts = stage_starts(costs or layer_costs(model), layout)
    if layout.pipeline_schedule == "interleaved" and len(starts) == layout.pipeline:
        log.warning(
            "%d blocks are too few to interleave on %d ranks, so they run as in 1f1b.", len(blocks), len(starts)
        )
    return [layers[start] for start in starts[1:]]


def refuse_too_many_stages(layout: Layout, blocks: int) -> None:
    if layout.pipeline > max(1, blocks):
        raise Refusal(
            f"layout.pipeline={layout.pipeline} needs a block for each stage, and the model has {blocks}. "
            f"Set {suggest_fewer_stages(layout, blocks)}."
        )


def layer_costs(model: Any) -> tuple[float, ...]:
    """Return the relative cost of each block, and last that of the head."""
    head = head_name(model)
    return tuple(_cost(model, name) * (_HEAD_SHARE if name == head else 1) for name in _layers_and_head(model))


def stage_starts(costs: tuple[float, ...], layout: Layout) -> tuple[int, ...]:
    """Return the index of each stage's first layer. An interleaved rank gets two stages if there are enough."""
    interleaves = layout.pipeline_schedule == "interleaved" and 2 * layout.pipeline <= len(costs)
    stages = 2 * layout.pipeline if interleaves else layout.pipeline
    return _balanced_starts(costs, stages) if layout.pipeline > 1 else (0,)


def split_point_indices(split_points: list[str], model: Any, layout: Layout) -> list[int]:
    """Return how many layers lie before each of a plan's split points. Without a pipeline they are ignored."""
    if layout.pipeline == 1:
        return []
    layers = _layers_and_head(model)
    if wrong := [name for name in split_points if name not in layers[1:]]:
        raise Refusal(
            f"The plan cuts at {wrong[0]}, where no stage can begin. A cut goes on the block that begins a stage "
            f"after the first: one from {layers[1]} to {layers[-1]}."
        )
    stages, is_interleaved = len(split_points) + 1, layout.pipeline_schedule == "interleaved"
    if stages % layout.pipeline or (stages > layout.pipeline and not is_interleaved):
        fitting = f"layout.pipeline={stages}" if stages % layout.pipeline else "layout.pipeline_schedule=interleaved"
        is_possible = not stages % layout.pipeline or stages <= len(find_layers(model))
        raise Refusal(
            f"The plan's cuts at {list_some(split_points)} make {stages} stages, "
            f"but layout.pipeline={layout.pipeline}. "
            f"{f'Set {fitting}, or cut' if is_possible else 'Cut'} at {layout.pipeline - 1} block(s)."
        )
    return sorted(map(layers.index, split_points))


def _layers_and_head(model: Any) -> list[str]:
    return [*find_layers(model), *filter(None, [head_name(model)])]


def _cost(model: Any, name: str) -> float:
    """Count the weights that one token is multiplied by."""
    cost, mixtures = 1.0, expert_sizes_in(model, name)
    for path, module in model.get_submodule(name).named_modules(prefix=name):
        own = list(module.parameters(recurse=False)) if not isinstance(module, nn.Embedding) else []
        share = sizes.active / sizes.experts if (sizes := mixtures.get(path)) else 1
        cost += share * sum(parameter.numel() for parameter in own)
    return cost


@lru_cache(256)
def _balanced_starts(costs: tuple[float, ...], stages: int) -> tuple[int, ...]:
    """Minimize the slowest stage's cost. In a tie early stages get less, since they keep more activations."""
    before = [0, *accumulate(costs)]

    @cache
    def best(start: int, stages: int) -> tuple[float, float, tuple[int, ...]]:
        options: list[tuple[float, float, tuple[int, ...]]] = []
        for stop in range(start + 1, len(costs) - stages + 2) if stages > 1 else [len(costs)]:
            own = before[stop] - before[start]
            if options and own > options[-1][0]:
                break  # this stage alone is slower than any of the last option, and only grows
            slowest, squares, starts = best(stop, stages - 1) if stages > 1 else (0, 0, ())
            options.append((max(own, slowest), own**2 + squares, (start, *starts)))
        return min(options)

    return best(0, stages)[2]
