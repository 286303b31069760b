"""Expert parallel: each rank holds some of a block's experts, and all-to-alls bring them every rank's tokens.

The ranks are data-parallel ones, so all else in the model stays as it is. No token is dropped. A rank that gets none
runs the same operations on no rows, and so joins the same collectives in forward, backward and recomputation.
"""

from functools import partial

import torch
from torch import nn

from plait.distributed.comm import Group, with_adjoint
from plait.distributed.mesh import FSDPAxes, Mesh
from plait.kernels.experts import Dispatcher, Permutation, run_experts
from plait.kernels.grouped_mm import Groups
from plait.models.experts import experts_of_rank, find_experts, stacked_tensors
from plait.models.structure import get_tensor, set_tensor, tensors_with_names, wrap_like
from plait.parallel.sharding import ShardingTable
from plait.phases import phase


def shard_experts(root: nn.Module, table: ShardingTable, mesh: Mesh) -> dict[nn.Module, FSDPAxes]:
    """Keep this rank's experts. Returns their modules, with the data-parallel axes along which they have copies."""
    group, paths = mesh.group("expert"), tensors_with_names(root)
    names = {get_tensor(root, spec.path): name for name, spec in table.items()}
    modules = list(find_experts(root).values())
    for experts in modules:
        spans = [experts_of_rank(experts.num_experts, group.size, rank) for rank in range(group.size)]
        own = spans[group.rank]
        for tensor in names.keys() & stacked_tensors(experts).values():
            shard = wrap_like(tensor, tensor.detach()[own.start : own.stop].clone())
            for path in paths[tensor]:
                set_tensor(root, path, shard)
            table[names[tensor]] = table[names[tensor]].split("expert", 0, [[span] for span in spans].__getitem__)
        experts.dispatcher = AllToAllDispatcher(experts, group, spans)
    others = (tuple(axis for axis in axes if axis != "expert") for axes in mesh.fsdp_axes)
    return dict.fromkeys(modules, FSDPAxes(*others))


class AllToAllDispatcher:
    """Sends each row to the rank that has its expert (dispatch), and brings the result back (combine)."""

    def __init__(self, experts: nn.Module, group: Group, spans: list[range]) -> None:
        self.run_experts: Dispatcher = partial(run_experts, experts)
        """Runs this rank's experts, with no collective, and so may be compiled."""
        self._group = group
        self._experts_of = [slice(span.start, span.stop) for span in spans]

    def __call__(self, rows: torch.Tensor, groups: Groups) -> torch.Tensor:
        group, own = self._group, self._experts_of[self._group.rank]
        counts = group.all_gather(groups.sizes)  # by the rank that sends, and by expert
        on_host = _download(counts)
        sent = [int(on_host[group.rank, theirs].sum()) for theirs in self._experts_of]
        received = on_host[:, own].sum(1).tolist()
        dispatch = partial(group.all_to_all, send_sizes=sent, receive_sizes=received)
        combine = partial(group.all_to_all, send_sizes=received, receive_sizes=sent)

        # Rows arrive sorted by their sender, and only then by expert.
        arriving = counts[:, own]
        by_expert = Permutation.sorting(Groups(arriving.flatten()).ids(sum(received)) % arriving.shape[1])
        rows = by_expert.apply(with_adjoint(rows, dispatch, combine))
        rows = self.run_experts(rows, Groups(arriving.sum(0)))
        return with_adjoint(by_expert.undo(rows), combine, dispatch)


@phase("waiting")
def _download(counts: torch.Tensor) -> torch.Tensor:
    """An all-to-all needs its sizes on the host. This is expert parallel's only wait for the device.

    The watchdog knows it by the busy stream. With `@waits` it would take the host's spinning for progress.
    """
    return counts.cpu()
