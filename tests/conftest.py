"""The set-up of a test session: emulated GPUs, pooled ranks, and the fixtures that all folders share."""

import gc
import logging
import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support.parity", "tests.support.runs")

from tests import emulator  # noqa: E402
from tests.support import shared_gpus, startup  # noqa: E402

GPU_TESTS = Path(__file__).with_name("gpu")
GPU_ORDER = (
    "kernels",
    "grouped_mm",
    "experts",
    "axes",
    "fine_tune",
    "failing",
    "training",
    "check",
    "budgets",
    "offload",
    "post_training",
)
"""A real GPU's time may run out, so what an emulator says least about comes first. Other files and repeats follow."""


def pytest_addoption(parser):
    parser.addoption("--model", help="for tests/gpu/test_fine_tune.py, in place of a tiny one")
    parser.addoption("--data", help="the rows for that model")


def pytest_configure(config):
    """The emulator must be there before torch is imported, and then every test would find GPUs."""
    # Tests run side by side, so the idle threads of the processes that they start must sleep, and not spin.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    paths = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    is_for_gpus = config.option.markexpr.startswith("gpu") or all(path.is_relative_to(GPU_TESTS) for path in paths)
    if is_for_gpus and not emulator.is_on() and emulator.can_run():
        os.environ.update(emulator.environment())
        emulator.start()
    if is_for_gpus and not startup.is_on(shared_gpus.__name__):
        os.environ.update(startup.environment_with(shared_gpus.__name__))
        shared_gpus.start()
    if sys.platform == "linux":
        # Ranks inherit this. Otherwise gloo's thread pre-empts a rank that holds its lock, and then spins on it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Imports make many objects and no garbage, so the collector is kept away from them for the whole session."""
    if session.config.pluginmanager.has_plugin("dsession"):  # xdist's controller runs no test, and needs no torch
        return (yield)
    gc.disable()
    try:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        torch.set_num_threads(1)  # tests run side by side, and idle threads would spin
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report all that is frozen as leaked


def pytest_report_header():
    return "GPUs: emulated" if emulator.is_on() else []


def pytest_collection_modifyitems(items):
    import torch

    def urgency(item):
        name = item.path.stem.removeprefix("test_")
        return bool(item.get_closest_marker("sweep")), GPU_ORDER.index(name) if name in GPU_ORDER else len(GPU_ORDER)

    items.sort(key=lambda item: urgency(item) if item.get_closest_marker("gpu") else ())
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.device_count():
            remedy = "run it with -m gpu" if emulator.can_run() else "the emulator needs a CPU build of torch"
            item.add_marker(pytest.mark.skip(reason=f"there is no GPU; {remedy}"))
        elif (real := item.get_closest_marker("real_gpu")) and emulator.is_on():
            item.add_marker(pytest.mark.skip(reason=f"the emulator can't check {real.args[0]}"))
        elif item.get_closest_marker("emulated") and not emulator.is_on():
            item.add_marker(pytest.mark.skip(reason="it looks into the emulator"))


@pytest.fixture(scope="session", autouse=True)
def rank_pool():
    """Have the fork server import what the tests' ranks need, and end the pooled ranks with the session."""
    from plait.distributed.fork_server import PRELOAD
    from tests.support import pool

    # The fork server starts with the first launch, in whatever directory that test has moved to.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(GPU_TESTS.parents[1])]))
    PRELOAD.insert(0, "tests.support.preload")
    yield
    pool.shut_down()


@pytest.fixture
def pooled_ranks():
    """Inside the test, `plait.launch`, `plait.train` and the commands run on pooled ranks."""
    from tests.support import pool

    def swap(old, new):
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "plait" and vars(module).get("launch") is old:
                module.launch = new

    swap(pool.launch_fresh, pool.launch)
    yield
    swap(pool.launch, pool.launch_fresh)


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """One cache for all of xdist's workers, so that each finds the others' probe results."""
    base = tmp_path_factory.getbasetemp()
    (folder := (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache").mkdir(exist_ok=True)
    os.environ["PLAIT_CACHE"] = str(folder)


@pytest.fixture
def no_probe_cache(tmp_path_factory, monkeypatch):
    """For tests that patch code which the probe runs. A file in the place of the cache's folder makes it miss."""
    from plait.resolve.probe.cache import probe_cache_dir

    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path_factory.mktemp("no_probe_cache")))
    probe_cache_dir().touch()


@pytest.fixture(autouse=True)
def seed_torch():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def skip_reports(request, monkeypatch):
    """Drawing takes longer than a tiny run does, and the tests make hundreds of those."""
    if "with_report" not in request.keywords:
        monkeypatch.setattr("plait.training.api._write_final_report", lambda folder, stop: None)


@pytest.fixture(scope="session")
def gpt2_folder(tmp_path_factory):
    """A tiny GPT-2 with a tokenizer. Tests must not change it."""
    from tests.support.models import save_with_tokenizer

    return save_with_tokenizer(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(autouse=True)
def logging_as_it_was(monkeypatch):
    """The command takes plait's logger over, which other tests listen to."""
    log = logging.getLogger("plait")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(log, name, getattr(log, name))
    yield
    log.setLevel(0)
