"""A rank loads only its slices, fresh weights follow from the seed, and an export loads in transformers."""

import json
from statistics import mean

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait import Layout
from plait.distributed import memory
from plait.engine.export import writers
from tests.support.batches import ragged
from tests.support.marks import slow_except
from tests.support.models import FAMILIES, save_with_tokenizer, tiny, tiny_config
from tests.support.parity import assert_bit_equal, on_ranks, sgd
from tests.support.runs import PAIRS, metrics_of, small_run

LAYOUTS = [Layout(data=1), Layout(data=2, zero=0), Layout(data=3, zero=3), Layout(data=4, replicas=2, zero=1)]


def weights_of(model, layout=None, **options):
    return plait.Engine(model, layout=layout, device="cpu", **options).full_state_dict()


def reload(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize("family", slow_except(FAMILIES, "gpt2", "gemma2", "mixtral"))
def test_a_trained_folder_exports_to_a_stock_model_with_the_live_logits(family, tmp_path):
    model, batch = tiny(family), ragged((20, 20))
    model.save_pretrained(tmp_path / "stock")

    def train():
        engine = plait.Engine(tmp_path / "stock", layout=Layout(data=3, zero=3), optimizer=sgd, device="cpu")
        loaded = engine.full_state_dict()
        engine.step(batch)
        engine.export(tmp_path / "trained")
        return loaded, engine.full_state_dict(), engine.score(batch, lambda out, rows: out.logits)

    loaded, trained, logits = on_ranks(3, train)
    assert_bit_equal(loaded, model.state_dict())
    exported = reload(tmp_path / "trained")
    assert_bit_equal(exported.state_dict(), trained)
    assert (
        load_file(tmp_path / "trained/model.safetensors").keys()
        == load_file(tmp_path / "stock/model.safetensors").keys()
    )
    exported = AutoModelForCausalLM.from_pretrained(
        tmp_path / "trained", attn_implementation="eager", experts_implementation="eager"
    )
    torch.testing.assert_close(exported(batch["input_ids"]).logits, logits, rtol=0, atol=2e-5)


@pytest.mark.parametrize("per_expert", [True, False])
def test_a_mixture_stored_per_expert_or_fused(per_expert, tmp_path):
    model = tiny("mixtral")
    model.save_pretrained(tmp_path / "stock", save_original_format=per_expert)
    assert any(".experts.2." in key for key in load_file(tmp_path / "stock/model.safetensors")) == per_expert

    def load_and_export():
        engine = plait.Engine(tmp_path / "stock", layout=Layout(data=2, zero=3), device="cpu")
        engine.export(tmp_path / "export")
        return engine.full_state_dict()

    assert_bit_equal(on_ranks(2, load_and_export), model.state_dict())
    assert_bit_equal(reload(tmp_path / "export").state_dict(), model.state_dict())


def test_weights_in_several_files_pickled_or_without_their_prefix(tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path / "several", max_shard_size="20KB")
    model.transformer.save_pretrained(tmp_path / "bare")
    model.config.save_pretrained(tmp_path / "pickled")
    torch.save(model.state_dict(), tmp_path / "pickled/pytorch_model.bin")
    model.config.save_pretrained(tmp_path / "unzipped")
    torch.save(model.state_dict(), tmp_path / "unzipped/pytorch_model.bin", _use_new_zipfile_serialization=False)
    for folder in tmp_path.iterdir():
        assert_bit_equal(weights_of(folder), model.state_dict())


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_fresh_weights_follow_from_the_seed_alone(family, tmp_path):
    tiny_config(family).save_pretrained(tmp_path)
    first, *others = (
        on_ranks(layout.ranks, lambda layout: weights_of(tmp_path, layout, pretrained=False), layout)
        for layout in LAYOUTS
    )
    for other in [*others, weights_of(tmp_path, pretrained=False, precision="bf16")]:
        assert_bit_equal(other, first)
    reseeded = weights_of(tmp_path, pretrained=False, seed=1)
    matrices = [name for name, value in first.items() if value.ndim > 1]
    assert not any(torch.equal(first[name], reseeded[name]) for name in matrices)
    assert len({first[name].sum().item() for name in matrices}) == len(matrices) - (family == "gpt2")


def test_fresh_weights_come_from_the_models_own_initialiser(tmp_path):
    tiny_config("gpt2", n_embd=120, n_layer=8).save_pretrained(tmp_path)
    weights = weights_of(tmp_path, pretrained=False)
    assert weights["transformer.h.3.mlp.c_fc.weight"].std() == pytest.approx(0.02, rel=0.03)
    # Set by the parent module, after its child has drawn the usual 0.02.
    assert weights["transformer.h.3.mlp.c_proj.weight"].std() == pytest.approx(0.02 / 4, rel=0.03)
    assert weights["transformer.ln_f.weight"].eq(1).all()


@pytest.mark.parametrize(
    ("family", "lost", "message"),
    [
        ("qwen3", ".mlp.", r"lack model\.layers\.0\.mlp\.gate_proj\.weight, .* and 5 more, .*pretrained=partly"),
        ("qwen3", "lm_head", r"lack lm_head\.weight"),
        ("mixtral", "experts.2.", r"experts\.\w+ is stored with shape \[2, "),
        ("mixtral", "experts.2.w1", r"experts\.gate_up_proj can't be put together"),
    ],
)
def test_weights_that_lack_a_tensor_are_refused(family, lost, message, tmp_path):
    tiny(family).save_pretrained(tmp_path)
    edit_weights(tmp_path, lambda tensors: [tensors.pop(name) for name in list(tensors) if lost in name])
    with pytest.raises(plait.Refusal, match=message):
        weights_of(tmp_path)


def test_a_classifier_needs_no_stored_head(tmp_path):
    (model := tiny("qwen3")).model.save_pretrained(tmp_path)
    weights = weights_of(tmp_path, num_labels=1)
    assert weights["heads.score.weight"].shape == (1, 24)
    assert torch.equal(weights["model.norm.weight"], model.model.norm.weight)


def test_rows_that_nobody_asked_for_are_not_drawn(tmp_path):
    tiny().save_pretrained(tmp_path)
    tiny_config("gpt2", vocab_size=100).save_pretrained(tmp_path)
    with pytest.raises(plait.Refusal, match=r"stored with shape \[97, 24\].*Correct the config\.json"):
        weights_of(tmp_path)


@pytest.mark.parametrize("hooked", ["model", "head"])
def test_gradient_hooks_are_refused(hooked):
    model, head = tiny(), torch.nn.Linear(24, 1)
    (model.lm_head if hooked == "model" else head).weight.register_hook(torch.zeros_like)
    with pytest.raises(plait.Refusal, match=r"gradient hooks of \S+weight"):
        weights_of(model, heads={"value": head})


def test_a_tensor_that_nothing_fills_is_an_error(tmp_path, monkeypatch):
    tiny_config("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(type(tiny("llama").model), "_init_weights", lambda self, module: None)
    with pytest.raises(plait.Refusal, match=r"model\.embed_tokens\.weight .* gives it no value"):
        weights_of(tmp_path, pretrained=False)


@pytest.mark.parametrize("family", ["gpt2", "gptj"])
def test_the_vocabulary_grows_from_97_to_100(family, tmp_path):
    model = tiny(family)
    model.save_pretrained(tmp_path / "stock")

    def grow(layout):
        engine = plait.Engine(tmp_path / "stock", layout=layout, config={"vocab_size": 100}, device="cpu")
        engine.export(tmp_path / "grown")
        return engine.full_state_dict()

    weights = on_ranks(3, grow, Layout(data=3, zero=3))
    assert_bit_equal(weights, grow(Layout()))
    assert_bit_equal({name: weights[name][: len(old)] for name, old in model.state_dict().items()}, model.state_dict())
    assert weights["lm_head.weight"][97:].ne(0).all()
    assert_bit_equal(reload(tmp_path / "grown").state_dict(), weights)


@pytest.mark.parametrize("lora", [False, True])
def test_added_tokens_grow_gemmas_per_layer_embeddings_too(lora, tmp_path):
    sizes = {"vocab_size_per_layer_input": 301, "hidden_size_per_layer_input": 4, "head_dim": 6, "global_head_dim": 6}
    stock = reload(save_with_tokenizer(tmp_path / "stock", "gemma4_text", **sizes))
    added = [*map(str, range(100, 140)), " mat."]
    settings = small_run(tmp_path / "stock", tmp_path) | {"tokenizer.add_tokens": added, "model.lora": lora}
    run = plait.train(settings | {"train.steps": 1, "data.eval": settings["data.train"]})
    tuned = (peft.AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(run / "model")
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    assert tokenizer.convert_tokens_to_ids(" mat.") > 301
    losses = []
    for pair in PAIRS:
        ids = torch.tensor([*tokenizer(pair["prompt"] + pair["completion"]).input_ids, tokenizer.eos_token_id])
        losses += cross_entropy(tuned(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none")[
            len(tokenizer(pair["prompt"]).input_ids) - 1 :
        ].tolist()
    assert mean(losses) == pytest.approx(metrics_of(run)[-1]["eval_loss"], rel=1e-5)
    if not lora:
        stock.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        assert [own.shape for own in tuned.parameters()] == [own.shape for own in stock.parameters()]


def test_a_built_model_is_taken_with_rank_0s_values_and_left_as_it_is():
    def run():
        rank = torch.distributed.get_rank()
        model, head = tiny(seed=rank), torch.nn.Linear(24, 1)
        torch.nn.init.constant_(head.weight, 1 + rank)
        engine = plait.Engine(model, layout=Layout(data=2, zero=3), optimizer=sgd, heads={"value": head}, device="cpu")
        weights = engine.full_state_dict()
        engine.step(ragged())
        assert_bit_equal(model.state_dict(), tiny(seed=rank).state_dict())
        return {name: value for name, value in weights.items() if name != "heads.value.bias"}

    assert_bit_equal(on_ranks(2, run), tiny(seed=0).state_dict() | {"heads.value.weight": torch.ones(1, 24)})


@pytest.mark.usefixtures("no_probe_cache")  # or the first engine may skip the probe, and not pay for its first use
def test_a_rank_loads_about_its_shard_and_one_tensor(tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 2048, "num_hidden_layers": 24, "vocab_size": 8000}
    with torch.device("meta"):  # drawing so many values would take longer than the test
        model = AutoModelForCausalLM.from_config(tiny_config("llama", **sizes))
    model.to_empty(device="cpu").tie_weights()
    model.save_pretrained(tmp_path / "large")
    whole = 4 * model.num_parameters()

    def growth():
        layout = Layout(data=4, zero=3)
        plait.Engine(tiny("llama"), layout=layout, device="cpu")  # pays for imports and first uses
        before = memory.peak(torch.device("cpu"))
        plait.Engine(tmp_path / "large", layout=layout, device="cpu")
        grown = torch.tensor(memory.peak(torch.device("cpu")) - before)
        torch.distributed.all_reduce(grown, torch.distributed.ReduceOp.MAX)
        return grown.item()

    assert whole / 8 < plait.launch(growth, 4, device="cpu") < 1.2 * (whole / 4 + model.lm_head.weight.nbytes)


def test_a_head_stored_apart_from_its_embedding_stays_apart(tmp_path):
    tiny().save_pretrained(tmp_path / "stock")
    head = torch.randn(97, 24)
    edit_weights(tmp_path / "stock", lambda tensors: tensors.update({"lm_head.weight": head}))
    plait.Engine(tmp_path / "stock", device="cpu").export(tmp_path / "export")
    exported = reload(tmp_path / "export")
    assert not exported.config.tie_word_embeddings
    assert_bit_equal(exported.state_dict(), tiny().state_dict() | {"lm_head.weight": head})


def test_export_keeps_dtype_tokenizer_generation_settings_and_heads(gpt2_folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(gpt2_folder, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = [2, 7]
    model.save_pretrained(tmp_path / "stock")
    AutoTokenizer.from_pretrained(gpt2_folder).save_pretrained(tmp_path / "stock")
    head = torch.nn.Linear(24, 1)
    engine = plait.Engine(tmp_path / "stock", heads={"value": head}, device="cpu")
    assert engine.full_state_dict()["lm_head.weight"].dtype == torch.float32
    for dtype, expected in ((None, torch.bfloat16), ("fp32", torch.float32), (torch.float16, torch.float16)):
        engine.export(tmp_path / "export", dtype=dtype)
        assert reload(tmp_path / "export").dtype == expected
    assert reload(tmp_path / "export").generation_config.eos_token_id == [2, 7]
    assert len(AutoTokenizer.from_pretrained(tmp_path / "export")) == len(AutoTokenizer.from_pretrained(gpt2_folder))
    assert torch.equal(load_file(tmp_path / "export/extras.safetensors")["heads.value.weight"], head.weight)


def test_a_large_export_comes_in_several_files_and_replaces_an_earlier_one(tmp_path, monkeypatch):
    plait.Engine(tiny(seed=1), device="cpu").export(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    monkeypatch.setattr(writers, "_FILE_BYTES", 20_000)
    plait.Engine(tiny(), device="cpu").export(tmp_path)
    assert len(set(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())) > 1
    assert_bit_equal(reload(tmp_path).state_dict(), tiny().state_dict())
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_overrides_that_untie_the_head_or_change_the_eos_reach_the_export(gpt2_folder, tmp_path):
    plait.Engine(gpt2_folder, config={"tie_word_embeddings": False, "eos_token_id": 7}, device="cpu").export(tmp_path)
    exported = reload(tmp_path)
    assert exported.lm_head.weight is not exported.transformer.wte.weight
    assert_bit_equal(exported.state_dict(), reload(gpt2_folder).state_dict())
    assert exported.generation_config.eos_token_id == 7


def test_export_keeps_a_tokenizer_that_is_already_there_and_says_if_it_differs(gpt2_folder, tmp_path, caplog):
    own = AutoTokenizer.from_pretrained(gpt2_folder, pad_token="<mine>")
    own.save_pretrained(tmp_path)
    plait.Engine(gpt2_folder, device="cpu").export(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).pad_token == "<mine>"
    assert "keeps the tokenizer that it had" in caplog.text


def test_export_writes_no_nan_and_no_overflow(tmp_path):
    model = tiny()
    torch.nn.init.constant_(model.transformer.ln_f.bias, 1e6)
    plait.Engine(model, device="cpu").export(tmp_path)
    with pytest.raises(plait.PlaitError, match=r"ln_f\.bias is too large for torch\.float16"):
        plait.Engine(model, device="cpu").export(tmp_path, dtype="fp16")
    torch.nn.init.constant_(model.transformer.ln_f.bias, torch.nan)
    with pytest.raises(plait.PlaitError, match=r"ln_f\.bias holds NaN"):
        plait.Engine(model, device="cpu").export(tmp_path)
    assert load_file(tmp_path / "model.safetensors")["transformer.ln_f.bias"].eq(1e6).all()


def test_export_leaves_another_programs_config_alone(tmp_path):
    (tmp_path / "config.json").write_text('{"theme": "dark"}')
    with pytest.raises(plait.Refusal, match="something other than a model"):
        plait.Engine(tiny(), device="cpu").export(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda file: file.unlink(), {}, "no weights file.*model.pretrained=false"),
        (lambda file: file.write_bytes(file.read_bytes()[:-100]), {}, "model.safetensors is damaged"),
        (lambda file: save_file({"other": torch.ones(1)}, file), {}, "No tensor .* belongs to this model"),
        (lambda file: None, {"config": {"n_embd": 48}}, r"stored with shape \[97, 24\]"),
        (lambda file: None, {"config": {"attn_drop": 0}}, "Did you mean model.config.attn_pdrop"),
        (lambda file: None, {"config": {"n_layer": "two"}}, "model.config=.*n_layer"),
        (lambda file: None, {"freeze": "transformer.wtx.*"}, "matches no parameter.*transformer.wte.weight"),
    ],
)
def test_a_folder_that_cannot_load_is_refused(tmp_path, spoil, options, message):
    tiny().save_pretrained(tmp_path)
    spoil(tmp_path / "model.safetensors")
    with pytest.raises(plait.Refusal, match=message):
        weights_of(tmp_path, **options)
