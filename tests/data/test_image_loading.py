"""`ImageLoader` loads ahead in order, within its budget, and holds nothing that is no longer needed."""

import threading
import weakref

import pytest
import torch

from plait.data.images.loading import ImageLoader
from plait.data.images.pictures import ImageRef
from plait.errors import Refusal
from tests.support.pictures import draw_picture

ROW_BYTES = 400


class CountingProcessor:
    """A picture's width is its number."""

    def __init__(self):
        self.done, self.by_caller, self.most_held, self._results = [], [], 0, []

    def inputs(self, images):
        pixels = torch.full([ROW_BYTES // 4], float(number := images[0].width))
        self.done.append(number)
        self.by_caller += [number] * (threading.current_thread() is threading.main_thread())
        self._results.append(weakref.ref(pixels))
        self.most_held = max(self.most_held, self.held)
        return {"pixel_values": pixels}

    @property
    def held(self):
        return sum(result() is not None for result in self._results)


def settle():
    while threads := [thread for thread in threading.enumerate() if thread.name == "plait-images"]:
        for thread in threads:
            thread.join() if thread.is_alive() else None


@pytest.fixture
def loading(tmp_path):
    """Returns a processor, and a function that makes a batch of rows with the pictures of some numbers."""

    def make(rows_that_fit, threads=3):
        processor = CountingProcessor()
        loader = ImageLoader(processor, int(rows_that_fit * ROW_BYTES), threads)

        def row(number):
            draw_picture(number, (number, 2), path := tmp_path / f"{number}.png")
            return loader.row([ImageRef.of_path(path)], f"line {number}")

        return processor, lambda *numbers: list(map(row, numbers))

    yield make
    settle()


def prefetch(rows):
    for row in rows:
        row.prefetch()
    settle()


def use(rows, settles=True):
    """As a call of the engine does. A step that settles is slower than the loading."""
    prefetch(rows)
    numbers = []
    for row in rows:
        numbers.append(int(row.load()["pixel_values"][0]))
        settle() if settles else None
    return numbers


@pytest.mark.parametrize("settles", [True, False])
@pytest.mark.parametrize("rows_that_fit", [0.5, 4])
def test_memory_is_bounded_whatever_the_batch(rows_that_fit, settles, loading):
    processor, batch = loading(rows_that_fit)
    rows, ahead = batch(*range(1, 41)), max(1, rows_that_fit)
    assert not processor.done
    prefetch(rows)
    assert sorted(processor.done) == list(range(1, 1 + ahead))
    assert use(rows, settles) == sorted(processor.done) == list(range(1, 41))
    settle()
    assert processor.most_held <= ahead + 1
    assert processor.held == 0
    assert not (settles and processor.by_caller)


def test_rows_that_are_asked_for_again_are_kept_until_their_batch_goes(loading):
    processor, batch = loading(8)
    use(batch(1, 1))  # this shows the loader that pictures come again
    processor.done.clear()
    pairs, following = batch(2, 2, 3, 3), batch(4, 4)
    prefetch(pairs + following)
    assert use(pairs) == use(pairs) == [2, 2, 3, 3]
    assert sorted(processor.done) == [2, 3, 4]
    del pairs
    assert processor.held == 1


def test_a_batch_for_later_gives_way(loading):
    """An evaluation comes between two steps, and the later step's pictures have filled the budget."""
    processor, batch = loading(3)
    prefetch(later := batch(1, 2, 3, 4))
    assert use(batch(*range(11, 20))) == list(range(11, 20))
    assert use(later) == [1, 2, 3, 4]
    assert not processor.by_caller
    assert processor.most_held <= 3 + 1


def test_a_dropped_batch_is_forgotten(loading):
    processor, batch = loading(2)
    prefetch(batch(1, 2, 3, 4))
    assert processor.held == 0
    assert use(batch(5, 6)) == [5, 6]
    assert sorted(processor.done) == [1, 2, 5, 6]


def test_a_failure_is_raised_by_its_own_row(loading, tmp_path):
    _, batch = loading(8)
    rows = batch(1, 2, 3)
    (tmp_path / "2.png").unlink()
    prefetch(rows)
    assert use(rows[::2]) == [1, 3]
    with pytest.raises(Refusal, match=r"line 2: the image \S+2\.png doesn't exist"):
        rows[1].load()
