"""One forward pass: `[lanes, length]` tokens, and the way from its tokens back to the batch's rows."""

from dataclasses import dataclass

import numpy as np
import torch

from plait.data.batch import NO_TARGET, Batch
from plait.data.packing import Packing, SampleGroup
from plait.kernels.uploads import Indices, upload


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, torch.Tensor]
    """The model's arguments, each `[lanes, length]`."""
    segment_lengths: list[list[int]]
    """The lengths of each lane's rows. Filler makes rows of its own."""
    indices: list[int]
    """The batch's rows that are here; none in a micro-batch that only keeps a rank in step."""
    width: int
    tokens: Indices
    """Where the real tokens are, in the flattened lanes."""
    row_sizes: list[tuple[int, int]]
    """How many of those, and how many of the targets, belong to each row in turn."""
    token_places: torch.Tensor
    """Where the real tokens are in the flattened `[len(indices), width]`."""
    predictors: Indices
    """Where the tokens before targets are, in the flattened lanes."""
    targets: torch.Tensor
    target_places: torch.Tensor


def collate(batch: Batch, bundle: SampleGroup, packing: Packing, device: torch.device) -> MicroBatch:
    lanes = packing.lanes(bundle)
    length = packing.length(lanes)
    slots = {index: slot for slot, index in enumerate(bundle.indices)}
    # In packed lanes filler is cut into short rows, which no position table is too short for.
    longest_filler = max(2, bundle.longest) if packing.packs_rows else length

    segment_lengths = []
    tokens, sources, places, is_first = [], [], [], []
    for number, lane in enumerate(lanes):
        lengths = [len(row) for row in lane]
        whole, rest = divmod(length - sum(lengths), longest_filler)
        segment_lengths.append(lengths + [longest_filler] * whole + [rest] * (rest > 0))
        tokens.append(number * length + np.arange(sum(lengths)))
        for row in lane:
            sources.append(row.index * batch.width + row.columns)
            places.append(slots[row.index] * batch.width + row.columns)
            is_first.append(np.arange(len(row)) == 0)
    token, source, place, first = (
        np.concatenate([np.zeros(0, int), *parts]) for parts in (tokens, sources, places, is_first)
    )

    def in_lanes(values: np.ndarray) -> np.ndarray:
        flat = np.zeros(len(lanes) * length, dtype=np.int64)
        flat[token] = values.reshape(-1)[source]
        return flat.reshape(len(lanes), length)

    inputs = {"input_ids": in_lanes(batch.input_ids)}
    inputs |= {
        key: in_lanes(batch.per_token[key]) for key in ("position_ids", "token_type_ids") if key in batch.per_token
    }
    if packing.packs_rows:
        inputs["position_ids"] = np.stack(
            [np.concatenate([np.arange(n) for n in lengths]) for lengths in segment_lengths]
        )
    else:
        inputs["attention_mask"] = (np.arange(length) < np.array([lengths[:1] for lengths in segment_lengths])).astype(
            np.int64
        )

    labels = batch.labels.reshape(-1)[source]
    is_target = (labels != NO_TARGET) & (first == 0)

    predictor = token[is_target] - 1
    return MicroBatch(
        inputs={key: upload(value, device) for key, value in inputs.items()},
        segment_lengths=segment_lengths,
        indices=list(bundle.indices),
        width=batch.width,
        tokens=Indices(upload(token, device), token),
        row_sizes=[(len(row), row.targets) for lane in lanes for row in lane],
        token_places=upload(place, device),
        predictors=Indices(upload(predictor, device), predictor),
        targets=upload(labels[is_target], device),
        target_places=upload(place[is_target], device),
    )
