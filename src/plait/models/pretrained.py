"""Checking that a model's weights files fit it, and deciding which stored tensor fills which."""

import logging
import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from plait import compat
from plait.errors import Refusal, list_some
from plait.models.classifier import SCORE_WEIGHT
from plait.models.files import StoredTensor
from plait.models.ref import ModelRef
from plait.models.structure import (
    dropped_modules,
    get_tensor,
    head_name,
    named_tensors,
    tensors_with_names,
    untie,
)
from plait.models.weights import PretrainedWeights
from plait.names import enclosing, parent

log = logging.getLogger("plait")


class Pretrained:
    """The weights files of `origin`, matched to `model`, which is `whole` without any towers. It may untie both."""

    def __init__(self, origin: ModelRef, whole: Any, model: Any, is_classifier: bool) -> None:
        if not (tensors := origin.stored_tensors()):
            raise Refusal(
                f"model.name={origin.name} has no weights file (model.safetensors or pytorch_model.bin). "
                "To start from fresh weights, set model.pretrained=false."
            )
        self._origin, self._whole, self._model, self._is_classifier = origin, whole, model, is_classifier
        self._saved = set(whole.state_dict())
        self.weights = PretrainedWeights(whole, tensors)
        self.stored_as: dict[str, str] = {}
        """For each tensor of `model` that the files have, the name that they have it under. A tied one has several."""
        self._untie_unequal_weights()
        self._match()
        self.unread = self._list_unread()
        """What the files have beyond the tensors of `model`, and an export copies."""
        self._check_unread()

    @cached_property
    def _unedited(self) -> dict[str, torch.Tensor]:
        """The tensors that the model has without `model.config`."""
        return dict(
            named_tensors(replace(self._origin, config={}).build_on_meta() if self._origin.config else self._whole)
        )

    def _untie_unequal_weights(self) -> None:
        """As transformers does, believe the weights where the config ties tensors that are stored unequal."""
        for names in tensors_with_names(self._model).values():
            keys = [name for name in names if name in self.weights.meta_tensors]
            for other in keys[1:]:
                if not torch.equal(self.weights.read(keys[0], [()])[0], self.weights.read(other, [()])[0]):
                    log.info("%s and %s are stored with different values, so they aren't tied.", keys[0], other)
                    for model in {self._model, self._whole}:
                        untie(model, other)

    def _match(self) -> None:
        origin, stored, missing = self._origin, self.weights.meta_tensors, []
        # A head that the user unties starts as the copy that it was.
        was_tied = compat.possible_ties(self._model) if origin.text_settings.get("tie_word_embeddings") is False else {}
        for tensor, names in tensors_with_names(self._model).items():
            if key := next((name for name in (*names, was_tied.get(names[0])) if name in stored), None):
                self._check_shape(names, stored[key])
                self.stored_as[names[0]] = key
            elif self._must_be_stored(names[0], tensor):
                missing.append(names[0])
        if not self.stored_as:
            raise Refusal(
                f"No tensor in the weights of model.name={origin.name} belongs to this model; they have keys such as "
                f"{list_some(list(self.weights.stored), 2)}. To start from fresh weights, set model.pretrained=false."
            )
        if missing and origin.pretrained != "partly":
            undo = "undo what model.config adds, " if origin.config else ""
            raise Refusal(
                f"The weights of model.name={origin.name} lack {list_some(missing)}, which would be drawn at random. "
                f"Take a language model with all its weights, {undo}or set model.pretrained=partly to draw those."
            )

    def _must_be_stored(self, name: str, tensor: torch.Tensor) -> bool:
        """A classifier has no use for the language model's head, and the model computes its masks and positions."""
        if name not in self._saved or (self._is_classifier and parent(name) == head_name(self._model)):
            return False
        if isinstance(tensor, nn.Parameter) and tensor.requires_grad:
            return True
        is_optional = any(re.search(pattern, name) for pattern in compat.keys_that_may_be_missing(self._model))
        return tensor.dtype != torch.bool and not is_optional

    def _check_shape(self, names: list[str], stored: torch.Tensor) -> None:
        name, wanted = names[0], get_tensor(self._model, names[0])
        if wanted.shape == stored.shape:
            return
        mismatch = f"{name} is stored with shape {list(stored.shape)}, but the config asks for {list(wanted.shape)}."
        if name in self._unedited and self._unedited[name].shape == wanted.shape:
            raise Refusal(f"{mismatch} Correct the config.json of model.name={self._origin.name}, or set model.config.")
        modules, head = [self._model.get_submodule(parent(own)) for own in names], self._model.get_output_embeddings()
        is_table = any(isinstance(module, nn.Embedding) or module is head for module in modules)
        if not (is_table and wanted.shape[1:] == stored.shape[1:] and len(wanted) > len(stored)):
            raise Refusal(
                f"{mismatch} model.config can only make a table longer: undo the change, or set model.pretrained=false."
            )
        log.info("%s keeps its %d rows and draws %d more.", name, len(stored), len(wanted) - len(stored))

    def _list_unread(self) -> list[StoredTensor]:
        """Leave out a head that is trained anew, and what `model.config` removes."""
        removed = self._unedited.keys() - dict(named_tensors(self._whole)).keys()
        others = {*self._model.state_dict(), *removed, *([SCORE_WEIGHT] if self._is_classifier else [])}
        return [self.weights.stored[key] for key, name in self.weights.mapping.names.items() if name not in others]

    def _check_unread(self) -> None:
        """These tensors are copied as they are, so `model.config` can't change them."""
        towers = dropped_modules(self._model)
        for name, tensor in self._whole.state_dict().items():
            was = self._unedited.get(name)
            is_changed = self._origin.pretrained is True if was is None else was.shape != tensor.shape
            if is_changed and enclosing(name, towers):
                raise Refusal(f"model.config changes {name}, which text doesn't reach and so can't train. Undo that.")
        unexpected = [key for key, name in self.weights.unexpected().items() if not enclosing(name, towers)]
        if unused := [key for key in unexpected if key != SCORE_WEIGHT or not self._is_classifier]:
            log.warning("In the weights, but not used by the model: %s.", list_some(unused))
        names, edits = (
            self.weights.mapping.names,
            self._origin.text_settings.keys() & {"vocab_size", "num_hidden_layers"},
        )
        others = [own.key for own in self.unread if len(own.shape) == 2 and not enclosing(names[own.key], towers)]
        if edits and others:
            log.warning("Exports copy %s unchanged, which may not fit the new %s.", list_some(others, 2), min(edits))
