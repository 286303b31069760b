"""Tiny models with each variant of attention."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

from plait.parallel.context import cost
from tests.support.models import tiny

LATENT = {
    **{"num_key_value_heads": 6, "q_lora_rank": 12, "kv_lora_rank": 10, "first_k_dense_replace": 99},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16},
}
_TWO_KINDS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_ONE_EXPERT = {"num_local_experts": 1, "num_experts_per_tok": 1}
_SHARED = {
    **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": _TWO_KINDS["layer_types"] * 2},
    **{"sliding_window": 5, "vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 4},
}
VARIANTS = {
    "sinks": ("gpt_oss", _TWO_KINDS | _ONE_EXPERT | {"head_dim": 8}),
    "soft cap": ("gemma2", _TWO_KINDS),
    "window": ("mistral", {"head_dim": 6}),
    "chunks": (
        "llama4_text",
        {"attention_chunk_size": 5, "head_dim": 8, "moe_layers": [], "intermediate_size_mlp": 38},
    ),
    "latent": ("deepseek_v3", LATENT),
    "heads of 256": ("llama", {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 1}),
    "heads of 512": ("llama", {"head_dim": 512, "num_attention_heads": 2, "num_key_value_heads": 1}),
    "shared keys": ("gemma4_text", _SHARED | {"head_dim": 8, "global_head_dim": 16}),
}


TWO_WAY_BLOCKS = [np.arange(3, 70), np.arange(148, 150), np.arange(151, 188), np.array([190, 191, 200])]
"""In sequences of 150, 1, 37, 37 and 2 tokens: a long block, one at an end, a whole sequence, and one with a gap."""


def seen_with_blocks(lengths, window):
    """Which keys each query sees, if it also sees the later tokens of its block."""
    sequences = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    is_seen = (sequences[:, None] == sequences).tril()
    for block in TWO_WAY_BLOCKS:
        is_seen[block[:, None], block] = True
    return is_seen.triu(1 - window) if window else is_seen


def tiny_variant(name, dtype=torch.float32, **changes):
    family, settings = VARIANTS[name]
    return tiny(family, dtype, **{"num_hidden_layers": 2} | settings | changes)


@contextmanager
def force_context_attention(gathers_kv):
    """Have context parallel all-gather keys and values, or use Ulysses. Yields the calls that asked."""
    with mock.patch.object(cost, "gathers_kv", return_value=gathers_kv) as choice:
        yield choice.call_args_list
