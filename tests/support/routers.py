"""A mixture whose routers transformers keeps in fp32, and counting what routers choose."""

from contextlib import ExitStack
from functools import partial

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


@torch.no_grad()
def tokens_per_expert(model, batch):
    """By the name of each experts module, what it is given as the unmodified model runs each row alone."""
    counts = {}

    def count(name, experts, args):
        counts[name] = counts.get(name, 0) + args[1].flatten().bincount(minlength=experts.num_experts)

    with ExitStack() as stack:
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                stack.enter_context(module.register_forward_pre_hook(partial(count, name)))
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
            model(input_ids=ids[None, mask.bool()], use_cache=False)
    return counts
