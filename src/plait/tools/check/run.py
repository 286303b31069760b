"""Before a check's first step: rank 0 probes the full model, makes the twin and trains the reference."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from plait.config.layout import Layout, format_layout
from plait.config.user_code import attribute_errors, load_function
from plait.distributed.sync import all_gather_call, run_on_all, run_on_rank0, run_with_heartbeat
from plait.engine.optim import OptimizerFactory
from plait.errors import RankLost, Refusal, first_line
from plait.models.structure import find_blocks
from plait.models.tiny import short_chunks, silence_transformers
from plait.names import leaf, parent
from plait.plan.edits import COPY_TO_TP, REDUCE_FROM_TP, Edits, Factory, Replace, SplitPoint
from plait.plan.plan import Plan, edits, of_kind
from plait.tools.check.compare import (
    CheckSetup,
    EngineUnderTest,
    Reference,
    ReferenceStep,
    TensorError,
    compare_tensors,
    make_batches,
    make_check_optimizer,
    max_error,
    relative_error,
    untrainable,
)
from plait.tools.check.config import CheckConfig
from plait.tools.check.localize import Localizer, Trace
from plait.tools.check.models import Conditions, FullModel, TinyModel, make_check_model
from plait.tools.check.verdict import TOLERANCES, Crash, Difference, Direction, Verdict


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
        reference = Reference(self.setting.tiny, self.setting.precision, self.kept, self.optimizer)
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
    if setting.tiny.unsaved and not subject.is_on_device:
        remarks.append(f"Loading and export aren't checked: the stock toy doesn't load back ({setting.tiny.unsaved}).")
    if setting.precision != "fp64" and not subject.is_on_device:
        remarks.append(f"The stock model doesn't run in fp64, so errors up to {TOLERANCES['fp32']:.0e} pass.")
    if layout.tensor > 1:
        remarks.append(f"Tensor ranks split {original.split_share(plan, setting.probe):.0%} of the blocks' weights.")
    return remarks + setting.probe.warnings


def run_check(subject: CheckConfig, layout: Layout, folder: Path) -> Verdict:
    folder = run_on_rank0("check", lambda: folder)  # under torchrun each rank has made one
    if not all(all_gather_call("check", folder.is_dir)):
        raise Refusal("A check runs on one machine. Start it alone, without torchrun or srun, or add --on-device.")
    with checking(subject):
        prepared = prepare(subject, layout, folder)
        examination = _Check(prepared, folder)
        difference = examination.run()
    remarks = [*prepared.remarks, *plan_remarks(subject, prepared.own, prepared.objection, difference)]
    return make_verdict(examination.errors, difference, remarks)


def plan_remarks(
    subject: CheckConfig, own: Edits, objection: Refusal | None, difference: Difference | None
) -> list[str]:
    """Remarks on the user's edits. Raises training's objection to them, if the check has found nothing better."""
    if objection and not difference:
        raise objection
    if objection:
        return [f"Training refuses this plan. {objection}"]
    if difference and not subject.keeps_replacements and of_kind(own, Replace):
        return ["If the plan's replacements are meant to change the numbers, add --keep-replacements."]
    return []


def make_verdict(errors: dict[str, float], difference: Difference | None, remarks: list[str]) -> Verdict:
    if difference is None:
        return Verdict(errors, remarks=remarks)
    return Verdict(errors, f"{difference}.", difference.module, difference.direction, remarks)


@contextmanager
def checking(subject: CheckConfig) -> Iterator[None]:
    """It silences the engine, which would speak about the twin."""
    log = logging.getLogger("plait")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with (
            silence_transformers(),
            attribute_errors("model.plan", subject.plan if isinstance(subject.plan, str) else None),
        ):
            yield
    finally:
        log.setLevel(level)


def locate_crash(crash: Exception, modules: Mapping[str, nn.Module]) -> Difference:
    frames = [frame for frame, _ in traceback.walk_tb(crash.__traceback__)]
    names = {id(module): name for name, module in modules.items()}
    inside = [name for frame in frames if (name := names.get(id(frame.f_locals.get("self"))))]
    is_backward = any(frame.f_code.co_name == "backward" for frame in frames)
    direction: Direction | None = "backward" if is_backward else "forward" if inside else None
    what = f"it fails with {type(crash).__name__}: {first_line(crash).rstrip('.')}"
    return Difference(what, inside[-1] if inside else None, direction)


class _Check:
    def __init__(self, prepared: PreparedCheck, folder: Path) -> None:
        self._prepared, self._setting, self._folder = prepared, prepared.setting, folder
        self._tolerance = TOLERANCES[prepared.setting.precision]
        self.errors: dict[str, float] = {}

    def run(self) -> Difference | None:
        engine, checkpoint = self._prepared.candidate(), self._folder / "checkpoint"
        with self._noting_crash(engine), short_chunks(engine.modules[""]):
            if difference := self._step(engine, 0):
                return difference
            engine.save(checkpoint)
            return self._step(engine, 1) or self._resume(checkpoint) or self._export(engine)

    def _step(self, engine: EngineUnderTest, number: int) -> Difference | None:
        expected, result = self._prepared.steps[number], engine.step(self._setting.batches[number])
        gradients = compare_tensors(engine.gradients(result), expected.gradients)
        weights = compare_tensors(engine.weights(), expected.weights)
        loss, norm = relative_error(result.loss, expected.loss), relative_error(result.grad_norm, expected.norm)
        errors = {"loss": loss, "gradients": max_error(gradients), "norm": norm, "update": max_error(weights)}
        self.errors |= {what: max(error, self.errors.get(what, 0)) for what, error in errors.items()}
        if loss > self._tolerance:
            unplaced = Difference(f"the loss is {result.loss:.12g}, not {expected.loss:.12g}", None, "forward")
            return self._traced(number, "forward") or unplaced
        if errors["gradients"] > self._tolerance:
            return self._traced(number, "backward") or self._of_gradient(engine, gradients, expected)
        if norm > self._tolerance:
            return Difference(f"the gradients agree, but their norm is {result.grad_norm}, not {expected.norm}")
        return self._of_weight(weights, "the gradients agree, but after the update")

    def _resume(self, checkpoint: Path) -> Difference | None:
        engine = self._prepared.candidate()
        engine.load(checkpoint)
        loaded = compare_tensors(engine.weights(), self._prepared.steps[0].weights)
        engine.step(self._setting.batches[1])
        updated = compare_tensors(engine.weights(), self._prepared.steps[1].weights)
        self.errors["resume"] = max(max_error(loaded), max_error(updated))
        return self._of_weight(loaded, "after a save and a load") or self._of_weight(
            updated, "the weights are loaded right, but after the next update"
        )

    def _export(self, engine: EngineUnderTest) -> Difference | None:
        """Stock transformers must read back what the engine holds. In fp32, to which it rounds some weights anyway."""
        toy, path = self._setting.tiny, self._folder / "export"
        if toy.adapter or not isinstance(toy.model, Path):
            return None
        engine.export(path, dtype=torch.float32)
        stored = run_on_rank0("check", lambda: toy.read(path, torch.float32).state_dict())
        found = compare_tensors(
            ((entry, box, own.float()) for entry, box, own in engine.weights() if entry.name in stored), stored
        )
        self.errors["export"] = max_error(found)
        return self._of_weight(found, "in the export")

    def _of_gradient(
        self, engine: EngineUnderTest, found: dict[str, TensorError], expected: ReferenceStep
    ) -> Difference:
        """Backward goes wrong from some point on, and the last parameter is nearest to that."""
        wrong = [name for name in engine.table if name in found and found[name].error > self._tolerance]
        if not wrong:
            return Difference("the gradients aren't finite", None, "backward")
        if new := [name for name in wrong if name not in expected.weights]:
            return Difference(f"it trains {leaf(new[-1])}, which the stock model lacks", parent(new[-1]), "backward")
        name = wrong[-1]
        tie = "".join(f", which is tied to {alias}," for alias in engine.table[name].aliases[:1])
        return Difference(f"the gradient of its {leaf(name)}{tie} {found[name].how}", parent(name), "backward")

    def _of_weight(self, found: dict[str, TensorError], when: str) -> Difference | None:
        name = max(found, key=lambda name: found[name].error)
        is_wrong = found[name].error > self._tolerance
        return Difference(f"{when}, its {leaf(name)} {found[name].how}", parent(name)) if is_wrong else None

    def _traced(self, number: int, direction: Direction) -> Difference | None:
        """On new models, since the hooks could hide a fault, or cause one."""
        *earlier, batch = self._setting.batches[: number + 1]

        def trace(model: EngineUnderTest | Reference) -> Trace:
            for before in earlier:
                model.step(before)
            recorded = Trace(model.modules)
            model.step(batch)
            return recorded

        def place() -> Difference | None:
            groups: dict[object, list[Any]] = {}
            for where, values in ranks:
                groups.setdefault(where._replace(tensor=0), []).append(values)
            synced = [
                name
                for name, edit in edits(engine.plan)
                if edit == (REDUCE_FROM_TP if direction == "forward" else COPY_TO_TP)
            ]
            reference = trace(self._prepared.reference())
            return Localizer(reference, list(groups.values()), direction, synced, self._tolerance).difference()

        engine = self._prepared.candidate()
        own = dict(trace(engine).values)
        ranks = all_gather_call("check", lambda: (engine.place, own))
        return run_on_rank0("check", place)

    @contextmanager
    def _noting_crash(self, engine: EngineUnderTest) -> Iterator[None]:
        try:
            yield
        except (Refusal, RankLost):
            raise
        except Exception as error:
            raise Crash(make_verdict({}, locate_crash(error, engine.modules), self._prepared.remarks)) from error
