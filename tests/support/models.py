"""Tiny models with awkward sizes, short windows, soft caps that bite and no parameter left at zero."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 97

_LLAMA_LIKE = {
    "hidden_size": 24,
    "intermediate_size": 38,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
_GPT2_LIKE = {"n_embd": 24, "n_layer": 3, "n_head": 6, "n_positions": 64}
_NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_MIXED_WINDOWS = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
FAMILIES = {
    "gpt2": _GPT2_LIKE | _NO_DROPOUT | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neo": {
        "hidden_size": 24,
        "num_layers": 3,
        "num_heads": 6,
        "max_position_embeddings": 64,
        "window_size": 5,
        "attention_types": [[["global", "local", "global"], 1]],
    },
    "gptj": _GPT2_LIKE | _NO_DROPOUT | {"rotary_dim": 2},
    "gpt_neox": {key: value for key, value in _LLAMA_LIKE.items() if key != "num_key_value_heads"}
    | {"rotary_pct": 0.5},
    "llama": _LLAMA_LIKE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": _LLAMA_LIKE | {"sliding_window": 5},
    "qwen2": _LLAMA_LIKE | _MIXED_WINDOWS | {"use_sliding_window": True},
    "qwen3": _LLAMA_LIKE | {"head_dim": 6},
    "gemma2": _LLAMA_LIKE
    | _MIXED_WINDOWS
    | {
        "head_dim": 6,
        "query_pre_attn_scalar": 6,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.0,
    },
    "gemma3_text": _LLAMA_LIKE | _MIXED_WINDOWS | {"head_dim": 6, "query_pre_attn_scalar": 6},
    "phi3": _LLAMA_LIKE | {"sliding_window": 5, "original_max_position_embeddings": 64},
    "mixtral": _LLAMA_LIKE | {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 5},
}
MAIN_FAMILIES = ("gpt2", "gemma2", "mixtral")
"""Between them they have fused and separate projections, tied and untied heads, windows, soft caps and experts."""


def tiny_config(family, **changes):
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    own_names = CONFIG_MAPPING[family].attribute_map
    settings = [*(tokens | FAMILIES.get(family, _LLAMA_LIKE)).items(), *changes.items()]
    return AutoConfig.for_model(family, **{own_names.get(key, key): value for key, value in settings})


def tiny(family="gpt2", dtype=torch.float32, seed=0, **changes):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(
            tiny_config(family, **changes),
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
        )
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model


def save_tokenizer(folder):
    bytewise = Tokenizer(models.BPE())
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bytewise.train_from_iterator(["the cat sat on the mat. Answer: yes or no"] * 9, trainer)
    PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="</s>").save_pretrained(folder)


def save_with_tokenizer(folder, family="gpt2", **changes):
    save_tokenizer(folder)
    tiny(family, vocab_size=301, **changes).save_pretrained(folder)
    return folder
