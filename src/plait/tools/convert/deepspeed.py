"""Converts DeepSpeed's JSON config, with its optimizer and scheduler."""

from plait.errors import Refusal
from plait.tools.convert.core import (
    DEVICES,
    EXPERTS_LIKE_THE_REST,
    LOGGING,
    LOSS_SCALE,
    NO_SUCH_FEATURE,
    OTHER_RATES,
    SAVING,
    TORCH_ADAMW_DECAY,
    TUNING,
    BatchSettings,
    ConfigEntry,
    ForeignConfig,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    RankCount,
    RankCountOrAuto,
    RecipeDraft,
    ZeroStage,
    carry_batch,
    carry_expert_parallel,
    carry_min_lr,
    carry_offload,
    carry_optimizer,
    drop_optimizer,
)
from plait.tools.convert.parsing import quote

_SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
_DEFAULT_WARMUP = 1000
_DEFAULT_DECAY_PEAK = 1e-3
_DEFAULT_COSINE_FLOOR = 1e-4

_IDENTIFYING_KEYS = (
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping", "zero_optimization"),
    *("fp16.enabled", "bf16.enabled", "bfloat16.enabled", "optimizer.type", "scheduler.type", "steps_per_print"),
    "expert_parallel.enabled",
)
_COMMON_KEYS = ("gradient_accumulation_steps", "fp16", "bf16", "bfloat16")
"""Many trainers' YAML files have these keys too."""
_DEFAULT_CLIP = 1.0
_TRAINER_DECIDES = "the trainer's arguments decide it"
_DTYPES = {"float16": "fp16", "fp16": "fp16", "half": "fp16", "bfloat16": "bf16", "bf16": "bf16"}
_DROPPED = {
    LOSS_SCALE: "*loss_scale* initial_scale_power *hysteresis fp16_scale_tolerance",
    SAVING: "*_on_model_save checkpoint *_checkpoint load_from_fp32_weights nebula",
    LOGGING: "steps_per_print wall_clock_breakdown memory_breakdown dump_state flops_profiler comms_logger "
    "csv_monitor comet tensorboard wandb",
    "sets how activations are recomputed, not whether; layout.recompute=1 turns it on": "activation_checkpointing",
    TUNING: "*bucket_size allgather_* overlap_* reduce_scatter contiguous_* sub_group_size stage3_* pin_memory "
    "round_robin_gradients buffer_* nvme_path fast_init pipeline_read pipeline_write max_in_cpu ratio aio auto_cast "
    "zero_hpz_* mics_* memory_efficient_linear prescale_gradients gradient_predivide_factor sparse_gradients "
    "*communication_data_type data_types opt_level torch_adam zero_allow_untested_* zero_force_* compile pipeline "
    "ignore_unused_parameters cpu_offload_use_pin_memory hybrid_engine",
    NO_SUCH_FEATURE: "zero_quantized_* compression_training sparse_attention curriculum_learning "
    "data_efficiency progressive_layer_drop elasticity autotuning eigenvalue quantize_training",
}
_EXPERTS_DROPPED = {
    "plait finds the experts and routers by itself": "preset_model *_pattern *_attr expert_w? has_shared_experts",
    "the model's own router runs; model.config changes its settings": "top_k score_* route* num_*_groups",
    EXPERTS_LIKE_THE_REST: "expert_tensor_parallel_size",
    TUNING: "use_grouped_mm *_backend *_impl",
    "set layout.expert to the number of ranks that share the experts": "enabled autoep_size",
}


def is_deepspeed(config: ForeignConfig) -> bool:
    is_yaml = config.path.suffix.lower() in (".yaml", ".yml")
    return any(map(config.has, _IDENTIFYING_KEYS if is_yaml else (*_IDENTIFYING_KEYS, *_COMMON_KEYS)))


def convert_deepspeed(
    draft: RecipeDraft, config: ForeignConfig, processes: ConfigEntry | None = None, context: ConfigEntry | None = None
) -> None:
    """A launcher that refers to the file may know the processes, and how many of them share a row."""
    _carry_precision(draft, config)
    draft.carry("train.clip", config.read(NonNegativeFloat, "gradient_clipping"), _DEFAULT_CLIP)
    _carry_zero(draft, config)
    _carry_model_axes(draft, config)
    _carry_context(draft, config, context or ConfigEntry())
    _carry_checkpointing(draft, config)
    batch = BatchSettings(
        total=config.read(PositiveInt, "train_batch_size"),
        per_rank=config.read(PositiveInt, "train_micro_batch_size_per_gpu"),
        accumulation=config.read(PositiveInt, "gradient_accumulation_steps"),
        processes=processes or ConfigEntry(),
    )
    carry_batch(draft, batch)
    _carry_shard_size(draft, config)
    _carry_experts(draft, config.section("expert_parallel"))
    _carry_optimizer_and_scheduler(draft, config)
    _carry_loggers(draft, config)
    config.drop(_DROPPED)


def convert_deepspeed_under_trainer(draft: RecipeDraft, config: ForeignConfig) -> None:
    """transformers fills in what is `auto`, and insists that other numbers equal its own arguments."""
    _carry_zero(draft, config)
    _carry_model_axes(draft, config)
    _carry_checkpointing(draft, config)
    optimizer, scheduler = config.read_name("optimizer.type"), config.read_name("scheduler.type")
    if optimizer.value in ("adam", "adamw"):
        draft.set("optimizer.name", "adamw", optimizer)
    elif optimizer.value:
        draft.refuse(optimizer, "beside a trainer's config, plait takes only DeepSpeed's Adam and AdamW")
    if scheduler.value in _SCHEDULES:
        draft.set("optimizer.schedule", _SCHEDULES[scheduler.value], scheduler)
        draft.notes.append("The schedule is the DeepSpeed file's. Its warm-up is linear here, and not logarithmic.")
    elif scheduler.value:
        draft.refuse(scheduler, "of DeepSpeed's schedulers, plait has the three named Warmup...")
    config.drop(_DROPPED)
    for entry in config.matching("*"):
        if entry.is_deferred:
            entry.drop_reason = _TRAINER_DECIDES
    config.drop({_TRAINER_DECIDES: "train_*batch_size* gradient_* fp16 bf16 amp optimizer scheduler"})


def _carry_precision(draft: RecipeDraft, config: ForeignConfig) -> None:
    switches = [
        ("fp16", config.read(bool, "fp16.enabled")),
        ("fp16", config.read(bool, "amp.enabled")),
        ("bf16", config.read(bool, "bf16.enabled", "bfloat16.enabled")),
    ]
    if (autocast := config.read(bool, "torch_autocast.enabled")).value:
        dtypes = _DTYPES | {f"torch.{name}": short for name, short in _DTYPES.items()}
        dtype = config.read_choice(dtypes, "torch_autocast.dtype")
        switches += [(dtype.value or "fp16", autocast), (dtype.value or "fp16", dtype)]
    enabled = {name for name, switch in switches if switch.value}
    if len(enabled) > 1:
        raise Refusal(f"{quote(config.path)}: fp16 and bf16 are both enabled. Turn one off.")
    is_deferred = any(switch.is_deferred for _, switch in switches)
    precision = enabled.pop() if enabled else None if is_deferred else "fp32"
    draft.set("train.precision", precision, *(switch for _, switch in switches))


def _carry_zero(draft: RecipeDraft, config: ForeignConfig) -> None:
    if isinstance(config.written("zero_optimization"), bool):  # from before there were stages
        switch = config.read(bool, "zero_optimization")
        draft.set("layout.zero", int(switch.value), switch)
        return
    zero = config.section("zero_optimization")
    carry_stage_and_offload(
        draft,
        stage=zero.read(ZeroStage, "stage"),
        default_stage=0,
        optimizer=zero.read_choice(DEVICES, "offload_optimizer.device", "cpu_offload"),
        parameters=zero.read_choice(DEVICES, "offload_param.device", "cpu_offload_param", "cpu_offload_params"),
    )


def carry_stage_and_offload(
    draft: RecipeDraft, stage: ConfigEntry, default_stage: int, optimizer: ConfigEntry, parameters: ConfigEntry
) -> None:
    draft.carry("layout.zero", stage, default_stage)
    switches = {}
    for name, switch, lowest_stage in (("optimizer", optimizer, 1), ("parameters", parameters, 3)):
        if switch.value and draft.settings.get("layout.zero", lowest_stage) < lowest_stage:
            switch.drop(f"DeepSpeed ignores it below stage {lowest_stage}")
        else:
            switches[name] = [switch]
    carry_offload(draft, **switches)


def _carry_model_axes(draft: RecipeDraft, config: ForeignConfig) -> None:
    tensor = config.read(RankCountOrAuto, "tensor_parallel.autotp_size")
    if tensor.value is None or tensor.value > 0:
        draft.carry("layout.tensor", tensor)
    else:
        tensor.drop("turned off")
    draft.carry("layout.pipeline", config.read(RankCount, "pipeline.stages"))


def _carry_context(draft: RecipeDraft, config: ForeignConfig, of_launcher: ConfigEntry) -> None:
    """DeepSpeed's sequence parallel is Ulysses. It reads the number of data ranks only beside that size."""
    size = config.read(RankCount, "sequence_parallel_size")
    draft.carry_context(of_launcher)
    if "layout.context" in draft.settings:
        size.drop("the launcher's config decides it")
    else:
        draft.carry_context(size)
    data = config.read(RankCount, "data_parallel_size")
    if config.has("sequence_parallel_size"):
        draft.carry("layout.data", data)
    data.drop("DeepSpeed ignores it without sequence_parallel_size")


def _carry_checkpointing(draft: RecipeDraft, config: ForeignConfig) -> None:
    draft.carry_recompute(config.read(NonNegativeInt, "pipeline.activation_checkpoint_interval"))
    # These two say how to recompute. Whoever turned one on did recompute.
    if (switch := config.read(bool, "activation_checkpointing.partition_activations")).value:
        draft.carry_recompute(switch)
    draft.carry_activation_offload(config.read(bool, "activation_checkpointing.cpu_checkpointing"))


def _carry_shard_size(draft: RecipeDraft, config: ForeignConfig) -> None:
    size, holders = config.read(RankCountOrAuto, "zero_optimization.mics_shard_size"), draft.data_and_context_ranks
    if size.value is None or size.value < 1:
        return
    if size.value % draft.settings.get("layout.context", 1):
        size.drop("ZeRO always shards over the ranks that share a row")
    elif holders and holders % size.value == 0:
        draft.set("layout.replicas", holders // size.value, size)
    else:
        size.drop("set layout.replicas to the data and context ranks divided by this")


def _carry_experts(draft: RecipeDraft, section: ForeignConfig) -> None:
    """This is AutoEP's section. The `ep_size` of DeepSpeed's own MoE layer stands in a script, not in the config."""
    switch = section.read(bool, "enabled")
    if not (switch.value or switch.is_deferred):
        section.drop({"expert parallel is turned off": "*"})
        return
    if switch.value:
        carry_expert_parallel(draft, section.read(RankCount, "autoep_size"))
    draft.set("layout.expert", draft.settings.get("layout.expert"), switch)
    section.drop(_EXPERTS_DROPPED)


def _carry_loggers(draft: RecipeDraft, config: ForeignConfig) -> None:
    switches = {name: config.read(bool, f"{name}.enabled") for name in ("tensorboard", "wandb")}
    if enabled := {name: switch for name, switch in switches.items() if switch.value}:
        draft.set("output.loggers", list(enabled), *enabled.values())


def _carry_optimizer_and_scheduler(draft: RecipeDraft, config: ForeignConfig) -> None:
    if config.has("optimizer"):
        _carry_optimizer(draft, config.section("optimizer"))
    if config.has("scheduler"):
        _carry_scheduler(draft, config)
    elif "optimizer.lr" in draft.settings or draft.settings.get("optimizer.name") in OTHER_RATES:
        draft.set("optimizer.schedule", "constant")
        draft.notes.append("The config has no scheduler, so the rate is constant. Your script may have brought one.")


def _carry_optimizer(draft: RecipeDraft, optimizer: ForeignConfig) -> None:
    kind, arguments = optimizer.read_name("type"), optimizer.section("params")
    if kind.value in ("sgd", "muon", "adafactor"):
        carry_optimizer(draft, arguments, kind.value, kind)
    elif kind.value in ("adam", "adamw"):
        # DeepSpeed's Adam is AdamW unless told otherwise, and its AdamW always is.
        mode = arguments.read(bool, "adam_w_mode")
        name = "adam" if kind.value == "adam" and mode.value is False else "adamw"
        is_torch_adamw = arguments.read(bool, "torch_adam").value and name == "adamw"
        carry_optimizer(draft, arguments, name, kind, mode, default_decay=TORCH_ADAMW_DECAY if is_torch_adamw else 0.0)
    else:
        drop_optimizer(draft, optimizer, kind)


def _carry_scheduler(draft: RecipeDraft, config: ForeignConfig) -> None:
    kind, arguments = config.read_name("scheduler.type"), config.section("scheduler.params")
    schedule = _SCHEDULES.get(kind.value)
    if not schedule:
        config.section("scheduler").drop({"of DeepSpeed's schedulers, plait has the three named Warmup...": "*"})
        return
    draft.set("optimizer.schedule", schedule, kind)
    draft.carry("optimizer.warmup", arguments.read(NonNegativeInt, "warmup_num_steps"), _DEFAULT_WARMUP)
    if schedule != "constant":
        draft.carry("train.steps", arguments.read(PositiveInt, "total_num_steps"))
    if schedule == "cosine":
        _carry_cosine_floor(draft, arguments)
    else:
        _carry_peak(draft, config, _DEFAULT_DECAY_PEAK if schedule == "linear" else None)
    if schedule == "linear":  # the decay ends where the warm-up began
        floor = arguments.read(NonNegativeFloat, "warmup_min_lr")
        carry_min_lr(draft, floor.value, floor)
    arguments.drop({"plait's warm-up is linear, from 0": "warmup_min_* warmup_type"})
    if draft.settings.get("optimizer.warmup") != 0 and arguments.read_name("warmup_type").value != "linear":
        draft.notes.append("DeepSpeed's warm-up is logarithmic by default. plait's is linear, so it rises later.")


def _carry_peak(draft: RecipeDraft, config: ForeignConfig, default: float | None) -> None:
    """These schedulers overwrite the optimizer's rate. WarmupLR has no default of its own, and then keeps it."""
    peak = config.read(NonNegativeFloat, "scheduler.params.warmup_max_lr")
    if reason := OTHER_RATES.get(draft.settings.get("optimizer.name", "")):
        peak.drop(reason)
        return
    if peak.or_default(default) not in (None, draft.settings.get("optimizer.lr")):
        overwritten = config.read(NonNegativeFloat, "optimizer.params.lr")
        overwritten.mapped_to.clear()
        overwritten.drop_reason = "the scheduler's warmup_max_lr overwrites it"
        if peak.value is None:
            draft.notes.append(
                f"Without warmup_max_lr, WarmupDecayLR peaks at {default}, whatever the optimizer's rate."
            )
    draft.carry("optimizer.lr", peak, default)


def _carry_cosine_floor(draft: RecipeDraft, arguments: ForeignConfig) -> None:
    ratio = arguments.read(NonNegativeFloat, "cos_min_ratio")
    share, lr = ratio.or_default(_DEFAULT_COSINE_FLOOR), draft.settings.get("optimizer.lr")
    if lr is not None and share is not None:
        carry_min_lr(draft, float(f"{lr * share:.12g}"), ratio)
    else:
        ratio.drop("set optimizer.min_lr to this share of optimizer.lr")
