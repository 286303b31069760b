"""The built-in plan of a model, and the checks of a user's edits that need no probe."""

import copy
from collections.abc import Collection
from typing import Any

from plait.config.layout import Layout
from plait.cpu.dropout import find_dropouts, make_cpu_dropout
from plait.distributed.mesh import MeshShape
from plait.kernels.fused import fusable_activations, fused_gelu
from plait.models.source import WeightLoader
from plait.models.structure import find_blocks, find_tower_blocks, meta_copy
from plait.names import is_inside
from plait.parallel.fuse import check_fusions
from plait.parallel.pipeline.partition import balanced_split_points
from plait.parallel.quantize import refuse_mixed_fusions
from plait.parallel.recompute import select_evenly
from plait.parallel.replace import edit_model
from plait.parallel.tensor.sharder import check_pairing, resolve_splits
from plait.plan.plan import Plan, edits, replacements, seal_defaults


def default_plan(
    model: Any, layout: Layout, device_type: str, adapted: Collection[str] = (), costs: tuple[float, ...] = ()
) -> Plan:
    """Return the built-in plan. Its tensor-parallel splits are added once the probe has proved them.

    `adapted` names the layers that get adapters, and a pipeline's stages are balanced by `costs`.
    """
    plan = Plan([name for name, _ in model.named_modules() if name], copy.deepcopy(getattr(model, "config", None)))
    for name in fusable_activations(model):
        plan[name].replace(fused_gelu)
    if device_type == "cpu":
        for name in find_dropouts(model):
            plan[name].replace(make_cpu_dropout)
    for name in select_evenly(find_blocks(model), layout.recompute or 0):
        plan[name].recompute()
    trained = [name for name in find_tower_blocks(model) if _trains(model, name, adapted)]
    for name in select_evenly(trained, layout.recompute or 0):
        plan[name].recompute()
    for name in balanced_split_points(model, layout, costs):
        plan[name].cut()
    seal_defaults(plan)
    return plan


def _trains(model: Any, block: str, adapted: Collection[str]) -> bool:
    own = model.get_submodule(block).parameters()
    return any(each.requires_grad for each in own) or any(is_inside(name, block) for name in adapted)


def validate_edits(source: WeightLoader, plan: Plan, layout: Layout, allow_missing_syncs: bool = False) -> None:
    """Refuse the user's edits where the full model's shapes show them to be wrong.

    A split without its sync can be run, although it gives wrong numbers. `plait check` runs it to show where.
    """
    if not (user_edits := edits(plan, by_user=True)):
        return
    edited = edit_model(meta_copy(source.hf_model), source.adapters, replacements(plan), heads={}, seed=0)
    resolve_splits(user_edits, edited.tree, edited.modules, edited.replicated_table(MeshShape()), layout.tensor)
    if not allow_missing_syncs:
        check_pairing(user_edits, edited.modules, edited.architecture.blocks)
    check_fusions(user_edits, edited.modules)
    if source.quantization:
        refuse_mixed_fusions(user_edits, edited.modules, source.quantization)
