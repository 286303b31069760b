"""Before the first step: rank 0 settles what the run would on these devices, and makes the twin and its baseline."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from plait.distributed import job, memory
from plait.distributed.collectives import all_gather_call
from plait.engine.choose import choose_precision
from plait.engine.estimate.demand import Workload
from plait.engine.probe import ProbeResult
from plait.engine.update import OptimizerFactory
from plait.errors import Refusal
from plait.kernels.attention import VARLEN_ATTENTION
from plait.models.chunks import short_chunks
from plait.plan.edits import Edits
from plait.tools.check.candidate import CheckSetup
from plait.tools.check.on_device.baseline import MULTIPLE, Baseline
from plait.tools.check.on_device.rows import long_batches
from plait.tools.check.on_device.sharing import broadcast, with_own_files
from plait.tools.check.on_device.sizes import HeadCounts, make_wide_tiny_model
from plait.tools.check.original import Conditions, FullModel
from plait.tools.check.preparation import compute_on_rank0, describe_check, edited_plan
from plait.tools.check.reference import TokenBatch, make_batches
from plait.tools.check.subject import CheckConfig
from plait.tools.check.toy import TinyModel, find_dropout_settings
from plait.tools.planning.opening import sample_rows
from plait.training.demand import make_workload
from plait.training.inputs import Inputs
from plait.training.objectives.choice import ObjectiveFactory
from plait.training.optimizer import make_optimizer

_LR = 3e-3
"""So high that a weight that has missed the update shows, and so low that the twin stays as calm as it was."""


@dataclass(frozen=True)
class PreparedDeviceCheck:
    setting: CheckSetup
    """Its batches are those with long rows."""
    short: TokenBatch
    """For many micro-batches."""
    first: TokenBatch
    """For the one update."""
    is_noisy: bool
    """Whether the run has dropout, without which the comparisons are made."""
    heads: HeadCounts
    objection: Refusal | None
    remarks: list[str]


def prepare(subject: CheckConfig, folder: Path) -> tuple[PreparedDeviceCheck, Edits, OptimizerFactory, Baseline]:
    """The edits are the user's, for the twin. Only rank 0 gets the baseline."""
    device = job.join(subject.device).device
    precision = choose_precision(subject.precision, device)
    capacities, names = zip(*all_gather_call("check", lambda: (memory.capacity(device), _name_of(device))), strict=True)
    optimizer = partial(make_optimizer, subject.optimizer.model_copy(update={"lr": _LR}))
    objective = ObjectiveFactory(subject.recipe) if subject.recipe else None

    def open_model() -> tuple[FullModel, Workload, int | None, list[str]]:
        fitted, demand, longest, remarks = _as_in_the_run(subject, objective)
        conditions = Conditions(device, precision, min(capacities), demand)
        return FullModel.of(fitted, subject.layout, conditions), demand, longest, remarks

    original, demand, longest, on_rows = compute_on_rank0(open_model) or [None] * 4
    plan, own, kept = edited_plan(subject, subject.layout, original)

    def settle() -> tuple[PreparedDeviceCheck, Baseline]:
        model, layout = original.model, original.layout
        found, objection = original.findings(plan)
        is_by_row = found.way.attention == VARLEN_ATTENTION
        has_noise = any(find_dropout_settings(model.config)) or bool(
            original.adapters and original.adapters.config.lora_dropout
        )
        is_noisy = demand.has_dropout and has_noise
        small = make_wide_tiny_model(model, original.needs(plan, own), layout.tensor, is_by_row, is_noisy)
        toy = TinyModel.of(original, small.twin, subject.model, folder, is_noisy)
        limit = min(filter(None, [longest, found.positions, small.longest_row]), default=None)
        short, first = make_batches(layout, small.twin, limit)
        with short_chunks(model):
            baseline = Baseline(toy, precision, device, kept, optimizer, first, found.way.attention != "eager")
            baseline.train(True)
            is_training = demand.has_dropout and not is_noisy and baseline.exact.repeats_itself(first)
            baseline.train(is_training)
        rows = long_batches(small.twin, layout.data_ranks, limit, is_by_row)
        setting = CheckSetup(
            toy, layout, found, precision, is_training, rows, "cuda" if device.type == "cuda" else "cpu"
        )
        about, *remarks = describe_check(subject, original, plan, setting, baseline.exact)
        remarks = [about, _on_devices(subject, setting, names), _on_limits(setting, baseline), *on_rows, *remarks]
        if small.shortfall:
            remarks.append(f"No twin keeps {small.shortfall}, so the run may get other kernels than these.")
        if is_noisy:
            remarks.append("The fast paths are those of steps with dropout. The numbers are compared without it.")
        setting = replace(setting, found=_fitted(found, small.heads))
        return PreparedDeviceCheck(setting, short, first, is_noisy, small.heads, objection, remarks), baseline

    settled, baseline = compute_on_rank0(settle) or [None] * 2
    prepared = broadcast(settled)
    setting = replace(prepared.setting, toy=with_own_files(prepared.setting.toy, folder))
    return replace(prepared, setting=setting), prepared.heads.fitted(own), optimizer, baseline


def _as_in_the_run(
    subject: CheckConfig, objective: ObjectiveFactory | None
) -> tuple[CheckConfig, Workload, int | None, list[str]]:
    """With the tokenizer's vocabulary; what the run asks of the model; its longest row; and remarks."""
    if not (subject.recipe and objective):
        return subject, Workload(), None, []
    inputs = Inputs(subject.recipe)
    unread = sample_rows(subject.recipe, inputs, objective)
    remarks = [f"The layout is chosen for rows of {inputs.lengths.usual:,} tokens, since the data isn't read: {unread}"]
    fitted = replace(subject, model=subject.model | {"config": inputs.fitted(subject.recipe.model).config})
    return fitted, make_workload(subject.recipe, inputs), inputs.lengths.usual, remarks if unread else []


def _fitted(found: ProbeResult, heads: HeadCounts) -> ProbeResult:
    parts = [replace(part, edits=tuple(heads.fitted(part.edits))) for part in found.splitting.parts]
    return replace(found, splitting=replace(found.splitting, parts=parts))


def _name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _on_devices(subject: CheckConfig, setting: CheckSetup, names: tuple[str, ...]) -> str:
    plural = "s" * (len(names) > 1)
    if setting.device == "cuda":
        return f"It ran on {len(names)} GPU{plural}: {', '.join(dict.fromkeys(names))}."
    why = "as train.device=cpu asks" if subject.device == "cpu" else "since no GPU is in use"
    return f"It ran on {len(names)} CPU rank{plural}, {why}. That shows nothing about GPUs."


def _on_limits(setting: CheckSetup, baseline: Baseline) -> str:
    return (
        f"Errors are against the stock twin in {baseline.exact_precision}, "
        f"and may be {MULTIPLE} times those of the stock twin in {setting.precision}."
    )
