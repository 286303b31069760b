"""All-gather and reduce-scatter for gloo, built from sends and receives, and the patches that make FSDP use them.

gloo's own collectives copy whole buffers, and move twice the bytes that they need to. On the CPU, FSDP also copies into
and out of buffers, and waits for each collective where it starts it. The patches in `LargeUnits` use private names of
FSDP. They only save time, so they are left out under a release of torch that they don't fit.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plait.compat import fsdp
from plait.cpu import peer_memory
from plait.phases import phase
from plait.watched import Waits, waits

MIN_UNBUFFERED_NUMEL = 2**20
"""An FSDP unit of this size sends its tensors one by one, without a buffer. A smaller one is faster in one message."""
_MAX_UNBUFFERED_TENSORS = 200
"""So is one with more tensors, such as all of a model's adapters."""
_RECEIPT_TAG = 1


def can_overlap() -> bool:
    """Return whether moving bytes beside compute is worth memory. gloo's own thread moves them, on a second core."""
    return torch.get_num_threads() > 1


def install_fsdp_collectives(unit: Any, large_units: "LargeUnits") -> None:
    """Make a module that `fully_shard` has wrapped use the collectives of this file."""
    unit.set_custom_all_gather(AllGather())
    unit.set_custom_reduce_scatter(ReduceScatter())
    if _patches_fit_torch():
        large_units.patch(unit)


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    """An all-gather whose input is already this rank's part of the output, as FSDP's is."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any) -> None:
        parts = output_tensor.view(group.size(), -1)
        for distance in range(1, group.size()):
            _send_recv(group, distance, [input_tensor], [parts[group.rank() - distance]])


class ReduceScatter(_Collective):
    """A reduce-scatter that sums, and may overwrite its input."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: Any) -> None:
        parts = input_tensor.view(group.size(), -1)
        total = parts[group.rank()]
        for distance in range(1, group.size()):
            _send_recv(group, distance, [parts[(group.rank() + distance) % group.size()]], [output_tensor])
            if distance < group.size() - 1:
                total += output_tensor
        output_tensor += total


def _start_send_recv(
    group: dist.ProcessGroup, distance: int, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], tag: int = 0
) -> list[Any]:
    """Send to the rank `distance` further round the ring, and receive from the one as far back."""
    source, target = (group.rank() - distance) % group.size(), (group.rank() + distance) % group.size()
    works = [dist.irecv(each, group=group, group_src=source, tag=tag) for each in incoming if each.numel()]
    return works + [dist.isend(each, group=group, group_dst=target, tag=tag) for each in outgoing if each.numel()]


def _send_recv(group: dist.ProcessGroup, distance: int, outgoing: Sequence[Tensor], incoming: Sequence[Tensor]) -> None:
    _wait_all(_start_send_recv(group, distance, outgoing, incoming))


@phase("waiting")
@waits(Waits.FOR_RANKS)
def _wait_all(works: list[Any]) -> None:
    for work in works:
        work.wait()


class _Transfer:
    """A `_start_send_recv` that is under way. With the ranks' `processes`, only addresses and a receipt are sent."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        processes: list[int] | None,
        distance: int,
        outgoing: list[Tensor],
        incoming: list[Tensor],
    ) -> None:
        self._group, self._processes, self._distance = group, processes, distance
        self._outgoing, self._incoming = outgoing, incoming
        if processes:
            addresses = torch.tensor([each.data_ptr() for each in outgoing], device="cpu")
            self._addresses = torch.empty_like(addresses)
            outgoing, incoming = [addresses], [self._addresses]
        self._works = _start_send_recv(group, distance, outgoing, incoming)

    def receive(self) -> list[Tensor]:
        """Return the incoming tensors, filled. All ranks must receive their transfers in the same order."""
        _wait_all(self._works)
        incoming, self._incoming, self._works = self._incoming, [], []
        if self._processes:
            source = self._processes[self._group.rank() - self._distance]
            with phase("waiting"):
                for address, tensor in zip(self._addresses.tolist(), incoming, strict=True):
                    peer_memory.read(source, address, tensor)
            sent, received = torch.zeros(2, 1, device="cpu")
            self._works = _start_send_recv(self._group, -self._distance, [sent], [received], _RECEIPT_TAG)
        return incoming

    def close(self) -> None:
        """After `receive`, wait until the outgoing tensors may be changed or freed."""
        _wait_all(self._works)
        self._outgoing, self._works = [], []


# --- Patches of FSDP ---


@cache
def _patches_fit_torch() -> bool:
    try:
        from torch.distributed.fsdp._fully_shard import _fsdp_param, _fsdp_param_group

        param, group = _fsdp_param.FSDPParam, _fsdp_param_group.FSDPParamGroup
        inspect.signature(param.init_all_gather_outputs).bind("self", "numels", "dtypes", "world size", "device")
    except (ImportError, AttributeError, TypeError):
        return False
    groups = ("_all_gather_process_group", "_all_reduce_process_group", "_is_hsdp")
    used = {
        param: ("all_gather_inputs", "alloc_all_gather_outputs", "init_unsharded_param"),
        group: ("unshard", "wait_for_unshard", "_to_unsharded", *groups),
    }
    return all(hasattr(owner, name) for owner, names in used.items() for name in names)


class LargeUnits:
    """Gathers and reduces a model's large FSDP units without buffers.

    With `overlaps`, a block's reduction goes on while the next two compute, so that a rank waits only for one that is
    more than a block behind. `shards_last` says that shards stay where they are, unchanged, until `finish`.
    """

    def __init__(self, overlaps: bool, shards_last: bool) -> None:
        self._overlaps, self._shards_last = overlaps, shards_last
        self.gathered_in_place: list[Any] = []
        self._processes: dict[dist.ProcessGroup, list[int] | None] = {}
        self._reductions: list[Iterator[bool]] = []
        """Each yields where it would wait for other ranks."""
        self._unclosed: list[_Transfer] = []
        self._abandoned: list[Any] = []

    def patch(self, unit: Any) -> None:
        state = unit._get_fsdp_state()
        if (param_group := state._fsdp_param_group) is None:
            return
        params = param_group.fsdp_params
        is_by_rows = not any(param.fsdp_placement.dim for param in params)
        if _is_large(params) and is_by_rows and param_group._all_gather_process_group.size() > 1:
            self._gather_in_place(param_group)
            self.gathered_in_place.append(unit)
        has_peers = param_group.mesh_info.mesh.size() > 1
        if has_peers and _is_large([param for param in params if param.sharded_param.requires_grad]):
            self._reduce_in_place(param_group, is_root=lambda: state._is_root)

    def finish_reductions(self) -> None:
        while self._reductions:
            self._advance()

    def finish(self) -> None:
        self.finish_reductions()
        for transfer in self._unclosed:
            transfer.close()
        self._unclosed.clear()

    def abandon(self) -> None:
        """After an error, wait for nothing. The tensors are kept, since other ranks may still be using them."""
        self._abandoned += [*self._reductions, *self._unclosed]
        self._reductions, self._unclosed = [], []

    def _advance(self) -> None:
        self._reductions = [reduction for reduction in self._reductions if next(reduction, False)]

    def _start(
        self, group: dist.ProcessGroup, distance: int, outgoing: list[Tensor], incoming: list[Tensor]
    ) -> _Transfer:
        if group not in self._processes:
            self._processes[group] = peer_memory.readable_processes(group)
        return _Transfer(group, self._processes[group], distance, outgoing, incoming)

    def _gather_in_place(self, param_group: Any) -> None:
        """`compat.fsdp` reads the attribute `plait_wait` to see whether an all-gather is under way."""
        group = param_group._all_gather_process_group

        @torch.no_grad()
        def unshard(*_: Any, **__: Any) -> None:
            if param_group.is_unsharded or "plait_wait" in vars(param_group):
                return
            shards, parts = [], []
            for param in param_group.fsdp_params:
                (shard,) = param.all_gather_inputs
                param.init_all_gather_outputs([shard.numel()], [shard.dtype], group.size(), param_group.device)
                param.alloc_all_gather_outputs()
                whole = param.all_gather_outputs[0].data.view(group.size(), -1)  # autograd must not see an edit
                if (own := whole[group.rank()]).data_ptr() != shard.data_ptr():
                    own.copy_(shard)
                shards.append(shard if self._shards_last else own)
                parts.append(whole)
            param_group.plait_wait = [
                self._start(group, distance, shards, [whole[group.rank() - distance] for whole in parts])
                for distance in range(1, group.size())
            ]

        def wait_for_unshard() -> None:
            if (transfers := vars(param_group).get("plait_wait")) is None:
                return
            for transfer in transfers:
                transfer.receive()
            if self._shards_last:
                self._unclosed += transfers
            else:
                for transfer in transfers:
                    transfer.close()
            del param_group.plait_wait
            for param in param_group.fsdp_params:
                param.init_unsharded_param()
            param_group._to_unsharded()

        param_group.unshard, param_group.wait_for_unshard = unshard, wait_for_unshard

    def _reduce_in_place(self, param_group: Any, is_root: Callable[[], bool]) -> None:
        post_backward = param_group.post_backward

        @torch.no_grad()
        def reduce(*_: Any) -> None:
            params = param_group.fsdp_params if param_group.reduce_grads else ()
            gradients = {param: own for param in params if (own := fsdp.take_gradient(param)) is not None}
            post_backward()  # which has nothing left to reduce, and frees the gathered weights
            if not gradients:
                return
            # No compute follows the root's reduction, and it is the largest, so it runs alone.
            overlaps = self._overlaps and not is_root()
            if overlaps:
                self._advance()
            else:
                self.finish_reductions()
            self._reductions.append(reduction := self._reduction(param_group, gradients, overlaps))
            next(reduction)
            if not overlaps:
                self.finish_reductions()

        param_group.post_backward = reduce

    def _reduction(self, param_group: Any, gradients: dict[Any, Tensor], all_at_once: bool) -> Iterator[bool]:
        """Reduce-scatter, under HSDP all-reduce, and add the result to the shards' gradients. It empties the dict."""
        group, params, is_last = param_group._all_gather_process_group, list(gradients), param_group.all_reduce_grads
        dtype = param_group.mp_policy.reduce_dtype
        sizes = [param.sharded_size.numel() for param in params]
        output = torch.empty(sum(sizes), dtype=dtype, device="cpu")
        totals = list(output.split(sizes))

        def chunks(distance: int) -> list[Tensor]:
            rank = (group.rank() + distance) % group.size()
            own = (_chunk(gradients[param], param.fsdp_placement.dim, rank, group.size()) for param in params)
            return [chunk.to(dtype).contiguous().view(-1) for chunk in own]

        def start(distance: int) -> _Transfer:
            incoming = totals if distance == 1 else [*map(torch.empty_like, totals)]
            return self._start(group, distance, chunks(distance), incoming)

        starting: Iterable[_Transfer] = map(start, range(1, group.size()))
        starting, transfers = list(starting) if all_at_once else starting, []
        yield True
        for transfer in starting:
            if (received := transfer.receive()) is not totals:
                _add(totals, received)
            del received
            transfers.append(transfer)
            if not all_at_once:
                transfer.close()
        if group.size() > 1:
            _add(totals, chunks(0))
        else:
            torch.cat(chunks(0), out=output)
        gradients.clear()
        works = []
        if param_group._is_hsdp:  # as in FSDP, the replicas add up only after the last micro-batch
            if param_group._partial_reduce_output is not None:
                output += param_group._partial_reduce_output
            param_group._partial_reduce_output = None if is_last else output
            if is_last:
                works.append(dist.all_reduce(output, group=param_group._all_reduce_process_group, async_op=True))
        yield True
        for transfer in transfers:
            transfer.close()
        _wait_all(works)
        if is_last or not param_group._is_hsdp:
            for param, total in zip(params, totals, strict=True):
                fsdp.add_gradient(param, total.view(param.sharded_size))


def _is_large(params: list[Any]) -> bool:
    numel = sum(param.sharded_param.numel() for param in params)
    return numel >= MIN_UNBUFFERED_NUMEL and len(params) <= _MAX_UNBUFFERED_TENSORS


def _chunk(whole: Tensor, dim: int, rank: int, ranks: int) -> Tensor:
    """Return a rank's part, as FSDP shards it. The last ones may be short or empty."""
    size = -(-whole.shape[dim] // ranks)
    return whole[(slice(None),) * dim + (slice(rank * size, (rank + 1) * size),)]


def _add(totals: list[Tensor], terms: list[Tensor]) -> None:
    for total, term in zip(totals, terms, strict=True):
        total += term
