"""Letters between the ranks of one pipeline. Each says what it holds, so no shape needs to be agreed beforehand."""

import pickle
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from io import BytesIO
from itertools import count
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist

from plait.distributed.mesh import Mesh
from plait.distributed.sync import picklable_error
from plait.errors import PlaitError
from plait.phases import phase
from plait.watched import Waits, waits


class FlatTree(NamedTuple):
    wrapping: bytes
    tensors: list[torch.Tensor]

    @classmethod
    def of(cls, value: Any) -> "FlatTree":
        packer = _Packer(file := BytesIO())
        packer.dump(value)
        return cls(file.getvalue(), list(packer.places))

    def opened(self) -> Any:
        return _Unpacker(self).load()

    @property
    def differentiable(self) -> list[torch.Tensor]:
        return [tensor for tensor in self.tensors if tensor.requires_grad]

    def through(self, change: Callable[[list[torch.Tensor]], list[torch.Tensor]]) -> "FlatTree":
        """With `change` applied to the tensors that need a gradient."""
        changed = iter(change(self.differentiable))
        return FlatTree(self.wrapping, [next(changed) if each.requires_grad else each for each in self.tensors])


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self.places: dict[torch.Tensor, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        return self.places.setdefault(value, len(self.places)) if isinstance(value, torch.Tensor) else None


class _Unpacker(pickle.Unpickler):
    def __init__(self, parcel: FlatTree) -> None:
        super().__init__(BytesIO(parcel.wrapping))
        self._tensors = parcel.tensors

    def persistent_load(self, place: int) -> torch.Tensor:
        return self._tensors[place]


_FINISHED, _FAILED = "finished", "failed"

_tags = count()
"""Engines share their groups. With a tag for each, one that was interrupted leaves gloo no letters for the next."""
_draining: list[threading.Thread] = []
"""For engines that have failed. NCCL ignores tags, so these must end before a group is used again."""
_DRAIN_SECONDS = 2.0
_interrupted: set[dist.ProcessGroup] = set()
"""NCCL's groups that can't be drained, and may hold a send."""


class _Blank(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    is_cpu: bool
    requires_grad: bool


class _Envelope(NamedTuple):
    subject: Hashable
    wrapping: bytes
    blanks: list[_Blank]
    confirms: int
    """How many of the addressee's letters the sender has received."""


class _Incoming(NamedTuple):
    parcel: FlatTree
    works: list[dist.Work]
    confirms: int


class P2P:
    """Ranks are numbered along the pipeline. Headers go over gloo, and tensors on a GPU over NCCL.

    The host never waits for a send. A GPU may, so there the other side must `prefetch` it in the same order.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.rank, self.size, self._device = mesh.coordinate.pipeline, mesh.shape.pipeline, mesh.device
        self._groups = mesh.p2p_groups() if self.size > 1 else ()
        self._tag = next(_tags)
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._headers: dict[int, _Envelope] = {}
        """Read, but not yet followed by their tensors."""
        self._inbox: dict[tuple[int, Hashable], _Incoming] = {}
        self._under_way: dict[int, deque[list[dist.Work]]] = defaultdict(deque)
        self._received: Counter[int] = Counter()
        self._confirmed: Counter[int] = Counter()
        self._posting = threading.Lock()
        self._connect()

    def send(self, rank: int, subject: Hashable, parcel: FlatTree) -> None:
        self._await_drains()
        blanks = [_Blank(each.shape, each.dtype, each.is_cpu, each.requires_grad) for each in parcel.tensors]
        envelope = bytearray(pickle.dumps(_Envelope(subject, parcel.wrapping, blanks, self._received[rank])))
        parts = [torch.tensor(len(envelope)), torch.frombuffer(envelope, dtype=torch.uint8), *parcel.tensors]
        # All are ready before the first is posted, or an error here would leave half a letter.
        ready = [part.detach().resolve_conj().resolve_neg().contiguous() for part in parts if part.numel()]
        self._under_way[rank].append([self._isend(rank, part) for part in ready])

    def prefetch(self, rank: int, subject: Hashable) -> None:
        """Post the receive before its data is needed. A send on the CPU holds nothing up, so there this is put off."""
        if self._device.type != "cpu":
            self._post_until(rank, subject)

    @phase("waiting")
    @waits(Waits.FOR_RANKS)
    def receive(self, rank: int, subject: Hashable) -> FlatTree:
        self._post_until(rank, subject)
        incoming = self._inbox.pop((rank, subject))
        for work in incoming.works:
            work.wait()
        self._let_go(rank, incoming.confirms)
        return incoming.parcel

    def finish(self) -> None:
        """Wait until every rank has come this far, or learn that one has failed."""
        for rank in self._others:
            self.send(rank, _FINISHED, FlatTree(b"", []))
        for rank in self._others:
            self.receive(rank, _FINISHED)
        for rank in self._others:
            self._let_go(rank, self._confirmed[rank] + len(self._under_way[rank]))

    def fail(self, error: BaseException) -> None:
        """Make the others raise `error` when they next wait for this rank, and receive what they send until then."""
        if not isinstance(error, Exception):  # an interrupt may have come in the middle of a header
            _interrupted.update(self._groups if self._device.type == "cuda" else ())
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
                if self._header(rank).subject == _FAILED:
                    break
                try:
                    self._post_next(rank)
                except torch.OutOfMemoryError:
                    time.sleep(0.1)  # the failed step's tensors live for as long as its exception
            self._let_go(rank, self._confirmed[rank] + len(self._under_way[rank]))

    @phase("waiting")
    def _post_until(self, rank: int, subject: Hashable) -> None:
        self._await_drains()
        while (rank, subject) not in self._inbox:
            if (header := self._header(rank)).subject == _FAILED:
                raise pickle.loads(header.wrapping)
            self._post_next(rank)

    @waits(Waits.FOR_RANKS)
    def _header(self, rank: int) -> _Envelope:
        if rank not in self._headers:
            self._irecv(rank, length := torch.tensor(0)).wait()
            self._irecv(rank, pickled := torch.empty(int(length), dtype=torch.uint8)).wait()
            self._headers[rank] = pickle.loads(pickled.numpy().tobytes())
        return self._headers[rank]

    def _post_next(self, rank: int) -> None:
        """All buffers exist before the first is posted, so that this can be tried again when memory has run out."""
        header = self._headers[rank]
        tensors = [
            torch.empty(blank.shape, dtype=blank.dtype, device="cpu" if blank.is_cpu else self._device)
            for blank in header.blanks
        ]
        works = [self._irecv(rank, tensor) for tensor in tensors if tensor.numel()]
        for tensor, blank in zip(tensors, header.blanks, strict=True):
            tensor.requires_grad_(blank.requires_grad)
        self._inbox[rank, header.subject] = _Incoming(FlatTree(header.wrapping, tensors), works, header.confirms)
        self._received[rank] += 1
        del self._headers[rank]

    @phase("waiting")
    @waits(Waits.FOR_RANKS)
    def _let_go(self, rank: int, confirmed: int) -> None:
        """A send keeps its tensor until it is waited for, and only the other side can tell that this won't block."""
        while self._confirmed[rank] < confirmed:
            for work in self._under_way[rank].popleft():
                work.wait()
            self._confirmed[rank] += 1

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
            for sender, addressee in ((one, (one + 1) % self.size), ((one + 1) % self.size, one)):
                if self.rank == sender:
                    self._isend(addressee, torch.zeros(1, device=self._device)).wait()
                elif self.rank == addressee:
                    self._irecv(sender, torch.zeros(1, device=self._device)).wait()

    def _await_drains(self) -> None:
        while _draining:
            _draining.pop().join()
        if self._device.type == "cuda" and _interrupted.intersection(self._groups):
            raise PlaitError(
                "An interrupt has ended a pipeline's step, whose sends may still be under way on the GPUs. "
                "Save what you need, and start the job again."
            )
