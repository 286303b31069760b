"""Converts ColossalAI's Python configs: its dicts, its booster plugins, and the constants that its examples read."""

from plait.tools.convert.core import (
    DEVICES,
    LAUNCH,
    LOGGING,
    LOSS_SCALE,
    OWN_ACCUMULATION,
    OWN_CONTEXT_PARALLEL,
    TORCH_ADAMW_DECAY,
    TUNING,
    BatchSettings,
    ConfigEntry,
    ForeignConfig,
    Fraction,
    Integer,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    RankCount,
    RecipeDraft,
    ZeroStage,
    carry_batch,
    carry_expert_parallel,
    carry_min_lr,
    carry_offload,
    carry_optimizer,
    drop_optimizer,
)

_PLACEMENTS = {"cuda": "", "static": "", "cpu": "parameters", "const": "auto", "auto": "auto"}
_DEFAULT_STAGES = {
    "torchddpplugin": 0,
    "hybridparallelplugin": 0,
    "moehybridparallelplugin": 0,
    "lowlevelzeroplugin": 1,
    "geminiplugin": 3,
    "torchfsdpplugin": 3,
}
_PLUGIN_PRECISIONS = {name: name for name in ("fp16", "bf16", "fp32")}
_STYLES = {"1f1b": "1f1b", "interleaved": "interleaved", "zbv": "zero-bubble"}

_OPTIMIZERS = {
    **{name: name for name in ("adam", "adamw", "sgd", "muon", "adafactor", "adamw8bit")},
    **{"fusedsgd": "sgd", "distributedadafactor": "adafactor", "pagedadamw8bit": "adamw8bit"},
}
_OWN_ADAMS = ("hybridadam", "cpuadam", "fusedadam")
_SCHEDULES = {"cosineannealinglr": "cosine", "cosineannealingwarmuplr": "cosine", "linearwarmuplr": "linear"}

_TENSOR_MODES = {"none": "1d", "1d": "1d", "2d": "2d", "2.5d": "2.5d", "2p5d": "2.5d", "3d": "3d", "sequence": "ring"}
_CLIPS = ("clip_grad_norm", "gradient_clipping", "fp16.clip_grad_norm", "fp16.clip_grad", "zero.clip_grad")
_DROPPED = {
    LOSS_SCALE: "*_scale growth_* backoff_factor hysteresis",
    LAUNCH: "rank host port backend",
    LOGGING: "verbose log_* LOG_* logging hooks",
    TUNING: "shard_strategy reuse_fp16_shard *_mb *_size_m search_range_m gpu_margin_mem_ratio overlap_* "
    "*bucket_size* pin_memory nvme_* opt_level fp32_reduce_scatter gradient_predivide_factor gradient_handler "
    "enable_* *microbatch* hidden_dim *_ratio max_prefetch strict_ddp_mode find_unused_parameters torch_ddp "
    "moe_dp_outside use_ep_inside",
    "plait finds the shapes between stages itself": "TENSOR_SHAPE",
    "the model comes from model.name, and its sizes from model.config": "model HIDDEN_SIZE VOCAB_SIZE DEPTH NUM_*HEADS",
    "the data comes from data.train and data.eval": "*DATA* train_data test_data",
    "of the booster, only the plugin is read": "booster",
    "the loss comes from train.objective": "loss loss_fn",
}


def convert_colossalai(draft: RecipeDraft, config: ForeignConfig) -> None:
    batch = BatchSettings(
        total=config.read(PositiveInt, "GLOBAL_BATCH_SIZE"),
        per_rank=config.read(PositiveInt, "BATCH_SIZE", "batch_size"),
        accumulation=config.read(PositiveInt, "gradient_accumulation", "engine.gradient_accumulation"),
        processes=config.read(RankCount, "WORLD_SIZE", "world_size"),
    )
    if config.has("plugin"):
        _carry_plugin(draft, config.section("plugin"))
        config.drop({"the plugin decides it": "parallel zero fp16 clip_grad_norm"})
    else:
        _carry_parallel(draft, config)
        _carry_zero(draft, config)
        _carry_precision(draft, config)
        draft.carry("train.clip", config.read(NonNegativeFloat, *_CLIPS, "engine.clip_grad_norm"), 0.0)
    if isinstance(config.written("model"), dict):
        _carry_model(draft, config.section("model"))
    draft.carry("train.epochs", config.read(NonNegativeFloat, "NUM_EPOCHS", "num_epochs", "EPOCHS"))
    draft.carry("train.steps", config.read(PositiveInt, "TRAIN_ITERS", "NUM_STEPS", "MAX_STEPS"))
    draft.carry("train.seed", config.read(Integer, "SEED", "seed"))
    _carry_lengths(draft, config, batch.per_rank)
    carry_batch(draft, batch)
    carry_expert_parallel(draft, _expert_ranks(config))
    _carry_optimizer_and_schedule(draft, config)
    config.drop(_DROPPED)


def _axis(config: ForeignConfig, name: str) -> ConfigEntry:
    """An axis is a number, or a dict with a size."""
    key = f"parallel.{name}"
    return config.read(RankCount, f"{key}.size" if isinstance(config.written(key), dict) else key)


def _expert_ranks(config: ForeignConfig) -> ConfigEntry:
    if not config.has("plugin"):
        return _axis(config, "moe")
    is_for_experts = config.read_name("plugin.type").value == "moehybridparallelplugin"
    return config.read(RankCount, "plugin.ep_size", "plugin.argument_3") if is_for_experts else ConfigEntry()


def _carry_parallel(draft: RecipeDraft, config: ForeignConfig) -> None:
    draft.carry("layout.pipeline", _axis(config, "pipeline"))
    size, mode = _axis(config, "tensor"), ConfigEntry()
    if isinstance(config.written("parallel.tensor"), dict):
        mode = config.read_choice(_TENSOR_MODES, "parallel.tensor.mode")
    if mode.value == "ring":
        draft.carry_context(size)
        draft.set("layout.context", draft.settings.get("layout.context"), mode)
        mode.drop(OWN_CONTEXT_PARALLEL)
    else:
        draft.carry("layout.tensor", size)
        draft.carry("layout.tensor_mode", mode)
    if mode.value == "2.5d" and size.value:
        draft.carry("layout.tensor_depth", config.read(RankCount, "parallel.tensor.depth"))
    config.section("parallel.tensor").drop({"only a 2.5d grid of a known size has a depth": "depth"})
    draft.carry("layout.data", _axis(config, "data"))


def _carry_zero(draft: RecipeDraft, config: ForeignConfig) -> None:
    if not config.has("zero"):
        draft.set("layout.zero", 0)
        return
    zero = config.section("zero")
    # Only the first versions had levels. Later ones always shard the parameters.
    draft.carry("layout.zero", zero.read(ZeroStage, "level"), 3)
    for key in ("model_config.shard_strategy.type", "model_config.shard_strategy"):
        if zero.has(key) and not isinstance(zero.written(key), dict):
            draft.set("layout.zero", draft.settings.get("layout.zero"), zero.read_name(key))
    carry_offload(
        draft,
        optimizer=[
            zero.read_choice(DEVICES, "cpu_offload", "optimizer_config.cpu_offload", "offload_optimizer_config.device")
        ],
        parameters=[zero.read_choice(DEVICES, "model_config.offload_config.device", "offload_param_config.device")],
    )
    _carry_placement(draft, zero.read_choice(_PLACEMENTS, "model_config.tensor_placement_policy"))


def _carry_precision(draft: RecipeDraft, config: ForeignConfig) -> None:
    mode = config.read_name("fp16.mode")
    is_half = mode.value not in (None, "none") or config.has("zero")  # its ZeRO always computes in fp16
    draft.set("train.precision", "fp16" if is_half else None if mode.is_deferred else "fp32", mode)


def _carry_model(draft: RecipeDraft, model: ForeignConfig) -> None:
    draft.carry_recompute(model.read(bool, "checkpoint"))
    chunks = model.read(PositiveInt, "num_chunks")
    if chunks.value and draft.settings.get("layout.pipeline", 1) > 1:
        draft.set("layout.pipeline_schedule", "interleaved" if chunks.value > 1 else "1f1b", chunks)


def _carry_lengths(draft: RecipeDraft, config: ForeignConfig, rows: ConfigEntry) -> None:
    length = config.read(PositiveInt, "SEQ_LEN", "SEQ_LENGTH", "MAX_SEQ_LEN", "MAX_LENGTH")
    draft.carry("data.max_length", length)
    micro_batches = config.read(PositiveInt, "NUM_MICRO_BATCHES")
    if micro_batches.value and length.value and rows.value and draft.settings.get("layout.pipeline", 1) > 1:
        draft.set("layout.micro_batch_tokens", max(1, rows.value // micro_batches.value) * length.value, micro_batches)
    else:
        micro_batches.drop(OWN_ACCUMULATION)


def _carry_placement(draft: RecipeDraft, placement: ConfigEntry) -> None:
    carry_offload(draft, **{placement.value or "optimizer": [placement]})


def _carry_plugin(draft: RecipeDraft, plugin: ForeignConfig) -> None:
    kind = plugin.read_name("type")
    if kind.value not in _DEFAULT_STAGES:
        plugin.drop({"it is none of ColossalAI's own plugins": "*"})
        return
    stage = plugin.read(ZeroStage, "zero_stage", "stage")
    draft.set("layout.zero", stage.or_default(_DEFAULT_STAGES[kind.value]), kind, stage)
    if kind.value.startswith("torch"):  # these leave precision and clipping to the script
        return
    draft.carry("train.precision", plugin.read_choice(_PLUGIN_PRECISIONS, "precision"), "fp16")
    draft.carry("train.clip", plugin.read(NonNegativeFloat, "max_norm"), 0.0)
    is_hybrid = "hybrid" in kind.value  # these take the two sizes as positional arguments too
    tensor, pipeline = (["argument_1"], ["argument_2"]) if is_hybrid else ([], [])
    draft.carry("layout.tensor", plugin.read(RankCount, "tp_size", *tensor))
    draft.carry("layout.pipeline", plugin.read(RankCount, "pp_size", *pipeline))
    draft.carry("layout.pipeline_schedule", plugin.read_choice(_STYLES, "pp_style"))
    draft.carry("layout.replicas", plugin.read(RankCount, "extra_dp_size"))
    _carry_sequence_parallel(draft, plugin)
    carry_offload(
        draft,
        optimizer=[plugin.read(bool, "cpu_offload"), plugin.read(NonNegativeFloat, "offload_optim_frac")],
        parameters=[plugin.read(NonNegativeFloat, "offload_param_frac")],
    )
    _carry_placement(draft, plugin.read_choice(_PLACEMENTS, "placement_policy"))
    sharded = plugin.read(NonNegativeFloat, "shard_param_frac")
    if sharded.value is not None:
        draft.set("layout.zero", 3 if sharded.value else 2, sharded)
    plugin.drop({"plait chooses how many stages a rank has": "num_model_chunks"})


def _carry_sequence_parallel(draft: RecipeDraft, plugin: ForeignConfig) -> None:
    """Two of the modes have an axis of their own, and the default is one. The others use the tensor ranks."""
    switch, mode = plugin.read(bool, "enable_sequence_parallelism"), plugin.read_name("sequence_parallelism_mode")
    size = plugin.read(RankCount, "sp_size")
    if switch.value and mode.or_default("all_to_all") in ("all_to_all", "ring_attn"):
        draft.carry_context(size)
        draft.set("layout.context", draft.settings.get("layout.context"), switch, mode)
        plugin.drop({"no sp_size above 1 is known": "*sequence_parallelism*", OWN_CONTEXT_PARALLEL: "inner_ring_size"})
    else:
        draft.set("layout.sequence_parallel", switch.value, switch, mode)
        size.drop("ColossalAI reads it only in the modes all_to_all and ring_attn")


def _carry_optimizer_and_schedule(draft: RecipeDraft, config: ForeignConfig) -> None:
    if config.has("optimizer"):
        _carry_optimizer(draft, config.section("optimizer"))
    for key, names in (("lr", ("LEARNING_RATE", "LR", "lr")), ("weight_decay", ("WEIGHT_DECAY", "weight_decay"))):
        constant = config.read(NonNegativeFloat, *names)
        if not config.has(f"optimizer.{key}") or draft.settings.get(f"optimizer.{key}") == constant.value:
            draft.carry(f"optimizer.{key}", constant)
        else:
            constant.drop(f"the optimizer has its own {key}")
    floor = config.read(NonNegativeFloat, "MIN_LR")
    carry_min_lr(draft, floor.value, floor)
    _carry_warmup(draft, config)
    scheduler = config.read_name("lr_scheduler.type")
    draft.set("optimizer.schedule", _SCHEDULES.get(scheduler.value), scheduler)
    config.section("lr_scheduler").drop({"the script decides whether it counts steps or epochs; see optimizer.*": "*"})


def _carry_optimizer(draft: RecipeDraft, optimizer: ForeignConfig) -> None:
    kind = optimizer.read_name("type")
    if kind.value in _OWN_ADAMS:
        mode = optimizer.read(bool, "adamw_mode", "adam_w_mode")
        carry_optimizer(draft, optimizer, "adam" if mode.value is False else "adamw", kind, mode)
    elif name := _OPTIMIZERS.get(kind.value):
        decay = TORCH_ADAMW_DECAY if name in ("adamw", "adamw8bit") else 0.0
        carry_optimizer(draft, optimizer, name, kind, default_decay=decay)
    else:
        drop_optimizer(draft, optimizer, kind)
    optimizer.drop({"plait hands the optimizer its parameters": "argument_1 params model_params"})


def _carry_warmup(draft: RecipeDraft, config: ForeignConfig) -> None:
    steps, share = config.read(NonNegativeInt, "WARMUP_STEPS"), config.read(Fraction, "WARMUP_FRACTION", "WARMUP_RATIO")
    epochs, all_epochs = config.read(NonNegativeFloat, "WARMUP_EPOCHS"), draft.settings.get("train.epochs")
    if steps.value is not None or share.value is not None:
        draft.carry("optimizer.warmup", share if steps.value is None else steps)
    elif epochs.value is not None and epochs.value < (all_epochs or 0):
        draft.set("optimizer.warmup", epochs.value / all_epochs, epochs)
    for entry in (steps, share, epochs):
        entry.drop("optimizer.warmup takes one number: steps, or a share of the run")
