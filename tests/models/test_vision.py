"""How wrappers take images is found on tiny copies, also of configs with the sizes of published models."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

import plait
from plait import compat
from plait.errors import Refusal
from plait.models.vision import NoImages, get_vision, set_vision, why_no_images
from plait.models.wrappers import text_model
from plait.resolve.plan import default_plan
from plait.resolve.probe.cache_key import cache_key
from plait.resolve.probe.probe import probe
from tests.census.configs import default_config
from tests.support.parity import assert_same, measure_engine, sgd
from tests.support.published import TEXT, TOWER, perturbed
from tests.support.vision import IMAGE, draw_rows, measure_stock, processor_output, vision_model


def _decoder(model_type, width, heads, **more):
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_key_value_heads": 2, "num_hidden_layers": 6}
    return {"model_type": model_type} | sizes | more


def _siglip(side, patch, **more):
    sizes = {"hidden_size": 1152, "num_attention_heads": 16, "num_hidden_layers": 27, "intermediate_size": 4304}
    return {"model_type": "siglip_vision_model", "image_size": side, "patch_size": patch} | sizes | more


_MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
# For each, its config and its projector's modules. The language models are shallower than the published ones.
SIZED = {
    "SmolVLM2 2.2B": (
        {
            "model_type": "smolvlm",
            "text_config": _decoder("llama", 2048, 32),
            "vision_config": {"image_size": 384, "patch_size": 14, "num_hidden_layers": 27},
            "scale_factor": 3,
        },
        {"connector"},
    ),
    "Granite Vision 3.2": (
        {
            "model_type": "llava_next",
            "text_config": _decoder("granite", 2048, 32),
            "vision_config": _siglip(384, 14),
            "image_grid_pinpoints": [[384, 384], [384, 768], [768, 384], [1152, 1152]],
            "vision_feature_layer": [-24, -20, -12, -1],
            "vision_feature_select_strategy": "full",
        },
        {"multi_modal_projector", "image_newline"},
    ),
    "Pixtral 12B": (
        {
            "model_type": "llava",
            "text_config": _decoder("mistral", 5120, 32, head_dim=128),
            "vision_config": {"model_type": "pixtral", "image_size": 1024, "patch_size": 16},
            "vision_feature_layer": -1,
            "vision_feature_select_strategy": "full",
        },
        {"multi_modal_projector"},
    ),
    "Gemma 3 4B": (
        {
            "model_type": "gemma3",
            "text_config": _decoder("gemma3_text", 2560, 8, sliding_window=1024),
            "vision_config": _siglip(896, 14, vision_use_head=False),
        },
        {"multi_modal_projector"},
    ),
    "Qwen2-VL 2B": (
        {
            "model_type": "qwen2_vl",
            "text_config": _decoder("qwen2_vl_text", 1536, 12, rope_parameters=_MROPE),
            "vision_config": {"hidden_size": 1536},
        },
        {"merger"},
    ),
    "Qwen2.5-VL 3B": (
        {
            "model_type": "qwen2_5_vl",
            "text_config": _decoder("qwen2_5_vl_text", 2048, 16, rope_parameters=_MROPE),
            "vision_config": {"hidden_size": 1280, "out_hidden_size": 2048},
        },
        {"merger"},
    ),
    "Qwen3-VL 2B": (
        {
            "model_type": "qwen3_vl",
            "text_config": _decoder("qwen3_vl_text", 2048, 16),
            "vision_config": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}
            | {"deepstack_visual_indexes": [5, 11, 17]},
        },
        {"merger", "deepstack_merger_list"},
    ),
    "InternVL3 1B": (
        {"model_type": "internvl", "text_config": _decoder("qwen2", 896, 14)},
        {"multi_modal_projector"},
    ),
    "Aya Vision 8B": (
        {
            "model_type": "aya_vision",
            "text_config": _decoder("cohere2", 4096, 32),
            "vision_config": _siglip(364, 14, vision_use_head=False),
            "alignment_intermediate_size": 28672,
        },
        {"multi_modal_projector"},
    ),
    "LFM2-VL 450M": (
        {"model_type": "lfm2_vl", "text_config": _decoder("lfm2", 1024, 16, full_attn_idxs=[2, 5])},
        {"multi_modal_projector"},
    ),
    "Idefics2 8B": (
        {
            "model_type": "idefics2",
            "text_config": _decoder("mistral", 4096, 32),
            "vision_config": {"hidden_size": 1152, "num_attention_heads": 16, "image_size": 980, "patch_size": 14},
        },
        {"connector"},
    ),
    "Ovis2 2B": (
        {
            "model_type": "ovis2",
            "text_config": _decoder("qwen2", 1536, 12),
            "vision_config": {"image_size": 448, "hidden_stride": 2, "vocab_size": 65536},
        },
        {"visual_embeddings_table"},
    ),
}
IN_EVERY_RUN = ("SmolVLM2 2.2B", "Granite Vision 3.2")
PIPELINE = plait.Layout(data=1, pipeline=2, zero=0, recompute=0)


def on_meta(config):
    with torch.device("meta"), compat.without_timm():
        return AutoModelForImageTextToText.from_config(config, attn_implementation="eager")


@pytest.mark.parametrize(
    "name", [name if name in IN_EVERY_RUN else pytest.param(name, marks=pytest.mark.sweep) for name in SIZED]
)
def test_a_published_size_packs_rows_with_images_under_a_pipeline(name):
    settings, projector = SIZED[name]
    model = text_model(on_meta(AutoConfig.for_model(**settings)), images=True)
    assert {path.rpartition(".")[2] for path in get_vision(model).projector} == projector
    result = probe(model, default_plan(model, PIPELINE, "cpu"), PIPELINE)
    assert not result.warnings
    assert result.stage_deps.sends_image_features == (name == "Qwen3-VL 2B")


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("mllama", "by cross-attention"), ("ernie4_5_vl_moe", "moe_mm_token_type_ids"), ("fast_vlm", "timm")],
)
def test_what_would_be_wrong_is_refused_by_its_cause(model_type, reason):
    with pytest.raises(NoImages, match=reason):
        text_model(on_meta(default_config(model_type)), images=True)


def test_a_prefix_language_model_trains_on_text_and_says_why_it_takes_no_images():
    sizes = {"text_config": TEXT | {"model_type": "gemma", "head_dim": 8, "num_key_value_heads": 2}}
    sizes["vision_config"] = TOWER
    config = AutoConfig.for_model("paligemma", **sizes, projection_dim=TEXT["hidden_size"], image_token_index=IMAGE)
    engine = plait.Engine(perturbed(AutoModelForImageTextToText, config, torch.float32), optimizer=sgd)
    assert engine.step(processor_output("llava", draw_rows("llava", ([], [])))).grad_norm > 0
    with pytest.raises(Refusal, match="prefix language model"):
        engine.step(processor_output("llava", draw_rows("llava")))


def test_a_wrapper_whose_tiny_tower_does_not_run_is_opened_for_text():
    config = default_config("llava")
    config.vision_feature_select_strategy, config.vision_config.num_channels = "full", 1
    model = text_model(on_meta(config), images=None)
    assert get_vision(model) is None
    assert "a tiny tower fails" in why_no_images(model)


def test_rows_get_calls_of_their_own_if_the_tower_mixes_its_images(monkeypatch):
    project = LlavaMultiModalProjector.forward
    monkeypatch.setattr(LlavaMultiModalProjector, "forward", lambda self, own: project(self, own + own.mean(0)))
    model, rows = vision_model("llava"), draw_rows("llava")
    options = {"train_vision": True, "precision": "fp64"}
    measured = measure_engine(model, plait.Layout(), processor_output("llava", rows), **options)
    assert_same(measured, measure_stock(model, "llava", rows), 1e-10)
    assert not measured.warnings


def test_the_probes_cache_tells_apart_how_a_model_takes_images():
    model, keys = text_model(vision_model("llava").to("meta"), images=True), set()
    vision, plan = get_vision(model), default_plan(model, PIPELINE, "cpu")
    for own in (None, vision, replace(vision), replace(vision, joins_rows=False), replace(vision, projector=())):
        set_vision(model, own)
        keys.add(cache_key(model, plan, PIPELINE, ()))
    assert len(keys - {None}) == 4
