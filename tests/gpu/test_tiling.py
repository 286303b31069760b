"""A block in parts on a GPU: tiles, attention by groups of heads, and compiling what lies around attention."""

import pytest
import torch
from torch import nn

from plait import Layout, compat, fast_paths
from plait.fast_paths import FastPath
from plait.kernels import flash
from plait.parallel import compile as compiling
from plait.parallel.tiling import tile_modules
from plait.self_test import is_close
from tests.support.batches import ragged
from tests.support.gpu import on_gpus, tiny_with_head_dim
from tests.support.marks import slow_except
from tests.support.mixtures import tiny_mixture
from tests.support.parity import assert_same, measure_engine

pytestmark = pytest.mark.gpu

KERNELS = {
    FastPath.FLASH_ATTENTION: ("flash_backward", torch.float16, [30, 7]),
    FastPath.CUDNN_ATTENTION: ("cudnn_backward", torch.float16, [256, 256]),
    FastPath.EFFICIENT_ATTENTION: ("efficient_backward", torch.float32, [19, 19]),
}


def test_backward_draws_the_masks_of_forward():
    def run():
        module = nn.Dropout(0.5)
        tile_modules([module], 5, torch.float32)
        ones = torch.ones(1, 23, 4, device="cuda", requires_grad=True)
        output = module(ones)
        assert torch.equal(torch.autograd.grad(output.sum(), ones)[0], output) and 0 < output.count_nonzero() < 92

    on_gpus(run, ranks=1)


@pytest.mark.parametrize("path", slow_except(KERNELS, FastPath.FLASH_ATTENTION))
def test_attention_over_long_rows_goes_back_through_a_few_heads_at_a_time(path):
    name, dtype, lengths = KERNELS[path]

    def run():
        qkv = [
            torch.randn(sum(lengths), heads, 64, device="cuda", dtype=dtype, requires_grad=True) for heads in (18, 9, 9)
        ]
        output = flash.attend(qkv, flash.CuSeqlens.of(lengths, qkv[0].device), 0.2)
        grad_output, shapes, backward = torch.randn_like(output), [], getattr(compat, name)
        whole = torch.autograd.grad(output, qkv, grad_output, retain_graph=True)
        flash._MIN_BYTES_IN_PARTS = 0
        setattr(compat, name, lambda grad, *rest: shapes.append(grad.shape[1]) or backward(grad, *rest))
        for found, expected in zip(torch.autograd.grad(output, qkv, grad_output), whole, strict=True):
            assert is_close(found, expected, 1e-3)
        return shapes, torch.cuda.get_device_capability()

    heads, capability = on_gpus(run, ranks=1, self_tests=False)
    assert heads == ([] if path == FastPath.CUDNN_ATTENTION and capability < (9, 0) else [2] * 7 + [4])


def dense():
    return tiny_with_head_dim(8, "mistral", num_hidden_layers=2)


def mixture():
    return tiny_mixture("mixtral", torch.float32, num_hidden_layers=2, head_dim=8, output_router_logits=True)


@pytest.mark.parametrize(
    "make, layout",
    [
        pytest.param(dense, Layout(context=2, tile_tokens=24, recompute=0.5), marks=pytest.mark.slow),
        pytest.param(mixture, Layout(data=1, tile_tokens=24, recompute=0.5), marks=pytest.mark.sweep),
        pytest.param(mixture, Layout(context=2, expert=2, tile_tokens=24, recompute=0.5), marks=pytest.mark.sweep),
    ],
)
def test_one_graph_serves_all_mlps_and_one_all_norms(make, layout):
    model, batch = make(), ragged()

    def measure():
        eager = measure_engine(model, layout, batch, precision="fp16")
        compiling._MIN_PARAMETERS, compiling._MIN_TOKENS = 0, 2
        with fast_paths.recording() as record:
            compiled = measure_engine(model, layout, batch, precision="fp16")
        return compiled, eager, record.ran, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    compiled, eager, ran, graphs = on_gpus(measure, layout.ranks)
    assert_same(compiled, eager, 5e-3)
    assert (compiled.warnings, FastPath.COMPILE in ran, graphs) == ([], True, 2)
