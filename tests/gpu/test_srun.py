"""Tasks that see only their own GPU, as under `srun --gpus-per-task=1`."""

import socket
from contextlib import ExitStack

import pytest
import torch
import yaml

from tests import emulator
from tests.support.runs import PLAIT, as_arguments, small_run, started, status_of
from tests.support.srun import as_task

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_tasks_that_see_one_gpu_each_train_together(gpt2_folder, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    settings = small_run(gpt2_folder, tmp_path) | {"train.device": "cuda", "layout.zero": 3}
    with socket.create_server(("", 0)) as free:
        shared = {"MASTER_PORT": str(free.getsockname()[1])} | ({emulator.GPUS: "1"} if emulator.is_on() else {})
    with ExitStack() as stack:
        tasks = []
        for rank in range(2):
            own = as_task(rank, 2, GPUS_ON_NODE=2) | {"CUDA_VISIBLE_DEVICES": str(rank)}
            tasks.append(stack.enter_context(started([*PLAIT, "train", *as_arguments(settings)], **shared, **own)))
        said = "".join(task.communicate(timeout=240)[1] for task in tasks)
    assert [task.returncode for task in tasks] == [0, 0], said
    stored = yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())
    assert (stored["layout"]["data"], status_of(tmp_path / "run")["status"]) == (2, "finished")
