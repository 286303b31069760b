"""What each rank does in a check: two steps, a resume and an export, and after a difference a traced repeat."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from plait import fast_paths
from plait.config.layout import Layout, format_layout
from plait.config.user_code import attribute_errors, load_function
from plait.cpu import gloo
from plait.distributed import job, memory
from plait.distributed.sync import all_gather_call, run_on_all, run_on_rank0, run_with_heartbeat
from plait.engine.optim.factories import OptimizerFactory
from plait.errors import RankLost, Refusal, first_line, list_some
from plait.fast_paths import FastPath
from plait.kernels.fp64 import force_fp64
from plait.models.experts import fewest_experts
from plait.models.moe import find_moe_layers
from plait.models.structure import find_layers
from plait.models.tiny import short_chunks, silence_transformers
from plait.models.vision import why_no_images
from plait.names import leaf, parent
from plait.parallel.context.apply import ContextSplit
from plait.plan.edits import COPY_TO_TP, REDUCE_FROM_TP, Edits, Factory, Replace, SplitPoint
from plait.plan.plan import Plan, edits, of_kind
from plait.resolve.auto_layout import PRECISIONS, choose_precision
from plait.resolve.plan import default_plan
from plait.resolve.probe.generation import probe_decoding
from plait.resolve.resolve import DeviceSpec
from plait.tools.check.compare import (
    CheckSetup,
    EngineUnderTest,
    Reference,
    ReferenceStep,
    TensorError,
    compare_quantized,
    compare_tensors,
    gathers_kv_in_step,
    make_batches,
    max_error,
    name_algorithm,
    relative_error,
    untrainable_refusal,
)
from plait.tools.check.config import CheckConfig, with_short_tiles
from plait.tools.check.distillation import ReferenceStudent, divergence_loss, make_teacher
from plait.tools.check.export import loss_in_peft, read_export
from plait.tools.check.generation import Continuations, compare_generation, continue_prompts
from plait.tools.check.images import TextOnly, describe_pictures, room_for_two, row_images
from plait.tools.check.localize import Localizer, Trace, summed_over_context
from plait.tools.check.models import SHORT_MICRO_BATCH, FullModel, TinyModel
from plait.tools.check.optimizers import make_check_optimizer
from plait.tools.check.quantized import missing_whole_blocks
from plait.tools.check.verdict import TOLERANCES, Crash, Difference, Direction, Verdict
from plait.training.objectives.base import Traits
from plait.training.objectives.registry import ObjectiveFactory
from plait.training.param_groups import Names

_CHOSEN = ("zero", "recompute", "recompute_attention", "tile_tokens", "offload_activations")
"""The tiny model gets what has been chosen for the full one."""
_TAUGHT_STEP = "taught.pt"


@dataclass(frozen=True)
class PreparedCheck:
    setup: CheckSetup
    steps: list[ReferenceStep]
    remarks: list[str]
    objection: Refusal | None
    """Why training would refuse the user's edits."""
    user_edits: Edits
    kept: dict[str, Factory]
    """The replacements that the reference has too."""
    optimizer: OptimizerFactory
    guesses_images: bool = False
    """Whether the batches have pictures although the run may have none."""
    continuations: Continuations | None = None
    """What the reference generates after its last step, if the batches have pictures or the objective samples."""
    teacher: TinyModel | None = None
    """If the objective has one. The reference's step under it lies in the check's folder."""

    def make_engine(self) -> EngineUnderTest:
        return EngineUnderTest(self.setup, self.user_edits, self.optimizer, self.steps)

    def reference(self) -> Reference:
        reference = Reference(self.setup.tiny, self.setup.precision, self.kept, self.optimizer)
        reference.model.train(self.setup.has_dropout)
        return reference


def with_check_sizes(layout: Layout) -> Layout:
    """Return the layout with micro-batches and tiles of which the check's short rows make several."""
    return with_short_tiles(replace(layout, micro_batch_tokens=SHORT_MICRO_BATCH), SHORT_MICRO_BATCH // 2)


def compute_on_rank0(work: Callable[[], Any]) -> Any:
    """Run `work` on rank 0, which keeps the result, while the others wait for as long as it takes."""
    is_first = dist.get_rank() == 0
    return run_with_heartbeat("check", lambda: work() if is_first else None)


def open_full_model(config: CheckConfig, device: DeviceSpec, capacity: int) -> tuple[FullModel, Layout]:
    """All ranks get the layout of the real run. Only rank 0 gets the model, since only it may have the files."""
    objective = ObjectiveFactory(config.recipe) if config.recipe else None
    full: FullModel = compute_on_rank0(lambda: FullModel(config, objective, device, capacity))
    return full, run_on_rank0("check", lambda: full.layout)


def names_for_groups(config: CheckConfig, full: FullModel) -> Names | None:
    """Return the full model's names, which `optimizer.groups` matches."""
    return run_on_rank0("check", lambda: full.trained_names()) if config.optimizer.groups else None


def edited_plan(
    config: CheckConfig, full: FullModel, layout: Layout, device_type: str
) -> tuple[Plan, Edits, dict[str, Factory]]:
    """Return the full model's plan, the user's edits in it, and the replacements that the reference gets too."""
    plan = run_on_rank0(
        "check", lambda: default_plan(full.model, layout, device_type, [*full.adapters.layers] if full.adapters else ())
    )
    if edit := config.plan:
        run_on_all("check", lambda: (load_function("model.plan", edit) if isinstance(edit, str) else edit)(plan))
    user_edits = edits(plan, by_user=True)
    if layout.pipeline != config.layout.pipeline:  # The user's split points are for their own number of stages.
        user_edits = [pair for pair in user_edits if not isinstance(pair[1], SplitPoint)]
    kept = {name: edit.factory for name, edit in of_kind(user_edits, Replace) if config.keeps_replacements}
    return plan, user_edits, kept


def device_of_run(config: CheckConfig) -> tuple[DeviceSpec, int]:
    """Return the device that `plait train` would use on this machine, and the memory that a rank would have."""
    device = torch.device(job.pick_device(config.device if torch.cuda.is_available() else "cpu", 1))
    capacity = memory.capacity(device)
    if device.type == "cpu":  # The run's ranks would share it, and may be more than the check's.
        capacity = capacity * job.local_ranks() // config.layout.ranks
    return DeviceSpec(device.type, choose_precision(config.precision, device)), capacity


def prepare(config: CheckConfig, shrunken: Layout, folder: Path) -> PreparedCheck:
    """Rank 0 resolves the full model, makes the tiny one and trains the reference, while the others wait."""
    full, chosen = open_full_model(config, *run_on_rank0("check", lambda: device_of_run(config)))
    optimizer = make_check_optimizer(config.optimizer, names_for_groups(config, full))
    layout = with_check_sizes(replace(shrunken, **{key: getattr(chosen, key) for key in (*_CHOSEN, "share_prefixes")}))
    plan, user_edits, kept = edited_plan(config, full, layout, "cpu")
    traits = ObjectiveFactory(config.recipe).traits if config.recipe else Traits()

    def set_up() -> tuple[CheckSetup, list[str], Refusal | None, bool, Continuations | None, TinyModel | None]:
        result, objection = full.probe(plan, layout)
        needs = full.required_modules(plan, layout, user_edits)
        needs += full.final_layer(needs, result)
        small = full.shrink(needs, layout)
        layers = find_moe_layers(small) if config.moe_router_bias_update_rate else []
        biases = {layer.bias: layer.num_experts for layer in layers if layer.bias and layer.num_experts}
        tiny = replace(TinyModel.of(full, small, folder), router_biases=biases)
        with short_chunks(full.model):
            reference, precision, rows, steps = train_reference(
                tiny, full, layout, result.max_positions, kept, optimizer
            )
        torch.save([vars(step) for step in steps], folder / "steps.pt")
        roomy = replace(layout, micro_batch_tokens=room_for_two(rows[0], SHORT_MICRO_BATCH))
        setup = CheckSetup(tiny, roomy, result, precision, reference.model.training, rows)
        remarks = describe_check(config, full, plan, setup, reference)
        continuations = None
        if tiny.vision or traits.samples_per_prompt:
            setup = replace(setup, decoding=probe_decoding(full.model, plan, layout, result, tiny.vision is not None))
            with short_chunks(full.model):
                continuations = continue_prompts(reference, rows[0])
        teacher = None
        if traits.teacher:
            teacher = replace(make_teacher(full, full.shrink(needs, layout), folder / "teacher"), router_biases=biases)
            with short_chunks(full.model):
                options = precision, kept, optimizer
                student = ReferenceStudent(Reference(teacher, *options), tiny, *options)
                student.model.train(setup.has_dropout)
                torch.save(vars(student.step(rows[0])), folder / _TAUGHT_STEP)
        return setup, remarks, objection, full.guesses_images, continuations, teacher

    on_rank0 = compute_on_rank0(lambda: full.trying_images(set_up))
    setup, remarks, objection, *more = run_on_rank0("check", lambda: on_rank0)
    steps = [ReferenceStep(**step) for step in torch.load(folder / "steps.pt", mmap=True)]
    return PreparedCheck(setup, steps, remarks, objection, user_edits, kept, optimizer, *more)


def train_reference(
    tiny: TinyModel,
    full: FullModel,
    layout: Layout,
    positions: int | None,
    kept: dict[str, Factory],
    optimizer: OptimizerFactory,
) -> tuple[Reference, str, list[Any], list[ReferenceStep]]:
    for precision in TOLERANCES:
        try:
            reference = Reference(tiny, precision, kept, optimizer)
            rows = make_batches(layout, reference.model, positions, tiny.vision)
            reference.model.train()
            reference.model.train(reference.repeats_itself(rows[0]))
            return reference, precision, rows, [reference.step(batch) for batch in rows]
        except Refusal:
            raise
        except Exception as error:
            failure = error
    raise untrainable_refusal(full.model, failure) from failure


def describe_check(
    config: CheckConfig, full: FullModel, plan: Plan, setup: CheckSetup, reference: Reference
) -> list[str]:
    """Return the verdict's remarks on what has been checked, and what hasn't."""
    wanted, layout, model = config.layout, setup.layout, full.model
    tokens = layout.micro_batch_tokens if config.is_on_device else None
    settings = format_layout(replace(layout, device_memory="all", micro_batch_tokens=tokens))
    remarks = [
        f"A tiny copy of {type(model).__name__}, with {len(find_layers(reference.model))} of its "
        f"{len(find_layers(model))} blocks, in {setup.precision} under {settings}."
    ]
    if full.dry_run and (reason := full.dry_run.unread_reason):
        length = full.dry_run.inputs.lengths.block_size
        remarks.append(f"The layout is chosen for rows of {length:,} tokens, since the data isn't read: {reason}")
    keys = [key for key in _CHOSEN if key in ("zero", "recompute") or getattr(layout, key)]
    chosen = " and ".join(f"layout.{key}" for key in keys if getattr(wanted, key) is None)
    if chosen and not config.is_on_device:
        remarks.append(f"This machine's memory has decided {chosen}. For another, paste what `plait plan` prints.")
    if setup.tiny.vision:
        remarks.append(describe_pictures(setup.tiny.vision, list(reference.trained)))
    elif reason := why_no_images(model):
        remarks.append(_on_text(reason))
    if full.workload.teacher is not None and not config.is_on_device:
        remarks.append("The divergence is checked with a second tiny copy as the teacher, not with the recipe's own.")
    elif config.objective != "sft":
        remarks.append(f"The loss is the built-in one, so train.objective={config.objective} isn't checked.")
    if config.moe_router_bias_update_rate and config.is_on_device:
        remarks.append("The routers' bias doesn't move here. The check on the CPU covers its update.")
    if layout.ranks < wanted.ranks:
        remarks.append(f"The layout's {wanted.ranks:,} ranks are reduced to these {layout.ranks}.")
    if layout.pipeline != wanted.pipeline and of_kind(edits(plan, by_user=True), SplitPoint):
        remarks.append("Fewer stages need other split points, so the plan's own aren't checked.")
    if setup.tiny.unsaved and not config.is_on_device:
        remarks.append(f"Loading and export aren't checked: the tiny model doesn't load back ({setup.tiny.unsaved}).")
    if setup.precision != "fp64" and not config.is_on_device:
        remarks.append(f"The stock model doesn't run in fp64, so errors up to {TOLERANCES['fp32']:.0e} pass.")
    if layout.tensor > 1:
        remarks.append(f"Tensor ranks split {full.sharded_fraction(plan, setup.probe):.0%} of the blocks' weights.")
    if layout.expert > 1:
        remarks.append(
            f"Expert ranks split {full.expert_fraction():.0%} of the blocks' weights. "
            f"{fewest_experts(reference.model)} experts on {layout.expert} ranks "
            f"stand for {fewest_experts(model)} on {wanted.expert}."
        )
    if layout.context > 1:
        remarks.append(_describe_context(setup.probe.context))
    if layout.share_prefixes:
        remarks.append(_describe_prefixes(setup, full.workload.has_dropout))
    if layout.tile_tokens and setup.probe.tiled:
        remarks.append(
            f"Tiles of {layout.tile_tokens:,} tokens stand for the run's of {full.layout.tile_tokens:,}, "
            f"in {list_some(sorted(setup.probe.tiled))}."
        )
    return remarks + _describe_quantization(full, setup.tiny, reference) + setup.probe.warnings


def _describe_context(split: ContextSplit) -> str:
    shard = f"Context ranks shard the tokens {'from the input on' if split.shards_inputs else 'inside the blocks'}."
    both = " Attention is checked both by Ulysses and with all-gathered keys and values."
    return shard + both * split.exchanges_attention


def _describe_prefixes(setup: CheckSetup, has_dropout: bool) -> str:
    sharing = setup.probe.prefixes
    if reason := sharing.skip_reason or (setup.tiny.vision and "the batches have images"):
        return f"Rows don't share their prefixes: {reason}."
    if sharing.draws_randomly and has_dropout:
        return "Rows that begin alike compute their prefix once, but not in the run's steps, which have dropout."
    return "Rows that begin alike compute their prefix once."


def _describe_quantization(full: FullModel, tiny: TinyModel, reference: Reference) -> list[str]:
    if (base := tiny.quantized) is None:
        return []
    name, count = base.quantization.type.name, len(base.quantization.weights)
    remarks = [f"{count} frozen weights are held in {name}. The reference has them as bitsandbytes rounds them."]
    if full.stored_quantization and not base.checkpoint:
        remarks.append("transformers can't store the tiny model as this one is stored, so reading that isn't checked.")
    if missing := missing_whole_blocks(full.model, reference.parameters, full.quantization):
        layers = list_some(sorted({leaf(name.removesuffix(".weight")) for name in missing}))
        remarks.append(f"The tiny model's rows aren't whole blocks in {layers}, so those take another path than yours.")
    return remarks


def run_check(config: CheckConfig, layout: Layout, folder: Path) -> Verdict:
    folder = run_on_rank0("check", lambda: folder)  # under torchrun each rank has made one
    if not all(all_gather_call("check", folder.is_dir)):
        raise Refusal("A check runs on one machine. Start it alone, without torchrun or srun, or add --on-device.")
    return falling_back_to_text(config, folder, lambda config, folder: _run_once(config, layout, folder))


def _run_once(config: CheckConfig, layout: Layout, folder: Path) -> Verdict:
    with quiet_check(config):
        prepared = prepare(config, layout, folder)
        check = Check(prepared, folder)
        difference = check.run()
    remarks = [*prepared.remarks, *plan_remarks(config, prepared.user_edits, prepared.objection, difference)]
    verdict = make_verdict(check.errors, difference, remarks, prepared.setup)
    if difference or not prepared.guesses_images:
        return verdict
    # A run on text has no tower, and its probe may allow other fast paths.
    try:
        on_text = _run_once(replace(config, images=False), layout, _folder_for_text(folder))
    except Refusal as refusal:
        return replace(verdict, remarks=[*remarks, f"A run without images would be refused. {refusal}"])
    again = "No data says whether the run has images, so the check is repeated on text, without the tower."
    return replace(verdict, remarks=[*remarks, again]).followed_by(on_text)


def falling_back_to_text(config: CheckConfig, folder: Path, run: Callable[[CheckConfig, Path], Verdict]) -> Verdict:
    try:
        return run(config, folder)
    except TextOnly as refusal:
        reason = str(refusal)
    verdict = run(replace(config, images=False), _folder_for_text(folder))
    return replace(verdict, remarks=[*verdict.remarks, _on_text(reason)])


def _folder_for_text(folder: Path) -> Path:
    (own := folder / "text").mkdir(exist_ok=True)
    return own


def _on_text(reason: str) -> str:
    return f"Only text is checked. {reason}"


def plan_remarks(
    config: CheckConfig, user_edits: Edits, objection: Refusal | None, difference: Difference | None
) -> list[str]:
    """Comment on the user's edits. Raise training's objection to them, if the check has found nothing better."""
    if objection and not difference:
        raise objection
    if objection:
        return [f"Training refuses this plan. {objection}"]
    if difference and not config.keeps_replacements and of_kind(user_edits, Replace):
        return ["If the plan's replacements are meant to change the numbers, add --keep-replacements."]
    return []


def make_verdict(
    errors: dict[str, float], difference: Difference | None, remarks: list[str], setup: CheckSetup
) -> Verdict:
    verdict = Verdict(errors, remarks=remarks, images=setup.tiny.vision is not None)
    if difference is None:
        return verdict
    return replace(verdict, first_difference=f"{difference}.", module=difference.module, direction=difference.direction)


@contextmanager
def quiet_check(config: CheckConfig) -> Iterator[None]:
    """Silence the engine, whose messages would be about the tiny model."""
    log = logging.getLogger("plait")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with (
            silence_transformers(),
            attribute_errors("model.plan", config.plan if isinstance(config.plan, str) else None),
        ):
            yield
    finally:
        log.setLevel(level)


def locate_crash(crash: Exception, modules: Mapping[str, nn.Module]) -> Difference:
    """Read from the traceback in which module, and in which direction, a rank has crashed."""
    frames = [frame for frame, _ in traceback.walk_tb(crash.__traceback__)]
    names = {id(module): name for name, module in modules.items()}
    inside = [name for frame in frames if (name := names.get(id(frame.f_locals.get("self"))))]
    is_backward = any(frame.f_code.co_name == "backward" for frame in frames)
    direction: Direction | None = "backward" if is_backward else "forward" if inside else None
    what = f"it fails with {type(crash).__name__}: {first_line(crash).rstrip('.')}"
    return Difference(what, inside[-1] if inside else None, direction)


class Check:
    """Runs a prepared check. `errors` has the worst error of each comparison that it has come to."""

    def __init__(self, prepared: PreparedCheck, folder: Path) -> None:
        self._prepared, self._setup, self._folder = prepared, prepared.setup, folder
        self._tolerance = TOLERANCES[prepared.setup.precision]
        self.errors: dict[str, float] = {}

    def run(self, is_first_step_only: bool = False) -> Difference | None:
        engine, checkpoint = self._prepared.make_engine(), self._folder / "checkpoint"
        with self._reporting_crash(engine), short_chunks(engine.modules[""]):
            if (
                difference := self._quantized(engine) or self._step(engine, 0) or self._adapter(engine)
            ) or is_first_step_only:
                return difference
            engine.save(checkpoint)
            difference = self._step(engine, 1) or self._resume(checkpoint) or self._export(engine)
            return difference or self._generation(engine) or self._divergence()

    def _quantized(self, engine: EngineUnderTest) -> Difference | None:
        if (base := self._setup.tiny.quantized) is None:
            return None
        self.errors["quantized"], difference = compare_quantized(engine, base)
        return difference

    def _step(self, engine: EngineUnderTest, number: int) -> Difference | None:
        difference = self._step_difference(engine, number)
        if not (difference and difference.direction and engine.exchanges_attention):
            return difference
        algorithm = name_algorithm(gathers_kv_in_step(number))
        return replace(difference, what=f"{difference.what}. In this step attention ran with {algorithm}")

    def _step_difference(self, engine: EngineUnderTest, number: int) -> Difference | None:
        expected, result = self._prepared.steps[number], engine.step(self._setup.batches[number])
        gradients = compare_tensors(engine.gradients(result), expected.gradients, engine.experts)
        weights = compare_tensors(engine.weights(), expected.weights, engine.experts)
        loss, norm = relative_error(result.loss, expected.loss), relative_error(result.grad_norm, expected.norm)
        errors = {"loss": loss, "gradients": max_error(gradients), "norm": norm, "update": max_error(weights)}
        self.errors |= {what: max(error, self.errors.get(what, 0)) for what, error in errors.items()}
        if loss > self._tolerance:
            unlocated = Difference(f"the loss is {result.loss:.12g}, not {expected.loss:.12g}", None, "forward")
            found = self._localize(number, "forward") or unlocated
            if self._setup.tiny.vision and self._agrees_row_by_row(number):
                return replace(found, what=f"{found.what}. The loss agrees if no two rows share a micro-batch")
            return found
        if errors["gradients"] > self._tolerance:
            return self._localize(number, "backward") or self._gradient_difference(engine, gradients, expected)
        if norm > self._tolerance:
            return Difference(f"the gradients agree, but their norm is {result.grad_norm}, not {expected.norm}")
        return self._weight_difference(weights, "the gradients agree, but after the update")

    def _agrees_row_by_row(self, number: int) -> bool:
        """A trace finds each number wherever it lies, so it can't see that rows have got each other's pictures."""
        alone = replace(self._setup, layout=replace(self._setup.layout, micro_batch_tokens=1))
        engine = replace(self._prepared, setup=alone).make_engine()
        *_, result = map(engine.step, self._setup.batches[: number + 1])
        return relative_error(result.loss, self._prepared.steps[number].loss) <= self._tolerance

    def _resume(self, checkpoint: Path) -> Difference | None:
        """This engine gathers and reduces its blocks as large ones, which no tiny model would otherwise."""
        with mock.patch.object(gloo, "MIN_UNBUFFERED_NUMEL", 1):
            engine = self._prepared.make_engine()
        engine.load(checkpoint)
        loaded = compare_tensors(engine.weights(), self._prepared.steps[0].weights, engine.experts)
        expected, result = self._prepared.steps[1], engine.step(self._setup.batches[1])
        gradients = compare_tensors(engine.gradients(result), expected.gradients, engine.experts)
        updated = compare_tensors(engine.weights(), expected.weights, engine.experts)
        self.errors["resume"] = max(map(max_error, (loaded, gradients, updated)))
        if difference := self._weight_difference(loaded, "after a save and a load"):
            return difference
        if max_error(gradients) > self._tolerance:
            found = self._gradient_difference(engine, gradients, expected)
            return replace(found, what=f"after a load, with blocks sent as large ones are, {found.what}")
        return self._weight_difference(updated, "the weights are loaded right, but after the next update")

    def _export(self, engine: EngineUnderTest) -> Difference | None:
        """Stock transformers must read back what the engine holds. It rounds some weights to fp32, so all are."""
        tiny, path = self._setup.tiny, self._folder / "export"
        if tiny.adapter or not isinstance(tiny.model, Path):
            return None
        engine.export(path, dtype=torch.float32)
        trained = {alias for spec in engine.table.values() if spec.trains for alias in (spec.name, *spec.aliases)}
        stored, difference = run_on_rank0("check", lambda: read_export(tiny, path, {*trained, *tiny.router_biases}))
        held = ((spec, region, values.float()) for spec, region, values in engine.weights() if spec.name in stored)
        found = compare_tensors(held, stored, engine.experts)
        self.errors["export"] = inf if difference else max_error(found)
        return difference or self._weight_difference(found, "in the export")

    def _generation(self, engine: EngineUnderTest) -> Difference | None:
        if (expected := self._prepared.continuations) is None:
            return None
        with force_fp64(PRECISIONS[self._setup.precision]):
            errors = compare_generation(engine, self._setup.batches[0], expected)
        self.errors["generation"] = max(errors.values())
        if (wrong := min((key for key, error in errors.items() if error > self._tolerance), default=None)) is None:
            return None
        number, row = wrong
        prompt = "with pictures" if row_images(self._setup.batches[0])[row] else "without pictures"
        return Difference(
            f"training agrees, but in generation the logits of new token {number + 1} are off by "
            f"{errors[wrong]:.1e}, after a prompt {prompt}"
        )

    def _divergence(self) -> Difference | None:
        prepared, setup = self._prepared, self._setup
        if prepared.teacher is None:
            return None
        student, teacher = (
            EngineUnderTest(replace(setup, tiny=tiny), prepared.user_edits, prepared.optimizer)
            for tiny in (setup.tiny, prepared.teacher)
        )
        expected = ReferenceStep(**torch.load(self._folder / _TAUGHT_STEP, mmap=True))
        result = student.step(setup.batches[0], divergence_loss, teacher=teacher)
        gradients = compare_tensors(student.gradients(result), expected.gradients, student.experts)
        loss = relative_error(result.loss, expected.loss)
        self.errors["divergence"] = max(loss, max_error(gradients))
        if loss > self._tolerance:
            what = f"under a teacher the loss is {result.loss:.12g}, not {expected.loss:.12g}"
            return Difference(what, None, "forward")
        if max_error(gradients) > self._tolerance:
            found = self._gradient_difference(student, gradients, expected)
            return replace(found, what=f"under a teacher {found.what}")
        return None

    def _adapter(self, engine: EngineUnderTest) -> Difference | None:
        """After the first update, the exported adapter must give the second step's loss in stock peft."""
        setup, path, expected = self._setup, self._folder / "exported-adapter", self._prepared.steps[1].loss
        if not (setup.tiny.adapter and isinstance(setup.tiny.model, Path)) or self._prepared.kept:
            return None
        engine.export(path)
        if (loss := run_on_rank0("check", lambda: loss_in_peft(setup, path, self._prepared.optimizer))) is None:
            return None
        self.errors["export"] = error = relative_error(loss, expected)
        wrong = Difference(f"in peft, the exported adapter gives a loss of {loss:.12g}, not {expected:.12g}")
        return wrong if error > self._tolerance else None

    def _gradient_difference(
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

    def _weight_difference(self, found: dict[str, TensorError], when: str) -> Difference | None:
        name = max(found, key=lambda name: found[name].error)
        is_wrong = found[name].error > self._tolerance
        return Difference(f"{when}, its {leaf(name)} {found[name].how}", parent(name)) if is_wrong else None

    def _localize(self, number: int, direction: Direction) -> Difference | None:
        """Repeat the step with tracing. It takes new models, since the hooks could hide a fault, or cause one."""
        *earlier, batch = self._setup.batches[: number + 1]

        def trace(model: EngineUnderTest | Reference) -> Trace:
            for before in earlier:
                model.step(before)
            recorded = Trace(model.modules)
            with fast_paths.disabled(FastPath.LAST_LAYER_AT_TARGETS):  # every token's numbers are compared
                model.step(batch)
            return recorded

        def locate() -> Difference | None:
            groups: dict[object, list[Any]] = {}
            for coordinate, values in ranks + (summed_over_context(ranks) if direction == "backward" else []):
                groups.setdefault(coordinate.replace(tensor=0), []).append(values)
            synced = [
                name
                for name, edit in edits(engine.plan)
                if edit == (REDUCE_FROM_TP if direction == "forward" else COPY_TO_TP)
            ]
            reference = trace(self._prepared.reference())
            return Localizer(reference, list(groups.values()), direction, synced, self._tolerance).difference()

        engine = self._prepared.make_engine()
        own_trace = dict(trace(engine).values)
        ranks = all_gather_call("check", lambda: (engine.coordinate, own_trace))
        return run_on_rank0("check", locate)

    @contextmanager
    def _reporting_crash(self, engine: EngineUnderTest) -> Iterator[None]:
        try:
            yield
        except (Refusal, RankLost):
            raise
        except Exception as error:
            difference = locate_crash(error, engine.modules)
            raise Crash(make_verdict({}, difference, self._prepared.remarks, self._setup)) from error
