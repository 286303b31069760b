"""Before a check's first step: rank 0 probes the full model, makes the twin and trains the reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from plait.distributed.collectives import run_on_all, run_on_rank0, run_with_heartbeat
from plait.engine.update import OptimizerFactory
from plait.errors import Refusal
from plait.layout import Layout, format_layout
from plait.models.chunks import short_chunks
from plait.models.tree import find_blocks
from plait.plan.edits import Edits, Factory, Replace, SplitPoint
from plait.plan.plan import Plan, edits, of_kind
from plait.tools.check.candidate import CheckSetup, EngineUnderTest
from plait.tools.check.original import Conditions, FullModel
from plait.tools.check.reference import Reference, ReferenceStep, make_batches, make_check_optimizer, untrainable
from plait.tools.check.subject import CheckConfig
from plait.tools.check.toy import TinyModel, make_check_model
from plait.tools.check.verdict import TOLERANCES
from plait.training.user_code import load_function


@dataclass(frozen=True)
class PreparedCheck:
    setting: CheckSetup
    steps: list[ReferenceStep]
    remarks: list[str]
    objection: Refusal | None
    """Why training would refuse the user's edits."""
    own: Edits
    kept: dict[str, Factory]
    """The replacements that the reference has too."""
    optimizer: OptimizerFactory

    def candidate(self) -> EngineUnderTest:
        return EngineUnderTest(self.setting, self.own, self.optimizer)

    def reference(self) -> Reference:
        reference = Reference(self.setting.toy, self.setting.precision, self.kept, self.optimizer)
        reference.model.train(self.setting.has_dropout)
        return reference


def compute_on_rank0(work: Callable[[], Any]) -> Any:
    """On rank 0, which keeps the result, while the others wait for as long as it takes."""
    is_first = dist.get_rank() == 0
    return run_with_heartbeat("check", lambda: work() if is_first else None)


def edited_plan(subject: CheckConfig, layout: Layout, original: FullModel) -> tuple[Plan, Edits, dict[str, Factory]]:
    """The full model's plan, the user's edits in it, and the replacements that the reference gets too."""
    plan = run_on_rank0("check", lambda: original.plan())
    if edit := subject.plan:
        run_on_all("check", lambda: (load_function("model.plan", edit) if isinstance(edit, str) else edit)(plan))
    own = edits(plan, by_user=True)
    if layout.pipeline != subject.layout.pipeline:  # the user's cuts are for their own number of stages
        own = [pair for pair in own if not isinstance(pair[1], SplitPoint)]
    kept = {name: edit.factory for name, edit in of_kind(own, Replace) if subject.keeps_replacements}
    return plan, own, kept


def prepare(subject: CheckConfig, layout: Layout, folder: Path) -> PreparedCheck:
    optimizer = make_check_optimizer(subject.optimizer)
    original = compute_on_rank0(lambda: FullModel.of(subject, layout, Conditions.here(subject)))
    plan, own, kept = edited_plan(subject, layout, original)

    def settle() -> tuple[CheckSetup, list[str], Refusal | None]:
        found, objection = original.findings(plan)
        toy = TinyModel.of(original, make_check_model(original.model, original.needs(plan, own)), subject.model, folder)
        with short_chunks(original.model):
            reference, precision, rows, steps = _trained(toy, original, found.positions, kept, optimizer)
        torch.save([vars(step) for step in steps], folder / "steps.pt")
        setting = CheckSetup(toy, original.layout, found, precision, reference.model.training, rows)
        return setting, describe_check(subject, original, plan, setting, reference), objection

    settled = compute_on_rank0(settle)
    setting, remarks, objection = run_on_rank0("check", lambda: settled)
    steps = [ReferenceStep(**step) for step in torch.load(folder / "steps.pt", mmap=True)]
    return PreparedCheck(setting, steps, remarks, objection, own, kept, optimizer)


def _trained(
    toy: TinyModel, original: FullModel, positions: int | None, kept: dict[str, Factory], optimizer: OptimizerFactory
) -> tuple[Reference, str, list[Any], list[ReferenceStep]]:
    for precision in TOLERANCES:
        try:
            reference = Reference(toy, precision, kept, optimizer)
            rows = make_batches(original.layout, reference.model, positions)
            reference.model.train()
            reference.model.train(reference.repeats_itself(rows[0]))
            return reference, precision, rows, [reference.step(batch) for batch in rows]
        except Refusal:
            raise
        except Exception as error:
            failure = error
    raise untrainable(original.model, failure) from failure


def describe_check(
    subject: CheckConfig, original: FullModel, plan: Plan, setting: CheckSetup, reference: Reference
) -> list[str]:
    wanted, layout, model = original.wanted, setting.layout, original.model
    tokens = layout.micro_batch_tokens if subject.is_on_device else None
    settings = format_layout(replace(layout, device_memory="all", micro_batch_tokens=tokens))
    remarks = [
        f"The twin of {type(model).__name__}, with {len(find_blocks(reference.model))} of its "
        f"{len(find_blocks(model))} blocks, in {setting.precision} under {settings}."
    ]
    chosen = " and ".join(f"layout.{key}" for key in ("zero", "recompute") if getattr(wanted, key) is None)
    if chosen and not subject.is_on_device:
        remarks.append(f"This machine's memory has decided {chosen}. For another, paste what `plait plan` prints.")
    if subject.objective != "sft":
        remarks.append(f"The loss is the built-in one, so train.objective={subject.objective} isn't checked.")
    if layout.ranks < wanted.ranks:
        remarks.append(f"The layout's {wanted.ranks:,} ranks are folded down to these {layout.ranks}.")
    if layout.pipeline != wanted.pipeline and of_kind(edits(plan, by_user=True), SplitPoint):
        remarks.append("Fewer stages need other cuts, so the plan's own aren't checked.")
    if setting.toy.unsaved and not subject.is_on_device:
        remarks.append(f"Loading and export aren't checked: the stock toy doesn't load back ({setting.toy.unsaved}).")
    if setting.precision != "fp64" and not subject.is_on_device:
        remarks.append(f"The stock model doesn't run in fp64, so errors up to {TOLERANCES['fp32']:.0e} pass.")
    if layout.tensor > 1:
        remarks.append(f"Tensor ranks split {original.split_share(plan, setting.found):.0%} of the blocks' weights.")
    return remarks + setting.found.remarks
