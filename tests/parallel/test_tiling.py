"""MLPs, experts and norms in tiles give the numbers of whole rows, and keep far less."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP

import plait
from plait import Layout
from plait.models.structure import meta_copy
from plait.models.tokenwise import find_tokenwise
from plait.parallel.tiling import tile_modules
from plait.resolve.plan import default_plan
from plait.resolve.probe.cache_key import cache_key
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.hybrids import hybrid
from tests.support.live_bytes import LiveBytes
from tests.support.marks import layout_id, sweep_except
from tests.support.mixtures import MIXTURES, tiny_mixture
from tests.support.models import FAMILIES, tiny
from tests.support.parity import (
    assert_same,
    measure_engine,
    measure_reference,
    on_ranks,
    reference_output,
    sgd,
)

TILE = 16


def assert_tiled_parity(model, layout, batch=None, expected=None, **options):
    """The probe would leave a wrong tiling out, which only its warning shows."""
    batch, layout = batch or ragged(), replace(layout, tile_tokens=TILE)
    measured = on_ranks(layout.ranks, lambda: measure_engine(model, layout, batch, precision="fp64", **options))
    assert_same(measured, expected or measure_reference(model, batch), 1e-10)
    assert [warning for warning in measured.warnings if "Tiles" in warning] == []


def test_what_is_guessed_to_work_token_by_token():
    found = find_tokenwise(meta_copy(tiny_mixture("glm4_moe", use_qk_norm=True, num_hidden_layers=2)))
    norms = ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"]
    inner = [["mlp", *norms], ["mlp.experts", "mlp.shared_experts", *norms]]
    assert set(found) == {"model.norm", *(f"model.layers.{index}.{own}" for index in (0, 1) for own in inner[index])}


@pytest.mark.parametrize("family", sweep_except([*FAMILIES, "bloom", "cohere", "olmo2"], "gemma3_text"))
def test_families(family):
    model = tiny(family, torch.float64, **{"use_qk_norm": True} if family == "cohere" else {})
    assert_tiled_parity(model, Layout(recompute=0.5))


@pytest.mark.sweep
@pytest.mark.parametrize("family", MIXTURES)
def test_mixtures(family):
    assert_tiled_parity(tiny_mixture(family), Layout(recompute=0.5))


@pytest.mark.sweep
@pytest.mark.parametrize("layout", [Layout(recompute=0.5), Layout(tensor=2), Layout(context=2)], ids=layout_id)
def test_a_hybrid(layout):
    assert_tiled_parity(hybrid("qwen3_5_text"), layout)


LAYOUTS = {
    "sequence": Layout(data=2, zero=3, tensor=2, sequence_parallel=True, recompute=0.5),
    "zero-bubble": Layout(pipeline=2, pipeline_schedule="zero-bubble", micro_batch_tokens=48, recompute=0.5),
    "context": Layout(context=2, zero=3, recompute=0.5),
    "offload": Layout(offload="parameters", recompute=0.5),
    "2d": Layout(tensor=4, tensor_mode="2d", recompute=0.5),
    "3d": Layout(tensor=8, tensor_mode="3d"),
}


@pytest.mark.parametrize("name", sweep_except(LAYOUTS, "zero-bubble"))
def test_layouts(name):
    assert_tiled_parity(tiny("qwen3", torch.float64, num_hidden_layers=2), LAYOUTS[name])


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["sequence", "2d"])
def test_dora(name, tmp_path):
    model = tiny("llama", torch.float64)
    expected = measure_peft(make_peft_model(copy.deepcopy(model), tmp_path, use_dora=True), ragged())
    assert_tiled_parity(model, LAYOUTS[name], expected=expected, lora={"adapter": tmp_path})


@pytest.mark.sweep
def test_fusions():
    def fuse(plan):
        plan["*.mlp"].fuse("gate_proj", "up_proj")

    assert_tiled_parity(tiny("llama", torch.float64), LAYOUTS["zero-bubble"], plan=fuse)


@pytest.mark.parametrize("tensor", sweep_except([1, 2], 1))
def test_expert_ranks_with_different_numbers_of_tiles(tensor):
    """Under tensor parallel, only one rank adds the experts' biases."""
    model, batch = tiny_mixture("gpt_oss", num_hidden_layers=2), ragged((40, 3))
    assert_tiled_parity(model, Layout(data=2, expert=2, tensor=tensor, zero=3, recompute=0.5), batch)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "model, options",
    [
        (lambda: tiny_mixture("qwen3_moe", torch.float32, output_router_logits=True), {}),
        (lambda: tiny_mixture("qwen3_moe", torch.float32), {"lora": {"rank": 2}, "quantize": "nf4"}),
        (lambda: tiny("llama"), {"lora": {"rank": 2}, "quantize": "nf4"}),
    ],
    ids=["balancing", "quantized experts", "qlora"],
)
def test_like_the_engine_without_tiles(model, options):
    layouts = Layout(recompute=0.5, tile_tokens=TILE), Layout(tile_tokens=0)
    assert_same(*(measure_engine(model(), layout, ragged(), **options) for layout in layouts), 1e-5)


def test_a_module_that_tiles_would_change_stays_whole(monkeypatch, no_probe_cache):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x.cumsum(1)))
    model, batch = tiny("llama", torch.float64, num_hidden_layers=1), ragged()
    measured = measure_engine(model, Layout(tile_tokens=TILE), batch, precision="fp64")
    assert_same(measured, measure_reference(model, batch), 1e-10)
    assert "Tiles would change the numbers of LlamaMLP, which" in " ".join(measured.warnings)


def test_one_probe_serves_all_sizes_of_tile():
    model = tiny("llama")
    plan = default_plan(model, Layout(recompute=0), "cpu")
    off, small, large = (cache_key(model, plan, Layout(tile_tokens=size), None) for size in (0, 16, 4096))
    assert off != small == large


def test_backward_draws_the_masks_of_forward():
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Dropout(0.5)).double()
    tile_modules([module], 5, torch.float64)
    hidden = torch.randn(2, 23, 4, dtype=torch.float64, requires_grad=True)
    output = module(hidden)
    state = torch.manual_seed(1).get_state()
    found = torch.autograd.grad(output.sum(), [hidden, module[0].weight])
    expected = torch.autograd.grad((module[0](hidden) * (output != 0) * 2).sum(), [hidden, module[0].weight])
    torch.testing.assert_close(found, expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_weights_gradients_add_up_in_fp32():
    layer = nn.Linear(1, 1, bias=False).bfloat16()
    tile_modules([layer], 1, torch.float32)
    layer(torch.ones(512, 1, dtype=torch.bfloat16)).sum().backward()
    assert layer.weight.grad.item() == 512  # bf16 stops counting at 256


def test_recompute_runs_each_tile_of_the_mlp_only_twice_and_score_once():
    model, batch, tokens = tiny("llama", num_hidden_layers=1), ragged((40,)), []
    engine = plait.Engine(model, layout=Layout(recompute=1, tile_tokens=TILE), optimizer=sgd)
    mlp = engine._model.blocks[0].mlp
    mlp.act_fn.register_forward_hook(lambda _, args, output: tokens.append(output.shape[1]))
    scored = engine.score(batch, lambda out, rows: out.logprobs)
    torch.testing.assert_close(scored, reference_output(model, batch).logprobs)
    assert tokens == [13, 13, 14]
    engine.step(batch)
    assert tokens == [13, 13, 14] * 3


def test_a_recomputed_block_holds_few_hidden_states():
    """The block has Llama-8B's proportions. What grows with the row is counted, in hidden states."""
    sizes = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 16, "num_key_value_heads": 4}
    model = tiny("mistral", num_hidden_layers=1, max_position_embeddings=1280, sliding_window=None, **sizes)

    def peak(engine, length):
        batch = ragged((length,))
        batch["labels"][:, :-8] = -100  # the head has chunks of its own
        with LiveBytes() as live:
            live.peak = 0
            engine.step(batch)
        return live.peak

    def hidden_states(tile):
        engine = plait.Engine(model, layout=Layout(recompute=1, tile_tokens=tile), optimizer=sgd)
        return (peak(engine, 1280) - peak(engine, 640)) / (640 * 64 * 4)

    assert hidden_states(160) < 9.5 and hidden_states(0) > 28
