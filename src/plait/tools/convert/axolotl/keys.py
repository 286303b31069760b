"""Axolotl's keys that aren't carried over: those that have no effect in plait, and those that are refused."""

from plait.tools.convert.core import LAUNCH, LOGGING, NO_SUCH_FEATURE, OWN_CONTEXT_PARALLEL, SAVING, TUNING
from plait.tools.convert.training_arguments import NOT_TRAINING, SECRET

SECRETS = {SECRET: "token *auth_token hf_token *api_key *_secret *password* *_webhook_url"}

_KERNELS = "plait chooses its own kernels"
HARMLESS_PLUGINS = ("liger", "cut_cross_entropy", "kernels", "expert_parallel", "swanlab", "lm_eval")
"""The packages in `axolotl.integrations` that leave the loss and the updates as they are."""

REFUSED = {
    "plait has no such objective": "process_reward_model ebft diffusion use_eaft kd_trainer rpo_alpha dpo_norm_loss "
    "dpo_use_weighting dpo_label_smoothing dpo_loss_weights=1 liger_use_token_scaling",
    "plait has no quantization-aware training": "qat use_onebitllms nvfp4_merge_aware* llmcompressor",
    "plait can't read GPTQ weights. Give the original model, with load_in_4bit": "gptq",
    "transformers can't load experts in Axolotl's own form. Give the original model": "llama4_linearized_experts",
    "plait's adapters have one rank and alpha, and begin as peft's do by default": "lora_rank_pattern "
    "lora_alpha_pattern peft.loftq_config peft_init_lora_weights=true peft_layer_replication lora_exclude_modules",
    "give the tokens as text, in model.lora.train_tokens": "peft_trainable_token_indices",
    "plait trains the same parameters throughout a run": "lisa_n_layers relora relora_steps spectrum_*",
    "plait has no such schedule": "jagged_restart_steps lr_div_factor cosine_constant_lr_ratio=0|1",
    "plait doesn't filter rows that way. Filter them beforehand": "dataset_shard_num",
    "plait can't rename tokens. Save a tokenizer that has the new names": "added_tokens_overrides",
    "set the processor's own options in data.image_processor": "image_size image_resize_algorithm processor_kwargs",
    "plait opens a model as its config says; model.config changes that": "model_kwargs overrides_of_model_kwargs "
    "rope_scaling trainer_cls",
    "plait's reward model has one score": "num_labels=1",
    "plait's 4 bits are nf4": "bnb_config_kwargs.bnb_4bit_quant_type=nf4",
    NO_SUCH_FEATURE: "noisy_embedding_alpha use_pose scaling_softmax s2_attention fix_untrained_tokens dense_mixer "
    "shrink_embeddings role_boundaries grokfast_* "
    "bnb_config_kwargs.llm_int8_skip_modules",
}

NO_EFFECT = {
    _KERNELS: "attn_implementation *_attention flash_attn_* flash_optimum flex_attn_* sdpa_varlen *_attn_impl *_kernel "
    "use_*kernels use_scattermoe use_sonicmoe experts_implementation expert_backend moe_* dsv4_* gemma4_*_nonexpert "
    "liger_* cut_cross_entropy chunked_cross_entropy* unsloth_* deepcompile expert_parallel_* dpo_padding_free",
    "plait packs rows itself, and they never attend to each other": "sample_packing* eval_sample_packing multipack_* "
    "pad_to_* batch_flattening *multipack_buffer_size pretrain_multipack_attn pretraining_sample_concatenation",
    "plait tiles when memory is short, or as layout.tile_tokens says": "tiled_mlp*",
    OWN_CONTEXT_PARALLEL: "heads_k_stride ring_attn_func",
    TUNING: "gc_*steps selective_checkpointing embeddings_skip_upcast fp32_norm* low_cpu_mem_usage lora_on_cpu "
    "precompute_ref_log_probs peft_autocast_adapter_dtype fp8_enable_*",
    "plait tokenizes on all cores, into its own cache": "dataset_prepared_path dataset_processes dataset_num_proc "
    "dataset_keep_in_memory skip_prepare_dataset num_dataset_shards_to_save preprocess_iterable is_preprocess",
    "plait uploads no data": "push_dataset_to_hub",
    "data.shuffle orders the rows of all sources": "shuffle_*_datasets",
    "plait holds quantized weights in a form of its own, a mixture's experts too": "bnb_config_kwargs "
    "quantize_moe_experts nonexpert_quantization model_quantization_config*",
    "plait takes the classes from the model's own files": "model_type type_of_model cls_model_config processor_type "
    "tokenizer_type tokenizer_use_fast tokenizer_legacy is_*_derived_model lora_fan_in_fan_out",
    "plait finds the tokens that end a reply in the chat template": "eot_tokens",
    "plait pads nothing": "pad_token",
    "plait keeps the tokenizer's own": "unk_token",
    "plait gives the embeddings a row for each new token, and starts it near their mean": "mean_resizing_embeddings "
    "resize_token_embeddings_to_32x",
    "plait keeps tied weights tied": "peft_ensure_weight_tying",
    "data.max_length holds for all rows": "eval_sequence_len max_prompt_len",
    "plait stops a run only if its loss isn't finite": "loss_watchdog_*",
    "plait always resumes the run in output.dir": "auto_resume_from_checkpoints",
    "plait evaluates the loss, and completes train.sample_prompts": "eval_batch_size do_*_eval eval_causal_lm_metrics "
    "bench_* lm_eval_* eval_table_size eval_max_new_tokens generate_samples num_generation_samples generation_*",
    "W&B's environment variables apply, such as WANDB_PROJECT": "wandb_*",
    "plait logs to TensorBoard and Weights & Biases": "*mlflow* *comet* *trackio* *swanlab* *otel_metrics*",
    LOGGING: "include_tkps strict",
    "train.profile writes a trace": "profiler_steps*",
    SAVING: "save_first_step dynamic_checkpoint tokenizer_save_jinja_files qlora_sharded_model_loading "
    "experimental_skip_move_to_device base_model_ignore_patterns",
    LAUNCH: "ddp world_size device device_map max_memory gpu_memory_limit use_ray ray_* resources_per_worker",
    NOT_TRAINING: "merge_lora merge_method quantization gradio_* inference",
    "it belongs to a feature that is off": "eaft_* lisa_* relora_* jagged_restart_* pose_* scaling_softmax_* kd_* "
    "dion_* qgalore_* adam_beta3 adam_epsilon2 dataset_shard_idx",
    "it is for another objective": "rl_beta dpo_* kto_* orpo_alpha simpo_gamma cpo_alpha center_rewards_coefficient",
    "Axolotl ignores it too": "adam_eps eta_min torch_dtype torchdistx_path max_packed_sequence_len gptq_* "
    "full_finetune test_value default_system_message total_num_tokens total_supervised_tokens axolotl_config_path",
}
