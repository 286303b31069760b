"""examples/slurm.sbatch, and the other ways of starting plait, under a real Slurm."""

import json
import re
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from tests.cluster.runs import assert_as_if_unbroken, data_ranks, resumed_after, stops
from tests.support.runs import as_arguments, process_tree, started, status_of, steps_done, wait_until

pytestmark = pytest.mark.cluster

EXAMPLE = Path(__file__).parents[2] / "examples/slurm.sbatch"

WHERE_AM_I = """
import json, os, pathlib, sys
import torch.distributed as dist
import plait

def place():
    places = [None] * dist.get_world_size()
    dist.all_gather_object(places, [os.environ[name] for name in ("SLURMD_NODENAME", "LOCAL_RANK", "LOCAL_WORLD_SIZE")])
    return places

if __name__ == "__main__":
    print(json.dumps(plait.launch(place, 3, device="cpu")))
"""

FAILING = """
import os, time
import plait

def fail_on_task_1():
    if os.environ["SLURM_PROCID"] == "1":
        raise KeyError("the cause")
    time.sleep(600)

plait.launch(fail_on_task_1, 2, device="cpu")
"""

IS_A_TASK = "from plait.distributed import environment; print('is a task:', environment.slurm_task() is not None)"


class Job:
    """The example, on two nodes with one rank each."""

    def __init__(self, slurm, settings, run):
        self.slurm, self.run = slurm, run
        self.recipe, self.log = run.with_name("recipe.yaml"), run.with_name("job.log")
        self.recipe.write_text(yaml.safe_dump(settings))
        options = ["--parsable", "--nodes=2", "--ntasks-per-node=1", f"--output={self.log}"]
        self.number = slurm.run("sbatch", *options, EXAMPLE, self.recipe, run).stdout.strip()

    def said(self):
        return self.log.read_text() if self.log.exists() else ""

    def wait_until(self, condition):
        try:
            wait_until(condition, self.slurm.process, seconds=240)
        except AssertionError as error:
            error.add_note(self.said())
            raise

    def wait_for_steps(self):
        done = steps_done(self.run)
        self.wait_until(lambda: steps_done(self.run) > done + 2)

    def wait_for_state(self, *states):
        self.wait_until(lambda: self.slurm.job(self.number)["JobState"] in states)
        return self.slurm.job(self.number)

    def update(self, field):
        """Slurm refuses a `now` that has passed on the way."""
        words = ("scontrol", "update", f"JobId={self.number}", field)
        self.wait_until(lambda: self.slurm.run(*words, check=False).returncode == 0)


def test_the_example_goes_through_time_limits_and_a_requeue_to_the_end(slurm, settings, run):
    job = Job(slurm, settings, run)
    # First the time left falls below the example's ten minutes, and then it runs out all at once.
    for restarts, limit in enumerate(["TimeLimit=9", "EndTime=now"], 1):
        job.wait_for_steps()
        job.update(limit)
        job.wait_until(lambda restarts=restarts: slurm.job(job.number)["Restarts"] == str(restarts))
        job.wait_for_state("PENDING", "RUNNING")
        job.update("TimeLimit=240")
    job.wait_for_steps()
    slurm.run("scontrol", "requeuehold", job.number)  # as preemption does
    job.wait_for_state("PENDING")
    step = steps_done(run)
    assert status_of(run) == {"status": "stopped", "requeue": True, "reason": "SIGTERM", "saved_step": step}

    job.recipe.write_text(yaml.safe_dump(settings | {"train.steps": step + 3}))
    slurm.run("scontrol", "release", job.number)
    end, said = job.wait_for_state("COMPLETED", "FAILED"), job.said()
    assert (end["ExitCode"], end["Restarts"], status_of(run)["status"]) == ("0:0", "3", "finished"), said
    causes, steps = zip(*stops(said), strict=True)
    assert (causes[0], causes[2], "DUE TO TIME LIMIT" in said) == ("SIGUSR1", "SIGTERM", True), said
    assert (list(steps), data_ranks(run)) == (resumed_after(said), 2)
    assert_as_if_unbroken(run, settings, step + 3)


def test_the_example_saves_when_it_is_cancelled_and_stays_cancelled(slurm, settings, run):
    job = Job(slurm, settings, run)
    job.wait_for_steps()
    slurm.run("scancel", job.number)
    end = job.wait_for_state("CANCELLED", "PENDING")
    assert (end["JobState"], end["Restarts"], status_of(run)["saved_step"]) == ("CANCELLED", "0", steps_done(run))


def test_tasks_join_one_job_however_they_lie_on_the_nodes(slurm, tmp_path):
    (tmp_path / "script.py").write_text(WHERE_AM_I)
    nodes = ["--distribution=arbitrary", "--nodelist=node2,node1,node2"]
    done = slurm.run("srun", "--ntasks=3", *nodes, "python", tmp_path / "script.py")
    places = [["node2", "0", "2"], ["node1", "0", "1"], ["node2", "1", "2"]]
    assert ([json.loads(line) for line in done.stdout.splitlines()], done.stderr) == ([places] * 3, "")


def test_a_batch_script_starts_local_ranks(slurm, settings, run):
    words = as_arguments(settings | {"train.steps": 2, "layout.data": 2})
    script = " ".join(["plait", "train", *words])
    slurm.run("sbatch", "--wait", "--ntasks=4", f"--output={run}.log", f"--wrap={script}")
    assert (data_ranks(run), status_of(run)["status"]) == (2, "finished")


def test_only_the_tasks_of_a_step_of_several_are_ranks(slurm, tmp_path):
    (probe := tmp_path / "probe.py").write_text(IS_A_TASK)

    def answers(*words):
        return re.findall(r"is a task: (\w+)", slurm.run(*words).stdout)

    def in_a_terminal(command):
        return answers("script", "--quiet", "--return", "--command", command, "/dev/null")

    assert answers("srun", "--ntasks=2", "python", probe) == ["True", "True"]
    assert answers("srun", "--ntasks=1", "python", probe) == ["False"]
    assert answers("salloc", "--ntasks=2", "python", probe) == ["False"]
    assert answers("salloc", "--ntasks=2", "srun", "--ntasks=1", "python", probe) == ["False"]
    shell = f"[ $SLURM_PROCID = 0 ] || exit 0; python {probe}; srun --overlap --ntasks=2 python {probe}"
    assert in_a_terminal(f"srun --ntasks=2 --pty bash -c '{shell}'") == ["False", "True", "True"]
    submit = f"[ $SLURM_PROCID = 1 ] || sbatch --wait --output={tmp_path}/log --wrap='python {probe}'"
    assert answers("srun", "--ntasks=2", "bash", "-c", f"{submit}; cat {tmp_path}/log; true")[-1] == "False"


def test_torchrun_under_srun_keeps_its_ranks_and_saves_on_a_warning(slurm, settings, run):
    torchrun = ["torchrun", "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400", "--rdzv-id=test"]
    signals = "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1"
    srun = ["srun", "--nodes=2", "--job-name=agents", *torchrun, signals, "-m", "plait", "train"]
    with started(slurm.words(*srun, *as_arguments(settings))) as process:
        wait_until(lambda: steps_done(run) > 2, process)
        slurm.run("scancel", "--signal=USR1", "--name=agents")
        said = process.communicate(timeout=120)[1]
    assert (data_ranks(run), stops(said)) == (2, [("SIGUSR1", steps_done(run))]), said
    assert status_of(run)["saved_step"] == steps_done(run)


def test_a_task_that_dies_ends_the_others(slurm, settings, run):
    with started(slurm.words("srun", "--nodes=2", "plait", "train", *as_arguments(settings))) as process:
        wait_until(lambda: steps_done(run) > 2, process)
        for each in process_tree(slurm.process):
            with suppress(psutil.Error):
                if f"output.dir={run}" in each.cmdline() and each.environ().get("SLURM_PROCID") == "1":
                    each.kill()
        said = process.communicate(timeout=60)[1]
    assert (process.returncode != 0, said.count("error: Rank 0")) == (True, 1), said
    assert (status_of(run)["status"], status_of(run)["requeue"]) == ("failed", True)


def test_a_task_that_fails_ends_one_that_is_busy(slurm, tmp_path):
    (tmp_path / "script.py").write_text(FAILING)
    done = slurm.run("srun", "--nodes=2", "python", tmp_path / "script.py", check=False)
    assert (done.returncode, "error: Rank 1 has failed: 'the cause'" in done.stderr) == (1, True), done.stderr


def test_a_task_that_is_refused_before_it_joins_ends_the_others(slurm, settings, tmp_path):
    """Its node lacks the data."""
    (tmp_path / "rows.jsonl").rename(tmp_path / "node1.jsonl")
    words = as_arguments(settings | {"data.train": f"{tmp_path}/$SLURMD_NODENAME.jsonl"})
    done = slurm.run("srun", "--nodes=2", "bash", "-c", " ".join(["plait", "train", *words]), check=False)
    assert (done.returncode != 0, done.stderr.count("node2.jsonl")) == (True, 1), done.stderr
