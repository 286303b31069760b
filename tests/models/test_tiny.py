"""The tiny models of configs with published sizes keep each kind of layer, and load back once they are saved."""

import pytest
import torch
from transformers import AutoConfig

from plait import compat
from plait.models.structure import count_parameters, find_layers
from plait.models.tiny import shrink
from plait.models.wrappers import auto_class
from tests.support.marks import sweep_except

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4_E2B = {
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_key_value_heads": 1,
    "layer_types": [SLIDING, SLIDING, SLIDING, SLIDING, FULL] * 7,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
QWEN3_5_ROPE = {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
# Each has the settings in which a published config differs from the default one, and its tiny model's layers.
CONFIGS = {
    "qwen3_5": (
        {
            "text_config": {
                "hidden_size": 1024,
                "num_attention_heads": 8,
                "num_key_value_heads": 2,
                "rope_parameters": QWEN3_5_ROPE,
            }
        },
        4,
    ),
    "qwen2_5_vl": ({"text_config": {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}}, 2),
    "gemma4": ({"text_config": GEMMA4_E2B, "vision_config": {}, "audio_config": {}}, 20),
    "gemma3n": ({}, 25),
    "mistral3": ({}, 2),
    "mllama": ({}, 4),
    "idefics2": ({}, 2),
    "gpt_oss": ({}, 2),
    "deepseek_v3": ({}, 4),
    "glm4_moe": ({"head_dim": 128, "attention_bias": True}, 2),
    "lfm2_moe": ({"layer_types": ["conv", "conv", FULL, "conv"] * 8}, 4),
    "dbrx": (
        {"d_model": 6144, "n_heads": 48, "attn_config": {"kv_n_heads": 8, "clip_qkv": 8, "rope_theta": 500000}},
        2,
    ),
}


def on_meta(model_type):
    config = AutoConfig.for_model(model_type, **CONFIGS[model_type][0])
    with torch.device("meta"), compat.without_timm():
        return auto_class(config).from_config(config, attn_implementation="eager")


@pytest.mark.parametrize("model_type", sweep_except(CONFIGS, "qwen2_5_vl", "idefics2"))
def test_a_published_config_shrinks_to_a_model_that_loads_back(model_type, tmp_path):
    small = shrink(on_meta(model_type), is_saved=True)
    assert len(find_layers(small)) == CONFIGS[model_type][1]
    assert count_parameters(small) < 5_000_000
    small.save_pretrained(tmp_path)
    with compat.without_timm():
        loaded = type(small).from_pretrained(tmp_path, attn_implementation="eager", experts_implementation="eager")
    ids = torch.arange(3, 20)[None]
    torch.testing.assert_close(loaded(input_ids=ids).logits, small(input_ids=ids).logits)


def test_layers_that_share_keys_and_values_are_the_same_in_the_tiny_model():
    def kinds(model):
        layers = [model.get_submodule(name).self_attn for name in find_layers(model)]
        return [(layer.layer_type, layer.is_kv_shared_layer) for layer in layers]

    model = on_meta("gemma4")
    small = kinds(shrink(model))
    assert small == kinds(model)[: len(small)]
    assert {*small} == {(kind, shares) for kind in (SLIDING, FULL) for shares in (False, True)}
