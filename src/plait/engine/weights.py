"""Moving values between whole logical tensors and the ranks' pieces of them, through the table."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from plait.distributed.mesh import Mesh
from plait.distributed.sync import run_on_all
from plait.errors import PlaitError, Refusal, list_some
from plait.models.source import WeightLoader
from plait.models.structure import get_tensor, set_tensor, tensors_with_names, wrap_like
from plait.names import enclosing
from plait.parallel.sharding import ParamSpec, ShardingTable, local_shards, to_local


def allocate(
    root: nn.Module, device: torch.device, absent: set[torch.Tensor], replaced: Callable[[torch.Tensor], None]
) -> None:
    """Give this rank's tensors storage one at a time, since offload takes some of it away again at once."""
    for blank, names in tensors_with_names(root).items():
        if blank not in absent:
            tensor = wrap_like(blank, torch.empty_like(blank, device=device))
            for name in names:
                set_tensor(root, name, tensor)
            replaced(blank)


def load_weights(
    root: nn.Module,
    table: ShardingTable,
    mesh: Mesh,
    source: WeightLoader,
    given: Mapping[str, torch.Tensor],
    seed: int,
) -> None:
    """Values come from `given`, as rank 0 has them, or else from the source, of which a rank reads its slices."""
    held = {entry.name: holdings for entry, holdings in local_shards(table, mesh.rank)}
    unfilled = set(held)

    def write(name: str, parts: list[torch.Tensor]) -> None:
        own = to_local(get_tensor(root, table[name].path))
        for holding, part in zip(held[name], parts, strict=True):
            own[holding.local.index] = part
        unfilled.remove(name)

    def read_own() -> None:
        wanted = {name: [holding.region.index for holding in held[name]] for name in held if name not in given}
        for name, parts in source.read(wanted, seed):
            write(name, parts)

    run_on_all("Engine", read_own)
    for name, entry in table.items():
        if name in given:
            whole = given[name].detach().to(mesh.device, entry.dtype, copy=True).contiguous()
            dist.broadcast(_as_bytes(whole), src=0)
            if name in held:
                write(name, [whole[holding.region.index] for holding in held[name]])
    if unfilled:
        raise PlaitError(f"Nothing gave a value to {list_some(sorted(unfilled))}.")


def gather(root: nn.Module, entries: list[ParamSpec], mesh: Mesh) -> Iterator[tuple[ParamSpec, torch.Tensor]]:
    """Each whole tensor in turn, on every rank."""
    for entry in entries:
        whole = torch.zeros(entry.shape, dtype=entry.dtype, device=mesh.device)
        for rectangle in entry.chunks:
            if rectangle.owner == mesh.rank:
                whole[rectangle.region.index] = to_local(get_tensor(root, entry.path))[
                    rectangle.holders[mesh.rank].index
                ]
        # Each byte has one owner and zeros elsewhere, so the sum is bit for bit.
        dist.all_reduce(_as_bytes(whole))
        yield entry, whole


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)


@dataclass(frozen=True)
class BaseWeights:
    names: frozenset[str] = frozenset()
    """Those that lie unchanged in the model's weights files."""
    digest: str | None = None

    @classmethod
    def of(cls, source: WeightLoader, table: ShardingTable) -> "BaseWeights":
        if source.adapters is None or source.origin is None:
            return cls()
        whole = source.adapters.config.modules_to_save or ()
        frozen = [name for name, _ in source.hf_model.named_parameters() if not table[name].trains]
        names = frozenset(name for name in frozen if source.is_in_files(name) and not enclosing(name, whole))
        return cls(names, source.origin.digest() if names else None)


def check_base(then: str | None, now: str | None) -> None:
    if then and now and then != now:
        raise Refusal(
            "The weights files of this model's base aren't those that it was trained on. Put those back; for a hub "
            "model, set model.revision to the commit that has them. To try an adapter on the new ones, give it as "
            "model.lora.adapter. `plait export CHECKPOINT DEST` writes one."
        )
