"""One FSDP unit whose shards live on the host. FSDP gathers from copies, and its gradients leave as they are made."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from plait.compat import fsdp
from plait.parallel.offload import transfers
from plait.parallel.offload.transfers import CopyStreams, PendingCopy
from plait.plan.table import to_local

_ALIGNMENT = 64
_MOMENTS = 2
"""As Adam has. An optimizer's state doesn't exist before its first update."""


@dataclass
class _HostBuffers:
    master: torch.Tensor
    """Padded to the size that all ranks have."""
    narrow: torch.Tensor
    """What is uploaded: the master in the dtype that it is computed with, or the master itself if it has that."""
    room_for_sum: torch.Tensor | None
    gradient: torch.Tensor | None = None
    """What the parameter's `.grad` will be, with its numbers in that room."""


def host_dtypes(slot: fsdp.ManagedParam, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Of the buffers that a shard has on the host."""
    master = slot.parameter.dtype
    narrow = {"narrow": dtype} if master.is_floating_point and master != dtype and not slot.keeps_dtype else {}
    return {"master": master} | narrow | ({"gradient": master} if slot.parameter.requires_grad else {})


class OffloadedUnit:
    def __init__(self, module: Any, slots: list[fsdp.ManagedParam], way: CopyStreams, dtype: torch.dtype) -> None:
        self.module, self._way, self._dtype = module, way, dtype
        self.keeps_copy = False
        """Whether the device's copy stays until the call ends."""
        self.shards = dict(zip(slots, self._lay_out(slots), strict=True))
        self._coming: PendingCopy | None = None
        self._copy: list[torch.Tensor] = []
        self._has_sums = self._is_cast = False

    def _lay_out(self, slots: list[fsdp.ManagedParam]) -> list[_HostBuffers]:
        wanted = [(slot, dtype) for slot in slots for dtype in host_dtypes(slot, self._dtype).values()]
        sizes = [slot.padded_shape.numel() * dtype.itemsize for slot, dtype in wanted]
        starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        memory = self._way.host_memory(starts[-1], self)
        rooms = (
            memory[start : start + size].view(dtype).view(slot.padded_shape)
            for (slot, dtype), start, size in zip(wanted, starts, sizes, strict=False)
        )
        named = ({name: next(rooms) for name in host_dtypes(slot, self._dtype)} for slot in slots)
        return [_HostBuffers(own["master"], own.get("narrow", own["master"]), own.get("gradient")) for own in named]

    def take_over(self, slot: fsdp.ManagedParam) -> None:
        """Of a parameter that has just been given storage on the device, and has no values yet."""
        shard = self.shards[slot]
        if shard.room_for_sum is not None:
            shard.gradient = torch.empty_like(slot.parameter)
            fsdp.relocate(shard.gradient, shard.room_for_sum)
        slot.keep_in(shard.master)

    @property
    def copy_bytes(self) -> int:
        return sum(shard.narrow.nbytes for shard in self.shards.values())

    @property
    def resident_bytes(self) -> int:
        """If all of it lived on the device."""
        return sum(own.master.nbytes * (1 if own.gradient is None else 2 + _MOMENTS) for own in self.shards.values())

    @property
    def has_copy(self) -> bool:
        return bool(self._copy)

    def send_for(self) -> None:
        if self._coming or self._copy:
            return
        if not self._is_cast:  # once a call, since the masters change only between calls
            for shard in self.shards.values():
                shard.narrow.copy_(shard.master)
            self._is_cast = True
        self._coming = self._way.upload([shard.narrow for shard in self.shards.values()])

    def receive(self) -> None:
        self.send_for()
        if self._coming:
            self._copy = self._way.arrived(self._coming)
        self._coming = None
        for slot, copy in zip(self.shards, self._copy, strict=True):
            slot.gather_from(copy)

    def release(self) -> None:
        for buffer in self._way.arrived(self._coming) if self._coming else self._copy:
            transfers.free_storage(buffer)
        self._coming, self._copy = None, []

    def send_gradients(self, reduced: Any) -> PendingCopy | None:
        """Those that FSDP has just reduced, by the event `reduced`. It reduces all of a unit's, or none."""
        trained = {slot: shard.gradient for slot, shard in self.shards.items() if shard.gradient is not None}
        fresh = [to_local(gradient) for slot in trained if (gradient := slot.parameter.grad) is not None]
        if not fresh:
            return None
        for slot in trained:
            slot.parameter.grad = None
        sums = [to_local(gradient) for gradient in trained.values()]
        adds, self._has_sums = self._has_sums, True
        return self._way.download(fresh, sums, adds, reduced)

    def finish(self, with_gradients: bool) -> None:
        for slot, shard in self.shards.items() if with_gradients else ():
            if shard.room_for_sum is not None and not self._has_sums:
                shard.room_for_sum.zero_()
            slot.parameter.grad = shard.gradient
        self._has_sums = self._is_cast = False

    def move_in(self) -> None:
        """To the device for good, with the gradients that it has now."""
        for slot, shard in self.shards.items():
            slot.keep_in(shard.master.to(self._way.device, copy=True))
            if shard.gradient is not None:
                fsdp.relocate(shard.gradient, to_local(shard.gradient).to(self._way.device, copy=True))
