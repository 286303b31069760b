import gc

import pytest

from plait.cpu.imports import paused_gc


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
