"""Converts the YAML of LlamaFactory's v1 trainer, which has sections for its plugins and a YAML file of data sets."""

from pathlib import Path
from typing import Any

from plait.errors import Refusal
from plait.tools.convert.core import (
    LAUNCH,
    NO_SUCH_FEATURE,
    SAVING,
    TORCH_ADAMW_DECAY,
    TUNING,
    Betas,
    ConfigEntry,
    ForeignConfig,
    Fraction,
    NonNegativeFloat,
    PositiveInt,
    RankCount,
    RecipeDraft,
)
from plait.tools.convert.llamafactory.converter import carry_adapter, carry_bits, carry_freezing, carry_preference_loss
from plait.tools.convert.parsing import quote
from plait.tools.convert.row_functions import llamafactory_v1_row
from plait.tools.convert.training_arguments import DEFAULTS, NOT_TRAINING, carry_model, carry_training_arguments

_DEFAULTS = DEFAULTS | {
    **{"per_device_train_batch_size": 1, "learning_rate": 1e-4, "weight_decay": TORCH_ADAMW_DECAY, "bf16": True},
    **{"lr_scheduler_type": "constant", "save_steps": None, "cutoff_len": 2048},
    **{"pref_loss": "sigmoid", "pref_beta": 0.1, "simpo_gamma": 0.5},
}
_ALIASES = {
    "model_name_or_path": "model",
    "per_device_train_batch_size": "micro_batch_size",
    "gradient_checkpointing": "enable_activation_checkpointing",
    "deepspeed": "dist_config.config_file",
    "optim": "optim_config.name",
}
_PEFT_DEFAULTS = {"lora_r": 8, "lora_alpha": 16, "lora_dropout": 0.05, "lora_target_modules": "all"}
_PEFT_ALIASES = {"lora_r": "r", "lora_target_modules": "target_modules", "lora_modules_to_save": "modules_to_save"}
_UNSUPPORTED = {
    NO_SUCH_FEATURE: "lr_scheduler_config optim_config.nesterov=true optim_config.ns_steps=5 dist_config.dcp_path "
    "quant_config.name=bnb|auto",
}
_DROPPED = {
    "plait chooses its kernels, and checks them": "kernel_config flash_attn",
    "plait shards as the recipe's layout says, and chooses what that leaves open": "dist_config cp_mode dp_size mp_*",
    SAVING: "init_config save_ckpt_as_hf",
    LAUNCH: "dist_timeout",
    TUNING: "batching_* quant_config",
    "it is for DPO": "pref_* simpo_gamma dpo_label_smoothing ld_alpha",
    NOT_TRAINING: "sample_backend max_new_tokens",
}


def is_v1(config: ForeignConfig) -> bool:
    return isinstance(config.written("model"), str) or config.has("train_dataset")


def convert_llamafactory_v1(draft: RecipeDraft, config: ForeignConfig) -> None:
    if config.has("peft_config.export_dir"):
        raise Refusal(f"{quote(config.path)} trains nothing. See `plait export`.")
    config = config.with_defaults(_DEFAULTS, _ALIASES)
    carry_model(draft, config)
    draft.carry("tokenizer.chat_template", config.read(str, "custom_chat_template"))
    draft.carry("data.max_length", config.read(PositiveInt, "cutoff_len"))
    for key, name in (("data.train", "train_dataset"), ("data.eval", "eval_dataset")):
        _carry_data(draft, config, key, config.read(str, name))
    _carry_objective(draft, config)
    draft.carry_context(config.read(RankCount, "cp_size"))
    draft.carry("layout.expert", config.read(RankCount, "dist_config.ep_size"))
    _carry_training(draft, config)
    peft = config.section("peft_config").with_defaults(_PEFT_DEFAULTS | {"freeze_trainable_layers": 2}, _PEFT_ALIASES)
    method = peft.read_choice({"lora": carry_adapter, "freeze": carry_freezing}, "name")
    if method.value:
        method.value(draft, peft, method)
    draft.refuse_changes(peft, {"continue it with model.lora.adapter in the recipe": "adapter_name_or_path"})
    carry_bits(draft, config.section("quant_config"))
    draft.refuse_changes(config, _UNSUPPORTED)
    config.drop(_DROPPED)


def _carry_objective(draft: RecipeDraft, config: ForeignConfig) -> None:
    """The command line names the trainer. A classifier or pairs show it too."""
    model = config.read_choice({"llm": "sft", "cls": "reward"}, "model_class")
    has_pairs = any(entry.written == "pair" for each in draft.configs for entry in each.matching("*.converter"))
    is_dpo = model.value != "reward" and (has_pairs or config.matching("pref_*") or "dpo" in config.path.stem.lower())
    objective = draft.objective or ("dpo" if is_dpo else model.value or "sft")
    if objective not in ("sft", "dpo", "reward"):
        raise Refusal(f"--objective is {quote(objective)}. Give one of sft, dpo, reward.")
    draft.set("train.objective", objective, model)
    if objective == "dpo":
        carry_preference_loss(draft, config)
    elif objective == "sft":
        draft.notes.append(
            "A chat is one row here. LlamaFactory's v1 makes a row of each reply, and so takes more steps."
        )


def _carry_training(draft: RecipeDraft, config: ForeignConfig) -> None:
    strategy, total = config.read_name("batching_strategy"), config.read(PositiveInt, "global_batch_size")
    strategy.value = (strategy.value or "").startswith("dynamic")  # which fills each micro-batch to its tokens
    if total.value:
        config.drop({"global_batch_size settles the batch": "micro_batch_size"})
        draft.set("train.batch_size", total.value, total)
        if strategy.value:
            draft.set("train.batch_tokens", draft.settings.pop("train.batch_size") * draft.settings["data.max_length"])
    carry_training_arguments(draft, config, strategy)
    if epochs := (entry := config.read(NonNegativeFloat, "save_epochs")).value:
        draft.set("output.save_every", f"{epochs:g} epochs", entry)
    if draft.settings.get("optimizer.name") == "muon":
        muon = config.section("optim_config")
        draft.carry("optimizer.weight_decay", muon.read(NonNegativeFloat, "wd"), 0.1)
        draft.carry("optimizer.momentum", muon.read(Fraction, "momentum"))
        draft.carry("optimizer.betas", muon.read(Betas, "adamw_betas"), [0.9, 0.95])
        draft.carry("optimizer.eps", muon.read(NonNegativeFloat, "adamw_eps"))
    draft.notes.append("plait's weight decay skips biases and norms, which LlamaFactory's v1 decays too.")


def _carry_data(draft: RecipeDraft, config: ForeignConfig, key: str, name: ConfigEntry) -> None:
    if not name.value:
        return
    if not name.value.endswith(".yaml"):
        transform = draft.code.transform(llamafactory_v1_row, converter=None, root=str(Path.cwd()))
        draft.carry_sources(key, [{"path": name, "transform": transform}])
    elif path := config.find(name.value):
        draft.configs.append(info := ForeignConfig.load(path))
        draft.carry_sources(key, [_source(draft, info.child(own)) for own in info.tree], name)
        draft.refuse_changes(info, {"plait's weight is a share of the mixture; set it in the recipe": "*.weight=1"})
        draft.refuse_unknown(info)
    else:
        name.drop(f"there is no such file here, so {key} is left for you to set")
        draft.notes.append(f"{quote(name.value)} was not found. Convert again where LlamaFactory ran, or set {key}.")


def _source(draft: RecipeDraft, entry: ForeignConfig) -> dict[str, Any]:
    path, origin, root = entry.read(str, "path"), entry.read_name("source"), Path.cwd()
    split, size = entry.with_defaults({"split": "train"}).read(str, "split"), entry.read(PositiveInt, "size")
    if origin.value == "local":
        split.value = "all"
        if path.value and (found := entry.find(path.value)):
            root = Path(str(found.absolute()).removesuffix(path.value) or "/")
            path.value = str(found.absolute())
    if size.value:
        split.value += f"[:{size.value}]"
        draft.notes.append("size takes a data set's first rows, each once. LlamaFactory draws them at random.")
    converter = entry.read_choice({name: name for name in ("alpaca", "sharegpt", "pair")}, "converter")
    for each in (origin, size, converter):
        each.mapped_to.append("the data's source")
    entry.drop({"data.streaming=true streams all sources": "streaming"})
    if converter.value in ("sharegpt", "pair"):  # plait reads these as they are
        return {"path": path, "split": split}
    transform = draft.code.transform(llamafactory_v1_row, converter=converter.value, root=str(root))
    return {"path": path, "split": split, "transform": transform}
