"""Setting LoRA up through peft, which decides the target layers, their rank and scale, and their initial values."""

import copy
import logging
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

from plait import compat, seeds
from plait.config.lora import ALL_LINEAR, PEFT_DEFAULT, Lora
from plait.errors import Refusal, first_line, list_some, nearest
from plait.models import linear
from plait.models.adapter_keys import renamed_for
from plait.models.adapter_layout import from_peft, peft_keys, stack_experts
from plait.models.classifier import SCORE_WEIGHT
from plait.models.dora import DoraAdapter
from plait.models.experts import find_experts
from plait.models.hub import has_file
from plait.models.lora_layers import (
    MAGNITUDES,
    TOKEN_ROWS,
    LoraAdapter,
    ParameterLora,
    TrainableTokens,
    is_replaceable,
    lora_names,
    token_tables,
)
from plait.models.lora_targets import (
    WITHOUT_EXPERTS,
    all_names,
    count_parts,
    eager_expert_spellings,
    expert_spellings,
    peft_default_targets,
    router_spellings,
)
from plait.models.lora_vision import vision_targets
from plait.models.structure import dropped_modules, get_tensor, head_name, meta_copy, tensors_with_names, untie
from plait.models.vision import get_vision, is_vision
from plait.names import REGEX, enclosing, is_inside, leaf, matches, parent, select

log = logging.getLogger("plait")

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."

_ONLY_PLAIN = "plait trains plain LoRA or DoRA on linear layers before the head, and LoRA on experts and routers"


@dataclass(frozen=True)
class Adapters:
    """The LoRA adapters of one model, before they are attached to its layers."""

    config: Any
    """peft's `LoraConfig`. Its `modules_to_save` and `trainable_token_indices` have the modules' full names."""
    layers: dict[str, Any]
    """peft's own layer on the meta device, by the name of the layer that it adapts."""
    parameters: dict[str, Any] = field(default_factory=dict)
    """Likewise for stacked experts and routers, by the name of the weight. They are in the model's order."""
    stored: dict[str, torch.Tensor] = field(default_factory=dict)
    """The tensors of the adapter that is continued."""

    @classmethod
    def of(cls, lora: Lora, model: Any, towers: Collection[str] = (), train_vision: bool = False) -> "Adapters":
        """`towers` names the modules that `model` has dropped. A glob may name those too, and they get no adapter."""
        if isinstance(model, nn.Sequential):
            raise Refusal("lora= is for a language model. In an nn.Sequential, freeze layers and add your own.")
        if lora.adapter:
            return _load_adapters(lora, model, train_vision)
        return _new_adapters(lora.with_defaults(), model, towers, train_vision)

    @classmethod
    def from_peft_config(cls, config: Any, model: Any) -> "Adapters":
        from peft import inject_adapter_in_model
        from peft.tuners import lora

        own, adapted = copy.deepcopy(config), meta_copy(model)
        own.modules_to_save, own.trainable_token_indices, own.init_lora_weights = None, None, True
        own.lora_dropout = 0.0  # which peft refuses on experts
        own.use_dora = False  # whose first values peft would compute from the weights
        # peft warns that it has set fan_in_fan_out.
        with warnings.catch_warnings(action="ignore"), compat.without_bitsandbytes_in_peft():
            inject_adapter_in_model(own, adapted, low_cpu_mem_usage=True)
        adaptable, layers, parameters = expert_spellings(model) | router_spellings(model), {}, {}
        head = head_name(model)
        for name, layer in adapted.named_modules():
            if isinstance(layer, lora.ParamWrapper):  # which peft makes even inside `modules_to_save`
                name = f"{name.replace('.base_layer', '')}.{layer.parameter_name}"
                parameters[name], is_plain = layer, name in adaptable and not config.use_dora
            elif isinstance(layer, lora.LoraLayer) and not enclosing(name, config.modules_to_save or ()):
                layers[name] = layer
                is_plain = type(layer) is lora.Linear and not layer.lora_variant and name != head
            else:
                continue
            if not is_plain:
                raise Refusal(f"The adapter changes {name} in a way of its own, but {_ONLY_PLAIN}.")
        return cls(
            config, layers, {name: parameters[name] for name, _ in model.named_parameters() if name in parameters}
        )

    @property
    def weights(self) -> dict[str, Any]:
        """peft's layer for each adapted weight."""
        return {f"{name}.weight": layer for name, layer in self.layers.items()} | self.parameters

    @property
    def stacks(self) -> list[str]:
        """The adapted weights of routed experts."""
        return [name for name, layer in self.parameters.items() if layer.get_param().ndim == 3]

    @property
    def magnitudes(self) -> list[str]:
        """The names of DoRA's vectors. A fresh one starts as its weight's norms, and so isn't among `values`."""
        return [f"{name}.{MAGNITUDES}" for name in self.layers] if self.config.use_dora else []

    @property
    def peft_config(self) -> Any:
        """A copy of the config that peft loads. Beside adapters on experts or routers, it takes no dropout."""
        config = copy.deepcopy(self.config)
        config.lora_dropout = 0.0 if self.parameters else config.lora_dropout
        return config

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
        dropout, adapter = self.config.lora_dropout, DoraAdapter if self.config.use_dora else LoraAdapter
        for name in self.layers:
            adapter(model.get_submodule(name), self.rank(name), self.scale(name), dropout)
        for module in dict.fromkeys(map(parent, self.parameters)):
            names = [name for name in self.parameters if parent(name) == module]
            ranks, scales = {leaf(own): self.rank(own) for own in names}, {leaf(own): self.scale(own) for own in names}
            ParameterLora(model.get_submodule(module), ranks, scales, dropout)
        for name, tokens in self.rows.items():
            values = nn.Parameter(torch.empty(len(tokens), get_tensor(model, f"{name}.weight").shape[1], device="meta"))
            for table in _tied_tables(model)[name]:
                TrainableTokens(model.get_submodule(table), tokens, values)

    def rank(self, name: str) -> int:
        """`name` is a key of `layers` or of `parameters`."""
        return int(self._layer(name).r["default"])

    def scale(self, name: str) -> float:
        return float(self._layer(name).scaling["default"])

    def fresh_values(self, names: Iterable[str], seed: int) -> Iterator[tuple[str, torch.Tensor]]:
        """Draw those of `names` that are LoRA's matrices. They follow from the seed and the layer's name alone."""
        wanted = set(names)
        for weight, layer in self.weights.items():
            if wanted.intersection(lora_names(weight)):
                experts = layer.num_experts if weight in self.stacks else None
                matrices = _init_lora_weights(layer, seed, weight.removesuffix(".weight"))
                for name, matrix in zip(lora_names(weight), matrices, strict=True):
                    if name in wanted:
                        yield name, stack_experts(name, matrix, experts).contiguous()

    def values(self, seed: int) -> dict[str, torch.Tensor]:
        """Return the stored LoRA weights, or else fresh ones."""
        return self.stored or dict(self.fresh_values((name for own in self.weights for name in lora_names(own)), seed))

    def _layer(self, name: str) -> Any:
        return self.layers[name] if name in self.layers else self.parameters[name]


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


def _towers_pattern(model: Any, adapted: Collection[str]) -> str | None:
    """Return an `exclude_modules` that keeps peft off the towers without `adapted` layers, as they have like names."""
    held = vision.modules if (vision := get_vision(model)) else ()
    paths = [*(path for path in held if not any(is_inside(name, path) for name in adapted)), *dropped_modules(model)]
    return rf"({'|'.join(map(re.escape, paths))})(\..*)?" if paths else None


def _init_lora_weights(layer: Any, seed: int, name: str) -> list[torch.Tensor]:
    shared = {id(each): each for each in layer.children() if each not in (layer.lora_A, layer.lora_B)}
    own = copy.deepcopy(layer, shared)
    matrices = [each["default"].to_empty(device="cpu").float() for each in (own.lora_A, own.lora_B)]
    with seeds.keyed(seed, "lora", name):
        own.reset_lora_parameters("default", init_lora_weights=True)
    return [each.weight.detach() for each in matrices]


def _new_adapters(lora: Lora, model: Any, towers: Collection[str], train_vision: bool) -> Adapters:
    from peft import LoraConfig

    modules = dict(model.named_modules())
    whole = _with_ties(_select_whole(lora.train_also or (), model, towers, train_vision), model)
    head = head_name(model)
    linears = [
        name for name, own in modules.items() if linear.is_linear(own) and name != head and linear.maps_features(own)
    ]
    targets, parts = _select_targets(lora, model, linears, whole, towers, train_vision)
    if lora.dora and parts:
        raise Refusal(
            f"model.lora.dora is for linear layers, as in peft, but model.lora.targets reaches {next(iter(parts))}. "
            f"Set {WITHOUT_EXPERTS} to adapt only the linear layers, or model.lora.dora=false."
        )
    config = LoraConfig(
        r=lora.rank or 0,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout or 0.0,
        use_dora=bool(lora.dora),
        use_rslora=bool(lora.rslora),
        modules_to_save=whole or None,
        exclude_modules=_towers_pattern(model, targets),
        fan_in_fan_out=bool(targets and linear.output_dim(modules[targets[0]])),
    )
    if adapters := _with_targets(config, targets, parts, model):
        return adapters
    # A model may read a layer's weight without calling the layer, and peft knows of some that do.
    firsts = {leaf(name): name for name in reversed(targets)}
    refused = [own for own, name in firsts.items() if not _with_targets(config, [name], {}, model)]
    others = [name for name in targets if leaf(name) not in refused]
    if lora.targets != (ALL_LINEAR,) or not (others and (adapters := _with_targets(config, others, parts, model))):
        names = list_some(refused or [*targets, *parts])
        raise Refusal(f"peft can't adapt {names} in this model. Set model.lora.targets to others.")
    log.info("peft can't adapt %s in this model, so only the other linear layers get LoRA.", list_some(refused))
    return adapters


def _select_whole(globs: Collection[str], model: Any, towers: Collection[str], train_vision: bool) -> list[str]:
    """A name that the language model has too, such as `norm`, reaches the tower only if that is to train."""
    names = _modules_with_parameters(model)
    _select("train_also", globs, names, "module with parameters", towers)
    in_text = [name for name in names if not is_vision(model, name)]
    found = {
        own
        for glob in globs
        for name in _matching([glob], names if train_vision or not _matching([glob], in_text) else in_text)
        for own in _without_lists(model, name)
    }
    return [name for name in names if name in found]


def _without_lists(model: nn.Module, name: str) -> list[str]:
    """peft can't save a list of modules, such as a tower's blocks, but it can save each of them."""
    if not isinstance(module := model.get_submodule(name), nn.ModuleList | nn.ModuleDict):
        return [name]
    return [inner for own, _ in module.named_children() for inner in _without_lists(model, f"{name}.{own}")]


def _select_targets(
    lora: Lora, model: Any, linears: list[str], whole: list[str], towers: Collection[str], train_vision: bool
) -> tuple[list[str], dict[str, int]]:
    """Return the layers to adapt, and the weights of experts and routers with the number of layers that each fuses."""
    targets = peft_default_targets(model) if lora.targets == (PEFT_DEFAULT,) else lora.targets or ()
    if lora.as_peft and lora.experts is None and find_experts(model) and _peft_skips_experts(targets, model):
        lora = replace(lora, experts=False)
    experts, routers, eager = (
        {name: own for name, own in find(model).items() if lora.experts is not False and not enclosing(name, whole)}
        for find in (expert_spellings, router_spellings, eager_expert_spellings)
    )
    linears = [name for name in linears if not enclosing(name, whole)]
    in_vision = [name for name in linears if is_vision(model, name)]
    names = [name for name in linears if name not in in_vision] + all_names((experts | routers).values())
    globs = ["**" if glob == ALL_LINEAR else glob for glob in targets]
    if reaching := [glob for glob in globs if _matching([glob], all_names(eager.values()))]:
        cause = f"{parent(next(iter(eager)))} can't have adapters, since it bypasses transformers' experts interface"
        if lost := [glob for glob in reaching if not _matching([glob], names)]:
            raise Refusal(
                f"model.lora.targets has {lost[0]!r}, but {cause}. "
                "Take that out, or train those experts whole with model.lora.train_also."
            )
        log.warning("%s. Such experts stay as they are, unless model.lora.train_also names them.", cause)
    # A mixture's MLP has its routed and shared experts where a dense one has its linear layers.
    mlps = {parent(parent(name)) for name in experts}
    holders = [*dict.fromkeys(parent(name) for name in names if parent(parent(name)) in mlps)]
    holders = [name for name in holders if name not in names]
    named = set[str]()
    if vision := get_vision(model):
        in_text = [glob for glob in globs if _matching([glob], names + holders)]
        named, globs = vision_targets(model, vision, in_vision, globs, in_text, train_vision)
    if lora.as_peft or lora.targets == (PEFT_DEFAULT,):
        present = [glob for glob in globs if _matching([glob], names + holders)]
        if (present or named) and (missing := [glob for glob in globs if glob not in present]):
            log.warning("model.lora.targets has %s, which no layer here matches.", list_some(missing))
            globs = present
    named.update(_select("targets", globs, names + holders, "linear layer", towers))
    named |= {name for name in names if parent(name) in holders and parent(name) in named}
    if routers and "**" in globs and not _peft_takes_routers(routers, model):
        by_name = _matching([glob for glob in globs if glob != "**"], all_names(routers.values()))
        named -= set(all_names(routers.values())) - set(by_name)
    return [name for name in linears if name in named], count_parts(experts | routers, named)


def _peft_skips_experts(targets: tuple[str, ...], model: Any) -> bool:
    """In peft, the names of layers reach stacked experts only in the types where it knows what they once were."""
    from peft import LoraConfig

    is_text = targets[0] == ALL_LINEAR or targets[0].startswith(REGEX)
    config = LoraConfig(target_modules=targets[0].removeprefix(REGEX) if is_text else list(targets))
    with suppress(ValueError, Refusal):
        return not Adapters.from_peft_config(config, model).parameters
    return False


def _peft_takes_routers(routers: Iterable[str], model: Any) -> bool:
    """peft's all-linear has the routers of those types in which it knows that they once were linear layers."""
    from peft import LoraConfig

    with suppress(ValueError):
        config = LoraConfig(target_modules=[leaf(parent(name)) for name in routers])
        return bool(Adapters.from_peft_config(config, model).parameters)
    return False


def _with_targets(config: Any, targets: list[str], parts: Mapping[str, int], model: Any) -> Adapters | None:
    """Adapt exactly these. vLLM knows only the names' last parts, so those are used if they mean no others.

    As in peft, a weight that fuses two layers gets twice the rank and alpha.
    """
    short = {name: f"{leaf(parent(name))}.{leaf(name)}" for name in parts}
    forms = [short, {name: name for name in parts}] if parts else [{}]
    expected = {name: (config.r * count, config.lora_alpha * count) for name, count in parts.items()}
    for names, form in product(({leaf(name) for name in targets}, set(targets)), forms):
        own = copy.deepcopy(config)
        own.target_modules, own.target_parameters = names, sorted(set(form.values())) or None
        fused = {re.escape(form[name]): expected[name] for name, count in parts.items() if count > 1}
        own.rank_pattern = {pattern: rank for pattern, (rank, _) in fused.items()}
        own.alpha_pattern = {pattern: alpha for pattern, (_, alpha) in fused.items()}
        with suppress(ValueError):
            adapters = Adapters.from_peft_config(own, model)
            found = {
                name: (each.r["default"], each.lora_alpha["default"]) for name, each in adapters.parameters.items()
            }
            if list(adapters.layers) == targets and found == expected:
                return adapters
    return None


def _load_adapters(lora: Lora, model: Any, train_vision: bool) -> Adapters:
    name = os.path.expanduser(str(lora.adapter))  # noqa: PTH111
    if not has_file(name, ADAPTER_CONFIG, None):
        raise Refusal(f"model.lora.adapter={name} has no {ADAPTER_CONFIG}. Use {_suggest_adapter(Path(name))}.")
    try:
        config = read_config(name)
        start = getattr(config, "init_lora_weights", None)
        if config.peft_type != "LORA" or config.bias != "none" or start not in (True, False, "gaussian", "eva"):
            raise Refusal(f"{_ONLY_PLAIN}, and leaves the model's own weights as they are")
        config, tensors = renamed_for(model, config, _with_joined_experts(model, config, read_tensors(name)))
        config.exclude_modules = config.exclude_modules or _towers_pattern(model, tensors)
        whole = [
            name
            for name in _matching(config.modules_to_save or (), _modules_with_parameters(model))
            if not is_vision(model, name) or any(is_inside(key, name) for key in tensors)
        ]
        if not getattr(config, "ensure_weight_tying", False):
            _untie_copies(whole, tensors, model)
        config.modules_to_save = _with_ties(whole, model) or None
        config.trainable_token_indices = _rows_by_table(config.trainable_token_indices, model)
        adapters = Adapters.from_peft_config(config, model)
        stored = {key.replace(".token_adapter.base_layer.", "."): value for key, value in tensors.items()}
    except Exception as error:
        raise Refusal(f"model.lora.adapter={name} can't be continued on this model: {first_line(error)}") from error
    _check_settings(lora, adapters, model)
    _check_tensors(name, stored, adapters, model)
    if train_vision and (vision := get_vision(model)) and not any(map(vision.in_tower, stored)):
        raise Refusal(
            f"model.train_vision=true, but model.lora.adapter={name} has nothing for the vision tower. Drop the "
            "first, or merge the adapter with `plait export --merge` and train a new one on that model."
        )
    config.lora_dropout = config.lora_dropout if lora.dropout is None else lora.dropout
    return replace(adapters, stored=from_peft(stored, list(adapters.parameters), model))


def _with_joined_experts(model: Any, config: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """An adapter from transformers 4 has matrices for each expert, which peft joins as it loads them."""
    if not (find_experts(model) and any(re.search(r"\.experts\.\d+\.", key) for key in tensors)):
        return tensors
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers as convert

    converted = convert(model, config, {KEY_PREFIX + key: value for key, value in tensors.items()})
    return {key.removeprefix(KEY_PREFIX): value for key, value in converted.items()}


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


def _check_settings(lora: Lora, adapters: Adapters, model: Any) -> None:
    config, layers = adapters.config, [name for name in adapters.layers if not is_vision(model, name)]
    spellings = expert_spellings(model) | router_spellings(model)
    ways = [spellings.get(name, [(name,)]) for name in (*layers, *adapters.parameters)]
    named = set(_matching(lora.targets or (), all_names(ways)))
    whole = config.modules_to_save or []
    agrees = {
        "rank": lora.rank in (None, config.r),
        "alpha": lora.alpha in (None, config.lora_alpha),
        "targets": lora.targets in (None, (ALL_LINEAR,)) or all(any(map(named.issuperset, own)) for own in ways),
        "experts": lora.experts in (None, bool(adapters.parameters)),
        "dora": lora.dora in (None, config.use_dora),
        "rslora": lora.rslora in (None, config.use_rslora),
        "train_also": all(_matching([glob, f"{glob}.*"], whole) for glob in lora.train_also or ()),
    }
    if key := next((key for key in agrees if not agrees[key]), None):
        raise Refusal(f"model.lora.{key} isn't that of model.lora.adapter={lora.adapter}, which has its own. Drop it.")


def _check_tensors(source: str, stored: dict[str, torch.Tensor], adapters: Adapters, model: Any) -> None:
    keys = peft_keys(list(adapters.parameters))
    wanted = {
        keys.get(name, name): matrix["default"].weight.shape
        for weight, layer in adapters.weights.items()
        for name, matrix in zip(lora_names(weight), (layer.lora_A, layer.lora_B), strict=True)
    }
    for name in adapters.magnitudes:
        wanted[name] = torch.Size([linear.out_features(model.get_submodule(parent(name)))])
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
