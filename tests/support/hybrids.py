"""Tiny models with recurrent layers, most with one such layer and one of attention."""

import torch

from tests.support.models import tiny

_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA2 = {"mamba_n_heads": 6, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 4, "mamba_chunk_size": 8}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
_CONV = {"layer_types": ["conv", "full_attention"]}
HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 8},
    "olmo_hybrid": _DELTA,
    "kimi_linear": _EXPERTS
    | {"layer_types": _DELTA["layer_types"], "linear_head_dim": 4, "linear_num_heads": 2, "num_key_value_heads": 6}
    | dict.fromkeys(("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 4),
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA2
    | {"layer_types": _DELTA["layer_types"], "num_local_experts": 2, "shared_intermediate_size": 8},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 48},
    "nemotron_h": {"layers_block_type": _DELTA["layer_types"], "head_dim": 4, "mamba_num_heads": 6, "mamba_head_dim": 8}
    | {"n_groups": 2, "ssm_state_size": 4, "chunk_size": 8},
    "mamba2": {"num_heads": 6, "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "num_experts": 2},
    "mamba": {"state_size": 4, "intermediate_size": 48},
    "lfm2": _CONV,
    "lfm2_moe": _CONV | _EXPERTS | {"num_dense_layers": 1},
}


def hybrid(family, dtype=torch.float64, **changes):
    return tiny(family, dtype, **{"num_hidden_layers": 2} | HYBRIDS[family] | changes).to(dtype)
