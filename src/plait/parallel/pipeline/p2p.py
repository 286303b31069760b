"""Point-to-point messages between the ranks of one pipeline.

Each message has a header of integers with its tensors' shapes and dtypes, so micro-batches may differ in shape. The
header also acknowledges the messages that its sender has received, so that their send buffers can be freed.
"""

import pickle
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import count, islice
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist

from plait.distributed.mesh import Mesh
from plait.distributed.sync import picklable_error
from plait.errors import PlaitError
from plait.phases import phase
from plait.watched import Waits, waits

MessageId = tuple[int, int, int]
"""What a message is for. The schedule's ids are a phase's index, a stage and a micro-batch."""
GENERATION = -1
_FINISHED, _FAILED = (-2, 0, 0), (-3, 0, 0)

_NONE, _TUPLE, _LIST = -1, -2, -3
_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_HEADER_LENGTH = 64
"""So many integers are sent at once. The rest of a longer header follows."""
_DRAIN_SECONDS = 2.0

_tags = count()
"""Engines share their groups. With a tag for each, one that was interrupted leaves gloo no messages for the next."""
_draining: list[threading.Thread] = []
"""The threads that drain failed engines' messages. NCCL ignores tags, so they must end before a group is used again."""
_interrupted: set[dist.ProcessGroup] = set()
"""NCCL's groups that can't be drained, and may hold a send."""


class FlatTree(NamedTuple):
    """A value flattened into its tensors and its structure, as a pytree is. A tensor that occurs twice is kept once."""

    structure: tuple[int, ...] | bytes
    """Integers for nested tuples and lists of tensors and `None`. Any other value is pickled around its tensors."""
    tensors: list[torch.Tensor]

    @classmethod
    def flatten(cls, value: Any) -> "FlatTree":
        indices: dict[torch.Tensor, int] = {}
        with suppress(_NeedsPickle):
            return cls(tuple(_encode(value, indices)), list(indices))
        pickler = _Pickler(file := BytesIO())
        pickler.dump(value)
        return cls(file.getvalue(), list(pickler.indices))

    def unflatten(self) -> Any:
        if isinstance(self.structure, bytes):
            return _Unpickler(self.structure, self.tensors).load()
        return _decode(iter(self.structure), self.tensors)

    @property
    def differentiable(self) -> list[torch.Tensor]:
        return [tensor for tensor in self.tensors if tensor.requires_grad]

    def map_differentiable(self, change: Callable[[list[torch.Tensor]], list[torch.Tensor]]) -> "FlatTree":
        """Return the tree with `change` applied to the tensors that need a gradient."""
        changed = iter(change(self.differentiable))
        return FlatTree(self.structure, [next(changed) if each.requires_grad else each for each in self.tensors])


class _NeedsPickle(Exception):
    pass


def _encode(value: Any, indices: dict[torch.Tensor, int]) -> Iterator[int]:
    if isinstance(value, torch.Tensor):
        yield indices.setdefault(value, len(indices))
    elif value is None:
        yield _NONE
    elif type(value) in (tuple, list):
        yield from (_TUPLE if type(value) is tuple else _LIST, len(value))
        for item in value:
            yield from _encode(item, indices)
    else:
        raise _NeedsPickle


def _decode(codes: Iterator[int], tensors: list[torch.Tensor]) -> Any:
    if (code := next(codes)) >= _NONE:
        return None if code == _NONE else tensors[code]
    items = [_decode(codes, tensors) for _ in range(next(codes))]
    return tuple(items) if code == _TUPLE else items


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self.indices: dict[torch.Tensor, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        return self.indices.setdefault(value, len(self.indices)) if isinstance(value, torch.Tensor) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, index: int) -> torch.Tensor:
        return self._tensors[index]


class _TensorMeta(NamedTuple):
    dtype: torch.dtype
    is_cpu: bool
    requires_grad: bool
    shape: tuple[int, ...]


class _MessageHeader(NamedTuple):
    message_id: MessageId
    acknowledged: int
    """How many of the receiver's messages the sender has received."""
    metas: list[_TensorMeta]
    structure: tuple[int, ...] | bytes


def _pack_header(message_id: MessageId, acknowledged: int, tree: FlatTree) -> list[torch.Tensor]:
    """Return the header's fixed part, the rest of its integers, and the pickled structure if there is one."""
    pickled, codes = (tree.structure, ()) if isinstance(tree.structure, bytes) else (b"", tree.structure)
    numbers = [*message_id, acknowledged, len(tree.tensors)]
    for tensor in tree.tensors:
        numbers += [_DTYPES.index(tensor.dtype), tensor.is_cpu, tensor.requires_grad, tensor.ndim, *tensor.shape]
    numbers = [2 + len(numbers) + len(codes), len(pickled), *numbers, *codes]
    integers = torch.tensor(numbers + [0] * (_HEADER_LENGTH - len(numbers)), device="cpu")
    parts = [integers[:_HEADER_LENGTH], integers[_HEADER_LENGTH:]]
    return [*parts, torch.frombuffer(bytearray(pickled), dtype=torch.uint8)] if pickled else parts


def _unpack_header(receive: Callable[[int, torch.dtype], torch.Tensor]) -> _MessageHeader:
    length, pickled_length, *first = receive(_HEADER_LENGTH, torch.int64).tolist()
    rest = receive(length - _HEADER_LENGTH, torch.int64).tolist() if length > _HEADER_LENGTH else []
    numbers = iter([*first, *rest][: length - 2])
    kind, stage, number, acknowledged, num_tensors = islice(numbers, 5)
    metas = []
    for _ in range(num_tensors):
        dtype, is_cpu, requires_grad, ndim = islice(numbers, 4)
        metas.append(_TensorMeta(_DTYPES[dtype], bool(is_cpu), bool(requires_grad), tuple(islice(numbers, ndim))))
    structure = receive(pickled_length, torch.uint8).numpy().tobytes() if pickled_length else tuple(numbers)
    return _MessageHeader((kind, stage, number), acknowledged, metas, structure)


class _Incoming(NamedTuple):
    tree: FlatTree
    works: list[dist.Work]
    acknowledged: int


class P2P:
    """Ranks are numbered along the pipeline. Headers go over gloo, and tensors on a GPU over NCCL.

    The host never waits for a send. A GPU may, so there the other side must `prefetch` it in the same order.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.rank, self.size, self._device = mesh.coordinate.pipeline, mesh.shape.pipeline, mesh.device
        self._groups = mesh.p2p_groups() if self.size > 1 else ()
        self._tag = next(_tags)
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._headers: dict[int, _MessageHeader] = {}
        """Those that are read, but whose tensors' receives aren't posted yet."""
        self._inbox: dict[tuple[int, MessageId], _Incoming] = {}
        self._pending_sends: dict[int, deque[list[dist.Work]]] = defaultdict(deque)
        self._received: Counter[int] = Counter()
        self._released: Counter[int] = Counter()
        self._posting = threading.Lock()
        self._connect()

    def send(self, rank: int, message_id: MessageId, tree: FlatTree) -> None:
        self._await_drains()
        parts = [*_pack_header(message_id, self._received[rank], tree), *tree.tensors]
        # All are ready before the first is posted, or an error here would leave half a message.
        ready = [part.detach().resolve_conj().resolve_neg().contiguous() for part in parts if part.numel()]
        self._pending_sends[rank].append([self._isend(rank, part) for part in ready])

    def prefetch(self, rank: int, message_id: MessageId) -> None:
        """Post the receive before its data is needed. A send on the CPU holds nothing up, so there this is put off."""
        if self._device.type != "cpu":
            self._post_until(rank, message_id)

    @phase("waiting")
    @waits(Waits.FOR_RANKS)
    def receive(self, rank: int, message_id: MessageId) -> FlatTree:
        self._post_until(rank, message_id)
        incoming = self._inbox.pop((rank, message_id))
        for work in incoming.works:
            work.wait()
        self._release_sends(rank, incoming.acknowledged)
        return incoming.tree

    def finish(self) -> None:
        """Wait until every rank has come this far, or learn that one has failed."""
        for rank in self._others:
            self.send(rank, _FINISHED, FlatTree.flatten(None))
        for rank in self._others:
            self.receive(rank, _FINISHED)
        for rank in self._others:
            self._release_sends(rank, self._released[rank] + len(self._pending_sends[rank]))

    def fail(self, error: BaseException) -> None:
        """Make the others raise `error` when they next wait for this rank, and receive what they send until then."""
        if not isinstance(error, Exception):  # an interrupt may have come in the middle of a header
            if self._device.type == "cuda":
                _interrupted.update(self._groups)
            return
        if _interrupted.intersection(self._groups):
            return
        notice = FlatTree(cloudpickle.dumps(picklable_error(error, dist.get_rank())), [])
        for rank in self._others:
            with suppress(RuntimeError):  # it has ended already
                self.send(rank, _FAILED, notice)
        threads = [threading.Thread(target=self._drain, args=(rank,), daemon=True) for rank in self._others]
        for thread in threads:
            thread.start()
        _draining.extend(threads)
        # A rank that waits in another axis's collective never answers, and this one must still get to raise.
        until = time.monotonic() + _DRAIN_SECONDS
        for thread in threads:
            thread.join(max(0.0, until - time.monotonic()))

    def _drain(self, rank: int) -> None:
        """A send that nobody receives would hold its GPU for good, and be the first thing that the next engine gets."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        with suppress(RuntimeError):  # it has ended
            while True:
                for key in [key for key in list(self._inbox) if key[0] == rank]:
                    for work in self._inbox.pop(key).works:
                        work.wait()
                if self._next_header(rank).message_id == _FAILED:
                    break
                try:
                    self._post_next(rank)
                except torch.OutOfMemoryError:
                    time.sleep(0.1)  # the failed step's tensors live for as long as its exception
            self._release_sends(rank, self._released[rank] + len(self._pending_sends[rank]))

    @phase("waiting")
    def _post_until(self, rank: int, message_id: MessageId) -> None:
        self._await_drains()
        while (rank, message_id) not in self._inbox:
            if (header := self._next_header(rank)).message_id == _FAILED:
                raise FlatTree(header.structure, []).unflatten()
            self._post_next(rank)

    def _next_header(self, rank: int) -> _MessageHeader:
        if rank not in self._headers:
            self._headers[rank] = _unpack_header(partial(self._receive_on_host, rank))
        return self._headers[rank]

    @waits(Waits.FOR_RANKS)
    def _receive_on_host(self, rank: int, length: int, dtype: torch.dtype) -> torch.Tensor:
        self._irecv(rank, tensor := torch.empty(length, dtype=dtype, device="cpu")).wait()
        return tensor

    def _post_next(self, rank: int) -> None:
        """All buffers exist before the first is posted, so that this can be tried again when memory has run out."""
        header = self._headers[rank]
        tensors = [
            torch.empty(meta.shape, dtype=meta.dtype, device="cpu" if meta.is_cpu else self._device)
            for meta in header.metas
        ]
        works = [self._irecv(rank, tensor) for tensor in tensors if tensor.numel()]
        for tensor, meta in zip(tensors, header.metas, strict=True):
            tensor.requires_grad_(meta.requires_grad)
        self._inbox[rank, header.message_id] = _Incoming(
            FlatTree(header.structure, tensors), works, header.acknowledged
        )
        self._received[rank] += 1
        del self._headers[rank]

    @phase("waiting")
    @waits(Waits.FOR_RANKS)
    def _release_sends(self, rank: int, acknowledged: int) -> None:
        """A send keeps its tensor until it is waited for, and only the other side can tell that this won't block."""
        while self._released[rank] < acknowledged:
            for work in self._pending_sends[rank].popleft():
                work.wait()
            self._released[rank] += 1

    def _isend(self, rank: int, tensor: torch.Tensor) -> dist.Work:
        work = dist.isend(tensor, group=self._groups[rank > self.rank], group_dst=rank, tag=self._tag)
        assert work is not None
        return work

    def _irecv(self, rank: int, tensor: torch.Tensor) -> dist.Work:
        with self._posting:  # NCCL's groups aren't thread-safe
            work = dist.irecv(tensor, group=self._groups[self.rank > rank], group_src=rank, tag=self._tag)
        assert work is not None
        return work

    @waits(Waits.FOR_RANKS)
    def _connect(self) -> None:
        """NCCL connects two ranks at their first send, which waits for the other side. So that is done in turns."""
        self._await_drains()
        for one in range(self.size if self._others else 0):
            for sender, receiver in ((one, (one + 1) % self.size), ((one + 1) % self.size, one)):
                if self.rank == sender:
                    self._isend(receiver, torch.zeros(1, device=self._device)).wait()
                elif self.rank == receiver:
                    self._irecv(sender, torch.zeros(1, device=self._device)).wait()

    def _await_drains(self) -> None:
        while _draining:
            _draining.pop().join()
        if self._device.type == "cuda" and _interrupted.intersection(self._groups):
            raise PlaitError(
                "An interrupt has ended a pipeline's step, whose sends may still be under way on the GPUs. "
                "Save what you need, and start the job again."
            )
