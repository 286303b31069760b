"""LoRA on a mixture's routed experts and routers is peft's, without the full-size update that peft builds."""

import copy
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import plait
from plait import Layout
from plait.config.lora import Lora
from plait.kernels import experts as kernels
from plait.models.adapters import Adapters
from plait.models.structure import meta_copy
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.marks import sweep_except
from tests.support.mixtures import MIXTURES, tiny_mixture
from tests.support.models import tiny
from tests.support.parity import (
    adamw,
    assert_bit_equal,
    assert_parity,
    assert_replicas_are_bit_equal,
    assert_same,
    logged_warnings,
    measure_engine,
    on_ranks,
    reference_backward,
)
from tests.support.published import load_stock, save_published
from tests.support.runs import command

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ON_CPU = {"precision": "fp64", "device": "cpu"}


def load(folder):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, **eager)
    return model.double()


def adapted_by_peft(model, config):
    with warnings.catch_warnings(action="ignore"):
        model = peft.inject_adapter_in_model(copy.deepcopy(config), meta_copy(model), low_cpu_mem_usage=True)
    return {
        f"{name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}": (layer.r, layer.scaling)
        for name, layer in model.named_modules()
        if isinstance(layer, peft.tuners.lora.LoraLayer)
    }


def adapted_by_plait(model, **lora):
    """What peft adapts with the config that plait would export."""
    return adapted_by_peft(model, Adapters.of(Lora.of(lora), meta_copy(model)).peft_config)


def with_peft_adapter(family, folder, **changes):
    model = tiny_mixture(family, **changes).double()  # some routers are built in fp32
    by_name = {"target_parameters": STACKS} if family in ("gpt_oss", "granitemoe") else {}
    return model, make_peft_model(copy.deepcopy(model), folder, **by_name)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("qwen3_moe", SEVEN),
        ("qwen3_moe", "all-linear"),
        ("glm4_moe", SEVEN),
        ("deepseek_v3", "all-linear"),
        ("deepseek_v3", ["down_proj", "gate"]),
        ("mixtral", "all-linear"),
        ("mixtral", ["w1", "w2", "w3"]),
    ],
)
def test_targets_mean_what_they_mean_to_peft(family, targets):
    model = tiny_mixture(family)
    expected = adapted_by_peft(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets))
    assert any(".experts." in name for name in expected)
    assert adapted_by_plait(model, targets=targets) == expected


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe"])
def test_the_usual_names_reach_experts_that_peft_would_skip(family):
    model = tiny_mixture(family)
    doubled = {"rank_pattern": {"gate_up_proj": 16}, "alpha_pattern": {"gate_up_proj": 32}}
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=SEVEN[:4], target_parameters=STACKS, **doubled)
    assert adapted_by_plait(model, targets=SEVEN) == (expected := adapted_by_peft(model, config))
    assert family == "mixtral" or adapted_by_plait(model) == expected
    by_name = peft.LoraConfig(r=8, lora_alpha=16, target_modules=[], target_parameters=STACKS)
    assert adapted_by_plait(model, targets=STACKS) == adapted_by_peft(model, by_name)


def test_experts_can_be_left_out_or_picked_by_block():
    model = tiny_mixture("deepseek_v3")

    def bare(**lora):
        names = adapted_by_plait(model, **lora)
        return {name.removeprefix("model.layers.") for name in names if ".experts." in name or ".gate." in name}

    assert bare(experts=False) == set()
    assert bare(targets=["layers.2.mlp.experts.down_proj"]) == {"2.mlp.experts.down_proj"}
    assert bare(targets=["layers.2.mlp.experts"]) == {"2.mlp.experts.gate_up_proj", "2.mlp.experts.down_proj"}
    of_one_mlp = {name for name in adapted_by_plait(model) if name.startswith("model.layers.1.mlp.")}
    assert set(adapted_by_plait(model, targets=["layers.1.mlp.*"])) == of_one_mlp  # with its shared experts
    assert bare(train_also=["layers.1.mlp.experts", "layers.2.mlp"]) == {"1.mlp.gate.weight"}


@pytest.mark.parametrize("family", sweep_except(MIXTURES, "qwen3_moe", "gpt_oss"))
def test_gradients_on_one_rank(family, tmp_path):
    model, adapted = with_peft_adapter(family, tmp_path)
    assert_parity(model, [Layout()], ragged(), expected=measure_peft(adapted, ragged()), lora={"adapter": tmp_path})


@pytest.mark.slow
@pytest.mark.parametrize("family", sweep_except(MIXTURES, "qwen3_moe"))
def test_gradients_under_data_expert_tensor_and_pipeline(family, tmp_path):
    model, adapted = with_peft_adapter(family, tmp_path)
    layout = Layout(data=2, expert=2, tensor=2, pipeline=2, zero=3, recompute=1, micro_batch_tokens=24)
    assert_parity(model, [layout], ragged(), expected=measure_peft(adapted, ragged()), lora={"adapter": tmp_path})


@pytest.mark.slow
@pytest.mark.parametrize("family", sweep_except(MIXTURES, "gpt_oss"))
def test_gradients_under_sequence_parallel(family, tmp_path):
    model, adapted = with_peft_adapter(family, tmp_path)
    layout = Layout(tensor=2, sequence_parallel=True)
    assert_parity(model, [layout], ragged(), expected=measure_peft(adapted, ragged()), lora={"adapter": tmp_path})


@pytest.mark.sweep
def test_gradients_with_more_tensor_ranks_than_an_expert_has_features(tmp_path):
    model, adapted = with_peft_adapter("qwen3_moe", tmp_path, moe_intermediate_size=1)
    expected = measure_peft(adapted, ragged())
    assert_parity(model, [Layout(tensor=2)], ragged(), expected=expected, lora={"adapter": tmp_path})


def test_a_step_makes_nothing_of_a_stacks_size_and_adapters_can_be_turned_off(tmp_path):
    model, _ = with_peft_adapter("qwen3_moe", tmp_path)
    engine = plait.Engine(model, optimizer=adamw, lora={"adapter": tmp_path}, **ON_CPU)
    made = set()

    class NoteShapes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            output = func(*args, **kwargs or {})
            if torch.is_tensor(output) and not func.is_view:
                made.add(tuple(sorted(output.shape)))
            return output

    with NoteShapes():
        engine.step(ragged())
    assert (3, 5, 10) in made  # the gradient of down_proj's A
    assert not made & {(5, 20, 24), (5, 10, 24)}
    with engine.without_adapters():
        assert engine.evaluate(ragged()).loss == pytest.approx(reference_backward(model, ragged()), rel=1e-12)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("mixtral", {"dropout": 0.2}),
        pytest.param("gpt_oss", {"targets": STACKS, "train_also": "router"}, marks=pytest.mark.sweep),
        pytest.param("granitemoe", {"targets": SEVEN}, marks=pytest.mark.sweep),
        pytest.param("deepseek_v3", {"train_also": "layers.1.mlp.experts"}, marks=pytest.mark.sweep),
    ],
)
def test_exports_are_pefts_and_a_checkpoint_resumes_at_another_expert_size(family, lora, tmp_path):
    tiny_mixture(family).double().save_pretrained(base := tmp_path / "base")

    def train():
        engine = plait.Engine(base, layout=Layout(data=2, expert=2), optimizer=adamw, lora=lora, **ON_CPU)
        for _ in range(2):
            engine.step(ragged())
        engine.export(tmp_path / "adapter")
        engine.export(tmp_path / "merged", merge=True)
        engine.save(tmp_path / "saved")
        return engine.evaluate(ragged()).loss, engine.full_state_dict()

    loss, weights = on_ranks(2, train)
    assert all(weights[name].flatten(1).any(1).all() for name in weights if "experts.lora_B" in name)
    assert command("export", tmp_path / "saved", tmp_path / "adapter again").exit_code == 0
    assert command("export", tmp_path / "saved", tmp_path / "merged again", "--merge").exit_code == 0
    for name, file in (("adapter", "adapter_model.safetensors"), ("merged", "model.safetensors")):
        assert_bit_equal(load_file(tmp_path / name / file), load_file(tmp_path / f"{name} again" / file))

    stock = peft.PeftModel.from_pretrained(load(base), tmp_path / "adapter")
    assert reference_backward(stock.requires_grad_(), ragged()) == pytest.approx(loss, rel=1e-12)
    stock.merge_and_unload().save_pretrained(tmp_path / "by peft")
    merged, by_peft = (load_file(tmp_path / name / "model.safetensors") for name in ("merged", "by peft"))
    assert merged.keys() == load_file(base / "model.safetensors").keys()
    torch.testing.assert_close(merged, by_peft, rtol=0, atol=1e-12)

    resumed = plait.Engine(base, optimizer=adamw, lora=lora, **ON_CPU)
    resumed.load(tmp_path / "saved")
    assert_bit_equal(resumed.full_state_dict(), weights)
    continued = plait.Engine(base, lora=lora | {"adapter": tmp_path / "adapter"}, **ON_CPU)
    assert continued.evaluate(ragged()).loss == pytest.approx(loss, rel=1e-12)


@pytest.mark.sweep
def test_dropout_is_replayed_by_recompute_and_leaves_replicas_equal(tmp_path):
    model = tiny_mixture("qwen3_moe")
    make_peft_model(copy.deepcopy(model), tmp_path, target_modules=[], target_parameters=STACKS)

    def measure(share, rate):
        layout, lora = Layout(tensor=2, recompute=share), {"adapter": tmp_path, "dropout": rate}
        return measure_engine(model, layout, ragged(), lora=lora, **ON_CPU)

    def replicas():
        lora = {"adapter": tmp_path, "dropout": 0.3}
        engine = plait.Engine(model, layout=Layout(tensor=2), optimizer=adamw, lora=lora, **ON_CPU)
        engine.step(ragged())
        return assert_replicas_are_bit_equal(engine)

    again, kept, without, count = on_ranks(2, lambda: [measure(1, 0.3), measure(0, 0.3), measure(0, 0), replicas()])
    assert_same(again, kept, 1e-12)
    assert (kept.loss != without.loss, count) == (True, 3 * 2)


def test_an_adapter_with_matrices_for_each_expert_is_continued(tmp_path):
    """That is how peft saved one under transformers 4."""
    model, tensors = tiny_mixture("qwen3_moe"), {}
    expected = copy.deepcopy(model)
    for block, layer in enumerate(expected.model.layers):
        stacks = layer.mlp.experts
        weights = dict(zip(SEVEN[4:], [*stacks.gate_up_proj.data.chunk(2, 1), stacks.down_proj.data], strict=True))
        for name, stack in weights.items():
            for expert, weight in enumerate(stack):
                down, up = torch.randn(2, weight.shape[1]).double() / 4, torch.randn(len(weight), 2).double() / 4
                key = f"base_model.model.model.layers.{block}.mlp.experts.{expert}.{name}"
                tensors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
                weight += 1.5 * up @ down
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=SEVEN[4:]).save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    loss = plait.Engine(model, lora={"adapter": tmp_path}, **ON_CPU).evaluate(ragged()).loss
    assert loss == pytest.approx(reference_backward(expected, ragged()), rel=1e-12)


@pytest.mark.slow
def test_an_adapter_of_a_wrappers_text_model_is_read_on_the_wrapper(tmp_path):
    whole = save_published(tmp_path / "whole", "gemma4_moe", torch.float64)
    stock = load_stock(whole)
    text = AutoModelForCausalLM.from_config(stock.config.text_config, experts_implementation="eager").double()
    text.model.load_state_dict(stock.model.language_model.state_dict())
    settings = {"target_modules": ["q_proj"], "rank_pattern": {r"^model\.layers\.0\.experts\.down_proj": 2}}
    adapted = make_peft_model(text, tmp_path, target_parameters=[STACKS[0], "0.experts.down_proj"], **settings)
    engine = plait.Engine(whole, lora={"adapter": tmp_path}, **ON_CPU)
    engine.export(tmp_path / "again")
    again = peft.PeftModel.from_pretrained(stock, tmp_path / "again", is_trainable=True)
    losses = [engine.evaluate(ragged()).loss, reference_backward(again, ragged())]
    assert losses == pytest.approx([reference_backward(adapted, ragged())] * 2, rel=1e-6)


def test_half_of_a_fused_weight_is_refused():
    with pytest.raises(plait.Refusal, match=r"only one of gate_proj and up_proj.*model\.lora\.experts=false"):
        adapted_by_plait(tiny_mixture("deepseek_v3"), targets=["up_proj"])


def test_experts_outside_the_interface_are_never_left_out_silently():
    model = tiny("llama4_text", num_local_experts=2, intermediate_size_mlp=8, head_dim=4)
    with logged_warnings() as said:
        assert adapted_by_plait(model, targets=SEVEN) == adapted_by_plait(model, targets=SEVEN, experts=False)
    assert ["feed_forward.experts can't have adapters" in warning for warning in said] == [True]
    with pytest.raises(plait.Refusal, match=r"experts interface.*model\.lora\.train_also"):
        adapted_by_plait(model, targets=STACKS)


@pytest.mark.usefixtures("no_probe_cache")
def test_the_probe_refuses_adapters_that_grouped_products_get_wrong(monkeypatch):
    grouped_mm = kernels.grouped_mm
    monkeypatch.setattr(kernels, "grouped_mm", lambda x, w, groups: grouped_mm(x, w, groups) * (1 + (7 in w.shape[1:])))
    with pytest.raises(plait.Refusal, match=r"needs grouped products.*loss changes.*model\.lora\.experts=false"):
        plait.Engine(tiny_mixture("qwen3_moe"), lora={"rank": 7, "targets": "down_proj"}, **ON_CPU)
