"""Collectives for FSDP on gloo, whose own copy whole buffers and move twice the bytes that they need to."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from plait.phases import phase


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


@phase("waiting")
def _pass_round(group: dist.ProcessGroup, distance: int, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
    """Send to the rank `distance` further round the ring, and receive from the one as far back."""
    receiving = dist.irecv(incoming, group=group, group_src=(group.rank() - distance) % group.size())
    sending = dist.isend(outgoing, group=group, group_dst=(group.rank() + distance) % group.size())
    for work in (receiving, sending):
        assert work is not None
        work.wait()


class AllGather(_Collective):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        # FSDP's input is already this rank's part of the output.
        parts = output_tensor.view(group.size(), -1)
        for distance in range(1, group.size()):
            _pass_round(group, distance, input_tensor, parts[group.rank() - distance])


class ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        parts = input_tensor.view(group.size(), -1)
        total = parts[group.rank()]
        for distance in range(1, group.size()):
            _pass_round(group, distance, parts[(group.rank() + distance) % group.size()], output_tensor)
            if distance < group.size() - 1:
                total += output_tensor
        output_tensor += total
