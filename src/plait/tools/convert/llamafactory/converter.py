"""Converts LlamaFactory's YAML for training, with the defaults of its version 0.9."""

import re

from plait.errors import Refusal
from plait.names import REGEX
from plait.tools.convert.core import (
    LAUNCH,
    LOGGING,
    NO_SUCH_FEATURE,
    TUNING,
    ConfigEntry,
    ForeignConfig,
    Integer,
    Names,
    NonNegativeFloat,
    PositiveInt,
    RankCount,
    RecipeDraft,
)
from plait.tools.convert.llamafactory.datasets import carry_datasets, carry_template
from plait.tools.convert.llamafactory.optimizers import carry_low_rank_optimizer
from plait.tools.convert.lora import carry_lora
from plait.tools.convert.parsing import quote
from plait.tools.convert.training_arguments import (
    DEFAULTS,
    NOT_TRAINING,
    carry_model,
    carry_streaming,
    carry_training_arguments,
)

_DEFAULTS = DEFAULTS | {
    **{"stage": "sft", "finetuning_type": "lora", "cutoff_len": 2048, "freeze_trainable_layers": 2},
    **{"lora_r": 8, "lora_dropout": 0.0, "lora_target_modules": "all", "asft_alpha": 0.1},
    **{"pref_loss": "sigmoid", "pref_beta": 0.1, "simpo_gamma": 0.5, "image_max_pixels": 768 * 768},
}
_ALIASES = {"lora_r": "lora_rank", "lora_target_modules": "lora_target", "lora_modules_to_save": "additional_target"}
_STAGES = {"pt": "sft", "sft": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_LOSSES = ("sigmoid", "hinge", "ipo", "simpo", "orpo")
_MEGATRON_AXES = {
    "tensor": "tensor_model_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "expert": "expert_model_parallel_size",
    "context": "context_parallel_size hyper_parallel_cp_size",
}

_UNSUPPORTED = {
    "plait has no such optimizer": "use_badam use_adam_mini",
    "plait has no such loss": "use_eaft_loss",
    "plait's adapters start as peft's do by default": "pissa_init",
    "plait changes no model's architecture": "mixture_of_depths shift_attn kt_use_lora_experts",
    "set model.config.rope_parameters in the recipe": "rope_scaling",
    "new tokens start near the mean of the old ones": "new_special_tokens_config init_special_tokens=noise_init",
    "plait keeps special tokens whole": "split_special_tokens",
    "name the language model's modules in model.freeze": "freeze_language_model",
    NO_SUCH_FEATURE: "use_llama_pro adapter_folder image_do_pan_and_scan crop_to_patches",
}
_DROPPED = {
    LOGGING: "plot_loss include_effective_tokens_per_second print_param_status compute_accuracy use_swanlab swanlab_*",
    LAUNCH: "ray_* resources_per_worker placement_strategy master_addr master_port",
    "train.profile=true profiles a step": "enable_torch_profiler profiler_* profile_modules",
    "plait tokenizes on all cores, into a cache of its own": "preprocessing_* overwrite_cache tokenized_path cache_dir "
    "data_shared_file_system use_fast_tokenizer buffer_size",
    "plait chooses its kernels, and checks them": "flash_attn use_unsloth* enable_liger_kernel use_v1_kernels *_fusion "
    "moe_grouped_gemm",
    "plait runs the model itself, on the recipe's layout": "use_kt kt_* use_mca use_megatron_bridge *hyper_parallel* "
    "overlap_* moe_token_* use_distributed_optimizer recompute_* virtual_pipeline_* account_for_* export_hf_on_finish",
    "trained weights and the loss are always in fp32": "upcast_*",
    "plait has no fp8": "fp8*",
    "plait holds quantized weights in a form of its own": "double_quantization quantization_*",
    "plait recomputes only if memory is short": "disable_gradient_checkpointing use_reentrant_gc",
    "packed rows never attend to each other": "neat_packing use_packed_sequences",
    "the embeddings grow to fit the tokenizer": "resize_vocab",
    "each source's loss is logged": "eval_on_each_dataset",
    "the data has no video or sound": "video_* audio_* use_audio_in_video",
    "the method that it is for is off": "galore_* apollo_* badam_* pissa_* oft_* module_dropout "
    "asft_alpha eaft_alpha lora* additional_target use_rslora use_dora create_new_adapter freeze_* pref_* dpo_* kto_* "
    "simpo_gamma ld_alpha ppo_* ref_model* reward_model* use_*_loss use_muon pure_bf16 early_stopping_steps",
    TUNING: "low_cpu_mem_usage offload_folder use_kv_cache ignore_pad_token_for_loss",
    NOT_TRAINING: "infer_* vllm_* sglang_* export_* do_sample temperature top_? num_beams eval_num_beams max_length "
    "max_new_tokens *_penalty skip_special_tokens predict_with_generate generation_*",
}


def convert_llamafactory(draft: RecipeDraft, config: ForeignConfig) -> None:
    config = config.with_defaults(_DEFAULTS, _ALIASES)
    if not any(map(config.has, ("dataset", "tokenized_path", "do_train"))) and any(
        map(config.has, ("export_dir", "infer_backend", "do_predict"))
    ):
        raise Refusal(f"{quote(config.path)} trains nothing. See `plait export`, `plait generate` and `plait eval`.")
    carry_model(draft, config)
    stage = _carry_stage(draft, config)
    packing = _carry_rows(draft, config, stage)
    _carry_megatron(draft, config)
    carry_training_arguments(draft, config, packing)
    _carry_extras(draft, config)
    _carry_method(draft, config)
    carry_low_rank_optimizer(draft, config)
    _carry_images(draft, config)
    draft.refuse_changes(config, _UNSUPPORTED)
    config.drop(_DROPPED)
    for info in draft.configs:
        if info.path.name == "dataset_info.json":
            draft.refuse_unknown(info)


def _carry_stage(draft: RecipeDraft, config: ForeignConfig) -> str:
    stage = config.read_name("stage")
    if stage.value not in _STAGES:
        hint = ". Its PPO has an adaptive KL term and rewards in adapters" if stage.value == "ppo" else ""
        draft.refuse(stage, f"plait converts {', '.join(_STAGES)}{hint}")
    draft.set("train.objective", _STAGES.get(stage.value), stage)
    if stage.value == "dpo":
        carry_preference_loss(draft, config)
    elif stage.value == "kto":
        draft.carry("kto.beta", config.read(NonNegativeFloat, "pref_beta"))
        draft.carry("kto.desirable_weight", config.read(NonNegativeFloat, "kto_chosen_weight"))
        draft.carry("kto.undesirable_weight", config.read(NonNegativeFloat, "kto_rejected_weight"))
        draft.refuse_changes(config, {NO_SUCH_FEATURE: "pref_ftx"})
    elif stage.value == "sft" and (switch := config.read(bool, "use_dft_loss")).value:
        draft.set("train.objective", "dft", switch)
    elif stage.value == "sft" and (switch := config.read(bool, "use_asft_loss")).value:
        draft.set("train.objective", "dft", switch)
        draft.carry("dft.kl_weight", config.read(NonNegativeFloat, "asft_alpha"))
        draft.carry("dft.teacher", config.read(str, "ref_model"), draft.settings.get("model.name"))
    if stage.value in ("dpo", "kto"):
        if config.written("ref_model") == draft.settings.get("model.name"):
            config.drop({"the model is its own reference anyway": "ref_model"})
        draft.refuse_changes(config, {"the reference is the model that the run begins with": "ref_model*"})
    return str(stage.value)


def carry_preference_loss(draft: RecipeDraft, config: ForeignConfig) -> None:
    loss = config.read_name("pref_loss")
    if loss.value not in _LOSSES:
        draft.refuse(loss, f"plait has {', '.join(_LOSSES)}")
    objective = "orpo" if loss.value == "orpo" else "dpo"
    draft.set("train.objective", objective)
    draft.carry(f"{objective}.beta", config.read(NonNegativeFloat, "pref_beta"))
    if objective == "orpo":
        draft.set("orpo.train_on_prompts", False, loss)
    else:
        draft.carry("dpo.loss_type", loss)
    if loss.value == "simpo":
        draft.carry("dpo.simpo_gamma", config.read(NonNegativeFloat, "simpo_gamma"))
    draft.refuse_changes(config, {NO_SUCH_FEATURE: "pref_ftx pref_bco_weight dpo_label_smoothing ld_alpha=1"})


def _carry_rows(draft: RecipeDraft, config: ForeignConfig, stage: str) -> ConfigEntry | None:
    """Returns the switch for packing, where it decides the batch."""
    draft.carry("data.max_length", config.read(PositiveInt, "cutoff_len"))
    tokens = [config.read(Names, key) for key in ("add_tokens", "add_special_tokens")]
    draft.set("tokenizer.add_tokens", [token for entry in tokens for token in entry.value or ()] or None, *tokens)
    if stage != "pt":
        carry_template(draft, config)
    carry_datasets(draft, config, stage)
    carry_streaming(draft, config, config.read(bool, "streaming"))
    packing = config.read(bool, "packing")
    if stage == "pt":
        draft.set("data.join_texts", packing.value is not False, packing)
    elif stage == "sft":
        for key, targets in (("train_on_prompt", "all"), ("mask_history", "last_reply")):
            draft.carry_switch("data.targets", config.read(bool, key), targets)
        neat = config.read(bool, "neat_packing")
        packing = neat if neat.value and not packing.value else packing
    config.drop({"it is off, or doesn't apply to this stage": "packing train_on_prompt mask_history template"})
    return packing if stage == "sft" else None


def _carry_megatron(draft: RecipeDraft, config: ForeignConfig) -> None:
    for axis, keys in _MEGATRON_AXES.items():
        size = config.read(RankCount, *keys.split())
        draft.set(f"layout.{axis}", size.value if (size.value or 1) > 1 else None, size)
        size.drop("turned off")
    switch = config.read(bool, "sequence_parallel")
    draft.set("layout.sequence_parallel", switch.value if "layout.tensor" in draft.settings else None, switch)
    switch.drop("turned off")


def _carry_extras(draft: RecipeDraft, config: ForeignConfig) -> None:
    for key, target, value in (
        ("pure_bf16", "train.precision", "bf16"),
        ("use_muon", "optimizer.name", "muon"),
        ("train_from_scratch", "model.pretrained", False),
        ("disable_shuffling", "data.shuffle", False),
    ):
        draft.carry_switch(target, config.read(bool, key), value)
    draft.carry("train.precision", config.read_choice({"bf16_mixed": "bf16", "fp16_mixed": "fp16"}, "mixed_precision"))
    draft.carry_balancing_loss(config.read(NonNegativeFloat, "moe_aux_loss_coef"))
    patience = config.read(PositiveInt, "early_stopping_steps")
    if patience.value and draft.settings.get("data.eval"):
        draft.carry("train.patience", patience)
        draft.settings.setdefault("output.best", "eval_loss")
    if config.read(bool, "fp8").value:
        draft.notes.append(f"plait has no fp8, so this recipe trains in {draft.settings.get('train.precision')}.")
    if config.has("kt_weight_path"):
        draft.notes.append("plait loads the experts from model.name, and not from KTransformers' quantized copy.")


def _carry_method(draft: RecipeDraft, config: ForeignConfig) -> None:
    method, adapters = config.read_name("finetuning_type"), config.read(Names, "adapter_name_or_path")
    if method.value == "lora" and adapters.value:
        if adapters.value[1:] or config.read(bool, "create_new_adapter").value:
            draft.refuse(adapters, "plait continues one adapter. Merge the others into the model first")
        draft.set("model.lora.adapter", adapters.value[0], method, adapters)
        config.drop({"the adapter has its own settings": "lora_* additional_target use_rslora use_dora"})
        draft.refuse_changes(config, {"give B its rate in optimizer.groups": "loraplus_lr_ratio"})
        if draft.settings.get("train.objective") in ("dpo", "kto"):
            draft.notes.append("The reference includes the adapter as it begins. LlamaFactory's is the base model.")
    elif method.value == "lora":
        carry_adapter(draft, config, method)
    elif method.value == "freeze":
        carry_freezing(draft, config, method)
    elif method.value == "full":
        method.drop("all weights train unless model.lora is set")
    else:
        draft.refuse(method, "plait has full, freeze and lora")
    draft.refuse_changes(config, {"only LoRA continues an adapter": "adapter_name_or_path"})
    carry_bits(draft, config)


def carry_adapter(draft: RecipeDraft, config: ForeignConfig, switch: ConfigEntry) -> None:
    carry_lora(draft, config, switch)
    draft.settings.setdefault("model.lora.alpha", 2 * draft.settings["model.lora.rank"])
    if draft.settings["model.lora.targets"] == ["all-linear"]:
        draft.set("model.lora.experts", False)  # it looks for linear layers, which stacked experts aren't


def carry_bits(draft: RecipeDraft, config: ForeignConfig) -> None:
    bits = config.read_choice({"4": "nf4", "8": "int8"}, "quantization_bit")
    if bits.value:
        draft.carry("model.quantize", bits)
        rules = "quantization_method=bnb|bitsandbytes quantization_type=nf4"
        draft.refuse_changes(config, {"plait quantizes as bitsandbytes does, to nf4 or int8": rules})


def carry_freezing(draft: RecipeDraft, config: ForeignConfig, switch: ConfigEntry) -> None:
    """Only some layers train, in them only some modules, and outside them only the extra modules."""
    count, spaced = config.read(Integer, "freeze_trainable_layers"), config.read(bool, "use_llama_pro")
    inner, outer = config.read(Names, "freeze_trainable_modules"), config.read(Names, "freeze_extra_modules")
    which = "spaced" if spaced.value else "last" if count.value > 0 else "first"
    extra = "".join(rf"|.*{re.escape(name)}" for name in outer.value or ())
    frozen = [f"layers-but-{which}-{abs(count.value)}", rf"{REGEX}(?!.*\.\d+\.{extra}).*"]
    if inner.value and "all" not in inner.value:
        frozen.append(rf"{REGEX}(?!.*\.\d+\.({'|'.join(map(re.escape, inner.value))})).*\.\d+\..*")
    draft.set("model.freeze", frozen, switch, count, spaced, inner, outer)


def _carry_images(draft: RecipeDraft, config: ForeignConfig) -> None:
    """Without dataset_info.json, only the config's keys show that the data has images."""
    keys = ("image_max_pixels", "image_min_pixels", "freeze_vision_tower", "freeze_multi_modal_projector")
    if not any(map(config.has, keys)) and not any(each.matching("*.columns.images") for each in draft.configs):
        return
    tower, projector = (config.read(bool, key) for key in keys[2:])
    draft.set("model.train_vision", tower.value is False or None, tower)
    tower.drop("plait doesn't train the tower unless model.train_vision is set")
    if projector.value is not False and not draft.has_lora:
        draft.set("model.freeze", [*draft.settings.get("model.freeze", ()), "projector"], projector)
    projector.drop("the projector trains, unless under LoRA")
    if str(config.written("template")).lower().startswith("qwen"):
        for key in keys[:2]:
            draft.carry(f"data.image_processor.{key.removeprefix('image_')}", config.read(PositiveInt, key))
    else:
        config.drop({"the model's processor sizes the images, as data.image_processor says": "image_m??_pixels"})
        draft.notes.append("Images aren't shrunk before the model's processor. data.image_processor can bound them.")
