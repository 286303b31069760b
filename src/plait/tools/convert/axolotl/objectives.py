"""Carries over what Axolotl's `rl`, `reward_model` and `trl` say about the objective. TRL's trainers do its work."""

from plait.tools.convert.axolotl.datasets import find_module
from plait.tools.convert.core import NO_SUCH_FEATURE, TUNING, ForeignConfig, NonNegativeFloat, RecipeDraft
from plait.tools.convert.trl import carry_dpo, carry_grpo, carry_sampling_options
from plait.tools.convert.trl_trainers import TRAINERS

_TRAINERS = {"dpo": "dpo", "ipo": "dpo", "simpo": "cpo", "orpo": "orpo", "kto": "kto", "grpo": "grpo"}
"""TRL's trainer for each value of `rl`."""
_ALIASES = {
    "beta": "trl.beta rl_beta dpo_beta orpo_alpha",
    "loss_type": "dpo_loss_type",
    "desirable_weight": "kto_desirable_weight",
    "undesirable_weight": "kto_undesirable_weight",
}
_GRPO_REFUSED = "rollout_func vllm_guided_decoding_regex replay_buffer_size reroll_start_fraction=1"
_GRPO_NO_EFFECT = {
    TUNING: "async_prefetch use_data_producer prefetch_depth streaming_* reward_num_workers skip_zero_*",
    "it belongs to a feature that is off": "replay_* reroll_*",
    "the training ranks sample, unless rollout.server names a vLLM server": "vllm_*",
}


def carry_objective(draft: RecipeDraft, config: ForeignConfig) -> None:
    kind, reward = config.read_name("rl"), config.read(bool, "reward_model")
    reward.drop("turned off")
    if name := "reward" if reward.value else _TRAINERS.get(kind.value):
        trainer = TRAINERS[name]
        draft.set("train.objective", trainer.objective, reward if reward.value else kind)
        defaults = {key: value for key, value in trainer.defaults.items() if key in trainer.carried}
        if name == "grpo":
            arguments = config.section("trl").with_defaults(defaults)
            draft.carry("grpo.beta", config.read(NonNegativeFloat, "rl_beta"))
        else:
            arguments = config.with_defaults(defaults, _ALIASES)
        for key, (target, value_type) in trainer.carried.items():
            draft.carry(target, arguments.read(value_type, key))
        if kind.value == "dpo":
            carry_dpo(draft, arguments)
        elif kind.value in ("ipo", "simpo"):
            draft.set("dpo.loss_type", kind.value, kind)
    elif kind.value:  # the other keys can't be judged without it
        raise config.refusal(kind, f"plait has no such objective. It has {', '.join(_TRAINERS)}")


def carry_rollouts(draft: RecipeDraft, config: ForeignConfig) -> None:
    """Call it once the batch and the intervals are set."""
    if draft.settings.get("train.objective") == "grpo":
        trl = config.section("trl")
        carry_grpo(draft, trl)
        for reward in draft.settings.get("grpo.reward", ()):
            file, _, function = reward["name"].rpartition(".py:")
            if file and (found := find_module(config, f"{file}.{function}")):
                reward["name"] = f"{found}:{function}"
        carry_sampling_options(draft, trl)
        draft.refuse_changes(trl, {NO_SUCH_FEATURE: f"{TRAINERS['grpo'].unsupported} {_GRPO_REFUSED}"})
        trl.drop(TRAINERS["grpo"].dropped)
        trl.drop(_GRPO_NO_EFFECT)
    else:
        config.drop({"it is for another objective": "trl"})
    config.drop({"plait doesn't start a vLLM server": "vllm"})
