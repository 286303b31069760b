"""A setting that would have no effect is refused before a run begins."""

import pytest
import yaml

import plait
from tests.support.runs import as_arguments, command, metrics_of, small_run

pytestmark = pytest.mark.usefixtures("logging_as_it_was")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dpo.beta=0.2", "dpo.beta would have no effect, since train.objective is sft. Set train.objective=dpo"),
        ("dpo.beta=0.1", "dpo.beta would have no effect"),
        ("train.objective=dpo grpo.reward=a/b", "grpo.reward would have no effect, since train.objective is dpo"),
        ("objective.power=2", "Set train.objective=FILE.py:CLASS"),
        ("data.eval=[{path:\ta/b,weight:\t2},c/d]", "A weight in data.eval would have no effect"),
        ("train.objective=ppo ppo.reward.name=a.py:b ppo.reward.label=good", "a.py:b is a function"),
    ],
)
def test_a_new_run_is_refused(words, message, gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").write_text("def b(completions, **columns): ...")
    own = [word.replace("\t", " ") for word in words.split(" ")]
    done = command("train", *as_arguments(small_run(gpt2_folder, tmp_path)), *own)
    assert (done.exit_code, message in " ".join(done.stderr.split())) == (2, True), done.stderr
    assert not (tmp_path / "run").exists()


def test_a_stored_run_goes_on_and_its_recipe_starts_another(gpt2_folder, tmp_path, monkeypatch):
    settings = small_run(gpt2_folder, tmp_path) | {"train.steps": 1, "dpo.beta": 0.2}
    with monkeypatch.context() as patch:
        patch.setattr("plait.training.api.refuse_idle_settings", lambda recipe: None)
        run = plait.train(settings)
    assert len(metrics_of(plait.train(settings | {"train.steps": 2}))) == 2
    stored = yaml.safe_load((run / "recipe.yaml").read_text()) | {"output.dir": tmp_path / "again"}
    with pytest.raises(plait.Refusal, match="dpo=null"):
        plait.train(stored)
    assert len(metrics_of(plait.train(stored | {"dpo": None}))) == 2
