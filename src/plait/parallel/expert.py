"""Expert parallel: each rank holds some of a block's experts, and all-to-alls bring them every rank's tokens.

The ranks are data or context ranks, so all else in the model stays as it is. No token is dropped. A rank that gets none
runs the same operations on no rows, and so joins the same collectives in forward, backward and recomputation.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from plait.distributed.comm import Group, with_adjoint
from plait.distributed.mesh import EXPERT_AXES, FSDPAxes, Mesh
from plait.kernels.experts import count_choices, run_experts
from plait.kernels.fp64 import at_least_fp32
from plait.kernels.grouped_mm import Groups
from plait.kernels.permute import Permutation
from plait.models.experts import experts_of_rank, find_experts, rank_of_expert, stacked_tensors
from plait.models.structure import get_tensor, set_tensor, tensors_with_names, wrap_like
from plait.parallel.sharding import ShardingTable
from plait.phases import phase


def shard_experts(root: nn.Module, table: ShardingTable, mesh: Mesh) -> dict[nn.Module, FSDPAxes]:
    """Keep this rank's experts. Returns their modules, with the data-parallel axes along which they have copies."""
    group, paths = mesh.group(*EXPERT_AXES), tensors_with_names(root)
    names = {get_tensor(root, spec.path): name for name, spec in table.items()}
    modules = list(find_experts(root).values())
    for experts in modules:
        spans = [experts_of_rank(experts.num_experts, group.size, rank) for rank in range(group.size)]
        own = spans[group.rank]
        for tensor in names.keys() & stacked_tensors(experts).values():
            shard = wrap_like(tensor, tensor.detach()[own.start : own.stop].clone())
            for path in paths[tensor]:
                set_tensor(root, path, shard)
            table[names[tensor]] = table[names[tensor]].split(EXPERT_AXES, 0, [[span] for span in spans].__getitem__)
        experts.dispatcher = AllToAllDispatcher(experts, group, spans)
    others = (tuple(axis for axis in axes if axis not in EXPERT_AXES) for axes in mesh.fsdp_axes)
    return dict.fromkeys(modules, FSDPAxes(*others))


class _Totals(NamedTuple):
    """What a rank receives: so many tokens, which make so many rows for its experts."""

    tokens: int
    rows: int
    by_sender: Tensor
    """The rows for each expert, `[ranks, experts]`."""


class AllToAllDispatcher:
    """Sends each token to the ranks that have its experts (dispatch), and brings their weighted sums back (combine).

    A token travels to a rank once, however many of its experts are there.
    """

    def __init__(self, experts: nn.Module, group: Group, spans: list[range]) -> None:
        self.run_experts: Callable[[Tensor, Groups], Tensor] = partial(run_experts, experts)
        """Runs this rank's experts, with no collective, and so may be compiled."""
        self.run_received: Callable[..., Tensor] = self._run_received
        """Gives each received token its weighted sum. It works on each token alone, and so may be tiled."""
        self._group, self._own, self._num_experts = group, spans[group.rank], spans[-1].stop

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        group, own, experts = self._group, self._own, self._num_experts
        holders = rank_of_expert(experts, group.size, top_k_index.long())
        destinations = holders.new_full((len(holders), group.size), group.size).scatter_(1, holders, holders)
        counts = group.all_gather(torch.cat([count_choices(top_k_index, experts), (destinations < group.size).sum(0)]))
        by_expert, by_rank = _download(counts).split([experts, group.size], dim=1)
        sent, received = by_rank[group.rank].tolist(), by_rank[:, group.rank].tolist()
        dispatch = partial(group.all_to_all, send_sizes=sent, receive_sizes=received)
        combine = partial(group.all_to_all, send_sizes=received, receive_sizes=sent)

        to_ranks, wide = Permutation.of(destinations, group.size, sum(sent)), at_least_fp32(top_k_weights.dtype)
        tokens = with_adjoint(to_ranks.permute(hidden_states), dispatch, combine)
        # The choices travel as floats, which saves an all-to-all.
        choices = to_ranks.permute(torch.cat([top_k_index.to(wide), top_k_weights.to(wide)], dim=1))
        chosen, weights = with_adjoint(choices, dispatch, combine).chunk(2, dim=1)

        local = chosen.long() - own.start
        local = local.where((local >= 0) & (local < len(own)), len(own))
        totals = _Totals(len(tokens), int(by_expert[:, own.start : own.stop].sum()), counts[:, own.start : own.stop])
        sums = self.run_received(tokens, local, weights.to(top_k_weights.dtype), totals)
        return to_ranks.unpermute(with_adjoint(sums, combine, dispatch)).to(hidden_states.dtype)

    def _run_received(self, tokens: Tensor, local: Tensor, weights: Tensor, totals: _Totals) -> Tensor:
        experts = len(self._own)
        if len(tokens) == totals.tokens:
            rows, sizes = totals.rows, totals.by_sender.sum(0)
        else:  # a tile, whose rows nobody has counted
            sizes = count_choices(local, experts + 1)[:experts]
            rows = int(_download(sizes).sum())
        order = Permutation.of(local, experts, rows)
        return order.unpermute(self.run_experts(order.permute(tokens), Groups(sizes)), weights)


@phase("waiting")
def _download(counts: Tensor) -> Tensor:
    """An all-to-all needs its sizes on the host. Without tiles, this is expert parallel's only wait for the device.

    The watchdog knows it by the busy stream. With `@waits` it would take the host's spinning for progress.
    """
    return counts.cpu()
