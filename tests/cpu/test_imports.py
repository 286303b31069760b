import gc
import weakref

import pytest

from plait.cpu.imports import paused_gc
from tests.support.parity import on_ranks


def test_the_collector_is_paused_and_comes_back_even_after_an_error():
    gc.unfreeze()
    try:
        with pytest.raises(ImportError), paused_gc("absent"):
            assert not gc.isenabled()
            raise ImportError
        assert (gc.isenabled(), gc.get_freeze_count()) == (True, 0)
    finally:
        gc.freeze()  # as the session had it


def test_what_a_program_has_frozen_stays_frozen():
    gc.freeze()
    with paused_gc("absent"):
        pass
    assert gc.isenabled() and gc.get_freeze_count()


def test_frozen_objects_are_not_counted_for_a_module_that_is_there(monkeypatch):
    monkeypatch.delattr(gc, "get_freeze_count")
    with paused_gc("plait"):
        assert gc.isenabled()


class Cycle:
    def __init__(self):
        self.itself = self


def test_a_late_import_in_a_forked_rank_freezes_nothing_of_the_program():
    def run():
        cycle = Cycle()
        with paused_gc("absent"):
            reference = weakref.ref(cycle)
        del cycle
        gc.collect()
        return reference() is None

    assert on_ranks(2, run)
