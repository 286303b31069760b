"""The user's model at its full size and without values, and all that training would settle on it before it starts."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from plait.distributed import job, memory
from plait.engine.choose import PRECISIONS, choose_layout, choose_precision
from plait.engine.estimate.anatomy import ModelStats
from plait.engine.estimate.demand import Workload
from plait.engine.prepare import (
    freeze_parameters,
    make_plan,
    refuse_if_all_frozen,
    refuse_unsupported_config,
    with_adapter_vocabulary,
)
from plait.engine.probe import ProbeResult, probe, required_modules
from plait.errors import Refusal
from plait.layout import Layout, parse_bytes
from plait.lora import Lora
from plait.models.adapters import Adapters
from plait.models.source import ModelRef
from plait.models.tokenizer import tokenizer_of_adapter
from plait.models.tree import find_blocks, find_layers, meta_copy
from plait.names import enclosing, is_inside
from plait.parallel.fuse import check_fusions
from plait.parallel.pipeline.cuts import balanced_split_points, split_point_indices
from plait.parallel.recompute import disable_hf_checkpointing
from plait.parallel.replace import replace_modules
from plait.parallel.tensor.resolve import check_pairing
from plait.plan.edits import Edits, Replace, SplitPoint, Whole
from plait.plan.plan import Plan, edits, filter_user_edits, of_kind, replacements, set_tp_regions
from plait.plan.split import Split
from plait.tools.check.subject import CheckConfig
from plait.training.recipe import TokenizerSection

SHORT_MICRO_BATCH = 32
"""Tokens: few enough that each rank adds up several micro-batches, and enough for rows to share one."""


@dataclass(frozen=True)
class Conditions:
    """What the run's layout is chosen by."""

    device: torch.device
    precision: str
    capacity: int
    demand: Workload

    @classmethod
    def here(cls, subject: CheckConfig) -> "Conditions":
        device = torch.device(job.pick_device(subject.device if torch.cuda.is_available() else "cpu", 1))
        return cls(device, choose_precision(subject.precision, device), memory.capacity(device), Workload())


@dataclass(frozen=True)
class FullModel:
    model: Any
    adapters: Adapters | None
    wanted: Layout
    layout: Layout
    """For the twin: folded, and with the choices that are made for the full model."""
    device: torch.device
    """That the twin runs on."""

    @classmethod
    def of(cls, subject: CheckConfig, folded: Layout, conditions: Conditions) -> "FullModel":
        lora = None if subject.lora is None else Lora.of(subject.lora)
        model = _skeleton(ModelRef(**subject.model), lora) if isinstance(subject.model, dict) else subject.model
        if adapters := _adapters(subject, lora, model) if lora else None:
            adapters.freeze_base(model)
        refuse_unsupported_config(model, subject.layout)
        freeze_parameters(model, subject.freeze)
        refuse_if_all_frozen(model, adapters)
        chosen = _chosen(subject, model, adapters, conditions)
        if subject.is_on_device:
            return cls(model, adapters, subject.layout, chosen, conditions.device)
        layout = replace(folded, zero=chosen.zero, recompute=chosen.recompute, micro_batch_tokens=SHORT_MICRO_BATCH)
        return cls(model, adapters, subject.layout, layout, torch.device("cpu"))

    def plan(self) -> Plan:
        return make_plan(self.model, self.layout, self.device, None)

    def findings(self, plan: Plan) -> tuple[ProbeResult, Refusal | None]:
        """What the probe finds. If it refuses the user's edits, that comes too: they run all the same, to be placed."""
        model, own = self.model, edits(plan, by_user=True)
        cuts = [name for name, _ in of_kind(own, SplitPoint)]
        split_point_indices(cuts or balanced_split_points(model, self.wanted), model, self.wanted)
        modules = replace_modules(meta_copy(model), replacements(plan), 0) if own else {}
        check_fusions(own, modules)
        try:
            check_pairing(own, modules, find_blocks(model))
            return probe(model, plan, self.layout), None
        except Refusal as objection:
            if not own:
                raise
            return probe(model, filter_user_edits(plan, Replace | Whole), self.layout), objection

    def needs(self, plan: Plan, own: Edits) -> list[str]:
        """The modules that the twin must have: a block for each stage, and the first of each kind of treatment."""
        model, layout = self.model, self.layout
        stages = layout.pipeline * (2 if layout.pipeline_schedule == "interleaved" else 1)
        marked = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        marked += [*(self.adapters.layers if self.adapters else ())]
        marked += [f"{name}.{edit}" for name, edit in own]
        firsts: dict[frozenset[str], str] = {}
        for block in find_blocks(model):
            firsts.setdefault(frozenset(name.removeprefix(block) for name in marked if is_inside(name, block)), block)
        cuts = [name for name, _ in of_kind(own, SplitPoint)]
        return [*required_modules(model, plan, layout), *find_layers(model)[:stages], *firsts.values(), *cuts]

    def split_share(self, plan: Plan, found: ProbeResult) -> float:
        """Of the matrices in the blocks, by size."""
        set_tp_regions(plan, found.splitting.parts)
        split = {f"{name}.{edit.tensor}" for name, edit in of_kind(edits(plan), Split)}
        blocks = find_layers(self.model)
        sizes = {
            name: parameter.numel()
            for name, parameter in self.model.named_parameters()
            if parameter.ndim > 1 and enclosing(name, blocks)
        }
        return sum(sizes[name] for name in split & sizes.keys()) / max(1, sum(sizes.values()))


def _skeleton(origin: ModelRef, lora: Lora | None) -> Any:
    return with_adapter_vocabulary(
        origin, tokenizer_of_adapter(lora.adapter if lora else None, origin.trust_remote_code)
    ).skeleton()


def _adapters(subject: CheckConfig, lora: Lora, model: Any) -> Adapters:
    """With a row that trains, if the run may have some. The twin has other tokens anyway."""
    is_edited = subject.recipe is not None and subject.recipe.tokenizer != TokenizerSection()
    has_rows = is_edited if lora.train_tokens is None else bool(lora.train_tokens)
    adapters = Adapters.of(lora, model)
    return adapters.with_rows(model, [0]) if has_rows and not adapters.rows else adapters


def _chosen(subject: CheckConfig, model: Any, adapters: Adapters | None, conditions: Conditions) -> Layout:
    layout = subject.layout
    if disable_hf_checkpointing(model) and layout.recompute is None:
        layout = replace(layout, recompute=1.0)
    anatomy = ModelStats(model, PRECISIONS[conditions.precision], conditions.device.type, conditions.demand, adapters)
    return choose_layout(layout, anatomy, parse_bytes(layout.device_memory) or conditions.capacity)
