"""`train.profile`."""

import gzip
import json
import re
import subprocess
import sys

import pytest

import plait
from plait.training.monitor.trace_summary import format_table, summarize_trace
from plait.training.recipes import read_recipe
from tests.support.runs import DROPOUT, as_arguments, assert_same_run, command, small_run

PHASES = ["data", "forward", "head and loss", "backward", "update", "waiting for other ranks", "other"]


def shares_in(text):
    """Of the phases, then of the operators."""
    lines = (re.findall(r"^(.+?) +[\d,.]+ +([\d.]+)%", part, re.MULTILINE) for part in text.split("\n\n")[1:])
    return [{name: float(share) for name, share in part} for part in lines]


@pytest.mark.parametrize(
    "layout",
    [
        {"data": 2, "zero": 3, "recompute": 1},
        pytest.param({"data": 2, "zero": 0}, marks=pytest.mark.sweep),
        pytest.param({"data": 2, "zero": 1}, marks=pytest.mark.sweep),
        pytest.param({"tensor": 2}, marks=pytest.mark.sweep),
        pytest.param({"tensor": 4, "tensor_mode": "2d"}, marks=pytest.mark.sweep),
        pytest.param({"pipeline": 2, "pipeline_schedule": "zero-bubble"}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_a_profile_has_every_rank_and_phase_and_changes_no_number(gpt2_folder, tmp_path, layout, pooled_ranks):
    settings = small_run(gpt2_folder, tmp_path) | {"layout": layout, "train.steps": 4, "model.config": DROPOUT}
    run = plait.train(settings | {"train.profile": True})
    assert_same_run(run, plait.train(settings | {"output.dir": str(tmp_path / "plain")}))
    assert not (tmp_path / "plain/profiles").exists()

    (folder,) = (run / "profiles").iterdir()
    assert folder.name == "step-3"
    for rank in range(plait.Layout(**layout).ranks):
        trace = json.loads(gzip.decompress((folder / f"rank-{rank}.json.gz").read_bytes()))
        assert {"plait: forward", "plait: backward"} <= {event.get("name") for event in trace["traceEvents"]}
    phases, operators = shares_in((folder / "table.txt").read_text())
    assert list(phases) == PHASES
    assert sum(phases.values()) == pytest.approx(100, abs=0.5)
    assert len(operators) == 10


@pytest.mark.sweep
def test_the_profiler_prints_nothing_of_its_own(gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.delenv("KINETO_LOG_LEVEL", raising=False)
    words = as_arguments(small_run(gpt2_folder, tmp_path) | {"train.steps": 1, "train.profile": True})
    done = subprocess.run([sys.executable, "-m", "plait", "train", *words], capture_output=True, text=True, timeout=120)
    assert "Training for 1 step into" in done.stderr
    assert "under the profiler" in done.stderr
    assert "profiler_start" not in done.stderr


@pytest.mark.usefixtures("logging_as_it_was")
def test_a_resumed_run_may_profile_another_step_and_outlives_a_failure_to_write(gpt2_folder, tmp_path):
    run = tmp_path / "run"

    def train(*words):
        done = command("train", *words)
        assert done.exit_code == 0, done.stderr
        return done.stderr

    first = as_arguments(small_run(gpt2_folder, tmp_path))
    assert "train.profile=9 has no effect" in train(*first, "train.steps=1", "train.profile=9")
    log = train(run, "train.steps=3", "train.profile=2")
    assert (run / "profiles/step-2/table.txt").read_text() in log
    assert "waiting" not in log
    (run / "profiles/step-4").touch()
    assert "The profile of step 4 is not whole" in train(run, "train.steps=4", "train.profile=true")


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "soon", "[1]"])
def test_what_is_no_step_is_refused(value):
    with pytest.raises(plait.Refusal, match=r"train\.profile is .*number of a step"):
        read_recipe(None, ["model.name=m", f"train.profile={value}"])


def test_time_counts_once_and_kernels_count_where_they_were_launched():
    def event(kind, name, start, end, **links):
        return {"ph": "X", "cat": kind, "name": name, "ts": 1000 * start, "dur": 1000 * (end - start), "args": links}

    events = [
        event("user_annotation", "plait: other", 0, 100),
        event("user_annotation", "plait: forward", 10, 40),
        event("user_annotation", "plait: backward", 40, 90),
        event("user_annotation", "gloo:all_reduce", 60, 80),
        event("cpu_op", "aten::linear", 10, 30),
        event("cpu_op", "aten::mm", 15, 30, **{"External id": 7}),
        event("cpu_op", "autograd::engine::evaluate_function: AddBackward0", 55, 65),
        event("cpu_op", "AddBackward0", 56, 63),
        event("cuda_runtime", "cudaLaunchKernel", 20, 21, correlation=3),
        event("kernel", "gemm", 45, 70, correlation=3, **{"External id": 7}),
        event("kernel", "ncclDevKernel", 70, 75, correlation=4),
    ]
    times = summarize_trace({"traceEvents": events})
    assert times.host.phases == {"other": 20_000, "forward": 30_000, "backward": 35_000, "waiting": 15_000}
    assert times.host.operators == {"aten::linear": 5000, "aten::mm": 15_000, "AddBackward0": 10_000}
    assert times.calls["AddBackward0"] == 1
    assert times.device.phases == {"forward": 25_000, "waiting": 5000}
    text = format_table(1, [times])
    assert re.search(r"forward +30\.0 +30\.0% +25\.0\n", text)
    assert shares_in(text)[1] == {"aten::mm": 25, "ncclDevKernel": 5}
