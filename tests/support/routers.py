"""A mixture whose routers transformers keeps in fp32."""

import torch
from transformers import AutoModelForCausalLM

from tests.support.models import tiny


def ernie(folder):
    """Its routers' biases choose the experts, by more than rounding can move. In bf16 they would all be 34."""
    model = tiny("ernie4_5_moe", moe_num_experts=8, moe_k=2, moe_intermediate_size=16, moe_layer_start_index=0)
    for block in model.model.layers:
        block.mlp.gate.weight.data /= 100
        block.mlp.gate.moe_statics.e_score_correction_bias.data[:] = 34 + torch.randperm(8) / 64
    model.save_pretrained(folder)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    (narrow := AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **eager)).save_pretrained(folder)
    for block in narrow.model.layers:
        block.mlp.gate.moe_statics.requires_grad_(False)
    return narrow
