"""The user's model at its full size and without values, and all that training would settle on it before it starts."""

import copy
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from plait import seeds
from plait.config.layout import Layout, parse_bytes
from plait.config.lora import Lora
from plait.distributed import job, memory
from plait.errors import Refusal, first_line
from plait.models.adapters import ADAPTER_WEIGHTS, KEY_PREFIX, Adapters, read_config
from plait.models.config import tokenizer_of_adapter
from plait.models.lora_layers import TOKEN_ROWS
from plait.models.source import ModelRef, kept_in_fp32
from plait.models.structure import find_blocks, find_layers, meta_copy, vocabulary_size
from plait.models.tiny import SizeOverrides, Unshrinkable, perturb, shrink
from plait.names import enclosing, is_inside
from plait.parallel.fuse import check_fusions
from plait.parallel.pipeline.partition import balanced_split_points, split_point_indices
from plait.parallel.recompute import disable_hf_checkpointing
from plait.parallel.replace import replace_modules
from plait.parallel.tensor.sharder import check_pairing
from plait.plan.edits import Edits, Replace, Split, SplitPoint, Whole
from plait.plan.plan import Plan, edits, filter_user_edits, of_kind, replacements, set_tp_regions
from plait.resolve.auto_layout import PRECISIONS, choose_layout, choose_precision
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import Workload
from plait.resolve.probe.probe import ProbeResult, find_altered_module, probe, required_modules
from plait.resolve.resolve import (
    freeze_parameters,
    make_plan,
    refuse_if_all_frozen,
    refuse_unsupported_config,
    with_adapter_vocabulary,
)
from plait.tools.check.config import CheckConfig
from plait.training.recipe import TokenizerSection

SHORT_MICRO_BATCH = 32
"""Tokens: few enough that each rank adds up several micro-batches, and enough for rows to share one."""


@dataclass(frozen=True)
class Conditions:
    """What the run's layout is chosen by."""

    device: torch.device
    precision: str
    capacity: int
    demand: Workload

    @classmethod
    def here(cls, subject: CheckConfig) -> "Conditions":
        device = torch.device(job.pick_device(subject.device if torch.cuda.is_available() else "cpu", 1))
        return cls(device, choose_precision(subject.precision, device), memory.capacity(device), Workload())


@dataclass(frozen=True)
class FullModel:
    model: Any
    adapters: Adapters | None
    wanted: Layout
    layout: Layout
    """For the twin: folded, and with the choices that are made for the full model."""
    device: torch.device
    """That the twin runs on."""

    @classmethod
    def of(cls, subject: CheckConfig, folded: Layout, conditions: Conditions) -> "FullModel":
        lora = None if subject.lora is None else Lora.of(subject.lora)
        model = _skeleton(ModelRef(**subject.model), lora) if isinstance(subject.model, dict) else subject.model
        if adapters := _adapters(subject, lora, model) if lora else None:
            adapters.freeze_base(model)
        refuse_unsupported_config(model, subject.layout)
        freeze_parameters(model, subject.freeze)
        refuse_if_all_frozen(model, adapters)
        chosen = _chosen(subject, model, adapters, conditions)
        if subject.is_on_device:
            return cls(model, adapters, subject.layout, chosen, conditions.device)
        layout = replace(folded, zero=chosen.zero, recompute=chosen.recompute, micro_batch_tokens=SHORT_MICRO_BATCH)
        return cls(model, adapters, subject.layout, layout, torch.device("cpu"))

    def plan(self) -> Plan:
        return make_plan(self.model, self.layout, self.device, None)

    def findings(self, plan: Plan) -> tuple[ProbeResult, Refusal | None]:
        """What the probe finds. If it refuses the user's edits, that comes too: they run all the same, to be placed."""
        model, own = self.model, edits(plan, by_user=True)
        cuts = [name for name, _ in of_kind(own, SplitPoint)]
        split_point_indices(cuts or balanced_split_points(model, self.wanted), model, self.wanted)
        modules = replace_modules(meta_copy(model), replacements(plan), 0) if own else {}
        check_fusions(own, modules)
        try:
            check_pairing(own, modules, find_blocks(model))
            return probe(model, plan, self.layout), None
        except Refusal as objection:
            if not own:
                raise
            return probe(model, filter_user_edits(plan, Replace | Whole), self.layout), objection

    def needs(self, plan: Plan, own: Edits) -> list[str]:
        """The modules that the twin must have: a block for each stage, and the first of each kind of treatment."""
        model, layout = self.model, self.layout
        stages = layout.pipeline * (2 if layout.pipeline_schedule == "interleaved" else 1)
        marked = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
        marked += [*(self.adapters.layers if self.adapters else ())]
        marked += [f"{name}.{edit}" for name, edit in own]
        firsts: dict[frozenset[str], str] = {}
        for block in find_blocks(model):
            firsts.setdefault(frozenset(name.removeprefix(block) for name in marked if is_inside(name, block)), block)
        cuts = [name for name, _ in of_kind(own, SplitPoint)]
        return [*required_modules(model, plan, layout), *find_layers(model)[:stages], *firsts.values(), *cuts]

    def split_share(self, plan: Plan, found: ProbeResult) -> float:
        """Of the matrices in the blocks, by size."""
        set_tp_regions(plan, found.tensor.regions)
        split = {f"{name}.{edit.tensor}" for name, edit in of_kind(edits(plan), Split)}
        blocks = find_layers(self.model)
        sizes = {
            name: parameter.numel()
            for name, parameter in self.model.named_parameters()
            if parameter.ndim > 1 and enclosing(name, blocks)
        }
        return sum(sizes[name] for name in split & sizes.keys()) / max(1, sum(sizes.values()))


def _skeleton(origin: ModelRef, lora: Lora | None) -> Any:
    return with_adapter_vocabulary(
        origin, tokenizer_of_adapter(lora.adapter if lora else None, origin.trust_remote_code)
    ).build_on_meta()


def _adapters(subject: CheckConfig, lora: Lora, model: Any) -> Adapters:
    """With a row that trains, if the run may have some. The twin has other tokens anyway."""
    is_edited = subject.recipe is not None and subject.recipe.tokenizer != TokenizerSection()
    has_rows = is_edited if lora.train_tokens is None else bool(lora.train_tokens)
    adapters = Adapters.of(lora, model)
    return adapters.with_rows(model, [0]) if has_rows and not adapters.rows else adapters


def _chosen(subject: CheckConfig, model: Any, adapters: Adapters | None, conditions: Conditions) -> Layout:
    layout = subject.layout
    if disable_hf_checkpointing(model) and layout.recompute is None:
        layout = replace(layout, recompute=1.0)
    anatomy = ModelStats(model, PRECISIONS[conditions.precision], conditions.device.type, conditions.demand, adapters)
    return choose_layout(layout, anatomy, parse_bytes(layout.device_memory) or conditions.capacity)


_NOISE = r"drop|jitter"


@dataclass(frozen=True)
class TinyModel:
    model: Any
    """Its folder, or the model itself."""
    trust_remote_code: bool
    adapter: Path | None
    frozen: list[str]
    unsaved: str | None = None
    """Why it has no folder, although the model has one."""

    @classmethod
    def of(cls, original: FullModel, twin: Any, source: Any, folder: Path, keeps_noise: bool = False) -> "TinyModel":
        names = dict(twin.named_parameters())
        frozen = [name for name, own in original.model.named_parameters() if not own.requires_grad and name in names]
        adapter = _save_adapter(original.adapters, twin, folder / "adapter", keeps_noise) if original.adapters else None
        if not isinstance(source, Mapping):
            return cls(twin, False, adapter, frozen)
        twin.generation_config = type(twin.generation_config)()  # the model's own may not pass for a toy's
        toy = cls(folder / "model", source["trust_remote_code"], adapter, frozen)
        try:
            twin.save_pretrained(toy.model)
            toy.read(toy.model, torch.float32)
        except Exception as error:  # some types can't read back what they have written
            return cls(twin, False, adapter, frozen, first_line(error).rstrip(".:"))
        return toy

    def stock(self, dtype: torch.dtype) -> Any:
        """As transformers and peft alone make it."""
        model = self.read(self.model, dtype) if isinstance(self.model, Path) else cast(copy.deepcopy(self.model), dtype)
        if self.adapter:
            _inject(model, self.adapter)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(stock_name(name) not in self.frozen and parameter.is_floating_point())
        return cast(model, dtype)

    def read(self, folder: Path, dtype: torch.dtype) -> Any:
        """Without the kernels that transformers would fetch from the hub for a GPU, which training doesn't use."""
        eager = {"attn_implementation": "eager", "experts_implementation": "eager", "use_kernels": False}
        model = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, trust_remote_code=self.trust_remote_code, **eager
        )
        return cast(model, dtype)


def cast(model: Any, dtype: torch.dtype) -> Any:
    """In 16 bits the buffers stay as they are. A rounded rotary table would cost far more than the precision does."""
    if dtype.itemsize > 2:
        return model.to(dtype)
    wide = {stock_name(name) for name in kept_in_fp32(model, dtype)}
    for name, parameter in model.named_parameters():
        own = torch.float32 if stock_name(name) in wide else dtype
        parameter.data = parameter.data.to(own if parameter.is_floating_point() else None)
    return model


def stock_name(name: str) -> str:
    """Without what peft's wrappers put into it."""
    return re.sub(r"(\.token_adapter)?\.base_layer\b|((?<=\.lora_[AB])|(?<=_tokens_delta))\.default\b", "", name)


def make_check_model(
    model: Any, needs: list[str], sizes: SizeOverrides | None = None, keeps_noise: bool = False
) -> Any:
    twin = _shrink_model(model, needs, sizes or SizeOverrides(), keeps_noise)
    if _flaw(twin.config):  # other settings may have to add up to the depth
        twin = _shrink_model(model, [*needs, *find_layers(model)], sizes or SizeOverrides(), keeps_noise)
    if flaw := _flaw(twin.config):
        raise _unshrinkable(model, flaw)
    return twin


def _shrink_model(model: Any, needs: list[str], sizes: SizeOverrides, keeps_noise: bool) -> Any:
    calm = copy.copy(model)
    calm.config = copy.deepcopy(model.config)
    if not keeps_noise:
        for config, key in find_dropout_settings(calm.config):
            vars(config)[key] = 0.0
    try:
        twin = shrink(calm, needs, seed=1, sizes=sizes)  # other weights than those that the probe has seen
    except Unshrinkable as reason:
        raise _unshrinkable(model, str(reason)) from None
    if name := find_altered_module(model, twin):
        raise Refusal(
            f"{name} isn't as the config builds it, so no toy would have it. Make that change with a plan's replace."
        )
    return twin


def _unshrinkable(model: Any, reason: str) -> Refusal:
    return Refusal(
        f"{type(model).__name__} can't be shrunk to a toy ({reason}), so it can't be checked. If its config is "
        "right, it still trains under ZeRO, on its stock path."
    )


def _flaw(config: Any) -> str | None:
    """Why transformers wouldn't save this config."""
    try:
        config.validate()
    except Exception as error:  # each config has validators of its own
        return first_line(error).rstrip(".")
    return None


def find_dropout_settings(config: Any) -> Iterator[tuple[Any, str]]:
    """The settings that ask for dropout or jitter, each with its config."""
    for key, value in vars(config).items():
        if hasattr(value, "sub_configs"):
            yield from find_dropout_settings(value)
        elif isinstance(value, float) and value and re.search(_NOISE, key):
            yield config, key


def _save_adapter(adapters: Adapters, twin: Any, folder: Path, keeps_noise: bool) -> Path:
    config, present = copy.deepcopy(adapters.config), dict(twin.named_modules())
    config.target_modules = {name for name in adapters.layers if name in present}
    config.lora_dropout = config.lora_dropout if keeps_noise else 0.0
    config.layers_to_transform = config.layers_pattern = None
    config.modules_to_save = [name for name in config.modules_to_save or () if name in present] or None
    tokens = list(range(3, vocabulary_size(twin), vocabulary_size(twin) // 12))  # some on every rank
    config.trainable_token_indices = dict.fromkeys(adapters.rows, tokens) or None
    values = Adapters.from_peft_config(config, twin).values(seed=0)
    values |= {f"{name}.{TOKEN_ROWS}": twin.get_submodule(name).weight.detach()[tokens] for name in adapters.rows}
    with seeds.keyed("check"):
        perturb(values.values())
    config.save_pretrained(str(folder))
    save_file({KEY_PREFIX + name: value for name, value in values.items()}, folder / ADAPTER_WEIGHTS)
    return folder


def _inject(model: Any, adapter: Path) -> None:
    from peft import inject_adapter_in_model

    config = read_config(str(adapter))
    config.modules_to_save = None  # peft would train copies, and so untie them
    inject_adapter_in_model(config, model)
    values = load_file(adapter / ADAPTER_WEIGHTS)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(values.get(KEY_PREFIX + stock_name(name), parameter))
