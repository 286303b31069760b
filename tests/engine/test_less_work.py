"""The work that a step leaves out, as counted FLOPs and saved bytes, and that the numbers stay what they were."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import plait
from plait import Layout, fast_paths
from plait.fast_paths import FastPath
from plait.kernels.pointwise import as_rms_norm, fuse_silu_gate
from plait.models.lora_layers import LoraAdapter
from plait.parallel import parallelize
from plait.parallel.linear import fuse_adapters, packed_weights
from plait.resolve.probe import last_layer
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import grouped, ragged
from tests.support.models import tiny, tiny_config
from tests.support.parity import assert_same, measure_engine, measure_reference, on_ranks, sgd

HIDDEN, WIDE = 24, 5500
"""An MLP of this width makes the last layer large enough to skip prompts, and the blocks to be fused."""
LAST_LAYER = FastPath.LAST_LAYER_AT_TARGETS
ONE_ROW, TOKENS, TARGETS = ragged((30,)), 30, 20


def wide(family="llama", **changes):
    width = {"n_inner" if family == "gpt2" else "intermediate_size": WIDE}
    return tiny(family, torch.float64, **{"num_hidden_layers": 2} | width | changes)


def engine_of(model, layout=None, **options):
    return plait.Engine(model, layout=layout or Layout(), optimizer=sgd, precision="fp64", device="cpu", **options)


def multiply_adds(engine, batch=ONE_ROW, loss=None):
    def addmm(total, left, right, **options):
        return 2 * left[0] * left[1] * right[1]

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: addmm}) as counter:
        engine.step(batch, loss)
    return counter.get_total_flops() // 2


def without_eager_kernels():
    return patch.object(parallelize, "use_eager_kernels", lambda model, config: None)


def measure_skipping(model, layout, batch, **options):
    with fast_paths.recording() as record:
        measured = measure_engine(model, layout, batch, **{"precision": "fp64", "device": "cpu"} | options)
    assert LAST_LAYER in record.ran
    return measured


def test_the_last_layer_computes_only_keys_and_values_for_prompts():
    engine = engine_of(wide())
    with fast_paths.disabled(LAST_LAYER):
        whole = multiply_adds(engine)
    assert whole - multiply_adds(engine) == 3 * (TOKENS - TARGETS) * HIDDEN * (3 * WIDE + 2 * HIDDEN)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", Layout(recompute=1, share_prefixes=True)),
        ("gpt2", Layout()),
        pytest.param("llama", Layout(tensor=2, sequence_parallel=True, recompute=1), marks=pytest.mark.slow),
        pytest.param("llama", Layout(pipeline=2, pipeline_schedule="zero-bubble"), marks=pytest.mark.slow),
        pytest.param("mistral", Layout(data=2, zero=3, tile_tokens=16), marks=pytest.mark.sweep),
        *(pytest.param(own, Layout(tensor=2), marks=pytest.mark.sweep) for own in ("gpt_neox", "phi3", "qwen3")),
    ],
)
def test_skipping_prompts_changes_no_gradient(family, layout):
    model = wide(family)
    batch = grouped(((12, (2, 1, 3)), (9, (4,)))) if layout.share_prefixes else ragged()
    measured = on_ranks(layout.ranks, measure_skipping, model, layout, batch)
    assert_same(measured, measure_reference(model, batch), 1e-10)


def test_a_loss_of_the_users_sees_every_tokens_hidden_state():
    def loss(out, rows):
        return plait.Loss(out.hidden.sin().sum(), count=1)

    model = wide()
    measured = measure_engine(model, Layout(), ONE_ROW, loss, precision="fp64", device="cpu")
    assert_same(measured, measure_reference(model, ONE_ROW, loss), 1e-10)


def test_the_probe_rejects_a_layer_that_later_tokens_read(monkeypatch):
    monkeypatch.setattr(last_layer, "_unread_in_prompts", lambda runner, linears: frozenset(["self_attn.v_proj"]))
    engine = engine_of(wide(rms_norm_eps=3e-6))  # no other test has left this model in the probe's cache
    with fast_paths.recording() as record:
        engine.step(ONE_ROW)
    assert LAST_LAYER not in record.ran


@pytest.mark.parametrize("shared", ["mlp", "layer"])
def test_a_module_that_an_earlier_layer_shares_runs_on_all_tokens(shared):
    model = wide()
    layers = model.model.layers
    if shared == "mlp":
        layers[1].mlp = layers[0].mlp
    else:
        layers[1] = layers[0]
    measured = measure_engine(model, Layout(), ONE_ROW, precision="fp64", device="cpu")
    assert_same(measured, measure_reference(model, ONE_ROW), 1e-10)


class WithoutMixing(torch.nn.Module):
    def __init__(self, attention):
        super().__init__()
        for name, child in attention.named_children():
            self.add_module(name, child)

    def forward(self, hidden_states, **kwargs):
        return self.o_proj(self.v_proj(hidden_states).repeat(1, 1, 3)), None


def test_a_replaced_layer_does_not_stand_for_the_last():
    model = wide(num_hidden_layers=3)
    options = {"plan": lambda plan: plan["model.layers.1.self_attn"].replace(WithoutMixing), "device": "cpu"}
    measured = measure_engine(model, Layout(), ONE_ROW, precision="fp64", **options)
    model.model.layers[1].self_attn = WithoutMixing(model.model.layers[1].self_attn)
    assert_same(measured, measure_reference(model, ONE_ROW), 1e-10)


def test_a_hook_gets_the_gradient_of_the_gate():
    def halve_gradient(module, args, output):
        output.register_hook(lambda grad: grad / 2)

    model = wide()
    model.model.layers[0].mlp.act_fn.register_forward_hook(halve_gradient)
    measured = measure_engine(model, Layout(), ONE_ROW, precision="fp64", device="cpu")
    assert_same(measured, measure_reference(model, ONE_ROW), 1e-10)


@pytest.mark.parametrize("hooked", ["", "lora_A", "lora_B"])
def test_fusing_adapters_changes_nothing_for_a_hook(hooked):
    def double(module, args, output):
        return 2 * output

    layer = torch.nn.Linear(5, 7).requires_grad_(False)
    if not hooked:
        layer.register_forward_hook(double)
    LoraAdapter(layer, 2, 1.5, 0.0)
    for matrix in (layer.lora_A, layer.lora_B):
        matrix.to_empty(device="cpu").reset_parameters()
    if hooked:
        layer.get_submodule(hooked).register_forward_hook(double)
    expected = layer(input := torch.randn(3, 5))
    fuse_adapters([layer])
    torch.testing.assert_close(layer(input), expected)


@pytest.mark.slow
@pytest.mark.usefixtures("pooled_ranks")
def test_the_checks_tiny_hybrid_ends_in_the_kind_of_layer_that_skips_prompts(tmp_path):
    sizes = {"num_hidden_layers": 6, "intermediate_size": WIDE, "block_auto_adjust_ff_dim": False}
    tiny_config("lfm2", layer_types=["conv", "full_attention"] * 3, **sizes).save_pretrained(tmp_path)
    lora = {"rank": 2, "targets": ["model.layers.2.feed_forward.w1"]}  # so it needs this layer of the other kind
    verdict = plait.check(str(tmp_path), layout=Layout(data=1), lora=lora)
    assert verdict and "4 of its 6 blocks" in str(verdict), verdict


@pytest.mark.parametrize("lora", [None, {"rank": 3, "dropout": 0.3}])
def test_dropout_draws_the_same_masks(lora):
    model, weights = wide("gpt2", resid_pdrop=0.3), []
    for context in (nullcontext(), without_eager_kernels()):
        with context:
            engine = engine_of(model, lora=lora)
        for _ in range(2):  # B begins at zero
            engine.step(ONE_ROW)
        weights.append(engine.full_state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=1e-10)


@pytest.mark.parametrize("layout", [Layout(), pytest.param(Layout(tensor=2, recompute=1), marks=pytest.mark.slow)])
def test_adapters_get_pefts_gradients(layout, tmp_path):
    expected = measure_peft(make_peft_model(wide(), tmp_path), ragged())
    model, lora = wide(), {"adapter": str(tmp_path)}
    measured = on_ranks(layout.ranks, lambda: measure_skipping(model, layout, ragged(), lora=lora))
    assert_same(measured, expected, 1e-10)


@pytest.mark.slow
def test_adapters_on_quantized_weights_get_the_hooks_gradients(tmp_path):
    make_peft_model(wide(), tmp_path)
    options = {"lora": {"adapter": str(tmp_path)}, "quantize": "nf4", "precision": "fp32", "device": "cpu"}
    with without_eager_kernels():
        expected = measure_engine(wide().float(), Layout(), ONE_ROW, **options)
    assert_same(measure_skipping(wide().float(), Layout(recompute=1), ONE_ROW, **options), expected, 1e-5)


def test_generation_on_packed_weights_adds_the_adapters_term():
    layer = torch.nn.Linear(256, 256).requires_grad_(False)
    LoraAdapter(layer, 2, 1.5, 0.0)
    for matrix in (layer.lora_A, layer.lora_B):
        matrix.to_empty(device="cpu").reset_parameters()
    expected = layer(input := torch.randn(3, 256))
    fuse_adapters([layer])
    with torch.no_grad(), packed_weights([layer]):
        torch.testing.assert_close(layer(input), expected)


def test_recompute_under_lora_leaves_out_each_blocks_last_product():
    def count():
        return multiply_adds(engine_of(wide(), Layout(recompute=1), lora={"rank": 2}))

    with without_eager_kernels():
        stock = count()
    in_norms = 3 * TOKENS * HIDDEN  # a fused norm's backward has a product with its weight
    with fast_paths.disabled(LAST_LAYER):
        assert stock - count() == 2 * TOKENS * WIDE * HIDDEN - in_norms


@pytest.mark.parametrize(
    ("layout", "lora"),
    [
        pytest.param(Layout(data=2, zero=3, recompute=1), {"rank": 3}, marks=pytest.mark.slow),
        pytest.param(Layout(data=1, tensor=2), None, marks=pytest.mark.sweep),
    ],
)
@pytest.mark.usefixtures("pooled_ranks")
def test_the_check_runs_the_full_models_paths(layout, lora, tmp_path):
    tiny_config("qwen3", intermediate_size=WIDE).save_pretrained(tmp_path)
    verdict = plait.check(str(tmp_path), layout=layout, lora=lora, on_device=True)
    assert verdict, verdict
    assert verdict.fast_paths["fused_pointwise"]["on"] and verdict.fast_paths["last_layer_at_targets"]["on"]


def flops_of_all_ranks(model, layout):
    total = torch.tensor(multiply_adds(engine_of(model, layout)))
    if layout.ranks > 1:
        torch.distributed.all_reduce(total)
    return int(total)


@pytest.mark.parametrize(
    "layout",
    [
        Layout(recompute=1),
        pytest.param(Layout(pipeline=2, recompute=1), marks=pytest.mark.slow),
        pytest.param(Layout(data=2, zero=3, recompute=1), marks=pytest.mark.sweep),
    ],
)
def test_layers_below_the_first_trained_weight_run_once(layout):
    counts = []
    for layers in (2, 3):
        model = tiny("llama", torch.float64, num_hidden_layers=layers).requires_grad_(False)
        model.model.layers[-1].requires_grad_(True)
        counts.append(on_ranks(layout.ranks, flops_of_all_ranks, model, layout))
    weights = sum(own.numel() for own in model.model.layers[0].parameters() if own.ndim == 2)
    assert TOKENS * weights <= counts[1] - counts[0] < 1.5 * TOKENS * weights  # a dummy micro-batch adds a few tokens


def test_a_block_saves_neither_normalised_values_nor_the_gate():
    def saved_values():
        engine, saved = engine_of(wide()), {}

        def keep(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), fast_paths.disabled(LAST_LAYER):
            engine.step(ONE_ROW)
        return sum(storage.nbytes() for storage in saved.values()) // 8

    with without_eager_kernels():
        stock = saved_values()
    assert stock - saved_values() == 2 * TOKENS * (2 * HIDDEN + WIDE)


@pytest.mark.parametrize(("kind", "is_fused"), [(LlamaRMSNorm, True), (Gemma2RMSNorm, True), (CohereLayerNorm, False)])
def test_only_norms_that_give_the_same_numbers_are_fused(kind, is_fused):
    with torch.device("meta"):
        assert (as_rms_norm(kind(7, eps=1e-5)) is not None) == is_fused


@pytest.mark.parametrize(
    "use",
    [
        lambda gate, other: gate * other,
        lambda gate, other: other * gate + gate,
        lambda gate, other: 2 * gate * other[0],
        lambda gate, other: gate * other[0],
        lambda gate, other: gate.clamp_(max=0.1) * other,
    ],
)
def test_a_gate_is_a_plain_tensor_to_any_code(use):
    fuse_silu_gate(fused := torch.nn.SiLU())
    input, other = inputs = [torch.randn(3, 5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    outputs = [use(silu(input), other) for silu in (fused, torch.nn.SiLU())]
    assert type(outputs[0]) is torch.Tensor
    torch.testing.assert_close(*([own, *torch.autograd.grad(own.sin().sum(), inputs)] for own in outputs))
