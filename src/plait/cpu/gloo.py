"""Collectives for FSDP on gloo, whose own copy whole buffers and move twice the bytes that they need to."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from plait.compat import fsdp
from plait.phases import phase
from plait.watched import Waits, waits

_MIN_UNBUFFERED_NUMEL = 2**20
"""Elements in a unit from which its tensors travel one by one, as they lie. For fewer, one message beats no copies."""


def can_overlap() -> bool:
    """gloo's own thread moves the bytes. A rank with one core would only lend it that, and hold a block more."""
    return torch.get_num_threads() > 1


def install_fsdp_collectives(unit: Any) -> None:
    unit.set_custom_all_gather(AllGather())
    unit.set_custom_reduce_scatter(ReduceScatter())
    fsdp.gather_in_place(unit, _MIN_UNBUFFERED_NUMEL, _start_gather)
    fsdp.offer_gradients()


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


def _start_round(
    group: dist.ProcessGroup, distance: int, outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor]
) -> list[Any]:
    """Send to the rank `distance` further round the ring, and receive from the one as far back."""
    source, target = (group.rank() - distance) % group.size(), (group.rank() + distance) % group.size()
    works = [dist.irecv(each, group=group, group_src=source) for each in incoming if each.numel()]
    return works + [dist.isend(each, group=group, group_dst=target) for each in outgoing if each.numel()]


def _pass_round(
    group: dist.ProcessGroup, distance: int, outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor]
) -> None:
    _wait_for(_start_round(group, distance, outgoing, incoming))


@phase("waiting")
@waits(Waits.FOR_RANKS)
def _wait_for(works: list[Any]) -> None:
    for work in works:
        work.wait()


def _start_gather(pairs: list[tuple[torch.Tensor, torch.Tensor]], group: dist.ProcessGroup) -> Callable[[], None]:
    parts, works = [whole.view(group.size(), len(shard)) for whole, shard in pairs], []
    own = [each[group.rank()].copy_(shard) for each, (_, shard) in zip(parts, pairs, strict=True)]
    for distance in range(1, group.size()):
        works += _start_round(group, distance, own, [each[group.rank() - distance] for each in parts])
    return partial(_wait_for, works)


def _reduce(gradients: list[torch.Tensor], output: torch.Tensor, group: dist.ProcessGroup) -> None:
    """`output` gets this rank's rows of each gradient's sum, with zeros where its chunk is short."""
    rows = [-(-len(gradient) // group.size()) for gradient in gradients]

    def chunks(rank: int) -> list[torch.Tensor]:
        pairs = zip(gradients, rows, strict=True)
        return [
            whole[rank * count : (rank + 1) * count].to(output.dtype).contiguous().view(-1) for whole, count in pairs
        ]

    own, totals = chunks(group.rank()), []
    sizes = [count * gradient.shape[1:].numel() for gradient, count in zip(gradients, rows, strict=True)]
    for place, chunk in zip(output.split(sizes), own, strict=True):
        place[len(chunk) :] = 0
        totals.append(place[: len(chunk)])
    for distance in range(1, group.size()):
        incoming = totals if distance == 1 else [torch.empty_like(chunk) for chunk in own]
        _pass_round(group, distance, chunks((group.rank() + distance) % group.size()), incoming)
        for total, arrived in zip(totals, incoming, strict=True) if distance > 1 else ():
            total += arrived
    for total, chunk in zip(totals, own, strict=True):
        total += chunk


class AllGather(_Collective):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        # FSDP's input is already this rank's part of the output.
        parts = output_tensor.view(group.size(), -1)
        for distance in range(1, group.size()):
            _pass_round(group, distance, [input_tensor], [parts[group.rank() - distance]])


class ReduceScatter(_Collective):
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        buffer = super().allocate(size, dtype=dtype, device=device)
        if buffer.numel() >= _MIN_UNBUFFERED_NUMEL:
            vars(buffer)["gradients"] = []
        return buffer

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        if gradients := vars(input_tensor).pop("gradients", None):
            _reduce(gradients, output_tensor, group)
            return
        parts = input_tensor.view(group.size(), -1)
        total = parts[group.rank()]
        for distance in range(1, group.size()):
            _pass_round(group, distance, [parts[(group.rank() + distance) % group.size()]], [output_tensor])
            if distance < group.size() - 1:
                total += output_tensor
        output_tensor += total
