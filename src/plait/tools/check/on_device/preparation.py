"""Before the first step: rank 0 settles what the run would on these devices, and makes the twin and its baseline."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from plait.distributed import job, memory
from plait.distributed.collectives import together
from plait.engine.choose import choose_precision
from plait.engine.estimate.demand import Demand
from plait.engine.probe import Findings
from plait.engine.update import OptimizerFactory
from plait.errors import Refusal
from plait.kernels.attention import BY_ROW
from plait.models.chunks import short_chunks
from plait.plan.edits import Edits
from plait.tools.check.candidate import Setting
from plait.tools.check.on_device.baseline import MULTIPLE, Baseline
from plait.tools.check.on_device.rows import long_batches
from plait.tools.check.on_device.sharing import broadcast, with_own_files
from plait.tools.check.on_device.sizes import HeadCounts, resized
from plait.tools.check.original import Conditions, Original
from plait.tools.check.preparation import edited_plan, on_first, remarks_on
from plait.tools.check.reference import Rows, batches
from plait.tools.check.subject import Subject
from plait.tools.check.toy import Toy, noise_in
from plait.tools.planning.opening import sample_rows
from plait.training.demand import demand_of
from plait.training.inputs import Inputs
from plait.training.objectives.choice import Choice
from plait.training.optimizer import make_optimizer

_LR = 3e-3
"""So high that a weight that has missed the update shows, and so low that the twin stays as calm as it was."""


@dataclass(frozen=True)
class Prepared:
    setting: Setting
    """Its batches are those with long rows."""
    short: Rows
    """For many micro-batches."""
    first: Rows
    """For the one update."""
    is_noisy: bool
    """Whether the run has dropout, without which the comparisons are made."""
    heads: HeadCounts
    objection: Refusal | None
    remarks: list[str]


def prepare(subject: Subject, folder: Path) -> tuple[Prepared, Edits, OptimizerFactory, Baseline]:
    """The edits are the user's, for the twin. Only rank 0 gets the baseline."""
    device = job.join(subject.device).device
    precision = choose_precision(subject.precision, device)
    capacities, names = zip(*together("check", lambda: (memory.capacity(device), _name_of(device))), strict=True)
    optimizer = partial(make_optimizer, subject.optimizer.model_copy(update={"lr": _LR}))
    objective = Choice(subject.recipe) if subject.recipe else None

    def open_model() -> tuple[Original, Demand, int | None, list[str]]:
        fitted, demand, longest, remarks = _as_in_the_run(subject, objective)
        conditions = Conditions(device, precision, min(capacities), demand)
        return Original.of(fitted, subject.layout, conditions), demand, longest, remarks

    original, demand, longest, on_rows = on_first(open_model) or [None] * 4
    plan, own, kept = edited_plan(subject, subject.layout, original)

    def settle() -> tuple[Prepared, Baseline]:
        model, layout = original.model, original.layout
        found, objection = original.findings(plan)
        is_by_row = found.way.attention == BY_ROW
        has_noise = any(noise_in(model.config)) or bool(original.adapters and original.adapters.config.lora_dropout)
        is_noisy = demand.has_dropout and has_noise
        small = resized(model, original.needs(plan, own), layout.tensor, is_by_row, is_noisy)
        toy = Toy.of(original, small.twin, subject.model, folder, is_noisy)
        limit = min(filter(None, [longest, found.positions, small.longest_row]), default=None)
        short, first = batches(layout, small.twin, limit)
        with short_chunks(model):
            baseline = Baseline(toy, precision, device, kept, optimizer, first, found.way.attention != "eager")
            baseline.train(True)
            is_training = demand.has_dropout and not is_noisy and baseline.exact.repeats_itself(first)
            baseline.train(is_training)
        rows = long_batches(small.twin, layout.data_ranks, limit, is_by_row)
        setting = Setting(toy, layout, found, precision, is_training, rows, "cuda" if device.type == "cuda" else "cpu")
        about, *remarks = remarks_on(subject, original, plan, setting, baseline.exact)
        remarks = [about, _on_devices(subject, setting, names), _on_limits(setting, baseline), *on_rows, *remarks]
        if small.shortfall:
            remarks.append(f"No twin keeps {small.shortfall}, so the run may get other kernels than these.")
        if is_noisy:
            remarks.append("The fast paths are those of steps with dropout. The numbers are compared without it.")
        setting = replace(setting, found=_fitted(found, small.heads))
        return Prepared(setting, short, first, is_noisy, small.heads, objection, remarks), baseline

    settled, baseline = on_first(settle) or [None] * 2
    prepared = broadcast(settled)
    setting = replace(prepared.setting, toy=with_own_files(prepared.setting.toy, folder))
    return replace(prepared, setting=setting), prepared.heads.fitted(own), optimizer, baseline


def _as_in_the_run(subject: Subject, objective: Choice | None) -> tuple[Subject, Demand, int | None, list[str]]:
    """With the tokenizer's vocabulary; what the run asks of the model; its longest row; and remarks."""
    if not (subject.recipe and objective):
        return subject, Demand(), None, []
    inputs = Inputs(subject.recipe)
    unread = sample_rows(subject.recipe, inputs, objective)
    remarks = [f"The layout is chosen for rows of {inputs.lengths.usual:,} tokens, since the data isn't read: {unread}"]
    fitted = replace(subject, model=subject.model | {"config": inputs.fitted(subject.recipe.model).config})
    return fitted, demand_of(subject.recipe, inputs), inputs.lengths.usual, remarks if unread else []


def _fitted(found: Findings, heads: HeadCounts) -> Findings:
    parts = [replace(part, edits=tuple(heads.fitted(part.edits))) for part in found.splitting.parts]
    return replace(found, splitting=replace(found.splitting, parts=parts))


def _name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _on_devices(subject: Subject, setting: Setting, names: tuple[str, ...]) -> str:
    plural = "s" * (len(names) > 1)
    if setting.device == "cuda":
        return f"It ran on {len(names)} GPU{plural}: {', '.join(dict.fromkeys(names))}."
    why = "as train.device=cpu asks" if subject.device == "cpu" else "since no GPU is in use"
    return f"It ran on {len(names)} CPU rank{plural}, {why}. That shows nothing about GPUs."


def _on_limits(setting: Setting, baseline: Baseline) -> str:
    return (
        f"Errors are against the stock twin in {baseline.exact_precision}, "
        f"and may be {MULTIPLE} times those of the stock twin in {setting.precision}."
    )
