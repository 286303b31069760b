import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.cluster.slurm import running_slurm
from tests.support.runs import small_run

PROGRAMS = ("ip", "unshare", "nsenter", "munged", "slurmctld", "slurmd", "srun")

# These runs last as long as a test needs them to, and would otherwise take thousands of steps.
SLOW_PLAN = """
import time
from torch.optim.optimizer import register_optimizer_step_post_hook

def edit(plan):
    register_optimizer_step_post_hook(lambda *_: time.sleep(0.2))
"""


def pytest_collection_modifyitems(config, items):
    if "cluster" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("cluster")])
        items[:] = [item for item in items if not item.get_closest_marker("cluster")]


@pytest.fixture(scope="session", autouse=True)
def root_and_programs():
    if os.geteuid() or not all(map(shutil.which, PROGRAMS)):
        pytest.fail(f"These tests need root, and {', '.join(PROGRAMS)}. `make test-cluster` installs those.")


@pytest.fixture(scope="session")
def slurm():
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, running_slurm(Path(folder)) as slurm:
        yield slurm


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def settings(gpt2_folder, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_PLAN)
    return small_run(gpt2_folder, tmp_path) | {
        "model.plan": f"{tmp_path}/slow.py:edit",
        "train.steps": 10**6,
        "train.precision": "fp64",
        "optimizer.schedule": "constant",
        "optimizer.lr": 1e-4,
        "layout.zero": 3,
    }
