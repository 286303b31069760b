"""FSDP 1 and 2, and the mesh of ranks, as Accelerate configures them."""

from typing import NamedTuple

from plait.tools.convert import reasons
from plait.tools.convert.batch import NO_CONTEXT_PARALLEL, BatchSettings
from plait.tools.convert.config import ConfigEntry, ForeignConfig
from plait.tools.convert.draft import RecipeDraft
from plait.tools.convert.kinds import Ranks
from plait.tools.convert.offload import carry_offload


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
    reasons.SAVING: "*state_dict_type *cpu_ram_efficient_loading *sync_module_states",
    reasons.TUNING: "*prefetch* *limit_all_gathers *checkpointing_offload",
}


def carry_fsdp(draft: RecipeDraft, config: ForeignConfig) -> None:
    section = config.section("fsdp_config")
    version = section.read(Ranks, *_spellings("version"))
    names = ["sharding_strategy", "reshard_after_forward"]
    strategy = section.read_choice(_STRATEGIES, *_spellings(*(names[::-1] if version.value == 2 else names)))
    zero, is_hybrid = strategy.value or _NAMED["full_shard"]
    draft.set("layout.zero", zero, strategy, version)
    if is_hybrid:  # it shards within each machine
        draft.carry("layout.replicas", config.read(Ranks, "num_machines"))
    draft.carry_recompute(section.read(bool, *_spellings("activation_checkpointing")))
    carry_offload(draft, parameters=[section.read(bool, *_spellings("offload_params"))])
    section.drop(_FSDP_DROPPED)


def _spellings(*names: str) -> list[str]:
    return [prefix + name for name in names for prefix in ("fsdp_", "")]


def carry_parallelism(draft: RecipeDraft, section: ForeignConfig, batch: BatchSettings, is_fsdp: bool) -> None:
    def read(axis: str) -> ConfigEntry:
        return section.read(Ranks, f"parallelism_config_{axis}_size", f"{axis}_size")

    replicate, shard, ring, ulysses = read("dp_replicate"), read("dp_shard"), read("cp"), read("sp")
    batch.context, unused = (ulysses, ring) if (ulysses.value or 1) > 1 else (ring, ulysses)
    unused.drop("turned off")
    draft.carry("layout.tensor", read("tp"))
    # Under DeepSpeed the data ranks are those left over.
    if is_fsdp or (replicate.value or 1) * (shard.value or 1) > 1:
        data = (replicate.value or 1) * (shard.value or 1) * (batch.context.value or 1)
        draft.set("layout.data", data, replicate, shard)
    if is_fsdp:
        draft.carry("layout.replicas", replicate, 1)
    section.drop({NO_CONTEXT_PARALLEL: "*cp_[!s]* *sp_[!s]* *sp_seq*", "turned off": "*dp_*_size"})
