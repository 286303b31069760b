"""A resumed run notices when its users' code, its teacher or its reward's weights have changed."""

import json
import shutil

import pytest

from tests.support.models import tiny
from tests.support.runs import as_arguments, command, metrics_of, small_run, status_of

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

CODE = """
import plait

def edit(plan):
    pass

def score(completions):
    return [1.0 * len(each) for each in completions]

class Own(plait.Objective):
    def __init__(self, setup, teacher=None):
        self.engine, self.steps = setup.policy(), 0
        self.teacher = teacher and setup.frozen(teacher)

    def prepare(self, batch):
        self.steps += 1
        return batch
"""
USES = {
    "plan": {"model.plan": "own.py:edit"},
    "objective": {"train.objective": "own.py:Own"},
    "reward": {"train.objective": "grpo", "grpo.reward": "own.py:score", "generate.max_new_tokens": 2},
}


@pytest.fixture
def train(gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(CODE)
    common = small_run(gpt2_folder, tmp_path) | {"output.loggers": []}
    return lambda settings, steps: command("train", *as_arguments(common | settings | {"train.steps": steps}))


def changes_in(run):
    return [json.loads(line) for line in (run / "changes.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("use", USES)
def test_changed_code_is_refused_until_it_is_accepted(use, train, tmp_path):
    assert train(USES[use], 1).exit_code == 0
    (tmp_path / "own.py").write_text(f"# A comment is no change.\n{CODE}")
    (tmp_path / "unrelated.py").write_text("x = 1")
    assert train(USES[use], 2).exit_code == 0

    (tmp_path / "own.py").write_text(f"{CODE}\nx = 1")
    done = train(USES[use], 3)
    assert (done.exit_code, "own.py has changed" in done.stderr, "train.accept_changes" in done.stderr) == (2, 1, 1)
    assert train(USES[use] | {"train.accept_changes": True}, 3).exit_code == 0
    assert [(line["after_step"], line["of"]) for line in changes_in(tmp_path / "run")] == [(2, f"{tmp_path}/own.py")]

    (tmp_path / "own.py").write_text(f"{CODE}\nx = 2")
    assert command("train", "run", "train.steps=4").exit_code == 2


def test_what_it_imports_from_beside_it_counts(train, tmp_path):
    (tmp_path / "own.py").write_text(f"{CODE}\ndef unused():\n    from scoring import rules")
    (tmp_path / "scoring").mkdir()
    (tmp_path / "scoring/rules.py").write_text("from .weights import x")
    (tmp_path / "scoring/weights.py").write_text("x = 1")
    assert train(USES["plan"], 1).exit_code == 0
    (tmp_path / "scoring/weights.py").write_text("x = 2")
    assert "own.py has changed" in train(USES["plan"], 2).stderr


def test_code_that_has_failed_may_be_mended_but_no_other(train, tmp_path):
    (tmp_path / "own.py").write_text(CODE.replace("return batch", "return batch if self.steps < 3 else 1 / 0"))
    (tmp_path / "plan.py").write_text(CODE)
    settings = USES["objective"] | {"model.plan": "plan.py:edit"}
    assert train(settings, 4).exit_code != 0
    assert status_of(tmp_path / "run")["saved_step"] == 2

    (tmp_path / "own.py").write_text(CODE)
    (tmp_path / "plan.py").write_text(f"{CODE}\nx = 1")
    assert "plan.py has changed" in train(settings, 4).stderr
    (tmp_path / "plan.py").write_text(CODE)
    assert train(settings, 4).exit_code == 0
    assert len(metrics_of(tmp_path / "run")) == 4
    assert [line["of"] for line in changes_in(tmp_path / "run")] == [f"{tmp_path}/own.py"]


def test_a_teacher_with_other_weights_is_refused(train, gpt2_folder, tmp_path):
    teacher = shutil.copytree(gpt2_folder, tmp_path / "teacher")
    settings = USES["objective"] | {"objective.teacher": str(teacher)}
    assert train(settings, 1).exit_code == train(settings, 2).exit_code == 0
    tiny(seed=1, vocab_size=301).save_pretrained(teacher)
    done = train(settings, 3)
    assert (done.exit_code, "teacher have changed" in done.stderr) == (2, True)
