"""Finding the fastest way to run a model that gives the stock numbers, by trying each way on its twin."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from plait import compat, seeds
from plait.data.packing import Arrangement
from plait.engine.probe_grid import cannot_split, choose_grid_splits
from plait.engine.probe_splits import Splitting, choose_splits, leave_whole
from plait.engine.probe_stages import cannot_cut, choose_crossing, flagged_blocks
from plait.engine.trial import Trial, Unprobed, Way
from plait.errors import Refusal, some
from plait.kernels import paths
from plait.kernels.attention import BY_ROW
from plait.kernels.paths import FastPath
from plait.layout import Layout, grid_shape
from plait.models.chunks import short_chunks
from plait.models.positions import position_limit
from plait.models.routers import wants_balancing
from plait.models.tree import candidate_bodies, find_blocks
from plait.models.twin import make_twin, quiet
from plait.names import enclosing
from plait.parallel.compile import parameters_in_blocks
from plait.parallel.pipeline.staging import Crossing
from plait.parallel.recompute import recompute_modules, take_over_checkpointing
from plait.plan.edits import NewStage, Recompute, Replace
from plait.plan.plan import Plan, edits, recomputed, replacements

_WAYS = [
    (BY_ROW, Arrangement.PACKED),
    ("sdpa", Arrangement.SHORT_LANES),
    ("eager", Arrangement.SHORT_LANES),
    ("sdpa", Arrangement.ONE_PER_LANE),
    ("eager", Arrangement.ONE_PER_LANE),
]


@dataclass(frozen=True)
class Findings:
    way: Way
    positions: int | None
    splitting: Splitting
    crossing: Crossing = field(default_factory=Crossing)
    remarks: list[str] = field(default_factory=list)
    """The fast paths and splits that are off, and why."""
    unprobed: str | None = None
    """Why no fast path could be tried."""
    block_parameters: int | None = None
    """Of the probed model, so that a twin with these findings is compiled if that would be."""


def probe(model: Any, plan: Plan, layout: Layout) -> Findings:
    """`model` is stock and may be on the meta device."""
    if isinstance(model, nn.Sequential):
        splitting = _unsplit(model, plan, layout, "an nn.Sequential has no config to build a toy from")
        return Findings(Way(), None, splitting, remarks=splitting.remarks)
    twin = twin_for(model, plan, layout)
    positions = position_limit(model, twin)
    try:
        with on_twin(model, twin, plan) as trial:
            way = _fastest(trial)
            if wants_balancing(model) and not trial.agrees(way):
                raise _cannot_balance("this model doesn't let plait compute row by row")
            crossing = choose_crossing(layout, trial, way)
            splitting = (choose_grid_splits if grid_shape(layout) else choose_splits)(model, plan, layout, trial, way)
            if recomputed(plan):
                _check_recompute(trial, way, plan)
    except Unprobed as reason:
        if wants_balancing(model):
            raise _cannot_balance(f"can't be probed: {reason}") from None
        if layout.pipeline > 1:
            raise cannot_cut(layout, f"no cut can be probed, since {reason}") from None
        splitting = _unsplit(model, plan, layout, str(reason))
        remark = f"No fast path is on, and rows run {Way.arrangement.value}: {reason}."
        return Findings(Way(), positions, splitting, remarks=[remark, *splitting.remarks], unprobed=str(reason))
    remarks = [*_remarks(way), *splitting.remarks]
    return Findings(way, positions, splitting, crossing, remarks, block_parameters=parameters_in_blocks(model))


def note_paths(found: Findings) -> None:
    """Of an engine that is built on these findings."""
    way = found.way
    taken = {
        FastPath.PACKING: way.arrangement in (Arrangement.PACKED, Arrangement.SHORT_LANES),
        FastPath.ATTENTION_BY_ROW: way.attention == BY_ROW,
        FastPath.CHUNKED_HEAD: way.body is not None,
    }
    reason = (
        f"it can't be probed: {found.unprobed}"
        if found.unprobed
        else "the probe finds that this model doesn't allow it"
    )
    for path, is_taken in taken.items():
        if paths.applies(path, None if is_taken else reason):
            paths.note_run(path)


def twin_for(model: Any, plan: Plan, layout: Layout) -> Any | None:
    return make_twin(model, needs=twin_needs(model, plan, layout))


def twin_needs(model: Any, plan: Plan, layout: Layout) -> list[str]:
    return _telling_modules(model, plan) + flagged_blocks(model) * (layout.pipeline > 1)


@contextmanager
def on_twin(model: Any, twin: Any | None, plan: Plan) -> Iterator[Trial]:
    """Raises `Unprobed` if nothing can be tried."""
    with quiet(), short_chunks(model), seeds.keyed("probe"), torch.inference_mode(False), torch.enable_grad():
        yield Trial(_as_built(model, twin), replacements(plan))


def _unsplit(model: Any, plan: Plan, layout: Layout, reason: str) -> Splitting:
    if grid_shape(layout):
        raise cannot_split(layout, f"no split can be probed, since {reason}")
    return leave_whole(model, plan, layout, reason)


def _cannot_balance(which: str) -> Refusal:
    return Refusal(
        f"The config adds the experts' balancing loss, which {which}. Set model.config.output_router_logits=false."
    )


def _telling_modules(model: Any, plan: Plan) -> list[str]:
    """The modules that the twin needs: the first block for each way in which the user edits one, or leaves it be.

    A factory may do something else for each module, so every block with a replacement is one of a kind.
    """
    blocks = find_blocks(model)
    by_block: dict[str, list[tuple[str, Any]]] = {block: [] for block in blocks}
    for name, edit in edits(plan, by_user=True):
        if not isinstance(edit, Recompute | NewStage):
            block = enclosing(name, blocks) or name
            by_block.setdefault(block, []).append(
                (name if isinstance(edit, Replace) else name.removeprefix(block), edit)
            )
    return list({tuple(own): block for block, own in reversed(by_block.items())}.values())


def _as_built(model: Any, twin: Any | None) -> Any:
    if twin is None:
        raise Unprobed("the model can't be shrunk to a toy to try them on")
    if name := altered_module(model, twin):
        raise Unprobed(f"{name} isn't as the config builds it (a plan's replace can be probed)")
    take_over_checkpointing(twin)
    return twin


def altered_module(model: Any, twin: Any) -> str | None:
    known = {type(module) for module in twin.modules()}
    for name, module in model.named_modules():
        if type(module) not in known or compat.has_hooks(module) or "forward" in vars(module):
            return name or "the model"
    return None


def _fastest(trial: Trial) -> Way:
    body = next((body for body in candidate_bodies(trial.twin) if trial.agrees(Way(body=body))), None)
    stock = Way(body=body)
    ways = (replace(stock, attention=attention, arrangement=arrangement) for attention, arrangement in _WAYS)
    return next(filter(trial.agrees, ways), stock)


def _remarks(way: Way) -> list[str]:
    remarks = []
    if way.body is None:
        remarks.append("The head can't be run in chunks on this model, so whole logits are computed.")
    if way.arrangement in (Arrangement.ONE_PER_LANE, Arrangement.ALONE):
        remarks.append(f"Packing changes this model's numbers, so rows run {way.arrangement.value}.")
    return remarks


def _check_recompute(trial: Trial, way: Way, plan: Plan) -> None:
    # The twin has fewer blocks, so each stands for all of its class.
    kinds = {type(trial.modules[name]) for name in recomputed(plan) if name in trial.modules}
    recompute_modules([module for module in trial.twin.modules() if type(module) in kinds], trial.dtype)
    if not trial.agrees(way):
        own = [name for name, edit in edits(plan, by_user=True) if edit == Recompute()]
        raise Refusal(
            f"Recomputing {some(own)}, as the plan does, would change the gradients. Recompute only blocks or modules "
            "inside them, and none that alters state."
            if own
            else "Recompute would change this model's gradients: its blocks alter state that they share. "
            "Set layout.recompute=0."
        )
