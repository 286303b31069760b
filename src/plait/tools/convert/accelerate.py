"""Converts the config of `accelerate launch`, with FSDP 1 and 2, in the spellings of all its versions."""

from pathlib import Path
from typing import NamedTuple

from plait.errors import Refusal
from plait.tools.convert.core import (
    DEVICES,
    EXPERTS_LIKE_THE_REST,
    LAUNCH,
    NO_SUCH_FEATURE,
    OWN_CONTEXT_PARALLEL,
    SAVING,
    TUNING,
    BatchSettings,
    ConfigEntry,
    ForeignConfig,
    NonNegativeFloat,
    PositiveInt,
    RankCount,
    RankCountOrAuto,
    RecipeDraft,
    ZeroStage,
    carry_batch,
    carry_expert_parallel,
    carry_offload,
)
from plait.tools.convert.deepspeed import carry_stage_and_offload, convert_deepspeed
from plait.tools.convert.parsing import quote


class _Strategy(NamedTuple):
    zero: int
    is_hybrid: bool = False


_NAMED = {
    "full_shard": _Strategy(3),
    "shard_grad_op": _Strategy(2),
    "no_shard": _Strategy(0),
    "hybrid_shard": _Strategy(3, is_hybrid=True),
    "hybrid_shard_zero2": _Strategy(2, is_hybrid=True),
}
# Old versions number the strategies. FSDP2 only says whether to shard again after the forward pass.
_STRATEGIES = {
    **_NAMED,
    **{str(number): strategy for number, strategy in enumerate(_NAMED.values(), 1)},
    **{"true": _Strategy(3), "false": _Strategy(2)},
}
_FSDP_DROPPED = {
    "plait shards block by block": "*auto_wrap_policy *min_num_params *_to_wrap *ignored_modules *use_orig_params",
    SAVING: "*state_dict_type *cpu_ram_efficient_loading *sync_module_states",
    TUNING: "*prefetch* *limit_all_gathers",
}
_CONTEXT_DROPPED = {OWN_CONTEXT_PARALLEL: "*cp_[!s]* *sp_[!s]* *sp_seq*"}

_IDENTIFYING_KEYS = ("distributed_type", "compute_environment", "deepspeed_config", "fsdp_config", "num_processes")
_SECTIONS = {"deepspeed": "deepspeed_config", "fsdp": "fsdp_config", "megatron_lm": "megatron_lm_config"}
_PLAIN_DEVICES = ("cpu", "gpu", "npu", "mlu", "musa", "xpu", "hpu", "sdaa", "neuron")
_TYPES = {
    **{name: name for name in ("no", *_SECTIONS, "tp")},
    **dict.fromkeys(("false", "mps"), "no"),
    **dict.fromkeys((*(f"multi_{device}" for device in _PLAIN_DEVICES), "xla", "tpu", "data_parallel"), "plain"),
    "model_parallel": "plain",
}
_PRECISIONS = {"no": "fp32", "false": "fp32", "fp16": "fp16", "bf16": "bf16", "fp8": "fp8"}
_DEFAULT_STAGE = 2
_DROPPED = {
    LAUNCH: "compute_environment machine_rank main_* num_machines rdzv_* same_network gpu_ids command* debug "
    "mpirun_config *_multinode_launcher *_hostfile *clusion_filter enable_cpu_affinity num_cpu_threads_per_process",
    "plait runs on CUDA and on the CPU": "tpu_* downcast_bf16 ipex_config use_xpu",
    "plait has fast paths of its own, and compiles nothing": "dynamo_*",
    SAVING: "zero3_init_flag zero3_save_16bit_model",
    TUNING: "*_nvme_path deepspeed_moe_layer_cls_names",
    EXPERTS_LIKE_THE_REST: "*expert_tensor_parallel_size",
    NO_SUCH_FEATURE: "fp8_config",
}


def is_accelerate(config: ForeignConfig) -> bool:
    return any(map(config.has, _IDENTIFYING_KEYS))


def convert_accelerate(draft: RecipeDraft, config: ForeignConfig) -> None:
    kind = config.read_choice(_TYPES, "distributed_type")
    if kind.value is None:
        raise Refusal(f"{quote(config.path)} has no distributed_type, which Accelerate requires too. Add it.")
    for name, section in _SECTIONS.items():
        if name != kind.value:
            config.section(section).drop({f"Accelerate ignores it unless distributed_type is {name.upper()}": "*"})
    batch = BatchSettings(processes=config.read(RankCountOrAuto, "num_processes"))
    file = config.read(str, "deepspeed_config.deepspeed_config_file") if kind.value == "deepspeed" else ConfigEntry()
    if file.value and file.value != "none":
        _convert_deepspeed_file(draft, config, file, batch.processes)
    else:
        _carry_layout(draft, config, kind.value, batch)
        carry_batch(draft, batch)
        if kind.value == "megatron_lm":
            size = config.read(RankCount, "megatron_lm_config.megatron_lm_expert_model_parallel_size")
            carry_expert_parallel(draft, size)
        draft.set("train.precision", "fp32")
    kind.mapped_to.append("layout")
    _carry_precision(draft, config)
    _carry_device(draft, config, kind)
    config.drop(_DROPPED)


def _carry_layout(draft: RecipeDraft, config: ForeignConfig, kind: str, batch: BatchSettings) -> None:
    if kind == "deepspeed":
        _carry_inline_deepspeed(draft, config.section("deepspeed_config"), batch)
    elif kind == "fsdp":
        carry_fsdp(draft, config)
    elif kind == "megatron_lm":
        _carry_megatron(draft, config.section("megatron_lm_config"), batch)
    elif kind == "no":
        draft.set("layout.data", 1)
    else:
        draft.set("layout.zero", 0)
    draft.carry("layout.tensor", config.read(RankCount, "tp_config.tp_size"))
    if config.has("parallelism_config"):
        _carry_parallelism(draft, config.section("parallelism_config"), is_fsdp=kind == "fsdp")


def carry_fsdp(draft: RecipeDraft, config: ForeignConfig) -> None:
    section = config.section("fsdp_config")
    version = section.read(RankCount, *_aliases("version"))
    names = ["sharding_strategy", "reshard_after_forward"]
    strategy = section.read_choice(_STRATEGIES, *_aliases(*(names[::-1] if version.value == 2 else names)))
    zero, is_hybrid = strategy.value or _NAMED["full_shard"]
    draft.set("layout.zero", zero, strategy, version)
    if is_hybrid:  # it shards within each machine
        draft.carry("layout.replicas", config.read(RankCount, "num_machines"))
    draft.carry_recompute(section.read(bool, *_aliases("activation_checkpointing")))
    draft.carry_activation_offload(section.read(bool, *_aliases("activation_checkpointing_offload")))
    carry_offload(draft, parameters=[section.read(bool, *_aliases("offload_params"))])
    section.drop(_FSDP_DROPPED)


def _aliases(*names: str) -> list[str]:
    return [prefix + name for name in names for prefix in ("fsdp_", "")]


def _carry_parallelism(draft: RecipeDraft, section: ForeignConfig, is_fsdp: bool) -> None:
    def read(axis: str) -> ConfigEntry:
        return section.read(RankCount, f"parallelism_config_{axis}_size", f"{axis}_size")

    replicate, shard, ring, ulysses = read("dp_replicate"), read("dp_shard"), read("cp"), read("sp")
    if min(ring.value or 1, ulysses.value or 1) > 1:
        raise section.refusal(ulysses, f"Accelerate doesn't take it together with {ring.key}. Set one of them to 1")
    draft.carry_context(ring)
    draft.carry_context(ulysses)
    draft.carry("layout.tensor", read("tp"))
    # Under DeepSpeed the data ranks are those left over.
    if is_fsdp or (replicate.value or 1) * (shard.value or 1) > 1:
        draft.set("layout.data", (replicate.value or 1) * (shard.value or 1), replicate, shard)
    if is_fsdp:
        draft.carry("layout.replicas", replicate, 1)
    section.drop({**_CONTEXT_DROPPED, "turned off": "*dp_*_size"})


def _carry_inline_deepspeed(draft: RecipeDraft, section: ForeignConfig, batch: BatchSettings) -> None:
    carry_stage_and_offload(
        draft,
        stage=section.read(ZeroStage, "zero_stage"),
        default_stage=_DEFAULT_STAGE,
        optimizer=section.read_choice(DEVICES, "offload_optimizer_device"),
        parameters=section.read_choice(DEVICES, "offload_param_device"),
    )
    if section.written("gradient_clipping") in ("none", "None"):  # how old versions write that there is none
        draft.set("train.clip", 0.0, section.read_name("gradient_clipping"))
    else:
        draft.carry("train.clip", section.read(NonNegativeFloat, "gradient_clipping"))
    batch.accumulation = section.read(PositiveInt, "gradient_accumulation_steps")


def _carry_megatron(draft: RecipeDraft, section: ForeignConfig, batch: BatchSettings) -> None:
    def read(kind: object, name: str) -> ConfigEntry:
        return section.read(kind, f"megatron_lm_{name}")

    draft.carry("layout.tensor", read(RankCount, "tp_degree"))
    draft.carry("layout.pipeline", read(RankCount, "pp_degree"))
    draft.carry("layout.sequence_parallel", read(bool, "sequence_parallelism"))
    sharded = read(bool, "use_distributed_optimizer")
    draft.set("layout.zero", int(bool(sharded.value)), sharded)
    draft.carry_recompute(read(bool, "recompute_activations"))
    draft.carry("train.clip", read(NonNegativeFloat, "gradient_clipping"), 1.0)
    carry_offload(draft, optimizer=[read(bool, "optimizer_cpu_offload")])
    draft.carry_context(read(RankCount, "context_parallel_size"))
    batch.accumulation = read(PositiveInt, "num_micro_batches")
    section.drop({"plait recomputes whole blocks, a share of them given by layout.recompute": "*_recompute_*"})


def _convert_deepspeed_file(
    draft: RecipeDraft, config: ForeignConfig, file: ConfigEntry, processes: ConfigEntry
) -> None:
    deepspeed = ForeignConfig.load(_find_deepspeed_file(config, file))
    draft.configs.append(deepspeed)
    file.mapped_to.append("the keys of that file")
    draft.carry("layout.tensor", config.read(RankCount, "parallelism_config.parallelism_config_tp_size"))
    convert_deepspeed(
        draft, deepspeed, processes, config.read(RankCount, "parallelism_config.parallelism_config_sp_size")
    )
    config.section("parallelism_config").drop(_CONTEXT_DROPPED)
    config.section("deepspeed_config").drop({"the DeepSpeed file decides it": "gradient_* zero_stage offload_*"})


def _find_deepspeed_file(config: ForeignConfig, file: ConfigEntry) -> Path:
    if path := config.find(file.value):
        return path
    raise Refusal(
        f"{quote(config.path)} refers to the DeepSpeed file {quote(file.value)}, which is missing. "
        "Put it beside the config, or convert that file itself."
    )


def _carry_precision(draft: RecipeDraft, config: ForeignConfig) -> None:
    """The recipe has fp32 so far, unless a DeepSpeed file says otherwise."""
    precision = config.read_choice(_PRECISIONS, "mixed_precision")
    if precision.written is None:
        precision = config.read_choice({"true": "fp16", "false": "fp32"}, "fp16")
    if draft.settings.get("train.precision") not in ("fp32", None, precision.value):
        precision.drop("the DeepSpeed file decides it")
    elif precision.value == "fp8":
        draft.set("train.precision", "bf16", precision)
        draft.notes.append("plait has no fp8, so this recipe trains in bf16.")
    else:
        draft.carry("train.precision", precision)


def _carry_device(draft: RecipeDraft, config: ForeignConfig, kind: ConfigEntry) -> None:
    use_cpu = config.read(bool, "use_cpu")
    if use_cpu.value or str(kind.written).lower() == "multi_cpu":
        draft.set("train.device", "cpu", use_cpu)
    else:
        use_cpu.drop("plait uses GPUs where there are some")
