"""The sharding table: what the Hugging Face model calls each tensor, and which rank holds which region of it.

Each parallel axis edits the table as it shards the model. Loading, clipping, the optimizer, checkpoints and export read
only the table, and so know no layout. `ReplicaSync` reads it to keep replicated and tied parameters equal.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from itertools import pairwise, product
from math import prod
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from plait.config.quantization import QuantType
from plait.distributed.comm import all_to_all
from plait.distributed.mesh import ByAxis, FSDPAxes, Mesh, MeshShape
from plait.kernels.quantized import ABSMAX, PACKED, QuantizedWeight, quantized_weight
from plait.names import leaf, parent

_CACHED_PLACEMENTS = 1024

BROADCAST_BYTES = 2**28
"""The most that a rank sends in one collective of `ReplicaSync.broadcast_params`, unless a tensor's row is more."""
SUM_BYTES = {"cpu": 2**23, "cuda": 2**28}
"""About the most that it sends in one of `ReplicaSync.reduce_grads`."""


@dataclass(frozen=True, order=True)
class Region:
    """A rectangular region of a tensor."""

    start: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Region":
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def bounding(cls, regions: Sequence["Region"]) -> "Region":
        start = tuple(map(min, zip(*(region.start for region in regions), strict=True)))
        stop = tuple(map(max, zip(*(region.stop for region in regions), strict=True)))
        return cls(start, tuple(high - low for low, high in zip(start, stop, strict=True)))

    @property
    def stop(self) -> tuple[int, ...]:
        return tuple(start + size for start, size in zip(self.start, self.size, strict=True))

    @cached_property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(start, stop) for start, stop in zip(self.start, self.stop, strict=True))

    @property
    def numel(self) -> int:
        return prod(self.size)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this region of a tensor. Most are all of theirs, and a step would make views of hundreds."""
        return tensor if self.size == tensor.shape else tensor[self.index]

    def along(self, dim: int, start: int, stop: int) -> "Region":
        """Return this region with `start` to `stop` as its extent in one dimension."""
        return Region(
            (*self.start[:dim], start, *self.start[dim + 1 :]),
            (*self.size[:dim], stop - start, *self.size[dim + 1 :]),
        )

    def split(self, most: int) -> list["Region"]:
        """Return runs of whole rows, each of at most `most` elements or else of one row."""
        if self.numel <= most or not self.size:
            return [self]
        rows, stop = max(1, most * self.size[0] // self.numel), self.stop[0]
        return [self.along(0, start, min(start + rows, stop)) for start in range(self.start[0], stop, rows)]

    def shifted(self, dim: int, distance: int) -> "Region":
        return self.along(dim, self.start[dim] + distance, self.stop[dim] + distance)

    def intersect(self, other: "Region") -> "Region":
        start = tuple(map(max, self.start, other.start))
        stop = tuple(map(min, self.stop, other.stop))
        return Region(start, tuple(max(0, high - low) for low, high in zip(start, stop, strict=True)))

    def translate(self, source: "Region", target: "Region") -> "Region":
        """Return where this region lands when `source` is moved onto `target`."""
        corners = zip(self.start, source.start, target.start, strict=True)
        return Region(tuple(own - old + new for own, old, new in corners), self.size)


class Shard(NamedTuple):
    """A rank keeps `region` of a logical tensor in the region `local` of its own tensor."""

    region: Region
    local: Region


@dataclass(frozen=True, eq=False)
class Chunk:
    """A region of a logical tensor that a rank holds wholly or not at all. A tensor's chunks cover it exactly once."""

    region: Region
    mesh: MeshShape
    copies: dict[ByAxis, Region]
    """Where it lies in the local tensor, by coordinate on the placement's axes."""

    @cached_property
    def owner(self) -> int:
        """The one rank that counts it in the gradient norm, saves it, and sends it to whoever gathers the tensor."""
        return min(map(self.mesh.rank_of, self.copies))

    @cached_property
    def holders(self) -> dict[int, Region]:
        """`copies`, spelled out for every rank."""
        others = list(self.mesh.coordinates(self.mesh.keys() - next(iter(self.copies)).keys()))
        ranks = {self.mesh.rank_of(at | other): local for at, local in self.copies.items() for other in others}
        return dict(sorted(ranks.items()))


@dataclass(frozen=True, eq=False)
class Placement:
    """A tensor's shards by coordinate on `axes`. Along the mesh's other axes the tensor is replicated.

    The functions that make placements are cached, so all tensors that are sharded alike share one. A table then costs
    what one block's tensors cost, however many blocks and replicas there are.
    """

    mesh: MeshShape
    axes: tuple[str, ...]
    shards: dict[ByAxis, tuple[Shard, ...]]

    @classmethod
    def of(cls, mesh: MeshShape, axes: Iterable[str], shards_at: Callable[[ByAxis], Iterable[Shard]]) -> "Placement":
        names = mesh.ordered(axes)
        return cls(mesh, names, {at: tuple(shards_at(at)) for at in mesh.coordinates(names)})

    def project(self, coordinate: Mapping[str, int]) -> ByAxis:
        return ByAxis((axis, coordinate[axis]) for axis in self.axes)

    def at(self, coordinate: Mapping[str, int]) -> tuple[Shard, ...]:
        return self.shards[self.project(coordinate)]

    def extent(self, coordinate: Mapping[str, int], dim: int) -> int:
        """Return how far the shards at a coordinate reach along one dimension of the local tensor."""
        return max((shard.local.stop[dim] for shard in self.at(coordinate)), default=0)

    @cached_property
    def chunks(self) -> list[Chunk]:
        """The shards, divided wherever one begins or ends inside another."""
        corners = [
            end for own in self.shards.values() for shard in own for end in (shard.region.start, shard.region.stop)
        ]
        edges = [sorted(set(along_dim)) for along_dim in zip(*corners, strict=True)]
        cells: dict[Region, dict[ByAxis, Region]] = {}
        for at, shards in self.shards.items():
            for region, local in shards:
                spans = [
                    pairwise([edge for edge in dim_edges if start <= edge <= stop])
                    for dim_edges, start, stop in zip(edges, region.start, region.stop, strict=True)
                ]
                for span in product(*spans):
                    cell = Region(tuple(low for low, _ in span), tuple(high - low for low, high in span))
                    cells.setdefault(cell, {})[at] = cell.translate(region, local)
        return [Chunk(region, self.mesh, cells[region]) for region in sorted(cells)]

    @cached_property
    def by_owner(self) -> dict[int, list[Shard]]:
        owned: dict[int, list[Shard]] = {}
        for chunk in self.chunks:
            local = chunk.copies[self.project(self.mesh.coordinate_of(chunk.owner))]
            owned.setdefault(chunk.owner, []).append(Shard(chunk.region, local))
        return owned


class Quantized(NamedTuple):
    type: QuantType
    transposed: bool

    @property
    def column_dim(self) -> int:
        """The dimension of the logical weight along which its blocks run."""
        return 0 if self.transposed else -1


@dataclass(frozen=True)
class ParamSpec:
    """One logical parameter or buffer. The methods that shard it return a new spec, to be put into the table."""

    name: str
    """The key in the Hugging Face model's `state_dict()`."""
    aliases: tuple[str, ...]
    """The other keys of a tied tensor."""
    shape: tuple[int, ...]
    dtype: torch.dtype
    trains: bool
    saved: bool
    """False for buffers that the model computes and never stores."""
    path: str
    """Where the local tensors sit in the parallelized module tree."""
    placement: Placement
    partial_axes: frozenset[str] = frozenset()
    """The axes along which copies do different work, so that each gets only one term of their gradient."""
    fsdp_axes: FSDPAxes | None = None
    """The mesh of the FSDP unit that manages it, if one does."""
    quantized: Quantized | None = None
    """If set, `path` leads to its packed codes, and `dtype` is one that holds its dequantized values exactly."""

    @classmethod
    def replicated(cls, names: list[str], tensor: torch.Tensor, path: str, saved: bool, mesh: MeshShape) -> "ParamSpec":
        """Describe a tensor that every rank holds whole."""
        shape = tuple(tensor.shape)
        placement = _replicated(tuple(mesh.items()), shape)
        return cls(names[0], tuple(names[1:]), shape, tensor.dtype, tensor.requires_grad, saved, path, placement)

    @property
    def paths(self) -> tuple[str, ...]:
        """`path`, and after it that of a quantized weight's absmax."""
        return (self.path, self.path.removesuffix(PACKED) + ABSMAX) if self.quantized else (self.path,)

    @property
    def chunks(self) -> list[Chunk]:
        return self.placement.chunks

    def shards_of(self, rank: int) -> tuple[Shard, ...]:
        """Return all that `rank` holds."""
        return self.placement.at(self.placement.mesh.coordinate_of(rank))

    def owned_by(self, rank: int) -> list[Shard]:
        """Return the chunks that `rank` owns. Those of all ranks cover the tensor exactly once."""
        return self.placement.by_owner.get(rank, [])

    def partial(self, *axes: str) -> "ParamSpec":
        """Note that the gradients of copies along `axes` have to be summed."""
        return replace(self, partial_axes=self.partial_axes.union(axes))

    def split(self, axis: str | tuple[str, ...], dim: int, spans_of: Callable[[int], Iterable[range]]) -> "ParamSpec":
        """Shard a dimension that is still whole: index `i` along `axis` keeps `spans_of(i)`, end to end.

        Ranks whose spans overlap, as they do for shared key-value heads, each get one term of the gradient there.
        """
        axes = (axis,) if isinstance(axis, str) else axis
        spans = tuple(tuple(filter(None, spans_of(index))) for index in range(self.placement.mesh.size_of(axes)))
        return replace(self, placement=_split(self.placement, axes, dim, spans)).partial(*axes)

    def restrict(self, axis: str, indices: Collection[int]) -> "ParamSpec":
        """Keep the tensor only at some indices along `axis`, each of which does work of its own with it."""
        spec = replace(self, placement=_restricted(self.placement, axis, frozenset(indices)))
        return spec.partial(axis) if len(indices) > 1 else spec


ShardingTable = dict[str, ParamSpec]


def concatenate(specs: Sequence[ParamSpec], dim: int) -> list[ParamSpec]:
    """Describe tensors whose local shards are concatenated along `dim`, into one tensor at the first one's path."""
    placements = tuple(spec.placement for spec in specs)
    return [
        replace(spec, path=specs[0].path, placement=_appended(spec.placement, placements[:number], dim))
        for number, spec in enumerate(specs)
    ]


def fsdp_dim(shapes: Collection[Sequence[int]], ranks: int) -> int:
    """Return the dimension along which FSDP is to shard a tensor that has these local shapes on the different ranks.

    It pads the first to a multiple of `ranks`, so a stack of fewer experts than ranks would lie on only some of them,
    and be all-gathered at many times its size. It can shard another dimension only if that divides evenly.
    """
    is_padded = any(len(shape) == 3 and shape[0] % ranks for shape in shapes)
    return int(is_padded and all(shape[1] % ranks == 0 for shape in shapes))


def shard_by_fsdp(specs: Sequence[ParamSpec], axes: FSDPAxes) -> tuple[list[ParamSpec], int]:
    """Describe what FSDP does to the one local tensor that `specs` lie in, and return the dimension that it shards."""
    placements = tuple(spec.placement for spec in specs)
    dim = _fsdp_dim(placements, axes.shard)
    logical_dim = 1 - dim if specs[0].quantized and specs[0].quantized.transposed else dim
    sharded = [_fsdp_sharded(spec.placement, placements, axes.shard, logical_dim) for spec in specs]
    return [replace(spec, placement=own, fsdp_axes=axes) for spec, own in zip(specs, sharded, strict=True)], dim


def by_any_name(table: ShardingTable) -> ShardingTable:
    """Return the table with each tied tensor under its aliases too."""
    return {name: spec for spec in table.values() for name in (spec.name, *spec.aliases)}


def local_shards(table: ShardingTable, rank: int) -> Iterator[tuple[ParamSpec, tuple[Shard, ...]]]:
    """Yield each tensor of which `rank` holds anything, with what it holds."""
    for spec in table.values():
        if shards := spec.shards_of(rank):
            yield spec, shards


def to_local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's values of a tensor that FSDP may have sharded, detached and in the same storage."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def local_tensor(root: nn.Module, spec: ParamSpec) -> torch.Tensor:
    """Return the tensor that this rank's `Shard.local` regions of `spec` refer to, or a copy if it is quantized."""
    if spec.quantized:
        weight, packed, absmax = local_quantized(root, spec)
        return weight.dequantize(packed, absmax, dtype=spec.dtype)
    return to_local(attrgetter(spec.path)(root))


def local_quantized(root: nn.Module, spec: ParamSpec) -> tuple[QuantizedWeight, torch.Tensor, torch.Tensor]:
    """Return how this rank holds a quantized weight, with its shards of the codes and of the absmax."""
    module = root.get_submodule(parent(spec.path))
    weight = quantized_weight(module, leaf(spec.path).removesuffix(PACKED))
    assert weight is not None
    packed, absmax = map(to_local, weight.tensors(module))
    return weight, packed, absmax


@lru_cache(_CACHED_PLACEMENTS)
def _replicated(sizes: tuple[tuple[str, int], ...], shape: tuple[int, ...]) -> Placement:
    whole = Region.whole(shape)
    return Placement.of(MeshShape(sizes), (), lambda _: [Shard(whole, whole)])


@lru_cache(_CACHED_PLACEMENTS)
def _split(old: Placement, axes: tuple[str, ...], dim: int, spans: tuple[tuple[range, ...], ...]) -> Placement:
    def shards_at(at: ByAxis) -> Iterator[Shard]:
        for region, local in old.at(at):
            offset = 0
            for span in spans[old.mesh.index_of(at, axes)]:
                yield Shard(region.along(dim, span.start, span.stop), local.along(dim, offset, offset + len(span)))
                offset += len(span)

    return Placement.of(old.mesh, (*old.axes, *axes), shards_at)


@lru_cache(_CACHED_PLACEMENTS)
def _restricted(old: Placement, axis: str, indices: frozenset[int]) -> Placement:
    if len(indices) == old.mesh[axis]:
        return old
    return Placement.of(old.mesh, (*old.axes, axis), lambda at: old.at(at) if at[axis] in indices else ())


@lru_cache(_CACHED_PLACEMENTS)
def _appended(old: Placement, earlier: tuple[Placement, ...], dim: int) -> Placement:
    def shards_at(at: ByAxis) -> list[Shard]:
        offset = sum(placement.extent(at, dim) for placement in earlier)
        return [Shard(region, local.shifted(dim, offset)) for region, local in old.at(at)]

    return Placement.of(old.mesh, (axis for placement in (old, *earlier) for axis in placement.axes), shards_at)


@lru_cache(_CACHED_PLACEMENTS)
def _fsdp_dim(in_same_tensor: tuple[Placement, ...], axes: tuple[str, ...]) -> int:
    first, *others = in_same_tensor
    shapes = {Region.bounding([shard.local for shard in own]).stop for own in first.shards.values() if own}
    return 0 if others else fsdp_dim(shapes, first.mesh.size_of(axes))


@lru_cache(_CACHED_PLACEMENTS)
def _fsdp_sharded(old: Placement, in_same_tensor: tuple[Placement, ...], axes: tuple[str, ...], dim: int) -> Placement:
    """FSDP shards a local tensor as `torch.chunk` does, so the last shards may be short or empty."""

    def shards_at(at: ByAxis) -> Iterator[Shard]:
        rows = -(-max(placement.extent(at, dim) for placement in in_same_tensor) // old.mesh.size_of(axes))
        first = rows * old.mesh.index_of(at, axes)
        for region, local in old.at(at):
            if (kept := local.intersect(local.along(dim, first, first + rows))).numel:
                yield Shard(kept.translate(local, region), kept.shifted(dim, -first))

    return Placement.of(old.mesh, (*axes, *(axis for each in in_same_tensor for axis in each.axes)), shards_at)


class _Replica(NamedTuple):
    """A region of this rank's local tensor, and the ranks that it is synchronized with, this one among them."""

    spec: ParamSpec
    local: Region
    ranks: list[int]


class _Buckets:
    """Replicas, by the collective that moves them.

    All ranks agree on the buckets, since one with nothing to send still has to join the all-to-all.
    """

    def __init__(self, numel: int) -> None:
        self._numel, self._sent_in_last = numel, Counter[int]()
        self._buckets: list[list[_Replica]] = []

    def __iter__(self) -> Iterator[list[_Replica]]:
        return iter(self._buckets)

    def add(self, chunk: Chunk, receivers: int, own: _Replica | None) -> None:
        """A sender holds a copy for each receiver. The chunk's other senders send what the owner does."""
        sent = self._sent_in_last
        for piece in chunk.region.split(self._numel // receivers):
            if not self._buckets or sent[chunk.owner] + receivers * piece.numel > self._numel:
                self._buckets.append([])
                sent.clear()
            sent[chunk.owner] += receivers * piece.numel
            if own:
                self._buckets[-1].append(own._replace(local=piece.translate(chunk.region, own.local)))


class ReplicaSync:
    """Keeps the copies that FSDP doesn't know of bit-equal, once a step and in master precision.

    They are tied weights on several pipeline stages, and all that tensor-parallel ranks hold in common.
    """

    def __init__(self, root: nn.Module, table: ShardingTable, mesh: Mesh) -> None:
        self._root, self._mesh = root, mesh
        trained = [spec for spec in table.values() if spec.trains]
        self._dtype = trained[0].dtype if trained else torch.float32
        self._summed = _Buckets(SUM_BYTES[mesh.device.type] // self._dtype.itemsize)
        self._buckets = _Buckets(BROADCAST_BYTES // self._dtype.itemsize)
        for spec in trained:
            fsdp_axes = spec.fsdp_axes or FSDPAxes(mesh.fsdp_axes.reduced, shard=())
            at = spec.placement.project(mesh.coordinate)
            for chunk, summed, broadcast in _axes_to_sync(spec.placement, spec.partial_axes, fsdp_axes):
                local = chunk.copies.get(at)
                for buckets, axes in ((self._summed, summed), (self._buckets, broadcast)):
                    if axes:
                        ranks = self._peers(chunk, axes, fsdp_axes) if local else []
                        own = _Replica(spec, local, ranks) if local and len(ranks) > 1 else None
                        buckets.add(chunk, mesh.shape.size_of(tuple(axes)) - 1, own)

    def reduce_grads(self) -> None:
        """Sum the gradients of copies along their `partial_axes`. Every rank adds the terms in the same order."""
        for bucket in self._summed:
            self._sum(bucket)

    def _sum(self, bucket: list[_Replica]) -> None:
        gradients = [replica.local.of(self._gradient(replica.spec)) for replica in bucket]
        for gradient, terms in zip(gradients, self._exchange(bucket, gradients, slice(None)), strict=True):
            gradient.copy_(reduce(torch.add, terms))

    def broadcast_params(self) -> None:
        """Give all copies the first one's values, since vectorized kernels round by a number's place in its tensor."""
        for bucket in self._buckets:
            self._broadcast(bucket)

    def _broadcast(self, bucket: list[_Replica]) -> None:
        values = [local_tensor(self._root, replica.spec)[replica.local.index] for replica in bucket]
        # Offloaded masters are pinned, so their upload could still be reading them when the host next writes.
        sent = [value if value.device == self._mesh.device else value.clone() for value in values]
        for value, (first,) in zip(values, self._exchange(bucket, sent, slice(1)), strict=True):
            value.copy_(first)

    def _peers(self, chunk: Chunk, axes: Collection[str], fsdp_axes: FSDPAxes) -> list[int]:
        """Return the holders of `chunk` along `axes`. FSDP may have put it into another shard for each of them."""
        shape, own, free = self._mesh.shape, self._mesh.coordinate, {*axes, *fsdp_axes.shard}
        return sorted(
            shape.rank_of(own | at | other)
            for at in chunk.copies
            if all(axis in free or at[axis] == own[axis] for axis in at)
            for other in shape.coordinates(set(axes) - at.keys())
        )

    def _exchange(self, replicas: list[_Replica], own: list[torch.Tensor], senders: slice) -> list[list[torch.Tensor]]:
        """Return, for each replica, the tensors of `ranks[senders]`."""
        me, pairs = self._mesh.rank, list(zip(replicas, own, strict=True))
        sends = [(to, tensor) for each, tensor in pairs if me in each.ranks[senders] for to in each.ranks if to != me]
        receives = [(rank, tensor.shape) for each, tensor in pairs for rank in each.ranks[senders] if rank != me]
        # With offload some tensors are on the host, and then one download serves them all.
        devices = [tensor.device for each, tensor in pairs for rank in each.ranks[senders] if rank != me]
        received = iter(all_to_all(sends, receives, self._dtype, self._mesh.device, devices))
        return [[tensor if rank == me else next(received) for rank in each.ranks[senders]] for each, tensor in pairs]

    def _gradient(self, spec: ParamSpec) -> torch.Tensor:
        parameter = attrgetter(spec.path)(self._root)
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        return to_local(parameter.grad)


@lru_cache(_CACHED_PLACEMENTS)
def _axes_to_sync(
    placement: Placement, partial_axes: frozenset[str], fsdp_axes: FSDPAxes
) -> list[tuple[Chunk, list[str], list[str]]]:
    """Return the chunks that have copies, with the axes to sum gradients along and those to broadcast values along."""
    found, mesh = [], placement.mesh
    for chunk in placement.chunks:
        summed, broadcast = [], []
        for axis in mesh.ordered(mesh.keys() - fsdp_axes.reduced):
            lines: dict[ByAxis, list[tuple[Shard, ...]]] = {}
            for at in chunk.copies:
                lines.setdefault(at.replace(**dict.fromkeys([axis, *fsdp_axes.shard], 0)), []).append(
                    placement.shards[at]
                )
            if axis in placement.axes and all(len(line) == 1 for line in lines.values()):
                continue
            if axis in partial_axes:
                summed.append(axis)
            # Copies that get the same sum and lie in the same places, as tied ones on two stages do, round alike.
            if axis not in partial_axes or any(len(set(line)) > 1 for line in lines.values()):
                broadcast.append(axis)
        if summed or broadcast:
            found.append((chunk, summed, broadcast))
    return found
