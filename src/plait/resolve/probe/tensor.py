"""Trying splits, syncs and fusions on the twin. The user's must be right; of plait's guesses the right ones stay."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from plait.config.layout import Layout, tensor_mesh_shape
from plait.errors import Refusal, list_some
from plait.models.structure import count_parameters, find_blocks, get_hidden_size, tensors_with_names
from plait.names import enclosing, is_inside, parent, unnumbered
from plait.parallel.tensor.infer import infer_residual_regions, infer_tp_regions
from plait.plan.edits import REDUCE_FROM_TP, SYNC_STATISTICS, Edits, Fuse, Replace, Split, Sync, TPRegion, Whole
from plait.plan.plan import Plan, edits, of_kind, unedited_regions
from plait.resolve.probe.runner import ExecutionConfig, ParityRunner

_WORTH_A_REMARK = (0.02, 2**18)
"""The share of the model and the parameters that something must have for which plait has no guess at all."""


@dataclass(frozen=True)
class TPResult:
    regions: list[TPRegion] = field(default_factory=list)
    sequence_parallel: bool = False
    warnings: list[str] = field(default_factory=list)


def probe_tensor_parallel(
    model: Any, plan: Plan, layout: Layout, trial: ParityRunner, way: ExecutionConfig
) -> TPResult:
    own = _to_probe(plan, layout)

    def fault(parts: list[TPRegion], sequence_parallel: bool = False) -> str | None:
        return trial.fault(way, with_parts(own, parts), replace(layout, sequence_parallel=sequence_parallel))

    if own and (found := fault([])):
        raise Refusal(_explain(found, own, layout, trial, way))
    if layout.tensor == 1:
        return TPResult()
    kinds = [[unedited_regions(plan, guess) for guess in guesses] for guesses in infer_tp_regions(model)]
    replaced = [name for name, _ in of_kind(edits(plan, by_user=True), Replace)]
    kinds = [sorted(guesses, key=lambda guess: _exposes(guess, replaced)) for guesses in kinds if guesses[0]]
    # What the twin doesn't have can't be tried.
    tried = [guesses for guesses in kinds if any(part.scope[0] in trial.modules for part in guesses[0])]
    parts = [part for guesses in tried for part in guesses[0]]
    if fault(parts):
        parts = []
        for guesses in tried:
            parts += next((guess for guess in guesses if not fault(parts + guess)), [])
    failed = [name for guesses in kinds for part in guesses[0] for name in part.scope]
    remarks = _whole_remarks(model, with_parts(edits(plan, by_user=True), parts), layout, failed)
    if layout.sequence_parallel and fault(parts, sequence_parallel=True):
        remark = "Sequence parallel is off: this model's blocks mix or count tokens outside their split parts."
        return TPResult(parts, False, [*remarks, remark])
    return TPResult(parts, layout.sequence_parallel, remarks)


def _exposes(guess: list[TPRegion], replaced: list[str]) -> bool:
    """Whether a user's code might get one term of a sum. It could clamp it, say, at values that no probe reaches."""
    sums = {name for part in guess for name, edit in part.edits if edit == REDUCE_FROM_TP}
    closing = {name for part in guess for name, edit in part.edits if isinstance(edit, Split)}
    return any(enclosing(name, sums - closing) for name in replaced)


def skip_tensor_parallel(model: Any, plan: Plan, layout: Layout, reason: str) -> TPResult:
    """For a model without a twin."""
    if own := _to_probe(plan, layout):
        raise Refusal(
            f"The plan has {own[0][1]} for {own[0][0]}, which can't be probed: {reason}. "
            "Leave splits, syncs and fusions out of the plan."
        )
    if layout.tensor == 1:
        return TPResult()
    remark = (
        f"No split can be probed, so the model stays whole and tensor ranks only repeat each other's work. "
        f"That costs {_cost(count_parameters(model), layout)}. layout.zero=3 shards any model."
    )
    return TPResult(warnings=[remark])


def _to_probe(plan: Plan, layout: Layout) -> Edits:
    kinds = (Split, Sync, Fuse) if layout.tensor > 1 else Fuse
    return [(name, edit) for name, edit in edits(plan, by_user=True) if isinstance(edit, kinds)]


def with_parts(own: Edits, parts: list[TPRegion]) -> Edits:
    return [*own, *(edit for part in parts for edit in part.edits)]


def _explain(fault: str, own: Edits, layout: Layout, trial: ParityRunner, way: ExecutionConfig) -> str:
    for name, fuse in of_kind(own, Fuse):
        if found := trial.fault(way, [(name, fuse)], Layout()):
            return (
                f"With the plan's {fuse} for {name}, {found}. Fuse only projections of one and the same input, "
                "or a projection with the activation that its output goes straight into."
            )
    pieces: dict[str, list[Any]] = {}
    for name, edit in own:
        pieces.setdefault(block_child(name, trial.outline.blocks), []).append((name, edit))
    wrong = next(
        (piece for piece, alone in pieces.items() if trial.fault(way, alone, Layout(tensor=layout.tensor)) == fault),
        None,
    )
    remedy = (
        "A whole parameter that works on split values needs .sync(NAME, 'backward'), and so does each input to them; "
        "any other such sync is one too many."
        if fault.startswith("the gradient")
        else "heads= is for the heads of attention, which alone keep their number in the shrunken model."
        if "equal pieces" in fault
        else "Check each split's dim, heads and parts, and that nothing but a sum follows the closing layer in a sync."
    )
    place = f" in {wrong}" if wrong else ""
    return f"With the plan's splits and syncs{place} on {layout.tensor} tensor ranks, {fault}. {remedy}"


def block_child(name: str, blocks: list[str]) -> str:
    """The child of a block that a module lies in, or else the module."""
    if (block := enclosing(name, blocks)) in (None, name):
        return name
    return f"{block}.{name.removeprefix(f'{block}.').partition('.')[0]}"


def _whole_remarks(model: Any, chosen: Edits, layout: Layout, guessed: list[str]) -> list[str]:
    blocks = find_blocks(model)
    settled = {block_child(name, blocks) for name, edit in chosen if isinstance(edit, Split | Whole)}
    whole: Counter[str] = Counter()
    failed = set()
    for tensor, names in tensors_with_names(model).items():
        piece = block_child(parent(names[0]), blocks)
        if tensor.ndim > 1 and tensor.is_floating_point() and not any(enclosing(name, settled) for name in names):
            whole[unnumbered(piece)] += tensor.numel()
            failed |= {unnumbered(piece) for name in guessed if is_inside(names[0], name)}
    enough = max(_WORTH_A_REMARK[0] * count_parameters(model), _WORTH_A_REMARK[1])
    if not (named := [piece for piece, count in whole.most_common() if piece in failed or count >= enough]):
        return []
    cost = _cost(sum(whole[piece] for piece in named), layout)
    return [
        f"Whole on every tensor rank, since no split of it is known to be right: "
        f"{list_some(named, 6)}. That costs {cost}."
    ]


def _cost(parameters: int, layout: Layout) -> str:
    more = 4 * parameters * (1 - 1 / layout.tensor) / 2**20
    return (
        f"each rank {more:,.1f} MiB more in fp32 weights, or {4 * more:,.1f} MiB with gradients and Adam, before ZeRO"
    )


def probe_tensor_nd(model: Any, plan: Plan, layout: Layout, trial: ParityRunner, way: ExecutionConfig) -> TPResult:
    """Heads and inner widths are dealt out as in 1D, where each guess can be tried on its own."""
    side = (tensor_mesh_shape(layout) or (1, 1, 1))[1]
    if get_hidden_size(model) < side:
        raise tensor_nd_refusal(
            layout, f"its {get_hidden_size(model)} hidden features are fewer than the grid's {side} columns"
        )
    line = replace(layout, tensor=max(2, side), tensor_mode="1d", tensor_depth=1, sequence_parallel=False)
    splits, own = probe_tensor_parallel(model, plan, line, trial, way).regions, edits(plan, by_user=True)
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
