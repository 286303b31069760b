"""Each variant of attention on a GPU: which kernel takes it, its numbers, its memory and its host syncs."""

import math

import pytest
import torch

import plait
from plait import Layout, compat, fast_paths
from plait.fast_paths import FastPath
from plait.kernels import blockwise_attention, flash
from plait.parallel import compile as compiling
from tests.gpu.test_budgets import most_waits, small
from tests.support.attention import VARIANTS, tiny_variant
from tests.support.batches import ragged
from tests.support.generation import prompts
from tests.support.gpu import host_syncs, on_gpus
from tests.support.live_bytes import LiveBytes
from tests.support.marks import slow_except, sweep_except
from tests.support.parity import assert_same, logged_warnings, measure_engine, measure_reference, sgd

pytestmark = pytest.mark.gpu

FLASH, EFFICIENT, CUDNN = FastPath.FLASH_ATTENTION, FastPath.EFFICIENT_ATTENTION, FastPath.CUDNN_ATTENTION
OTHER_KERNELS = {"soft cap": set(), "heads of 512": {EFFICIENT}, "shared keys": {EFFICIENT}}


def measure_with_kernels(*args, **options):
    with fast_paths.recording() as record:
        measured = measure_engine(*args, **options)
    return measured, record.ran & {FLASH, EFFICIENT, CUDNN}, record.failed


@pytest.mark.parametrize("variant", slow_except(VARIANTS, "latent", "heads of 512"))
def test_a_variant_gets_its_kernel_and_the_reference_gradients(variant):
    """The model with shared keys runs in fp32, since its own gradients are far off in fp16."""
    model, batch = tiny_variant(variant), ragged()
    precision, tolerance = ("fp32", 1e-4) if variant == "shared keys" else ("fp16", 5e-3)
    measured, kernels, failed = on_gpus(
        lambda: measure_with_kernels(model, Layout(recompute=0.5), batch, precision=precision), ranks=1
    )
    assert (kernels, failed) == (OTHER_KERNELS.get(variant, {FLASH}), {})
    assert_same(measured, measure_reference(model, batch), tolerance)


def test_sinks_are_split_by_heads():
    model, batch = tiny_variant("sinks"), ragged()
    measured = on_gpus(lambda: measure_engine(model, Layout(tensor=2), batch, precision="fp16"))
    assert measured.warnings == []
    assert_same(measured, measure_reference(model, batch), 5e-3)


def test_sinks_with_cudnn():
    model, batch = tiny_variant("sinks", head_dim=64), ragged((256, 256))

    def measure():
        return *measure_with_kernels(model, Layout(), batch, precision="fp16"), torch.cuda.get_device_capability()

    measured, kernels, _, capability = on_gpus(measure, ranks=1)
    assert (CUDNN in kernels) == (capability >= (9, 0))
    assert_same(measured, measure_reference(model, batch), 5e-3)


@pytest.mark.parametrize(
    ("broken", "kernels"), [(["flash_forward"], {EFFICIENT}), (["flash_forward", "efficient_forward"], set())]
)
def test_a_kernel_that_fails_its_self_test_leaves_its_work_to_the_next(broken, kernels):
    model, batch = tiny_variant("sinks"), ragged()

    def with_logsumexp_in_base_2(forward):
        def wrong(*args):
            output, logsumexp, *rest = forward(*args)
            return output, logsumexp / math.log(2), *rest

        return wrong

    def measure():
        for name in broken:
            setattr(compat, name, with_logsumexp_in_base_2(getattr(compat, name)))
        return measure_with_kernels(model, Layout(), batch, precision="fp16")

    measured, ran, failed = on_gpus(measure, ranks=1)
    assert (ran, len(failed)) == (kernels, len(broken))
    assert_same(measured, measure_reference(model, batch), 5e-3)


@pytest.mark.parametrize(
    ("variant", "precision"),
    [
        pytest.param(variant, precision, marks=() if variant == "soft cap" else pytest.mark.slow)
        for variant, precision in [*((name, "bf16") for name in VARIANTS), ("sinks", "fp32")]
    ],
)
def test_memory_grows_in_step_with_the_length(variant, precision):
    """The peaks at three lengths lie so nearly on a line that a length-by-length mask of single bytes would show."""
    model, unit = tiny_variant(variant, max_position_embeddings=1024), 64
    # In fp32 two kernels run, and below 6 units the peak may be the other one's, which lies on another line.
    lengths = [units * unit for units in ((6, 7, 8) if precision == "fp32" else (5, 6, 7))]

    def peaks():
        blockwise_attention._MAX_QUERIES = {"cuda": unit, "cpu": unit}
        engine = plait.Engine(model, optimizer=sgd, precision=precision)
        calls = {
            "step": lambda length: engine.step(ragged((length,))),
            "score": lambda length: engine.score(ragged((length,)), lambda out, rows: out.logprobs),
            "generate": lambda length: engine.generate(**prompts((length, length - 9)), max_new_tokens=2),
        }
        for call in calls.values():
            call(16)  # the first call sets things up
        return {name: [peak_of(call, length) for length in lengths] for name, call in calls.items()}

    def peak_of(call, length):
        with LiveBytes() as live:
            live.peak = 0
            call(length)
        return live.peak

    for name, (short, middle, long) in on_gpus(peaks, ranks=1, self_tests=False).items():
        assert abs((long - middle) - (middle - short)) < unit**2, name


@pytest.mark.parametrize(
    "variant", sweep_except(["soft cap", "chunks", "latent", "heads of 512", "shared keys"], "soft cap")
)
def test_a_step_keeps_its_budget_of_host_syncs(variant):
    model = tiny_variant(variant, attention_dropout=0.1 * (variant == "soft cap"))
    assert len(waits := most_waits(model, small(recompute=0.5))) <= 2, waits


def test_sinks_need_no_host_sync():
    """The model with sinks has experts, which do."""

    def count():
        qkv = [torch.randn(40, heads, 8, device="cuda", dtype=torch.half, requires_grad=True) for heads in (4, 2, 2)]
        sinks = torch.randn(4, device="cuda", requires_grad=True)

        def work():
            flash.attend(qkv, flash.CuSeqlens.of([31, 9], sinks.device), 0.3, sinks=sinks).sum().backward()

        work()
        return host_syncs(work)

    assert on_gpus(count, ranks=1) == []


@pytest.mark.slow
def test_compiled_and_recomputed_blocks_keep_attentions_output():
    model, batch = tiny_variant("soft cap"), ragged()

    def measure():
        compiling._MIN_PARAMETERS, compiling._MIN_TOKENS, flash.MIN_SAVED_SEQLEN = 0, 2, 8
        with logged_warnings() as said, fast_paths.recording() as record:
            return measure_engine(model, Layout(recompute=1), batch, precision="fp16"), said, record.ran

    measured, said, ran = on_gpus(measure, ranks=1)
    assert said == [] and {FastPath.COMPILE, FastPath.KEPT_ATTENTION} <= ran
    assert_same(measured, measure_reference(model, batch), 5e-3)
