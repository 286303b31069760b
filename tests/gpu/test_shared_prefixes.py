"""Rows that share prefixes on a GPU: each kernel's numbers, compiled blocks, and host syncs."""

import pytest
import torch

import plait
from plait import Layout, fast_paths
from plait.fast_paths import FastPath
from plait.kernels import flash
from plait.kernels.prefix_attention import SeenKeys
from plait.parallel import compile as compiling
from tests.gpu.test_check import saved
from tests.support.attention import tiny_variant
from tests.support.batches import grouped, padded_on_the_right
from tests.support.gpu import host_syncs, on_gpus, tiny_with_head_dim
from tests.support.parity import assert_same, measure_engine, measure_reference

pytestmark = pytest.mark.gpu

FLASH, EFFICIENT = FastPath.FLASH_ATTENTION, FastPath.EFFICIENT_ATTENTION
BATCH = padded_on_the_right(grouped())
LENGTHS, PREFIXES = [150, 1, 37, 9, 70, 2], [range(0), *[range(140)] * 2, range(0), range(140), range(188, 191)]


@pytest.mark.parametrize(
    ("dtype", "options", "kernels"),
    [
        (torch.half, {}, {FLASH}),
        (torch.half, {"window": 30}, {FLASH}),
        (torch.float32, {}, {EFFICIENT}),
        (torch.half, {"softcap": 2.0}, set()),
    ],
    ids=["flash", "window", "efficient", "blockwise"],
)
def test_each_kernel_gives_what_a_dense_mask_does_without_a_host_sync(dtype, options, kernels):
    torch.manual_seed(0)
    grad_output, *qkv = (torch.randn(sum(LENGTHS), heads, 16).to(dtype) for heads in (4, 4, 2, 2))
    sinks = torch.arange(4.0)

    def on_gpu():
        device, found = torch.device("cuda"), []
        grad, *leaves = (each.to(device).requires_grad_() for each in (grad_output, *qkv, sinks))

        def work():
            indices = flash.CuSeqlens.of(LENGTHS, device)
            seen = SeenKeys.of(LENGTHS, PREFIXES, device)
            output = flash.attend(leaves[:3], indices, 0.3, sinks=leaves[3], seen=seen, **options)
            found[:] = output.detach(), *torch.autograd.grad(output, leaves, grad)

        with fast_paths.recording() as record:
            work()
        return host_syncs(work), record.ran & {FLASH, EFFICIENT}, [each.cpu().double() for each in found]

    syncs, ran, found = on_gpus(on_gpu, ranks=1)
    assert (syncs, ran) == ([], kernels)
    leaves = [each.double().requires_grad_() for each in (*qkv, sinks)]
    output = dense_attention(*leaves, **options)
    for actual, expected in zip(found, [output, *torch.autograd.grad(output, leaves, grad_output)], strict=True):
        assert (actual - expected).norm() <= 5e-3 * expected.norm()


def dense_attention(query, key, value, sinks, window=None, softcap=None):
    is_seen, start = torch.zeros(len(query), len(query), dtype=torch.bool), 0
    for length, prefix in zip(LENGTHS, PREFIXES, strict=True):
        for token in range(start, start + length):
            is_seen[token, [*prefix, *range(start, token + 1)][-(window or 0) :]] = True
        start += length
    scores = 0.3 * torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1))
    scores = ((scores / softcap).tanh() * softcap if softcap else scores).masked_fill(~is_seen, -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1).softmax(-1)[..., :-1]
    return torch.einsum("hqk,khd->qhd", weights, value.repeat_interleave(2, 1))


@pytest.mark.slow
def test_compiled_and_recomputed_blocks_need_one_graph_for_all_shapes():
    model = tiny_with_head_dim(8, "mistral", num_hidden_layers=2)
    layout = Layout(share_prefixes=True, recompute=1, micro_batch_tokens=40)

    def measure():
        compiling._MIN_PARAMETERS, compiling._MIN_TOKENS, flash.MIN_SAVED_SEQLEN = 0, 2, 4
        counts = torch._dynamo.utils.counters["stats"]
        before = counts["unique_graphs"]
        with fast_paths.recording() as record:
            measured = measure_engine(model, layout, BATCH, precision="fp16")
        return measured, record.ran, counts["unique_graphs"] - before

    measured, ran, graphs = on_gpus(measure, ranks=1)
    assert {FastPath.SHARED_PREFIXES, FastPath.COMPILE, FastPath.KEPT_ATTENTION, FLASH} <= ran
    assert (measured.warnings, graphs) == ([], 1)
    assert_same(measured, measure_reference(model, BATCH), 5e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("variant", ["sinks", "latent", "heads of 512"])
def test_a_variant_has_the_reference_gradients(variant):
    model = tiny_variant(variant)
    measured = on_gpus(lambda: measure_engine(model, Layout(share_prefixes=True), BATCH, precision="fp16"), ranks=1)
    assert_same(measured, measure_reference(model, BATCH), 5e-3)


@pytest.mark.sweep
def test_the_check_on_the_device_lists_it(tmp_path):
    verdict = plait.check(saved(tmp_path), layout=Layout(data=1, share_prefixes=True), on_device=True)
    assert verdict and verdict.fast_paths["shared_prefixes"]["on"], verdict
