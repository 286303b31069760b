"""A batch as a collator makes it, checked and taken apart into its sequences, without their padding."""

import hashlib
import json
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from plait.data.batch_column import Column
from plait.data.images.rows import IMAGE_INPUTS, ImageKeys, RowImages, images_by_row
from plait.errors import Refusal
from plait.kernels.uploads import upload
from plait.models.vision import TOKEN_TYPES


class BaseBatch:
    """Named values, most of them with an entry for each row."""

    def __init__(self, given: dict[str, Any], size: int) -> None:
        self.given, self.size = given, size
        self.groups = self._groups()

    def fingerprint(self) -> int:
        """Return a hash by which ranks compare their batches. It has 48 bits, which fp64 holds exactly."""
        text = json.dumps([self.groups, sorted(self._comparable().items())], default=_digest, skipkeys=True)
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())

    def select(self, indices: list[int], device: torch.device) -> dict[str, Any]:
        """Return every key of the batch for some of its rows. What has no entry per row is passed whole."""
        return {key: self._select(value, indices, device) for key, value in self._selectable().items()}

    def _comparable(self) -> dict[str, Any]:
        return self.given

    def _selectable(self) -> dict[str, Any]:
        return self.given

    def _select(self, value: Any, indices: list[int], device: torch.device) -> Any:
        if isinstance(value, Mapping):
            return {key: self._select(inner, indices, device) for key, inner in value.items()}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.as_tensor(value)
        if isinstance(value, torch.Tensor):
            own = value[indices] if value.ndim and len(value) == self.size else value
            return upload(own, device)
        if isinstance(value, list | tuple | np.ndarray) and len(value) == self.size:
            picked = [value[index] for index in indices]
            return Column(picked) if isinstance(value, Column) else picked
        return value

    def _groups(self) -> list[list[int]]:
        """Return the indices of the rows that must reach a loss together."""
        keys: Any = self.given.get("group", range(self.size))
        keys = keys.tolist() if isinstance(keys, torch.Tensor | np.ndarray) else keys
        if (
            not isinstance(keys, Sequence)
            or len(keys) != self.size
            or not all(isinstance(key, Hashable) for key in keys)
        ):
            raise Refusal(f"The batch's `group` must have one number or name for each of its {self.size} rows.")
        groups: dict[Hashable, list[int]] = {}
        for index, key in enumerate(keys):
            groups.setdefault(key.item() if isinstance(key, torch.Tensor) else key, []).append(index)
        return list(groups.values())


def _digest(value: Any) -> Any:
    """Return what stands for a value in a batch's fingerprint. Objects of other kinds aren't compared."""
    if isinstance(value, torch.Tensor):
        data = (
            torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).flatten().view(torch.uint8).numpy().data
        )
        return [value.shape, hashlib.blake2b(data).hexdigest()]
    if isinstance(value, RowImages):
        return value.identity()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else None


NO_TARGET = -100

_PER_TOKEN = ("attention_mask", "labels", "position_ids", *TOKEN_TYPES)
_OTHER_MODALITIES = {"video": r".*video.*|second_per_grid_ts", "audio": r".*audio.*|input_(features|values).*"}


@dataclass(frozen=True)
class InputLimits:
    """What a model can be given."""

    vocabulary: int
    positions: int | None = None
    unsupported: frozenset[str] = frozenset()
    """Inputs of the model's forward that plait doesn't pass on."""
    token_types: int | None = None
    outputs: int | None = None
    """How many of the tokens the head scores, and so can be targets."""
    ignores_zero_token_types: bool = False
    images: ImageKeys | None = None
    why_no_images: str = "This model has no vision tower."


class Prefix(NamedTuple):
    """The tokens with which several rows begin. A micro-batch computes them once."""

    name: int
    length: int


@dataclass(frozen=True, eq=False)
class Segment:
    """Tokens that attend to each other: the `columns` of row `index` of the batch."""

    index: int
    columns: np.ndarray
    targets: int
    images: RowImages | None = None
    image_tokens: int = 0
    prefix: Prefix | None = None

    def __len__(self) -> int:
        return len(self.columns)


class Batch(BaseBatch):
    def __init__(self, given: Mapping[str, Any], limits: InputLimits) -> None:
        if not isinstance(given, Mapping) or (given and given.get("input_ids") is None):
            has = f"has the keys {list(given)}" if isinstance(given, Mapping) else f"is a {type(given).__name__}"
            raise Refusal(f"The batch {has}; it must be a mapping with `input_ids` of shape [rows, length].")
        self.given = {key: value for key, value in given.items() if value is not None}
        self.limits = limits
        _refuse_unsupported(self.given, limits)
        if "position_ids" not in self.given and (marks := sorted({"cu_seq_lens_q", "seq_idx"} & self.given.keys())):
            raise Refusal(f"The batch marks packed rows by `{marks[0]}`. plait reads `position_ids`: add those.")
        self.input_ids = _array("input_ids", self.given.get("input_ids", []))
        self.size, self.width = self.input_ids.shape
        self.per_token = {key: self._like_ids(key) for key in _PER_TOKEN if key in self.given}
        self._is_real = self.per_token.get("attention_mask", np.ones_like(self.input_ids)) != 0
        self.labels = self.per_token.get("labels", self.input_ids)
        keys = limits.images
        self._image_keys = {IMAGE_INPUTS, *keys.inputs} & self.given.keys() if keys else set()
        self._is_image = self.input_ids == keys.token_id if keys and self._image_keys else np.zeros_like(self._is_real)
        if self._image_keys:
            self.labels = np.where(self._is_image, NO_TARGET, self.labels)
        self.rows = [row for index in range(self.size) for row in self._rows_in(index)]
        if keys and self._image_keys:
            self._place_images(keys)
        super().__init__(self.given, self.size)
        self._check(limits)

    @property
    def has_plain_positions(self) -> bool:
        """Whether every row counts 0, 1, 2 and so on, as packing needs."""
        positions = self.per_token.get("position_ids")
        return positions is None or all(
            np.array_equal(positions[row.index, row.columns], np.arange(len(row))) for row in self.rows
        )

    def _comparable(self) -> dict[str, Any]:
        arrays = {"input_ids": self.input_ids} | self.per_token
        images = {IMAGE_INPUTS: [row.images for row in self.rows]} if self._image_keys else {}
        return self._without_images() | images | {key: torch.tensor(array) for key, array in arrays.items()}

    def _selectable(self) -> dict[str, Any]:
        return self._without_images() | {
            key: torch.as_tensor(self.given[key]).expand(self.size, self.width)
            for key in ("input_ids", *self.per_token)
            if key in self.given
        }

    def _without_images(self) -> dict[str, Any]:
        return {key: value for key, value in self.given.items() if key not in self._image_keys}

    def _place_images(self, keys: ImageKeys) -> None:
        if keys.has_mrope and not self.has_plain_positions:
            raise Refusal("The batch has `position_ids`, but this model numbers an image's tokens itself. Drop them.")
        if keys.token_types:
            self.per_token.setdefault(keys.token_types, self._is_image.astype(np.int64))
        marks = [self._is_image[row.index, row.columns] for row in self.rows]
        images = images_by_row(self.given, keys, self.size, [row.index for row in self.rows], marks)
        self.rows = [
            replace(row, images=own, image_tokens=int(is_image.sum()))
            for row, own, is_image in zip(self.rows, images, marks, strict=True)
        ]

    def _like_ids(self, key: str) -> np.ndarray:
        array = _array(key, self.given[key])
        if key == "position_ids" and array.shape == (1, self.width):
            return np.broadcast_to(array, self.input_ids.shape)
        if array.shape != self.input_ids.shape:
            raise Refusal(
                f"The batch's `{key}` has shape {list(array.shape)}; "
                f"it must have that of `input_ids`, {list(self.input_ids.shape)}."
            )
        if key == "attention_mask" and not np.isin(array, (0, 1)).all():
            raise Refusal("The batch's `attention_mask` must be 1 at tokens and 0 at padding, and nothing else.")
        return array

    def _rows_in(self, index: int) -> list[Segment]:
        parts = [np.flatnonzero(self._is_real[index])]
        if "position_ids" in self.per_token and "attention_mask" not in self.per_token:
            # As in transformers, positions that start again without a mask mean rows packed by the collator.
            parts = np.split(parts[0], np.flatnonzero(np.diff(self.per_token["position_ids"][index]) != 1) + 1)
        return [
            Segment(index, columns, int((self.labels[index, columns[1:]] != NO_TARGET).sum()))
            for columns in parts
            if len(columns)
        ]

    def _check(self, limits: InputLimits) -> None:
        for key, array, used in (
            ("input_ids", self.input_ids, self._is_real & ~self._is_image),
            ("labels", self.labels, self._is_real & (self.labels != NO_TARGET)),
        ):
            if len(wrong := np.argwhere(used & ((array < 0) | (array >= limits.vocabulary)))):
                raise Refusal(
                    f"Row {wrong[0][0]} of the batch has {array[tuple(wrong[0])]} in `{key}`, but the model's "
                    f"token ids run from 0 to {limits.vocabulary - 1}. Use the model's own tokenizer, or a larger "
                    "model.config.vocab_size."
                )
        is_predicted = self._is_real & (self._is_real.cumsum(1) > 1)
        if len(wrong := np.argwhere(is_predicted & (self.labels >= (limits.outputs or limits.vocabulary)))):
            raise Refusal(
                f"Row {wrong[0][0]} of the batch has the target {self.labels[tuple(wrong[0])]}, which this model "
                "can read but not write, such as an image's placeholder. Take it out of the text, or mask its label."
            )
        types, count = self.per_token.get("token_type_ids"), limits.token_types
        if types is not None and count and ((types < 0) | (types >= count))[self._is_real].any():
            raise Refusal(f"The batch has `token_type_ids` outside the model's table. Use 0 to {count - 1}.")
        positions = self.per_token.get("position_ids")
        if positions is not None and (positions[self._is_real] < 0).any():
            raise Refusal("The batch has negative `position_ids` at real tokens. Count from 0.")
        for row in self.rows:
            needed = len(row) if positions is None else 1 + positions[row.index, row.columns].max()
            if limits.positions is not None and needed > limits.positions:
                raise Refusal(
                    f"Row {row.index} of the batch needs {needed} positions, but the model has {limits.positions}. "
                    f"Cut rows to {limits.positions} tokens, or set model.config.max_position_embeddings={needed}."
                )


def other_modality(key: str) -> str | None:
    """Return "video" or "audio" if a model's input of this name belongs to one."""
    return next((modality for modality, pattern in _OTHER_MODALITIES.items() if re.fullmatch(pattern, key)), None)


def _refuse_unsupported(given: Mapping[str, Any], limits: InputLimits) -> None:
    if not limits.images and (keys := sorted({IMAGE_INPUTS, "pixel_values"} & given.keys())):
        entries = given[keys[0]]
        if not isinstance(entries, list) or any(entry is not None for entry in entries):
            raise Refusal(f"The batch has `{keys[0]}`, but this engine takes no images. {limits.why_no_images}")
    if key := min(limits.unsupported & given.keys(), default=None):
        if modality := other_modality(key):
            raise Refusal(f"The batch has `{key}`, but plait doesn't train on {modality}. Leave those rows out.")
        raise Refusal(f"The batch has `{key}`, which plait doesn't give to the model. Leave it out.")


def _array(key: str, value: Any) -> np.ndarray:
    try:
        tensor = torch.as_tensor(value).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise Refusal(
            f"The batch's `{key}` is no rectangle of numbers ({error}). Pad rows to one length, as a collator does."
        ) from None
    if tensor.shape == (0,):
        return np.zeros((0, 0), dtype=np.int64)
    if key == "position_ids" and tensor.ndim == 1:
        tensor = tensor[None]
    if tensor.ndim != 2:
        raise Refusal(f"The batch's `{key}` has shape {list(tensor.shape)}; it must be [rows, length].")
    if tensor.is_floating_point() and key != "attention_mask" and tensor.numel():
        raise Refusal(f"The batch's `{key}` is {tensor.dtype}; it must hold whole numbers.")
    return (tensor.double() if tensor.is_floating_point() and key == "attention_mask" else tensor.long()).numpy()
