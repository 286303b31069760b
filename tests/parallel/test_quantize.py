"""QLoRA: the quantized values are stock bitsandbytes' on any layout, and no dequantized weight is kept."""

import copy
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import plait
from plait import Layout
from plait.config import extras
from plait.config.lora import Lora
from plait.config.quantization import QuantType
from plait.config.recipe import ModelSection
from plait.kernels import experts, quantized
from plait.resolve.model import ModelSpec, open_model
from tests.support.adapters import make_peft_model, plait_name
from tests.support.batches import ragged
from tests.support.bnb import round_blocks, rounded
from tests.support.models import tiny
from tests.support.parity import (
    TOLERANCES,
    GradientsAsWeights,
    Measured,
    assert_all_is_sharded,
    assert_same,
    logged_warnings,
    measure_engine,
    measure_reference,
    on_ranks,
    sgd,
)

BATCH = ragged((13, 4, 9, 11), seed=1)
WIDE = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 192}
"""Rows of whole blocks, as published models have. Two or three tensor ranks cut through a block."""


def reference_of(model, quantize, folder, **settings):
    """The loss and gradients of stock peft on the rounded model, and that model's weights."""
    base = copy.deepcopy(model)
    names = round_blocks(base, quantize)
    weights = {name: base.get_parameter(name).detach().clone() for name in names}
    targets = ["q_proj", "o_proj"] if model.config.model_type in ("mixtral", "gpt_oss") else "all-linear"
    expected = measure_reference(make_peft_model(base, folder, target_modules=targets, **settings), BATCH)
    expected.gradients = {plait_name(name): gradient for name, gradient in expected.gradients.items()}
    return expected, weights


@pytest.mark.parametrize(
    ("family", "sizes", "quantize", "layout"),
    [
        ("llama", WIDE, "nf4", Layout(tensor=3)),
        ("llama", WIDE, "nf4", Layout(data=2, zero=3, tensor=2, pipeline=2)),
        ("llama", {"intermediate_size": 37}, "int8", Layout(data=2, zero=3, tensor=2, pipeline=2)),
        ("gpt2", {"n_inner": 37}, "nf4", Layout(data=2, zero=3, tensor=2)),
        (
            "gpt_oss",
            {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 4},
            "nf4",
            Layout(data=2, zero=3, tensor=2),
        ),
        ("mixtral", WIDE, "nf4", Layout(data=4, zero=3, expert=2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values_and_gradients_are_those_of_stock_bitsandbytes(family, sizes, quantize, layout, tmp_path):
    model = tiny(family, torch.float64, num_hidden_layers=2, **sizes)
    model.save_pretrained(tmp_path / "model")
    expected, weights = reference_of(model, quantize, tmp_path / "adapter")
    options = {"lora": {"adapter": tmp_path / "adapter"}, "quantize": quantize, "precision": "fp64", "device": "cpu"}

    measured = on_ranks(layout.ranks, lambda: measure_engine(tmp_path / "model", layout, BATCH, **options))
    assert_same(measured, expected, TOLERANCES["fp64"])
    assert_all_is_sharded(measured.warnings)
    torch.testing.assert_close({name: measured.gradients[name] for name in weights}, weights, rtol=0, atol=0)


def test_losses_are_those_of_peft_on_a_model_loaded_in_4_bits(tmp_path):
    model = tiny("llama", torch.bfloat16, **WIDE)
    model.save_pretrained(tmp_path / "model")
    make_peft_model(model.float(), tmp_path / "adapter", target_modules="all-linear")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32, quantization_config=config)
    stock = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).train()
    optimizer = sgd([(name, own) for name, own in stock.named_parameters() if own.requires_grad])
    lora = {"adapter": tmp_path / "adapter"}
    engine = plait.Engine(tmp_path / "model", lora=lora, quantize="nf4", optimizer=sgd, precision="fp32", device="cpu")
    for _ in range(3):
        loss = stock(**BATCH).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert engine.step(BATCH).loss == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(("quantize", "share"), [("nf4", 17 / 64), ("int8", 0.516)])
def test_only_the_codes_are_held_and_saved_for_backward(quantize, share):
    model = tiny("mixtral", torch.bfloat16, num_hidden_layers=1, **WIDE)
    names = round_blocks(copy.deepcopy(model), quantize)
    shapes = {tuple(sorted(model.get_parameter(name).shape)) for name in names}
    engine = plait.Engine(model, lora={"rank": 2}, quantize=quantize, optimizer=sgd, precision="fp32", device="cpu")
    held = [own for name, own in engine._model.root.named_parameters() if name.endswith(("_packed", "_absmax"))]
    assert len(held) == 2 * len(names)
    assert sum(own.nbytes for own in held) <= share * sum(model.get_parameter(name).nbytes for name in names)

    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.add(tuple(sorted(own.shape))) or own, lambda x: x):
        engine.step(BATCH)
    assert saved
    assert not saved & shapes


def test_a_model_that_reads_a_layers_weight_itself_sees_its_values(tmp_path):
    model = tiny("mamba", torch.float64, num_hidden_layers=1, state_size=4)  # it multiplies by dt_proj.weight
    base = copy.deepcopy(model)
    assert any("dt_proj" in name for name in round_blocks(base, "nf4"))
    engine = plait.Engine(model, lora={"targets": ["in_proj"]}, quantize="nf4", precision="fp64", device="cpu")
    assert engine.evaluate(BATCH).loss == pytest.approx(measure_reference(base, BATCH).loss, rel=1e-10)


@pytest.mark.parametrize("quantize", ["nf4", "fp4", "int8"])
@pytest.mark.parametrize("shape", [(130, 128), (3, 70, 24), (131, 37)])
def test_quantizing_in_chunks_gives_the_whole_weights_values(quantize, shape, monkeypatch):
    monkeypatch.setattr(quantized, "_CHUNK", 100)
    monkeypatch.setattr(quantized, "INT8_CHUNK", 400)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    weight[1] = 0
    assert torch.equal(quantized.round_trip(weight, QuantType(quantize)), rounded(weight, quantize))


def test_routers_and_modules_that_train_whole_stay_unquantized():
    lora = {"targets": ["q_proj"], "train_also": ["o_proj"]}
    engine = plait.Engine(tiny("mixtral", num_hidden_layers=1), lora=lora, quantize="nf4", device="cpu")
    leaves = {name.removesuffix(".weight").rpartition(".")[2] for name in engine._source.quantization.weights}
    assert leaves == {"q_proj", "k_proj", "v_proj", "gate_up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "nf4"}, "only adapters can train.*model.lora.rank=8"),
        ({"quantize": "4bit", "lora": {}}, "it takes nf4"),
        (
            {
                "quantize": "nf4",
                "lora": {"targets": ["q_proj"], "train_also": ["up_proj"]},
                "plan": lambda plan: plan["*.mlp"].fuse("gate_proj", "up_proj"),
            },
            "only some are quantized",
        ),
    ],
)
def test_refusals(options, message):
    with pytest.raises(plait.Refusal, match=message):
        plait.Engine(tiny("llama"), device="cpu", **options)


def test_a_missing_extra_is_refused_with_the_remedy(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(plait.Refusal, match=r"pip install 'plait\[quantize\]'"):
        plait.Engine(tiny("llama"), lora={}, quantize="int8", device="cpu")


def test_experts_that_only_their_own_loop_can_run_are_refused(monkeypatch, no_probe_cache):
    monkeypatch.setattr(experts, "run_experts", lambda module, rows, groups: rows)
    with pytest.raises(plait.Refusal, match="Quantized experts need grouped products"):
        plait.Engine(tiny("mixtral", num_hidden_layers=1), lora={"targets": ["q_proj"]}, quantize="nf4", device="cpu")


def test_experts_outside_the_experts_interface_are_said_to_stay_unquantized():
    with logged_warnings() as said:
        model = tiny("llama4_text", num_hidden_layers=1, head_dim=4, intermediate_size_mlp=16, num_local_experts=2)
        open_model(ModelSpec(model, Lora(targets=("q_proj",)), quantize="nf4"), torch.float64)
    assert any("feed_forward.experts and the other experts stay unquantized" in each for each in said)


@pytest.mark.parametrize(("layout", "units"), [(Layout(data=2, zero=2), 1), (Layout(data=2, zero=3), 3)])
def test_small_adapters_share_one_fsdp_unit_unless_the_blocks_are_gathered(layout, units, tmp_path):
    model = tiny("llama", torch.float64, num_hidden_layers=2, **WIDE)
    expected, _ = reference_of(model, "nf4", tmp_path, r=1)
    layout = replace(layout, recompute=0.5, micro_batch_tokens=13)

    def measure():
        options = {"lora": {"adapter": tmp_path}, "quantize": "nf4", "precision": "fp64", "device": "cpu"}
        engine = plait.Engine(model, layout=layout, optimizer=GradientsAsWeights, **options)
        result = engine.step(BATCH)
        return Measured(result.loss, result.grad_norm, engine.full_state_dict()), len(
            engine._model.data_parallel._units
        )

    measured, found = on_ranks(2, measure)
    assert found == units
    assert_same(measured, expected, TOLERANCES["fp64"])


@pytest.mark.parametrize(("given", "meant"), [("NF4", "nf4"), ("none", None), (False, None), (None, None)])
def test_a_recipe_takes_the_format_as_people_type_it(given, meant):
    assert ModelSection(name="any", quantize=given).quantize == meant
