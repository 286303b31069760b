"""Before a check's first step: rank 0 probes the full model, makes the twin and trains the reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from plait.distributed.collectives import everywhere, from_first, however_long
from plait.engine.update import OptimizerFactory
from plait.errors import Refusal
from plait.layout import Layout, as_settings
from plait.models.chunks import short_chunks
from plait.models.tree import find_blocks
from plait.plan.edits import Edits, Factory, NewStage, Replace
from plait.plan.plan import Plan, edits, of_kind
from plait.tools.check.candidate import Candidate, Setting
from plait.tools.check.original import Conditions, Original
from plait.tools.check.reference import Reference, Step, batches, telling_optimizer, untrainable
from plait.tools.check.subject import Subject
from plait.tools.check.toy import Toy, twin_of
from plait.tools.check.verdict import TOLERANCES
from plait.training.user_code import load_function


@dataclass(frozen=True)
class Prepared:
    setting: Setting
    steps: list[Step]
    remarks: list[str]
    objection: Refusal | None
    """Why training would refuse the user's edits."""
    own: Edits
    kept: dict[str, Factory]
    """The replacements that the reference has too."""
    optimizer: OptimizerFactory

    def candidate(self) -> Candidate:
        return Candidate(self.setting, self.own, self.optimizer)

    def reference(self) -> Reference:
        reference = Reference(self.setting.toy, self.setting.precision, self.kept, self.optimizer)
        reference.model.train(self.setting.has_dropout)
        return reference


def on_first(work: Callable[[], Any]) -> Any:
    """On rank 0, which keeps the result, while the others wait for as long as it takes."""
    is_first = dist.get_rank() == 0
    return however_long("check", lambda: work() if is_first else None)


def edited_plan(subject: Subject, layout: Layout, original: Original) -> tuple[Plan, Edits, dict[str, Factory]]:
    """The full model's plan, the user's edits in it, and the replacements that the reference gets too."""
    plan = from_first("check", lambda: original.plan())
    if edit := subject.plan:
        everywhere("check", lambda: (load_function("model.plan", edit) if isinstance(edit, str) else edit)(plan))
    own = edits(plan, by_user=True)
    if layout.pipeline != subject.layout.pipeline:  # the user's cuts are for their own number of stages
        own = [pair for pair in own if not isinstance(pair[1], NewStage)]
    kept = {name: edit.factory for name, edit in of_kind(own, Replace) if subject.keeps_replacements}
    return plan, own, kept


def prepare(subject: Subject, layout: Layout, folder: Path) -> Prepared:
    optimizer = telling_optimizer(subject.optimizer)
    original = on_first(lambda: Original.of(subject, layout, Conditions.here(subject)))
    plan, own, kept = edited_plan(subject, layout, original)

    def settle() -> tuple[Setting, list[str], Refusal | None]:
        found, objection = original.findings(plan)
        toy = Toy.of(original, twin_of(original.model, original.needs(plan, own)), subject.model, folder)
        with short_chunks(original.model):
            reference, precision, rows, steps = _trained(toy, original, found.positions, kept, optimizer)
        torch.save([vars(step) for step in steps], folder / "steps.pt")
        setting = Setting(toy, original.layout, found, precision, reference.model.training, rows)
        return setting, remarks_on(subject, original, plan, setting, reference), objection

    settled = on_first(settle)
    setting, remarks, objection = from_first("check", lambda: settled)
    steps = [Step(**step) for step in torch.load(folder / "steps.pt", mmap=True)]
    return Prepared(setting, steps, remarks, objection, own, kept, optimizer)


def _trained(
    toy: Toy, original: Original, positions: int | None, kept: dict[str, Factory], optimizer: OptimizerFactory
) -> tuple[Reference, str, list[Any], list[Step]]:
    for precision in TOLERANCES:
        try:
            reference = Reference(toy, precision, kept, optimizer)
            rows = batches(original.layout, reference.model, positions)
            reference.model.train()
            reference.model.train(reference.repeats_itself(rows[0]))
            return reference, precision, rows, [reference.step(batch) for batch in rows]
        except Refusal:
            raise
        except Exception as error:
            failure = error
    raise untrainable(original.model, failure) from failure


def remarks_on(subject: Subject, original: Original, plan: Plan, setting: Setting, reference: Reference) -> list[str]:
    wanted, layout, model = original.wanted, setting.layout, original.model
    tokens = layout.micro_batch_tokens if subject.is_on_device else None
    settings = as_settings(replace(layout, device_memory="all", micro_batch_tokens=tokens))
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
    if layout.pipeline != wanted.pipeline and of_kind(edits(plan, by_user=True), NewStage):
        remarks.append("Fewer stages need other cuts, so the plan's own aren't checked.")
    if setting.toy.unsaved and not subject.is_on_device:
        remarks.append(f"Loading and export aren't checked: the stock toy doesn't load back ({setting.toy.unsaved}).")
    if setting.precision != "fp64" and not subject.is_on_device:
        remarks.append(f"The stock model doesn't run in fp64, so errors up to {TOLERANCES['fp32']:.0e} pass.")
    if layout.tensor > 1:
        remarks.append(f"Tensor ranks split {original.split_share(plan, setting.found):.0%} of the blocks' weights.")
    return remarks + setting.found.remarks
