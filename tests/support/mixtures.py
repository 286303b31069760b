"""Tiny mixtures of experts, whose numbers of experts two ranks don't divide."""

import torch

from tests.support.models import tiny

_DEEPSEEK_LIKE = {
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 10,
    "first_k_dense_replace": 1,
}
MIXTURES = {
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 10, "head_dim": 6},
    "mixtral": {},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 6, "sliding_window": 5},
    "deepseek_v3": _DEEPSEEK_LIKE
    | {"num_key_value_heads": 6, "q_lora_rank": 12, "kv_lora_rank": 8}
    | {"qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 4},
    "glm4_moe": _DEEPSEEK_LIKE | {"head_dim": 8},
    "granitemoe": {"num_local_experts": 7, "num_experts_per_tok": 3, "residual_multiplier": 0.5},
}


def tiny_mixture(family, dtype=torch.float64, **changes):
    return tiny(family, dtype, **MIXTURES[family] | changes).to(dtype)  # some routers are created in fp32
