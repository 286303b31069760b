"""Pooled ranks behave as freshly launched ones do, and keep nothing of an earlier test."""

import gc
import logging
import os
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import plait
from plait import Layout
from tests.support import models, pool
from tests.support.batches import ragged
from tests.support.parity import adamw


def process_ids():
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, os.getpid())
    return found


def on_pool(function, ranks=2):
    return pool.launch(function, ranks, device="cpu")


def test_the_same_processes_serve_every_world_size(tmp_path):
    """A process that kept a group of the first job would have been replaced."""

    def train():
        layout = Layout(data=2, pipeline=2, zero=3)
        engine = plait.Engine(models.tiny(n_layer=2), layout=layout, optimizer=adamw, device="cpu")
        engine.step(ragged())
        engine.save(tmp_path / "saved")
        return process_ids()

    first = on_pool(train, 4)
    assert on_pool(process_ids, 3) == first[:3]


def test_the_fork_server_has_imported_the_whole_preload_list():
    """It passes over an `ImportError` in silence, and every rank would then be slow to start."""
    assert on_pool(lambda: "tests.support.preload" in sys.modules, 1)


def state():
    log = logging.getLogger("plait")
    return {
        "patches": (plait.Engine.step.__name__, hasattr(plait.Layout, "planted"), dist.barrier.__name__),
        "globals": (models.VOCABULARY, list(models.FAMILIES), os.getloadavg.__name__),
        "process": (os.environ.get("PLANTED"), Path.cwd(), gc.isenabled()),
        "logging": (log.level, len(log.handlers), log.propagate),
        "torch": (torch.get_default_dtype(), torch.is_grad_enabled(), torch.rand(1).item()),
    }


def test_what_one_call_changes_is_gone_in_the_next(tmp_path):
    def change():
        mock.patch.object(plait.Engine, "step", print).start()
        plait.Layout.planted = dist.barrier = os.getloadavg = print
        models.VOCABULARY, models.FAMILIES["planted"], os.environ["PLANTED"] = 1, {}, "1"
        os.chdir(tmp_path)
        gc.disable()
        log = logging.getLogger("plait")
        log.setLevel(logging.DEBUG)
        log.addHandler(logging.NullHandler())
        log.propagate = False
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.manual_seed(5)
        return os.getpid()

    before = on_pool(state)
    assert on_pool(change) == on_pool(os.getpid)
    assert on_pool(state) == before


def test_ranks_get_the_callers_environment_and_directory(monkeypatch, tmp_path):
    on_pool(int)
    monkeypatch.setenv("PLANTED", "1")
    monkeypatch.chdir(tmp_path)
    assert on_pool(state)["process"] == ("1", tmp_path, True)


def test_a_failure_is_raised_and_replaces_all_ranks():
    first = on_pool(process_ids)
    with pytest.raises(ZeroDivisionError):
        on_pool(lambda: 1 / dist.get_rank() and dist.barrier())
    assert not set(first) & set(on_pool(process_ids))


def test_a_rank_that_leaves_threads_behind_is_replaced():
    def leak():
        for _ in range(3):
            threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        return os.getpid()

    assert on_pool(leak, 1) != on_pool(os.getpid, 1)
