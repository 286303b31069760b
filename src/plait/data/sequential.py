"""Batches for a plain `nn.Sequential`. They are split between rows, and otherwise left as they are."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from plait.data.batch import BaseBatch
from plait.data.packing import LocalBatch, balance
from plait.errors import Refusal

_USUAL_INPUTS = ("input_ids", "attention_mask", "position_ids", "token_type_ids")


class SequentialMicroBatch(NamedTuple):
    inputs: Any
    indices: list[int]


class SequentialBatch(BaseBatch):
    def __init__(self, given: Mapping[str, Any]) -> None:
        inputs = _inputs(given)
        self._is_tuple = isinstance(inputs, tuple | list)
        self._parts = list(inputs) if self._is_tuple else [inputs]
        first = self._parts[0] if self._parts else None
        if not isinstance(first, torch.Tensor) or not first.ndim:
            has = (
                f"has the keys {list(given)}, and a {type(first).__name__} as its first input"
                if isinstance(given, Mapping)
                else f"is a {type(given).__name__}"
            )
            raise Refusal(
                f"The batch {has}. For an nn.Sequential it must be a mapping whose `inputs` the first layer gets: "
                "a tensor with one entry a row, or a tuple that begins with one."
            )
        super().__init__(dict(given), len(first))
        has_sequences = first.ndim > (2 if first.is_floating_point() else 1)
        self.row_tokens = first.shape[1] if has_sequences else 1

    def inputs(self, indices: list[int], device: torch.device) -> Any:
        parts = [self._select(part, indices, device) for part in self._parts]
        return tuple(parts) if self._is_tuple else parts[0]

    def roles(self) -> dict[tuple[int, int], bool]:
        """Whether each further input has an entry for each row, by its place and dimensions. One entry suits both."""
        tensors = {
            place: part for place, part in enumerate(self._parts) if isinstance(part, torch.Tensor) and part.ndim
        }
        return {(place, part.ndim): len(part) == self.size for place, part in tensors.items() if len(part) > 1}

    def select(self, indices: list[int], device: torch.device) -> dict[str, Any]:
        own = {"inputs": self.inputs(indices, device)} if "inputs" in self.given else {}
        return super().select(indices, device) | own


def _inputs(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return None
    if not given:
        return torch.empty(0)
    usual = tuple(value for key, value in given.items() if key in _USUAL_INPUTS and value is not None)
    return given.get("inputs", usual[0] if len(usual) == 1 else usual)


@dataclass(frozen=True)
class SequentialMicroBatcher:
    budget: int
    dtype: torch.dtype
    _roles: dict[tuple[int, int], bool] = field(default_factory=dict)

    def split(self, given: Mapping[str, Any], ranks: int, rank: int, has_function: bool) -> LocalBatch:
        if not has_function:
            raise Refusal(
                "An nn.Sequential has no built-in loss. Pass loss=lambda out, rows: plait.Loss(sum=..., count=...), "
                "where `out` is what the last layer returns."
            )
        batch = SequentialBatch(given)
        for (place, ndim), is_per_row in batch.roles().items():
            if self._roles.setdefault((place, ndim), is_per_row) != is_per_row:
                raise Refusal(
                    f"Input {place} has as many entries as there are rows in some batches, where it is cut between "
                    "micro-batches, and not in others. Give a tensor that all rows share a first dimension of 1."
                )
        micro_batches: list[list[int]] = []
        for group in balance(batch.groups, ranks, len)[rank]:
            if not micro_batches or (len(micro_batches[-1]) + len(group)) * batch.row_tokens > self.budget:
                micro_batches.append([])
            micro_batches[-1] += group

        def micro_batch(number: int, device: torch.device, example: Any = None) -> SequentialMicroBatch:
            indices = micro_batches[number] if number < len(micro_batches) else []
            source = batch if batch.size else SequentialBatch(example)
            return SequentialMicroBatch(self._cast(source.inputs(indices or [0], device)), indices)

        tokens = sum(map(len, micro_batches)) * batch.row_tokens

        def example() -> dict[str, Any] | None:
            return {"inputs": batch.inputs([0], torch.device("cpu"))} if batch.size else None

        return LocalBatch(batch, len(micro_batches), tokens, tokens, micro_batch, not batch.size, example)

    def _cast(self, inputs: Any) -> Any:
        """The first tensor is what the layers compute on. The others may be masks or weights, and keep their dtype."""
        if type(inputs) is tuple:
            return self._cast(inputs[0]), *inputs[1:]
        return inputs.detach().to(self.dtype) if inputs.is_floating_point() else inputs
