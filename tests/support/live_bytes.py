"""The most bytes that tensors held at once, counted from their storages."""

import gc
import weakref

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from plait.engine.engine import build_engine

_IN_PYTHON = ("plait::", "bitsandbytes::int8_vectorwise_dequant")
"""Operators that are written in Python, whose own tensors count too."""


class LiveBytes(TorchDispatchMode):
    """Sees each storage as it is made, and reads all sizes after each operation, since FSDP resizes them."""

    def __init__(self, device_type=None):
        super().__init__()
        self._device_types = [device_type] if device_type else ["cpu", "cuda"]
        self.storages = weakref.WeakSet()
        self.peak = None
        """Set it to 0 to start counting."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.name().startswith(_IN_PYTHON):
            with self:
                return function.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **(kwargs or {}))
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type in self._device_types:
                self.storages.add((tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage())
        if self.peak is not None and not function.is_view:
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages))
        return result


def peak_of_a_step(config, resolved, batch):
    """Build an engine, and return it with the peak of its second step, in which the optimizer has its state."""
    with LiveBytes() as live:
        engine = build_engine(config, resolved)
        gc.collect()
        engine.step(batch)
        live.peak = 0
        engine.step(batch)
    return engine, live.peak
