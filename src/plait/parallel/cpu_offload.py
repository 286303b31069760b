"""CPU offload: master weights, their gradients and the optimizer's state stay in the host's memory.

FSDP all-gathers each unit from a copy that is uploaded a block ahead, and gradients are downloaded once reduced.

| `layout.offload` | on the host | the device's copy of a shard |
| optimizer | what trains | is uploaded once a call |
| parameters | all | is uploaded for each use, one block ahead |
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

log = logging.getLogger("plait")


class PendingCopy(NamedTuple):
    buffers: list[torch.Tensor]
    """The buffers on the device."""
    done: Any


def free_storage(buffer: torch.Tensor) -> None:
    buffer.untyped_storage().resize_(0)


class CopyStreams:
    """Copies between host and device that overlap with compute. On the CPU they go between separate buffers, at once.

    Device buffers are made and freed on the compute stream, which waits for a copy before it frees one. So the
    allocator needs no further bookkeeping, and a host that runs ahead takes no more memory.
    """

    def __init__(self, device: torch.device, overlaps: bool) -> None:
        self.device, self._device_module = device, torch.get_device_module(device)
        self._up, self._down = (
            self._device_module.Stream() if overlaps else self._device_module.current_stream() for _ in range(2)
        )
        self._pins = overlaps

    @classmethod
    def to(cls, device: torch.device) -> "CopyStreams":
        return cls(device, device.type == "cuda" and _can_overlap(device))

    def host_memory(self, size: int, owner: object) -> torch.Tensor:
        """Allocate zeroed bytes, pinned while `owner` lives. torch's own pinning rounds up to a power of two."""
        pages = torch.frombuffer(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
        if self._pins and _pin(pages, self.device):
            weakref.finalize(owner, _unpin, pages).atexit = False
        elif self._pins:
            log.warning("The system refuses to pin more of the host's memory, so offload's transfers will be slower.")
            fast_paths.record_failure(FastPath.OFFLOAD_OVERLAP, "the system refuses to pin more of the host's memory")
            self._pins = False
        return pages

    def upload(self, sources: Sequence[torch.Tensor]) -> PendingCopy:
        return self.upload_into([torch.empty_like(source, device=self.device) for source in sources], sources)

    def upload_into(self, buffers: list[torch.Tensor], sources: Sequence[torch.Tensor]) -> PendingCopy:
        if self._pins:
            fast_paths.record_run(FastPath.OFFLOAD_OVERLAP)
        self._up.wait_stream(self._device_module.current_stream())
        with self._device_module.stream(self._up):
            for buffer, source in zip(buffers, sources, strict=True):
                buffer.copy_(source, non_blocking=True)
            return PendingCopy(buffers, self._up.record_event())

    def download(
        self, buffers: list[torch.Tensor], sums: Sequence[torch.Tensor], adds: bool, after: Any
    ) -> PendingCopy:
        """Start copying `buffers` to `sums`. With `adds` they accumulate on the device, so the host never waits."""
        self._down.wait_stream(self._device_module.current_stream())
        if after is not None:
            self._down.wait_event(after)
        with self._device_module.stream(self._down):
            for buffer, total in zip(buffers, sums, strict=True):
                if adds:
                    buffer += total.to(self.device, non_blocking=True)
                total.copy_(buffer, non_blocking=True)
            return PendingCopy(buffers, self._down.record_event())

    def arrived(self, pending: PendingCopy) -> list[torch.Tensor]:
        """Make the current stream wait for a copy, and return its buffers. The host doesn't wait."""
        self._device_module.current_stream().wait_event(pending.done)
        return pending.buffers

    def finish(self) -> None:
        """Wait for all copies, but not for the device's other work. The host may then read and write its buffers."""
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
    def self_check() -> bool:
        transfers = CopyStreams(device, overlaps=True)
        values, sums = transfers.host_memory(2**25, transfers).view(torch.float32).view(2, -1)
        values.uniform_()
        for adds in (False, True):
            (buffer,) = transfers.arrived(transfers.upload([values]))
            transfers.arrived(transfers.download([2 * buffer], [sums], adds, None))
        transfers.finish()
        return torch.equal(sums, 4 * values)

    return passes_self_test(FastPath.OFFLOAD_OVERLAP, self_check, device)


_ALIGNMENT = 64
_NUM_OPTIM_STATES = 2
"""Adam's number of state tensors is assumed, since an optimizer's state doesn't exist before its first update."""


@dataclass
class _HostBuffers:
    master: torch.Tensor
    """The master shard, padded to the size that all ranks have."""
    narrow: torch.Tensor
    """What is uploaded: the master in the dtype that it is computed with, or the master itself if it has that."""
    grad_buffer: torch.Tensor | None
    gradient: torch.Tensor | None = None
    """What the parameter's `.grad` will be, with its values in `grad_buffer`."""


def host_dtypes(param: fsdp.ManagedParam, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the dtype of each buffer that a shard has on the host."""
    master = param.parameter.dtype
    narrow = {"narrow": dtype} if master.is_floating_point and master != dtype and not param.keeps_dtype else {}
    return {"master": master} | narrow | ({"gradient": master} if param.parameter.requires_grad else {})


class OffloadedUnit:
    """An FSDP unit whose shards live on the host."""

    def __init__(self, module: Any, params: list[fsdp.ManagedParam], streams: CopyStreams, dtype: torch.dtype) -> None:
        self.module, self._streams, self._dtype = module, streams, dtype
        self.keeps_copy = False
        """Whether the device's copy stays until the call ends."""
        self.shards = dict(zip(params, self._allocate(params), strict=True))
        self._coming: PendingCopy | None = None
        self._copy: list[torch.Tensor] = []
        self._has_sums = self._is_cast = False

    def _allocate(self, params: list[fsdp.ManagedParam]) -> list[_HostBuffers]:
        wanted = [(param, dtype) for param in params for dtype in host_dtypes(param, self._dtype).values()]
        sizes = [param.padded_shape.numel() * dtype.itemsize for param, dtype in wanted]
        starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        memory = self._streams.host_memory(starts[-1], self)
        views = (
            memory[start : start + size].view(dtype).view(param.padded_shape)
            for (param, dtype), start, size in zip(wanted, starts, sizes, strict=False)
        )
        named = ({name: next(views) for name in host_dtypes(param, self._dtype)} for param in params)
        return [_HostBuffers(own["master"], own.get("narrow", own["master"]), own.get("gradient")) for own in named]

    def take_over(self, param: fsdp.ManagedParam) -> None:
        """Move to the host a parameter that has just been given storage on the device, and has no values yet."""
        shard = self.shards[param]
        if shard.grad_buffer is not None:
            shard.gradient = torch.empty_like(param.parameter)
            fsdp.relocate(shard.gradient, shard.grad_buffer)
        param.keep_in(shard.master)

    @property
    def copy_bytes(self) -> int:
        return sum(shard.narrow.nbytes for shard in self.shards.values())

    @property
    def resident_bytes(self) -> int:
        """The bytes of its weights, gradients and optimizer state, if they all lived on the device."""
        return sum(
            own.master.nbytes * (1 if own.gradient is None else 2 + _NUM_OPTIM_STATES) for own in self.shards.values()
        )

    @property
    def has_copy(self) -> bool:
        return bool(self._copy)

    def prefetch(self) -> None:
        if self._coming or self._copy:
            return
        if not self._is_cast:  # once a call, since the masters change only between calls
            for shard in self.shards.values():
                shard.narrow.copy_(shard.master)
            self._is_cast = True
        self._coming = self._streams.upload([shard.narrow for shard in self.shards.values()])

    def wait_for_upload(self) -> None:
        self.prefetch()
        if self._coming:
            self._copy = self._streams.arrived(self._coming)
        self._coming = None
        for param, copy in zip(self.shards, self._copy, strict=True):
            param.gather_from(copy)

    def release(self) -> None:
        for buffer in self._streams.arrived(self._coming) if self._coming else self._copy:
            free_storage(buffer)
        self._coming, self._copy = None, []

    def download_gradients(self, reduced: Any) -> PendingCopy | None:
        """Start downloading the gradients that are ready at the event `reduced`. FSDP reduces all or none of them."""
        trained = {param: shard.gradient for param, shard in self.shards.items() if shard.gradient is not None}
        fresh = [to_local(gradient) for param in trained if (gradient := param.parameter.grad) is not None]
        if not fresh:
            return None
        for param in trained:
            param.parameter.grad = None
        sums = [to_local(gradient) for gradient in trained.values()]
        adds, self._has_sums = self._has_sums, True
        return self._streams.download(fresh, sums, adds, reduced)

    def finish(self, with_gradients: bool) -> None:
        if with_gradients:
            for param, shard in self.shards.items():
                if shard.grad_buffer is not None and not self._has_sums:
                    shard.grad_buffer.zero_()
                param.parameter.grad = shard.gradient
        self._has_sums = self._is_cast = False

    def move_to_device(self) -> None:
        """Move the unit to the device for good, with the gradients that it has now."""
        for param, shard in self.shards.items():
            param.keep_in(shard.master.to(self._streams.device, copy=True))
            if shard.gradient is not None:
                fsdp.relocate(shard.gradient, to_local(shard.gradient).to(self._streams.device, copy=True))


Costs = dict[str, tuple[int, int]]
"""For each unit, the bytes of its device copy and the bytes of all its state."""


class Offload:
    """Decides which FSDP units live on the host, and hooks their copies into FSDP's all-gathers and reductions."""

    def __init__(
        self, modules: Mapping[str, Any], mode: str, reshards_blocks: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`modules` are the FSDP units by path: the blocks in their order, and the root."""
        self._streams = CopyStreams.to(device)
        self._order = sorted(modules, key=bool)
        self._units: dict[str, OffloadedUnit] = {}
        self._prefetched: OffloadedUnit | None = None
        self._download: PendingCopy | None = None
        self.is_placed = mode != "auto"
        offloaded = {
            name: [own for own in fsdp.managed_params(module) if mode != "optimizer" or own.parameter.requires_grad]
            for name, module in modules.items()
        }
        run_on_all("Engine", lambda: _check_host([own for params in offloaded.values() for own in params], mode, dtype))
        for name, module in modules.items():
            if params := offloaded[name]:
                self._units[name] = OffloadedUnit(module, params, self._streams, dtype)
                self._units[name].keeps_copy = mode == "optimizer" and reshards_blocks and name != ""
                fsdp.around_gathering(module, partial(self._before_gather, name), partial(self._after_gather, name))
                fsdp.after_reduction(module, partial(self._after_reduction, name))

    def take_over(self, name: str, param: fsdp.ManagedParam) -> None:
        if (unit := self._units.get(name)) and param in unit.shards:
            unit.take_over(param)

    @property
    def streamed_bytes(self) -> int:
        """The most that streamed units take on the device: the root and two blocks, with their gradients."""
        sizes = {name: unit.resident_bytes for name, unit in self._units.items()}
        return sizes.pop("", 0) + 2 * max(sizes.values(), default=0)

    @property
    def optimizer_state_bytes(self) -> int:
        """What the optimizer's state takes of the host, once it exists."""
        shards = (shard for unit in self._units.values() for shard in unit.shards.values())
        return _NUM_OPTIM_STATES * sum(shard.master.nbytes for shard in shards if shard.gradient is not None)

    def finish(self, with_gradients: bool) -> None:
        """End a call. No device copy outlasts it, so none can be stale."""
        self._wait_for_download()
        for unit in self._units.values():
            unit.release()
        self._prefetched = None
        self._streams.finish()
        for unit in self._units.values():
            unit.finish(with_gradients)

    def choose_placement(self, free_bytes: float) -> None:
        """Keep as much on the device as fits into `room` bytes."""
        costs = {name: (unit.copy_bytes, unit.resident_bytes) for name, unit in self._units.items()}
        copied, resident = _place_units(all_gather_call("step", lambda: (free_bytes, costs)))
        for name in costs:
            self._units[name].keeps_copy = name in copied
            if name in resident:
                self._units.pop(name).move_to_device()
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
            unit.wait_for_upload()
        place = self._order.index(name) + (-1 if is_backward else 1)
        following = self._units.get(self._order[place]) if 0 < place < len(self._order) else None
        if self._prefetched and self._prefetched not in (unit, following) and not self._prefetched.keeps_copy:
            self._prefetched.release()  # a pipeline has turned to another stage
        self._prefetched = following if following and not fsdp.is_gathered(following.module) else None
        if self._prefetched:
            self._prefetched.prefetch()
        return is_new

    def _after_gather(self, name: str) -> None:
        if (unit := self._units.get(name)) and (not unit.keeps_copy or fsdp.stays_gathered(unit.module)):
            unit.release()

    def _after_reduction(self, name: str, reduced: Any) -> None:
        if (unit := self._units.get(name)) and (download := unit.download_gradients(reduced)):
            self._wait_for_download()  # those of the block before, which have had this one's backward pass to leave
            self._download = download

    def _wait_for_download(self) -> None:
        if self._download:
            for buffer in self._streams.arrived(self._download):
                free_storage(buffer)
        self._download = None


def _check_host(params: list[fsdp.ManagedParam], mode: str, dtype: torch.dtype) -> None:
    """Refuse what the host's memory can't hold, since the system would kill the rank without a message."""
    sizes: Counter[str] = Counter()
    for param in params:
        sizes.update(
            {name: param.padded_shape.numel() * own.itemsize for name, own in host_dtypes(param, dtype).items()}
        )
    weights, gradients = (sizes["master"] + sizes["narrow"]) / 2**30, sizes["gradient"] / 2**30
    free_bytes = memory.capacity(torch.device("cpu")) / 2**30
    if weights + gradients > free_bytes:
        raise Refusal(
            f"layout.offload={mode} needs {weights + gradients:.1f} GiB of the host for weights and gradients, "
            f"and a rank's share is {free_bytes:.1f} GiB. Use more machines, or train less, as with model.lora=true."
        )
    if weights + 3 * gradients > free_bytes and mode != "auto":
        log.warning("Adam's state may not fit the host beside the weights. layout.offload=auto uses the device too.")


def _place_units(ranks: list[tuple[float, Costs]]) -> tuple[set[str], set[str]]:
    """Choose the units whose device copies stay, which saves most traffic, and then those that move to the device.

    All holders of a unit decide alike: the host's and the device's optimizers round differently.
    """
    free, names = (
        [free_bytes for free_bytes, _ in ranks],
        list(dict.fromkeys(name for _, costs in ranks for name in costs)),
    )

    def takes(needs: list[int]) -> bool:
        if fits := all(need <= free_bytes or not need for need, free_bytes in zip(needs, free, strict=True)):
            free[:] = (free_bytes - need for need, free_bytes in zip(needs, free, strict=True))
        return fits

    sizes = {name: [costs.get(name, (0, 0)) for _, costs in ranks] for name in names}
    copied = {name for name in names if name and takes([copy for copy, _ in sizes[name]])}
    return copied, {name for name in names if takes([whole - copy * (name in copied) for copy, whole in sizes[name]])}
