"""Copies between host and device that run beside compute. On the CPU they go between separate buffers, at once.

Device buffers are made and released on the computing stream, which waits for a copy before it lets one go. So the
allocator needs no further bookkeeping, and a host that runs ahead takes no more memory.
"""

import logging
import mmap
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch

from plait.kernels import paths
from plait.kernels.check import passes_self_test
from plait.kernels.paths import FastPath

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
            paths.record_failure(FastPath.OFFLOAD_OVERLAP, "the system refuses to pin more of the host's memory")
            self._pins = False
        return pages

    def upload(self, sources: Sequence[torch.Tensor]) -> PendingCopy:
        if self._pins:
            paths.record_run(FastPath.OFFLOAD_OVERLAP)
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
