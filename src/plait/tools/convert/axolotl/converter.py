"""Converts an Axolotl config. Most of its keys are transformers' TrainingArguments under other names."""

from math import ceil, prod

from plait.tools.convert.accelerate import carry_fsdp
from plait.tools.convert.axolotl.datasets import Texts, carry_data
from plait.tools.convert.axolotl.keys import HARMLESS_PLUGINS, NO_EFFECT, REFUSED, SECRETS
from plait.tools.convert.axolotl.model import carry_base_model, carry_trained_parts
from plait.tools.convert.axolotl.objectives import carry_objective, carry_rollouts
from plait.tools.convert.axolotl.tokenizer import carry_tokenizer
from plait.tools.convert.core import (
    ConfigEntry,
    ForeignConfig,
    Integer,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    RankCount,
    RecipeDraft,
    carry_min_lr,
    carry_offload,
)
from plait.tools.convert.parsing import quote
from plait.tools.convert.training_arguments import DEFAULTS, carry_training_arguments

_DEFAULTS = DEFAULTS | {
    **{"per_device_train_batch_size": 1, "num_train_epochs": 1.0, "lr_scheduler_type": "cosine"},
    **{"save_total_limit": 4, "output_dir": "./model-out", "sequence_len": 512},
}
_ALIASES = {
    "model_name_or_path": "base_model",
    "model_revision": "revision_of_model model_revision",
    "per_device_train_batch_size": "micro_batch_size",
    "num_train_epochs": "num_epochs",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
    "use_dora": "peft_use_dora",
    "use_rslora": "peft_use_rslora",
}
_READ_HERE = ("bf16", "fp16", "gradient_checkpointing", "activation_offloading")
"""Axolotl takes more values for these than transformers does."""

_SWITCH = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_OFFLOADS = dict.fromkeys(("offload", "offload_disk", "unsloth", "legacy", "disk", "hidden_states"), "offload")
_OPTIMIZERS = {
    **dict.fromkeys(("optimi_adamw", "flash_adamw"), "adamw_torch"),
    **dict.fromkeys(("adamw_torch_4bit", "ao_adamw_4bit", "ao_adamw_8bit", "ao_adamw_fp8"), "adamw_8bit"),
}
"""Further implementations of AdamW, with transformers' name for the nearest one."""
_WARMUP_SHARE, _MOST_WARMUP = 0.03, 100


def convert_axolotl(draft: RecipeDraft, config: ForeignConfig) -> None:
    config = config.with_defaults(_DEFAULTS, _ALIASES)
    config.drop(SECRETS)
    carry_base_model(draft, config)
    carry_objective(draft, config)
    carry_data(draft, config)
    carry_tokenizer(draft, config)
    _carry_layout(draft, config)
    packing, group_size = _read_packing(draft, config), draft.settings.get("grpo.group_size", 1)
    carry_training_arguments(draft, _as_training_arguments(draft, config), packing, group_size)
    _carry_precision(draft, config)
    _carry_schedule(draft, config)
    _carry_intervals(draft, config)
    _carry_output(draft, config)
    carry_rollouts(draft, config)
    carry_trained_parts(draft, config)
    _check_plugins(draft, config)
    draft.refuse_changes(config, REFUSED)
    config.drop(NO_EFFECT)


def _as_training_arguments(draft: RecipeDraft, config: ForeignConfig) -> ForeignConfig:
    """Returns the config with the arguments that Axolotl works out from its other keys, as defaults."""
    defaults: dict[str, object] = {"push_to_hub": config.has("hub_model_id")}
    hidden = list(_READ_HERE)
    optimizer = config.read_name("optim")
    if optimizer.value in _OPTIMIZERS:
        defaults["optim"], hidden = _OPTIMIZERS[optimizer.value], [*hidden, "optim"]
        optimizer.mapped_to.append("optimizer.name")
        if optimizer.value.endswith(("4bit", "fp8")):
            draft.notes.append("AdamW's state is held in blocks of 8-bit codes, which is plait's smallest form.")
    if not (config.has("warmup_steps") or config.has("warmup_ratio")):
        if (steps := config.read(Integer, "max_steps").value or 0) > 0:
            defaults["warmup_steps"] = min(int(_WARMUP_SHARE * steps), _MOST_WARMUP)
        else:
            defaults["warmup_ratio"] = _WARMUP_SHARE
            draft.notes.append(f"Axolotl ends its default warm-up after {_MOST_WARMUP} steps at the latest.")
    if (batch := config.read(PositiveInt, "batch_size")).value and not config.has("gradient_accumulation_steps"):
        per_pass = config.read(PositiveInt, "per_device_train_batch_size").value
        defaults["gradient_accumulation_steps"] = max(1, batch.value // (per_pass or 1))
        batch.mapped_to.append("train.batch_size")
    batch.drop("gradient_accumulation_steps is taken instead")
    is_patient = config.read(NonNegativeInt, "early_stopping_patience").value
    defaults["load_best_model_at_end"] = bool(is_patient or config.read_name("save_strategy").value == "best")
    defaults["save_strategy"] = "steps" if config.has("save_steps") else "epoch"
    return config.with_defaults(defaults, dict.fromkeys(hidden, ""))


def _carry_layout(draft: RecipeDraft, config: ForeignConfig) -> None:
    if config.has("fsdp_config"):
        carry_fsdp(draft, config)
        config.section("fsdp_config").drop({"plait shards in a way of its own": "*mixed_precision_policy *pin_memory"})
    sizes = {
        "context": config.read(RankCount, "context_parallel_size", "sequence_parallel_degree"),
        "tensor": config.read(RankCount, "tensor_parallel_size"),
        "expert": config.read(RankCount, "expert_parallel_size"),
        "replicas": config.read(RankCount, "dp_replicate_size"),
    }
    for axis, size in sizes.items():
        draft.set(f"layout.{axis}", None if size.value == 1 else size.value, size)
        size.drop("turned off")
    if (shards := config.read(RankCount, "dp_shard_size")).value:  # Axolotl's expert ranks have rows of their own
        draft.set("layout.data", prod(size.value or 1 for size in (shards, sizes["expert"], sizes["replicas"])), shards)
    recompute = config.read_choice(_SWITCH | _OFFLOADS, "gradient_checkpointing")
    if recompute.value == "offload":
        draft.carry_activation_offload(recompute)
    else:
        draft.carry_recompute(recompute)
    draft.carry_activation_offload(config.read_choice(_SWITCH | _OFFLOADS, "activation_offloading"))
    carry_offload(draft, parameters=[config.read(bool, "layer_offloading")])


def _carry_precision(draft: RecipeDraft, config: ForeignConfig) -> None:
    """`bf16` is `auto` unless it is given, which leaves the choice to plait."""
    bf16 = config.read_choice(_SWITCH | {"full": True}, "bf16")
    names = {"bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "float32": "fp32"}
    switches = [(bf16, "bf16"), *((config.read(bool, key), name) for key, name in names.items())]
    is_auto = bf16.is_deferred or (bf16.written is None and not config.is_null("bf16"))
    draft.settings.pop("train.precision", None)
    if precision := next((name for switch, name in switches if switch.value), None if is_auto else "fp32"):
        draft.set("train.precision", precision, *(switch for switch, _ in switches if not switch.is_deferred))
    if (fp8 := config.read(bool, "fp8")).value:
        draft.notes.append("plait has no fp8, so its matrix products have the run's precision.")
    fp8.drop("plait has no fp8")
    for switch, _ in switches:
        switch.drop("another key decides it" if precision else "plait trains in bf16 where the GPU has it")


def _read_packing(draft: RecipeDraft, config: ForeignConfig) -> ConfigEntry | None:
    """Returns the switch that makes the batch count sequences of `sequence_len` tokens. Blocks of text are those."""
    packing = config.read(bool, "sample_packing")
    if not draft.settings.get("data.join_texts"):
        return packing
    packing.drop("plait's rows of text are full blocks anyway")
    return None


def _carry_intervals(draft: RecipeDraft, config: ForeignConfig) -> None:
    """Axolotl divides the run into `num_epochs` equal parts, even if `max_steps` gives its length."""
    steps, epochs = draft.settings.get("train.steps"), config.read(NonNegativeFloat, "num_train_epochs").value or 1
    for key, name in (("train.eval_every", "evals_per_epoch"), ("output.save_every", "saves_per_epoch")):
        count = config.read(NonNegativeFloat, name)
        if count.value and (key == "output.save_every" or "data.eval" in draft.settings):
            in_epochs = "epoch" if count.value == 1 else f"{1 / count.value:.6g} epochs"
            draft.set(key, ceil(steps / (count.value * epochs)) if steps else in_epochs, count)
        count.drop("nothing is evaluated" if count.value else "turned off")


def _carry_schedule(draft: RecipeDraft, config: ForeignConfig) -> None:
    if (quadratic := config.read(bool, "lr_quadratic_warmup")).value:
        draft.notes.append("The warm-up is linear here, and not quadratic.")
    quadratic.drop("plait's warm-up is linear")
    ratio = config.read(NonNegativeFloat, "cosine_min_lr_ratio")
    if draft.settings.get("optimizer.schedule") == "cosine" and ratio.value:
        carry_min_lr(draft, draft.rate_times(ratio.value), ratio)
    ratio.drop("the schedule isn't cosine" if ratio.value else "turned off")


def _carry_output(draft: RecipeDraft, config: ForeignConfig) -> None:
    patience = config.read(NonNegativeInt, "early_stopping_patience")
    draft.set("train.patience", patience.value or None if "output.best" in draft.settings else None, patience)
    patience.drop("nothing is evaluated" if patience.value else "turned off")
    wandb, project = config.read(bool, "use_wandb"), config.read(str, "wandb_project")
    if wandb.value or project.value:
        draft.set("output.loggers", ["tensorboard", "wandb"], wandb)
        draft.notes.append("The run logs to W&B, in the project that the variable WANDB_PROJECT names.")
    wandb.drop("turned off")
    config.drop({"plait logs to TensorBoard by default": "use_tensorboard"})


def _check_plugins(draft: RecipeDraft, config: ForeignConfig) -> None:
    plugins = config.read(Texts, "plugins")
    harmless = tuple(f"axolotl.integrations.{name}." for name in HARMLESS_PLUGINS)
    for plugin in plugins.value or ():
        if not plugin.startswith(harmless):
            draft.refusals.append(f"plugins has {quote(plugin)}: plait has nothing that does its work")
    plugins.drop("plait has its own kernels, layouts and logs")
