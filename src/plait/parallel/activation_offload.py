"""Activation offload: what a checkpointed block saves for backward waits in the host's pinned memory.

A block's tensors are downloaded during the next block's forward, and uploaded during that block's backward. The compute
stream waits for a copy before its buffers are freed, so the device holds those of at most two blocks, however far the
host runs ahead. On the CPU the same copies are made, at once.
"""

import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from typing import Any, NamedTuple

import torch

from plait import compat
from plait.distributed import memory
from plait.errors import PlaitError
from plait.kernels.selective_checkpoint import Results
from plait.parallel.cpu_offload import CopyStreams, PendingCopy

log = logging.getLogger("plait")

PAGE_BYTES = 2**22
"""Large enough for a copy to reach the link's speed."""
HOST_MARGIN = 0.05
"""The share of the host's memory that is left to everything else that grows during a run."""


Page = tuple[int, int]
"""The number of an allocation, and of a page in it."""


class PinnedPool:
    """Pinned memory in pages of one size, so that micro-batches of any length reuse it and nothing fragments.

    Only the copy streams touch the pages, and they wait for the compute stream. So a page can be handed out again as
    soon as that stream has been told to wait for the page's last copy.
    """

    def __init__(self, streams: CopyStreams) -> None:
        self._streams = streams
        self._allocations: list[torch.Tensor] = []
        self.free: list[Page] = []
        self.reserved: Callable[[], int] = lambda: 0
        """Returns the bytes that this rank is yet to take of the host for other things."""
        self._has_warned = False

    @property
    def nbytes(self) -> int:
        return sum(map(len, self._allocations))

    def take(self, size: int) -> list[Page]:
        """Return pages for `size` bytes, or none if the host is full."""
        count = ceil(size / PAGE_BYTES)
        if count > len(self.free) and not self._grow((count - len(self.free)) * PAGE_BYTES):
            return []
        self.free.sort(reverse=True)
        return [self.free.pop() for _ in range(count)]

    def buffers(self, pages: list[Page]) -> Iterator[torch.Tensor]:
        """Yield the pages' memory, neighbours in one piece. A host that queued thousands of copies would block."""
        first = 0
        for end, (allocation, page) in enumerate(pages, 1):
            if end == len(pages) or pages[end] != (allocation, page + 1):
                yield self._allocations[allocation][pages[first][1] * PAGE_BYTES : (page + 1) * PAGE_BYTES]
                first = end

    def _grow(self, size: int) -> bool:
        # No rank takes more than its share of what is free, so all of a machine's can grow at the same moment.
        host = torch.device("cpu")
        if size <= memory.free_memory(host) - self.reserved() - HOST_MARGIN * memory.capacity(host):
            self._allocations.append(self._streams.host_memory(size, self))
            self.free += [(len(self._allocations) - 1, page) for page in range(size // PAGE_BYTES)]
            return True
        if not self._has_warned:
            log.warning(
                "The host's memory is full with %.1f GiB of this rank's activations, so the rest stay on the device. "
                "If they don't fit there, give the job more of the host's memory, lower layout.micro_batch_tokens, "
                "or spread the rows over more machines with layout.context.",
                self.nbytes / 2**30,
            )
        self._has_warned = True
        return False


class _TensorMeta(NamedTuple):
    """The strides are kept, since other ones could round otherwise, or make a compiled block save other tensors."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_TensorMeta":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


class SavedActivations:
    """What one call of a checkpointed module saves: some of its inputs, and the results of selective checkpointing.

    torch's `checkpoint` gets empty placeholders for those inputs. It needs no more, since gradients flow through the
    graph of the first run.
    """

    def __init__(self, offload: "ActivationOffload", inputs: list[torch.Tensor], results: deque[Results]) -> None:
        self._offload, self._results = offload, results
        self._placeholders = [tensor.new_empty(0) for tensor in inputs]
        self._requires_grad = [tensor.requires_grad for tensor in inputs]
        self._versions = [compat.tensor_version(tensor) for tensor in inputs]
        self._result_placeholders: list[Results] = []
        self._metas: list[_TensorMeta] = []
        self._has_run = self._is_overwritten = False
        self.tensors = inputs
        """The inputs and then the results, while they are on the device."""
        self.pages: list[Page] = []
        self.previous: Callable[[], SavedActivations | None] = lambda: None
        """Returns what backward needs next."""

    def with_placeholders(self, value: Any) -> Any:
        return _substitute(value, self.tensors, self._placeholders)

    def with_inputs(self, arguments: Any) -> Any:
        """Undo `with_placeholders`. Before a recomputation, this also puts the results back."""
        if not self._has_run:
            return _substitute(arguments, self._placeholders, self.tensors)
        tensors = self._offload.fetch(self)
        if self._is_overwritten:
            raise PlaitError("A recomputed module's input was changed in place, so it can't run again. Copy it first.")
        tensors = [own.detach().requires_grad_(flag) for own, flag in zip(tensors, self._requires_grad, strict=True)]
        arguments, results = _substitute((arguments, self._result_placeholders), self._placeholders, tensors)
        self._results.extend(results)
        return arguments

    def after_forward(self, output: Any) -> None:
        self._has_run = True
        results = self._offload.on_device(list(self._results))
        self._placeholders += [tensor.new_empty(0) for tensor in results]
        self._requires_grad += [False] * len(results)
        self.tensors = self.tensors + results
        self._result_placeholders = self.with_placeholders(list(self._results))
        self._results.clear()
        self.tensors = [tensor.detach() for tensor in self.tensors]
        self._metas = [_TensorMeta.of(tensor) for tensor in self.tensors]
        if any(tensor.requires_grad for tensor in compat.tensors_in(output)):  # backward stops above frozen blocks
            self._offload.store(self)

    def check_versions(self) -> None:
        """Autograd can't make this check, since it holds only the placeholders."""
        versions = (compat.tensor_version(tensor) for tensor in self.tensors)
        self._is_overwritten |= any(now != then for now, then in zip(versions, self._versions, strict=False))
        self._versions = []

    def allocate(self) -> None:
        self.tensors = [meta.empty() for meta in self._metas]

    def pieces(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Cut the tensors' bytes where their pages don't adjoin, and return the pieces on the device and the host."""
        on_device, on_host, buffers = [], [], self._offload.pool.buffers(self.pages)
        room = next(buffers)
        for rest in map(_bytes_of, self.tensors):
            while len(rest):
                room = room if len(room) else next(buffers)
                size = min(len(rest), len(room))
                on_device.append(rest[:size])
                on_host.append(room[:size])
                rest, room = rest[size:], room[size:]
        return on_device, on_host


class _Transfer(NamedTuple):
    saved: SavedActivations
    copy: PendingCopy


class ActivationOffload:
    """Moves a rank's saved activations. At most one download and one upload are under way."""

    def __init__(self, device: torch.device) -> None:
        self._streams = CopyStreams.to(device)
        self.pool = PinnedPool(self._streams)
        self._download: _Transfer | None = None
        self._upload: _Transfer | None = None
        self._latest: Callable[[], SavedActivations | None] = lambda: None
        self._passed = weakref.WeakSet[torch.UntypedStorage]()
        self._page_returns: list[weakref.finalize[Any, Any]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surround a call's passes. All pages come back at its end, even if an exception still holds a graph."""
        try:
            yield
        finally:
            self._finish_download()
            self._finish_upload()
            while self._page_returns:
                self._page_returns.pop()()

    def begin_forward(self) -> None:
        """Start a micro-batch's pass through a stage. Backward prefetches only within one."""
        self._latest = lambda: None

    def saving(self, arguments: Any, results: deque[Results]) -> SavedActivations:
        """Choose what to offload of a call's arguments: its input, and any further activations that are its alone.

        Rotary tables and masks have no graph, per-layer inputs are slices of one tensor, and whatever else blocks share
        has been passed before. A copy of those would free nothing.
        """
        tensors = self.on_device(arguments)
        fresh = {tensor for tensor in tensors if tensor.untyped_storage() not in self._passed}
        inputs = [first for first in tensors[:1] if first in fresh or first.requires_grad] + [
            tensor
            for tensor in tensors[1:]
            if tensor in fresh and tensor.grad_fn is not None and tensor.nbytes == tensor.untyped_storage().nbytes()
        ]
        self._passed.update(tensor.untyped_storage() for tensor in tensors)
        return SavedActivations(self, inputs, results)

    def on_device(self, value: Any) -> list[torch.Tensor]:
        tensors = dict.fromkeys(compat.tensors_in(value))
        return [own for own in tensors if own.device.type == self._streams.device.type and own.layout == torch.strided]

    def store(self, saved: SavedActivations) -> None:
        """Start a block's download, and free the tensors of the block before, which have had this forward to leave."""
        self._finish_download()
        saved.previous, self._latest = self._latest, weakref.ref(saved)
        saved.pages = self.pool.take(sum(len(_bytes_of(tensor)) for tensor in saved.tensors))
        if saved.pages:
            # They stay until autograd lets go of the block, since a retained graph may recompute it again.
            self._page_returns.append(weakref.finalize(saved, self.pool.free.extend, saved.pages))
            self._download = _Transfer(saved, self._streams.download(*saved.pieces(), adds=False, after=None))

    def fetch(self, saved: SavedActivations) -> list[torch.Tensor]:
        """Return a block's tensors on the device, and start the upload of those that backward needs next."""
        self._prefetch(saved)
        saved.check_versions()
        tensors = saved.tensors
        self._finish_download()
        self._finish_upload()
        if previous := saved.previous():
            self._prefetch(previous)
        return tensors

    def _prefetch(self, saved: SavedActivations) -> None:
        if saved.pages and not saved.tensors:
            self._finish_upload()  # one that backward has passed over
            saved.allocate()
            self._upload = _Transfer(saved, self._streams.upload_into(*saved.pieces()))

    def _finish_download(self) -> None:
        if self._download:
            self._download.saved.check_versions()
            self._release(self._download)
        self._download = None

    def _finish_upload(self) -> None:
        if self._upload:
            self._release(self._upload)
        self._upload = None

    def _release(self, transfer: _Transfer) -> None:
        self._streams.arrived(transfer.copy)
        transfer.saved.tensors = []


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the memory from a tensor's first element to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((last + 1 if tensor.numel() else 0,), (1,)).view(torch.uint8)


def _substitute(value: Any, old: Sequence[torch.Tensor], new: Sequence[torch.Tensor]) -> Any:
    substitutes = dict(zip(old, new, strict=True))
    return compat.with_copies(value, substitutes.__contains__, substitutes.__getitem__)
