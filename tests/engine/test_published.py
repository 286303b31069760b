"""Toys shaped like published checkpoints train under all axes at once, and come back whole."""

import json
import re
from functools import partial

import pytest
import torch
from transformers import AutoConfig, MllamaForCausalLM, MllamaForConditionalGeneration

import plait
from plait import Layout
from plait.distributed.sync import all_gather_call
from tests.support.batches import ragged
from tests.support.generation import GREEDY, new_tokens, prompts, reference_tokens
from tests.support.marks import slow_except, sweep_only
from tests.support.parity import (
    TOLERANCES,
    assert_all_is_sharded,
    logged_warnings,
    measure_reference,
    on_ranks,
    reference_backward,
    sgd,
)
from tests.support.published import PER_LAYER_GATES, PUBLISHED, load_stock, save_published, stored_tensors
from tests.support.quantized import edited_tensors, quantize_fp8, quantize_mxfp4, save_unquantized


def quantize_like_deepseek(folder):
    biases = {key: tensor.clone() for key, tensor in stored_tensors(folder).items() if tensor.dtype == torch.float32}
    dequantized = quantize_fp8(folder, block=(16, 16))
    with edited_tensors(folder) as tensors:
        tensors |= biases
    return dequantized | biases


LAYOUT = Layout(data=2, zero=3, tensor=2, pipeline=2, micro_batch_tokens=32)
TOYS = {
    "qwen3_5": None,
    "gemma4_e2b": None,
    "gemma4_moe": None,
    "mistral3": None,
    "mistral3-fp8": partial(quantize_fp8, block=None),
    "gpt_oss-mxfp4": quantize_mxfp4,
    "deepseek_v3-fp8": quantize_like_deepseek,
}
"""Each with the function that quantizes its files."""
UNTRAINED = {
    "qwen3_5": r"^mtp\.|\.visual\.",
    "gemma4_e2b": r"_tower\.|embed_(vision|audio)|layer_scalar|layers\.[345]\.self_attn\.[kv]_",
    "gemma4_moe": r"_tower\.|embed_vision|layer_scalar",
    "mistral3": r"^vision_tower\.|^multi_modal_projector\.",
    "gpt_oss": r"^$",
    "deepseek_v3": r"^model\.layers\.3\.|e_score_correction_bias",
}


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())


def other_files(folder):
    written_anew = r"config\.json|.*\.safetensors(\.index\.json)?|README\.md"
    return {file.name for file in folder.iterdir() if not re.fullmatch(written_anew, file.name)}


@pytest.mark.parametrize("toy", slow_except(TOYS, "qwen3_5", "mistral3-fp8"))
def test_a_toy_has_parity_on_all_axes_and_comes_back_whole(toy, tmp_path):
    name, batch = toy.partition("-")[0], ragged()
    source = plain = save_published(tmp_path / "source", name)
    if quantize := TOYS[toy]:
        plain = save_unquantized(source, quantize(source), tmp_path / "plain")

    def train():
        with logged_warnings() as said:
            engine = plait.Engine(source, layout=LAYOUT, optimizer=sgd, precision="fp64", device="cpu")
        step = engine.step(batch)
        engine.export(tmp_path / "export")
        engine.export(tmp_path / "exact", dtype=torch.float64)
        return step.loss, step.grad_norm, engine.evaluate(batch).loss, said

    loss, grad_norm, trained_loss, said = on_ranks(LAYOUT.ranks, train)
    assert_all_is_sharded(said, PER_LAYER_GATES if name == "gemma4_e2b" else None)

    stock, close = load_stock(plain), partial(pytest.approx, rel=TOLERANCES["fp64"], abs=0)
    expected = measure_reference(stock, batch)
    assert (loss, grad_norm) == (close(expected.loss), close(expected.grad_norm))
    for key, parameter in stock.named_parameters():
        parameter.data -= 0.1 * expected.gradients[key]
    exact, rounded = load_stock(tmp_path / "exact"), load_stock(tmp_path / "export")
    torch.testing.assert_close(exact.state_dict(), stock.state_dict(), rtol=0, atol=1e-12)
    torch.testing.assert_close(rounded.state_dict(), stock.state_dict(), rtol=2**-8, atol=1e-12)
    assert reference_backward(exact, batch) == close(trained_loss)
    assert trained_loss < loss

    export, before, after = tmp_path / "export", stored_tensors(plain), stored_tensors(tmp_path / "export")
    assert settings_in(export) == {"dtype": "bfloat16"} | settings_in(plain)  # gpt-oss is published without one
    assert other_files(export) >= other_files(source)
    assert {key: own.shape for key, own in after.items()} == {key: own.shape for key, own in before.items()}
    widened = {key for key in before if after[key].dtype != before[key].dtype}
    assert widened == {key for key in before if re.fullmatch(r"model\.layers\.[12]\.mlp\.gate\.weight", key)}, (
        "only DeepSeek's routers change their dtype, since transformers keeps them in fp32"
    )
    untrained = [key for key in before if re.search(UNTRAINED[name], key)]
    assert [key for key in untrained if not torch.equal(after[key], before[key])] == []
    assert untrained or name == "gpt_oss"


@pytest.mark.parametrize("name", sweep_only(PUBLISHED))
def test_a_toy_generates_with_a_cache_under_tensor_and_pipeline_parallel(name, tmp_path):
    def generate():
        layout = Layout(tensor=2, pipeline=2, sequence_parallel=True)
        engine = plait.Engine(tmp_path, layout=layout, precision="fp64", device="cpu")
        with logged_warnings() as said:
            return new_tokens(engine, prompts(), **GREEDY), said

    stock = load_stock(save_published(tmp_path, name))
    assert on_ranks(4, generate) == (reference_tokens(stock, prompts(), **GREEDY), [])


@pytest.mark.slow
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_a_pipeline_passes_over_layers_that_text_skips(is_wrapped):
    text = {"vocab_size": 104, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "pad_token_id": 0}
    text |= {"num_key_value_heads": 2, "num_hidden_layers": 4, "cross_attention_layers": [1, 3]}
    vision = {"hidden_size": 16, "intermediate_size": 16, "attention_heads": 2, "vision_output_dim": 32}
    vision |= {"num_hidden_layers": 1, "num_global_layers": 1, "intermediate_layers_indices": [0], "image_size": 28}
    config = AutoConfig.for_model("mllama", text_config=text, vision_config=vision, image_token_index=100)
    model = (MllamaForConditionalGeneration(config) if is_wrapped else MllamaForCausalLM(config.text_config)).double()

    def train():
        options = {"optimizer": sgd, "plan": lambda plan: plan["*.layers.2"].cut(), "precision": "fp64"}
        engine = plait.Engine(model, layout=Layout(pipeline=2), device="cpu", **options)
        step, names = engine.step(ragged()), engine.optimizer.param_groups[0]["param_names"]
        embeds = any("embed_tokens" in name for name in names)
        return (step.loss, step.grad_norm), all_gather_call("embeds", lambda: embeds)

    found, embeds = on_ranks(2, train)
    expected = measure_reference(model, ragged())
    assert found == pytest.approx((expected.loss, expected.grad_norm), rel=TOLERANCES["fp64"], abs=0)
    assert embeds == [True, False]
