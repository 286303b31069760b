"""Moving values between whole logical tensors and the ranks' pieces of them, through the table."""

from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import nn

from plait.distributed.collectives import everywhere
from plait.distributed.mesh import Mesh
from plait.errors import PlaitError, some
from plait.models.source import Source
from plait.models.tree import like, put, tensor_at, tensors_with_names
from plait.plan.table import Entry, Table, holdings_of, local


def allocate(
    root: nn.Module, device: torch.device, absent: set[torch.Tensor], replaced: Callable[[torch.Tensor], None]
) -> None:
    """Give this rank's tensors storage one at a time, since offload takes some of it away again at once."""
    for blank, names in tensors_with_names(root).items():
        if blank not in absent:
            tensor = like(blank, torch.empty_like(blank, device=device))
            for name in names:
                put(root, name, tensor)
            replaced(blank)


def fill(
    root: nn.Module, table: Table, mesh: Mesh, source: Source, given: Mapping[str, torch.Tensor], seed: int
) -> None:
    """Values come from `given`, as rank 0 has them, or else from the source, of which a rank reads its slices."""
    held = {entry.name: holdings for entry, holdings in holdings_of(table, mesh.rank)}
    unfilled = set(held)

    def write(name: str, parts: list[torch.Tensor]) -> None:
        own = local(tensor_at(root, table[name].path))
        for holding, part in zip(held[name], parts, strict=True):
            own[holding.local.index] = part
        unfilled.remove(name)

    def read_own() -> None:
        wanted = {name: [holding.box.index for holding in held[name]] for name in held if name not in given}
        for name, parts in source.read(wanted, seed):
            write(name, parts)

    everywhere("Engine", read_own)
    for name, entry in table.items():
        if name in given:
            whole = given[name].detach().to(mesh.device, entry.dtype, copy=True).contiguous()
            dist.broadcast(_as_bytes(whole), src=0)
            if name in held:
                write(name, [whole[holding.box.index] for holding in held[name]])
    if unfilled:
        raise PlaitError(f"Nothing gave a value to {some(sorted(unfilled))}.")


def gather(root: nn.Module, entries: list[Entry], mesh: Mesh) -> Iterator[tuple[Entry, torch.Tensor]]:
    """Each whole tensor in turn, on every rank."""
    for entry in entries:
        whole = torch.zeros(entry.shape, dtype=entry.dtype, device=mesh.device)
        for rectangle in entry.rectangles:
            if rectangle.owner == mesh.rank:
                whole[rectangle.box.index] = local(tensor_at(root, entry.path))[rectangle.holders[mesh.rank].index]
        # Each byte has one owner and zeros elsewhere, so the sum is bit for bit.
        dist.all_reduce(_as_bytes(whole))
        yield entry, whole


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)
