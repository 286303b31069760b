"""Computing with buffers in the dtype that `from_pretrained` gives them, while exports get them unrounded."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn
from transformers import PreTrainedModel

from plait import compat
from plait.models.source import WeightLoader
from plait.models.structure import get_tensor, set_tensor
from plait.parallel.parallelize import ParallelModel


def wide_buffers(model: ParallelModel, source: WeightLoader, rank: int) -> list[str]:
    """Return the paths of this rank's stored buffers that transformers would load in a narrower dtype."""
    own = source.hf_model.state_dict() if isinstance(source.hf_model, PreTrainedModel) else {}
    held = (spec for spec in model.table.values() if spec.name in own and spec.shards_of(rank))
    tensors = {spec.path: get_tensor(model.root, spec.path) for spec in held if spec.name not in source.in_fp32}
    return [
        path
        for path, tensor in tensors.items()
        if not isinstance(tensor, nn.Parameter)
        and tensor.is_floating_point()
        and tensor.itemsize > model.config.dtype.itemsize
    ]


@contextmanager
def cast_buffers(root: nn.Module, paths: Sequence[str], dtype: torch.dtype) -> Iterator[None]:
    """FSDP casts only parameters, and a wide buffer would widen the activations that it multiplies."""
    wide = {path: get_tensor(root, path) for path in paths}
    narrow = {path: buffer.to(dtype) for path, buffer in wide.items()}
    try:
        for path, buffer in narrow.items():
            set_tensor(root, path, buffer)
        yield
    finally:
        for path, buffer in wide.items():
            now = get_tensor(root, path)
            if now is not narrow[path] or compat.tensor_version(now):  # the model has written
                buffer.copy_(now.detach())
            set_tensor(root, path, buffer)
