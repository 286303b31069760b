"""What each rank does in a check on the device: one update, and from its weights the steps that are compared."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from plait.distributed.collectives import all_gather_call, reporting_lost_ranks
from plait.engine.update import OptimizerFactory
from plait.errors import RankLost, Refusal
from plait.kernels import paths
from plait.kernels.paths import FastPath, FastPathRecord
from plait.models.chunks import short_chunks
from plait.plan.edits import Edits
from plait.tools.check.examination import checking, locate_crash, make_verdict, plan_remarks
from plait.tools.check.on_device.baseline import Baseline, Expected
from plait.tools.check.on_device.candidate import DeviceEngineUnderTest
from plait.tools.check.on_device.collectives import wrong_collective
from plait.tools.check.on_device.comparison import Comparison, Deviation
from plait.tools.check.on_device.fast_paths import name_of, statuses
from plait.tools.check.on_device.preparation import PreparedDeviceCheck, prepare
from plait.tools.check.on_device.sharing import broadcast
from plait.tools.check.original import SHORT_MICRO_BATCH
from plait.tools.check.preparation import compute_on_rank0
from plait.tools.check.reference import TokenBatch
from plait.tools.check.subject import CheckConfig
from plait.tools.check.verdict import Crash, Difference, Verdict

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
        with paths.recording() as record:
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
            with paths.recording():
                result = engine.full_step(step.batch, step.tokens)
            return Comparison.of(engine, result, step.expected).difference is None

        if collective := wrong_collective(engine.groups, engine.device):
            return f"On known numbers, {collective} goes wrong too"
        if agrees():
            return "A repeat of the step agrees, so the fault comes and goes"
        ran = set().union(*all_gather_call("check", lambda: self._record.ran))
        for path in filter(ran.__contains__, _SUSPECTS):
            with paths.disabled(path):
                if agrees():
                    return f"Without {name_of(path)} all agrees"
        return None
