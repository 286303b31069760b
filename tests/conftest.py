import logging
import os

import pytest
import torch
import transformers

pytest.register_assert_rewrite("tests.support")
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # tests run side by side, and idle threads would spin


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs CUDA"))


@pytest.fixture(scope="session", autouse=True)
def ranks_that_start_with_what_tests_import():
    from plait.distributed.launch import PRELOAD
    from tests.support.models import FAMILIES

    classes = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]] for family in FAMILIES)
    PRELOAD[:0] = ["pytest", "plait.training.loggers.tensor_board", *(each.__module__ for each in classes)]


@pytest.fixture(scope="session", autouse=True)
def a_cache_of_their_own(tmp_path_factory):
    os.environ["PLAIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def reports_only_where_they_are_tested(request, monkeypatch):
    """Drawing takes longer than a tiny run does, and the tests make hundreds of those."""
    if "with_report" not in request.keywords:
        monkeypatch.setattr("plait.training.report.last_word._leave_report", lambda folder, stop: None)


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
