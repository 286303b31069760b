"""What each rank does in a check: two steps, a resume and an export; and after a difference, a traced repeat."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from plait.distributed.collectives import all_gather_call, run_on_rank0
from plait.errors import RankLost, Refusal, first_line
from plait.layout import Layout
from plait.models.chunks import short_chunks
from plait.models.twin import silence_transformers
from plait.names import leaf, parent
from plait.plan.edits import COPY_TO_TP, REDUCE_FROM_TP, Edits, Replace
from plait.plan.plan import edits, of_kind
from plait.tools.check.candidate import EngineUnderTest
from plait.tools.check.comparison import TensorError, compare_tensors, max_error, relative_error
from plait.tools.check.placing import Localizer
from plait.tools.check.preparation import PreparedCheck, prepare
from plait.tools.check.reference import Reference, ReferenceStep
from plait.tools.check.subject import CheckConfig
from plait.tools.check.tracing import Trace
from plait.tools.check.verdict import TOLERANCES, Crash, Difference, Direction, Verdict
from plait.training.user_code import attribute_errors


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
        toy, path = self._setting.toy, self._folder / "export"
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
