"""What each of TRL's trainers adds to TrainingArguments, with the defaults of TRL 1.21. PPO's are those of its last."""

from dataclasses import dataclass, field
from typing import Any

from plait.tools.convert.core import NO_SUCH_FEATURE, TUNING, NonNegativeFloat, NonNegativeInt, PositiveInt


@dataclass(frozen=True)
class Trainer:
    objective: str
    defaults: dict[str, Any]
    carried: dict[str, tuple[str, Any]] = field(default_factory=dict)
    """For each key that is copied as it is, the recipe's key and the type of its value."""
    read: str = ""
    """The keys that need code."""
    unsupported: str = ""
    """Rules for `RecipeDraft.refuse_changes`."""
    dropped: dict[str, str] = field(default_factory=dict)

    @property
    def keys(self) -> list[str]:
        """Globs of all its keys."""
        rules = " ".join([self.read, self.unsupported, *self.dropped.values()]).split()
        return [*self.carried, *(rule.partition("=")[0] for rule in rules)]


def _in(section: str, kind: Any, names: str) -> dict[str, tuple[str, Any]]:
    return {name: (f"{section}.{name}", kind) for name in names.split()}


_Number = NonNegativeFloat
_ROWS = {"learning_rate": 1e-6, "max_length": 1024}
_OLD_LIMITS = {"TRL no longer has it; rows are cut at data.max_length": "max_prompt_length"}
_PAIRS = {
    "TRL no longer has it; rows are cut at data.max_length": "max_prompt_length max_completion_length",
    "plait samples at evaluations if train.sample_prompts is set": "generate_during_eval",
    TUNING: "precompute_ref_* use_logits_to_keep use_liger_loss padding_free",
}
_REFERENCE = "sync_ref_model"
_IDLE_SYNC = {"the reference never changes": "ref_model_mixup_alpha ref_model_sync_steps"}
_SAMPLING = {
    **_in("generate", _Number, "temperature top_p min_p repetition_penalty"),
    "top_k": ("generate.top_k", NonNegativeInt),
    "max_completion_length": ("generate.max_new_tokens", PositiveInt),
    "shuffle_dataset": ("data.shuffle", bool),
}
_SAMPLER = {
    "the training ranks sample, unless rollout.server names a vLLM server": "use_vllm vllm_[!s]* vllm_server_*",
    TUNING: "ds3_gather_for_generation cache_implementation *transformers_continuous_batching* use_transformers_paged "
    "use_liger_loss cast_lm_head_to_fp32",
    "some samples go to samples.jsonl at each step": "log_completions* log_multimodal log_unique_prompts "
    "num_completions_to_print wandb_log_unique_prompts",
    "TRL's command has no tools to call": "max_tool_calling_iterations",
    **_OLD_LIMITS,
}
_SFT_DROPPED = {
    TUNING: "padding_free eval_packing num_of_sequences chars_per_token dataset_batch_size",
    "TRL no longer reads it": "add_special_tokens append_concat_token",
    "data.shuffle orders the rows anew in each epoch": "shuffle_dataset",
    "plait finds the columns of token ids by itself": "skip_prepare_dataset",
}
_SFT_KEYS = "packing packing_strategy max_seq_length dataset_text_field completion_only_loss assistant_only_loss"
_TEACHER = {"teacher_model_name_or_path": ("distill.teacher", str), "beta": ("distill.beta", _Number)}

TRAINERS = {
    "sft": Trainer(
        "sft",
        {"learning_rate": 2e-5, "max_length": 1024},
        read=f"{_SFT_KEYS} loss_type",
        unsupported="loss_type=nll|chunked_nll",
        dropped=_SFT_DROPPED,
    ),
    "dpo": Trainer(
        "dpo",
        _ROWS | {"beta": 0.1},
        _in("dpo", _Number, "beta"),
        read="loss_type",
        unsupported=f"{_REFERENCE} loss_weights=1 ld_alpha=1 f_divergence_type=reverse_kl label_smoothing "
        "use_weighting rpo_alpha reference_free",
        dropped={**_PAIRS, **_IDLE_SYNC, "it is for another loss": "f_alpha_divergence_coef discopop_tau"},
    ),
    "kto": Trainer(
        "kto",
        _ROWS | {"beta": 0.1, "train_sampling_strategy": "sequential"},
        _in("kto", _Number, "beta desirable_weight undesirable_weight") | _in("kto", str, "loss_type"),
        unsupported=_REFERENCE,
        dropped=_PAIRS | _IDLE_SYNC,
    ),
    "orpo": Trainer("orpo", _ROWS | {"beta": 0.1}, _in("orpo", _Number, "beta"), dropped=_PAIRS),
    "cpo": Trainer(
        "dpo",
        _ROWS | {"beta": 0.1, "cpo_alpha": 1.0, "simpo_gamma": 0.5, "loss_type": ["sigmoid"]},
        _in("dpo", _Number, "beta cpo_alpha simpo_gamma"),
        read="loss_type",
        unsupported="label_smoothing alpha",
        dropped=_PAIRS,
    ),
    "reward": Trainer("reward", _ROWS | {"learning_rate": 1e-4}, _in("reward", _Number, "center_rewards_coefficient")),
    "grpo": Trainer(
        "grpo",
        {"learning_rate": 1e-6, "num_generations": 8, "max_completion_length": 512},
        {
            **_SAMPLING,
            "num_generations": ("grpo.group_size", PositiveInt),
            **_in("grpo", _Number, "beta epsilon epsilon_high"),
            **_in("grpo", PositiveInt, "num_iterations"),
            **_in("grpo", str, "loss_type importance_sampling_level"),
            **_in("grpo", bool, "mask_truncated_completions"),
        },
        read="reward_funcs reward_model_name_or_path reward_weights scale_rewards generation_batch_size "
        "steps_per_generation generation_kwargs chat_template_kwargs",
        unsupported=f"{_REFERENCE} delta top_entropy_quantile=1 entropy_coef use_adaptive_entropy "
        "multi_objective_aggregation=sum_then_normalize off_policy_mask_threshold use_bias_correction_kl=true "
        "vllm_structured_outputs_regex",
        dropped={
            **_SAMPLER,
            **_IDLE_SYNC,
            "it is for another loss": "sapo_* vespo_* entropy_coef_* entropy_target",
            "an evaluation samples one completion for each prompt": "num_generations_eval",
        },
    ),
    "distill": Trainer(
        "distill",
        {"learning_rate": 1e-6, "max_completion_length": 512, "beta": 1.0, "lmbda": 1.0},
        {**_SAMPLING, **_TEACHER, **_in("distill", _Number, "temperature"), "lmbda": ("distill.on_policy", _Number)},
        read="generation_kwargs chat_template_kwargs",
        unsupported="teacher_model_revision=main vllm_structured_outputs_regex",
        dropped=_SAMPLER,
    ),
    "gkd": Trainer(
        "distill",
        {"learning_rate": 2e-5, "max_length": 1024, "temperature": 0.9, "lmbda": 0.5, "beta": 0.5}
        | {"max_new_tokens": 128},
        {
            **_TEACHER,
            **_in("generate", _Number, "temperature"),
            **_in("generate", PositiveInt, "max_new_tokens"),
            "lmbda": ("distill.on_policy", _Number),
        },
        read="max_seq_length",
        unsupported="seq_kd packing",
        dropped=_SFT_DROPPED,
    ),
    "ppo": Trainer(
        "ppo",
        {"learning_rate": 3e-6, "temperature": 0.7, "response_length": 53},
        {
            **_in("ppo", _Number, "cliprange cliprange_value vf_coef gamma lam"),
            **_in("ppo", PositiveInt, "num_mini_batches"),
            **_in("generate", _Number, "temperature"),
            "response_length": ("generate.max_new_tokens", PositiveInt),
            "num_ppo_epochs": ("ppo.epochs", PositiveInt),
            "kl_coef": ("ppo.beta", _Number),
            "reward_model_path": ("ppo.reward", str),
        },
        read="total_episodes sft_model_path",
        unsupported="missing_eos_penalty whiten_rewards kl_estimator=k1 stop_token=eos stop_token_id",
        dropped={TUNING: "local_rollout_forward_batch_size num_sample_generations ds3_gather_for_generation"},
    ),
}

UNSUPPORTED = {
    "plait cuts a row at its end": "truncation_mode=keep_start",
    NO_SUCH_FEATURE: "is_encoder_decoder lora_task_type=causal_lm|seq_cls",
}
DROPPED = {
    "plait chooses its attention kernels, and checks them": "attn_implementation",
    "weights train in fp32, and compute in train.precision; output.dtype is the export's": "dtype torch_dtype",
    "plait pads nothing that the model sees": "pad_token padding_value pad_to_multiple_of label_pad_token_id",
    "plait tokenizes on all cores": "dataset_num_proc",
    "the recipe sets no environment variables": "env",
    TUNING: "ignore_bias_buffers device_map low_cpu_mem_usage",
}
"""These and `UNSUPPORTED` hold for all trainers."""
