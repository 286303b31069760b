"""How often a step makes the host wait for the GPU. A host that waits can't queue the next kernels and gathers."""

import os

import pytest
import torch

import plait
from plait import Layout
from plait.distributed.sync import all_gather_call
from tests.support.batches import ragged
from tests.support.gpu import host_syncs, on_gpus, tiny_with_head_dim
from tests.support.marks import sweep_except, sweep_only
from tests.support.mixtures import MIXTURES, tiny_mixture
from tests.support.models import FAMILIES, tiny
from tests.support.parity import adamw

pytestmark = pytest.mark.gpu


def with_metrics(out, rows):
    metrics = {"entropy": out.entropy.sum(), "weight": rows["weights"].sum()}
    return plait.Loss(-(out.logprobs * rows["weights"]).sum(), out.mask.sum(), metrics)


def most_waits(model, layout, call=plait.Engine.step, **options):
    """Those of the rank that has the most, with 2 or 6 micro-batches."""

    def count():
        engine = plait.Engine(model, layout=layout, optimizer=adamw, clip=1.0, **options)
        batches = [ragged((20, 11) * number * layout.data_ranks) for number in (1, 2, 6)]
        batches = [batch | {"weights": torch.rand(batch["labels"].shape)} for batch in batches]
        call(engine, batches[0])  # the first call sets things up
        waits = max((host_syncs(lambda own=own: call(engine, own)) for own in batches[1:]), key=len)
        return max(all_gather_call("waits", lambda: waits), key=len)

    return on_gpus(count, layout.ranks, self_tests=False)


def small(**fields):
    return Layout(**{"data": 1, "micro_batch_tokens": 32} | fields)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "mixtral"])
def test_a_dense_model_on_one_gpu(family):
    model = tiny(family) if family in ("gpt_neo", "gptj") else tiny_with_head_dim(8, family)
    assert len(waits := most_waits(model, small(recompute=0.5))) <= 2, waits


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"precision": "fp32"}, 2),
        ({"precision": "fp16", "lora": {"rank": 2}}, 2),
        ({"call": lambda engine, batch: engine.step(batch, with_metrics)}, 2),
        ({"call": lambda engine, batch: engine.evaluate(batch, with_metrics)}, 1),
        ({"call": lambda engine, batch: engine.score(batch, lambda out, rows: (out.logprobs, out.entropy))}, 1),
    ],
    ids=["fp32", "lora", "own loss", "evaluate", "score"],
)
def test_other_calls_on_one_gpu(options, most):
    assert len(waits := most_waits(tiny_with_head_dim(8), small(), **options)) <= most, waits


@pytest.mark.parametrize("family", sweep_except([*MIXTURES], "qwen3_moe"))
def test_a_mixture_on_one_gpu(family):
    model = tiny_mixture(family, torch.float32, output_router_logits=True)
    options = {"moe_router_bias_update_rate": 1e-3} if family in ("deepseek_v3", "glm4_moe") else {}
    assert len(waits := most_waits(model, small(recompute=0.5), **options)) <= 2, waits


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"lora": {"rank": 2}}, *sweep_only([{"lora": {}}, {"precision": "fp32"}])], ids=str
)
def test_a_mixture_with_widths_or_a_dtype_that_torchs_kernel_lacks(options):
    assert len(waits := most_waits(tiny_mixture("qwen3_moe", torch.float32), small(), **options)) <= 2, waits


def test_expert_parallel_waits_once_for_each_forward_of_a_block():
    model = tiny_mixture("qwen3_moe", torch.float32, output_router_logits=True, num_hidden_layers=2)
    waits = most_waits(model, small(data=2, expert=2, zero=3, recompute=0.5))
    assert len(waits) <= 2 + 6 * (2 + 1), waits  # 6 micro-batches, and one of the 2 blocks is recomputed


AXES = {
    "offload": ({"offload": "parameters"}, 2),
    "zero": ({"data": 2, "zero": 3}, 2),
    "sequence": ({"tensor": 2, "sequence_parallel": True}, 2),
    "pipeline": ({"pipeline": 2, "pipeline_schedule": "zero-bubble"}, 2),
    "2d": ({"tensor": 4, "tensor_mode": "2d"}, 2),
    "tensor and offload": ({"tensor": 2, "offload": "optimizer"}, 4),
}


@pytest.mark.parametrize("axis", AXES)
def test_the_other_axes(axis):
    fields, most = AXES[axis]
    assert len(waits := most_waits(tiny_with_head_dim(8, "gpt2"), small(**fields))) <= most, waits


@pytest.mark.parametrize("own", [None, "max_split_size_mb:512"])
def test_the_allocator_expands_its_segments_unless_the_user_has_settings(own, monkeypatch):
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)

    def settings():
        given, set_them = [], torch._C._accelerator_setAllocatorSettings
        torch._C._accelerator_setAllocatorSettings = lambda text: given.append(text) or set_them(text)
        os.environ.update({"PYTORCH_CUDA_ALLOC_CONF": own} if own else {})
        plait.Engine(tiny())
        return given

    assert on_gpus(settings, ranks=1) == ([] if own else ["expandable_segments:True"])
