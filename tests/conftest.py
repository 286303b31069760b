import logging
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support.parity", "tests.support.runs")

from tests import emulator  # noqa: E402
from tests.support import shared_gpus, startup  # noqa: E402

GPU_TESTS = Path(__file__).with_name("gpu")
GPU_ORDER = ("kernels", "axes", "fine_tune", "failing", "training", "check", "budgets", "offload", "post_training")
"""A real GPU's time may run out, so what an emulator says least about comes first. Other files and repeats follow."""


def pytest_addoption(parser):
    parser.addoption("--model", help="for tests/gpu/test_fine_tune.py, in place of a tiny one")
    parser.addoption("--data", help="the rows for that model")


def pytest_configure(config):
    """The emulator must be there before torch is imported, and then every test would find GPUs."""
    paths = [Path(argument.partition("::")[0]).resolve() for argument in config.args]
    is_for_gpus = config.option.markexpr.startswith("gpu") or all(path.is_relative_to(GPU_TESTS) for path in paths)
    if is_for_gpus and not emulator.is_on() and emulator.can_run():
        os.environ.update(emulator.environment())
        emulator.start()
    if is_for_gpus and not startup.is_on(shared_gpus.__name__):
        os.environ.update(startup.environment_with(shared_gpus.__name__))
        shared_gpus.start()

    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # tests run side by side, and idle threads would spin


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
def ranks_that_start_with_what_tests_import():
    import transformers

    from plait.distributed.launch import PRELOAD
    from tests.support.models import FAMILIES

    classes = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]] for family in FAMILIES)
    PRELOAD[:0] = ["pytest", "plait.training.monitor.tensorboard_logger", *(each.__module__ for each in classes)]


@pytest.fixture(scope="session", autouse=True)
def a_cache_of_their_own(tmp_path_factory):
    os.environ["PLAIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def same_random_numbers():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def reports_only_where_they_are_tested(request, monkeypatch):
    """Drawing takes longer than a tiny run does, and the tests make hundreds of those."""
    if "with_report" not in request.keywords:
        monkeypatch.setattr("plait.training.api._write_final_report", lambda folder, stop: None)


@pytest.fixture(scope="session")
def gpt2_folder(tmp_path_factory):
    """A tiny GPT-2 with a tokenizer. Tests must not change it."""
    from tests.support.models import save_with_tokenizer

    return save_with_tokenizer(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture
def logging_as_it_was(monkeypatch):
    """The command takes plait's logger over, which other tests listen to."""
    log = logging.getLogger("plait")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(log, name, getattr(log, name))
    yield
    log.setLevel(0)
