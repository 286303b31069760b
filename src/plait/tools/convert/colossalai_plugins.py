"""The plugins of ColossalAI's booster, and Gemini's placement."""

from plait.tools.convert.batch import BatchSettings
from plait.tools.convert.config import ConfigEntry, ForeignConfig
from plait.tools.convert.draft import RecipeDraft
from plait.tools.convert.kinds import Amount, Ranks, ZeroStage
from plait.tools.convert.offload import carry_offload

PLACEMENTS = {"cuda": "", "static": "", "cpu": "parameters", "const": "auto", "auto": "auto"}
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


def carry_placement(draft: RecipeDraft, placement: ConfigEntry) -> None:
    carry_offload(draft, **{placement.value or "optimizer": [placement]})


def carry_plugin(draft: RecipeDraft, plugin: ForeignConfig, batch: BatchSettings) -> None:
    kind = plugin.read_name("type")
    if kind.value not in _DEFAULT_STAGES:
        plugin.drop({"it is none of ColossalAI's own plugins": "*"})
        return
    stage = plugin.read(ZeroStage, "zero_stage", "stage")
    draft.set("layout.zero", stage.or_default(_DEFAULT_STAGES[kind.value]), kind, stage)
    if kind.value.startswith("torch"):  # these leave precision and clipping to the script
        return
    draft.carry("train.precision", plugin.read_choice(_PLUGIN_PRECISIONS, "precision"), "fp16")
    draft.carry("train.clip", plugin.read(Amount, "max_norm"), 0.0)
    is_hybrid = "hybrid" in kind.value
    draft.carry("layout.tensor", plugin.read(Ranks, "tp_size", *["argument_1"] * is_hybrid))
    draft.carry("layout.pipeline", plugin.read(Ranks, "pp_size", *["argument_2"] * is_hybrid))
    draft.carry("layout.pipeline_schedule", plugin.read_choice(_STYLES, "pp_style"))
    draft.carry("layout.replicas", plugin.read(Ranks, "extra_dp_size"))
    _carry_sequence_parallel(draft, plugin, batch)
    carry_offload(
        draft,
        optimizer=[plugin.read(bool, "cpu_offload"), plugin.read(Amount, "offload_optim_frac")],
        parameters=[plugin.read(Amount, "offload_param_frac")],
    )
    carry_placement(draft, plugin.read_choice(PLACEMENTS, "placement_policy"))
    sharded = plugin.read(Amount, "shard_param_frac")
    if sharded.value is not None:
        draft.set("layout.zero", 3 if sharded.value else 2, sharded)
    plugin.drop({"plait chooses how many stages a rank has": "num_model_chunks"})


def _carry_sequence_parallel(draft: RecipeDraft, plugin: ForeignConfig, batch: BatchSettings) -> None:
    """Two of the modes have an axis of their own; the others split along the sequence on the tensor ranks."""
    switch, mode = plugin.read(bool, "enable_sequence_parallelism"), plugin.read_name("sequence_parallelism_mode")
    if switch.value and mode.value in ("all_to_all", "ring_attn"):
        batch.context = plugin.read(Ranks, "sp_size")
        plugin.drop({"plait has only Megatron's kind of sequence parallel": "*sequence_parallelism*"})
    else:
        draft.set("layout.sequence_parallel", switch.value, switch, mode)
