"""Only the experts that run on a token count, whatever a model calls their number and however it stacks them."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from plait.models.expert_sizes import expert_sizes_in
from plait.models.structure import count_parameters, find_layers
from plait.parallel.pipeline.partition import layer_costs
from tests.support.models import tiny_config

DBRX = {
    "ffn_config": {"moe_num_experts": 8, "moe_top_k": 3, "ffn_hidden_size": 38},
    "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4},
}
GEMMA = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 10}


@pytest.mark.parametrize(
    ("family", "sizes", "active"),
    [
        ("mixtral", {"num_local_experts": 8, "num_experts_per_tok": 3}, [3, 3, 3]),
        ("gemma4_text", GEMMA, [3, 3, 3]),
        ("hunyuan_v1_moe", {"num_experts": 8, "moe_topk": [1, 4, 3], "head_dim": 4}, [1, 4, 3]),
        ("dbrx", DBRX, [3, 3, 3]),
        ("jetmoe", {"num_local_experts": 8, "num_experts_per_tok": 3}, [3, 3, 3]),
        # Its code multiplies every token by every expert.
        ("llama4_text", {"num_local_experts": 8, "num_experts_per_tok": 1}, [8, 8, 8]),
    ],
)
def test_a_blocks_cost_counts_the_active_experts(family, sizes, active):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(tiny_config(family, **sizes))
    for block, cost, expected in zip(find_layers(model), layer_costs(model)[:-1], active, strict=True):
        found = expert_sizes_in(model, block)
        assert {(each.experts, each.active) for each in found.values()} == {(8, expected)}
        idle = sum(count_parameters(model.get_submodule(name)) for name in found) * (1 - expected / 8)
        assert cost == pytest.approx(count_parameters(model.get_submodule(block)) - idle, abs=2)
