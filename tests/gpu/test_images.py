"""Images on a GPU: the numbers under the default fast paths, the host's waits, compilations and the tower's memory."""

from collections import Counter
from pathlib import Path

import pytest
import torch

import plait
from plait import Layout, fast_paths
from plait.fast_paths import FastPath
from plait.kernels import blockwise_attention, flash
from plait.parallel import compile as compiling
from tests.support.attention import TWO_WAY_BLOCKS, seen_with_blocks
from tests.support.gpu import host_syncs, on_gpus
from tests.support.marks import sweep_except
from tests.support.parity import adamw, assert_same, logged_warnings, measure_engine
from tests.support.vision import draw_rows, measure_stock, processor_output, saved_config, vision_model

pytestmark = pytest.mark.gpu

ON_ONE_RANK = ([(2, 3), (1, 2), (2, 2)], [], [], [])
OWN_FILES = {path.name for path in Path(plait.__file__).parent.rglob("*.py")} - {"__init__.py"}


@pytest.mark.slow
def test_the_default_path_gives_the_stock_gradients_where_one_rank_has_no_picture():
    name = "qwen3_vl"
    model, rows = vision_model(name, torch.float32), draw_rows(name, ON_ONE_RANK)
    layout = Layout(data=2, zero=3, recompute=1, offload="parameters", offload_activations=True)

    def measure():
        compiling._MIN_PARAMETERS, compiling._MIN_TOKENS = 0, 0
        with fast_paths.recording() as record:
            return measure_engine(model, layout, processor_output(name, rows), train_vision=True), record

    measured, record = on_gpus(measure, self_tests=False)
    assert (measured.warnings, record.failed) == ([], {})
    assert {FastPath.COMPILE, FastPath.FLASH_ATTENTION, FastPath.OFFLOAD_OVERLAP} <= record.ran
    assert_same(measured, measure_stock(model, name, rows), 5e-2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_other_sizes_and_numbers_of_pictures_need_no_compilation(name):
    sizes = [([(2, 3), (1, 2)], []), ([], []), ([(2, 4)], [(2, 1)], [(1, 3)] * 3), ([(2, 2)],), ([], [], [])]
    model, batches = vision_model(name, torch.float32), [processor_output(name, draw_rows(name, own)) for own in sizes]

    def count():
        compiling._MIN_PARAMETERS, compiling._MIN_TOKENS = 0, 0
        with logged_warnings() as said:
            engine = plait.Engine(model, layout=Layout(data=1, recompute=0), optimizer=adamw)
            steps = map(engine.step, batches)
            return [torch._dynamo.utils.counters["stats"]["unique_graphs"] for _ in steps], said

    graphs, said = on_gpus(count, ranks=1, self_tests=False)
    assert said == []
    assert 0 < graphs[1] == graphs[-1], graphs


@pytest.mark.parametrize("name", sweep_except(["qwen3_vl", "gemma3", "gemma4_moe"], "gemma3"))
def test_plait_waits_only_to_read_a_two_way_mask(name):
    """All other waits are in the model's own code. The batch makes two micro-batches with pictures."""
    model, batch = vision_model(name, torch.float32), processor_output(name, draw_rows(name, [[(2, 3), (1, 2)]] * 2))

    def count():
        engine = plait.Engine(model, layout=Layout(data=1, micro_batch_tokens=16), optimizer=adamw, clip=1.0)
        text = processor_output(name, draw_rows(name, [[], []]))
        engine.step(batch)
        return [host_syncs(lambda own=own: engine.step(own)) for own in (text, batch)]

    on_text, with_pictures = on_gpus(count, ranks=1, self_tests=False)
    added = Counter(with_pictures) - Counter(on_text)
    in_plait = [place for place in added.elements() if place.partition(":")[0] in OWN_FILES]
    assert len(on_text) <= 2, on_text
    assert len(in_plait) == 2 * {"gemma3": 2, "gemma4_moe": 1}.get(name, 0), in_plait


@pytest.mark.parametrize(
    ("dtype", "window", "kernel", "tolerance"),
    [(torch.float16, 20, FastPath.FLASH_ATTENTION, 5e-3), (torch.float32, None, FastPath.EFFICIENT_ATTENTION, 1e-5)],
    ids=["flash", "efficient"],
)
def test_fused_kernels_give_two_way_attention_as_blocks_with_a_mask_do(dtype, window, kernel, tolerance):
    lengths = [150, 1, 37, 37, 2]

    def compare():
        device = torch.device("cuda", torch.cuda.current_device())
        grad_output, *qkv = flash._random_inputs(sum(lengths), 16, 16, device, dtype)
        cu_seqlens, is_seen = flash.CuSeqlens.of(lengths, device), seen_with_blocks(lengths, window).to(device)

        def run(dtype, **options):
            leaves = [each.to(dtype).requires_grad_() for each in qkv]
            output = flash.attend(leaves, cu_seqlens, 0.4, **options)
            return [
                each.float().cpu() for each in (output, *torch.autograd.grad(output, leaves, grad_output.to(dtype)))
            ]

        expected = run(torch.float32, mask=lambda queries, keys: is_seen[queries, keys])
        run(dtype)  # a kernel's self-test needs the blocks
        blockwise_attention.forward = blockwise_attention.backward = None
        with fast_paths.recording() as record:
            found = run(dtype, window=window, lookahead=flash.Lookahead.of(TWO_WAY_BLOCKS, device))
        return [
            ((one - other).norm() / other.norm()).item() for one, other in zip(found, expected, strict=True)
        ], record.ran

    errors, ran = on_gpus(compare, ranks=1, self_tests=False)
    assert ran == {kernel}
    assert max(errors) < tolerance


@pytest.mark.slow
def test_the_check_on_the_device_has_pictures(tmp_path):
    options = {"layout": Layout(data=2, zero=3), "precision": "fp16", "train_vision": True}
    verdict = plait.check(saved_config("gemma3", tmp_path), on_device=True, **options)
    assert verdict, verdict
    assert verdict.images
    assert verdict.fast_paths["flash_attention"] == {"on": True, "reason": None}
