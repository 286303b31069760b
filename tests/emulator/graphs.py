"""CUDA graphs. A replay runs the captured operators on the same tensors, and none of the Python code around them."""

from itertools import count

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.emulator import library
from tests.emulator.runtime import DEFAULT, current_stream


class CUDAGraph(TorchDispatchMode):
    """Unlike CUDA it also runs the operators while it captures them, and counts the launches of a replay singly."""

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert current_stream() is not DEFAULT, "CUDA graphs must be captured on a non-default stream."
        self._calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        waits, result = library().waits(), operator(*args, **kwargs or {})
        if library().waits() != waits:
            raise RuntimeError("called a synchronizing CUDA operation")
        if not operator.is_view and any(isinstance(own, torch.Tensor) and own.is_cuda for own in tree_leaves(result)):
            self._calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, captured in self._calls:
            for old, new in zip(tree_leaves(captured), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def install():
    pools = count(1)
    vars(torch.cuda).update(CUDAGraph=CUDAGraph, graph_pool_handle=lambda: (0, next(pools)))
