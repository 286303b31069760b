"""Mapping the keys of a model's weights files to its `state_dict()`, through transformers' conversions."""

import copy
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from plait import compat
from plait.errors import Refusal, first_line
from plait.models.files import StoredTensor
from plait.models.structure import named_tensors


@dataclass
class _WeightConversion:
    """Stored tensors that are merged, split or reordered on their way into the model."""

    converter: Any
    first_name: str
    sources: list[tuple[str, StoredTensor]] = field(default_factory=list)

    def run(self, model: Any, meta: bool = False) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, stored in self.sources:
            make_meta = partial(torch.empty, stored.shape, dtype=stored.dtype, device="meta")
            converter.add_tensor(self.first_name, stored.key, pattern, make_meta if meta else stored.read)
        results = converter.convert(self.first_name, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}


class PretrainedWeights:
    """Reads slices of stored weights. Only a tensor that needs converting is read whole."""

    def __init__(self, model: Any, tensors: list[StoredTensor]) -> None:
        self._model = model
        self._sources: dict[str, StoredTensor | _WeightConversion] = {}
        self.meta_tensors: dict[str, torch.Tensor] = {}
        """The shape and dtype of each tensor that the files have."""
        self.unused: dict[str, StoredTensor] = {}
        """The stored tensors that the model has no place for, by their keys."""
        self._match(tensors)

    def read(self, name: str, indices: list[tuple[slice, ...]]) -> list[torch.Tensor]:
        source = self._sources[name]
        if isinstance(source, StoredTensor):
            return [source.read(index or ...) for index in indices]
        full = source.run(self._model)[name]
        return [full[index] for index in indices]

    def _match(self, tensors: list[StoredTensor]) -> None:
        model = self._model
        wanted, known = model.state_dict(), dict(named_tensors(model))
        transforms = get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        ignored = re.compile("|".join(compat.keys_ignored_on_load(model)))
        conversions: dict[str, _WeightConversion] = {}
        for stored in sorted(tensors, key=lambda stored: dot_natural_key(stored.key)):
            name, pattern = rename_source_key(stored.key, renamings, converters, model.base_model_prefix, wanted)
            if name not in wanted and stored.key in wanted:
                name, pattern = stored.key, None
            if name not in wanted:
                if name not in known and not ignored.search(name):
                    self.unused[stored.key] = stored
            elif pattern is None:
                self._sources[name] = stored
                self.meta_tensors[name] = torch.empty(stored.shape, dtype=stored.dtype, device="meta")
            else:
                conversion = conversions.setdefault(name, _WeightConversion(by_pattern[pattern], name))
                conversion.sources.append((pattern, stored))
        for conversion in conversions.values():
            try:
                blanks = conversion.run(model, meta=True)
            except (RuntimeError, ValueError, KeyError, IndexError) as error:
                raise Refusal(
                    f"{conversion.first_name} can't be put together from its parts in the weights files "
                    f"({first_line(error)}). Fetch or copy them again."
                ) from error
            self.meta_tensors.update(blanks)
            self._sources.update(dict.fromkeys(blanks, conversion))
        compat.remember_conversions(model, [transform for transform in transforms if transform.was_used()])
