"""One FSDP unit whose shards live on the host. FSDP gathers from copies, and its gradients leave as they are made."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from plait.compat import fsdp
from plait.parallel.offload import transfers
from plait.parallel.offload.transfers import Transfers, Underway
from plait.plan.table import local

_ALIGNMENT = 64
_MOMENTS = 2
"""As Adam has. An optimizer's state doesn't exist before its first update."""


@dataclass
class _Shard:
    slot: fsdp.Slot
    master: torch.Tensor
    """Padded to the size that all ranks have."""
    room_for_sum: torch.Tensor | None
    gradient: torch.Tensor | None = None
    """What the parameter's `.grad` will be, with its numbers in that room."""


class Unit:
    def __init__(self, module: Any, slots: list[fsdp.Slot], way: Transfers, dtype: torch.dtype) -> None:
        self.module, self._way, self._dtype = module, way, dtype
        self.keeps_copy = False
        """Whether the device's copy stays until the call ends."""
        self.shards = dict(zip(slots, self._lay_out(slots), strict=True))
        self._coming: Underway | None = None
        self._copy: list[torch.Tensor] = []
        self._has_sums = False

    def _lay_out(self, slots: list[fsdp.Slot]) -> list[_Shard]:
        wanted = [slot for slot in slots for _ in range(1 + slot.parameter.requires_grad)]
        sizes = [slot.padded_shape.numel() * slot.parameter.element_size() for slot in wanted]
        starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        memory = self._way.host_memory(starts[-1], self)
        rooms = (
            memory[start : start + size].view(slot.parameter.dtype).view(slot.padded_shape)
            for slot, start, size in zip(wanted, starts, sizes, strict=False)
        )
        return [_Shard(slot, next(rooms), next(rooms) if slot.parameter.requires_grad else None) for slot in slots]

    def take_over(self, slot: fsdp.Slot) -> None:
        """Of a parameter that has just been given storage on the device, and has no values yet."""
        shard = self.shards[slot]
        if shard.room_for_sum is not None:
            shard.gradient = torch.empty_like(slot.parameter)
            fsdp.relocate(shard.gradient, shard.room_for_sum)
        slot.keep_in(shard.master)

    @property
    def copy_bytes(self) -> int:
        return sum(shard.master.numel() * self._narrowed(shard.master).itemsize for shard in self.shards.values())

    @property
    def resident_bytes(self) -> int:
        """If all of it lived on the device."""
        return sum(own.master.nbytes * (1 if own.gradient is None else 2 + _MOMENTS) for own in self.shards.values())

    @property
    def has_copy(self) -> bool:
        return bool(self._copy)

    def send_for(self) -> None:
        if not (self._coming or self._copy):
            self._coming = self._way.upload([shard.master for shard in self.shards.values()])

    def receive(self) -> None:
        self.send_for()
        for buffer in self._way.arrived(self._coming) if self._coming else ():
            self._copy.append(buffer.to(self._narrowed(buffer)))
        self._coming = None
        for slot, copy in zip(self.shards, self._copy, strict=True):
            slot.gather_from(copy)

    def release(self) -> None:
        for buffer in self._way.arrived(self._coming) if self._coming else self._copy:
            transfers.release(buffer)
        self._coming, self._copy = None, []

    def send_gradients(self, reduced: Any) -> Underway | None:
        """Those that FSDP has just reduced, by the event `reduced`. It reduces all of a unit's, or none."""
        trained = [shard for shard in self.shards.values() if shard.gradient is not None]
        fresh = [local(gradient) for shard in trained if (gradient := shard.slot.parameter.grad) is not None]
        if not fresh:
            return None
        for shard in trained:
            shard.slot.parameter.grad = None
        sums = [local(shard.gradient) for shard in trained if shard.gradient is not None]
        adds, self._has_sums = self._has_sums, True
        return self._way.download(fresh, sums, adds, reduced)

    def finish(self, with_gradients: bool) -> None:
        for shard in self.shards.values() if with_gradients else ():
            if shard.room_for_sum is not None and not self._has_sums:
                shard.room_for_sum.zero_()
            shard.slot.parameter.grad = shard.gradient
        self._has_sums = False

    def move_in(self) -> None:
        """To the device for good, with the gradients that it has now."""
        for slot, shard in self.shards.items():
            slot.keep_in(shard.master.to(self._way.device, copy=True))
            if shard.gradient is not None:
                fsdp.relocate(shard.gradient, local(shard.gradient).to(self._way.device, copy=True))

    def _narrowed(self, master: torch.Tensor) -> torch.dtype:
        return self._dtype if master.is_floating_point() else master.dtype
