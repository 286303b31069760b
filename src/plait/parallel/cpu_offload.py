"""Which units live on the host, and when their weights and gradients travel.

| `layout.offload` | on the host | the device's copy of a shard |
| optimizer | what trains | comes once a call |
| parameters | all | comes for each use, one block ahead |
| auto | all, until the first step has shown what fits | either |
"""

import logging
import mmap
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from plait import fast_paths
from plait.compat import fsdp
from plait.distributed import memory
from plait.distributed.sync import all_gather_call, run_on_all
from plait.errors import Refusal
from plait.fast_paths import FastPath
from plait.parallel.sharding import to_local
from plait.self_test import passes_self_test

# Copies between host and device that run beside compute. On the CPU they go between separate buffers, at once.
#
# Device buffers are made and released on the computing stream, which waits for a copy before it lets one go. So the
# allocator needs no further bookkeeping, and a host that runs ahead takes no more memory.


log = logging.getLogger("plait")


class PendingCopy(NamedTuple):
    buffers: list[torch.Tensor]
    """Those on the device."""
    done: Any


def free_storage(buffer: torch.Tensor) -> None:
    buffer.untyped_storage().resize_(0)


class CopyStreams:
    def __init__(self, device: torch.device, overlaps: bool) -> None:
        self.device, self._kind = device, torch.get_device_module(device)
        self._up, self._down = (self._kind.Stream() if overlaps else self._kind.current_stream() for _ in range(2))
        self._pins = overlaps

    @classmethod
    def to(cls, device: torch.device) -> "CopyStreams":
        return cls(device, device.type == "cuda" and _can_overlap(device))

    def host_memory(self, size: int, owner: object) -> torch.Tensor:
        """Zero bytes, pinned while `owner` lives. torch's own pinning would round each size up to a power of two."""
        pages = torch.frombuffer(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        if self._pins and _pin(pages, self.device):
            weakref.finalize(owner, _unpin, pages).atexit = False
        elif self._pins:
            log.warning("The system refuses to pin more of the host's memory, so offload's transfers will be slower.")
            fast_paths.record_failure(FastPath.OFFLOAD_OVERLAP, "the system refuses to pin more of the host's memory")
            self._pins = False
        return pages

    def upload(self, sources: Sequence[torch.Tensor]) -> PendingCopy:
        if self._pins:
            fast_paths.record_run(FastPath.OFFLOAD_OVERLAP)
        buffers = [torch.empty_like(source, device=self.device) for source in sources]
        self._up.wait_stream(self._kind.current_stream())
        with self._kind.stream(self._up):
            for buffer, source in zip(buffers, sources, strict=True):
                buffer.copy_(source, non_blocking=True)
            return PendingCopy(buffers, self._up.record_event())

    def download(
        self, buffers: list[torch.Tensor], sums: Sequence[torch.Tensor], adds: bool, after: Any
    ) -> PendingCopy:
        """With `adds`, the sums so far come up and are added on the device, so that the host needn't wait for any."""
        self._down.wait_stream(self._kind.current_stream())
        if after is not None:
            self._down.wait_event(after)
        with self._kind.stream(self._down):
            for buffer, total in zip(buffers, sums, strict=True):
                if adds:
                    buffer += total.to(self.device, non_blocking=True)
                total.copy_(buffer, non_blocking=True)
            return PendingCopy(buffers, self._down.record_event())

    def arrived(self, underway: PendingCopy) -> list[torch.Tensor]:
        """For the device, which waits if it must. The host goes on."""
        self._kind.current_stream().wait_event(underway.done)
        return underway.buffers

    def finish(self) -> None:
        """After this the host may read and write its buffers. It doesn't wait for the rest of the device's work."""
        if self.device.type == "cuda":
            self._down.wait_stream(self._up)
            self._down.synchronize()


def _pin(pages: torch.Tensor, device: torch.device) -> bool:
    if not int(torch.cuda.cudart().cudaHostRegister(pages.data_ptr(), len(pages), 0)):
        return True
    with suppress(RuntimeError):  # CUDA keeps the error, and torch raises it after whichever kernel comes next
        torch.ones(1, device=device)
    return False


def _unpin(pages: torch.Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(pages.data_ptr())


@cache
def _can_overlap(device: torch.device) -> bool:
    def trial() -> bool:
        transfers = CopyStreams(device, overlaps=True)
        values, sums = transfers.host_memory(2**25, transfers).view(torch.float32).view(2, -1)
        values.uniform_()
        for adds in (False, True):
            (buffer,) = transfers.arrived(transfers.upload([values]))
            transfers.arrived(transfers.download([2 * buffer], [sums], adds, None))
        transfers.finish()
        return torch.equal(sums, 4 * values)

    return passes_self_test(FastPath.OFFLOAD_OVERLAP, trial, device)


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
            free_storage(buffer)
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


Costs = dict[str, tuple[int, int]]
"""By unit, the bytes of its copy, and those of all its state."""


class Offload:
    def __init__(
        self, modules: Mapping[str, Any], mode: str, gathers_often: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`modules` are the FSDP units by path: the blocks in their order, and the root."""
        self._way = CopyStreams.to(device)
        self._order = sorted(modules, key=bool)
        self._units: dict[str, OffloadedUnit] = {}
        self._ahead: OffloadedUnit | None = None
        self._leaving: PendingCopy | None = None
        self.is_placed = mode != "auto"
        taken = {
            name: [own for own in fsdp.managed_params(module) if mode != "optimizer" or own.parameter.requires_grad]
            for name, module in modules.items()
        }
        run_on_all("Engine", lambda: _check_host([own for slots in taken.values() for own in slots], mode, dtype))
        for name, module in modules.items():
            if slots := taken[name]:
                self._units[name] = OffloadedUnit(module, slots, self._way, dtype)
                self._units[name].keeps_copy = mode == "optimizer" and gathers_often and name != ""
                fsdp.around_gathering(module, partial(self._before_gather, name), partial(self._after_gather, name))
                fsdp.after_reduction(module, partial(self._after_reduction, name))

    def take_over(self, name: str, slot: fsdp.ManagedParam) -> None:
        if (unit := self._units.get(name)) and slot in unit.shards:
            unit.take_over(slot)

    @property
    def streamed_bytes(self) -> int:
        """The most that is on the device of what is streamed: the root, and two blocks, with their gradients."""
        sizes = {name: unit.resident_bytes for name, unit in self._units.items()}
        return sizes.pop("", 0) + 2 * max(sizes.values(), default=0)

    def finish(self, with_gradients: bool) -> None:
        """At the end of a call. No copy outlasts it, so none can be stale."""
        self._await_gradients()
        for unit in self._units.values():
            unit.release()
        self._ahead = None
        self._way.finish()
        for unit in self._units.values():
            unit.finish(with_gradients)

    def choose_placement(self, room: float) -> None:
        """Keep as much on the device as fits into `room` bytes."""
        costs = {name: (unit.copy_bytes, unit.resident_bytes) for name, unit in self._units.items()}
        copied, resident = _place_units(all_gather_call("step", lambda: (room, costs)))
        for name in costs:
            self._units[name].keeps_copy = name in copied
            if name in resident:
                self._units.pop(name).move_in()
        self.is_placed = True
        moved, total = (sum(costs[name][1] for name in costs if name in own) for own in (resident, costs))
        log.info(
            "Offload: %.1f of %.1f GiB of weights and their state stay on the device. Of the other blocks, "
            "%d come once a step and %d for each use.",
            *(moved / 2**30, total / 2**30, len(copied & self._units.keys()), len(self._units.keys() - copied - {""})),
        )

    def _before_gather(self, name: str, is_backward: bool) -> bool:
        unit = self._units.get(name)
        # A gather from a copy that was there before needn't wait for compute, and so runs beside it.
        is_new = unit is not None and not (unit.keeps_copy and unit.has_copy)
        if unit and is_new:
            unit.receive()
        place = self._order.index(name) + (-1 if is_backward else 1)
        following = self._units.get(self._order[place]) if 0 < place < len(self._order) else None
        if self._ahead and self._ahead not in (unit, following) and not self._ahead.keeps_copy:
            self._ahead.release()  # a pipeline has turned to another stage
        self._ahead = following if following and not fsdp.is_gathered(following.module) else None
        if self._ahead:
            self._ahead.send_for()
        return is_new

    def _after_gather(self, name: str) -> None:
        if (unit := self._units.get(name)) and (not unit.keeps_copy or fsdp.stays_gathered(unit.module)):
            unit.release()

    def _after_reduction(self, name: str, reduced: Any) -> None:
        if (unit := self._units.get(name)) and (leaving := unit.send_gradients(reduced)):
            self._await_gradients()  # those of the block before, which have had this one's backward pass to leave
            self._leaving = leaving

    def _await_gradients(self) -> None:
        for buffer in self._way.arrived(self._leaving) if self._leaving else ():
            free_storage(buffer)
        self._leaving = None


def _check_host(slots: list[fsdp.ManagedParam], mode: str, dtype: torch.dtype) -> None:
    """The system would kill the rank without a word."""
    sizes: Counter[str] = Counter()
    for slot in slots:
        sizes.update({name: slot.padded_shape.numel() * own.itemsize for name, own in host_dtypes(slot, dtype).items()})
    weights, gradients = (sizes["master"] + sizes["narrow"]) / 2**30, sizes["gradient"] / 2**30
    room = memory.capacity(torch.device("cpu")) / 2**30
    if weights + gradients > room:
        raise Refusal(
            f"layout.offload={mode} needs {weights + gradients:.1f} GiB of the host for weights and gradients, "
            f"and a rank's share is {room:.1f} GiB. Use more machines, or train less, as with model.lora=true."
        )
    if weights + 3 * gradients > room and mode != "auto":
        log.warning("Adam's state may not fit the host beside the weights. layout.offload=auto uses the device too.")


def _place_units(ranks: list[tuple[float, Costs]]) -> tuple[set[str], set[str]]:
    """The units whose copies stay, since those save the most traffic for their bytes, and then those that move in.

    All holders of a unit decide alike: the host's and the device's optimizers round differently.
    """
    rooms, names = [room for room, _ in ranks], list(dict.fromkeys(name for _, costs in ranks for name in costs))

    def takes(needs: list[int]) -> bool:
        if fits := all(need <= room or not need for need, room in zip(needs, rooms, strict=True)):
            rooms[:] = (room - need for need, room in zip(needs, rooms, strict=True))
        return fits

    sizes = {name: [costs.get(name, (0, 0)) for _, costs in ranks] for name in names}
    copied = {name for name in names if name and takes([copy for copy, _ in sizes[name]])}
    return copied, {name for name in names if takes([whole - copy * (name in copied) for copy, whole in sizes[name]])}
