"""Carries peft's LoRA settings and bitsandbytes' quantization over. The keys have TRL's names, or their aliases."""

import re

from plait.config.lora import ALL_LINEAR, PEFT_DEFAULT
from plait.names import REGEX
from plait.tools.convert.core import (
    ConfigEntry,
    ForeignConfig,
    Fraction,
    NonNegativeFloat,
    PositiveInt,
    RecipeDraft,
    Words,
)


def carry_lora(draft: RecipeDraft, config: ForeignConfig, switch: ConfigEntry) -> None:
    """Call it if LoRA is on, once the optimizer and the tokenizer are set. `switch` is the key that turns it on."""
    switch.mapped_to.append("model.lora")
    draft.carry("model.lora.rank", config.read(PositiveInt, "lora_r"))
    alpha = config.read(NonNegativeFloat, "lora_alpha")
    draft.set("model.lora.alpha", int(alpha.value) if alpha.value and alpha.value % 1 == 0 else alpha.value, alpha)
    draft.carry("model.lora.dropout", config.read(Fraction, "lora_dropout"))
    _carry_targets(draft, config)
    draft.carry("model.lora.train_also", config.read(Words, "lora_modules_to_save"))
    for name in ("rslora", "dora"):
        draft.carry_switch(f"model.lora.{name}", config.read(bool, f"use_{name}"))
    if not draft.settings.keys() & {"tokenizer.add_tokens", "model.lora.train_also"}:
        draft.set("model.lora.train_tokens", [])  # peft leaves even untrained special tokens as they are
    ratio = config.read(NonNegativeFloat, "loraplus_lr_ratio")
    if ratio.value and "optimizer.lr" in draft.settings:
        rate = draft.rate_times(ratio.value)
        groups = [*draft.settings.get("optimizer.groups", []), {"parameters": ["*.lora_B.*"], "lr": rate}]
        draft.set("optimizer.groups", groups, ratio)
    ratio.drop("turned off")
    config.drop({"it is for adapters on embeddings, which have none here": "loraplus_lr_embedding"})


def _carry_targets(draft: RecipeDraft, config: ForeignConfig) -> None:
    modules, parameters = (
        config.read(str | list[str], "lora_target_modules"),
        config.read(Words, "lora_target_parameters"),
    )
    if isinstance(text := modules.value, str):  # peft takes a text for a regular expression
        modules.value = re.findall(r"[^,\s]+", text) if re.fullmatch(r"[\w.,\s-]*", text) else [REGEX + text]
    names = [ALL_LINEAR if name == "all" else name for name in [*(modules.value or ()), *(parameters.value or ())]]
    draft.set("model.lora.targets", names or [PEFT_DEFAULT], modules, parameters)
    draft.set("model.lora.as_peft", True)
    draft.set("model.lora.experts", True if parameters.value else None)


def carry_quantization(draft: RecipeDraft, config: ForeignConfig) -> None:
    """Call it after `carry_lora`."""
    four, eight = config.read(bool, "load_in_4bit"), config.read(bool, "load_in_8bit")
    if four.value or eight.value:
        switch = four if four.value else eight
        if not draft.has_lora:
            draft.refuse(switch, "quantized weights train only under LoRA")
        draft.set("model.quantize", "nf4" if four.value else "int8", switch)
    if four.value:
        draft.refuse_changes(config, {"plait's 4 bits are nf4": "bnb_4bit_quant_type=nf4"})
    config.drop(
        {
            "turned off": "load_in_?bit",
            "plait holds quantized weights in a form of its own": "bnb_4bit_* use_bnb_nested_quant",
        }
    )
