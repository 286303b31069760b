"""NCCL's rules over gloo, with the worst timing that NCCL allows.

A pending send or receive occupies the GPU, and anything that the host does next may wait for the whole device: loading
a kernel, or freeing memory. So here every call blocks until its peers have made theirs.
"""

import os
from contextlib import suppress
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.emulator import runtime

_ONE_TAG = 2**20
"""NCCL ignores tags. This one keeps its messages apart from those that gloo carries for the CPU."""
_PREFIXES = ("all", "reduce", "broadcast", "gather", "scatter", "send", "recv")
_world = SimpleNamespace(backend=None, is_connected=False)
_streams = {}
connected_groups = set()
"""The names of those that have had a collective on the device, before which NCCL can't abort one."""


class _Work(dist.Work):
    def __init__(self, done, tensors):
        super().__init__()
        self._done, self._tensors = done, tensors

    def wait(self, timeout=None):
        self._done.wait()
        self._tensors = None
        return True

    def is_completed(self):
        return True


def _tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _as_nccl(name, on_gloo):
    def call(group, *args, **kwargs):
        tensors = _tensors_in(args)
        if not any(tensor.is_cuda for tensor in tensors):
            return on_gloo(group, *args, **kwargs)
        _check(name, tensors)
        _world.is_connected = True
        connected_groups.add(group.group_name)
        is_p2p = name in ("send", "recv")
        on_host = tree_map_only(torch.Tensor, runtime.host_view, args)
        on_gloo(group, *((*on_host[:2], _ONE_TAG) if is_p2p else on_host), **kwargs).wait()
        stream = runtime.current_stream()
        if is_p2p or getattr(args[-1], "asyncOp", False):
            (stream := _streams.setdefault(group, runtime.Stream())).wait_stream(runtime.current_stream())
        if runtime.sanitizer:
            runtime.sanitizer.launch(stream, reads=tensors, writes=[] if name == "send" else _tensors_in(args[0]))
        return _Work(stream.record_event(), tensors)

    return call


def _check(name, tensors):
    own = torch.device("cuda", torch.cuda.current_device())
    for tensor in tensors:
        if tensor.device != own:
            raise dist.DistBackendError(f"NCCL's {name} on {own} got a tensor on {tensor.device}")
        if not tensor.is_contiguous():
            raise ValueError(f"Tensors must be contiguous, in NCCL's {name}")
        if tensor.dtype in (torch.int16, torch.uint16):
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")


def _init_process_group(backend=None, *args, on_gloo=dist.init_process_group, **kwargs):
    _world.backend, _world.is_connected = backend, False
    if "nccl" not in str(backend):
        return on_gloo(backend, *args, **kwargs)
    on_gloo("gloo", *args, **kwargs)
    # NCCL tells GPUs apart by host and bus. Emulated hosts are told apart by torchrun's number for them.
    places = [None] * dist.get_world_size()
    host = os.environ.get("NCCL_HOSTID", os.environ.get("GROUP_RANK"))
    dist.all_gather_object(places, (host, os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.current_device()))
    if len(set(places)) < len(places):
        raise dist.DistBackendError("Duplicate GPU detected: two ranks are on one CUDA device")
    return None


def _destroy_process_group(group=None, on_gloo=dist.destroy_process_group):
    """Finalizing a communicator waits for its other ranks."""
    if group is None and _world.is_connected:
        store = dist.distributed_c10d._get_default_store()
        with suppress(dist.DistError):  # the last to come may take the store away with it
            if store.add("nccl/finalizing", 1) == dist.get_world_size():
                store.set("nccl/finalized", "")
            store.wait(["nccl/finalized"])
    on_gloo(group)


def install():
    for name in dir(dist.ProcessGroup):
        if name.lstrip("_").startswith(_PREFIXES):
            setattr(dist.ProcessGroup, name, _as_nccl(name, getattr(dist.ProcessGroup, name)))
    dist.init_process_group, dist.destroy_process_group = _init_process_group, _destroy_process_group
    dist.get_backend_config = lambda group=None: _world.backend
