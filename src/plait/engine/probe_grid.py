"""Trying a grid on the twin. The stream is split throughout, so unlike in 1D no part can stay whole."""

from dataclasses import replace
from typing import Any

from torch import nn

from plait.engine.probe_splits import TPResult, block_child, probe_tensor_parallel, with_parts
from plait.engine.trial import ExecutionConfig, ParityRunner
from plait.errors import Refusal, list_some
from plait.layout import Layout, tensor_mesh_shape
from plait.models.tree import find_blocks, get_hidden_size, tensors_with_names
from plait.names import enclosing, parent, unnumbered
from plait.parallel.grid.guesses import infer_residual_regions
from plait.plan.edits import SYNC_STATISTICS, Edits, Whole
from plait.plan.plan import Plan, edits, of_kind, unedited_regions
from plait.plan.split import Split


def probe_tensor_nd(model: Any, plan: Plan, layout: Layout, trial: ParityRunner, way: ExecutionConfig) -> TPResult:
    """Heads and inner widths are dealt out as in 1D, where each guess can be tried on its own."""
    side = (tensor_mesh_shape(layout) or (1, 1, 1))[1]
    if get_hidden_size(model) < side:
        raise tensor_nd_refusal(
            layout, f"its {get_hidden_size(model)} hidden features are fewer than the grid's {side} columns"
        )
    line = replace(layout, tensor=max(2, side), tensor_mode="1d", tensor_depth=1, sequence_parallel=False)
    splits, own = probe_tensor_parallel(model, plan, line, trial, way).parts, edits(plan, by_user=True)
    stream = unedited_regions(plan, infer_residual_regions(model))
    # A norm inside a split part may be of the stream, or of a head that happens to be as wide.
    scopes = [name for part in splits for name in part.scope]
    outer = [part for part in stream if not enclosing(part.scope[0], scopes)]
    candidates = [splits + stream] if outer == stream else [splits + stream, splits + outer]
    for parts in candidates:
        if not (fault := trial.fault(way, with_parts(own, parts), layout)):
            return TPResult(parts)
    whole = _whole_pieces(model, with_parts(own, parts)) or [name for name, _ in of_kind(own, Whole)]
    raise tensor_nd_refusal(layout, f"it has no split for {list_some(whole)}" if whole else f"on its grid {fault}")


def tensor_nd_refusal(layout: Layout, reason: str) -> Refusal:
    remedy = "layout.tensor_mode=1d" + " layout.tensor_depth=1" * (layout.tensor_depth > 1)
    return Refusal(
        f"layout.tensor_mode={layout.tensor_mode} can't be used with this model: {reason}. "
        f"Set {remedy}, which leaves whole what it can't split."
    )


def _whole_pieces(model: Any, chosen: Edits) -> list[str]:
    blocks = find_blocks(model)
    settled = {name for name, edit in chosen if isinstance(edit, Split) or edit == SYNC_STATISTICS}
    whole = [
        names[0]
        for tensor, names in tensors_with_names(model).items()
        if isinstance(tensor, nn.Parameter) and tensor.ndim > 1 and not enclosing(names[0], settled)
    ]
    return list(dict.fromkeys(unnumbered(block_child(parent(name), blocks)) for name in whole))
