"""The text model inside a multimodal wrapper trains, and all else comes out as it went in."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import plait
from plait.engine.export.exporter import export_checkpoint
from plait.engine.export.writers import ExportTarget
from plait.models.tiny import perturb, shrink
from plait.training.rl.rewards.classifier import ClassifierInput, RewardClassifier
from tests.support.batches import ragged
from tests.support.models import save_tokenizer, save_with_tokenizer
from tests.support.parity import adamw, assert_bit_equal, measure_row_by_row, on_ranks
from tests.support.published import load_stock, published_model, save_published, stored_tensors
from tests.support.quantized import quantize_fp8
from tests.support.runs import as_arguments, command, metrics_of, small_run

BATCH = ragged((11, 4, 7))
TOWERS = ("visual", "vision_tower", "multi_modal_projector", "mtp")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_published(tmp_path_factory.mktemp(name), name) for name in ("qwen3_5", "mistral3")}


def trained(model, **options):
    engine = plait.Engine(model, optimizer=adamw, precision="fp64", **options)
    engine.step(BATCH)
    return engine


def loss_of(model):
    return measure_row_by_row(model.train().requires_grad_(), BATCH).loss


def untrained(tensors):
    return {key: tensor for key, tensor in tensors.items() if any(part in TOWERS for part in key.split("."))}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_whole(export, source):
    before, after = stored_tensors(source), stored_tensors(export)
    assert {key: own.dtype for key, own in after.items()} == {key: own.dtype for key, own in before.items()}
    assert_bit_equal(untrained(after), untrained(before))
    assert untrained(before) and not torch.equal(after[key := min(before.keys() - untrained(before))], before[key])
    assert config_of(export) == config_of(source)
    assert (export / "preprocessor_config.json").read_bytes() == (source / "preprocessor_config.json").read_bytes()


@pytest.mark.parametrize("name", ["qwen3_5", "mistral3"])
def test_an_export_is_whole_even_once_the_source_is_gone(folders, name, tmp_path):
    engine = trained(shutil.copytree(folders[name], tmp_path / "source"), images=False)
    assert not untrained(engine._model.root.state_dict())
    shutil.rmtree(tmp_path / "source")
    engine.export(tmp_path / "export")
    engine.save(tmp_path / "checkpoint")
    export_checkpoint(tmp_path / "checkpoint", ExportTarget(tmp_path / "later", None))
    assert_whole(tmp_path / "export", folders[name])
    assert_whole(tmp_path / "later", folders[name])

    stock = load_stock(folders[name])
    stock.load_state_dict(engine.full_state_dict())
    assert loss_of(stock) == pytest.approx(engine.evaluate(BATCH).loss, rel=1e-6)


@pytest.mark.parametrize("name", ["qwen3_5", "mistral3"])
def test_an_adapter_works_in_peft_and_merges_into_a_whole_model(folders, name, tmp_path, recwarn):
    engine = trained(folders[name], lora={"rank": 2})
    engine.export(tmp_path / "adapter")
    loss = engine.evaluate(BATCH).loss
    assert loss_of(load_stock(folders[name])) != pytest.approx(loss, rel=1e-4)
    on_stock = peft.PeftModel.from_pretrained(load_stock(folders[name]), tmp_path / "adapter")
    by_name = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float64)
    assert [loss_of(on_stock), loss_of(by_name)] == pytest.approx([loss, loss], rel=1e-6)
    assert not [warning for warning in recwarn if "missing adapter keys" in str(warning.message)]

    engine.export(tmp_path / "merged", merge=True)
    engine.save(tmp_path / "checkpoint")
    export_checkpoint(tmp_path / "checkpoint", ExportTarget(tmp_path / "later", None, merge=True))
    assert_bit_equal(stored_tensors(tmp_path / "later"), stored_tensors(tmp_path / "merged"))
    assert_bit_equal(untrained(stored_tensors(tmp_path / "merged")), untrained(stored_tensors(folders[name])))
    assert stored_tensors(tmp_path / "merged").keys() == stored_tensors(folders[name]).keys()


def save_adapter(model, folder, **settings):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    adapted.save_pretrained(folder)
    return adapted


def test_an_adapter_of_the_text_model_is_read_on_the_wrapper_and_the_reverse(folders, tmp_path):
    text = AutoModelForCausalLM.from_pretrained(folders["qwen3_5"], dtype=torch.float64)
    text.save_pretrained(tmp_path / "text")
    settings = {
        "target_modules": r"model\.layers\.[03]\..*(q_proj|up_proj)",
        "alpha_pattern": {r"^model\.layers\.0\.mlp\.up_proj": 3},
        "modules_to_save": ["model.norm"],
        "trainable_token_indices": {"model.embed_tokens": [5]},
    }
    loss = loss_of(save_adapter(text, tmp_path / "of-text", **settings))
    engine = plait.Engine(folders["qwen3_5"], precision="fp64", lora={"adapter": str(tmp_path / "of-text")})
    engine.export(tmp_path / "of-wrapper")
    on_stock = peft.PeftModel.from_pretrained(load_stock(folders["qwen3_5"]), tmp_path / "of-wrapper")
    back = plait.Engine(tmp_path / "text", precision="fp64", lora={"adapter": str(tmp_path / "of-wrapper")})
    losses = [engine.evaluate(BATCH).loss, loss_of(on_stock), back.evaluate(BATCH).loss]
    assert losses == pytest.approx([loss] * 3, rel=1e-6)


def test_an_adapter_keeps_what_it_has_for_the_tower(folders, tmp_path):
    save_adapter(load_stock(folders["mistral3"]), tmp_path / "given", target_modules=["q_proj"])
    trained(folders["mistral3"], lora={"adapter": str(tmp_path / "given")}).export(tmp_path / "continued")
    given, continued = (untrained(stored_tensors(tmp_path / own)) for own in ("given", "continued"))
    assert given
    assert_bit_equal(continued, given)


def test_a_reward_adapter_of_the_text_model_scores_on_the_wrapper(folders, tmp_path):
    config = AutoConfig.from_pretrained(folders["qwen3_5"]).text_config
    config.num_labels = 1
    text = transformers.Qwen3_5TextForSequenceClassification(config).float()
    text.model.load_state_dict(load_stock(folders["qwen3_5"]).model.language_model.state_dict())
    text.name_or_path = str(folders["qwen3_5"])
    adapted = save_adapter(text, tmp_path, target_modules=["up_proj"], task_type="SEQ_CLS").eval()
    save_tokenizer(tmp_path)
    ids = AutoTokenizer.from_pretrained(tmp_path)("the cat sat", return_tensors="pt").input_ids
    scores = RewardClassifier(str(tmp_path), None, torch.device("cpu"), False)([ClassifierInput("the cat sat", True)])
    assert scores == pytest.approx([adapted(input_ids=ids).logits.item()], rel=1e-4)


@pytest.mark.parametrize("copies", [["lm_head"], ["embed_tokens"], ["lm_head", "embed_tokens"]])
def test_an_adapter_that_has_untied_the_head_stays_untied(copies, tmp_path):
    source = save_published(tmp_path / "source", "gemma4_moe")
    adapted = peft.get_peft_model(
        load_stock(source), peft.LoraConfig(target_modules=r".*language_model.*q_proj", modules_to_save=copies)
    )
    perturb(parameter for parameter in adapted.parameters() if parameter.requires_grad)
    adapted.save_pretrained(tmp_path / "given")
    engine = plait.Engine(source, precision="fp64", lora={"adapter": str(tmp_path / "given")})
    engine.export(tmp_path / "merged", merge=True, dtype="fp64")
    losses = [engine.evaluate(BATCH).loss, loss_of(load_stock(tmp_path / "merged"))]
    assert losses == pytest.approx([loss_of(adapted)] * 2, rel=1e-6)


def test_trained_rows_are_merged_where_only_the_wrappers_config_ties_the_head(folders, tmp_path):
    source = shutil.copytree(folders["mistral3"], tmp_path / "source")
    (source / "config.json").write_text(json.dumps(config_of(source) | {"tie_word_embeddings": True}))
    engine = trained(source, lora={"train_tokens": ["</s>"]})
    engine.export(tmp_path / "export", dtype="fp64")
    assert loss_of(load_stock(tmp_path / "export")) == pytest.approx(engine.evaluate(BATCH).loss, rel=1e-6)


def test_a_setting_of_the_text_model_reaches_the_wrapper_and_one_of_a_tower_is_refused(tmp_path):
    source = save_published(tmp_path / "source", "gemma4_moe")
    trained(source, config={"text_config": {"tie_word_embeddings": False, "eos_token_id": 7}}).export(tmp_path / "own")
    stock = load_stock(tmp_path / "own")
    assert not torch.equal(stock.lm_head.weight, stock.get_input_embeddings().weight)
    assert stock.generation_config.eos_token_id == 7
    for edit in ({"intermediate_size": 8}, {"num_hidden_layers": 2}):
        with pytest.raises(plait.Refusal, match="text doesn't reach"):
            plait.Engine(source, config={"vision_config": edit}, images=False)


def shrunken(model_type):
    with torch.device("meta"):
        whole = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type))
    return shrink(whole).double()


def test_a_router_that_is_a_linear_layer_gets_no_lora():
    engine = trained(shrunken("llama4"), lora={"rank": 2})
    adapted = {name.split(".")[-3] for name in engine.full_state_dict() if "lora_A" in name}
    assert "q_proj" in adapted and "router" not in adapted


@pytest.mark.parametrize("model_type", ["unlimited_ocr", pytest.param("inkling2", marks=pytest.mark.slow)])
def test_an_adapter_whose_keys_peft_would_lose_is_merged(model_type, tmp_path):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers has no such wrapper")
    engine = trained(shrunken(model_type), lora={"rank": 2})
    engine.export(tmp_path)
    stock = AutoModelForImageTextToText.from_pretrained(tmp_path, experts_implementation="eager").double()
    assert loss_of(stock) == pytest.approx(engine.evaluate(BATCH).loss, rel=1e-6)


def test_a_token_that_the_head_lacks_is_no_target():
    engine = plait.Engine(model := shrunken("mllama"))
    assert engine.evaluate({"input_ids": torch.tensor([[model.lm_head.out_features, 3]])}).loss > 0
    with pytest.raises(plait.Refusal, match="can read but not write"):
        engine.evaluate({"input_ids": torch.tensor([[3, model.lm_head.out_features]])})


def test_a_vocabulary_that_runs_on_into_other_modalities_cannot_grow(tmp_path):
    (config := AutoConfig.for_model("gemma3n")).save_pretrained(tmp_path)
    with pytest.raises(plait.Refusal, match="can't grow"):
        plait.Engine(tmp_path, config={"text_config": {"vocab_size": config.text_config.vocab_size + 1}})


def built_and_exported(folder):
    engine = trained(published_model("mistral3"), layout=plait.Layout(data=2, zero=3))
    engine.export(folder)
    return untrained(engine.full_state_dict())


def test_a_built_wrapper_comes_out_whole(tmp_path):
    towers = untrained(published_model("mistral3").state_dict())
    assert_bit_equal(on_ranks(2, built_and_exported, tmp_path), towers)
    assert_bit_equal(untrained(load_stock(tmp_path, torch.float32).state_dict()), towers)


def test_fresh_weights_have_a_tower_and_a_checkpoint_brings_its_own(folders, tmp_path):
    engine = trained(folders["mistral3"], pretrained=False)
    engine.export(tmp_path / "fresh")
    fresh, published = (untrained(load_stock(own).state_dict()) for own in (tmp_path / "fresh", folders["mistral3"]))
    assert not any(torch.equal(fresh[name], published[name]) for name in published)

    trained(folders["mistral3"]).save(tmp_path / "checkpoint")
    engine.load(tmp_path / "checkpoint")
    shutil.rmtree(tmp_path / "checkpoint")
    engine.export(tmp_path / "loaded")
    assert_bit_equal(untrained(load_stock(tmp_path / "loaded").state_dict()), published)


def test_layers_that_the_config_removes_are_not_carried_over(folders, tmp_path):
    trained(folders["mistral3"], config={"text_config": {"num_hidden_layers": 2}}).export(tmp_path)
    kept = {key for key in stored_tensors(folders["mistral3"]) if not key.startswith("language_model.model.layers.2.")}
    assert stored_tensors(tmp_path).keys() == kept


def test_globs_may_have_either_form_and_may_name_a_tower(folders):
    def names(**options):
        found = []
        plait.Engine(folders["qwen3_5"], optimizer=lambda named: adamw(found.extend(named) or found), **options)
        return {name for name, _ in found}

    frozen = ["model.visual", "model.layers.[012]", "model.language_model.layers.3", "model.embed_tokens", "lm_head"]
    assert names(freeze=frozen) == {"model.language_model.norm.weight"}
    layer = "model.language_model.layers.3.self_attn.q_proj"
    lora = {"targets": ["model.layers.*.self_attn.q_proj", "linear_fc1"]}
    assert names(lora=lora) == {f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"}


@pytest.mark.parametrize(("name", "lora"), [("qwen3_5", None), ("qwen3_5", {"rank": 2}), ("mistral3", {"rank": 2})])
def test_a_classifier_scores_alike_in_stock_transformers(folders, name, lora, tmp_path):
    """transformers has a classifier for the one wrapper, and for the other's text model alone."""
    engine = plait.Engine(folders[name], optimizer=adamw, precision="fp64", num_labels=1, lora=lora)
    row = {"input_ids": BATCH["input_ids"][:1]}
    engine.step(row, lambda out, rows: plait.Loss(sum=out.heads["score"].square().sum(), count=1))
    engine.export(tmp_path / "export", dtype="fp32")
    engine.save(tmp_path / "checkpoint")
    export_checkpoint(tmp_path / "checkpoint", ExportTarget(tmp_path / "later", torch.float32))
    assert_bit_equal(stored_tensors(tmp_path / "later"), stored_tensors(tmp_path / "export"))
    stock = RewardClassifier(str(tmp_path / "later"), None, torch.device("cpu"), False)._model
    score = engine.score(row, lambda out, rows: out.heads["score"][:, -1, 0])
    assert stock(**row).logits.item() == pytest.approx(score.item(), rel=1e-4)


def test_a_classifier_on_quantized_weights_is_exported_merged(tmp_path):
    quantize_fp8(source := save_with_tokenizer(tmp_path / "source", "llama"))
    plait.Engine(source, num_labels=1, lora={"rank": 2}).export(tmp_path / "export")
    assert config_of(tmp_path / "export")["architectures"] == ["LlamaForSequenceClassification"]


def test_a_wrapper_that_needs_an_image_trains_its_language_model(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower = sizes | {"intermediate_size": 8, "image_size": 8, "patch_size": 4}
    text = sizes | {"model_type": "opt", "ffn_dim": 8, "vocab_size": 97, "word_embed_proj_dim": 8, "dropout": 0.0}
    config = AutoConfig.for_model(
        "blip-2", vision_config=tower, qformer_config=tower | {"vocab_size": 8}, text_config=text
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "source")
    engine = trained(tmp_path / "source")
    engine.export(tmp_path / "export", dtype="fp64")
    stock = load_stock(tmp_path / "export")
    assert type(stock) is transformers.Blip2ForConditionalGeneration
    assert loss_of(stock.language_model) == pytest.approx(engine.evaluate(BATCH).loss, rel=1e-6)
    prompt = BATCH["input_ids"][:1, :4]
    expected = stock.language_model.generate(prompt, max_new_tokens=3, do_sample=False)
    assert engine.generate(prompt, max_new_tokens=3, do_sample=False).tolist() == expected.tolist()


@pytest.mark.skipif("molmo2" not in transformers.CONFIG_MAPPING, reason="this transformers has no such wrapper")
def test_a_wrapper_that_demands_its_tokens_modalities_is_told_that_all_are_text():
    model = shrunken("molmo2")
    assert plait.Engine(model, optimizer=adamw, precision="fp64").step(BATCH).loss == pytest.approx(
        measure_row_by_row(model.eval(), BATCH).loss, rel=1e-10
    )


@pytest.mark.parametrize(("model_type", "reason"), [("pix2struct", "encoder-decoder"), ("idefics", "pixel_values")])
def test_a_wrapper_without_a_language_model_is_refused_before_its_weights_are_needed(model_type, reason, tmp_path):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(plait.Refusal, match=reason):
        plait.Engine(tmp_path)


@pytest.mark.usefixtures("logging_as_it_was")
def test_a_run_takes_the_processors_template_and_its_card_loads_the_wrapper(folders, tmp_path):
    source = shutil.copytree(folders["mistral3"], tmp_path / "source")
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content[0].text }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}[assistant]{% endif %}"
    (source / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    settings = small_run(source, tmp_path) | {"train.steps": 1, "tokenizer.add_tokens": ["<new>"]}
    chat = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": chat}))
    done = command("train", *as_arguments(settings))
    assert done.exit_code == 0, done.stderr
    export = tmp_path / "run/model"
    assert metrics_of(tmp_path / "run") and AutoTokenizer.from_pretrained(export).chat_template == template
    assert (export / "chat_template.json").exists()
    code = (export / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(code.replace("path/to/this/folder", str(export)), scope := {})
    assert type(scope["model"]) is transformers.Mistral3ForConditionalGeneration

    with_defaults = {"tokenizer.template_kwargs": {"mood": "calm"}, "output.dir": str(tmp_path / "calm")}
    assert command("train", *as_arguments(settings | with_defaults)).exit_code == 0
    of_processor = json.loads((tmp_path / "calm/model/chat_template.json").read_text())["chat_template"]
    assert of_processor.endswith(template) and "calm" in of_processor

    other = {"tokenizer.chat_template": template.replace("</s>", "!</s>"), "output.dir": str(tmp_path / "other")}
    assert command("train", *as_arguments(settings | other)).exit_code == 0
    assert not (tmp_path / "other/model/chat_template.json").exists()
    assert load_file(tmp_path / "other/model/model.safetensors").keys() == stored_tensors(source).keys()
