"""Letters between the ranks of one pipeline. Each says what it holds, so no shape needs to be agreed beforehand."""

import pickle
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import cloudpickle
import torch
import torch.distributed as dist

from plait.distributed.collectives import portable
from plait.distributed.mesh import Mesh
from plait.distributed.parcel import Parcel
from plait.phases import phase

_FINISHED, _FAILED = "finished", "failed"

_tags = count()
"""Engines share their groups. With a tag for each, one that has failed leaves no letters for the next."""


_last_letters: list[object] = []
"""Those of engines that have failed. A send that is collected with its engine never arrives."""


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


class Links:
    """Sending never waits. Ranks are numbered along the pipeline."""

    def __init__(self, mesh: Mesh) -> None:
        self.rank, self.size, self._device = mesh.place.pipeline, mesh.shape.pipeline, mesh.device
        self._groups = mesh.one_way_groups() if self.size > 1 else ()
        self._tag = next(_tags)
        self._others = [rank for rank in range(self.size) if rank != self.rank]
        self._inbox: dict[tuple[int, Hashable], Parcel] = {}
        self._under_way: dict[int, deque[list[dist.Work]]] = defaultdict(deque)
        self._received: Counter[int] = Counter()
        self._confirmed: Counter[int] = Counter()
        self._connect()

    def send(self, rank: int, subject: Hashable, parcel: Parcel) -> None:
        blanks = [_Blank(each.shape, each.dtype, each.is_cpu, each.requires_grad) for each in parcel.tensors]
        envelope = bytearray(pickle.dumps(_Envelope(subject, parcel.wrapping, blanks, self._received[rank])))
        parts = [torch.tensor(len(envelope)), torch.frombuffer(envelope, dtype=torch.uint8), *parcel.tensors]
        # All are ready before the first is posted, or an error here would leave half a letter.
        ready = [part.detach().resolve_conj().resolve_neg().contiguous() for part in parts if part.numel()]
        self._under_way[rank].append([self._post(rank, part) for part in ready])

    def receive(self, rank: int, subject: Hashable) -> Parcel:
        while (rank, subject) not in self._inbox:
            self._take_next(rank)
        return self._inbox.pop((rank, subject))

    def finish(self) -> None:
        """Wait until every rank has come this far, or learn that one has failed."""
        for rank in self._others:
            self.send(rank, _FINISHED, Parcel(b"", []))
        for rank in self._others:
            self.receive(rank, _FINISHED)
        for rank in self._others:
            self._let_go(rank, self._confirmed[rank] + len(self._under_way[rank]))

    def fail(self, error: Exception) -> None:
        """Make the others raise `error` when they next wait for this rank."""
        _last_letters.append(self._under_way)
        for rank in self._others:
            with suppress(RuntimeError):  # it has ended already
                self.send(rank, _FAILED, Parcel(cloudpickle.dumps(portable(error, dist.get_rank())), []))

    @phase("waiting")
    def _take_next(self, rank: int) -> None:
        length = self._fetch(rank, torch.tensor(0))
        envelope = pickle.loads(self._fetch(rank, torch.empty(int(length), dtype=torch.uint8)).numpy().tobytes())
        if envelope.subject == _FAILED:
            raise pickle.loads(envelope.wrapping)
        tensors = []
        for blank in envelope.blanks:
            empty = torch.empty(blank.shape, dtype=blank.dtype, device="cpu" if blank.is_cpu else self._device)
            tensors.append(self._fetch(rank, empty).requires_grad_(blank.requires_grad))
        self._inbox[rank, envelope.subject] = Parcel(envelope.wrapping, tensors)
        self._received[rank] += 1
        self._let_go(rank, envelope.confirms)

    @phase("waiting")
    def _let_go(self, rank: int, confirmed: int) -> None:
        """A send keeps its tensor until it is waited for, and only the other side can tell that this won't block."""
        while self._confirmed[rank] < confirmed:
            for work in self._under_way[rank].popleft():
                work.wait()
            self._confirmed[rank] += 1

    def _post(self, rank: int, tensor: torch.Tensor) -> dist.Work:
        work = dist.isend(tensor, group=self._groups[rank > self.rank], group_dst=rank, tag=self._tag)
        assert work is not None
        return work

    def _fetch(self, rank: int, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel():
            dist.recv(tensor, group=self._groups[self.rank > rank], group_src=rank, tag=self._tag)
        return tensor

    def _connect(self) -> None:
        """NCCL connects two ranks at their first send, which waits for the other side. So that is done in turns."""
        for one in range(self.size if self._others else 0):
            for sender, addressee in ((one, (one + 1) % self.size), ((one + 1) % self.size, one)):
                if self.rank == sender:
                    self._post(addressee, torch.zeros(1, device=self._device)).wait()
                elif self.rank == addressee:
                    self._fetch(sender, torch.zeros(1, device=self._device))
