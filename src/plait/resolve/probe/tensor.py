"""Probing tensor parallel and fusions on the tiny model.

The user's splits, syncs and fusions must be right, or they are refused. Of the inferred TP regions, those that prove
right are kept. In 1D the others stay replicated, with a warning. In 2D and 3D nothing can, so the layout is refused.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from plait.config.layout import Layout, tensor_mesh_shape
from plait.errors import Refusal, list_some
from plait.models.structure import count_parameters, find_blocks, get_hidden_size, tensors_with_names
from plait.names import block_glob, enclosing, is_inside, parent
from plait.parallel.tensor.infer import infer_residual_regions, infer_tp_regions
from plait.plan.edits import (
    REDUCE_FROM_TP,
    SYNC_STATISTICS,
    Edits,
    Fuse,
    Recompute,
    Replace,
    Split,
    Sync,
    TPRegion,
    Whole,
)
from plait.plan.plan import Plan, edits, of_kind, unedited_regions
from plait.resolve.probe.runner import ExecutionConfig, ParityRunner

_WARN_FROM_SHARE, _WARN_FROM_PARAMETERS = 0.02, 2**18
"""A module for which no split is inferred at all gets a warning only if it reaches both."""


@dataclass(frozen=True)
class TPResult:
    """The built-in TP regions that hold on the tiny model, and whether sequence parallel does."""

    regions: list[TPRegion] = field(default_factory=list)
    sequence_parallel: bool = False
    warnings: list[str] = field(default_factory=list)


def probe_tensor_parallel(
    model: Any, plan: Plan, layout: Layout, runner: ParityRunner, execution: ExecutionConfig
) -> TPResult:
    """Check the user's edits, and choose for each kind of TP region the first candidate that holds."""
    user_edits = _edits_to_probe(plan, layout)

    def fault(regions: list[TPRegion], sequence_parallel: bool = False) -> str | None:
        tried = replace(layout, sequence_parallel=sequence_parallel)
        return runner.fault(execution, _with_regions(user_edits, regions), tried)

    if user_edits and (found := fault([])):
        raise Refusal(_explain(found, user_edits, layout, runner, execution))
    if layout.tensor == 1:
        return TPResult()

    replaced = [name for name, _ in of_kind(edits(plan, by_user=True), Replace)]
    kinds = [[unedited_regions(plan, candidate) for candidate in kind] for kind in infer_tp_regions(model)]
    kinds = [sorted(kind, key=lambda each: _exposes_partial_sum(each, replaced)) for kind in kinds if kind[0]]
    # What the tiny model doesn't have can't be tried.
    present = [kind for kind in kinds if any(region.scope[0] in runner.modules for region in kind[0])]
    regions = [region for kind in present for region in kind[0]]
    if fault(regions):  # the first candidates usually all hold, so they are tried together first
        regions = _first_that_hold(model, present, fault)

    inferred = [name for kind in kinds for region in kind[0] for name in region.scope]
    warnings = _replication_warnings(model, _with_regions(edits(plan, by_user=True), regions), layout, inferred)
    sequence_parallel = layout.sequence_parallel and not fault(regions, sequence_parallel=True)
    if layout.sequence_parallel and not sequence_parallel:
        warnings.append("Sequence parallel is off: this model's blocks mix or count tokens outside their split parts.")
    return TPResult(regions, sequence_parallel, warnings)


def _first_that_hold(
    model: Any, kinds: list[list[list[TPRegion]]], fault: Callable[[list[TPRegion]], str | None]
) -> list[TPRegion]:
    """Add each kind's first candidate that holds. Kinds of one class that fail alone are then tried together.

    Attention that takes its keys and values from an earlier layer can only be split along with that layer.
    """
    regions: list[TPRegion] = []
    failed: dict[type, list[list[list[TPRegion]]]] = {}
    for kind in kinds:
        if found := next((candidate for candidate in kind if not fault(regions + candidate)), []):
            regions += found
        else:
            failed.setdefault(type(model.get_submodule(kind[0][0].scope[0])), []).append(kind)
    for alike in failed.values():
        if alike[1:]:
            together = ([region for candidate in each for region in candidate] for each in zip(*alike, strict=False))
            regions += next((candidate for candidate in together if not fault(regions + candidate)), [])
    return regions


def _exposes_partial_sum(regions: list[TPRegion], replaced: list[str]) -> bool:
    """Return whether a user's module could see a partial sum. It might clamp it at values that no probe reaches."""
    reduced = {name for region in regions for name, edit in region.edits if edit == REDUCE_FROM_TP}
    sharded = {name for region in regions for name, edit in region.edits if isinstance(edit, Split)}
    return any(enclosing(name, reduced - sharded) for name in replaced)


def skip_tensor_parallel(model: Any, plan: Plan, layout: Layout, reason: str) -> TPResult:
    """Return the result for a model that can't be probed, which stays replicated."""
    if user_edits := _edits_to_probe(plan, layout):
        raise Refusal(
            f"The plan has {user_edits[0][1]} for {user_edits[0][0]}, which can't be probed: {reason}. "
            "Leave splits, syncs and fusions out of the plan."
        )
    if layout.tensor == 1:
        return TPResult()
    warning = (
        f"No split can be probed, so the model stays whole and tensor ranks only repeat each other's work. "
        f"That costs {_cost(count_parameters(model), layout)}. layout.zero=3 shards any model."
    )
    return TPResult(warnings=[warning])


def probed_edits(plan: Plan, layout: Layout, result: TPResult) -> Edits:
    """Return the splits, syncs and fusions that a run with this result gets."""
    return _with_regions(_edits_to_probe(plan, layout), result.regions)


def _edits_to_probe(plan: Plan, layout: Layout) -> Edits:
    kinds = (Split, Sync, Fuse) if layout.tensor > 1 else Fuse
    return [(name, edit) for name, edit in edits(plan, by_user=True) if isinstance(edit, kinds)]


def _with_regions(user_edits: Edits, regions: list[TPRegion]) -> Edits:
    return [*user_edits, *(edit for region in regions for edit in region.edits)]


def _explain(fault: str, user_edits: Edits, layout: Layout, runner: ParityRunner, execution: ExecutionConfig) -> str:
    """Find the fusion or the module that a fault of the user's edits comes from, and say what to do about it."""
    for name, fuse in of_kind(user_edits, Fuse):
        if found := runner.fault(execution, [(name, fuse)], Layout()):
            return (
                f"With the plan's {fuse} for {name}, {found}. Fuse only projections of one and the same input, "
                "or a projection with the activation that its output goes straight into."
            )
    by_child: dict[str, list[Any]] = {}
    for name, edit in user_edits:
        by_child.setdefault(block_child(name, runner.blocks), []).append((name, edit))
    wrong = next(
        (
            child
            for child, alone in by_child.items()
            if runner.fault(execution, alone, Layout(tensor=layout.tensor)) == fault
        ),
        None,
    )
    remedy = (
        "A whole parameter that works on split values needs .sync(NAME, 'backward'), and so does each input to them; "
        "any other such sync is one too many."
        if fault.startswith("the gradient")
        else "heads= is for the heads of attention, which alone keep their number in the tiny model."
        if "equal pieces" in fault
        else "Check each split's dim, heads and parts, and that only a sum follows the row-parallel layer in a sync."
    )
    place = f" in {wrong}" if wrong else ""
    return f"With the plan's splits and syncs{place} on {layout.tensor} tensor ranks, {fault}. {remedy}"


def block_child(name: str, blocks: list[str]) -> str:
    """Return the direct child of a block that a module lies in, or else the module itself."""
    if (block := enclosing(name, blocks)) in (None, name):
        return name
    return f"{block}.{name.removeprefix(f'{block}.').partition('.')[0]}"


def _replication_warnings(model: Any, chosen: Edits, layout: Layout, inferred: list[str]) -> list[str]:
    blocks = find_blocks(model)
    settled = {block_child(name, blocks) for name, edit in chosen if isinstance(edit, Split | Whole)}
    whole: Counter[str] = Counter()
    failed = set()
    for tensor, names in tensors_with_names(model).items():
        child = block_child(parent(names[0]), blocks)
        if tensor.ndim > 1 and tensor.is_floating_point() and not any(enclosing(name, settled) for name in names):
            whole[block_glob(child)] += tensor.numel()
            failed |= {block_glob(child) for name in inferred if is_inside(names[0], name)}
    enough = max(_WARN_FROM_SHARE * count_parameters(model), _WARN_FROM_PARAMETERS)
    if not (named := [child for child, count in whole.most_common() if child in failed or count >= enough]):
        return []
    cost = _cost(sum(whole[child] for child in named), layout)
    return [
        f"Whole on every tensor rank, since no split of it is known to be right: "
        f"{list_some(named, 6)}. That costs {cost}."
    ]


def _cost(parameters: int, layout: Layout) -> str:
    more = 4 * parameters * (1 - 1 / layout.tensor) / 2**20
    return (
        f"each rank {more:,.1f} MiB more in fp32 weights, or {4 * more:,.1f} MiB with gradients and Adam, before ZeRO"
    )


def probe_tensor_nd(
    model: Any, plan: Plan, layout: Layout, runner: ParityRunner, execution: ExecutionConfig
) -> TPResult:
    """Take the 1D regions, whose candidates can be tried one by one, and then try all on the 2D or 3D mesh."""
    side = (tensor_mesh_shape(layout) or (1, 1, 1))[1]
    if get_hidden_size(model) < side:
        raise tensor_nd_refusal(
            layout, f"its {get_hidden_size(model)} hidden features are fewer than the grid's {side} columns"
        )
    in_1d = replace(layout, tensor=max(2, side), tensor_mode="1d", tensor_depth=1, sequence_parallel=False)
    inner = probe_tensor_parallel(model, plan, in_1d, runner, execution).regions
    user_edits = [(name, edit) for name, edit in edits(plan, by_user=True) if not isinstance(edit, Recompute)]
    residual = unedited_regions(plan, infer_residual_regions(model))
    # A norm inside a TP region may be one of the residual stream, or of a head that happens to be as wide.
    scopes = [name for region in inner for name in region.scope]
    outer = [region for region in residual if not enclosing(region.scope[0], scopes)]
    candidates = [inner + residual] if outer == residual else [inner + residual, inner + outer]
    for regions in candidates:
        if not (fault := runner.fault(execution, _with_regions(user_edits, regions), layout)):
            return TPResult(regions)
    whole = _unsharded_modules(model, _with_regions(user_edits, regions)) or [
        name for name, _ in of_kind(user_edits, Whole)
    ]
    raise tensor_nd_refusal(layout, f"it has no split for {list_some(whole)}" if whole else f"on its grid {fault}")


def tensor_nd_refusal(layout: Layout, reason: str) -> Refusal:
    remedy = "layout.tensor_mode=1d layout.tensor_depth=1" if layout.tensor_depth > 1 else "layout.tensor_mode=1d"
    return Refusal(
        f"layout.tensor_mode={layout.tensor_mode} can't be used with this model: {reason}. "
        f"Set {remedy}, which leaves whole what it can't split."
    )


def _unsharded_modules(model: Any, chosen: Edits) -> list[str]:
    blocks = find_blocks(model)
    settled = {name for name, edit in chosen if isinstance(edit, Split) or edit == SYNC_STATISTICS}
    whole = [
        names[0]
        for tensor, names in tensors_with_names(model).items()
        if isinstance(tensor, nn.Parameter) and tensor.ndim > 1 and not enclosing(names[0], settled)
    ]
    return list(dict.fromkeys(block_glob(block_child(parent(name), blocks)) for name in whole))
