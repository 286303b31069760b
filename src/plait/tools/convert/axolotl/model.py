"""Carries over Axolotl's model, its adapters, and which of its parameters train."""

import re
from typing import Any

from plait.config.lora import ALL_LINEAR, PEFT_DEFAULT
from plait.names import REGEX
from plait.tools.convert.axolotl.datasets import Texts
from plait.tools.convert.core import ConfigEntry, ForeignConfig, NonNegativeFloat, NonNegativeInt, RecipeDraft
from plait.tools.convert.lora import carry_lora, carry_quantization
from plait.tools.convert.training_arguments import carry_model

_TABLES = ("embed_tokens", "lm_head")
_TOWERS = "vision_tower|vision_model|vision_encoder|embed_vision|multi_modal_projector|visual"


def carry_base_model(draft: RecipeDraft, config: ForeignConfig) -> None:
    carry_model(draft, config)
    draft.carry("model.config", config.read_free("model_config"))
    if "model.config" not in draft.settings:
        draft.carry("model.config", config.read_free("overrides_of_model_config"))
    draft.carry_switch("model.pretrained", config.read(bool, "reinit_weights"), False)
    other = config.read(str, "base_model_config")
    if other.value not in (None, draft.settings.get("model.name")):
        draft.refuse(other, "plait takes the config from the model's own files; model.config changes it")
    other.drop("it is the model's")
    if "voxtral" in ((processor := config.read_name("processor_type")).value or ""):
        draft.refuse(processor, "plait doesn't train on audio")


def carry_trained_parts(draft: RecipeDraft, config: ForeignConfig) -> None:
    """Call it once the optimizer and the tokenizer are set."""
    adapter = config.read_name("adapter")
    if adapter.value in ("lora", "qlora"):
        _carry_adapter(draft, config, adapter)
    elif adapter.value:
        draft.refuse(adapter, "plait's adapters are lora and qlora")
    carry_quantization(draft, config)
    if adapter.value == "qlora" and "model.quantize" not in draft.settings:
        draft.set("model.quantize", "nf4", adapter)
    if not adapter.value:
        config.drop({"there is no adapter": "lora_* loraplus_* peft_*"})
    _carry_unfrozen(draft, config.read(Texts, "unfrozen_parameters"), has_adapter=bool(adapter.value))
    _carry_vision(draft, config)
    _carry_rates(draft, config)


def _carry_adapter(draft: RecipeDraft, config: ForeignConfig, adapter: ConfigEntry) -> None:
    if (continued := config.read(str, "lora_model_dir")).value:
        draft.set("model.lora.adapter", continued.value, continued, adapter)
        config.drop({"the adapter brings its own": "lora_[radt]* lora_modules_to_save peft_use_* peft_layers_*"})
        return
    carry_lora(draft, config, adapter)
    modules, weights = config.read(Texts, "lora_target_modules"), config.read(Texts, "lora_target_parameters")
    linear = config.read(bool, "lora_target_linear")
    if set(modules.value or ()) & set(_TABLES):
        draft.refuse(modules, "plait has no adapters on embeddings or the head. Move them to lora_modules_to_save")
    if linear.value:
        draft.set("model.lora.targets", [ALL_LINEAR], linear)
        draft.set("model.lora.experts", bool(weights.value))  # stacked experts are no linear layers
    linear.drop("turned off")
    layers, targets = (
        config.read(list[NonNegativeInt], "peft_layers_to_transform"),
        draft.settings["model.lora.targets"],
    )
    if layers.value:
        if any(name == PEFT_DEFAULT or name.startswith(REGEX) for name in targets):
            draft.refuse(layers, "it needs a list of lora_target_modules, or lora_target_linear")
        names = ".*" if linear.value else rf"(.*\.)?({'|'.join(map(re.escape, targets))})"
        draft.set("model.lora.targets", [rf"{REGEX}\D*\.({'|'.join(map(str, layers.value))})\.{names}"], layers)
    config.drop({"plait finds the list of layers": "peft_layers_pattern"})


def _carry_unfrozen(draft: RecipeDraft, unfrozen: ConfigEntry, has_adapter: bool) -> None:
    """Axolotl's patterns match the start of a name, and their dots are plain unless a plus follows."""
    if not unfrozen.value:
        return
    patterns = [re.sub(r"\.(?!\+)", r"\\.", pattern) for pattern in unfrozen.value]
    if has_adapter and not any(pattern.lstrip("^").startswith(("base_model", ".+", "(", "[")) for pattern in patterns):
        unfrozen.drop("under peft every name begins with base_model, so these match none; the adapters train")
        draft.notes.append("Only the adapters train. To train modules whole beside them, set model.lora.train_also.")
        return
    if has_adapter:
        draft.refuse(unfrozen, "beside an adapter, name the modules that train whole in lora_modules_to_save")
    elif any(re.search(r"\[\d*(:\d*)?\]$", pattern) for pattern in patterns):
        draft.refuse(unfrozen, "plait trains whole parameters, and no ranges of their rows")
    draft.set("model.freeze", [f"{REGEX}(?!{'|'.join(patterns)}).*"], unfrozen)
    draft.notes.append("An embedding that is tied to the LM head trains only if model.freeze spares both names.")


def _carry_vision(draft: RecipeDraft, config: ForeignConfig) -> None:
    """Axolotl treats a vision tower like the rest of the model, while plait leaves it alone unless asked."""
    processor, frozen = config.read(str, "processor_type"), config.read(bool, "freeze_mm_modules")
    targets = draft.settings.get("model.lora.targets")
    if not processor.value or "model.lora.adapter" in draft.settings:
        pass
    elif frozen.value:
        if not targets:
            towers = rf"{REGEX}(.*\.)?({_TOWERS})(\..*)?"
            draft.set("model.freeze", [*draft.settings.get("model.freeze", []), towers], frozen)
    elif not targets or ALL_LINEAR in targets:
        draft.set("model.train_vision", True, processor)
    elif not targets[0].startswith(REGEX):
        draft.notes.append("LoRA stays off the vision tower. If it has the targets' names too, set model.train_vision.")
    frozen.drop("plait leaves the vision tower alone anyway" if frozen.value else "turned off")


def _carry_rates(draft: RecipeDraft, config: ForeignConfig) -> None:
    """Once it makes groups, Axolotl gives the embeddings one of their own, without weight decay."""
    groups: list[dict[str, Any]] = []
    scale, rate = config.read(NonNegativeFloat, "embedding_lr_scale"), config.read(NonNegativeFloat, "embedding_lr")
    sources = [scale, rate]
    if own := draft.rate_times(scale.value or 0) or rate.value:
        tables = f"{REGEX}.*({'|'.join(_TABLES)}).*"
        groups.append({"parameters": [tables], "lr": own, "weight_decay": 0.0})
    for group in config.sections("lr_groups"):
        modules, rate = group.read(Texts, "modules"), group.read(NonNegativeFloat, "lr")
        groups.append({"parameters": [f"*{module}*" for module in modules.value or ()], "lr": rate.value})
        sources += [modules, rate]
        group.drop({"plait's groups have no names": "name"})
    if groups:
        draft.set("optimizer.groups", [*draft.settings.get("optimizer.groups", []), *groups], *sources)
    config.drop({"turned off": "embedding_lr*"})
