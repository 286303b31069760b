"""From the ranks' records to which fast paths are on, and why each other is off."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from plait import fast_paths
from plait.distributed import job, memory
from plait.distributed.sync import all_gather_call, reporting_lost_ranks
from plait.engine.optim import OptimizerFactory
from plait.errors import RankLost, Refusal, list_some
from plait.fast_paths import FastPath, FastPathRecord
from plait.kernels.attention import VARLEN_ATTENTION
from plait.models.tiny import short_chunks
from plait.plan.edits import Edits
from plait.resolve.auto_layout import PRECISIONS, choose_precision
from plait.resolve.probe.probe import ProbeResult
from plait.resolve.resolve import DeviceSpec
from plait.tools.check.compare import CheckSetup, TokenBatch, make_batches
from plait.tools.check.config import CheckConfig
from plait.tools.check.models import SHORT_MICRO_BATCH, TinyModel, find_dropout_settings
from plait.tools.check.on_device.compare import MULTIPLE, Baseline, Comparison, Deviation, Expected
from plait.tools.check.on_device.engine import DeviceEngineUnderTest, broadcast, with_own_files, wrong_collective
from plait.tools.check.on_device.tiny_model import HeadCounts, long_batches, make_wide_tiny_model
from plait.tools.check.run import (
    checking,
    compute_on_rank0,
    describe_check,
    edited_plan,
    locate_crash,
    make_verdict,
    open_full_model,
    plan_remarks,
)
from plait.tools.check.verdict import Crash, Difference, PathStatus, Verdict
from plait.training.optim import make_optimizer

_NEEDS = {
    FastPath.FLASH_ATTENTION: FastPath.ATTENTION_BY_ROW,
    FastPath.CUDNN_ATTENTION: FastPath.FLASH_ATTENTION,
    FastPath.KEPT_ATTENTION: FastPath.FLASH_ATTENTION,
    FastPath.COMPILE: FastPath.FLASH_ATTENTION,
    FastPath.FUSED_HEAD_GRADIENT: FastPath.CHUNKED_HEAD,
}
_IN_16_BITS = {
    *(FastPath.FLASH_ATTENTION, FastPath.CUDNN_ATTENTION, FastPath.KEPT_ATTENTION, FastPath.COMPILE),
    *(FastPath.FUSED_LOSS, FastPath.FUSED_HEAD_GRADIENT),
}
_ON_GPUS = {*_IN_16_BITS, FastPath.MASKS_WITHOUT_SYNC, FastPath.OFFLOAD_OVERLAP}
_UNREACHED = {
    FastPath.MASKS_WITHOUT_SYNC: "the model's masks don't number packed rows, or are those of SDPA",
    FastPath.KEPT_ATTENTION: "no attention is recomputed",
    FastPath.OFFLOAD_OVERLAP: "nothing is offloaded",
    FastPath.ONEDNN: "it is for x86 processors, and for larger matrices than the twin's",
}


def name_of(path: FastPath) -> str:
    return path.name.lower()


def statuses(records: Mapping[int, FastPathRecord], setting: CheckSetup) -> dict[str, PathStatus]:
    """`records` are by rank. A rank that never comes to a path, as a first stage to the loss, has no say in it."""
    found: dict[str, PathStatus] = {}
    reasons: dict[int, dict[FastPath, str | None]] = {rank: _reasons(own, setting) for rank, own in records.items()}
    for path in FastPath:
        on = [rank for rank, record in records.items() if path in record.ran]
        off = {rank: reason for rank in records if rank not in on and (reason := reasons[rank][path])}
        if not on:
            reason = next(iter(off.values()), _UNREACHED.get(path, "no pass has come to it"))
        elif off:
            ranks = list_some([str(rank) for rank in off], 8)
            reason = f"only on rank{'s' * (len(off) > 1)} {ranks}: {next(iter(off.values()))}"
        else:
            reason = next(filter(None, (_exception(records[rank], path) for rank in on)), None)
        found[name_of(path)] = PathStatus(on=bool(on) and not off, reason=reason)
    return found


def _reasons(record: FastPathRecord, setting: CheckSetup) -> dict[FastPath, str | None]:
    """For each path that a rank hasn't run, what it knows against it."""
    reasons: dict[FastPath, str | None] = {}
    for path in FastPath:
        needed = _NEEDS.get(path)
        lacks = f"it needs {name_of(needed)}" if needed and needed not in record.ran and reasons[needed] else None
        reasons[path] = _unfit(path, setting) or lacks or record.failed.get(path) or record.skipped.get(path)
    return reasons


def _unfit(path: FastPath, setting: CheckSetup) -> str | None:
    if path in _ON_GPUS and setting.device != "cuda":
        return "it is for GPUs"
    if path in _IN_16_BITS and PRECISIONS[setting.precision].itemsize != 2:
        return "it is for bf16 and fp16"
    if path is FastPath.ONEDNN and (setting.device, setting.precision) != ("cpu", "fp32"):
        return "it is for fp32 on the CPU"
    return None


def _exception(record: FastPathRecord, path: FastPath) -> str | None:
    """Of a path that has run. Most are passed over for some micro-batches, which is no news."""
    by_block = record.skipped.get(path) if path is FastPath.FLASH_ATTENTION else None
    reason = record.failed.get(path) or by_block
    return f"but not everywhere: {reason}" if reason else None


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
    if device.type == "cuda":
        memory.use_expandable_segments()
    original, layout = open_full_model(subject, DeviceSpec(device.type, precision), min(capacities))
    plan, own, kept = edited_plan(subject, original, layout, device.type)

    def settle() -> tuple[PreparedDeviceCheck, Baseline]:
        model, demand = original.model, original.workload
        longest = original.dry_run.inputs.lengths.block_size if original.dry_run else None
        found, objection = original.probe(plan, layout)
        is_by_row = found.execution.attention == VARLEN_ATTENTION
        has_noise = any(find_dropout_settings(model.config)) or bool(
            original.adapters and original.adapters.config.lora_dropout
        )
        is_noisy = demand.has_dropout and has_noise
        small = make_wide_tiny_model(
            model, original.required_modules(plan, layout, own), layout.tensor, is_by_row, is_noisy
        )
        toy = TinyModel.of(original, small.twin, folder, is_noisy)
        limit = min(filter(None, [longest, found.max_positions, small.longest_row]), default=None)
        short, first = make_batches(layout, small.twin, limit)
        with short_chunks(model):
            baseline = Baseline(toy, precision, device, kept, optimizer, first, found.execution.attention != "eager")
            baseline.train(True)
            is_training = demand.has_dropout and not is_noisy and baseline.exact.repeats_itself(first)
            baseline.train(is_training)
        rows = long_batches(small.twin, layout.data_ranks, limit, is_by_row)
        setting = CheckSetup(
            toy, layout, found, precision, is_training, rows, "cuda" if device.type == "cuda" else "cpu"
        )
        about, *remarks = describe_check(subject, original, plan, setting, baseline.exact)
        remarks = [about, _on_devices(subject, setting, names), _on_limits(setting, baseline), *remarks]
        if small.shortfall:
            remarks.append(f"No twin keeps {small.shortfall}, so the run may get other kernels than these.")
        if is_noisy:
            remarks.append("The fast paths are those of steps with dropout. The numbers are compared without it.")
        setting = replace(setting, probe=_fitted(found, small.heads))
        return PreparedDeviceCheck(setting, short, first, is_noisy, small.heads, objection, remarks), baseline

    settled, baseline = compute_on_rank0(settle) or [None] * 2
    prepared = broadcast(settled)
    setting = replace(prepared.setting, tiny=with_own_files(prepared.setting.tiny, folder))
    return replace(prepared, setting=setting), prepared.heads.fitted(own), optimizer, baseline


def _fitted(found: ProbeResult, heads: HeadCounts) -> ProbeResult:
    parts = [replace(part, edits=tuple(heads.fitted(part.edits))) for part in found.tensor.regions]
    return replace(found, tensor=replace(found.tensor, regions=parts))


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


_SUSPECTS = (
    *(FastPath.CUDNN_ATTENTION, FastPath.KEPT_ATTENTION, FastPath.COMPILE, FastPath.FLASH_ATTENTION),
    *(FastPath.FUSED_LOSS, FastPath.FUSED_HEAD_GRADIENT, FastPath.MASKS_WITHOUT_SYNC, FastPath.ONEDNN),
)
"""Those that a built engine can go without. Each comes before those whose end would be its own too."""
_MOST_STOCK_ERROR = {"bf16": 0.1, "fp16": 0.02, "fp32": 0.02, "fp64": 0.02}
"""Of the whole gradient. fp32 may be set to multiply with as few bits as fp16 has."""


class _ComparedStep(NamedTuple):
    batch: TokenBatch
    tokens: int | None
    """Of a micro-batch, where they are fewer than the run's."""
    expected: Expected
    difference: Difference | None


def run_device_check(subject: CheckConfig, folder: Path) -> Verdict:
    with checking(subject):
        prepared, own, optimizer, baseline = prepare(subject, folder)
        with fast_paths.recording() as record:
            examination = _DeviceCheck(prepared, baseline, record)
            try:
                with reporting_lost_ranks():
                    difference = examination.run(own, optimizer)
            except (Refusal, RankLost):
                raise
            except Exception as error:
                raise Crash(examination.crashed(error)) from error
    verdict = examination.verdict(difference)
    return replace(verdict, remarks=verdict.remarks + plan_remarks(subject, own, prepared.objection, difference))


class _DeviceCheck:
    def __init__(self, prepared: PreparedDeviceCheck, baseline: Baseline, record: FastPathRecord) -> None:
        self._prepared, self._setting, self._baseline, self._record = prepared, prepared.setting, baseline, record
        self._as_in_the_run = record
        self._engine: DeviceEngineUnderTest | None = None
        self._worst: dict[str, Deviation] = {}

    def run(self, own: Edits, optimizer: OptimizerFactory) -> Difference | None:
        prepared, setting = self._prepared, self._setting
        self._engine = engine = DeviceEngineUnderTest(setting, own, optimizer)
        with short_chunks(engine.modules[""]):
            engine.set_training(setting.has_dropout or prepared.is_noisy)
            engine.full_step(prepared.first)
            engine.stop_learning()
            difference = self._steps_with_dropout(engine) if prepared.is_noisy else None
            weights = engine.trained_weights()
            compute_on_rank0(lambda: self._baseline.follow(weights))
            # All steps run, even after a difference, since each reaches other fast paths.
            steps = [*((batch, None) for batch in setting.batches), (prepared.short, SHORT_MICRO_BATCH)]
            compared = [self._compared(engine, batch, tokens) for batch, tokens in steps]
            return next(filter(None, (self._difference(engine, step) for step in compared)), difference)

    def verdict(self, difference: Difference | None) -> Verdict:
        records = all_gather_call("check", lambda: self._as_in_the_run)
        worst, errors = self._worst, {what: each.error for what, each in self._worst.items()}
        return replace(
            self._described(make_verdict(errors, difference, self._prepared.remarks), dict(enumerate(records))),
            stock_errors={what: each.allowance.stock for what, each in worst.items()},
            limits={what: each.allowance.limit for what, each in worst.items()},
            worst_tensor=worst["gradients"].tensor if "gradients" in worst else None,
        )

    def crashed(self, error: Exception) -> Verdict:
        """From what this rank alone knows, since the others may be in the middle of a collective."""
        difference = locate_crash(error, self._engine.modules if self._engine else {})
        rank = dist.get_rank()
        remarks = [*self._prepared.remarks, f"The fast paths are those of rank {rank}, up to its crash."]
        return self._described(make_verdict({}, difference, remarks), {rank: self._record})

    def _described(self, verdict: Verdict, records: dict[int, FastPathRecord]) -> Verdict:
        setting = self._setting
        return replace(
            verdict, fast_paths=statuses(records, setting), device=setting.device, precision=setting.precision
        )

    def _steps_with_dropout(self, engine: DeviceEngineUnderTest) -> Difference | None:
        """Dropout rules some fast paths out, so these show which the run gets."""
        results = [engine.full_step(batch) for batch in self._setting.batches]
        engine.set_training(False)
        self._as_in_the_run = copy.deepcopy(self._record)
        is_finite = not any(result.skipped for result in results)
        return None if is_finite else Difference("with dropout, the loss or the gradients aren't finite")

    def _compared(self, engine: DeviceEngineUnderTest, batch: TokenBatch, tokens: int | None) -> _ComparedStep:
        result = engine.full_step(batch, tokens)
        expected = broadcast(compute_on_rank0(lambda: self._baseline.expect(batch, engine.loss_scale)))
        comparison = Comparison.of(engine, result, expected)
        for what, own in comparison.rows.items():
            self._worst[what] = max(self._worst.get(what, own), own, key=lambda each: each.share)
        return _ComparedStep(batch, tokens, expected, comparison.difference)

    def _difference(self, engine: DeviceEngineUnderTest, step: _ComparedStep) -> Difference | None:
        precision, stock = self._setting.precision, step.expected.norm.stock
        if stock > _MOST_STOCK_ERROR[precision]:
            return Difference(
                f"the stock model's own gradient is off by {stock:.0%} in {precision}, "
                "so either the device computes wrongly or this model needs a wider train.precision"
            )
        if step.difference and (cause := self._cause(engine, step)):
            return replace(step.difference, what=f"{step.difference.what}. {cause}")
        return step.difference

    def _cause(self, engine: DeviceEngineUnderTest, step: _ComparedStep) -> str | None:
        def agrees() -> bool:
            with fast_paths.recording():
                result = engine.full_step(step.batch, step.tokens)
            return Comparison.of(engine, result, step.expected).difference is None

        if collective := wrong_collective(engine.groups, engine.device):
            return f"On known numbers, {collective} goes wrong too"
        if agrees():
            return "A repeat of the step agrees, so the fault comes and goes"
        ran = set().union(*all_gather_call("check", lambda: self._record.ran))
        for path in filter(ran.__contains__, _SUSPECTS):
            with fast_paths.disabled(path):
                if agrees():
                    return f"Without {name_of(path)} all agrees"
        return None
