"""A rank reads only its own experts, and an export stores experts in the form that they came in."""

import json
import shutil
from functools import partial
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Qwen3VLMoeConfig

import plait
from plait import Layout
from plait.distributed.sync import all_gather_call
from plait.engine.export import writers
from plait.models import files
from plait.models.ref import ModelRef
from plait.models.weights import PretrainedWeights
from tests.support.batches import ragged
from tests.support.live_bytes import LiveBytes
from tests.support.marks import slow_except, sweep_except
from tests.support.models import tiny, tiny_config
from tests.support.parity import assert_bit_equal, assert_same, measure_engine, measure_reference, on_ranks, sgd
from tests.support.published import load_stock, stored_tensors
from tests.support.quantized import edited_tensors, quantize_compressed, quantize_fp8, quantize_mxfp4
from tests.support.runs import command

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

EXPERTS = 5
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 8, "num_hidden_layers": 2}
SIZES |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 2}
SPREAD = Layout(data=2, expert=2)


def save(family, folder, quantize=None, **options):
    tiny(family, **SIZES).save_pretrained(folder, **options)
    if quantize:
        quantize(folder)


def save_transposed(folder, is_transposed=True):
    """Qwen3-VL-MoE is published with its matrices transposed, and transformers saves them as it holds them."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = SIZES | {"vocab_size": 97, "num_key_value_heads": 2, "moe_intermediate_size": 24, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
    config = Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder, save_original_format=False)
    with edited_tensors(folder) as tensors:
        tensors |= {key: tensor.mT for key, tensor in tensors.items() if is_transposed and ".experts." in key}


FORMS = {
    "per expert": partial(save, "mixtral"),
    "stacked": partial(save, "mixtral", save_original_format=False),
    "input_linear": partial(save, "granitemoe"),
    "Granite's, renamed": partial(save, "granitemoe", save_original_format=False),
    "transposed": save_transposed,
    "not transposed": partial(save_transposed, is_transposed=False),
}
QUANTIZED = {
    "fp8": partial(save, "mixtral", quantize=partial(quantize_fp8, block=(16, 16))),
    "int4": partial(save, "mixtral", quantize=quantize_compressed),
    "mxfp4": partial(save, "gpt_oss", quantize=quantize_mxfp4),
}


def is_of_experts(key):
    """The shapes of packed weights are read as the file is opened."""
    return (".experts." in key or "put_linear" in key) and not key.endswith("weight_shape")


def with_bytes_read(work):
    """Return the result, and how many bytes of experts it has read from weights files."""
    sizes, read = [], files._OpenFile.read

    def counted(opened, key, index):
        part = read(opened, key, index)
        sizes.append(part.nbytes * is_of_experts(key))
        return part

    with mock.patch.object(files._OpenFile, "read", counted):
        return work(), sum(sizes)


def bytes_of_an_expert(folder):
    return sum(tensor.nbytes for key, tensor in stored_tensors(folder).items() if is_of_experts(key)) / EXPERTS


def shapes_in(folder):
    return {key: tensor.shape for key, tensor in stored_tensors(folder).items()}


@pytest.mark.parametrize("form", FORMS | QUANTIZED)
def test_slices_of_stacks_cost_only_their_experts_bytes(form, tmp_path):
    (FORMS | QUANTIZED)[form](tmp_path)
    origin = ModelRef(str(tmp_path))
    if form in FORMS:
        expected = load_stock(tmp_path, torch.float32).state_dict()
    else:  # tests/models/test_quantized.py checks these values
        expected = plait.Engine(tmp_path, device="cpu").full_state_dict()
    halves = [(slice(1, 3), slice(0, 32)), (slice(1, 3), slice(32, None)), (slice(4, 4),)]

    def read():
        weights = PretrainedWeights(origin.build_on_meta(), origin.stored_tensors())
        return {name: weights.read(name, halves) for name in expected if ".experts." in name}

    stacks, size = with_bytes_read(read)
    assert size == 2 * bytes_of_an_expert(tmp_path)
    for name, parts in stacks.items():
        assert all(torch.equal(part.float(), expected[name][at]) for part, at in zip(parts, halves, strict=True)), name


@pytest.mark.parametrize("form", sweep_except(FORMS | QUANTIZED, "fp8"))
def test_a_rank_reads_only_the_experts_that_it_holds(form, tmp_path):
    (FORMS | QUANTIZED)[form](tmp_path)

    def load():
        engine, size = with_bytes_read(lambda: plait.Engine(tmp_path, layout=SPREAD, device="cpu"))
        return engine.full_state_dict(), all_gather_call("sizes", lambda: size)

    loaded, sizes = on_ranks(2, load)
    assert [size / bytes_of_an_expert(tmp_path) for size in sizes] == [2, 3]
    assert_bit_equal(loaded, plait.Engine(tmp_path, device="cpu").full_state_dict())


@pytest.mark.slow
def test_fresh_weights_are_the_same_at_any_expert_size(tmp_path):
    tiny_config("mixtral", **SIZES).save_pretrained(tmp_path)

    def draw(layout):
        return plait.Engine(tmp_path, pretrained=False, layout=layout, seed=3, device="cpu").full_state_dict()

    alone = draw(Layout(data=1))
    assert len(alone["model.layers.0.mlp.experts.down_proj"].unique(dim=0)) == EXPERTS
    for weights in on_ranks(4, lambda: [draw(Layout(data=4, expert=size)) for size in (2, 4)]):
        assert_bit_equal(weights, alone)


def assert_exports_are_like(source, model, folder):
    def train():
        engine = plait.Engine(model(), layout=SPREAD, optimizer=sgd, device="cpu")
        engine.step(ragged((9, 4)))
        engine.export(folder / "of the engine")
        engine.save(folder / "checkpoint")
        return engine.full_state_dict()

    trained, shapes = on_ranks(2, train), shapes_in(source)
    shutil.rmtree(source)
    result = command("export", folder / "checkpoint", folder / "of the checkpoint")
    assert result.exit_code == 0, result.output
    for export in (folder / "of the engine", folder / "of the checkpoint"):
        assert shapes_in(export) == shapes
        assert_bit_equal(load_stock(export, torch.float32).state_dict(), trained)
        assert "implementation" not in (export / "config.json").read_text()
        assert {file.name for file in export.glob("*.json")} == {"config.json", "generation_config.json"}


@pytest.mark.parametrize("form", slow_except(FORMS, "per expert", "stacked"))
def test_exports_keep_the_form_of_the_experts(form, tmp_path):
    FORMS[form](source := tmp_path / "source")
    assert any("input_linear" in key for key in shapes_in(source)) == (form == "input_linear")
    assert any(".experts.0." in key for key in shapes_in(source)) == (form == "per expert")
    assert_exports_are_like(source, lambda: source, tmp_path)


@pytest.mark.parametrize("form", sweep_except(["per expert", "stacked", "input_linear"], "stacked"))
def test_exports_of_a_built_model_keep_the_form_that_it_was_loaded_from(form, tmp_path):
    FORMS[form](source := tmp_path / "source")
    assert_exports_are_like(source, partial(AutoModelForCausalLM.from_pretrained, source), tmp_path)


def test_an_export_holds_one_block_at_a_time_and_spreads_it_over_files(tmp_path, monkeypatch):
    model = tiny("mixtral", **SIZES | {"num_hidden_layers": 6})
    block = sum(parameter.nbytes for parameter in model.model.layers[0].parameters())
    (engine := plait.Engine(model, device="cpu")).save(tmp_path / "checkpoint")
    monkeypatch.setattr(writers, "_FILE_BYTES", block // 4)
    exports = {"engine": engine.export, "command": partial(command, "export", tmp_path / "checkpoint")}
    for name, export in exports.items():
        with LiveBytes() as live:
            live.peak = 0
            export(tmp_path / name)
        held = sum(parameter.nbytes for parameter in model.parameters()) if name == "engine" else 0
        assert block < live.peak - held < 3 * block, name
        assert max(file.stat().st_size for file in (tmp_path / name).glob("*.safetensors")) < block / 2
        assert len(json.loads((tmp_path / name / "model.safetensors.index.json").read_text())["weight_map"]) > 90


@pytest.mark.parametrize("implementation", sweep_except(["grouped_mm", "default", "batched_mm"], "grouped_mm"))
def test_a_built_model_trains_whatever_its_experts_implementation(implementation):
    """Rows of 38 and 19 numbers aren't aligned as torch's `grouped_mm` needs them."""
    reference, batch = tiny("mixtral"), ragged((9, 4))
    chosen = {} if implementation == "default" else {"experts_implementation": implementation}
    model = AutoModelForCausalLM.from_config(tiny_config("mixtral"), **chosen)
    model.load_state_dict(reference.state_dict())
    before, expected = model.config._experts_implementation, measure_reference(reference, batch)
    assert before != "eager"
    assert_same(measure_engine(model, Layout(data=1), batch, device="cpu"), expected, 1e-5)
    assert model.config._experts_implementation == before
    layouts = (Layout(data=1, tensor=2), SPREAD)
    for measured in on_ranks(2, lambda: [measure_engine(model, layout, batch, device="cpu") for layout in layouts]):
        assert_same(measured, expected, 1e-5)
        assert not measured.warnings
