"""Converts the YAML of TRL's command, and that of alignment-handbook, which adds a mixture and a template to it."""

import os
import re
from fnmatch import fnmatchcase
from math import ceil
from pathlib import Path
from typing import Any

from plait.config.data_formats import COLUMN_NAMES
from plait.errors import Refusal
from plait.tools.convert.core import (
    FILE_LOADERS,
    NO_SUCH_FEATURE,
    ConfigEntry,
    ForeignConfig,
    NonNegativeFloat,
    PositiveInt,
    RecipeDraft,
    Words,
)
from plait.tools.convert.lora import carry_lora, carry_quantization
from plait.tools.convert.parsing import quote
from plait.tools.convert.row_functions import sample_rows
from plait.tools.convert.training_arguments import (
    DEFAULTS,
    carry_model,
    carry_streaming,
    carry_training_arguments,
    evaluates,
)
from plait.tools.convert.trl_trainers import DROPPED, TRAINERS, UNSUPPORTED

_DEFAULTS = DEFAULTS | {"bf16": True, "logging_steps": 10, "lora_r": 16, "lora_alpha": 32, "lora_dropout": 0.05}
_ALIASES = {
    "max_length": "max_length max_seq_length",
    "model_revision": "model_init_kwargs.revision model_revision",
    "trust_remote_code": "model_init_kwargs.trust_remote_code trust_remote_code",
}
_DPO_LOSSES = ("sigmoid", "hinge", "ipo", "apo_zero", "apo_down")
_BY_LOSS = {
    **dict.fromkeys(_DPO_LOSSES, "dpo"),
    **dict.fromkeys(("nll", "chunked_nll", "dft"), "sft"),
    **dict.fromkeys(("kto", "apo_zero_unpaired"), "kto"),
    **dict.fromkeys(("grpo", "dapo", "bnpo", "dr_grpo", "cispo"), "grpo"),
    "simpo": "cpo",
}
_REWARDS: dict[str, dict[str, Any]] = {
    "accuracy_reward": {"name": "math_answer", "column": "solution"},
    "reasoning_accuracy_reward": {"name": "math_answer", "column": "solution"},
    "think_format_reward": {"name": "think_format"},
    "get_soft_overlong_punishment": {"name": "soft_overlong", "max_completion_len": 1280, "soft_punish_cache": 256},
}
_SCALINGS = {"true": "group", "false": "none", **{name: name for name in ("group", "batch", "none")}}
_DECIDING_ROLES = ("messages", "text", "chosen", "rejected")
"""Naming these selects a row's format. plait finds the other columns by their names."""


def convert_trl(draft: RecipeDraft, config: ForeignConfig) -> None:
    name = _choose_trainer(draft, config)
    trainer = TRAINERS[name]
    config = config.with_defaults(_DEFAULTS | trainer.defaults, _ALIASES)
    carry_model(draft, config)
    draft.set("train.objective", trainer.objective)
    for key, (target, kind) in trainer.carried.items():
        draft.carry(target, config.read(kind, key))
    _carry_tokenizer(draft, config)
    _carry_data(draft, config)
    if trainer.objective in ("dpo", "kto", "orpo"):
        draft.set("data.targets", "completions")
    packing = _carry_sft(draft, config) if name == "sft" else None
    carry_training_arguments(draft, config, packing, draft.settings.get("grpo.group_size", 1))
    if carry_rest := {"dpo": carry_dpo, "cpo": _carry_cpo, "grpo": carry_grpo, "ppo": _carry_ppo}.get(name):
        carry_rest(draft, config)
    if "generation_kwargs" in trainer.read:
        carry_sampling_options(draft, config)
    if (switch := config.read(bool, "use_peft")).value:
        carry_lora(draft, config, switch)
    else:
        config.drop({"use_peft is off": "use_peft lora_* use_rslora use_dora"})
    carry_quantization(draft, config)
    _carry_model_options(draft, config, trainer.objective)
    draft.refuse_changes(config, {NO_SUCH_FEATURE: trainer.unsupported})
    draft.refuse_changes(config, UNSUPPORTED)
    config.drop(trainer.dropped)
    config.drop(DROPPED)


def carry_sampling_options(draft: RecipeDraft, config: ForeignConfig) -> None:
    options = config.read_free("generation_kwargs")
    if not isinstance(options.value or {}, dict):
        raise config.refusal(options, "input should be a section with keys")
    for option, value in (options.value or {}).items():
        draft.set(f"generate.{option}", value, options)
    draft.carry("tokenizer.template_kwargs", config.read_free("chat_template_kwargs"))


def _choose_trainer(draft: RecipeDraft, config: ForeignConfig) -> str:
    """The command line names the trainer, and the file doesn't. Its keys narrow it down, and then its names."""
    if draft.objective:
        if draft.objective not in TRAINERS:
            raise Refusal(f"--objective is {quote(draft.objective)}. Give one of {', '.join(TRAINERS)}.")
        return draft.objective
    known = {
        name: sum(any(fnmatchcase(key, glob) for glob in trainer.keys) for key in config.tree if config.has(key))
        for name, trainer in TRAINERS.items()
    }
    fitting = [name for name in known if known[name] == max(known.values())]
    hints = [config.written(key) for key in ("loss_type", "lora_task_type", "output_dir", "hub_model_id", "run_name")]
    loss, task, *names = (str(hint[0] if isinstance(hint, list) and hint else hint).lower() for hint in hints)
    path = config.path.absolute()
    words = [re.split("[^a-z]+", name.lower()) for name in (path.stem, *names, path.parent.name)]
    for said in ([_BY_LOSS.get(loss), task == "seq_cls" and "reward"], *words):
        if "rloo" in said and "grpo" in fitting and "sft" not in fitting:
            raise Refusal(
                f"{quote(config.path)} seems to be for RLOO, which plait lacks. For GRPO, add --objective grpo."
            )
        if len(named := [name for name in fitting if name in said]) == 1:
            fitting = named if fitting == named else [*named, *fitting]
            break
    if fitting[1:]:
        others = ", ".join(dict.fromkeys(name for name in fitting if name != fitting[0]))
        draft.notes.append(
            f"The file doesn't name its trainer, and is taken for {fitting[0]}. If it is for another ({others}), "
            "convert again with --objective NAME."
        )
    return fitting[0]


def _carry_tokenizer(draft: RecipeDraft, config: ForeignConfig) -> None:
    draft.carry("tokenizer.name", config.read(str, "tokenizer_name_or_path"))
    draft.carry("tokenizer.eos_token", config.read(str, "eos_token"))
    draft.carry("tokenizer.chat_template", config.read(str, "chat_template", "chat_template_path"))
    if config.has("dataset_mixture") and draft.settings["train.objective"] == "sft" and not config.has("chat_template"):
        draft.notes.append("For a model without a chat template, the handbook takes tokenizer.chat_template=chatml.")


def _carry_model_options(draft: RecipeDraft, config: ForeignConfig, objective: str) -> None:
    weight = config.read(NonNegativeFloat, "router_aux_loss_coef")
    draft.carry_balancing_loss(weight)
    if weight.value is None and re.search(r"(?i)moe|mixtral|gpt-oss|-a\d+b", draft.settings.get("model.name", "")):
        draft.notes.append("TRL adds a mixture's balancing loss. For that, set model.config.output_router_logits=true.")
    if objective == "reward":
        draft.set("data.overlong", "drop")
        modules = [name for name in draft.settings.pop("model.lora.train_also", ()) if name != "score"]
        draft.set("model.lora.train_also", modules or None)  # the head trains anyway
    if objective != "sft":
        if (switch := config.read(bool, "disable_dropout")).value is False:
            draft.notes.append("plait trains this objective without dropout, whatever disable_dropout says.")
        switch.drop("plait trains this objective without dropout")


def _carry_data(draft: RecipeDraft, config: ForeignConfig) -> None:
    if not (config.is_null("max_length") or config.is_null("max_seq_length")):
        draft.carry("data.max_length", config.read(PositiveInt, "max_length"))
    if config.has("dataset_mixture"):
        mixture = config.section("dataset_mixture")
        draft.carry_sources("data.train", [_source(draft, item) for item in mixture.sections("datasets")])
        draft.carry_held_out(mixture.read(NonNegativeFloat, "test_split_size"))
        mixture.drop({"train.seed orders the rows, and their hashes choose a share": "seed"})
    elif config.has("datasets"):
        draft.carry_sources("data.train", [_source(draft, item) for item in config.sections("datasets")])
        draft.carry_held_out(config.read(NonNegativeFloat, "test_split_size"))
    elif config.has("dataset_mixer"):
        _carry_mixer(draft, config)
    else:
        _carry_named(draft, config)
    config.drop({"it doesn't apply to this data": "dataset_name dataset_config dataset_*_split test_split_size"})
    carry_streaming(draft, config, config.read(bool, "streaming", "dataset_streaming"))


def _carry_named(draft: RecipeDraft, config: ForeignConfig) -> None:
    if (name := config.read(str, "dataset_name")).value is None:
        return
    common = {"path": name, "config": config.read(str, "dataset_config")}
    splits = config.with_defaults({"dataset_train_split": "train", "dataset_test_split": "test"})
    draft.carry_sources("data.train", [common | {"split": splits.read(str, "dataset_train_split")}])
    if evaluates(config):
        draft.carry_sources("data.eval", [common | {"split": splits.read(str, "dataset_test_split")}])


def _source(draft: RecipeDraft, item: ForeignConfig) -> dict[str, Any]:
    """The handbook's `id`, `config` and `weight` are TRL's `path`, `name`, and a share of the rows."""
    path, files, folder = (
        item.read(str, "path", "id"),
        item.read(str | list[str], "data_files"),
        item.read(str, "data_dir"),
    )
    source: dict[str, Any] = {"path": path, "config": item.read(str, "name", "config")}
    split = item.with_defaults({"split": "train"}).read(str, "split")
    if path.value is None:
        draft.refusals.append(f"{quote('.'.join(item.prefix))} has no path")
    elif files.value or folder.value:
        is_local = path.value in FILE_LOADERS or os.path.isdir(path.value)  # noqa: PTH112 (it may be no valid path)
        root = Path(path.value if is_local and path.value not in FILE_LOADERS else "", folder.value or "")
        listed = files.value if isinstance(files.value, list) else [files.value or ("" if is_local else "**")]
        names = [str(root / name) for name in listed]
        source |= {"path": names if names[1:] else names[0]} if is_local else {"data_files": names}
        if is_local and files.value:  # datasets calls these files `train`, whatever their names say
            split.value = re.sub("^train", "all", split.value)
        for entry in (path, files, folder):
            entry.mapped_to.append("data.train")
    source |= {"split": split, "weight": item.read(NonNegativeFloat, "fraction")}
    if source["weight"].value is not None:
        draft.notes.append("An epoch has as many rows as all sources. TRL's ends when one source has none left.")
    columns = item.read(Words, "columns")
    roles = {role: name for name in columns.value or () for role in _DECIDING_ROLES if name in COLUMN_NAMES[role]}
    columns.drop("plait finds these columns by their names")
    columns.value = roles or None
    return source | {"columns": columns, "transform": _sampling(draft, item.read(NonNegativeFloat, "weight"))}


def _sampling(draft: RecipeDraft, share: ConfigEntry) -> ConfigEntry:
    """Turns an entry for a share of the rows into one for the transform that keeps them."""
    if (share.value or 0) > 1:
        draft.refuse(share, "it is a share of the rows, so at most 1")
    share.drop("all rows are used")
    share.value = draft.code.transform(sample_rows, share=share.value) if share.value not in (None, 1) else None
    return share


def _carry_mixer(draft: RecipeDraft, config: ForeignConfig) -> None:
    """The older handbook takes each split of each data set. Those named `test` evaluate, and are used whole."""
    splits, mixer = config.read(Words, "dataset_splits"), config.read_free("dataset_mixer")
    if not isinstance(mixer.value, dict) or not all(type(share) in (int, float) for share in mixer.value.values()):
        raise config.refusal(mixer, "input should give a share for each data set")
    for key, word in (("data.train", "train"), ("data.eval", "test")):
        sources = [
            {"path": path, "split": split}
            | ({"transform": _sampling(draft, ConfigEntry(mixer.key, share, share))} if word == "train" else {})
            for path, share in mixer.value.items()
            for split in splits.value or ["train", "test"]
            if word in split and (word == "train" or evaluates(config))
        ]
        draft.carry_sources(key, sources, mixer, splits)


def _carry_sft(draft: RecipeDraft, config: ForeignConfig) -> ConfigEntry:
    """Returns the switch for packing."""
    replies, completions = config.read(bool, "assistant_only_loss"), config.read(bool, "completion_only_loss")
    targets = "replies" if replies.value else "all" if completions.value is False else "completions"
    draft.set("data.targets", targets, replies, completions)
    column = config.read(str, "dataset_text_field")
    if column.value not in (None, "text"):
        sources = [source for key in ("data.train", "data.eval") for source in _listed(draft.settings.get(key))]
        for source in sources:
            source["columns"] = {"text": column.value}
        column.mapped_to.append("data.train" if sources else "data.columns")
        draft.set("data.columns", None if sources else {"text": column.value})
    column.drop("plait finds this column by its name")
    packing, strategy = config.read(bool, "packing"), config.read_name("packing_strategy")
    draft.set("data.join_texts", bool(packing.value) and strategy.value == "wrapped", strategy)
    if packing.value and strategy.value == "bfd_split":
        draft.set("data.split_texts", True, strategy)
    if packing.value and strategy.value in ("wrapped", "bfd_split"):
        draft.notes.append("Only plain texts go on in another row. A long chat or completion is cut at its end.")
    if (loss := config.read_name("loss_type")).value == "dft":
        draft.set("train.objective", "dft", loss)
    return packing


def _listed(sources: Any) -> list[dict[str, Any]]:
    return sources if isinstance(sources, list) else []


def carry_dpo(draft: RecipeDraft, config: ForeignConfig) -> None:
    loss = config.read(Words, "loss_type")
    if loss.value and (loss.value[1:] or loss.value[0] not in _DPO_LOSSES):
        draft.refuse(loss, f"plait has one loss at a time, of {', '.join(_DPO_LOSSES)}")
    draft.set("dpo.loss_type", (loss.value or [None])[0], loss)


def _carry_cpo(draft: RecipeDraft, config: ForeignConfig) -> None:
    if (loss := config.read(Words, "loss_type")).value != ["simpo"]:
        draft.refuse(loss, "of CPO's losses, plait has simpo")
    draft.set("dpo.loss_type", "simpo", loss)


def carry_grpo(draft: RecipeDraft, config: ForeignConfig) -> None:
    draft.carry("grpo.scale_rewards", config.read_choice(_SCALINGS, "scale_rewards"))
    _carry_rewards(draft, config)
    completions = draft.settings.get("train.batch_size", 0) * draft.settings["grpo.group_size"]
    accumulation = config.read(PositiveInt, "gradient_accumulation_steps").value
    rules = f"generation_batch_size={completions} steps_per_generation={accumulation}"
    draft.refuse_changes(config, {"in plait each update takes all completions of a step": rules})
    # TRL counts each update as a step, and plait each batch of completions.
    passes = draft.settings.get("grpo.num_iterations", 1)
    for key in ("train.steps", "optimizer.warmup", "train.eval_every", "output.save_every"):
        if isinstance(steps := draft.settings.get(key), int):
            draft.set(key, ceil(steps / passes))


def _carry_rewards(draft: RecipeDraft, config: ForeignConfig) -> None:
    model, functions = config.read(str, "reward_model_name_or_path"), config.read(Words, "reward_funcs")
    rewards: list[dict[str, Any]] = [{"name": model.value}] if model.value else []
    for name in functions.value or ():
        module, _, function = name.rpartition(".")
        if module in ("", "trl.rewards") and function in _REWARDS:
            rewards.append(dict(_REWARDS[function]))
        elif module and not module.startswith("trl."):
            rewards.append({"name": f"{module.replace('.', '/')}.py:{function}"})
        else:
            draft.refuse(functions, f"plait doesn't have {quote(name)}. Name a function of yours as MODULE.FUNCTION")
        if function == "reasoning_accuracy_reward":
            draft.notes.append("math_answer also rewards a right answer that follows no closed <think> block.")
    weights = config.read(list[float], "reward_weights")
    if weights.value and rewards and len(weights.value) != len(rewards):
        draft.refuse(weights, f"there are {len(rewards)} rewards")
    for reward, weight in zip(rewards, weights.value or (), strict=False):
        reward["weight"] = weight
    draft.set("grpo.reward", rewards or None, model, functions, weights)
    if not rewards:
        weights.drop("the config has no rewards; give each its weight in grpo.reward")
        draft.notes.append("The rewards stand in your script. Set grpo.reward=FILE.py:FUNCTION.")


def _carry_ppo(draft: RecipeDraft, config: ForeignConfig) -> None:
    draft.carry("model.name", config.read(str, "sft_model_path"))
    episodes = config.read(PositiveInt, "total_episodes")
    if episodes.value and (size := draft.settings.get("train.batch_size")):
        draft.settings.pop("train.epochs", None)
        draft.set("train.steps", ceil(episodes.value / size), episodes)
    draft.notes.append(
        "plait's value head lies on the policy and starts at zero. TRL's was a copy of the reward model."
    )
