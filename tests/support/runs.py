"""Small runs of the command, in this process or in processes of their own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
from safetensors.torch import load_file
from typer.testing import CliRunner

from plait.cli.app import app
from plait.training.run.folder import RunFolder
from tests.support.parity import assert_bit_equal

PAIRS = [{"prompt": "the cat" + " sat" * row, "completion": " on the mat." * (1 + row % 3)} for row in range(10)]
DROPOUT = {"attn_pdrop": 0.1, "embd_pdrop": 0.1, "resid_pdrop": 0.1}
PLAIT = [sys.executable, "-m", "plait"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def small_run(model, folder):
    """The settings of a run in `folder`/run, whose epochs have three steps, the last of them short."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    return {
        "model.name": str(model),
        "data.train": str(folder / "rows.jsonl"),
        "train.device": "cpu",
        "train.batch_size": 4,
        "optimizer.lr": 1e-2,
        "output.dir": str(folder / "run"),
    }


def as_arguments(settings):
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def metrics_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def status_of(folder):
    return json.loads((folder / "status.json").read_text())


def steps_done(folder):
    return (folder / "metrics.jsonl").read_text().count("\n") if (folder / "metrics.jsonl").exists() else 0


def as_if_killed(run, copy, step):
    """A copy that has come beyond its checkpoint of `step`, and ends in half a line."""
    shutil.copytree(run, copy)
    for path in [copy / "model", *(path for path in copy.glob("checkpoints/*") if int(path.name[5:]) > step)]:
        shutil.rmtree(path)
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (copy / "metrics.jsonl").write_text("".join(lines[: step + 2])[:-20])
    RunFolder(copy).write_status("running", requeue=True)
    return copy


def deterministic_metrics(folder):
    return [
        {key: value for key, value in line.items() if key not in ("seconds", "peak_memory", "mfu")}
        for line in metrics_of(folder)
    ]


def assert_same_run(folder, other):
    assert deterministic_metrics(folder) == deterministic_metrics(other)
    assert_bit_equal(*(load_file(each / "model/model.safetensors") for each in (folder, other)))


def wait_until(condition, process, seconds=120):
    """A costly condition is asked less often, so that it leaves the cores to the job."""
    until, worked = time.monotonic() + seconds, time.thread_time()
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < until
        time.sleep(min(0.01 + 10 * (time.thread_time() - worked), 0.2))
        worked = time.thread_time()


@contextmanager
def started(arguments, **environment):
    """In a session of its own, so that a test can signal the whole job. Nothing of it outlives the block."""
    process = subprocess.Popen(
        arguments, stderr=subprocess.PIPE, text=True, start_new_session=True, env=os.environ | environment
    )
    try:
        yield process
    finally:
        kill_all(process)


def process_tree(process):
    with suppress(psutil.Error):
        return (
            [parent := psutil.Process(process.pid), *parent.children(recursive=True)] if process.poll() is None else []
        )
    return []


def kill_all(process):
    """torchrun gives each rank a session of its own."""
    for member in process_tree(process):
        with suppress(psutil.Error):
            member.kill()
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def ranks_of(process):
    """The fork server's children, in the order in which they were started."""
    family = process_tree(process)
    return sorted((member for member in family[1:] if member.ppid() != process.pid), key=lambda member: member.pid)
