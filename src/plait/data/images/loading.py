"""Decoding and processing pictures on threads, ahead of the step that needs them and within a budget of memory."""

import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from plait.data.images.pictures import ImageRef
from plait.data.images.processor import Processor
from plait.data.images.rows import RowImages
from plait.data.images.split import ImageInputs
from plait.errors import Refusal

BYTES_AHEAD = 256 << 20
"""The most bytes of inputs that a rank holds beside those in use, or one row's if that has more."""
_MOST_THREADS = 4


@dataclass(eq=False)
class _Pictures:
    """The pictures of a row. Rows that have the same ones share this, and it goes with the last of those rows."""

    refs: Sequence[ImageRef]
    inputs: ImageInputs | None = None
    is_wanted: bool = False
    is_loading: bool = False
    is_used: bool = False


class ImageLoader:
    """Hands out lazy rows. Those that are prefetched load in that order, from the one after the last that was used."""

    def __init__(self, processor: Processor, budget: int = BYTES_AHEAD, threads: int | None = None) -> None:
        self._processor, self._budget, self._threads = processor, budget, threads or _count_threads()
        self._lock = threading.Condition()
        self._by_refs = WeakValueDictionary[tuple[ImageRef, ...], _Pictures]()
        self._queue = deque[ref[_Pictures]]()
        """The pictures that are wanted. A batch that is dropped, such as a skipped one, takes its own along."""
        self._held = WeakKeyDictionary[_Pictures, int]()
        """The bytes of those that have loaded. One that is loading counts as the largest so far."""
        self._largest, self._running = 0, 0
        self._keeps_used = False
        """Once a row has been asked for twice, as in DPO, used inputs stay for as long as there is room for them."""

    def row(self, refs: Sequence[ImageRef], place: str) -> RowImages:
        """Return the images of the row at `place`. Nothing is opened yet."""
        return _LazyRow(self, self._by_refs.setdefault(tuple(refs), _Pictures(tuple(refs))), place)

    def _prefetch(self, pictures: _Pictures) -> None:
        with self._lock:
            self._keeps_used |= pictures.is_used
            if not pictures.is_wanted:
                pictures.is_wanted = True
                self._queue.append(ref(pictures))
                if len(self._queue) > 2 * len(self._by_refs):
                    self._queue = deque(own for own in self._queue if own())
                self._start_more()

    def _load(self, pictures: _Pictures) -> ImageInputs:
        with self._lock:
            self._keeps_used |= pictures.is_used
            if pictures.is_wanted:  # what stands before it is for a later call
                self._queue.rotate(-self._queue.index(ref(pictures)))
                self._start_more()
                self._lock.wait_for(lambda: not pictures.is_loading)
                self._queue.popleft()
            inputs, pictures.is_wanted, pictures.is_used = pictures.inputs, False, True
            if not (self._keeps_used and inputs):
                self._drop(pictures)
            self._start_more()
        # After a thread's failure, this one tries again, and so raises the error where the step needs the pictures.
        return inputs or self._process(pictures)

    def _start_more(self) -> None:
        """Each row gets a thread that ends with it, so none is left over after a run, however that has ended."""
        most = self._threads if self._largest else 1  # until a row has loaded, nothing tells how many would fit
        while self._running < most and threading.main_thread().is_alive() and (pictures := self._next_with_room()):
            threading.Thread(target=self._work, args=(pictures,), name="plait-images").start()
            self._held[pictures], pictures.is_loading = self._largest, True
            self._running += 1

    def _next_with_room(self) -> _Pictures | None:
        """Return the first wanted pictures that aren't held, and make room by dropping those that are needed later."""
        kept = {own for own in self._held if own.is_loading}
        for first in filter(None, (own() for own in self._queue)):
            if first not in self._held:
                break
            kept.add(first)
        else:
            return None
        room = self._budget - self._largest
        if kept and sum(self._held[own] for own in kept) > room:
            return None
        later = sorted((own for own in self._held if own not in kept), key=lambda own: not own.is_wanted)
        while later and sum(self._held.values()) > room:
            self._drop(later.pop())
        return first

    def _drop(self, pictures: _Pictures) -> None:
        self._held.pop(pictures, None)
        pictures.inputs = None

    def _work(self, pictures: _Pictures) -> None:
        try:
            with suppress(Exception):
                pictures.inputs = self._process(pictures)
        finally:
            with self._lock:
                self._held[pictures] = size = sum(own.nbytes for own in (pictures.inputs or {}).values())
                self._largest, self._running, pictures.is_loading = max(self._largest, size), self._running - 1, False
                self._lock.notify_all()
                self._start_more()

    def _process(self, pictures: _Pictures) -> ImageInputs:
        images = [own.open() for own in pictures.refs]
        try:
            return self._processor.inputs(images)
        except Refusal as error:
            raise Refusal(f"{' and '.join(own.name for own in pictures.refs)}: {error}") from error


class _LazyRow(RowImages):
    def __init__(self, loader: ImageLoader, pictures: _Pictures, place: str) -> None:
        self._loader, self._pictures, self._place = loader, pictures, place

    def load(self) -> ImageInputs:
        try:
            return self._loader._load(self._pictures)
        except Refusal as error:
            raise Refusal(f"{self._place}: {error}") from error

    def identity(self) -> Any:
        return [own.digest for own in self._pictures.refs]

    def prefetch(self) -> None:
        self._loader._prefetch(self._pictures)


def _count_threads() -> int:
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(cores, _MOST_THREADS))
