"""Maps the settings of other trainers to plait's keys, where the spelling alone wouldn't lead there."""

import re
from collections.abc import Collection

from plait.config.optimizers import OPTIMIZERS
from plait.errors import did_you_mean

_TRAINER_KEYS = {
    "Axolotl": "base_model sequence_len sample_packing",
    "LlamaFactory": "finetuning_type cutoff_len lora_target pref_beta stage template train_dataset",
    "TRL or transformers' Trainer": "model_name_or_path dataset_name dataset_mixture per_device_train_batch_size "
    "num_train_epochs lr_scheduler_type learning_rate output_dir",
}
"""The keys by which each trainer's config is recognised. The first two also have those of the last."""

_BY_FULL_KEY = {
    "model.lora.r": "model.lora.rank",
    "ppo.kl_coef": "ppo.beta",
    "ppo.epsilon": "ppo.cliprange",
    "grpo.cliprange": "grpo.epsilon",
    "grpo.epochs": "grpo.num_iterations",
    "grpo.kl_coef": "grpo.beta",
    "ppo.reward_funcs": "ppo.reward",
    "optimizer.epsilon": "optimizer.eps",
    "optimizer.type": "optimizer.name",
    "optimizer.param_groups": "optimizer.groups",
    "model.path": "model.name",
    "model.dtype": "train.precision",
    "data.path": "data.train",
    "data.name": "data.train",
    **dict.fromkeys(("data.val", "data.valid", "data.validation", "data.test"), "data.eval"),
    "model.tokenizer": "tokenizer.name",
    "adapter": "model.lora",
    "output.path": "output.dir",
    "dtype": "train.precision",
    "epochs": "train.epochs",
    "lora.r": "model.lora.rank",
    "stage": "train.objective",
    "layout.stage": "layout.zero",
    "tokens": "tokenizer.add_tokens",
    "tokenizer.tokens": "tokenizer.add_tokens",
}

_ALIASES = {
    "model.name": "model_name_or_path model_name base_model",
    "model.revision": "model_revision revision_of_model",
    "model.config": "model_config overrides_of_model_config",
    "model.lora.adapter": "adapter_name_or_path lora_model_dir",
    "tokenizer.name": "tokenizer_name tokenizer_name_or_path tokenizer_config",
    "tokenizer.add_tokens": "additional_special_tokens add_special_tokens",
    "tokenizer.chat_template": "template chat_template_jinja chat_template_path",
    "model.lora": "use_peft",
    "model.lora.rank": "lora_r lora_rank",
    "model.lora.alpha": "lora_alpha",
    "model.lora.dropout": "lora_dropout",
    "model.lora.dora": "use_dora peft_use_dora",
    "model.lora.rslora": "use_rslora peft_use_rslora",
    "model.lora.targets": "target_modules lora_target_modules lora_target lora_target_parameters target_parameters",
    "model.lora.train_also": "modules_to_save lora_modules_to_save additional_target",
    "data.train": "dataset datasets dataset_name train_file dataset_mixture pretraining_dataset",
    "data.eval": "validation_file eval_dataset val_set_size val_size test_datasets test_split_size",
    "data.max_length": "max_seq_length block_size sequence_len cutoff_len",
    "data.deduplicate": "dataset_exact_deduplication",
    "data.min_length": "min_sample_len",
    "data.overlong": "excess_length_strategy",
    "data.streaming": "dataset_streaming",
    "layout.replicas": "dp_replicate_size",
    "layout.data": "dp data_parallel_size num_processes",
    "layout.context": "cp cp_size context_parallel context_parallel_size context_parallel_degree sp_size "
    "sequence_parallel_size sequence_parallel_degree ulysses_sequence_parallel_size",
    "layout.expert": "ep ep_size expert_parallel_size expert_model_parallel_size",
    "layout.tensor": "tp tp_size tensor_parallel_size tensor_model_parallel_size",
    "layout.pipeline": "pp pp_size pipeline_parallel_size pipeline_model_parallel_size",
    "layout.zero": "zero_stage fsdp",
    "layout.recompute": "gradient_checkpointing activation_checkpointing",
    "layout.offload_activations": "activation_offloading activation_offload enable_activation_offloading "
    "enable_activation_offload cpu_checkpointing",
    "layout.tile_tokens": "tiled_mlp",
    "train.objective": "rl",
    "train.batch_size": "train_batch_size global_batch_size",
    "train.epochs": "num_train_epochs num_epochs",
    "train.steps": "max_steps",
    "train.precision": "bf16 fp16 mixed_precision torch_dtype bfloat16 float16 float32",
    "train.clip": "max_grad_norm gradient_clipping",
    "train.eval_every": "eval_steps eval_strategy evaluation_strategy",
    "train.patience": "early_stopping_patience early_stopping_steps",
    "train.profile": "profiler_steps enable_torch_profiler",
    "train.sample_prompts": "generate_samples",
    "train.device": "use_cpu",
    "optimizer.name": "optim",
    "optimizer.lr": "learning_rate",
    "optimizer.groups": "lr_groups embedding_lr embedding_learning_rate",
    "optimizer.betas": "adam_beta1 adam_beta2",
    "optimizer.eps": "adam_epsilon",
    "optimizer.schedule": "lr_scheduler_type lr_scheduler scheduler",
    "optimizer.warmup": "warmup_steps warmup_ratio",
    "generate.max_new_tokens": "max_new_tokens max_completion_length response_length",
    **{f"generate.{name}": name for name in ("do_sample", "num_beams", "temperature", "top_k", "top_p")},
    **{f"generate.{name}": name for name in ("min_p", "repetition_penalty")},
    "dpo.beta": "dpo_beta",
    "dpo.loss_type": "dpo_loss_type",
    "orpo.beta": "orpo_alpha",
    "kto.desirable_weight": "kto_desirable_weight kto_chosen_weight",
    "kto.undesirable_weight": "kto_undesirable_weight kto_rejected_weight",
    "ppo.epochs": "num_ppo_epochs ppo_epochs",
    "grpo.group_size": "num_generations",
    "grpo.epsilon": "epsilon_low clip_ratio_low",
    "grpo.epsilon_high": "clip_ratio_high",
    "grpo.loss_type": "loss_agg_mode",
    "grpo.mask_truncated_completions": "overlong_filter",
    "grpo.dynamic_sampling": "dynamic_sample filter_groups",
    "grpo.max_sampling_rounds": "max_resample_times max_num_gen_batches",
    "data.shuffle": "shuffle_dataset",
    "tokenizer.template_kwargs": "chat_template_kwargs",
    "grpo.reward": "reward_funcs",
    "grpo.environment": "environment_factory",
    "grpo.max_turns": "max_tool_calling_iterations",
    "output.dir": "output_dir",
    "output.save_every": "save_steps save_strategy",
    "output.keep": "save_total_limit",
    "output.loggers": "report_to use_wandb use_tensorboard",
    "output.best": "metric_for_best_model",
    "output.hub": "hub_model_id",
}
"""Other trainers' settings have no sections, so these are recognised in any section."""
_BY_NAME = {name: key for key, names in _ALIASES.items() for name in names.split()}

_ADVICE = {
    **dict.fromkeys(
        ("gradient_accumulation_steps", "per_device_train_batch_size", "micro_batch_size"),
        "Set train.batch_size to the rows of a whole step, over all ranks. layout.micro_batch_tokens splits it.",
    ),
    "resume_from_checkpoint": "To resume, run the same command with the same output.dir.",
    "deepspeed": "`plait convert CONFIG` turns a DeepSpeed config into a recipe.",
    **dict.fromkeys(
        ("packing", "sample_packing", "neat_packing"),
        "Drop it: rows are packed wherever the model allows. For steps of a number of tokens, set train.batch_tokens.",
    ),
    **dict.fromkeys(("pref_beta", "rl_beta"), "Set the objective's own beta, such as dpo.beta or kto.beta."),
    **dict.fromkeys(("train_on_inputs", "train_on_prompt"), "To train on the prompts too, set data.targets=all."),
    **dict.fromkeys(("assistant_only_loss", "completion_only_loss"), "That is the default, data.targets=replies."),
    "mask_history": "Set data.targets=last_reply.",
    **dict.fromkeys(("dataset_text_field", "text_column"), "Name the column as data.columns.text."),
    "field_messages": "Name the column as data.columns.messages.",
    "max_samples": "Give the source a slice, as in \"data.train={path: rows.jsonl, split: '[:1000]'}\".",
    **dict.fromkeys(("reinit_weights", "train_from_scratch"), "Set model.pretrained=false."),
    "finetuning_type": "For LoRA, set model.lora=true. Without it, all weights train.",
    "lora_target_linear": "That is the default, model.lora.targets=all-linear.",
    "unfrozen_parameters": "Name the others in model.freeze, as in 'model.freeze=re:(?!lm_head).*'.",
    "freeze_vision_tower": "The tower is frozen unless you set model.train_vision=true.",
    "special_tokens": "Set tokenizer.eos_token, and give new tokens in tokenizer.add_tokens. plait pads nothing.",
    "tiled_mlp_num_shards": "Set layout.tile_tokens to the tokens in one tile.",
    "evals_per_epoch": "Give the interval in epochs: for four in each, 'train.eval_every=0.25 epochs'.",
    "saves_per_epoch": "Give the interval in epochs: for two in each, 'output.save_every=0.5 epochs'.",
    "cosine_min_lr_ratio": "Set optimizer.min_lr to the rate itself.",
    "load_best_model_at_end": "Set output.best=eval_loss.",
    "hub_private_repo": "An upload is private unless you set output.hub_public=true.",
    **dict.fromkeys(("hub_token", "hf_hub_token"), "A recipe holds no secrets. Run `hf auth login`, or set HF_TOKEN."),
    "ds_type": "Drop it: a file's name says what its format is.",
    "relora": "plait has no ReLoRA.",
    "push_to_hub": "Set output.hub=OWNER/NAME.",
    **dict.fromkeys(("load_in_4bit", "bnb_4bit_quant_type"), "Set model.quantize=nf4, with model.lora."),
    "load_in_8bit": "Set model.quantize=int8, with model.lora.",
    **dict.fromkeys(("quantization_bit", "quantization_config"), "Set model.quantize to nf4 or int8, with model.lora."),
    "loraplus_lr_ratio": "Give B its rate: \"optimizer.groups=[{parameters: ['*.lora_B.*'], lr: 1e-3}]\".",
    "reward_weights": 'Give each reward its weight, as in "grpo.reward=[{name: a.py:f, weight: 0.5}]".',
    **dict.fromkeys(
        ("generation_batch_size", "steps_per_generation"),
        "A step samples grpo.group_size completions for each of train.batch_size prompts, and updates on them all "
        "grpo.num_iterations times.",
    ),
    "generation_kwargs": "Set each in the section generate, such as generate.top_p=0.9.",
    **dict.fromkeys(("log_completions", "num_completions_to_print"), "Drop it: some go to samples.jsonl at each step."),
    "logging_steps": "Drop it: every step is logged.",
}

_IMPLEMENTATIONS = r"paged|torch|fused|apex|bnb|hf|npu|xla|32bit|[-_]"
"""The parts of a name such as `paged_adamw_32bit` that say only how the optimizer is run."""


def suggest_key(key: str) -> str | None:
    """Returns a sentence that says what to set in place of an unknown key, if it is another trainer's."""
    name = key.rpartition(".")[2]
    plait_key = _BY_FULL_KEY.get(key) or _BY_NAME.get(name)
    return f"Did you mean {plait_key}?" if plait_key else _ADVICE.get(name)


def suggest_optimizer(name: str) -> str | None:
    """Returns a sentence that says what to set in place of another trainer's name for an optimizer that plait has."""
    words = re.sub(_IMPLEMENTATIONS, "", name.lower())
    if (own := {"adam8bit": "adamw8bit"}.get(words, words)) not in OPTIMIZERS:
        return did_you_mean(name, OPTIMIZERS, "optimizer.name=").strip() or None
    paging = " To keep its state in host memory, set layout.offload=optimizer." if "paged" in name.lower() else ""
    return f"Did you mean optimizer.name={own}?{paging}"


def detect_trainer(keys: Collection[str]) -> str | None:
    """Returns the trainer whose config has these top-level keys, if it is a known one."""
    return next((name for name, known in _TRAINER_KEYS.items() if any(key in keys for key in known.split())), None)
