"""The types of the census, and the config that each is checked with."""

import copy
import re

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

GROUPS = {
    "causal": sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "image-text": sorted(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
TYPES = sorted({name for names in GROUPS.values() for name in names})

# Settings that some default configs leave open, and without which the stock model doesn't run.
OPEN_SETTINGS = {
    "head_dim": 64,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "default_language": "en_XX",
}
# Those that plait's refusals ask for.
REMEDIES = {"layerdrop": 0.0, "decoder_layerdrop": 0.0, "rescale_every": 0}


def _text(**settings):
    return {"text_config": settings}


def _rope(**settings):
    return {"rope_type": "default", "rope_theta": 10000.0, **settings}


_GLM4V = _text(rope_parameters=_rope(partial_rotary_factor=0.5, mrope_section=[8, 12, 12]))
_COMPASS = {"rope_parameters": {"full_attention": _rope(mrope_section=[24, 20, 20])}}
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "rope_parameters": _rope(partial_rotary_factor=0.25),
}
COMPLETIONS = {
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
    "chameleon": {"vocabulary_map": {"<image>": 8711, "IMGIMGAZ": 4}},
    "cohere_compass": _text(**_COMPASS),
    "cohere_compass_text": _COMPASS,
    "dbrx": {
        "attn_config": {"kv_n_heads": 8, "clip_qkv": 8, "rope_theta": 500000},
        "ffn_config": {"moe_top_k": 4, "moe_num_experts": 16},
    },
    "deepseek_ocr2": _text(num_hidden_layers=12, mlp_layer_types=["dense"] + ["sparse"] * 11),
    "diffusion_gemma": _text(num_experts=128, top_k_experts=8, moe_intermediate_size=704),
    "emu3": {"vocabulary_map": {"<image>": 151646, "<|extra_200|>": 151846}},
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "glm46v": _GLM4V,
    "glm4_moe": {"head_dim": 128},
    "glm4v": _GLM4V,
    "glm4v_moe": _text(head_dim=128),
    "glmga": _GLM4V,
    "granite4_vision": {"downsample_rate": "4/8", "deepstack_layer_map": [[-1, 0]]},
    "hunyuan_vl": _text(head_dim=128, rope_parameters=_rope(mrope_section=[16] * 4)),
    "janus": {"vision_config": {"projection_dim": 4096}},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "llama4": {"vision_config": {"hidden_size": 1408, "vision_output_dim": 4096}},
    "ovis2": {"hidden_size": 4096},
    "perception_lm": {"vision_config": {"model_args": {"embed_dim": 1024}}},
    "qianfan_ocr": {"vision_config": {"drop_path_rate": 0.0}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 151652},
    "qwen2_vl": {"vision_config": {"hidden_size": 8192}},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 151652},
    "qwen4_exp": _text(**_INDEXER),
    "qwen4_exp_text": _INDEXER,
    "step3p7": _text(sliding_window=512),
}
"""What a type's default config lacks, and stock transformers needs to build or run the whole model."""

_GEMMA3N = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
}
SHORTENED = {
    "gemma3n": _text(**_GEMMA3N),
    "gemma3n_text": _GEMMA3N,
    "gpt_neox_japanese": {"num_hidden_layers": 3},
    "kolibri1_1": {"num_hidden_layers": 20},
    "zamba": {"num_hidden_layers": 14},
}
"""Fewer layers of the same kinds, for types whose tiny model would keep dozens."""

_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
AS_MIXTURES = {
    "doge": {"is_moe": True},
    "gemma4": COMPLETIONS["gemma4"] | _text(**_GEMMA4_EXPERTS),
    "gemma4_text": _GEMMA4_EXPERTS,
    "hunyuan_v1_moe": {"num_experts": 64, "moe_topk": 8},
}
"""What turns the experts on, in types whose default config has none."""


def default_config(model_type):
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy((COMPLETIONS | SHORTENED | AS_MIXTURES).get(model_type, {}))
    )
    text = config.get_text_config(decoder=True)
    text.update({key: value for key, value in OPEN_SETTINGS.items() if vars(text).get(key, 0) is None})
    text.update({key: value for key, value in (REMEDIES | {"is_decoder": True}).items() if key in vars(text)})
    if hasattr(tower := getattr(config, "vision_config", None), "out_hidden_size"):
        tower.out_hidden_size = text.hidden_size
    return config


def is_mixture(model_type):
    """Tell it from the config alone, so that the census shows a mixture that plait takes for dense."""
    try:
        return _counts_experts(default_config(model_type).get_text_config(decoder=True).to_dict())
    except Exception:  # it has no default config
        return False


def _counts_experts(settings):
    return any(
        _counts_experts(value)
        if isinstance(value, dict)
        else re.search("(num|n)_(local_|routed_)?experts$", str(key)) and (value or 0) > 1
        for key, value in settings.items()
    )
