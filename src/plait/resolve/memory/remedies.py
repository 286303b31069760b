"""The settings that save memory by changing the training itself, for a run that no layout makes fit."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from statistics import mode
from typing import Any

import torch

from plait.config.lora import Lora
from plait.config.optimizers import LISTED_OPTIONS, OPTIMIZERS
from plait.config.quantization import QuantType
from plait.errors import Refusal
from plait.models.adapters import Adapters
from plait.models.quantization.checkpoints import declared_types
from plait.models.quantization.qlora import Quantization, quantizable_weights
from plait.models.structure import get_tensor, meta_copy
from plait.models.vision import get_vision
from plait.resolve.memory.quantized import as_config_stores
from plait.resolve.memory.stats import ModelStats

log = logging.getLogger("plait")

_LEAN_OPTIMIZERS = ("adamw8bit", "adafactor")


@dataclass(frozen=True)
class Remedy:
    settings: Mapping[str, str] = field(default_factory=dict)
    """The recipe's keys and their new values."""
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `ModelStats` that those change."""

    def applied_to(self, stats: ModelStats) -> ModelStats:
        return replace(stats, **self.changes)

    @property
    def words(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.settings.items()]

    def __str__(self) -> str:
        return " ".join(self.words)

    def then(self, key: str, value: str, **changes: Any) -> "Remedy":
        return Remedy({**self.settings, key: value}, {**self.changes, **changes})


def remedies(stats: ModelStats) -> Iterator[Remedy]:
    """Yield them from the least drastic: a leaner optimizer, a frozen tower, LoRA, int8, nf4, and all of those."""
    remedy = Remedy()
    yield from _with_lean_optimizers(remedy, stats)
    if stats.workload.train_vision and not (stats.adapters and stats.adapters.stored):
        yield (remedy := _with_frozen_tower(stats))
    if stats.adapters is None:
        try:
            with_lora = _with_lora(remedy.applied_to(stats))
        except Refusal:
            return
        yield (remedy := Remedy({**remedy.settings, **with_lora.settings}, with_lora.changes))
    own, weights = stats.quantization, _frozen_weights(remedy.applied_to(stats).model)
    if weights and not _packed_types(stats, weights):
        for type in map(QuantType, ("int8", "nf4")):
            if own is None or type.bits < own.type.bits:
                quantization = as_config_stores(type, weights, stats.model, stats.workload)
                yield (remedy := remedy.then("model.quantize", type.name, quantization=quantization))
    if remedy.settings:
        yield from _with_lean_optimizers(remedy, stats)


def _with_lean_optimizers(remedy: Remedy, stats: ModelStats) -> Iterator[Remedy]:
    before = remedy.applied_to(stats)
    if (settings := before.workload.optimizer) is None:
        return
    for name in _LEAN_OPTIMIZERS:
        workload = replace(before.workload, optimizer=settings.named(name), optimizer_spec=OPTIMIZERS[name])
        leaner = remedy.then("optimizer.name", name, workload=workload)
        for key, listed in LISTED_OPTIONS.items():
            is_given = key in settings.model_fields_set and getattr(settings, key) not in (None, listed)
            if is_given and key not in OPTIMIZERS[name].options:  # it would be refused
                leaner = leaner.then(f"optimizer.{key}", "null")
        if leaner.applied_to(stats).min_state_bytes < before.min_state_bytes:
            yield leaner


def _with_frozen_tower(stats: ModelStats) -> Remedy:
    """Under LoRA the projector loses its adapters too."""
    model, adapters, vision = meta_copy(stats.model), stats.adapters, get_vision(stats.model)
    assert vision is not None
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and not vision.in_tower(name))
    if adapters:
        adapters = replace(adapters, layers={k: own for k, own in adapters.layers.items() if not vision.contains(k)})
    changes = {"model": model, "adapters": adapters, "workload": replace(stats.workload, train_vision=False)}
    return Remedy({"model.train_vision": "false"}, changes)


def _with_lora(stats: ModelStats) -> Remedy:
    """With its adapters switched off, the model is its own reference."""
    model = meta_copy(stats.model)
    with _unlogged():
        adapters = Adapters.of(Lora(), model)
    adapters.freeze_base(model)
    workload = replace(stats.workload, has_reference=False)
    weights, quantization = _frozen_weights(model), None
    if packed := _packed_types(stats, weights):
        quantization = Quantization(mode(packed.values()), {name: weights[name] for name in packed}, torch.float32)
    changes = {"model": model, "adapters": adapters, "quantization": quantization, "workload": workload}
    has_groups = workload.optimizer is not None and workload.optimizer.groups  # which name weights that it freezes
    return Remedy({"model.lora": "true"} | ({"optimizer.groups": "[]"} if has_groups else {}), changes)


def _frozen_weights(model: Any) -> dict[str, bool]:
    return {name: own for name, own in quantizable_weights(model).items() if not get_tensor(model, name).requires_grad}


def _packed_types(stats: ModelStats, weights: Mapping[str, bool]) -> dict[str, QuantType]:
    """Under LoRA, weights that are stored in bitsandbytes' format stay as they are."""
    return declared_types(stats.origin.stored_config(), weights) if stats.origin else {}


@contextmanager
def _unlogged() -> Iterator[None]:
    """What LoRA has to say of its targets doesn't concern a run without it."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled
