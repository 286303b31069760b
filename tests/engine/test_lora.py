"""LoRA gives peft's gradients, and adapters that unmodified peft loads."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import plait
from examples.fused_tensor_parallel import edit as fused_plan
from plait import Layout
from plait.config.lora import Lora
from plait.models.adapters import Adapters
from plait.models.structure import get_tensor
from plait.parallel.sharding import to_local
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.marks import layout_id, sweep_except
from tests.support.models import FAMILIES, tiny
from tests.support.parity import (
    adamw,
    assert_bit_equal,
    assert_parity,
    assert_replicas_are_bit_equal,
    assert_same,
    measure_engine,
    on_ranks,
)
from tests.support.runs import command

LAYOUTS = {
    "zero": [Layout(data=2, zero=zero, recompute=zero % 2, micro_batch_tokens=32) for zero in range(4)],
    "tensor": [Layout(tensor=4), Layout(data=2, tensor=2, zero=3, sequence_parallel=True, recompute=1)],
    "pipeline": [
        Layout(pipeline=2, pipeline_schedule=schedule, micro_batch_tokens=32)
        for schedule in ("interleaved", "zero-bubble")
    ],
    "2d": [Layout(tensor=4, tensor_mode="2d")],
    "2.5d": [Layout(tensor=8, tensor_mode="2.5d", tensor_depth=2)],
    "3d": [Layout(tensor=8, tensor_mode="3d", recompute=1)],
    "all": [Layout(data=2, tensor=2, pipeline=2, zero=3, recompute=1, micro_batch_tokens=32)],
}


def assert_like_peft(model, layouts, folder, plan=None, **settings):
    expected = measure_peft(make_peft_model(copy.deepcopy(model), folder, **settings), ragged())
    assert_parity(model, layouts, ragged(), expected=expected, lora={"adapter": folder}, plan=plan)


@pytest.mark.slow
@pytest.mark.parametrize("family", sweep_except(["gpt2", "llama"], "llama"))
@pytest.mark.parametrize("axis", sweep_except(LAYOUTS, "tensor"))
def test_gradients(axis, family, tmp_path):
    assert_like_peft(tiny(family, torch.float64), LAYOUTS[axis], tmp_path)


@pytest.mark.parametrize("family", sweep_except(FAMILIES, "gpt2"))
def test_every_family_under_tensor_parallel(family, tmp_path):
    assert_like_peft(tiny(family, torch.float64), [Layout(tensor=2)], tmp_path)


@pytest.mark.parametrize(
    "layout", sweep_except([Layout(tensor=2), *LAYOUTS["2d"], *LAYOUTS["3d"]], Layout(tensor=2)), ids=layout_id
)
def test_more_ranks_than_heads(layout, tmp_path):
    assert_like_peft(tiny("gpt2", torch.float64, n_head=1), [layout], tmp_path)


@pytest.mark.slow
def test_fused_layers(tmp_path):
    assert_like_peft(tiny("gpt_neo", torch.float64), [Layout(tensor=2)], tmp_path, plan=fused_plan)


def test_a_first_stage_with_nothing_to_train_and_a_last_with_whole_modules(tmp_path):
    settings = {"layers_to_transform": [2], "target_modules": ["q_proj", "down_proj"], "use_rslora": True}
    settings |= {"modules_to_save": ["lm_head"], "rank_pattern": {"q_proj": 2}}
    layout = Layout(data=2, pipeline=2, zero=3, recompute=1, micro_batch_tokens=32)
    assert_like_peft(tiny("mistral", torch.float64), [layout], tmp_path, **settings)


def test_layers_after_the_blocks_go_with_the_last_stage(tmp_path):
    model = tiny("opt", torch.float64, ffn_dim=38, word_embed_proj_dim=12, dropout=0.0)
    assert_like_peft(model, [Layout(pipeline=2)], tmp_path)


def test_fresh_adapters_are_the_same_on_every_layout_and_their_replicas_stay_equal():
    model = tiny("llama")

    def weights(layout):
        engine = plait.Engine(model, layout=layout, optimizer=adamw, lora={"dropout": 0.3}, device="cpu")
        fresh = engine.full_state_dict()
        for seed in range(3):
            engine.step(ragged(seed=seed))
        return fresh, assert_replicas_are_bit_equal(engine)

    alone, _ = weights(Layout())
    split, replicas = on_ranks(2, weights, Layout(tensor=2, sequence_parallel=True))
    assert_bit_equal(split, alone)
    assert replicas == 3 * 7
    down, up = (alone[f"model.layers.1.mlp.up_proj.lora_{own}.weight"] for own in "AB")
    assert (down.shape, bool(down.all()), bool(up.any())) == ((8, 24), True, False)


@pytest.mark.slow
def test_recompute_replays_the_adapters_dropout(tmp_path):
    model = tiny("gpt2")
    make_peft_model(copy.deepcopy(model), tmp_path)

    def measure(share, rate):
        layout, lora = Layout(tensor=2, recompute=share), {"adapter": tmp_path, "dropout": rate}
        return measure_engine(model, layout, ragged(), lora=lora, device="cpu")

    again, kept, without = on_ranks(2, lambda: [measure(1, 0.3), measure(0, 0.3), measure(0, 0)])
    assert_same(again, kept, 1e-6)
    assert kept.loss != without.loss


@pytest.mark.parametrize("zero", [1, 3])
def test_frozen_weights_have_no_master_gradient_or_state(zero):
    model = tiny("llama")

    def inspect():
        layout = Layout(data=2, zero=zero)
        engine = plait.Engine(model, layout=layout, optimizer=adamw, lora={}, precision="bf16", device="cpu")
        losses = [engine.step(ragged()).loss for _ in range(3)]
        held = {name: get_tensor(engine._model.root, entry.path) for name, entry in engine._model.table.items()}
        frozen = [to_local(held[name]) for name, _ in model.named_parameters()]
        names = engine.optimizer.param_groups[0]["param_names"]
        return losses, {each.dtype for each in frozen}, sum(map(torch.numel, frozen)), names

    losses, dtypes, numbers, names = on_ranks(2, inspect)
    assert losses[2] < losses[0]
    assert dtypes == {torch.bfloat16}
    assert numbers / sum(map(torch.numel, model.parameters())) == pytest.approx(1 if zero == 1 else 0.5, abs=0.01)
    assert len(names) == 3 * 7 * 2 and all(".lora_" in name for name in names)


def test_without_adapters_the_model_is_its_base(tmp_path):
    model = tiny("gpt2")
    make_peft_model(copy.deepcopy(model), tmp_path)
    engine = plait.Engine(model, lora={"adapter": tmp_path}, device="cpu")
    before = engine.evaluate(ragged()).loss
    with engine.without_adapters():
        assert engine.evaluate(ragged()).loss == plait.Engine(model, device="cpu").evaluate(ragged()).loss != before
    assert engine.evaluate(ragged()).loss == before


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("gpt2", {"rank": 2, "alpha": 7, "targets": ["c_attn", "h.1.mlp.*"], "train_also": ["lm_head", "ln_f"]}),
        ("mixtral", {"train_also": "layers.0.self_attn"}),
    ],
)
def test_exports_give_the_live_logits(family, lora, tmp_path):
    tiny(family, intermediate_size=40).save_pretrained(base := tmp_path / "base")
    batch = {"input_ids": ragged((9, 9))["input_ids"]}

    def train():
        engine = plait.Engine(base, layout=Layout(tensor=2), optimizer=adamw, lora=lora, device="cpu")
        for _ in range(2):
            engine.step(batch)
        engine.export(tmp_path / "adapter")
        engine.export(tmp_path / "merged", merge=True)
        engine.save(tmp_path / "saved")
        return engine.score(batch, lambda out, rows: out.logits)

    live = on_ranks(2, train)
    assert command("export", tmp_path / "saved", tmp_path / "adapter again").exit_code == 0
    assert command("export", tmp_path / "saved", tmp_path / "merged again", "--merge").exit_code == 0
    for name, file in (("adapter", "adapter_model.safetensors"), ("merged", "model.safetensors")):
        assert_bit_equal(load_file(tmp_path / name / file), load_file(tmp_path / f"{name} again" / file))
    loaded = [
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ]
    for model in loaded:
        torch.testing.assert_close(model(**batch).logits, live, rtol=0, atol=1e-4)
    continued = plait.Engine(base, lora=lora | {"adapter": tmp_path / "adapter"}, device="cpu")
    torch.testing.assert_close(continued.score(batch, lambda out, rows: out.logits), live, rtol=0, atol=1e-4)


def test_a_checkpoint_leaves_the_base_in_its_files_and_a_merge_doesnt_round_it(tmp_path):
    (model := tiny("llama")).save_pretrained(base := tmp_path / "base")

    def build():
        lora = {"targets": "q_proj"}
        return plait.Engine(base, optimizer=adamw, lora=lora, precision="bf16", device="cpu")

    engine, resumed = build(), build()
    engine.step(ragged())
    engine.save(tmp_path / "saved")
    resumed.load(tmp_path / "saved")
    assert engine.step(ragged()) == resumed.step(ragged())
    assert all(".lora_" in name for name in torch.load(tmp_path / "saved/state.pt")["weights"])

    engine.export(tmp_path / "merged", merge=True)
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert [name for name in merged if not torch.equal(merged[name], model.state_dict()[name])] == [
        f"model.layers.{block}.self_attn.q_proj.weight" for block in range(3)
    ]
    with pytest.raises(plait.Refusal, match="holds a whole model"):
        engine.export(base)
    base.rename(tmp_path / "moved")
    assert "Put it back" in command("export", tmp_path / "saved", tmp_path / "late", "--merge").stderr


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({"targets": ["c_attn", "q_proj"]}, r"'q_proj', which matches no linear layer.*c_attn, c_proj, c_fc"),
        ({"targets": ["k_proj", "q_proj"], "as_peft": True}, r"'k_proj', which matches no linear layer"),
        ({"targets": "lm_head"}, r"model\.lora\.train_also"),
        ({"train_also": "norm"}, r"'norm', which matches no module"),
        ({"r": 4}, r"Did you mean model\.lora\.rank"),
        ({"rank": 0}, r"a whole number from 1"),
        ({"targets": []}, r"it takes all-linear"),
        ({"adapter": "/"}, r"has no adapter_config\.json"),
    ],
)
def test_refusals(lora, message):
    with pytest.raises(plait.Refusal, match=message):
        plait.Engine(tiny(), lora=lora, device="cpu")


def test_a_missing_target_can_be_skipped(caplog):
    adapters = Adapters.of(Lora(targets=("c_attn", "q_proj"), as_peft=True), tiny())
    assert adapters.config.target_modules == {"c_attn"}
    assert "has q_proj, which no layer" in caplog.text


@pytest.mark.parametrize(("kind", "stacks"), [("qwen2_moe", 2), ("qwen3_5_moe_text", 0)])
def test_as_peft_reaches_routed_experts_only_where_peft_does(kind, stacks):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    targets = ("gate_proj", "up_proj", "down_proj")
    assert len(Adapters.of(Lora(targets=targets), model).stacks) == 2
    assert len(Adapters.of(Lora(targets=targets, as_peft=True), model).stacks) == stacks


def test_an_adapter_that_doesnt_fit_is_refused(tmp_path):
    make_peft_model(tiny("llama"), tmp_path / "plain")
    make_peft_model(tiny("llama"), tmp_path / "biased", lora_bias=True)
    make_peft_model(tiny("llama"), tmp_path / "pissa", init_lora_weights="pissa")
    for model, lora, message in [
        (tiny("llama", intermediate_size=40), {"adapter": tmp_path / "plain"}, r"doesn't fit this model in .*mlp"),
        (tiny("gpt2"), {"adapter": tmp_path / "plain"}, "can't be continued on this model"),
        (tiny("llama"), {"adapter": tmp_path / "plain", "rank": 4}, r"model\.lora\.rank isn't that of"),
        (tiny("llama"), {"adapter": tmp_path / "biased"}, "doesn't fit this model in .*bias"),
        (tiny("llama"), {"adapter": tmp_path / "pissa"}, "plain LoRA"),
    ]:
        with pytest.raises(plait.Refusal, match=message):
            plait.Engine(model, lora=lora, device="cpu")
    with pytest.raises(plait.Refusal, match=r"holds an adapter.*model\.lora\.adapter="):
        plait.Engine(tmp_path / "plain", device="cpu")


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mamba", {"state_size": 4}),
        ("qwen2_moe", {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}),
    ],
)
def test_the_default_targets_are_those_that_peft_can_load(family, sizes, tmp_path):
    model, batch = tiny(family, **sizes), {"input_ids": ragged((9,))["input_ids"]}
    engine = plait.Engine(model, optimizer=adamw, lora={}, device="cpu")
    engine.step(batch)
    engine.export(tmp_path)
    live = engine.score(batch, lambda out, rows: out.logits)
    assert not torch.allclose(model(**batch).logits, live, atol=1e-2)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(model, tmp_path)(**batch).logits, live, rtol=0, atol=1e-4)
