"""One context rank's shard of a micro-batch: what its model gets, and how a loss still sees whole rows.

Every context rank computes the whole loss, and FSDP adds up their gradients. So each backward starts from a rank's
share of the loss, which is right for what all compute alike, such as a value head. The gradients of a rank's own tokens
are the sum of the ranks' equal shares, which takes no collective.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from plait import seeds
from plait.data.packing import MicroBatch
from plait.distributed.comm import Group, with_adjoint
from plait.kernels.attention import packed_lengths
from plait.kernels.uploads import Indices, upload, upload_batched
from plait.parallel.context.attention import ContextAttention
from plait.parallel.context.scans import ContextSequences
from plait.parallel.context.zigzag import Zigzag
from plait.parallel.output import ActivationLayout, SelectedTokens, TokenShard


class ContextShard(TokenShard):
    """With `shards_inputs` the model gets only this rank's ids and positions. Otherwise hooks shard its blocks."""

    def __init__(
        self,
        micro_batch: MicroBatch,
        group: Group,
        shards_inputs: bool,
        exchanges_attention: bool,
        gathers_kv: bool | None,
    ) -> None:
        ids = micro_batch.inputs["input_ids"]
        self.zigzag, self._group, self._shards_inputs = Zigzag(group, ids.shape[1]), group, shards_inputs
        self._device, self._exchanges_attention, self._gathers_kv = ids.device, exchanges_attention, gathers_kv
        whole = {"position_ids": torch.arange(ids.shape[1], device=ids.device).expand_as(ids)} | micro_batch.inputs
        self.positions = whole["position_ids"]
        own = {key: self.zigzag.own(value, dim=1) for key, value in whole.items()}
        self.local = replace(micro_batch, inputs=own, tokens=self.locate(micro_batch.tokens)[1])
        # Padding ends a sequence, so no token sees it. A shard's mask would send ranks down different paths.
        unmasked = {key: value for key, value in own.items() if key != "attention_mask"}
        self.inputs = unmasked if shards_inputs else micro_batch.inputs

    def locate(self, indices: Indices) -> tuple[Tensor, Indices]:
        """Return which of the micro-batch's tokens at `indices` this rank has, and their indices in its shard."""
        found, local = self.zigzag.locate(indices.on_host)
        places, on_device = upload_batched([found, local], self._device)
        return places, Indices(on_device, local)

    @contextmanager
    def running(self, segment_lengths: list[list[int]]) -> Iterator[None]:
        distribute = ContextAttention(self.zigzag, self._gathers_kv) if self._exchanges_attention else None
        # Dropout differs between the shards, and afterwards a loss draws the same numbers on all.
        with (
            seeds.keyed(torch.initial_seed(), "context", self._group.rank, device=self._device),
            packed_lengths(segment_lengths, distribute),
        ):
            yield

    def sequences(self, segment_lengths: list[list[int]]) -> ContextSequences:
        return ContextSequences(self.zigzag, segment_lengths, self._device, self.local.is_packed)

    def own_inputs(self, values: Tensor, dim: int) -> Tensor:
        return self.zigzag.own(values, dim) if self._shards_inputs else values

    def own_inputs_among(self, indices: np.ndarray) -> Tensor | None:
        return upload(self.zigzag.locate(indices)[0], self._device) if self._shards_inputs else None

    def own_outputs(self, outputs: Tensor) -> Tensor:
        return outputs if self._shards_inputs else self.zigzag.own(outputs, dim=1)

    def all_gather(self, values: Tensor) -> Tensor:
        zigzag = self.zigzag
        return with_adjoint(
            values.unflatten(0, (-1, zigzag.shard_size)),
            lambda shard: zigzag.join(self._group.all_gather(shard), dim=1),
            lambda grad: zigzag.own(grad, dim=1) * self._group.size,
        ).flatten(0, 1)

    def around(self, activations: ActivationLayout) -> ActivationLayout:
        return _ContextActivations(self, activations)

    def share_of(self, loss: Tensor) -> Tensor:
        return with_adjoint(loss, lambda loss: loss, lambda grad: grad / self._group.size)


class _ContextActivations(ActivationLayout):
    """Each context rank runs the LM head on its own tokens, which its tensor ranks may shard further."""

    is_sharded = True

    def __init__(self, shard: ContextShard, inner: ActivationLayout) -> None:
        self._shard, self._inner, self._group = shard, inner, shard.zigzag.group

    def select_tokens(self, states: Tensor, indices: Indices) -> SelectedTokens:
        places, local = self._shard.locate(indices)
        inner = self._inner.select_tokens(states, local)
        return _ContextTokens(inner.states, inner, places, len(indices.on_host), self._group)

    def whole(self, states: Tensor, indices: Indices) -> Tensor:
        places, local = self._shard.locate(indices)
        return _from_all_ranks(self._inner.whole(states, local), places, len(indices.on_host), self._group)


@dataclass(frozen=True)
class _ContextTokens(SelectedTokens):
    states: Tensor
    inner: SelectedTokens
    places: Tensor
    count: int
    group: Group

    def own(self, targets: Tensor) -> Tensor:
        return self.inner.own(targets[self.places])

    def like_states(self, values: Tensor) -> Tensor:
        return self.inner.like_states(values[self.places])

    def whole(self, values: Tensor) -> Tensor:
        return _from_all_ranks(self.inner.whole(values), self.places, self.count, self.group)

    def total(self, value: Tensor) -> Tensor:
        return _all_reduce(self.inner.total(value), self.group)


def _from_all_ranks(values: Tensor, places: Tensor, count: int, group: Group) -> Tensor:
    return _all_reduce(values.new_zeros(count, *values.shape[1:]).index_put_((places,), values), group)


def _all_reduce(values: Tensor, group: Group) -> Tensor:
    return with_adjoint(values, group.all_reduce, lambda grad: grad * group.size)
