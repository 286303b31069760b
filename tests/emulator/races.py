"""Finds what only luck would order on a real GPU: two accesses to the same bytes, one a write, with no wait between.

The host counts as a stream, for pinned memory. A freed block goes back to the stream that allocated it, as in torch's
caching allocator, so that stream's next tensors inherit the block's last accesses.
"""

import sys
import weakref
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.emulator import library, runtime
from tests.emulator.runtime import HOST, current_stream

_TORCH, _EMULATOR = (str(Path(each).parent) for each in (torch.__file__, __file__))


@contextmanager
def watching():
    """Yields a set that gets a line for each pair of places that race."""
    runtime.sanitizer = sanitizer = _Sanitizer()
    try:
        with sanitizer:
            yield sanitizer.races
    finally:
        runtime.sanitizer = None


class _Access(NamedTuple):
    stream: runtime.Stream
    span: range
    is_write: bool

    def conflicts_with(self, other):
        overlaps = max(self.span.start, other.span.start) < min(self.span.stop, other.span.stop)
        return overlaps and (self.is_write or other.is_write)


@dataclass
class _Block:
    owner: runtime.Stream | None = None
    """Unknown for pinned memory, and for what is older than the sanitizer."""
    accesses: dict = field(default_factory=dict)
    """The time and place of the latest of each kind."""
    recorded: set = field(default_factory=set)


class _Sanitizer(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.races, self._blocks = set(), {}
        self._freed = defaultdict(dict)
        """For each stream's pool, the time and place of every stream's last access to a block that is free now."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back with the local tensors
        waits, kwargs = library().waits(), kwargs or {}
        result = op(*args, **kwargs)
        if op.is_view or op.namespace == "emulator" or op is torch.ops.aten.is_pinned.default:
            return result
        values = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        written = [values.get(each.name) for each in op._schema.arguments if each.alias_info]
        given = _watched((args, kwargs))
        known = {tensor.untyped_storage()._cdata for tensor in given}
        fresh = [tensor for tensor in _watched(result) if tensor.untyped_storage()._cdata not in known]
        for tensor in fresh:
            self._allocate(tensor.untyped_storage())
        if not any(word in op.name() for word in ("empty", "set_", "resize_")):
            stream = current_stream() if any(tensor.is_cuda for tensor in given + fresh) else HOST
            self.launch(stream, reads=given, writes=_watched(written) + fresh)
            if library().waits() != waits:
                HOST.join(stream)
        return result

    def launch(self, stream, reads, writes):
        stream.join(HOST)
        time = stream.clock[stream] = stream.clock.get(stream, 0) + 1
        place = _place()
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in tensors:
                access, block = _Access(stream, _span(tensor), is_write), self._block(tensor.untyped_storage())
                for earlier, (then, there) in list(block.accesses.items()):
                    if then > stream.clock.get(earlier.stream, 0) and access.conflicts_with(earlier):
                        self.races.add(f"{there}, and then {place}")
                block.accesses[access] = time, place

    def resize(self, storage, size):
        if size != storage.nbytes():
            self._free(storage._cdata)
            self._allocate(storage)

    def record_stream(self, tensor, stream):
        self._block(tensor.untyped_storage()).recorded.add(stream)

    def _block(self, storage):
        if storage._cdata not in self._blocks:
            self._blocks[storage._cdata] = _Block()
            weakref.finalize(storage, self._free, storage._cdata).atexit = False
        return self._blocks[storage._cdata]

    def _allocate(self, storage):
        if storage.device.type == "cuda":
            block = self._block(storage)
            block.owner = current_stream()
            freed = list(self._freed[block.owner].items())
            block.accesses = {_Access(stream, range(sys.maxsize), True): last for stream, last in freed}

    def _free(self, key):
        block = self._blocks.pop(key, _Block())
        pool = self._freed[block.owner]
        for access, (time, place) in block.accesses.items():
            if access.stream not in block.recorded and time > pool.get(access.stream, (0,))[0]:
                pool[access.stream] = time, f"{place} on a block that is freed"


def _watched(value):
    tensors = (leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor) and leaf.numel())
    return [tensor for tensor in tensors if tensor.is_cuda or (tensor.is_cpu and tensor.is_pinned())]


def _span(tensor):
    first = tensor.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)


def _place():
    frame = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if "/fsdp/" in file or not file.startswith((_TORCH, _EMULATOR)):
            return f"{Path(file).name}:{frame.f_lineno}"
        frame = frame.f_back
    return "autograd"
