"""What each rank does in a check on the device: one update, the steps that are compared, and a report of fast paths."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from plait import fast_paths
from plait.distributed import job, memory
from plait.distributed.sync import all_gather_call, reporting_lost_ranks
from plait.engine.optim.factories import OptimizerFactory
from plait.errors import RankLost, Refusal, list_some
from plait.fast_paths import FastPath, FastPathRecord
from plait.kernels.attention import VARLEN_ATTENTION
from plait.models.tiny import short_chunks
from plait.plan.edits import Edits
from plait.resolve.auto_layout import PRECISIONS, choose_precision
from plait.resolve.probe.probe import ProbeResult
from plait.resolve.resolve import DeviceSpec
from plait.tools.check.compare import CheckSetup, compare_quantized, make_batches, name_algorithm
from plait.tools.check.config import CheckConfig, with_short_tiles
from plait.tools.check.images import TokenBatch, room_for_two
from plait.tools.check.models import SHORT_MICRO_BATCH, TinyModel, find_dropout_settings
from plait.tools.check.on_device.compare import MULTIPLE, Baseline, Comparison, Deviation, Expected
from plait.tools.check.on_device.engine import DeviceEngineUnderTest, broadcast, with_own_files, wrong_collective
from plait.tools.check.on_device.tiny_model import HeadCounts, largest_micro_batch, long_batches, make_wide_tiny_model
from plait.tools.check.optimizers import make_check_optimizer
from plait.tools.check.run import (
    compute_on_rank0,
    describe_check,
    edited_plan,
    falling_back_to_text,
    locate_crash,
    make_verdict,
    names_for_groups,
    open_full_model,
    plan_remarks,
    quiet_check,
)
from plait.tools.check.verdict import Crash, Difference, PathStatus, Verdict

_NEEDS = {
    FastPath.SHARED_PREFIXES: FastPath.ATTENTION_BY_ROW,
    FastPath.FLASH_ATTENTION: FastPath.ATTENTION_BY_ROW,
    FastPath.CUDNN_ATTENTION: FastPath.FLASH_ATTENTION,
    FastPath.EFFICIENT_ATTENTION: FastPath.ATTENTION_BY_ROW,
    FastPath.KEPT_ATTENTION: FastPath.ATTENTION_BY_ROW,
    FastPath.TORCH_GROUPED_MM: FastPath.GROUPED_EXPERTS,
    FastPath.TRITON_GROUPED_MM: FastPath.GROUPED_EXPERTS,
    FastPath.COMPILE: FastPath.ATTENTION_BY_ROW,
    FastPath.FUSED_HEAD_GRADIENT: FastPath.CHUNKED_HEAD,
}
_IN_16_BITS = {
    *(FastPath.FLASH_ATTENTION, FastPath.CUDNN_ATTENTION, FastPath.KEPT_ATTENTION, FastPath.COMPILE),
    *(FastPath.FUSED_LOSS, FastPath.FUSED_HEAD_GRADIENT),
}
_ON_GPUS = {
    *_IN_16_BITS,
    FastPath.EFFICIENT_ATTENTION,
    FastPath.RECURRENT_KERNELS,
    *(FastPath.TORCH_GROUPED_MM, FastPath.TRITON_GROUPED_MM),
    FastPath.MASKS_WITHOUT_SYNC,
    FastPath.OFFLOAD_OVERLAP,
    FastPath.DECODE_GRAPH,
}
_UNREACHED = {
    FastPath.MASKS_WITHOUT_SYNC: "the model's masks don't number packed rows, or are those of SDPA",
    FastPath.EFFICIENT_ATTENTION: "faster kernels take all attention",
    FastPath.KEPT_ATTENTION: "no attention is recomputed",
    FastPath.RECURRENT_KERNELS: "the model has no packed recurrent layer",
    FastPath.TRITON_GROUPED_MM: "torch's kernel takes all the experts",
    FastPath.OFFLOAD_OVERLAP: "nothing is offloaded",
    FastPath.DECODE_GRAPH: "only generation uses it, which tests each graph against the eager step",
    FastPath.LAST_LAYER_AT_TARGETS: "it is for the built-in loss and a large, dense last layer, without a context axis",
    FastPath.FUSED_POINTWISE: "it is for RMSNorm and SwiGLU in fp32 on the CPU, in all but the smallest models",
    FastPath.ONEDNN: "it is for processors with AVX-512, and for larger matrices than the tiny model's",
}


def name_of(path: FastPath) -> str:
    return path.name.lower()


def path_statuses(records: Mapping[int, FastPathRecord], setup: CheckSetup) -> dict[str, PathStatus]:
    """Say which paths are on, and why others are off. A rank that never reaches a path has no say in it."""
    found: dict[str, PathStatus] = {}
    reasons: dict[int, dict[FastPath, str | None]] = {rank: _reasons(record, setup) for rank, record in records.items()}
    for path in FastPath:
        on = [rank for rank, record in records.items() if path in record.ran]
        off = {rank: reason for rank in records if rank not in on and (reason := reasons[rank][path])}
        if not on:
            reason = next(iter(off.values()), _UNREACHED.get(path, "no pass has come to it"))
        elif off:
            ranks = list_some([str(rank) for rank in off], 8)
            reason = f"only on rank{'s' if len(off) > 1 else ''} {ranks}: {next(iter(off.values()))}"
        else:
            reason = next(filter(None, (_partial_reason(records[rank], path) for rank in on)), None)
        found[name_of(path)] = PathStatus(on=bool(on) and not off, reason=reason)
    return found


def _reasons(record: FastPathRecord, setup: CheckSetup) -> dict[FastPath, str | None]:
    """For each path that a rank hasn't run, return the reason if it knows one."""
    reasons: dict[FastPath, str | None] = {}
    for path in FastPath:
        needed = _NEEDS.get(path)
        lacks = f"it needs {name_of(needed)}" if needed and needed not in record.ran and reasons[needed] else None
        reasons[path] = _why_unsupported(path, setup) or lacks or record.failed.get(path) or record.skipped.get(path)
        if path is FastPath.GROUPED_EXPERTS and path not in record.ran:  # a mixture's engine records it either way
            reasons[path] = reasons[path] or "the model has no experts"
    return reasons


def _why_unsupported(path: FastPath, setup: CheckSetup) -> str | None:
    if path in _ON_GPUS and setup.device != "cuda":
        return "it is for GPUs"
    if path in _IN_16_BITS and PRECISIONS[setup.precision].itemsize != 2:
        return "it is for bf16 and fp16"
    if path is FastPath.KEPT_ATTENTION and setup.layout.recompute_attention:
        return "layout.recompute_attention is true"
    if path is FastPath.ONEDNN and (setup.device, setup.precision) != ("cpu", "fp32"):
        return "it is for fp32 on the CPU"
    return None


def _partial_reason(record: FastPathRecord, path: FastPath) -> str | None:
    """Say where a path that has run didn't. Most are skipped for some micro-batches, which isn't worth saying."""
    by_block = record.skipped.get(path) if path is FastPath.FLASH_ATTENTION else None
    reason = record.failed.get(path) or by_block
    return f"but not everywhere: {reason}" if reason else None


_LR = 3e-3
"""It is high enough to show a weight that has missed the update, and low enough not to magnify rounding."""


@dataclass(frozen=True)
class PreparedDeviceCheck:
    setup: CheckSetup
    """Its batches are those with long rows."""
    short: TokenBatch
    """A batch of short rows, which makes many micro-batches."""
    first: TokenBatch
    """The batch of the one update."""
    run_has_dropout: bool
    """Whether the run has dropout, without which the comparisons are made."""
    heads: HeadCounts
    objection: Refusal | None
    remarks: list[str]


def prepare(config: CheckConfig, folder: Path) -> tuple[PreparedDeviceCheck, Edits, OptimizerFactory, Baseline]:
    """Rank 0 resolves the run on these devices and makes the tiny model. Only rank 0 gets the baseline."""
    device = job.join(config.device).device
    precision = choose_precision(config.precision, device)
    capacities, names = zip(*all_gather_call("check", lambda: (memory.capacity(device), _name_of(device))), strict=True)
    if device.type == "cuda":
        memory.use_expandable_segments()
    full, layout = open_full_model(config, DeviceSpec(device.type, precision), min(capacities))
    optimizer = make_check_optimizer(config.optimizer, names_for_groups(config, full), _LR)
    plan, user_edits, kept = edited_plan(config, full, layout, device.type)

    def set_up() -> tuple[PreparedDeviceCheck, Baseline]:
        model, workload = full.model, full.workload
        longest = full.dry_run.inputs.lengths.block_size if full.dry_run else None
        found, objection = full.probe(plan, layout)
        is_varlen = found.execution.attention == VARLEN_ATTENTION
        model_has_dropout = any(find_dropout_settings(model.config)) or bool(
            full.adapters and full.adapters.config.lora_dropout
        )
        run_has_dropout = workload.has_dropout and model_has_dropout
        needs = full.required_modules(plan, layout, user_edits)
        needs += full.final_layer(needs, found)
        block = full.quantization.type.block_size if full.quantization and full.quantization.type.bits == 4 else 1
        small = make_wide_tiny_model(
            model, needs, layout.tensor, is_varlen, run_has_dropout, layout.expert, block, layout.context
        )
        tiny = TinyModel.of(full, small.model, folder, run_has_dropout, device)
        limit = min(filter(None, [longest, found.max_positions, small.longest_row]), default=None)
        short, first = make_batches(layout, small.model, limit, tiny.vision)
        with short_chunks(model):
            baseline = Baseline(tiny, precision, device, kept, optimizer, first, found.execution.attention != "eager")
            baseline.train(True)
            is_training = workload.has_dropout and not run_has_dropout and baseline.exact.repeats_itself(first)
            baseline.train(is_training)
        shards = layout.context * (2 if layout.tile_tokens else 1) if device.type == "cuda" else 1
        rows = long_batches(small.model, layout.data_ranks, limit, is_varlen, shards)
        tiled = with_short_tiles(layout, largest_micro_batch(rows, layout, found.execution.packing, small.model))
        setup = CheckSetup(tiny, tiled, found, precision, is_training, rows, "cuda" if device.type == "cuda" else "cpu")
        about, *remarks = describe_check(config, full, plan, setup, baseline.exact)
        remarks = [about, _describe_devices(config, setup, names), _describe_limits(setup, baseline), *remarks]
        if small.shortfall:
            remarks.append(f"No tiny model keeps {small.shortfall}, so the run may get other kernels than these.")
        if run_has_dropout:
            remarks.append("The fast paths are those of steps with dropout. The numbers are compared without it.")
        setup = replace(setup, probe=_with_head_counts(found, small.heads))
        return PreparedDeviceCheck(setup, short, first, run_has_dropout, small.heads, objection, remarks), baseline

    on_rank0, baseline = compute_on_rank0(lambda: full.trying_images(set_up)) or [None] * 2
    prepared = broadcast(on_rank0)
    setup = replace(prepared.setup, tiny=with_own_files(prepared.setup.tiny, folder))
    return replace(prepared, setup=setup), prepared.heads.fitted(user_edits), optimizer, baseline


def _with_head_counts(found: ProbeResult, heads: HeadCounts) -> ProbeResult:
    regions = [replace(region, edits=tuple(heads.fitted(region.edits))) for region in found.tensor.regions]
    return replace(found, tensor=replace(found.tensor, regions=regions))


def _name_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def _describe_devices(config: CheckConfig, setup: CheckSetup, names: tuple[str, ...]) -> str:
    plural = "s" if len(names) > 1 else ""
    if setup.device == "cuda":
        return f"It ran on {len(names)} GPU{plural}: {', '.join(dict.fromkeys(names))}."
    why = "as train.device=cpu asks" if config.device == "cpu" else "since no GPU is in use"
    return f"It ran on {len(names)} CPU rank{plural}, {why}. That shows nothing about GPUs."


def _describe_limits(setup: CheckSetup, baseline: Baseline) -> str:
    return (
        f"Errors are against the stock tiny model in {baseline.exact_precision}, "
        f"and may be {MULTIPLE} times those of that model in {setup.precision}."
    )


_SUSPECTS = (
    *(FastPath.SHARED_PREFIXES, FastPath.LAST_LAYER_AT_TARGETS),
    *(FastPath.CUDNN_ATTENTION, FastPath.KEPT_ATTENTION, FastPath.COMPILE, FastPath.FLASH_ATTENTION),
    *(FastPath.EFFICIENT_ATTENTION, FastPath.TORCH_GROUPED_MM, FastPath.TRITON_GROUPED_MM),
    *(FastPath.FUSED_LOSS, FastPath.FUSED_HEAD_GRADIENT, FastPath.MASKS_WITHOUT_SYNC, FastPath.ONEDNN),
)
"""A built engine can go without these paths. Each comes before the paths that it needs."""
_MOST_STOCK_ERROR = {"bf16": 0.1, "fp16": 0.02, "fp32": 0.02, "fp64": 0.02}
"""These are relative to the whole gradient. fp32 may be set to multiply with as few bits as fp16 has."""


class _ComparedStep(NamedTuple):
    batch: TokenBatch
    tokens: int | None
    gathers_kv: bool | None
    """The tokens of a micro-batch, if they are fewer than the run's."""
    expected: Expected
    difference: Difference | None


def run_device_check(config: CheckConfig, folder: Path) -> Verdict:
    return falling_back_to_text(config, folder, _run_once)


def _run_once(config: CheckConfig, folder: Path) -> Verdict:
    with quiet_check(config):
        prepared, user_edits, optimizer, baseline = prepare(config, folder)
        with fast_paths.recording() as record:
            check = _DeviceCheck(prepared, baseline, record)
            try:
                with reporting_lost_ranks():
                    difference = check.run(user_edits, optimizer)
            except (Refusal, RankLost):
                raise
            except Exception as error:
                raise Crash(check.crashed(error)) from error
    verdict = check.verdict(difference)
    return replace(verdict, remarks=verdict.remarks + plan_remarks(config, user_edits, prepared.objection, difference))


class _DeviceCheck:
    def __init__(self, prepared: PreparedDeviceCheck, baseline: Baseline, record: FastPathRecord) -> None:
        self._prepared, self._setup, self._baseline, self._record = prepared, prepared.setup, baseline, record
        self._as_in_the_run = record
        self._engine: DeviceEngineUnderTest | None = None
        self._worst: dict[str, Deviation] = {}

    def run(self, user_edits: Edits, optimizer: OptimizerFactory) -> Difference | None:
        prepared, setup = self._prepared, self._setup
        self._engine = engine = DeviceEngineUnderTest(setup, user_edits, optimizer)
        with short_chunks(engine.modules[""]):
            # A few wrong codes would stay within the limits of 16 bits.
            if setup.tiny.quantized and (wrong := compare_quantized(engine, setup.tiny.quantized)[1]):
                return wrong
            engine.set_training(setup.has_dropout or prepared.run_has_dropout)
            engine.full_step(prepared.first)
            engine.is_learning = False
            difference = self._steps_with_dropout(engine) if prepared.run_has_dropout else None
            weights = engine.trained_weights()
            compute_on_rank0(lambda: self._baseline.follow(weights))
            # All steps run, even after a difference, since each reaches other fast paths.
            short = prepared.short, room_for_two(prepared.short, SHORT_MICRO_BATCH)
            steps = [*((batch, None) for batch in setup.batches), short]
            algorithms = (False, True) if engine.exchanges_attention else (None,)
            compared = [step for batch, tokens in steps for step in self._compared(engine, batch, tokens, algorithms)]
            difference = next(filter(None, (self._difference(engine, step) for step in compared)), difference)
        # A few lost rows among thousands stay within the limits of 16 bits.
        if not difference and (collective := wrong_collective(engine.groups, engine.device)):
            return Difference(f"the steps agree, but on known numbers {collective} goes wrong")
        return difference

    def verdict(self, difference: Difference | None) -> Verdict:
        records = all_gather_call("check", lambda: self._as_in_the_run)
        worst, errors = self._worst, {what: each.error for what, each in self._worst.items()}
        return replace(
            self._described(
                make_verdict(errors, difference, self._prepared.remarks, self._setup), dict(enumerate(records))
            ),
            stock_errors={what: each.allowance.stock for what, each in worst.items()},
            limits={what: each.allowance.limit for what, each in worst.items()},
            worst_tensor=worst["gradients"].tensor if "gradients" in worst else None,
        )

    def crashed(self, error: Exception) -> Verdict:
        """Make a verdict from what this rank alone knows, since the others may be in the middle of a collective."""
        difference = locate_crash(error, self._engine.modules if self._engine else {})
        rank = dist.get_rank()
        remarks = [*self._prepared.remarks, f"The fast paths are those of rank {rank}, up to its crash."]
        return self._described(make_verdict({}, difference, remarks, self._setup), {rank: self._record})

    def _described(self, verdict: Verdict, records: dict[int, FastPathRecord]) -> Verdict:
        setup = self._setup
        return replace(
            verdict, fast_paths=path_statuses(records, setup), device=setup.device, precision=setup.precision
        )

    def _steps_with_dropout(self, engine: DeviceEngineUnderTest) -> Difference | None:
        """Dropout rules some fast paths out, so these show which the run gets."""
        results = [engine.full_step(batch) for batch in self._setup.batches]
        engine.set_training(False)
        self._as_in_the_run = copy.deepcopy(self._record)
        is_finite = not any(result.skipped for result in results)
        return None if is_finite else Difference("with dropout, the loss or the gradients aren't finite")

    def _compared(
        self, engine: DeviceEngineUnderTest, batch: TokenBatch, tokens: int | None, algorithms: Iterable[bool | None]
    ) -> Iterator[_ComparedStep]:
        """Compare a step for each value of `gathers_kv` among `algorithms`."""
        expected = None
        for gathers_kv in algorithms:
            engine.set_gathers_kv(gathers_kv)
            result = engine.full_step(batch, tokens)
            expected = expected or broadcast(compute_on_rank0(lambda: self._baseline.expect(batch, engine.loss_scale)))
            comparison = Comparison.of(engine, result, expected)
            for what, new in comparison.rows.items():
                self._worst[what] = max(self._worst.get(what, new), new, key=lambda each: each.fraction_of_limit)
            yield _ComparedStep(batch, tokens, gathers_kv, expected, comparison.difference)

    def _difference(self, engine: DeviceEngineUnderTest, step: _ComparedStep) -> Difference | None:
        precision, stock = self._setup.precision, step.expected.norm.stock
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
        engine.set_gathers_kv(step.gathers_kv)
        if agrees():
            return "A repeat of the step agrees, so the fault comes and goes"
        ran = set().union(*all_gather_call("check", lambda: self._record.ran))
        for path in filter(ran.__contains__, _SUSPECTS):
            with fast_paths.disabled(path):
                if agrees():
                    return f"Without {name_of(path)} all agrees"
        if step.gathers_kv is None:
            return None
        engine.set_gathers_kv(not step.gathers_kv)
        return f"With {name_algorithm(not step.gathers_kv)} for attention all agrees" if agrees() else None
