"""torch's functional collectives, which DTensor and the benchmarks' peers use. Its own call the backend from C++."""

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group

_library = torch.library.Library("_c10d_functional", "IMPL")


def _group(group):
    return _resolve_process_group(group) if isinstance(group, str) else group


def _all_reduce(tensor, operation, group):
    result = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, getattr(dist.ReduceOp, operation.upper()), _group(group))
    return result


def _all_to_all_single(tensor, received, sent, group):
    result = tensor.new_empty(sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), received, sent, _group(group))
    return result


def install():
    _library.impl("all_reduce", _all_reduce, "CUDA")
    _library.impl("all_to_all_single", _all_to_all_single, "CUDA")
