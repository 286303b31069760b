"""What a task makes of srun's variables."""

import os
import socket
from datetime import timedelta

import pytest
import torch

import plait
from plait.distributed import environment, job
from plait.training.recipes import read_recipe
from tests.support.runs import small_run
from tests.support.srun import as_task


@pytest.fixture
def task(monkeypatch):
    def become(rank=0, size=2, **others):
        for name, value in as_task(rank, size, **others).items():
            monkeypatch.setenv(name, value)
        return environment.slurm_task()

    monkeypatch.setattr(os, "environ", {})
    return become


def test_nodes_may_have_different_numbers_of_tasks(task):
    sizes = [task(size=24, STEP_TASKS_PER_NODE="8(x2),2,3(x2)", NODEID=node).local_size for node in range(5)]
    assert (sizes, job.local_ranks(), job.running_ranks()) == ([8, 8, 2, 3, 3], 3, 24)


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("gpu[007-010,012],big1", "gpu007"), ("r[2,4]n[08-09]-ib", "r2n08-ib")]
)
def test_tasks_meet_on_the_first_node(task, nodes, first):
    assert task(STEP_NODELIST=nodes).host == first


def test_neighbouring_jobs_and_steps_have_ports_of_their_own(task):
    own = task()
    ports = {own._replace(step=f"{job}.{step}").port for job in range(10**6, 10**6 + 100) for step in range(100)}
    assert (len(ports), min(ports) > 1024, max(ports) < 29400) == (100 * 100, True, True)


def test_the_users_address_and_port_win(task, monkeypatch):
    own = task(STEP_RESV_PORTS="12001-12003")
    assert own.port == 12001
    monkeypatch.setenv("MASTER_ADDR", "head-ib")
    monkeypatch.setenv("MASTER_PORT", "4000")
    assert (own.host, own.port) == ("head-ib", 4000)


def test_a_port_in_use_is_named(task, monkeypatch):
    with socket.create_server(("", 0)) as other:
        monkeypatch.setenv("MASTER_PORT", str(other.getsockname()[1]))
        with pytest.raises(plait.PlaitError, match=r"is in use\. Name a free one in MASTER_PORT"):
            job.srun_rendezvous(task(), timedelta(seconds=1))


def test_a_task_that_never_comes_is_an_error(task, monkeypatch):
    with socket.create_server(("", 0)) as free:
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    with pytest.raises(plait.PlaitError, match=r"2 tasks haven't all met .* Every task must run plait"):
        job.srun_rendezvous(task(), timedelta(seconds=0.2))


def test_tasks_that_see_one_gpu_each_must_not_all_see_the_same(task, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    task(GPUS_ON_NODE=2)
    assert job.pick_device(None, job.local_ranks()) == "cuda"
    task(GPUS_ON_NODE=1)
    with pytest.raises(plait.Refusal, match="needs 2 GPU"):
        job.pick_device(None, job.local_ranks())


def test_a_runs_folder_leaves_the_number_of_ranks_to_srun(gpt2_folder, tmp_path, monkeypatch):
    run = plait.train(small_run(gpt2_folder, tmp_path) | {"train.steps": 1})
    for name, value in as_task(0, 2).items():
        monkeypatch.setenv(name, value)
    assert (read_recipe(run / "recipe.yaml").layout.data, read_recipe(run).layout.data) == (1, None)
