"""Finding the kinds of module that give the same numbers when they run over tiles of their tokens."""

from dataclasses import replace

from plait.config.layout import Layout
from plait.errors import list_some
from plait.models.tokenwise import find_tokenwise
from plait.plan.plan import Plan
from plait.resolve.probe.runner import ExecutionConfig, ParityRunner
from plait.resolve.probe.tensor import TPResult, probed_edits

_TILE_TOKENS = 12
"""It stands for any size, and cuts the probe's longer rows even where each runs alone."""


def probe_tiling(
    plan: Plan, layout: Layout, tensor: TPResult, runner: ParityRunner, execution: ExecutionConfig
) -> tuple[frozenset[str], list[str]]:
    """Return the classes that may be tiled under the proven splits and fusions, and a warning about the rest."""
    if not layout.tile_tokens:
        return frozenset(), []
    edits = probed_edits(plan, layout, tensor)
    tried = replace(layout, expert=1, context=1, sequence_parallel=tensor.sequence_parallel, tile_tokens=_TILE_TOKENS)
    guessed = frozenset(type(runner.tiny.get_submodule(name)).__name__ for name in find_tokenwise(runner.tiny))
    if not runner.fault(execution, edits, tried, tiled=guessed):
        return guessed, []
    proven = frozenset(kind for kind in guessed if not runner.fault(execution, edits, tried, tiled=frozenset([kind])))
    if proven == guessed or runner.fault(execution, edits, tried, tiled=proven):
        proven = frozenset()
    untiled = list_some(sorted(guessed - proven))
    return proven, [f"Tiles would change the numbers of {untiled}, which run on whole rows and so take more memory."]
