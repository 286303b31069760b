"""Giving a micro-batch's images to the model's own forward.

The forward calls its `get_image_features`, which is intercepted here. The first stage runs the tower, a few rows at a
time. Later stages load no images: they are sent the positions, and the features if their layers read them. A context
rank that has only a shard of the ids gets only those tokens' features.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from plait import compat
from plait.data.images.rows import LoadedImages, RowImages
from plait.data.images.split import ImageInputs
from plait.data.packing import ImageRow, MicroBatch
from plait.distributed.comm import alias
from plait.errors import Refusal
from plait.kernels.uploads import upload
from plait.models.vision import Chunks, Vision, by_token, image_token_id, map_features, mrope_positions
from plait.parallel.output import TokenShard

TOKENS_PER_CALL = 1024
"""Rows share a call of the tower up to this many image tokens. Some towers make one mask over all their patches."""


class SentImages(NamedTuple):
    """What later stages need of a micro-batch's images."""

    positions: Tensor | None = None
    inputs: dict[str, Tensor] | None = None
    """They have no pixels, and only make the forward ask for the features."""
    features: Any = None


@dataclass(eq=False)
class SharedImages(LoadedImages):
    """Images on which the tower runs once, in a call of their own, however many rows and passes have them."""

    features: Any = None


class ImageEncoder:
    def __init__(self, model: Any, vision: Vision, dtype: torch.dtype, tokens_per_call: int = TOKENS_PER_CALL) -> None:
        self._model, self._vision, self._dtype = model, vision, dtype
        self._tokens_per_call = tokens_per_call if vision.joins_rows else 0
        self._token = image_token_id(model.config)
        trained = [name for name, own in model.named_parameters() if own.requires_grad and vision.contains(name)]
        self._trains, trains_tower = bool(trained), any(map(vision.in_tower, trained))
        # A batch norm's statistics would depend on which rows share a rank.
        self._in_eval_mode = [
            module
            for name, module in model.named_modules()
            if vision.contains(name) and (compat.is_batch_norm(module) or (vision.in_tower(name) and not trains_tower))
        ]

    def keep_eval_mode(self) -> None:
        for module in self._in_eval_mode:
            module.training = False

    @contextmanager
    def on_first_stage(
        self, micro: MicroBatch, shard: TokenShard, sends_features: bool, send: Callable[[tuple[Any, ...]], None]
    ) -> Iterator[dict[str, Any]]:
        """Yield the further arguments of the model's forward, which runs inside."""
        with ExitStack() as stack:
            if self._trains and torch.is_grad_enabled():
                stack.enter_context(self._model.get_input_embeddings().register_forward_hook(_require_grad))
            if not micro.images:
                yield {}
                return
            rows = _sharing_images(micro.images)
            loaded = [row.images.load() for row in rows]
            positions = self._positions(micro, shard, loaded) if self._vision.has_mrope else None
            calls = self._group(rows, loaded, micro.targets.device)
            send((positions,))

            def encode(get_features: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                tower = partial(_call_with, get_features, args, kwargs, calls[0][0])
                outputs = [_features_of(own[0].images, partial(self._run, tower, inputs, own)) for inputs, own in calls]
                features = map_features(partial(_concatenate, [rows for _, rows in calls]), outputs)
                if (own := shard.own_inputs_among(self._image_tokens(micro))) is not None:
                    features = map_features(partial(_select, own), [features])
                if sends_features:
                    send((positions, _without_pixels(calls[0][0]), features))
                return features

            stack.enter_context(self._intercepting(encode))
            yield calls[0][0] | _position_ids(positions)

    @contextmanager
    def on_later_stage(self, sent: SentImages) -> Iterator[dict[str, Any]]:
        with self._intercepting(lambda *args, **kwargs: sent.features):
            yield (sent.inputs or {}) | _position_ids(sent.positions)

    @contextmanager
    def _intercepting(self, call: Callable[..., Any]) -> Iterator[None]:
        encoder = self._model.get_submodule(self._vision.encoder)
        vars(encoder)["get_image_features"] = partial(call, encoder.get_image_features)
        try:
            yield
        finally:
            del vars(encoder)["get_image_features"]

    def _run(self, tower: Callable[[ImageInputs], Any], inputs: ImageInputs, rows: Sequence[ImageRow]) -> Any:
        """A lone image token goes in twice, since some models squeeze its dimension away, as Mistral 3 does."""
        if sum(row.image_tokens for row in rows) > 1 or not self._vision.joins_rows:
            return tower(inputs)
        twice = tower({key: torch.cat([own, own]) for key, own in inputs.items()})
        return map_features(lambda of_one: of_one[0][:1], [twice])

    def _group(
        self, rows: Sequence[ImageRow], loaded: Sequence[ImageInputs], device: torch.device
    ) -> list[tuple[dict[str, Tensor], list[ImageRow]]]:
        """Return the inputs and the rows of each call of the tower. Rows join if their inputs need no padding."""
        groups: list[list[int]] = []
        shapes = [{key: own.shape[1:] for key, own in inputs.items()} for inputs in loaded]
        for index, row in enumerate(rows):
            held = sum(rows[other].image_tokens for other in groups[-1]) if groups else 0
            fits = groups and shapes[index] == shapes[index - 1] and held + row.image_tokens <= self._tokens_per_call
            if fits and not any(isinstance(own.images, SharedImages) for own in (rows[index - 1], row)):
                groups[-1].append(index)
            else:
                groups.append([index])

        @cache
        def joined(*parts: Tensor) -> Tensor:
            values = torch.cat(parts) if parts[1:] else parts[0]
            return upload(values.to(self._dtype) if values.is_floating_point() else values, device)

        def inputs_of(group: list[int]) -> dict[str, Tensor]:
            return {key: joined(*(loaded[index][key] for index in group)) for key in loaded[group[0]]}

        return [(inputs_of(group), [rows[index] for index in group]) for group in groups]

    def _positions(self, micro: MicroBatch, shard: TokenShard, loaded: Sequence[ImageInputs]) -> Tensor:
        """The model would number a packed sequence as one row, and sync with the GPU for each image."""
        plain = torch.stack([torch.cat([*map(torch.arange, lengths)]) for lengths in micro.segment_lengths])
        by_row = [
            mrope_positions(self._model, self._vision, torch.from_numpy(row.ids), on_host(inputs))
            for row, inputs in zip(micro.images, loaded, strict=True)
        ]
        positions = plain.flatten().repeat(len(by_row[0]), 1)
        for row, own in zip(micro.images, by_row, strict=True):
            positions[:, row.start : row.start + len(row.ids)] = own
        positions = positions.unflatten(1, plain.shape)
        if self._vision.has_text_positions:
            positions = torch.cat([plain[None], positions])
        return upload(shard.own_inputs(positions, dim=2), micro.targets.device)

    def _image_tokens(self, micro: MicroBatch) -> np.ndarray:
        return np.concatenate([row.start + np.flatnonzero(row.ids == self._token) for row in micro.images])


def _require_grad(_: nn.Module, args: Any, embeddings: Tensor) -> Tensor:
    """Backward must go as deep without an image as with one, or ranks would reach FSDP's collectives out of step."""
    return embeddings if embeddings.requires_grad else alias(embeddings.detach().requires_grad_())


def _sharing_images(rows: Sequence[ImageRow]) -> list[ImageRow]:
    """The two sides of a pair have the same images, as have the samples of a prompt."""
    counts = Counter(id(row.images) for row in rows if not isinstance(row.images, SharedImages))
    repeated = {id(row.images): row.images for row in rows if counts[id(row.images)] > 1}
    shared = {key: SharedImages(images.load()) for key, images in repeated.items()}
    return [replace(row, images=shared.get(id(row.images), row.images)) for row in rows]


def _features_of(images: RowImages, run_tower: Callable[[], Any]) -> Any:
    if not isinstance(images, SharedImages):
        return run_tower()
    if images.features is None:
        images.features = map_features(lambda of_one: of_one[0], [run_tower()])
    return images.features


def _call_with(call: Callable[..., Any], args: Any, kwargs: Any, old: ImageInputs, new: ImageInputs) -> Any:
    """Call as the model's forward has, but with `new` in the place of `old`."""
    if new is not old and not any(own is old["pixel_values"] for own in (*args, *kwargs.values())):
        raise Refusal(
            "The model's forward changes `pixel_values` before its tower reads them, so plait can't give the tower "
            "each row's own. Train it on text."
        )
    swaps = {id(tensor): new.get(key) for key, tensor in old.items()}
    return call(*(swaps.get(id(own), own) for own in args), **{k: swaps.get(id(own), own) for k, own in kwargs.items()})


def _concatenate(rows_by_call: Sequence[Sequence[ImageRow]], by_call: Sequence[Chunks]) -> Chunks:
    for rows, chunks in zip(rows_by_call, by_call, strict=True):
        count = sum(chunk.shape[:-1].numel() for chunk in ([chunks] if isinstance(chunks, Tensor) else chunks))
        if count != (tokens := sum(row.image_tokens for row in rows)):
            raise Refusal(
                f"Row {' or '.join(str(row.index) for row in rows)} of the batch has images that don't fit its tokens: "
                f"{count} features for {tokens} image tokens. Take the tokens from the model's processor, and cut none."
            )
    if not isinstance(first := by_call[0], Tensor):
        return _like(first, [chunk for chunks in by_call for chunk in chunks])
    return torch.cat(by_call) if by_call[1:] else first  # type: ignore[arg-type]


def _select(own: Tensor, of_one: Sequence[Chunks]) -> Chunks:
    (chunks,) = of_one
    features = by_token(chunks)[own]
    return features[(None,) * (chunks.ndim - 2)] if isinstance(chunks, Tensor) else _like(chunks, [features])


def _like(chunks: Sequence[Tensor], tensors: list[Tensor]) -> Sequence[Tensor]:
    return tuple(tensors) if isinstance(chunks, tuple) else tensors


def _without_pixels(inputs: ImageInputs) -> dict[str, Tensor]:
    return {key: own[:0].clone() if key.startswith("pixel") else own for key, own in inputs.items()}


def on_host(inputs: ImageInputs) -> dict[str, Tensor]:
    return {key: own.cpu() for key, own in inputs.items() if not key.startswith("pixel")}


def _position_ids(positions: Tensor | None) -> dict[str, Tensor]:
    return {} if positions is None else {"position_ids": positions}
