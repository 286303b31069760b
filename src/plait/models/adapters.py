"""Setting LoRA up through peft, which decides the target layers, their rank and scale, and their initial values."""

import copy
import logging
import os
import re
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from plait import seeds
from plait.config.lora import ALL_LINEAR, Lora
from plait.errors import Refusal, first_line, list_some, nearest
from plait.models import linear
from plait.models.adapter_keys import renamed_for
from plait.models.classifier import SCORE_WEIGHT
from plait.models.hub import has_file
from plait.models.lora_layers import (
    LORA_WEIGHTS,
    TOKEN_ROWS,
    LoraAdapter,
    TrainableTokens,
    is_replaceable,
    token_tables,
)
from plait.models.structure import dropped_modules, get_tensor, head_name, meta_copy, tensors_with_names, untie
from plait.names import enclosing, leaf, matches, parent, select

log = logging.getLogger("plait")

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."

_ONLY_PLAIN = "plait trains plain LoRA on linear layers"


@dataclass(frozen=True)
class Adapters:
    """The LoRA adapters of one model, before they are attached to its layers."""

    config: Any
    """peft's `LoraConfig`. Its `modules_to_save` and `trainable_token_indices` have the modules' full names."""
    layers: dict[str, Any]
    """peft's own layer on the meta device, by the name of the layer that it adapts."""
    stored: dict[str, torch.Tensor] = field(default_factory=dict)
    """The tensors of the adapter that is continued."""

    @classmethod
    def of(cls, lora: Lora, model: Any, towers: Collection[str] = ()) -> "Adapters":
        """`towers` names the modules that `model` has dropped. A glob may name those too, and they get no adapter."""
        if isinstance(model, nn.Sequential):
            raise Refusal("lora= is for a language model. In an nn.Sequential, freeze layers and add your own.")
        return _load_adapters(lora, model) if lora.adapter else _new_adapters(lora.with_defaults(), model, towers)

    @classmethod
    def from_peft_config(cls, config: Any, model: Any) -> "Adapters":
        from peft import inject_adapter_in_model
        from peft.tuners import lora

        own, adapted = copy.deepcopy(config), meta_copy(model)
        own.modules_to_save, own.trainable_token_indices, own.init_lora_weights = None, None, True
        with warnings.catch_warnings(action="ignore"):  # that it has set fan_in_fan_out
            inject_adapter_in_model(own, adapted, low_cpu_mem_usage=True)
        layers = {
            name: layer
            for name, layer in adapted.named_modules()
            if isinstance(layer, lora.LoraLayer) and not enclosing(name, config.modules_to_save or ())
        }
        for name, layer in layers.items():
            if type(layer) is not lora.Linear or layer.lora_variant or name == head_name(model):
                raise Refusal(f"The adapter changes {name} in a way of its own, but {_ONLY_PLAIN} before the head.")
        return cls(config, layers)

    @property
    def rows(self) -> dict[str, list[int]]:
        """The trainable tokens of each embedding or head. One that is tied to an earlier one shares its rows."""
        return self.config.trainable_token_indices or {}

    def with_rows(self, model: Any, tokens: list[int], has_head: bool = True) -> "Adapters":
        """Return adapters that also train the rows of `tokens`, in each table that doesn't train whole."""
        config, rows = copy.deepcopy(self.config), {}
        tables = _tied_tables(model) if tokens or self.rows else {}
        for name, tied in tables.items():
            own = list(dict.fromkeys([*self.rows.get(name, ()), *tokens]))
            if own and (has_head or name != head_name(model)) and not enclosing(name, config.modules_to_save or ()):
                if odd := [each for each in tied if not is_replaceable(model.get_submodule(each))]:
                    raise Refusal(
                        f"New or untrained tokens need their rows trained, but {odd[0]} is no plain table. "
                        f"Set model.lora.train_also=[{odd[0]}], or model.lora.train_tokens=[] to leave them frozen."
                    )
                rows[name] = own
        config.trainable_token_indices = rows or None
        return replace(self, config=config)

    def freeze_base(self, model: nn.Module) -> None:
        for tensor, names in tensors_with_names(model).items():
            if not any(enclosing(name, self.config.modules_to_save or ()) for name in names):
                tensor.requires_grad_(False)

    def attach(self, model: nn.Module) -> None:
        for name, layer in self.layers.items():
            LoraAdapter(model.get_submodule(name), layer.r["default"], self.scale(name), self.config.lora_dropout)
        for name, tokens in self.rows.items():
            values = nn.Parameter(torch.empty(len(tokens), get_tensor(model, f"{name}.weight").shape[1], device="meta"))
            for table in _tied_tables(model)[name]:
                TrainableTokens(model.get_submodule(table), tokens, values)

    def scale(self, name: str) -> float:
        return float(self.layers[name].scaling["default"])

    def values(self, seed: int) -> dict[str, torch.Tensor]:
        """Return the stored LoRA weights, or else fresh ones, which follow from the seed and the layer's name alone."""
        return self.stored or {
            f"{name}.{own}": value
            for name, layer in self.layers.items()
            for own, value in zip(LORA_WEIGHTS, _init_lora_weights(layer, seed, name), strict=True)
        }


def read_config(name: str) -> Any:
    from peft import PeftConfig

    return PeftConfig.from_pretrained(name)


def read_tensors(name: str) -> dict[str, torch.Tensor]:
    """Read an adapter's tensors, under the names that they have in the model that it was trained on."""
    from peft import load_peft_weights

    return {key.removeprefix(KEY_PREFIX): value for key, value in load_peft_weights(name, "cpu").items()}


def adapted_names(adapter: str) -> list[str]:
    """List an adapter's tensors. One that can't be read is refused later, with the reason."""
    with suppress(Exception):
        return list(read_tensors(os.path.expanduser(adapter)))  # noqa: PTH111
    return []


def _dropped_pattern(model: Any) -> str | None:
    """Return an `exclude_modules` that keeps peft from adapting a wrapper's towers, whose layers have like names."""
    paths = dropped_modules(model)
    return rf"({'|'.join(map(re.escape, paths))})(\..*)?" if paths else None


def _init_lora_weights(layer: Any, seed: int, name: str) -> list[torch.Tensor]:
    own = copy.deepcopy(layer)
    matrices = [each["default"].to_empty(device="cpu").float() for each in (own.lora_A, own.lora_B)]
    with seeds.keyed(seed, "lora", name):
        own.reset_lora_parameters("default", init_lora_weights=True)
    return [each.weight.detach() for each in matrices]


def _new_adapters(lora: Lora, model: Any, towers: Collection[str]) -> Adapters:
    from peft import LoraConfig

    modules = dict(model.named_modules())
    whole = _with_ties(
        _select("train_also", lora.train_also or (), _modules_with_parameters(model), "module with parameters", towers),
        model,
    )
    head = head_name(model)
    linears = [
        name for name, own in modules.items() if linear.is_linear(own) and name != head and linear.maps_features(own)
    ]
    globs = ["**" if glob == ALL_LINEAR else glob for glob in lora.targets or ()]
    targets = _select(
        "targets", globs, [name for name in linears if not enclosing(name, whole)], "linear layer", towers
    )
    config = LoraConfig(
        r=lora.rank or 0,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout or 0.0,
        modules_to_save=whole or None,
        exclude_modules=_dropped_pattern(model),
        fan_in_fan_out=bool(linear.output_dim(modules[targets[0]])),
    )
    if adapters := _with_targets(config, targets, model):
        return adapters
    # A model may read a layer's weight without calling the layer, and peft knows of some that do.
    firsts = {leaf(name): name for name in reversed(targets)}
    refused = [own for own, name in firsts.items() if not _with_targets(config, [name], model)]
    others = [name for name in targets if leaf(name) not in refused]
    if lora.targets != (ALL_LINEAR,) or not (others and (adapters := _with_targets(config, others, model))):
        raise Refusal(
            f"peft can't adapt {list_some(refused or targets)} in this model. Set model.lora.targets to others."
        )
    log.info("peft can't adapt %s in this model, so only the other linear layers get LoRA.", list_some(refused))
    return adapters


def _with_targets(config: Any, targets: list[str], model: Any) -> Adapters | None:
    """Adapt exactly `targets`. vLLM knows only their names' last parts, so those are used if they mean no others."""
    for names in ({leaf(name) for name in targets}, set(targets)):
        own = copy.deepcopy(config)
        own.target_modules = names
        with suppress(ValueError):
            if list((adapters := Adapters.from_peft_config(own, model)).layers) == targets:
                return adapters
    return None


def _load_adapters(lora: Lora, model: Any) -> Adapters:
    name = os.path.expanduser(str(lora.adapter))  # noqa: PTH111
    if not has_file(name, ADAPTER_CONFIG, None):
        raise Refusal(f"model.lora.adapter={name} has no {ADAPTER_CONFIG}. Use {_suggest_adapter(Path(name))}.")
    try:
        config = read_config(name)
        start = getattr(config, "init_lora_weights", None)
        if config.peft_type != "LORA" or config.bias != "none" or start not in (True, False, "gaussian", "eva"):
            raise Refusal(f"{_ONLY_PLAIN}, which leaves the model's own weights as they are")
        config, tensors = renamed_for(model, config, read_tensors(name))
        config.exclude_modules = config.exclude_modules or _dropped_pattern(model)
        whole = _matching(config.modules_to_save or (), _modules_with_parameters(model))
        if not getattr(config, "ensure_weight_tying", False):
            _untie_copies(whole, tensors, model)
        config.modules_to_save = _with_ties(whole, model) or None
        config.trainable_token_indices = _rows_by_table(config.trainable_token_indices, model)
        adapters = Adapters.from_peft_config(config, model)
        stored = {key.replace(".token_adapter.base_layer.", "."): value for key, value in tensors.items()}
    except Exception as error:
        raise Refusal(f"model.lora.adapter={name} can't be continued on this model: {first_line(error)}") from error
    _check_settings(lora, adapters)
    _check_tensors(name, stored, adapters, model)
    config.lora_dropout = config.lora_dropout if lora.dropout is None else lora.dropout
    return Adapters(config, adapters.layers, stored)


def _untie_copies(whole: list[str], tensors: dict[str, torch.Tensor], model: Any) -> None:
    """peft trains a copy of each of its `modules_to_save`, which parts from the tensors that it was tied to."""
    for first, *others in tensors_with_names(model).values():
        for other in (other for other in others if enclosing(first, whole) or enclosing(other, whole)):
            stored = [tensors[name] for name in (first, other) if name in tensors]
            if len(stored) == 1 or (stored and not torch.equal(*stored)):
                untie(model, other)


def _suggest_adapter(folder: Path) -> str:
    for own in (folder, folder / "model"):
        if (own / ADAPTER_CONFIG).exists():
            return f"model.lora.adapter={own}"
        if (own / "config.json").exists():
            return f"model.name={own} with model.lora=true, since that is a whole model"
    return "one that peft or plait saved"


def _tied_tables(model: Any) -> dict[str, list[str]]:
    """Group the embeddings and heads that share a weight, under the first one's name."""
    groups: dict[torch.Tensor, list[str]] = {}
    for name, table in token_tables(model).items():
        groups.setdefault(table.weight, []).append(name)
    return {names[0]: names for names in groups.values()}


def _rows_by_table(given: Any, model: Any) -> dict[str, list[int]] | None:
    """peft takes a list for the embeddings, or lists by the ends of tables' names."""
    if not given:
        return None
    tables = _tied_tables(model)
    firsts = {name: first for first, names in tables.items() for name in names}
    rows: dict[str, list[int]] = {}
    for end, tokens in (given if isinstance(given, dict) else {next(iter(tables)): given}).items():
        first = next((firsts[name] for name in firsts if name.endswith(end)), None)
        if first is None or rows.setdefault(first, list(tokens)) != list(tokens):
            raise Refusal(f"it trains rows of {end}, which is no table of tokens, or is tied to one with other rows")
        if max(tokens) >= len(model.get_submodule(first).weight):
            raise Refusal(f"it trains row {max(tokens)}, which {first} lacks. Raise model.config.vocab_size")
    return rows


def _check_settings(lora: Lora, adapters: Adapters) -> None:
    config, layers = adapters.config, list(adapters.layers)
    whole = config.modules_to_save or []
    agrees = {
        "rank": lora.rank in (None, config.r),
        "alpha": lora.alpha in (None, config.lora_alpha),
        "targets": lora.targets in (None, (ALL_LINEAR,)) or _matching(lora.targets or (), layers) == layers,
        "train_also": all(_matching([glob], whole) for glob in lora.train_also or ()),
    }
    if key := next((key for key in agrees if not agrees[key]), None):
        raise Refusal(f"model.lora.{key} isn't that of model.lora.adapter={lora.adapter}, which has its own. Drop it.")


def _check_tensors(source: str, stored: dict[str, torch.Tensor], adapters: Adapters, model: Any) -> None:
    wanted = {
        f"{name}.{own}": matrix["default"].weight.shape
        for name, layer in adapters.layers.items()
        for own, matrix in zip(LORA_WEIGHTS, (layer.lora_A, layer.lora_B), strict=True)
    }
    for name, tokens in adapters.rows.items():
        wanted[f"{name}.{TOKEN_ROWS}"] = torch.Size([len(tokens), model.get_submodule(name).weight.shape[1]])
    shapes = wanted | {name: tensor.shape for name, tensor in model.state_dict().items()}
    wrong = [name for name, tensor in stored.items() if shapes.get(name) != tensor.shape and name != SCORE_WEIGHT]
    if wrong := wrong or [name for name in wanted if name not in stored]:
        raise Refusal(
            f"model.lora.adapter={source} doesn't fit this model in {list_some(wrong, 2)}. "
            f"Set model.name to the model that it was trained on, {adapters.config.base_model_name_or_path}."
        )


def _modules_with_parameters(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if name and any(True for _ in module.parameters())]


def _with_ties(modules: list[str], model: nn.Module) -> list[str]:
    """Add the modules tied to `modules_to_save`, since peft trains copies. Drop nested ones, which it doesn't take."""
    tied = [names for names in tensors_with_names(model).values() if any(enclosing(name, modules) for name in names)]
    found = dict.fromkeys([*modules, *(parent(name) for names in tied for name in names)])
    return [name for name in found if not enclosing(parent(name), found)]


def _matching(globs: Iterable[str], names: list[str]) -> list[str]:
    found = {name for glob in globs for name in select(names, glob, lambda name, glob: matches(name, f"**.{glob}"))}
    return [name for name in names if name in found]


def _select(key: str, globs: Iterable[str], names: list[str], kind: str, towers: Collection[str]) -> list[str]:
    may_name_towers = key == "train_also" or _matching(globs, names)
    for glob in globs:
        if may_name_towers and not _matching([glob], names) and _matching([glob], list(towers)):
            log.info("model.lora.%s has %s, which text doesn't reach, so it stays as it is.", key, glob)
        elif not _matching([glob], names):
            leaves = list(dict.fromkeys(own for name in names if not (own := leaf(name)).isdigit()))
            whole = " The head and embeddings can only train whole, in model.lora.train_also."
            raise Refusal(
                f"model.lora.{key} has {glob!r}, which matches no {kind}. Give a list of names from "
                f"{list_some(leaves, 12)}, such as model.lora.{key}=[{nearest(glob, leaves)}]."
                + (whole if key == "targets" else "")
            )
    return _matching(globs, names)
