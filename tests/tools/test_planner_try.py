"""`plait plan --try` ranks layouts by what they take, outlives those that fail, and keeps what it learns."""

import json
import math
import os
import re
import socket
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path

import psutil
import pytest

from plait import Layout, Objective
from plait.config.layout import format_layout
from plait.data.images.rows import IMAGE_INPUTS
from plait.resolve.probe.cache import probe_cache_dir
from plait.tools.planner import machine, race
from plait.tools.planner.api import open_forecaster
from plait.tools.planner.measurements import measurements_dir, read_measurements
from plait.tools.planner.request import PlanRequest
from plait.tools.planner.trial import StepTimes, time_recipe
from plait.training.monitor.step_metrics import SKIPPED
from plait.training.recipes import read_recipe
from tests.support.marks import sweep_except, sweep_only
from tests.support.pictures import draw_picture
from tests.support.preferences import settings_of
from tests.support.processors import save_toy
from tests.support.runs import PLAIT, TORCHRUN, as_arguments, command, process_tree, small_run, started, wait_until
from tests.support.srun import as_task

PLANTED = """
import os, signal, torch
import plait

class Planted(plait.Objective):
    def loss(self, out, rows):
        layout, is_last = self.engine.layout, self.engine.rank == 1
        if is_last and layout.tensor > 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if is_last and layout.data > 1:
            torch.empty(2**60, dtype=torch.uint8)  # beyond any address space, so it fails without taking memory
        return plait.Loss(sum=-(out.logprobs * out.mask).sum(), count=out.mask.sum())

    def step(self, batch):
        print("a step")
        return super().step(batch)
"""


@pytest.fixture(autouse=True)
def own_measurements(monkeypatch, tmp_path):
    """The session's probe results are kept, since they take long to make."""
    (probes := probe_cache_dir()).mkdir(exist_ok=True)
    monkeypatch.setenv("PLAIT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    probe_cache_dir().symlink_to(probes)
    monkeypatch.setattr("plait.resolve.peak_flops._SECONDS_A_TRIAL", 0)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)


@pytest.fixture
def words(gpt2_folder, tmp_path):
    return as_arguments(small_run(gpt2_folder, tmp_path))


@pytest.fixture
def pretend(monkeypatch):
    """Layouts take what a function of them says, on a machine whose rates are known. Returns those that have run."""
    monkeypatch.setattr(machine, "_rates", lambda device, dtype: (1e8, 1e10))
    monkeypatch.setattr(machine, "processors", lambda: 2)

    def use(seconds, peak=lambda layout: 2**20):
        def launch(work, *_):
            ran.append(layout := replace(work.args[0].layout.as_layout(), share_prefixes=False))  # as --json has it
            return StepTimes(seconds(layout), peak(layout), True)

        ran = []
        monkeypatch.setattr(race, "launch_apart", launch)
        return ran

    return use


def planned(*words):
    result = command("plan", *words, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def axis_of(layout):
    layout = layout if isinstance(layout, dict) else asdict(layout)
    return next(axis for axis in ("data", "tensor", "pipeline", "context") if layout[axis] > 1)


def pasted(layout):
    return format_layout(replace(layout, share_prefixes=None))


def outcomes(answer):
    return {axis_of(each["layout"]): each["outcome"] for each in answer["layouts"] if each["outcome"]}


def test_the_measured_winner_comes_first_though_the_machine_slows_down_steadily(words, pretend):
    estimated = [Layout(**each["layout"]) for each in planned(*words, "--ranks", 2)["layouts"]]
    turns = count()
    ran = pretend(lambda layout: (0.9 if len(ran) > 2 and layout == ran[2] else 1) + 0.2 * next(turns))
    layouts = planned(*words, "--ranks", 2, "--try", 3)["layouts"]
    assert ran[:6] == [*ran[:3], *ran[2::-1]]
    assert Layout(**layouts[0]["layout"]) == ran[2] != estimated[0]
    assert [each["measured_seconds"] for each in layouts] == pytest.approx([2, 2.1, 2.1] + [None] * (len(layouts) - 3))
    assert len(layouts) == len(estimated)


def test_different_meshes_are_tried_and_the_winners_settings_are_printed_first(words, pretend):
    ran = pretend(lambda layout: {"pipeline": 1, "tensor": 1.5}.get(axis_of(layout), 2))
    said = command("plan", *words, "--ranks", 2, "--try", 3).stdout
    assert len(ran) == 6
    assert {axis_of(each) for each in ran} == {"data", "tensor", "pipeline"}
    figures, settings, _, _, _, _, second = said.partition("1. Measured: ")[2].splitlines()[:7]
    assert "1.00 s a step" in figures
    assert settings.strip() == pasted(next(each for each in ran if each.pipeline > 1))
    assert "50% slower" in second


def test_stages_of_zero_that_do_the_same_are_not_both_tried(words, pretend):
    ran = pretend(lambda layout: 1)
    answer = planned(*words, "layout.data=2", "layout.micro_batch_tokens=4096", "--try", 9)
    assert sorted(max(each.zero, 2) if each.zero else 0 for each in set(ran)) == [0, 2, 3]
    assert "only 3 layout(s)" in answer["warnings"][0]


def test_a_layout_over_the_given_memory_or_with_another_error_never_wins(words, pretend):
    def seconds(layout):
        if layout.pipeline > 1:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return 1 if layout.data > 1 else 2

    pretend(seconds, peak=lambda layout: 2**31 if layout.data > 1 else 2**20)
    answer = planned(*words, "--ranks", 2, "--memory", "1GiB", "--try", 3)
    assert [*outcomes(answer).items()] == [("tensor", "ok"), ("data", "over the limit"), ("pipeline", "failed")]
    assert answer["fits"]


def test_running_out_of_memory_everywhere_is_a_result_that_later_plans_recall(words, pretend):
    def seconds(layout):
        raise MemoryError

    ran = pretend(seconds)
    answer = planned(*words, "--ranks", 2, "--try", 2)
    assert (answer["fits"], [*outcomes(answer).values()], len(ran)) == (False, ["out of memory"] * 2, 2)
    assert "ran out of memory when it was last tried" in planned(*words, "--ranks", 2)["warnings"][0]


def test_an_error_of_every_layout_is_the_commands(words, pretend):
    pretend(lambda layout: 1 / 0)
    result = command("plan", *words, "--ranks", 2, "--try", 2)
    assert result.exit_code == 1
    assert "ZeroDivisionError" in result.stderr


@pytest.mark.parametrize("finished", [2, *sweep_only([0, 4])])
def test_ctrl_c_shows_and_keeps_the_finished_rounds(words, pretend, finished):
    def seconds(layout):
        if len(ran) > finished:
            raise KeyboardInterrupt
        return 3 - ran.index(layout)

    ran = pretend(seconds)
    result = command("plan", *words, "--ranks", 2, "--try", 3, "--json")
    assert (result.exit_code, result.stdout) == (130, "")
    expected = [(3 - place, pasted(layout)) for place, layout in enumerate(ran[: min(finished, 3)])][::-1]
    assert sorted((each.measured_seconds, each.layout) for each in read_measurements()) == expected
    shown = re.findall(r"So far, \d\. (\d) s a step in \d round\(s\): (\S+)", " ".join(result.stderr.split()))
    assert shown == [(str(taken), layout.split()[0]) for taken, layout in expected]


def test_measurements_correct_later_estimates_until_they_are_cleared(words, pretend):
    def seconds(*more):
        answer = planned(*words, *more)
        return {Layout(**each["layout"]): each["step_seconds"] for each in answer["layouts"]}

    before, other_before = seconds("--ranks", 2), seconds("train.batch_size=6")
    ran = pretend(lambda layout: 3 * before[layout])
    planned(*words, "--ranks", 2, "--try", 3)
    for layout, now in seconds("--ranks", 2).items():
        assert now / before[layout] == pytest.approx(3, rel=0.02 if layout in ran else 0.25)
    ((layout, now),) = seconds("train.batch_size=6").items()
    assert 1.3 < now / other_before[layout] < 3
    assert "corrected by 3 earlier measurement(s)" in command("plan", *words).stdout
    assert planned(*words, "train.device=null", "--hardware", "h100")["corrected_by"] == 0

    (measurements_dir() / "damaged.json").write_bytes(b'{"hardware": \xff')
    assert len(json.loads(command("cache", "--json").stdout)["measurements"]) == 3
    assert pasted(ran[0]) in command("cache").stdout
    probe_cache_dir().unlink()
    assert "Measurements removed: 3." in command("cache", "--clear").stdout
    assert not measurements_dir().exists()


def test_trying_again_undoes_what_a_busy_machine_has_measured(words, pretend, monkeypatch):
    words = [*words, "--ranks", 2]
    first = pretend(lambda layout: 1000)
    planned(*words, "--try", 1)
    planned(*words, "data.max_length=8", "--try", 1)
    monkeypatch.setattr(machine, "_rates", lambda device, dtype: (1.1e8, 1e10))
    again = pretend(lambda layout: 1)
    assert planned(*words, "--try", 1)["corrected_by"] == 2
    assert again == first[:1]
    monkeypatch.setattr(machine, "_rates", lambda device, dtype: (2e8, 1e10))
    assert planned(*words, "--try", 1)["corrected_by"] == 0
    assert planned(*words)["corrected_by"] == 1
    assert read_measurements()[0].rates == (2e8, 1e10)


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["--try", 0], "above 0"),
        (["--try", 2, "--hardware", "h100", "train.device=null"], "which has no GPU"),
        (["--try", 2, "--ranks", 4096, "train.device=null"], "can't run 4,096 ranks"),
        (["--try", 2, "--ranks", 4096], "starts at most"),
        (["--try", 2, "train.device=cuda"], "0 are visible"),
        (["--try", 2, "--memory", "900TiB"], "can't measure --memory"),
        (["--try", 2, "--image-tokens", 64], "real pictures"),
    ],
)
def test_what_is_not_here_is_refused(words, more, said):
    result = command("plan", *words, *more)
    assert result.exit_code == 2
    assert said in " ".join(result.stderr.split())


def test_ranks_with_one_thread_each_are_not_taken_to_share_a_core(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(machine, "processors", lambda: 8)
    found = machine._cores(1e9, 1e9)
    assert (found.per_machine, found.threads) == (8, 1)


RUNS = [name + data for name in ("sft", "dpo", "kto", "reward", "ppo", "grpo", "distill") for data in ("", "+data")]


@pytest.mark.parametrize("run", sweep_except(RUNS, "kto", "grpo+data"))
def test_each_objective_is_timed_with_data_and_without(gpt2_folder, tmp_path, monkeypatch, run):
    name, has_data = run.removesuffix("+data"), run.endswith("+data")
    monkeypatch.setattr("plait.tools.planner.trial._SECONDS_TIMED", 0)
    settings = settings_of(name, gpt2_folder, tmp_path) | {"data.max_length": 24}
    if not has_data:
        (tmp_path / "reward.py").write_text("def near(completion_ids, **_): return [ids[0] for ids in completion_ids]")
        settings["data.train"] = None
    recipe = read_recipe(None, as_arguments(settings))
    probed = open_forecaster(PlanRequest.of(recipe, None, None, None))[0].probed
    times = time_recipe(recipe, len(probed.lengths), probed.rows)
    assert (bool(probed.lengths), times.has_trained, math.isfinite(times.seconds)) == (has_data, True, True)


def timed(words):
    recipe = read_recipe(None, words)
    probed = open_forecaster(PlanRequest.of(recipe, None, None, None))[0].probed
    assert probed.lengths
    return time_recipe(recipe, len(probed.lengths), probed.rows)


@pytest.mark.parametrize("name", sweep_except(["sft", "dpo", "kto", "grpo"], "sft"))
def test_a_stream_is_read_as_the_run_would_read_it(gpt2_folder, tmp_path, monkeypatch, name):
    monkeypatch.setattr("plait.tools.planner.trial._SECONDS_TIMED", 0)
    settings = settings_of(name, gpt2_folder, tmp_path) | {"data.max_length": 24, "train.steps": 9, "data.eval": None}
    file = Path(settings["data.train"])
    file.write_text(file.read_text().replace("\n", "\n{no row\n", 1))
    assert timed(as_arguments(settings | {"data.streaming": True, "data.skip_bad_rows": True})).has_trained


@pytest.mark.parametrize("streams", sweep_except([False, True], True))
def test_rows_with_images_run_the_tower(tmp_path, monkeypatch, streams):
    monkeypatch.setattr("plait.tools.planner.trial._SECONDS_TIMED", 0)
    save_toy("llava", tmp_path / "model")
    draw_picture(path=tmp_path / "picture.png")
    rows = [{"prompt": "a b", "completion": "c", "images": ["picture.png"] * count} for count in (1, 0, 2)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"model.name": str(tmp_path / "model"), "data.train": str(tmp_path / "rows.jsonl"), "train.steps": 9}
    seen, step = [], Objective.step
    monkeypatch.setattr(Objective, "step", lambda self, batch: seen.append(IMAGE_INPUTS in batch) or step(self, batch))
    assert timed(as_arguments(settings | {"data.streaming": streams, "train.batch_size": 3})).has_trained
    assert set(seen) == {True}


def test_all_layouts_get_the_same_batches_whose_first_steps_are_not_timed(words, monkeypatch):
    seen, clock = [], [0]

    def step(self, batch):
        ids = batch["input_ids"].tolist()
        clock[0] += 1 if ids in seen else 100  # as if each new shape compiled
        seen.append(ids)
        return replace(SKIPPED, skipped=None)

    monkeypatch.setattr("plait.training.objectives.base.Objective.step", step)
    monkeypatch.setattr("plait.tools.planner.trial.perf_counter", lambda: clock[0])
    runs = []
    for tokens in (16, 64):
        recipe = read_recipe(None, [*words, f"layout.micro_batch_tokens={tokens}"])
        assert time_recipe(recipe, 10, None).seconds == 1
        runs.append(seen.copy())
        seen.clear()
    assert runs[0] == runs[1]


def planted(words, folder):
    (folder / "planted.py").write_text(PLANTED)
    return [*words, f"train.objective={folder}/planted.py:Planted", "--try", "3"]


EXPECTED = {"pipeline": "ok", "data": "out of memory", "tensor": "out of memory"}


@pytest.mark.slow
def test_a_failed_allocation_and_a_killed_rank_are_results_and_nothing_is_left(words, tmp_path, monkeypatch):
    monkeypatch.setattr("plait.tools.planner.api.pick_distinct", one_of_each_axis)
    monkeypatch.chdir(tmp_path)
    before = set(psutil.Process().children(recursive=True))
    answer = planned(*planted(words, tmp_path), "--ranks", 2, "output.hub=me/model", "output.loggers=[wandb]")
    assert outcomes(answer) == EXPECTED
    winner = answer["layouts"][0]
    assert winner["measured_seconds"] > 0
    assert winner["measured_peak_memory"] > 2**26
    assert {path.name for path in tmp_path.iterdir()} - {"__pycache__"} == {"cache", "rows.jsonl", "planted.py"}
    assert all(each.ppid() == os.getpid() for each in set(psutil.Process().children(recursive=True)) - before)


def one_of_each_axis(forecasts, count):
    """The layout that works comes last, so it shows that the failures have left nothing in its way."""
    return [next(each.layout for each in forecasts if axis_of(each.layout) == axis) for axis in [*EXPECTED][::-1]]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["srun", *sweep_only(["torchrun"])])
def test_a_launchers_ranks_outlive_the_layouts_that_they_try(words, tmp_path, launcher):
    plan = [*PLAIT[1:], "plan", *planted(words, tmp_path), "--json"]
    with socket.create_server(("localhost", 0)) as free:
        port = str(free.getsockname()[1])
    jobs = [([*TORCHRUN, "--standalone", "--nproc-per-node=2", *plan], {})]
    if launcher == "srun":
        jobs = [([PLAIT[0], *plan], as_task(rank, 2) | {"MASTER_PORT": port}) for rank in range(2)]
    output, family = tmp_path / "output.json", set()
    with ExitStack() as stack:
        to_file = ["sh", "-c", 'exec "$@" >> "$0"', str(output)]
        tasks = [stack.enter_context(started([*to_file, *line], **variables)) for line, variables in jobs]
        wait_until(lambda: family.update(*map(process_tree, tasks)) or read_measurements(), tasks[0], 400)
        said = "".join(task.communicate(timeout=120)[1] for task in tasks)
        assert not any(task.returncode for task in tasks), said
        _, alive = psutil.wait_procs(family, 30)
        assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    assert outcomes(json.loads(output.read_text())) == EXPECTED
