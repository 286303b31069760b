"""Gives every rank of a job the token store of a source, which the job's machines make once between them.

A machine's first rank acts for it. If no machine has the store, rank 0 reads the source and the others help. Machines
that then don't find the store in their cache get a copy. So nothing depends on whether they share that folder.
"""

import logging
import os
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from plait.data.cache import find_store, load_or_build, store_key
from plait.data.file_watcher import FileStamps
from plait.data.groups import GroupWorker
from plait.data.images.columns import NeedsProcessor
from plait.data.prepare import SourceChanged, prepare, transform_again, workers_for
from plait.data.readers.source import Source
from plait.data.store import TokenStore, TokenStoreWriter, create_private
from plait.data.transform import Transform
from plait.data.workers import Machine
from plait.distributed import job
from plait.distributed.requests import Requests
from plait.distributed.sync import all_gather_call, run_with_heartbeat
from plait.errors import Refusal

log = logging.getLogger("plait")

NEEDS_PROCESSOR = "needs_processor"
"""This count marks a store that ends at its source's first image, because it was made without the processor."""
_LEAVES_STATE = "leaves_state"
"""This count marks a store after whose rows the transform has state, on which the next source's rows depend."""

_READ_ATTEMPTS = 2
_BYTES_AT_ONCE, _PIECES_UNDER_WAY = 2**23, 4


class _Order(NamedTuple):
    """A store that is wanted."""

    source: Source
    worker: GroupWorker
    settings: Sequence[object]
    """All that determines its tokens, besides the source's rows."""
    stamps: FileStamps
    key: str

    def check_unchanged(self) -> None:
        if self.source.stamps() != self.stamps:  # the key is that of other rows
            raise SourceChanged

    def content_key(self) -> str:
        """Unlike `key`, this is the same for copies of a large file. Pictures need the very same files."""
        rows = self.stamps if self.worker.processor else self.source.fingerprint(log_left_out=False, by_content=True)
        return store_key([rows, *self.settings])


class JobStores:
    """Opens a run's sources in their order. All ranks make the same calls."""

    def __init__(self, check_takes_images: Callable[[NeedsProcessor, GroupWorker], None]) -> None:
        self._check_takes_images, self._is_first = check_takes_images, job.local_rank() == 0
        self._logged: set[Source] = set()
        self.start_over()

    def start_over(self) -> None:
        """Let the next source be the first that the transform sees."""
        self._stateful: defaultdict[Transform | None, list[_Order]] = defaultdict(list)
        """The sources that have left state in each transform."""
        self._transformed: dict[Transform | None, int] = {}
        """How many of those it has seen in this process. Without an entry it must start anew."""

    def open(self, source: Source, worker: GroupWorker, settings: Sequence[object]) -> TokenStore:
        """`settings` has what determines the tokens, besides the source, the worker's config and its transform."""
        earlier = self._stateful[worker.transform]
        transform = worker.transform and (worker.transform.key, [order.key for order in earlier])
        for _ in range(_READ_ATTEMPTS):
            with source.tag_errors(), suppress(SourceChanged):
                order = cache(partial(self._order, source, worker, [*settings, worker.config, transform]))
                if (store := self._open(order)).summary.counts[_LEAVES_STATE]:
                    earlier.append(order())
                return store
            log.info("%s has changed while it was read.", source.place)
        raise Refusal(f"{source.place} keeps changing while it is read. Wait until it is written, or train on a copy.")

    def _order(self, source: Source, worker: GroupWorker, settings: list[object]) -> _Order:
        stamps, fingerprint = source.stamps(), source.fingerprint(log_left_out=source not in self._logged)
        self._logged.add(source)
        if worker.processor:  # a copy of the rows in another folder has other pictures
            settings = [*settings, worker.processor.key, list(stamps)]
        return _Order(source, worker, settings, stamps, store_key([fingerprint, *settings]))

    def _open(self, make_order: Callable[[], _Order]) -> TokenStore:
        # Each machine's first rank goes ahead, so that the others find the store, and a download happens once.
        order = run_with_heartbeat("data", lambda: make_order() if self._is_first else None)
        store = run_with_heartbeat("data", lambda: order and find_store(order.key))
        if dist.get_world_size() > 1:
            store = self._with_other_machines(order, store)
        store = run_with_heartbeat("data", lambda: self._load_or_build(order) if order and store is None else store)
        return run_with_heartbeat("data", lambda: self._load_or_build(make_order()) if store is None else store)

    def _with_other_machines(self, order: _Order | None, store: TokenStore | None) -> TokenStore | None:
        """Return `None` on a machine that has other rows or files than the one that makes or has the store."""
        found = _by_rank(lambda: order and (order.key, store is not None))
        if len(found) == 1 or all(has_store for _, has_store in found.values()):
            return store
        keys = {rank: key for rank, (key, _) in found.items()}
        if len(set(keys.values())) > 1:
            key = run_with_heartbeat("data", lambda: order and order.content_key())
            keys = _by_rank(lambda: key)
        leader = next((rank for rank, (_, has_store) in found.items() if has_store), min(found))
        team = [rank for rank, key in keys.items() if key == keys[leader]]
        own = order if dist.get_rank() in team else None
        if not found[leader][1]:
            store = self._build_together(own, leader)
        sizes = _by_rank(lambda: _sizes(store))[leader]
        requests = Requests(lambda piece: _read_piece(store, *piece))
        send = partial(requests.send, leader)
        return requests.run("data", lambda: _copy(own, sizes, send) if own and store is None else store)

    def _build_together(self, order: _Order | None, leader: int) -> TokenStore | None:
        helps = order is not None and dist.get_rank() != leader
        with workers_for(order.worker) if order and helps else nullcontext() as workers:
            requests = Requests(lambda group: workers and workers.submit(group))
            capacities = _by_rank(lambda: workers and workers.capacity)
            others = [Machine(partial(requests.send, rank), capacity) for rank, capacity in capacities.items()]
            return requests.run("data", lambda: self._load_or_build(order, others) if order and not helps else None)

    def _load_or_build(self, order: _Order, others: Sequence[Machine] = ()) -> TokenStore:
        return load_or_build(order.source.name, order.key, partial(self._tokenize, order, others))

    def _tokenize(self, order: _Order, others: Sequence[Machine], folder: Path, unfinished: Path) -> None:
        worker, transform = order.worker, order.worker.transform
        stateful, transformed = self._stateful[transform], self._transformed.pop(transform, None)
        if transform and transformed is None:
            transform.restart()
        for earlier in stateful[transformed:]:
            transform_again(earlier.source, earlier.worker)
        with TokenStoreWriter(folder) as writer:
            try:
                prepare(order.source, worker, writer, unfinished, others)
            except NeedsProcessor as row:
                self._check_takes_images(row, worker)
                writer.summary.counts[NEEDS_PROCESSOR] = 1  # it is cached, so that no later start looks for it again
            order.check_unchanged()
            writer.watched = transform.stamps if transform else {}
            if transform and transform.keeps_state():
                writer.summary.counts[_LEAVES_STATE] = 1
        self._transformed[transform] = len(stateful) + writer.summary.counts[_LEAVES_STATE]


def _by_rank(work: Callable[[], Any]) -> dict[int, Any]:
    return {rank: value for rank, value in enumerate(all_gather_call("data", work)) if value is not None}


def _sizes(store: TokenStore | None) -> dict[str, int] | None:
    return None if store is None else {name: (store.folder / name).stat().st_size for name in store.file_names}


def _read_piece(store: TokenStore | None, name: str, start: int) -> bytes:
    assert store is not None
    with (store.folder / name).open("rb") as file:
        return os.pread(file.fileno(), _BYTES_AT_ONCE, start)


def _copy(order: _Order, sizes: dict[str, int], send: Callable[[Any], Future[bytes]]) -> TokenStore | None:
    def fill(folder: Path, _: Path) -> None:
        for name, size in sizes.items():
            with create_private(folder / name) as file:
                pieces: deque[Future[bytes]] = deque()
                for start in range(0, size, _BYTES_AT_ONCE):
                    pieces.append(send((name, start)))
                    if len(pieces) == _PIECES_UNDER_WAY:
                        file.write(pieces.popleft().result())
                file.writelines(piece.result() for piece in pieces)
        order.check_unchanged()

    store = load_or_build(order.source.name, order.key, fill)
    return store if store.is_current() else None
