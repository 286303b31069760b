"""`plait check --on-device` on GPUs: what it says of the fast paths, no false alarm, and planted faults."""

import json
import re

import pytest
import torch
import torch.distributed as dist

import plait
from plait import Layout, compat
from plait.engine.optim.master import MasterOptimizer
from plait.kernels import softmax
from tests.support.gpu import on_gpus
from tests.support.marks import sweep_except
from tests.support.models import FAMILIES, tiny_config
from tests.support.runs import command

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("logging_as_it_was")]

GPUS = torch.cuda.device_count()
HAS_CUDNN = bool(GPUS) and torch.cuda.get_device_capability()[0] >= 9
COMPILED = {"hidden_size": 1536, "intermediate_size": 4096}
"""Three such blocks have more than 50M parameters."""


def saved(folder, family="llama", **changes):
    """Only a config, with the heads and positions that GPU kernels ask for."""
    has_no_head_width = family in ("gpt2", "gpt_neo", "gptj", "gpt_neox")
    sizes = {"hidden_size": 6 * 64} if has_no_head_width else {"head_dim": 64}
    sizes |= {"query_pre_attn_scalar": 64} if "gemma" in family else {}
    sizes |= {"original_max_position_embeddings": 2048} if family == "phi3" else {}
    tiny_config(family, **{"vocab_size": 1000, "max_position_embeddings": 2048} | sizes | changes).save_pretrained(
        folder
    )
    return folder


def off_in(verdict):
    return {name: status["reason"] for name, status in verdict.fast_paths.items() if not status["on"]}


def test_a_model_that_is_too_large_to_build_gets_every_fast_path(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    saved(tmp_path, num_hidden_layers=80, head_dim=128, **sizes)
    words = f"model.name={tmp_path}", "layout.data=2", "layout.offload=optimizer"
    done = command("check", *words, "--on-device", "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["ok"], report["device"], report["precision"]) == (0, True, "cuda", "bf16"), report
    off = {name for name, status in report["fast_paths"].items() if not status["on"]}
    unused = {"onednn", "efficient_attention", "recurrent_kernels", "grouped_experts", "decode_graph"}
    unused |= {"torch_grouped_mm", "triton_grouped_mm", "kept_attention", "shared_prefixes"}
    unused |= {"last_layer_at_targets", "fused_pointwise"}
    assert off == {*unused, *["cudnn_attention"] * (not HAS_CUDNN)}
    assert "layout.zero=3 layout.recompute=1" in report["remarks"][0]  # which only the full model needs
    for what in ("loss", "gradients", "norm"):
        assert 0 < report["errors"][what] < report["limits"][what] == 3 * report["stock_errors"][what] < 0.1


@pytest.mark.parametrize("precision", sweep_except(["bf16", "fp16"], "fp16"))
@pytest.mark.parametrize("family", sweep_except(FAMILIES, "mixtral"))
def test_no_false_alarm(family, precision, tmp_path):
    layout = Layout(data=1, tensor=2)
    verdict = plait.check(saved(tmp_path, family), layout=layout, precision=precision, on_device=True)
    assert verdict, verdict


def test_lora_in_a_pipeline_whose_first_stage_never_sees_the_loss(tmp_path):
    layout, lora = Layout(data=1, pipeline=2), {"rank": 4, "dropout": 0.1}
    verdict = plait.check(saved(tmp_path), layout=layout, lora=lora, on_device=True)
    assert verdict, verdict
    assert verdict.fast_paths["fused_loss"] == {"on": True, "reason": None}
    assert off_in(verdict)["fused_head_gradient"] == "the head is frozen"


@pytest.mark.sweep
def test_blocks_are_compiled_under_tensor_and_pipeline_parallel(tmp_path):
    layout = Layout(data=1, tensor=2, sequence_parallel=True, pipeline=2, pipeline_schedule="zero-bubble", recompute=1)
    verdict = plait.check(saved(tmp_path, **COMPILED), layout=layout, on_device=True)
    assert verdict, verdict
    assert verdict.fast_paths["compile"] == {"on": True, "reason": None}


@pytest.mark.parametrize(
    ("family", "changes", "settings", "reasons"),
    [
        ("gpt2", {"attn_pdrop": 0.1}, {}, {"kept_attention": "has dropout", "compile": "pays from 50,000,000"}),
        ("llama", COMPILED, {"data.max_length": 200}, {"kept_attention": "no row", "compile": "COMPILE_DISABLE"}),
        pytest.param("gemma2", {}, {}, {"flash_attention": "soft cap"}, marks=pytest.mark.sweep),
        pytest.param("llama", {"head_dim": 512}, {}, {"flash_attention": "wider than"}, marks=pytest.mark.sweep),
        pytest.param("llama", {}, {"train.precision": "fp32"}, {"fused_loss": "bf16"}, marks=pytest.mark.sweep),
    ],
    ids=["dropout", "short rows", "soft cap", "wide heads", "fp32"],
)
def test_a_path_that_the_run_would_not_get_is_off_with_the_reason(
    family, changes, settings, reasons, tmp_path, monkeypatch
):
    on_gpus(int)  # if the fork server started with this variable, torch would keep it for all later tests
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    recipe = {"model.name": saved(tmp_path, family, **changes), "layout.data": 1, "layout.recompute": 1} | settings
    verdict = plait.check(recipe, on_device=True)
    assert verdict, verdict
    assert "cudnn_attention" in off_in(verdict)
    for name, words in reasons.items():
        assert words in off_in(verdict)[name]


# A plan's function runs on every rank, so these can break plait there. The ranks end with the check.


def no_triton_on_the_second_rank(plan):
    def score(*_):
        raise RuntimeError("Failed to find C compiler.")

    if dist.get_rank() == 1:
        softmax.score = score


def test_a_trial_that_fails_on_one_rank_is_reported_with_its_error(tmp_path):
    verdict = plait.check(saved(tmp_path), layout=Layout(data=2), plan=no_triton_on_the_second_rank, on_device=True)
    assert verdict, verdict
    assert off_in(verdict)["fused_loss"] == "only on rank 1: its trial has failed: Failed to find C compiler"


def long_rows_that_see_their_neighbours(plan):
    def joined(sizes):
        ends = sizes[0][:: len(sizes[0]) - 1].clone()
        return sizes if sizes[2] <= 1024 else (ends, ends, int(ends[1]), int(ends[1]))

    forward, backward = compat.flash_forward, compat.flash_backward
    compat.flash_forward = lambda states, *rest: forward(states, joined(rest[0]), *rest[1:])
    compat.flash_backward = lambda *given: backward(*given[:3], joined(given[3]), *given[4:])


def key_gradients_off_for_wide_heads_in_long_rows(plan):
    stock = compat.flash_backward

    def backward(*given):
        query, key, value = stock(*given)
        return query, key * (0.8 if key.shape[-1] == 128 and len(key) > 1024 else 1), value

    compat.flash_backward = backward


def loss_kernel_that_skips_rows_of_large_chunks(plan):
    stock = softmax.score

    def score(*given):
        scores = stock(*given)
        scores.grad_logits[31::32] = 0
        return scores

    softmax.score = score


def block_that_is_miscompiled_for_later_shapes(plan):
    def miscompiled(forward, **_):
        shapes = {}

        def run(hidden, *args, **kwargs):
            is_first_shape = shapes.setdefault("first", hidden.shape) == hidden.shape
            return forward(hidden, *args, **kwargs) + (0 if is_first_shape else 0.2 * hidden)

        return run

    torch.compile = miscompiled


def reduce_scatter_that(change):
    def changed(stock):
        return lambda group, output, terms, *args: stock(group, output, change(terms), *args)

    def plant(plan):
        for name in {"_reduce_scatter_base", "reduce_scatter_single"} & {*dir(dist.ProcessGroup)}:
            setattr(dist.ProcessGroup, name, changed(getattr(dist.ProcessGroup, name)))

    return plant


averaging = reduce_scatter_that(lambda terms: terms / 2)
dropping_a_rank = reduce_scatter_that(lambda terms: terms * (dist.get_rank() == 0))


def small_gradient_that_is_a_tenth_off(plan):
    stock = MasterOptimizer.squared_grad_norm

    def describe(self):
        self._root.model.model.layers[0].self_attn.q_proj.bias.grad *= 1.1
        return stock(self)

    MasterOptimizer.squared_grad_norm = describe


def device_that_multiplies_badly_in_16_bits(plan):
    stock = torch.nn.functional.linear
    torch.nn.functional.linear = lambda states, *rest: stock(states, *rest) * (0.8 if states.itemsize == 2 else 1)


# Each has its changes to the config and its ranks, and the words that the verdict must give.
FAULTS = {
    "leak": (long_rows_that_see_their_neighbours, {}, 1, "Without flash_attention all agrees"),
    "wide heads": (
        key_gradients_off_for_wide_heads_in_long_rows,
        {"head_dim": 128},
        1,
        "k_proj, in backward.*flash_attention",
    ),
    "loss": (loss_kernel_that_skips_rows_of_large_chunks, {}, 1, "in backward.*Without fused_loss all agrees"),
    "compile": (block_that_is_miscompiled_for_later_shapes, COMPILED, 1, "Without compile all agrees"),
    "average": (averaging, {}, 2, r"is 0\.\d+ times the reference's.*the reduce-scatter of the data ranks"),
    "lost rank": (dropping_a_rank, {}, 2, "the reduce-scatter of the data ranks goes wrong"),
    "small tensor": (
        small_gradient_that_is_a_tenth_off,
        {},
        1,
        r"^model.layers.0.self_attn.q_proj.*bias is 1\.1 times",
    ),
    "device": (device_that_multiplies_badly_in_16_bits, {}, 1, "the stock model's own gradient is off"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_named(fault, tmp_path):
    plant, changes, ranks, words = FAULTS[fault]
    verdict = plait.check(saved(tmp_path, **changes), layout=Layout(data=ranks), plan=plant, on_device=True)
    assert re.search(words, verdict.first_difference or ""), verdict
    assert not off_in(verdict).keys() & {"flash_attention", "fused_loss"}  # they have passed their trials


def test_a_layout_with_more_ranks_than_gpus_is_refused(tmp_path):
    done = command("check", f"model.name={saved(tmp_path)}", f"layout.data={GPUS + 8}", "--on-device")
    assert done.exit_code == 2
    assert f"needs {GPUS + 8} GPU(s) on this machine" in done.stderr


def test_long_rows_keep_their_fast_paths_on_context_ranks_in_tiles(tmp_path):
    layout = Layout(data=1, context=2, recompute=1, tile_tokens=4096, offload_activations=True)
    verdict = plait.check(saved(tmp_path, **COMPILED), layout=layout, on_device=True)
    assert verdict, verdict
    assert "stand for the run's of 4,096" in str(verdict)
    assert not {"flash_attention", "compile", "kept_attention"} & off_in(verdict).keys(), verdict


def test_recomputed_attention_is_checked_and_named_as_the_reason_that_none_is_kept(tmp_path):
    verdict = plait.check(saved(tmp_path), layout=Layout(data=1, recompute=1, recompute_attention=True), on_device=True)
    assert verdict, verdict
    assert "layout.recompute_attention" in off_in(verdict)["kept_attention"]
