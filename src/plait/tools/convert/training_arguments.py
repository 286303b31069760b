"""Converts transformers' TrainingArguments, which TRL, LlamaFactory and Axolotl all build on.

A converter gives its config the tool's own defaults and names with `ForeignConfig.with_defaults`.
"""

import re
from math import ceil, prod

from plait.config.values import parse_epochs
from plait.tools.convert.accelerate import convert_accelerate
from plait.tools.convert.core import (
    LAUNCH,
    LOGGING,
    NO_SUCH_FEATURE,
    SAVING,
    TUNING,
    ConfigEntry,
    ForeignConfig,
    Fraction,
    Integer,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    RankCount,
    RecipeDraft,
    Words,
    carry_min_lr,
)
from plait.tools.convert.deepspeed import convert_deepspeed_under_trainer
from plait.tools.convert.parsing import quote

DEFAULTS = {
    **{"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "num_train_epochs": 3.0, "seed": 42},
    **{"optim": "adamw_torch", "learning_rate": 5e-5, "weight_decay": 0.0, "max_grad_norm": 1.0},
    **{"adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8, "lr_scheduler_type": "linear"},
    **{"eval_strategy": "no", "save_strategy": "steps", "save_steps": 500, "logging_steps": 500},
}

SECRET = "a secret stays out of the recipe; log in with that service's own command"
NOT_TRAINING = "it is for a job other than training"

_OPTIMIZERS = {
    "adamw": r"(paged_)?adamw(_hf|_torch|_torch_fused|_torch_xla|_torch_npu_fused|_apex_fused|_anyprecision|_32bit)?",
    "adamw8bit": r"(paged_)?adamw(_bnb|_torch)?_8bit",
    "rmsprop": r"rmsprop(_bnb|_bnb_32bit)?",
    **{name: name for name in ("adafactor", "sgd", "muon")},
}
_SCHEDULES = {
    **{name: name for name in ("linear", "cosine", "constant", "inverse_sqrt")},
    **dict.fromkeys(("cosine_with_min_lr", "cosine_with_restarts"), "cosine"),
    **{"constant_with_warmup": "constant", "polynomial": "linear"},
}
_POLYNOMIAL_END = 1e-7
_FSDP_STAGES = {"no_shard": 0, "shard_grad_op": 2, "hybrid_shard_zero2": 2}

_UNSUPPORTED = {
    NO_SUCH_FEATURE: "label_smoothing_factor neftune_noise_alpha optim_args optim_target_modules",
    "plait's schedules have no such option": "lr_scheduler_kwargs.power=1 lr_scheduler_kwargs.num_cycles=0.5|1 "
    "lr_scheduler_kwargs.timescale",
    "plait can't resume another trainer's checkpoint; give its folder as model.name": "resume_from_checkpoint",
    "plait divides the loss by the targets of all ranks": "average_tokens_across_devices=true",
}
_DROPPED = {
    SECRET: "*hub_token *api_key *_secret *_webhook_url",
    LOGGING: "logging_* log_level* log_on_each_node disable_tqdm include_num_input_tokens_seen include_tokens_per_* "
    "skip_memory_metrics debug run_name project trackio_*",
    LAUNCH: "ddp_* local_rank num_machines machine_rank main_process_* rdzv_* same_network gpu_ids",
    SAVING: "save_only_model save_on_each_node save_safetensors enable_jit_checkpoint ignore_data_skip "
    "restore_callback_states_from_checkpoint",
    TUNING: "tf32 torch_compile* use_liger_kernel liger_kernel_config use_cache torch_empty_cache_steps "
    "*_checkpointing_kwargs dataloader_[!d]* accelerator_config auto_find_batch_size full_determinism",
    "plait evaluates in micro-batches, in the run's precision, and before the first step too": "per_device_eval_* "
    "*_full_eval eval_delay eval_on_start eval_do_concat_batches eval_use_gather_object eval_accumulation_steps "
    "prediction_loss_only include_for_metrics batch_eval_metrics",
    "the command says what to do": "do_train do_eval do_predict",
    "plait never overwrites a run; it resumes the one in output.dir": "overwrite_output_dir",
    "plait reads the columns that it needs": "remove_unused_columns label_names length_column_name",
    "plait packs rows, so there is no padding to save": "group_by_length",
    "an epoch's last batch is trained on, though it may be smaller": "dataloader_drop_last",
    "train.seed also orders the rows": "data_seed",
    "plait uploads the final model, to the main branch": "hub_strategy hub_always_push hub_revision hub_model_revision",
}


def carry_training_arguments(
    draft: RecipeDraft, config: ForeignConfig, packing: ConfigEntry | None = None, group_size: int = 1
) -> None:
    """Call it once the data and the tool's own parallel sizes are set, and before `carry_lora`.

    If the switch `packing` is on, the tool's batch counts sequences of `data.max_length` tokens, and not rows. With
    a `group_size` it counts completions, of which each row gets so many. A batch that is set already stays.
    """
    _carry_length(draft, config)
    _carry_precision(draft, config)
    _carry_optimizer(draft, config)
    _carry_schedule(draft, config)
    _carry_layout(draft, config)
    _carry_batch(draft, config, packing or ConfigEntry(), group_size)
    _carry_evaluation(draft, config)
    _carry_output(draft, config)
    _carry_hub(draft, config)
    for key in ("train.eval_every", "output.save_every"):
        if draft.settings.get("data.streaming") and parse_epochs(draft.settings.get(key)):
            del draft.settings[key]
            draft.notes.append(f"A stream has no epochs to count, so {key} is left at its default.")
    draft.carry("train.clip", config.read(NonNegativeFloat, "max_grad_norm"))
    draft.carry("train.seed", config.read(NonNegativeInt, "seed"))
    order = config.read_name("train_sampling_strategy")
    draft.set("data.shuffle", False if order.value == "sequential" else None, order)
    order.drop("plait shuffles the rows")
    draft.carry_switch("train.device", config.read(bool, "use_cpu", "no_cuda"), "cpu")
    draft.refuse_changes(config, _UNSUPPORTED)
    config.drop(_DROPPED)


def carry_model(draft: RecipeDraft, config: ForeignConfig) -> None:
    draft.carry("model.name", config.read(str, "model_name_or_path"))
    revision = config.read(str, "model_revision")
    draft.set("model.revision", None if revision.value == "main" else revision.value, revision)
    revision.drop("the default")
    draft.carry_switch("model.trust_remote_code", config.read(bool, "trust_remote_code"))


def carry_streaming(draft: RecipeDraft, config: ForeignConfig, switch: ConfigEntry) -> None:
    """Call it once the data is set. Streaming changes no row, so a run that must count its rows does without it."""
    settings = draft.settings
    sources = settings.get("data.train")
    obstacles = {
        "a number of epochs": (config.read(Integer, "max_steps").value or 0) < 1,
        "a slice": isinstance(sources, list) and any("[" in source.get("split", "") for source in sources),
        "holding rows out": isinstance(settings.get("data.eval"), int | float),
        "deduplication": "data.deduplicate" in settings,
    }
    if switch.value and (obstacle := next((name for name, holds in obstacles.items() if holds), None)):
        switch.drop(f"{obstacle} takes a pass over all rows")
        draft.notes.append(f"The data isn't streamed but tokenized ahead, since {obstacle} takes a pass over all rows.")
    else:
        draft.carry_switch("data.streaming", switch)


def _carry_length(draft: RecipeDraft, config: ForeignConfig) -> None:
    steps, epochs = config.read(Integer, "max_steps"), config.read(NonNegativeFloat, "num_train_epochs")
    if steps.value and steps.value > 0:
        draft.carry("train.steps", steps)
        epochs.drop("max_steps overrides it")
    else:
        draft.carry("train.epochs", epochs)
        steps.drop("turned off")


def _carry_precision(draft: RecipeDraft, config: ForeignConfig) -> None:
    """A default for bf16 holds only unless fp16 is on. `auto` leaves the choice to plait."""
    bf16, fp16 = config.read(bool, "bf16"), config.read(bool, "fp16")
    if bf16.written and bf16.value and fp16.value:
        draft.refuse(fp16, "bf16 is on too. Turn one off")
    if bf16.is_deferred and not fp16.value:
        config.drop({"plait trains in bf16 where the GPU has it": "bf16 fp16"})
    else:
        draft.set("train.precision", "fp16" if fp16.value else "bf16" if bf16.value else "fp32", bf16, fp16)


def _carry_optimizer(draft: RecipeDraft, config: ForeignConfig) -> None:
    kind = config.read_name("optim")
    name = next((name for name, pattern in _OPTIMIZERS.items() if re.fullmatch(pattern, kind.value or "adamw")), None)
    if not name:
        draft.refuse(kind, "plait has no such optimizer. Your own can run as optimizer.name=FILE.py:FUNCTION")
    draft.set("optimizer.name", name, kind)
    draft.carry("optimizer.lr", config.read(NonNegativeFloat, "learning_rate"))
    draft.carry("optimizer.weight_decay", config.read(NonNegativeFloat, "weight_decay"))
    if name in ("adamw", "adamw8bit", "muon"):
        betas = [config.read(Fraction, f"adam_beta{number}") for number in (1, 2)]
        if any(beta.written for beta in betas) or [beta.value for beta in betas] != [0.9, 0.999]:
            draft.set("optimizer.betas", [beta.value for beta in betas], *betas)
        if (eps := config.read(NonNegativeFloat, "adam_epsilon")).written or eps.value != DEFAULTS["adam_epsilon"]:
            draft.carry("optimizer.eps", eps)
    config.drop({"the optimizer isn't Adam": "adam_beta? adam_epsilon"})


def _carry_schedule(draft: RecipeDraft, config: ForeignConfig) -> None:
    kind, options = config.read_name("lr_scheduler_type"), config.section("lr_scheduler_kwargs")
    if kind.value not in _SCHEDULES:
        draft.refuse(kind, f"plait has no such schedule. It has {', '.join(_SCHEDULES)}")
    draft.set("optimizer.schedule", _SCHEDULES.get(kind.value), kind)
    cycles = options.read(NonNegativeFloat, "num_cycles")
    if cycles.value not in (None, 1 if kind.value == "cosine_with_restarts" else 0.5):
        draft.refuse(cycles, "plait's cosine falls once")
    floor, share = options.read(NonNegativeFloat, "min_lr", "lr_end"), options.read(NonNegativeFloat, "min_lr_rate")
    if share.value is not None:
        carry_min_lr(draft, draft.rate_times(share.value), share)
    else:
        carry_min_lr(draft, floor.or_default(_POLYNOMIAL_END if kind.value == "polynomial" else None), floor)
    steps, ratio = config.read(NonNegativeFloat, "warmup_steps"), config.read(Fraction, "warmup_ratio")
    warmup = steps if steps.value else ratio
    if warmup.value and kind.value != "constant":
        draft.set("optimizer.warmup", warmup.value if warmup.value < 1 else int(warmup.value), warmup)
        draft.set("optimizer.warmup_from_zero", True)
    for entry in (steps, ratio):
        unused = "transformers' constant schedule has no warm-up" if entry is warmup else "warmup_steps overrides it"
        entry.drop(unused if entry.value else "turned off")


def _carry_layout(draft: RecipeDraft, config: ForeignConfig) -> None:
    checkpointing = config.read(bool, "gradient_checkpointing", "activation_checkpointing")
    if checkpointing.written is not None:
        draft.carry_recompute(checkpointing)
    draft.carry_activation_offload(config.read(bool, "activation_offloading"))
    if (fsdp := config.read(Words, "fsdp")).value not in (None, [], ["false"]):
        draft.set("layout.zero", next((_FSDP_STAGES[word] for word in fsdp.value if word in _FSDP_STAGES), 3), fsdp)
        draft.set("layout.offload", "parameters" if "offload" in fsdp.value else None, fsdp)
    fsdp.drop("turned off")
    config.drop({"plait shards block by block, as layout.zero says": "fsdp_*"})
    if isinstance(config.written("deepspeed"), dict):
        convert_deepspeed_under_trainer(draft, config.section("deepspeed"))
        config.drop({TUNING: "deepspeed"})
    elif deepspeed := _open_launch_config(draft, config, config.read(str, "deepspeed")):
        convert_deepspeed_under_trainer(draft, deepspeed)
    if accelerate := _open_launch_config(draft, config, config.read(str, "accelerate_config", "config_file")):
        _carry_accelerate(draft, accelerate)


def _open_launch_config(draft: RecipeDraft, config: ForeignConfig, entry: ConfigEntry) -> ForeignConfig | None:
    """Such a file says how the model is spread over ranks, so the recipe can do without it."""
    if not entry.value:
        return None
    if not (path := config.find(entry.value)):
        entry.drop("there is no such file here, so plait chooses the layout itself")
        draft.notes.append(
            f"{quote(entry.value)} was not found, so plait chooses how to shard the model. If that file has an "
            "optimizer or a scheduler of its own, put it beside the config and convert again."
        )
        return None
    entry.mapped_to.append("the keys of that file")
    draft.configs.append(ForeignConfig.load(path))
    return draft.configs[-1]


def _carry_accelerate(draft: RecipeDraft, config: ForeignConfig) -> None:
    """The trainer's arguments win over the launcher's, so only the layout counts."""
    own = RecipeDraft([], draft.code)
    convert_accelerate(own, config)
    draft.configs += own.configs
    layout = {key: value for key, value in own.settings.items() if key.startswith("layout.")}
    draft.settings |= layout
    for entry in (entry for each in (config, *own.configs) for entry in each.entries.values()):
        if entry.mapped_to and not any(key.startswith(("layout", "the keys")) for key in entry.mapped_to):
            entry.mapped_to, entry.drop_reason = [], "the trainer's arguments decide it"


def _carry_batch(draft: RecipeDraft, config: ForeignConfig, packing: ConfigEntry, group_size: int) -> None:
    per_rank = config.read(PositiveInt, "per_device_train_batch_size")
    accumulation = config.read(PositiveInt, "gradient_accumulation_steps")
    processes = config.read(RankCount, "num_processes")
    model_ranks = prod(draft.settings.get(f"layout.{axis}", 1) for axis in ("context", "tensor", "pipeline"))
    if given := draft.ranks or processes.value:
        ranks, left_over = divmod(given, model_ranks)
        if left_over:
            draft.refusals.append(f"{given} ranks can't be divided among models of {model_ranks} ranks each")
        if draft.settings.get("layout.data", ranks) != ranks:
            del draft.settings["layout.data"]
    else:
        ranks = draft.settings.get("layout.data")
    if draft.settings.keys() & {"train.batch_size", "train.batch_tokens"}:
        processes.drop(LAUNCH)
    elif per_rank.value and accumulation.value:
        key, size = "train.batch_size", per_rank.value * accumulation.value * (ranks or 1)
        if size % group_size:
            draft.refusals.append(
                f"A step has {size} completions, in groups of {group_size}. Give the GPUs as --ranks N"
            )
        size //= group_size
        if packing.value and (length := draft.settings.get("data.max_length")):
            key, size = "train.batch_tokens", size * length
            packing.mapped_to.append(key)
        draft.set(key, size, per_rank, accumulation, processes)
        if not ranks:
            draft.notes.append(
                f"The config doesn't say how many GPUs ran it. {key}={size} is for all ranks together, so it "
                "is right for one data-parallel rank. For N GPUs, convert again with --ranks N."
            )
    else:
        draft.set("train.batch_size", None, per_rank, accumulation)
    packing.drop("a step has train.batch_size rows, which plait packs by itself")


def evaluates(config: ForeignConfig) -> bool:
    return config.read_name("eval_strategy", "evaluation_strategy").value not in (None, "no", "false")


def _carry_evaluation(draft: RecipeDraft, config: ForeignConfig) -> None:
    strategy = config.read_name("eval_strategy", "evaluation_strategy")
    every = config.read(NonNegativeFloat, "eval_steps")
    if not draft.settings.get("data.eval"):
        config.drop({"nothing is evaluated": "eval*_strategy eval_steps"})
    elif strategy.value == "epoch":
        draft.set("train.eval_every", "epoch", strategy)
    elif strategy.value == "steps" or (every.value and strategy.written is None):
        every = every if every.value else config.read(NonNegativeFloat, "logging_steps")
        draft.set("train.eval_every", _steps(draft, every), strategy, every)
    config.drop({"plait evaluates at the end, and every train.eval_every steps": "eval*_strategy eval_steps"})
    switch, metric = config.read(bool, "load_best_model_at_end"), config.read(str, "metric_for_best_model")
    if switch.value and draft.settings.get("data.eval"):
        draft.set("output.best", "eval_" + (metric.value or "loss").removeprefix("eval_"), switch, metric)
        if (greater := config.read(bool, "greater_is_better")).value is not None:
            draft.set("output.best_mode", "max" if greater.value else "min", greater)
        draft.notes.append("The best model is kept in the run's best/, and the last one in model/.")
    config.drop({"no best model is kept": "load_best_model_at_end metric_for_best_model greater_is_better"})


def _steps(draft: RecipeDraft, entry: ConfigEntry) -> int | str | None:
    """A value below 1 is a share of the run."""
    if not entry.value or entry.value >= 1:
        return int(entry.value or 0) or None
    if steps := draft.settings.get("train.steps"):
        return ceil(float(entry.value * steps))
    return f"{entry.value * draft.settings.get('train.epochs', 1):g} epochs"


def _carry_output(draft: RecipeDraft, config: ForeignConfig) -> None:
    draft.carry("output.dir", config.read(str, "output_dir"))
    strategy, every = config.read_name("save_strategy"), config.read(NonNegativeFloat, "save_steps")
    if strategy.value in ("no", "false"):
        draft.set("output.save_every", "never", strategy)
    elif strategy.value == "epoch":
        draft.set("output.save_every", "epoch", strategy)
    elif strategy.value == "steps":
        draft.set("output.save_every", _steps(draft, every), strategy, every)
    config.drop({"output.save_every says when plait saves": "save_strategy save_steps"})
    keep = config.read(Integer, "save_total_limit")
    draft.set("output.keep", keep.value if (keep.value or 0) > 0 else None, keep)
    keep.drop("plait keeps the last output.keep checkpoints")
    reports = config.read(Words, "report_to")
    names = [name.lower() for name in reports.value or ()]
    loggers = [name for name in ("tensorboard", "wandb") if name in names]
    draft.set("output.loggers", loggers if loggers or names == ["none"] else None, reports)
    reports.drop("plait logs to TensorBoard and Weights & Biases")
    if loggers and (others := [name for name in names if name not in loggers]):
        draft.notes.append(f"plait doesn't report to {quote(', '.join(others))}.")


def _carry_hub(draft: RecipeDraft, config: ForeignConfig) -> None:
    """A name without an owner is what examples have. Trying one out shouldn't take a login, or upload anything."""
    switch, name = config.read(bool, "push_to_hub"), config.read(str, "hub_model_id")
    if switch.value and "/" in (name.value or ""):
        private = config.read(bool, "hub_private_repo")
        draft.set("output.hub", name.value, switch, name)
        draft.set("output.hub_public", private.value is False, private)
        draft.set("output.hub_best", "output.best" in draft.settings or None)  # transformers uploads the loaded model
        draft.notes.append("The run uploads its model, privately unless output.hub_public. output.hub=null stops that.")
    elif switch.value:
        draft.notes.append("The config names no owner for its upload. To upload, set output.hub=OWNER/NAME.")
    reason = "set output.hub=OWNER/NAME to upload" if switch.value else "nothing is uploaded"
    config.drop({reason: "push_to_hub hub_model_id hub_private_repo"})
