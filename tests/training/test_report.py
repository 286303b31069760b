"""`plait report`, and the page that a run leaves behind."""

import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from itertools import product
from pathlib import Path

import pytest
import yaml

import plait
from plait.distributed.mesh import CONTEXT_AXES, EXPERT_AXES, Mesh, axes_of
from plait.training.monitor.report.diagram import Diagram
from plait.training.monitor.report.history import History
from plait.training.run.folder import RunFolder
from tests.support.runs import command, metrics_of, small_run

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

NASTY = "<img src=x onerror=alert(1)>\"'&amp; $\\frac{$ {{ 7 }} [red] \x1b[2J"
USUAL = ["Loss", "Gradient norm", "Learning rate", "Speed, tokens per second", "Peak memory of a rank, GiB"]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.source, self.tags, self.texts = file.read_text(encoding="utf-8"), [], []
        self.feed(self.source)
        self.text = " ".join(" ".join(self.texts).split())
        labels = (attributes.get("aria-label", "") for _, attributes in self.tags)
        self.charts = [label.removesuffix(" by step") for label in labels if label.endswith(" by step")]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def line(step, **others):
    usual = {"loss": 4 / step, "grad_norm": 1.0, "lr": 1e-4, "tokens": 100, "seconds": 0.5, "peak_memory": 2**30}
    return json.dumps({"step": step, **usual, **others}) + "\n"


def stored_run(folder, lines, status="finished", reason=None, **sections):
    folder.mkdir(parents=True)
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"model": {"name": "org/model"}} | sections))
    (folder / "metrics.jsonl").write_text("".join(lines))
    RunFolder(folder).write_status(status, False, reason)
    return folder


def report(*runs):
    done = command("report", *runs)
    assert (done.exit_code, done.stdout) == (0, ""), done.stderr
    (file,) = runs[0].glob("report*.html")
    return Page(file), done.stderr


@pytest.mark.with_report
def test_a_run_leaves_a_report_however_it_ends(gpt2_folder, tmp_path, pooled_ranks):
    settings = small_run(gpt2_folder, tmp_path)
    run = plait.train(settings | {"layout.tensor": 2, "data.eval": settings["data.train"]})
    page = Page(run / "report.html")
    scores = ["Loss", "Evaluation loss", "Accuracy", "Evaluation accuracy"]
    assert page.charts == [*scores, *USUAL[1:-1], "Model FLOPs utilization, %", USUAL[-1]]
    assert f"finished 3 {metrics_of(run)[-1]['loss']:.5g}" in page.text
    assert "2 ranks: tensor 2" in page.text
    with pytest.raises(ZeroDivisionError):
        plait.train(settings | {"train.steps": 9}, callbacks=[lambda metrics: 1 / 0])
    assert "failed: The callback <lambda> failed at step 4" in Page(run / "report.html").text


@pytest.mark.with_report
def test_a_report_that_fails_does_not_fail_the_run(gpt2_folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "plait.training.monitor.report.page", None)
    assert (plait.train(small_run(gpt2_folder, tmp_path)) / "model/config.json").exists()
    assert "The run has no new report" in caplog.text


@pytest.fixture
def three_runs(tmp_path):
    lines = [line(1, reward=-1.0), line(2, **{NASTY: 1.0})]
    layout = {"data": 16, "replicas": 4, "zero": 1, "tensor": 8, "tensor_mode": "3d", "pipeline": 8}
    model = {"name": "org/model", "config": {NASTY: NASTY}}
    return [
        stored_run(tmp_path / "a/run", [line(1)], optimizer={"lr": 0.25}),
        stored_run(tmp_path / "b/run", [], "running", optimizer={"lr": 0.5}),
        stored_run(tmp_path / NASTY, [*lines, "?\n"], "failed", NASTY, model=model, layout=layout),
    ]


def test_runs_are_overlaid_on_a_page_that_loads_nothing_and_keeps_text_as_text(three_runs):
    page, logged = report(*three_runs, three_runs[0])
    shown = NASTY.replace("\x1b", "\\x1b")
    assert page.charts == ["Loss", "Reward", *USUAL[1:], shown]
    assert all(part in page.text for part in ("3 runs", "a/run", "b/run", "optimizer.lr 0.25 0.5 2e-05"))
    assert f"{shown} failed: {shown}" in page.text
    assert f"model.config.{shown} null null {shown}" in page.text
    assert shown in logged
    assert "\x1b" not in page.source + logged
    assert not {"img", "script", "link", "iframe"} & {tag for tag, _ in page.tags}
    ids = [attributes["id"] for _, attributes in page.tags if "id" in attributes]
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'(?:href="|url\()([^")]*)', page.source)) <= {f"#{name}" for name in ids}
    loss_chart = re.search(r"<svg.*?</svg>", page.source, re.DOTALL)[0]
    assert ("#0072b2" in loss_chart, "#d55e00" in loss_chart, "#009e73" in loss_chart) == (True, False, True)


def test_settings_are_not_shown_as_null_where_they_are_not(tmp_path):
    page, _ = report(
        stored_run(tmp_path / "full", [line(1)]),
        stored_run(tmp_path / "unreadable", [line(1)], unknown={"key": 1}),
        stored_run(tmp_path / "adapter", [line(1)], model={"name": "org/model", "lora": True}),
    )
    differing, _, shared = page.text.partition("Settings that differ ")[2].partition("Settings in common")
    assert differing.startswith("full adapter model.lora.rank null 8")
    assert "model.name org/model" in shared
    assert "model.lora null" not in shared


def test_curves_leave_out_what_is_no_measurement(tmp_path):
    lines = [
        *(line(1), line(2, loss=9), line(2), line(3, loss=0, grad_norm=0, skipped="empty"), "\n"),
        *(line(4.0, grad_norm=None, skipped="overflow"), line(5, loss=float("nan"), seconds=0), line(6)[:30]),
    ]
    run = stored_run(tmp_path / "run", lines, "running")
    (run / "metrics.jsonl").write_text("".join(lines), encoding="utf-8-sig", newline="\r\n")
    history = History.of(run, "run")
    assert [column.tolist() for column in history.curves["loss"]] == [[1, 2, 4], [4, 2, 1]]
    assert history.curves["grad_norm"].steps.tolist() == [1, 2, 5]
    assert history.curves["tokens_per_second"].values.tolist() == [200] * 4
    assert (history.step, history.skipped, history.warnings) == (5, {"empty": 1, "overflow": 1}, [])


def test_a_step_that_the_user_skips_has_no_loss(tmp_path):
    run = stored_run(tmp_path / "run", [line(1), line(2, loss=0, skipped="train.skip_steps")])
    assert History.of(run, "run").curves["loss"].steps.tolist() == [1]


def test_what_cannot_be_read_is_named_and_the_rest_is_shown(tmp_path):
    run = stored_run(tmp_path / "run", ["[1]\n", line(1, loss="2,5"), "[" * 10**5 + "\n"], unknown={"key": 1})
    (run / "status.json").write_text("{")
    page, logged = report(run)
    assert "No step has been recorded yet" in page.text
    for trouble in ("these lines are left out: 1, 2, 3", "unknown.key is not a key"):
        assert trouble in logged
        assert trouble in page.text


def test_a_long_run_makes_a_small_page_that_still_shows_a_spike(tmp_path):
    lines = [line(step, loss=2, grad_norm=1e4 if step == 12_345 else 1) for step in range(1, 30_001)]
    page, _ = report(stored_run(tmp_path / "run", lines))
    assert len(page.source) < 400_000
    norms = page.text.partition("Gradient norm")[2].partition("Learning rate")[0]
    assert "mean and range; log scale" in norms
    assert "1k" in norms.partition("step")[2]


def test_rounding_does_not_fill_a_chart(tmp_path):
    page, _ = report(stored_run(tmp_path / "run", [line(step, grad_norm=1 + 1e-7 * step) for step in (1, 2, 3)]))
    ticks = page.text.partition("Gradient norm")[2].partition("Learning rate")[0].partition("step")[2].split()
    assert len(set(ticks)) == len(ticks) > 2


def test_the_command_reads_a_run_of_format_1_without_torch(tmp_path):
    run = Path(__file__).parents[1] / "fixtures/format-1/plain"
    words = [sys.executable, "-m", "plait", "report", run, "--output", tmp_path / "page.html"]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0, done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"matplotlib", "torch", "transformers"} == {"matplotlib"}
    assert Page(tmp_path / "page.html").charts == USUAL


def test_what_lies_among_runs_is_left_out(tmp_path):
    runs = [stored_run(tmp_path / name, [line(1)]) for name in ("b", "c")]
    (tmp_path / "all.html").touch()
    (tmp_path / "logs").mkdir()
    done = command("report", *sorted(tmp_path.iterdir()))
    assert (done.exit_code, "all.html" in done.stderr, "logs" in done.stderr) == (0, True, True), done.stderr
    assert "2 runs" in Page(runs[0] / "report-vs-c.html").text


def test_each_comparison_has_a_file_of_its_own(tmp_path):
    first, *others = (stored_run(tmp_path / name, [line(1)]) for name in ("a", "b", "c", "é" * 120))
    own = report(first)[0].source
    for more in (others[:1], others[:2], others):
        assert command("report", first, *more).exit_code == 0
    assert (first / "report.html").read_text(encoding="utf-8") == own
    assert len(pages := {file.name for file in first.glob("*.html")}) == 4
    assert pages > {"report-vs-b.html", "report-vs-b+c.html"}


def test_bad_places_are_refused(tmp_path):
    run = stored_run(tmp_path / "run", [line(1)])
    (run / "model").mkdir()
    for words, message in [
        ([tmp_path / "absent"], "doesn't exist"),
        *(([path], f"Give a run, such as {run}") for path in (tmp_path, run / "model", run / "metrics.jsonl")),
        ([run, tmp_path / "absent"], "doesn't exist"),
        *((words, "File name too long") for words in ([tmp_path / ("x" * 300)], [run, "--output", "x" * 300])),
        ([run, "--output", tmp_path], "is a folder"),
        ([run, "--output", run / "metrics.jsonl"], "is no HTML page"),
        ([run, "--output", tmp_path / "absent/page.html"], "folder that doesn't exist"),
    ]:
        done = command("report", *words)
        assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    "layout",
    [
        {"data": 1},
        {"data": 1024, "zero": 3},
        {"data": 16, "replicas": 2, "expert": 4, "zero": 3, "tensor": 2},
        {"data": 1, "pipeline": 1024},
        {"data": 1, "tensor": 1024, "tensor_mode": "2d"},
        {"data": 8, "replicas": 2, "zero": 2, "tensor": 32, "tensor_mode": "2.5d", "tensor_depth": 2, "pipeline": 4},
        {"context": 3, "zero": 0, "pipeline": 2},
        {"data": 2, "context": 4, "expert": 8, "zero": 3},
        {"data": 6, "context": 4, "expert": 6, "replicas": 2, "zero": 1, "tensor": 2},
        {"data": 2, "context": 3, "expert": 2, "zero": 2},
    ],
)
def test_the_picture_stays_small_and_numbers_ranks_as_the_mesh_does(layout):
    diagram = Diagram.of(layout := plait.Layout(**layout))
    mesh = Mesh(axes_of(layout), 0, None)

    def drawn(places):
        return [place for place in places if place is not None]

    ranks = []
    for replica in drawn(diagram.replicas):
        axes = (diagram.stages, diagram.shards(replica), diagram.layers, diagram.rows, diagram.columns)
        for stage, shard, *inner in product(*map(drawn, axes)):
            ranks.append(rank := diagram.rank(stage, shard, *inner))
            at = mesh.coordinate_of(rank)
            assert (at.pipeline, at.dp_replicate) == (stage, replica)
            named = {"data": mesh.batch_axes, "context": CONTEXT_AXES, "expert": EXPERT_AXES}
            assert diagram.label(shard) == ", ".join(
                f"{name} {mesh.shape.index_of(at, own)}" for name, own in named.items() if mesh.shape.size_of(own) > 1
            )
    assert (min(ranks), max(ranks)) == (0, layout.ranks - 1)
    assert len(set(ranks)) == len(ranks) <= 256


MEASURE = """<!DOCTYPE html><iframe src="a/run/report.html" style="width: %dpx" onload="
const page = this.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
document.body.textContent = 'FOUND' + JSON.stringify({
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    charts: all('.charts svg').filter((svg) => svg.clientWidth > 250 && svg.clientHeight > 140).length,
    clippedRanks: all('.rank').filter((rank) => rank.scrollWidth > rank.clientWidth).length,
    lastRank: all('.rank').pop().textContent,
    loaded: this.contentWindow.performance.getEntriesByType('resource').length + page.images.length,
})"></iframe>"""


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
@pytest.mark.parametrize("width", [390, 1300])
def test_the_page_in_a_browser(three_runs, tmp_path, width):
    assert command("report", *three_runs, "--output", three_runs[0] / "report.html").exit_code == 0
    (tmp_path / "measure.html").write_text(MEASURE % width)
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", "--allow-file-access-from-files", "--dump-dom"),
        *(f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)),
    ]
    done = subprocess.run(["chromium", *flags, tmp_path / "measure.html"], capture_output=True, text=True, timeout=120)
    found = json.loads(re.search(r"FOUND(\{.*\})", done.stdout)[1])
    assert found == {"overflows": False, "charts": 7, "clippedRanks": 0, "lastRank": "1023", "loaded": 0}
