"""What trains when a model has its vision tower, and what checkpoints and exports then hold."""

import copy
import json
import re
import shutil

import peft
import pytest
import torch
from transformers import AutoProcessor, AutoTokenizer

import plait
from plait import Layout
from plait.engine.export.exporter import export_checkpoint
from plait.engine.export.writers import ExportTarget
from plait.models.param_roles import parameter_roles
from tests.engine.test_qlora_files import card_code, run_code
from tests.support import optimizers
from tests.support.adapters import make_peft_model, plait_name
from tests.support.bnb_files import quantize_bitsandbytes
from tests.support.marks import sweep_except, sweep_only
from tests.support.optimizers import assign_roles
from tests.support.parity import (
    adamw,
    assert_bit_equal,
    assert_same,
    assert_same_weights,
    logged_warnings,
    measure_engine,
    on_ranks,
)
from tests.support.processors import save_toy
from tests.support.published import load_stock, stored_tensors
from tests.support.quantized import quantize_compressed, quantize_fp8, save_unquantized
from tests.support.vision import VISION, draw_rows, is_tower, measure_stock, processor_output, stock_loss, vision_model

SIZES = ([(2, 2), (1, 2)], [], [(2, 1)])
PROJECTOR = "multi_modal_projector"
slow, sweep = pytest.mark.slow, pytest.mark.sweep


def batch_of(name, seed=0, sizes=SIZES):
    return processor_output(name, draw_rows(name, sizes, seed))


IMAGES, TEXT = batch_of("llava"), batch_of("llava", sizes=([], []))


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return save_toy("llava", tmp_path_factory.mktemp("llava"))


def trained(model, *batches, **options):
    engine = plait.Engine(model, optimizer=adamw, **options)
    for batch in batches:
        engine.step(batch)
    return engine


def is_vision(name):
    return bool(re.search("visual|vision|projector|connector", name))


def part_of(name):
    return "tower" if is_tower(name) else "projector" if is_vision(name) else "text"


def only(part, tensors):
    return {name: own for name, own in tensors.items() if part_of(name) == part}


def trained_names(engine):
    return {name for name, spec in engine._model.table.items() if spec.trains}


def loss_of(stock, name):
    with torch.no_grad():
        return stock_loss(stock, name, draw_rows(name, SIZES)).item()


def assert_peft_loads_it(engine, name, base, folder):
    engine.export(folder)
    adapted = peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
    assert {plait_name(key) for key, own in adapted.named_parameters() if own.requires_grad} == trained_names(engine)
    assert loss_of(adapted.double(), name) == pytest.approx(engine.evaluate(batch_of(name)).loss, rel=1e-6)


# What trains


@pytest.mark.parametrize(
    ("name", "lora", "train_vision", "parts"),
    [
        ("llava", {"targets": ["q_proj"], "train_also": ["mlp"]}, False, "text"),
        ("llava", {"targets": ["q_proj"], "dora": True}, True, "text tower"),
        ("llava", {"targets": ["up_proj", "vision_tower.**.q_proj", PROJECTOR]}, False, "text tower projector"),
        pytest.param(
            "qwen3_vl",
            {"targets": ["q_proj"], "train_also": ["deepstack_merger_list"]},
            True,
            "text tower projector",
            marks=sweep,
        ),
        pytest.param("qwen2_5_vl", {"targets": ["up_proj", "merger"]}, False, "text projector", marks=sweep),
        pytest.param("gemma4_e2b", {"targets": ["q_proj"]}, True, "text tower", marks=sweep),
        pytest.param("gemma3", {"train_also": [PROJECTOR]}, True, "text tower projector", marks=sweep),
        pytest.param("idefics3", {"train_also": ["vision_model"]}, False, "text tower", marks=sweep),
        pytest.param("idefics3", {"targets": ["connector"]}, False, "projector", marks=sweep),
        *(pytest.param(name, {}, False, "text", marks=sweep) for name in VISION if "moe" not in name),
        *(
            pytest.param(name, {}, True, "text tower projector", marks=sweep)
            for name in VISION
            if name not in ("gemma3", "gemma4_moe")
        ),
    ],
    ids=str,
)
def test_lora_reaches_what_is_asked_for_and_peft_adapts_the_same(name, lora, train_vision, parts, tmp_path):
    engine = trained(vision_model(name), batch_of(name), lora=lora, train_vision=train_vision, precision="fp64")
    assert set(map(part_of, trained_names(engine))) == set(parts.split())
    assert_peft_loads_it(engine, name, vision_model(name), tmp_path)


@sweep
def test_a_bare_name_that_only_the_tower_has_stays_off_and_says_how_to_ask(llava):
    with logged_warnings() as said:
        engine = trained(llava, lora={"targets": ["q_proj", "fc1"]})
    assert set(map(part_of, trained_names(engine))) == {"text"}
    assert any("Write vision_tower.**.fc1, or set model.train_vision=true" in line for line in said)
    with pytest.raises(plait.Refusal, match=r"Write vision_tower\.\*\*\.fc1"):
        plait.Engine(llava, lora={"targets": ["fc1"]})


@pytest.mark.parametrize(
    ("name", "settings", "layout"),
    [
        pytest.param(
            "llava",
            {"use_dora": True, "target_modules": ["q_proj", "linear_1"]},
            Layout(data=2, zero=3, recompute=1),
            marks=slow,
        ),
        pytest.param("qwen3_vl", {}, Layout(data=2, tensor=2, pipeline=2), marks=sweep),
        pytest.param("idefics3", {"use_dora": True}, Layout(context=2, tensor=2), marks=sweep),
        pytest.param("mistral3", {"modules_to_save": [PROJECTOR]}, Layout(pipeline=2, data=2), marks=sweep),
    ],
    ids=str,
)
def test_a_continued_adapters_terms_for_the_tower_get_pefts_gradients(name, settings, layout, tmp_path):
    model, rows = vision_model(name), draw_rows(name, SIZES)
    expected = measure_stock(make_peft_model(copy.deepcopy(model), tmp_path, **settings), name, rows)
    expected.gradients = {plait_name(key): own for key, own in expected.gradients.items()}
    assert any(own.any() for own in only("tower", expected.gradients).values())
    batch, options = batch_of(name), {"lora": {"adapter": str(tmp_path)}, "precision": "fp64"}
    assert_same(on_ranks(layout.ranks, lambda: measure_engine(model, layout, batch, **options)), expected, 1e-10)


@sweep
def test_an_adapter_of_the_text_model_stays_off_the_tower(tmp_path):
    model = vision_model("mistral3")
    settings = {"target_modules": r".*language_model.*q_proj", "modules_to_save": ["language_model.norm"]}
    expected = loss_of(make_peft_model(copy.deepcopy(model), tmp_path, **settings), "mistral3")
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    config |= {"target_modules": ["q_proj"], "modules_to_save": ["norm"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    engine = trained(model, lora={"adapter": str(tmp_path)}, precision="fp64")
    assert set(map(part_of, trained_names(engine))) == {"text"}
    assert engine.evaluate(batch_of("mistral3")).loss == pytest.approx(expected, rel=1e-10)
    with pytest.raises(plait.Refusal, match="has nothing for the vision tower"):
        plait.Engine(model, lora={"adapter": str(tmp_path)}, train_vision=True)


def saved_inside(module, run):
    """The number of tensors that autograd saves while `module` runs."""
    saved = []
    counting = torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own.shape) or own, lambda own: own)
    module.register_forward_pre_hook(lambda *_: counting.__enter__())
    module.register_forward_hook(lambda *_: counting.__exit__(None, None, None))
    run()
    return len(saved)


@pytest.mark.parametrize(
    "options", [{}, *sweep_only([{"lora": {"train_also": [PROJECTOR, "embed_tokens"]}}, {"train_vision": True}])]
)
def test_a_frozen_tower_saves_no_activations_and_has_no_copy_for_training(llava, options):
    engine, trains = trained(llava, precision="bf16", **options), "train_vision" in options
    tower = engine._model.root.model.model.vision_tower
    assert bool(saved_inside(tower, lambda: engine.step(IMAGES))) == trains
    assert {own.dtype for own in tower.parameters()} == {torch.float32 if trains else torch.bfloat16}
    optimized = {part_of(name) for name in engine.optimizer.param_groups[0]["param_names"]}
    assert optimized == {"text", "projector", *(["tower"] if trains else [])}
    assert trains or all(type(own) is torch.nn.Parameter and own.grad is None for own in tower.parameters())


@pytest.mark.parametrize("is_built", sweep_except([False, True], False))
def test_a_tower_that_bf16_rounds_is_exported_as_it_came(llava, is_built, tmp_path):
    engine = trained(load_stock(llava, torch.float32) if is_built else llava, IMAGES, precision="bf16")
    engine.export(tmp_path / "export")
    engine.save(tmp_path / "saved")
    export_checkpoint(tmp_path / "saved", ExportTarget(tmp_path / "later", None))
    before, after = stored_tensors(llava), stored_tensors(tmp_path / "export")
    assert_bit_equal(stored_tensors(tmp_path / "later"), after)
    assert after.keys() == before.keys()
    assert {part_of(key) for key in before if not torch.equal(before[key], after[key])} == {"text", "projector"}
    assert_bit_equal(engine.full_state_dict(), load_stock(tmp_path / "export", torch.float32).state_dict())


@sweep
def test_freeze_can_name_the_projector_and_a_part_of_the_tower(llava):
    names = trained_names(trained(llava, train_vision=True, freeze=[PROJECTOR, "vision_tower.*.layers.0.*"]))
    tower = [name for name in names if is_tower(name)]
    assert set(map(part_of, names)) == {"text", "tower"}
    assert any("layers.1." in name for name in tower) and not any("layers.0." in name for name in tower)


def test_a_classifier_that_would_lose_its_tower_takes_no_images():
    with pytest.raises(plait.Refusal, match="no classifier of Llava"):
        plait.Engine(vision_model("llava"), num_labels=1, images=True)
    with pytest.raises(plait.Refusal, match="no classifier of Llava"):
        plait.Engine(vision_model("llava"), num_labels=1).score(IMAGES, lambda out, rows: out.heads["score"][:, -1])


# Optimizers


def test_muon_takes_only_the_towers_matrices():
    roles = parameter_roles(vision_model("llava")) | parameter_roles(vision_model("gemma4_moe"))
    matrices = [name for name, role in roles.items() if role == "matrix" and is_tower(name)]
    assert matrices and all(re.search(r"(proj|fc\d|linear)\.weight$", name) for name in matrices)


def with_pooling_head():
    model = vision_model("gemma3")
    model.config.vision_config.vision_use_head = True
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return type(model)(model.config).double()


@pytest.mark.parametrize("name", sweep_only(["llava", "qwen3_vl", "gemma3"]))
@pytest.mark.parametrize("factory", ["muon", "adafactor", "adamw8bit"])
def test_other_optimizers_train_a_tower_as_in_one_process_across_checkpoints(name, factory, tmp_path):
    """The first batch has no image, so the first checkpoint has no state for the tower and the projector."""
    model, make = with_pooling_head() if name == "gemma3" else vision_model(name), getattr(optimizers, factory)
    rows = [draw_rows(name, ([], [])), draw_rows(name, SIZES), draw_rows(name, SIZES, seed=1)]
    batches = [processor_output(name, own) for own in rows]
    layouts = [Layout(data=2, zero=1), Layout(data=2, zero=3), Layout(pipeline=2)]
    options = {"train_vision": True, "precision": "fp32" if factory == "adamw8bit" else "fp64"}
    model = model.float() if factory == "adamw8bit" else model

    def run():
        return optimizers.train_resuming(model, make, layouts, batches, tmp_path / "saved", **options).full_state_dict()

    weights = on_ranks(2, run)
    assign_roles(model)
    optimizer = make(list(model.named_parameters()))
    for own in rows:
        optimizer.zero_grad()
        stock_loss(model, name, own).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), optimizers.CLIP)
        optimizer.step()
    assert_same_weights(weights, model, tolerance=1e-3 if factory == "adamw8bit" else 1e-9)


# Checkpoints


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"precision": "bf16"}, marks=slow),
        pytest.param({"train_vision": True}, marks=sweep),
        pytest.param({"train_vision": True, "lora": {"dropout": 0.2, "dora": True}}, marks=sweep),
        pytest.param({"train_vision": True, "lora": {}, "quantize": "nf4", "precision": "bf16"}, marks=sweep),
    ],
    ids=str,
)
def test_a_resumed_engine_is_bit_equal(llava, options, tmp_path):
    def run():
        unbroken, resumed = (trained(llava, layout=Layout(data=2, zero=3), **options) for _ in range(2))
        for batch in (TEXT, IMAGES, IMAGES):
            unbroken.save(tmp_path / "saved")
            resumed.load(tmp_path / "saved")
            assert resumed.step(batch).grad_norm == unbroken.step(batch).grad_norm
            assert_bit_equal(resumed.full_state_dict(), unbroken.full_state_dict())

    on_ranks(2, run)


@pytest.mark.parametrize("precision", sweep_except(["fp32", "bf16"], "bf16"))
def test_a_trained_tower_survives_engines_that_lack_or_freeze_it(llava, precision, tmp_path):
    first = trained(llava, IMAGES, train_vision=True, precision=precision)
    first.save(tmp_path / "saved")
    first.export(tmp_path / "expected")
    expected, loss = stored_tensors(tmp_path / "expected"), first.evaluate(IMAGES).loss
    for images in (False, False, True, True, False):
        engine = trained(llava, images=images, precision=precision)
        engine.load(tmp_path / "saved")
        engine.save(tmp_path / "saved")
        shutil.rmtree(tmp_path / "export", ignore_errors=True)
        engine.export(tmp_path / "export")
        export_checkpoint(tmp_path / "saved", ExportTarget(tmp_path / "export/later", None))
        assert_bit_equal(stored_tensors(tmp_path / "export"), expected)
        assert_bit_equal(stored_tensors(tmp_path / "export/later"), expected)
        assert not images or engine.evaluate(IMAGES).loss == loss


def test_a_checkpoint_of_text_undoes_what_images_have_trained_since(llava, tmp_path):
    trained(llava, TEXT, images=False).save(tmp_path / "saved")
    engine, unbroken = trained(llava, IMAGES, train_vision=True), trained(llava, TEXT, IMAGES, train_vision=True)
    engine.load(tmp_path / "saved")
    engine.step(IMAGES)
    assert_bit_equal(engine.full_state_dict(), unbroken.full_state_dict())


@pytest.mark.parametrize(
    "asked",
    [
        pytest.param({"lora": {"train_also": [PROJECTOR]}}, marks=slow),
        pytest.param({"train_vision": True, "lora": {}}, marks=sweep),
    ],
)
def test_an_adapter_of_text_goes_on_with_images_and_the_reverse_loses_nothing(llava, asked, tmp_path):
    text = trained(llava, TEXT, lora={}, images=False)
    text.save(tmp_path / "saved")
    engine = trained(llava, **asked)
    engine.load(tmp_path / "saved")
    assert engine.evaluate(TEXT).loss == text.evaluate(TEXT).loss
    engine.save(tmp_path / "saved")
    text.load(tmp_path / "saved")
    engine.step(IMAGES)
    engine.save(tmp_path / "saved")
    for lacking in (text, trained(llava, lora={})):
        with pytest.raises(plait.Refusal, match=r"has trained \S+, which this engine would lose"):
            lacking.load(tmp_path / "saved")


# Quantized bases

EVERY_LAYER = r"(_proj|fc\d|linear_\d)\.weight$"


@pytest.mark.parametrize("files", sweep_only(["plain", "nf4", "nf4 tower"]))
def test_qlora_with_images_is_what_the_card_and_a_merge_give(files, tmp_path):
    base, options = save_toy("llava", tmp_path / "base"), {"train_vision": True, "lora": {}, "precision": "fp32"}
    if files == "plain":
        options["quantize"] = "nf4"
    else:
        skipped = None if "tower" in files else ["vision_tower", PROJECTOR]
        quantize_bitsandbytes(base, quantizes=EVERY_LAYER, skip=skipped, dead_rows=False)
        config = json.loads((base / "config.json").read_text())
        config["quantization_config"]["llm_int8_skip_modules"] = skipped and [
            "lm_head",
            *(f"model.{own}" for own in skipped),
        ]
        (base / "config.json").write_text(json.dumps(config))
    engine = trained(base, IMAGES, IMAGES, **options)
    engine.export(tmp_path / "adapter")
    engine.export(tmp_path / "merged", merge=True, dtype="fp32")
    engine.save(tmp_path / "saved")
    export_checkpoint(tmp_path / "saved", ExportTarget(tmp_path / "later", torch.float32, merge=True))
    assert_bit_equal(stored_tensors(tmp_path / "later"), stored_tensors(tmp_path / "merged"))
    recorded = json.loads((tmp_path / "adapter/base_quantization.json").read_text())["weights"]
    assert set(map(part_of, recorded)) == {"text"}
    with torch.compiler.set_stance("force_eager"):
        stocks = [run_code(card_code(tmp_path / "adapter", "fp32")), load_stock(tmp_path / "merged")]
        assert [loss_of(own, "llava") for own in stocks] == pytest.approx([engine.evaluate(IMAGES).loss] * 2, rel=1e-5)
    with logged_warnings() as said:
        on_text = plait.Engine(base, lora={"adapter": str(tmp_path / "adapter")}, images=False, precision="fp32")
    assert not said and on_text.evaluate(TEXT).loss == pytest.approx(engine.evaluate(TEXT).loss, rel=1e-6)


@pytest.mark.parametrize("layers", [EVERY_LAYER, r"language_model.*_proj\.weight$"])
@pytest.mark.parametrize("method", sweep_only(["fp8", "compressed-tensors", "bitsandbytes"]))
def test_quantized_files_give_the_loss_of_their_values(method, layers, tmp_path):
    base = save_toy("llava", tmp_path / "base", torch.bfloat16)
    values = {
        "fp8": lambda: quantize_fp8(base, (16, 16), layers),
        "compressed-tensors": lambda: quantize_compressed(
            base, quantizes=layers, num_bits=4, type="int", strategy="group", group_size=16
        ),
        "bitsandbytes": lambda: quantize_bitsandbytes(base, quantizes=layers, dead_rows=False),
    }[method]()
    save_unquantized(base, {key: own.bfloat16() for key, own in values.items()}, tmp_path / "twin")
    loss = plait.Engine(base, precision="fp64").evaluate(IMAGES).loss
    assert loss == pytest.approx(loss_of(load_stock(tmp_path / "twin"), "llava"), rel=1e-10)


# Exports


@pytest.mark.parametrize("name", sweep_only(VISION))
@pytest.mark.parametrize("lora", [None, {"dora": True, "experts": False}])
def test_an_export_has_the_published_keys_and_the_trained_tower(name, lora, tmp_path):
    base = save_toy(name, tmp_path / "base")
    engine = trained(base, batch_of(name), train_vision=True, lora=lora, precision="fp64")
    engine.export(tmp_path / "export", dtype="fp64", merge=True)
    engine.save(tmp_path / "saved")
    export_checkpoint(tmp_path / "saved", ExportTarget(tmp_path / "later", torch.float64, merge=True))
    assert_bit_equal(stored_tensors(tmp_path / "later"), stored_tensors(tmp_path / "export"))
    assert stored_tensors(tmp_path / "export").keys() == stored_tensors(base).keys()
    loss = engine.evaluate(batch_of(name)).loss
    assert loss_of(load_stock(tmp_path / "export"), name) == pytest.approx(loss, rel=1e-6)


@sweep
def test_a_given_processor_replaces_the_files_of_an_earlier_export(llava, tmp_path):
    base, export = shutil.copytree(llava, tmp_path / "base"), tmp_path / "export"
    (base / "chat_template.json").write_text(json.dumps({"chat_template": "old {{ messages }}"}))
    processor = AutoProcessor.from_pretrained(base)
    processor.chat_template, processor.image_processor.image_mean = (
        f"new {processor.tokenizer.chat_template}",
        [0, 0, 0],
    )

    def exported(model, **options):
        plait.Engine(model, **options).export(export)
        loaded = AutoProcessor.from_pretrained(export)
        return loaded.chat_template[:3], not any(loaded.image_processor.image_mean)

    assert exported(base) == ("old", False)
    assert exported(vision_model("llava"), tokenizer=processor) == ("new", True)
    assert AutoTokenizer.from_pretrained(export).chat_template == processor.chat_template
    assert exported(base) == ("old", False)

    plait.Engine(base, lora={}, tokenizer=processor).export(tmp_path / "adapter")
    plait.Engine(base, lora={"adapter": str(tmp_path / "adapter")}, images=False).export(export, merge=True)
    merged = AutoProcessor.from_pretrained(export)
    assert merged.chat_template == processor.chat_template and not any(merged.image_processor.image_mean)
