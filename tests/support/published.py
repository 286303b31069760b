"""Toys with the awkward traits of published checkpoints, in folders that are laid out as those are."""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.models import save_tokenizer

VOCABULARY = 320
"""The tokenizer's ids end before 300, and those that stand for images and sound begin at 310."""
PER_LAYER_GATES = r"right: \S+per_layer_input_gate, \S+per_layer_projection\. "
"""Matches the warning that tensor parallel leaves only these small layers of Gemma whole."""

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"

_QWEN3_5 = {
    "model_type": "qwen3_5",
    "text_config": TEXT
    | {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention"] * 3 + [_FULL],
        "num_key_value_heads": 2,
        "head_dim": 24,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "attn_output_gate": True,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [1, 1, 1],
            "mrope_interleaved": True,
        },
    },
    "vision_config": {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 32,
        "num_position_embeddings": 16,
    },
    "image_token_id": 310,
    "video_token_id": 311,
    "vision_start_token_id": 312,
    "vision_end_token_id": 313,
}
_GEMMA4_TEXT = TEXT | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 3.0}
_GEMMA4 = {
    "model_type": "gemma4",
    "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    "image_token_id": 310,
    "video_token_id": 311,
    "audio_token_id": 312,
    "boi_token_id": 313,
    "eoi_token_id": 314,
    "boa_token_id": 315,
    "eoa_token_index": 316,
}
_GEMMA4_E2B = _GEMMA4 | {
    "text_config": _GEMMA4_TEXT
    | {
        "num_hidden_layers": 6,
        "layer_types": [_SLIDING, _SLIDING, _FULL] * 2,
        "num_kv_shared_layers": 3,
        "num_key_value_heads": 1,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 4,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "audio_config": {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "subsampling_conv_channels": [8, 4],
        "output_proj_dims": 16,
    },
}
_GEMMA4_MOE = _GEMMA4 | {
    "text_config": _GEMMA4_TEXT
    | {
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, _SLIDING, _FULL],
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "use_bidirectional_attention": "vision",
    }
}
_MISTRAL3 = {
    "model_type": "mistral3",
    "text_config": TEXT
    | {
        "model_type": "ministral3",
        "num_hidden_layers": 3,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "rope_parameters": _YARN
        | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    },
    "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 16},
    "image_token_index": 310,
    "tie_word_embeddings": False,
}
_GPT_OSS = TEXT | {
    "model_type": "gpt_oss",
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 5,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "rope_parameters": _YARN | {"rope_theta": 150000.0, "truncate": False},
}
_DEEPSEEK_V3 = TEXT | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "n_group": 2,
    "topk_group": 1,
    "num_experts_per_tok": 2,
    "num_nextn_predict_layers": 1,
    "rope_parameters": _YARN | {"rope_theta": 10000.0, "mscale": 1.0, "mscale_all_dim": 1.0},
}
PUBLISHED = {
    "qwen3_5": _QWEN3_5,
    "gemma4_e2b": _GEMMA4_E2B,
    "gemma4_moe": _GEMMA4_MOE,
    "mistral3": _MISTRAL3,
    "gpt_oss": _GPT_OSS,
    "deepseek_v3": _DEEPSEEK_V3,
}


def published_config(name):
    return AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name]))


def published_model(name, dtype=torch.float32):
    """The toy as its published class, with no parameter left at zero."""
    auto = AutoModelForImageTextToText if "vision_config" in PUBLISHED[name] else AutoModelForCausalLM
    return perturbed(auto, published_config(name), dtype)


def perturbed(auto, config, dtype):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=dtype, attn_implementation="eager", experts_implementation="eager")
        for key, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.isfinite().all():
                tensor += (0.02 if "e_score" in key else 0.1) * torch.randn_like(tensor)
    return model


def save_published(folder, name, dtype=torch.bfloat16):
    """Write the toy with a tokenizer, its processor's settings, and the tensors that transformers ignores.

    transformers itself writes Mistral 3's keys in their legacy form, and DeepSeek's experts one by one.
    """
    folder, model = Path(folder), published_model(name, dtype)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    tensors = stored_tensors(folder)
    if name in _AS_PUBLISHED:
        save_file(_AS_PUBLISHED[name](tensors), folder / "model.safetensors", {"format": "pt"})
    if "vision_config" in PUBLISHED[name]:
        (folder / "preprocessor_config.json").write_text(json.dumps({"patch_size": 4, "do_resize": True}))
    return folder


def stored_tensors(folder):
    """Every tensor in a folder's files, under the name that it has there."""
    return {key: own for file in sorted(Path(folder).glob("*.safetensors")) for key, own in load_file(file).items()}


def load_stock(folder, dtype=torch.float64):
    """Open a folder with transformers alone, as the class that its config names."""
    (name,) = json.loads((Path(folder) / "config.json").read_text())["architectures"]
    model, found = getattr(transformers, name).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not found["missing_keys"]
    for key, tensor in model.state_dict(keep_vars=True).items():
        if (tensor.dtype, dtype) == (torch.float32, torch.float64):  # transformers has rounded a router to fp32
            tensor.data = stored_tensors(folder)[key].double()
    return model


def _like(tensors, prefix, new_prefix):
    """Other values in the shapes of the tensors under `prefix`."""
    return {
        new_prefix + key.removeprefix(prefix): tensor.flip(-1)
        for key, tensor in tensors.items()
        if key.startswith(prefix)
    }


def _with_qwen_mtp(tensors):
    text = "model.language_model."
    extra = _like(tensors, f"{text}layers.3.", "mtp.layers.0.")
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        extra |= _like(tensors, f"{text}norm.", f"mtp.{norm}.")
    return tensors | extra | _like(tensors, f"{text}layers.0.mlp.down_proj.", "mtp.fc.")


def _with_unused_kv_projections(tensors):
    """The files have key and value projections even for the layers that reuse another's."""
    extra, layers = {}, "model.language_model.layers"
    for layer in range(3):
        for name in ("k_proj", "v_proj", "k_norm"):
            extra |= _like(tensors, f"{layers}.{layer}.self_attn.{name}.", f"{layers}.{layer + 3}.self_attn.{name}.")
    return tensors | extra


def _with_deepseek_mtp(tensors):
    """The prediction layer is stored as one more layer, with copies of the embedding and the head.

    Only the routers' biases are in fp32.
    """
    sources = {
        "": "model.layers.2.",
        "embed_tokens.": "model.embed_tokens.",
        "enorm.": "model.norm.",
        "hnorm.": "model.norm.",
        "eh_proj.": "model.layers.0.mlp.down_proj.",
        "shared_head.norm.": "model.norm.",
        "shared_head.head.": "lm_head.",
    }
    extra = [_like(tensors, source, f"model.layers.3.{name}") for name, source in sources.items()]
    tensors = tensors | {key: tensor for own in extra for key, tensor in own.items()}
    dtype = tensors["lm_head.weight"].dtype
    return {key: tensor.float() if "e_score" in key else tensor.to(dtype) for key, tensor in tensors.items()}


_AS_PUBLISHED = {
    "qwen3_5": _with_qwen_mtp,
    "gemma4_e2b": _with_unused_kv_projections,
    "deepseek_v3": _with_deepseek_mtp,
}
