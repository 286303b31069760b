"""A new objective is one file, built in or a user's, and a new optimizer is one entry."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

import plait
from plait.config.optimizers import OPTIMIZERS, OptimizerSpec
from plait.training import objectives, setup
from plait.training.objectives import base, registry
from plait.training.recipes import read_recipe
from tests.support.objectives import run_of
from tests.support.runs import as_arguments, command, metrics_of

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

BODY = """
    Settings = SquaredSettings
    reads = "pairs"

    @classmethod
    def traits(cls, settings):
        return cls.Traits(dropout=False, has_reference=True, scoring_passes=1)

    def __init__(self, setup, margin):
        self.engine, self.reference, self.margin = setup.policy(), setup.reference(), margin

    def prepare(self, batch):
        return batch | {"ref_logprobs": self.reference(batch, lambda out, rows: out.logprobs)}

    def loss(self, out, rows):
        chosen, rejected = (out.logprobs - rows["ref_logprobs"]).sum(1).view(-1, 2).unbind(1)
        return plait.Loss((chosen - rejected - self.margin).square().sum(), len(chosen))
"""
BUILT_IN = f"""
import plait
from plait.config.recipe import Section, setting
from plait.config.values import Positive
from plait.training.objectives.base import Objective, register_objective

class SquaredSettings(Section):
    margin: Positive = setting(1.0, "2")

@register_objective("squared")
class Squared(Objective):{BODY}"""
OF_A_USER = f"""
import plait, pydantic

class SquaredSettings(pydantic.BaseModel):
    margin: pydantic.PositiveFloat = 1.0

class Squared(plait.Objective):{BODY}"""


@pytest.fixture
def add_built_in(tmp_path, monkeypatch):
    """Puts one file among the built-in objectives."""
    names = []

    def add(name, code):
        (tmp_path / f"{name}.py").write_text(code)
        monkeypatch.setattr(objectives, "__path__", [*objectives.__path__, str(tmp_path)])
        registry.built_in_objectives.cache_clear()
        names.append(name)

    yield add
    for name in names:
        base.REGISTERED.pop(name, None)
        sys.modules.pop(f"{objectives.__name__}.{name}", None)
    registry.built_in_objectives.cache_clear()


@pytest.fixture(params=["built in", "of a user"])
def squared(request, tmp_path, add_built_in):
    """Adds one file, and gives the objective's name and that of its section."""
    if request.param == "of a user":
        (tmp_path / "squared.py").write_text(OF_A_USER)
        return f"{tmp_path}/squared.py:Squared", "objective"
    add_built_in("squared", BUILT_IN)
    return "squared", "squared"


@pytest.fixture
def workloads(monkeypatch):
    """The workloads that runs have chosen their layouts for."""
    made, make = [], setup.make_workload
    monkeypatch.setattr(setup, "make_workload", lambda *args: made.append(make(*args)) or made[-1])
    return made


def test_an_objective_in_one_file_has_its_section_and_its_workload(squared, workloads, gpt2_folder, tmp_path):
    name, section = squared
    settings = run_of("dpo", gpt2_folder, tmp_path) | {"train.objective": name, "train.steps": 1}
    for key, value, message in [("margin", 0, "greater than 0"), ("margn", 1, rf"{section}\.margin")]:
        with pytest.raises(plait.Refusal, match=rf"{section}\.{key}.*{message}"):
            plait.train(settings | {f"{section}.{key}": value})

    run = plait.train(settings | {f"{section}.margin": 3})
    assert metrics_of(run)[0]["loss"] == pytest.approx(9)
    assert yaml.safe_load((run / "recipe.yaml").read_text())[section] == {"margin": 3}
    (workload,) = workloads
    assert (workload.has_reference, workload.has_dropout, workload.rows.count) == (True, False, 8)

    planned = command("plan", *as_arguments(settings | {"train.device": "cuda"}), "--memory", "80GiB")
    assert "a frozen copy as the reference" in " ".join(planned.stdout.split()), planned.stderr
    assert "counted as supervised training" not in planned.stderr


@pytest.mark.parametrize("name", ["dpo", "data"])
def test_a_name_that_is_taken_is_refused(name):
    registry.built_in_objectives()
    with pytest.raises(ValueError, match="that name is taken"):
        base.register_objective(name)(plait.Objective)


def test_the_objective_of_the_architecture_page_trains(gpt2_folder, tmp_path, add_built_in):
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    add_built_in("margin", re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    settings = run_of("dpo", gpt2_folder, tmp_path) | {"train.objective": "margin", "train.steps": 1}
    runs = [plait.train(settings | {"margin.size": size, "output.dir": tmp_path / str(size)}) for size in (50, 53)]
    assert metrics_of(runs[1])[0]["loss"] - metrics_of(runs[0])[0]["loss"] == pytest.approx(3, rel=1e-4)


def test_reading_a_recipe_imports_every_objective_but_not_torch():
    code = (
        "import sys, plait.training.api as api; api.read_recipe({'model.name': 'm'}); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0, (
        "Import torch only inside an objective's methods."
    )


def test_an_optimizer_in_one_entry_trains_and_is_estimated(workloads, gpt2_folder, tmp_path, monkeypatch):
    with pytest.raises(plait.Refusal, match="should be adamw, adam, sgd"):
        read_recipe({"model.name": "m", "optimizer.name": "adagrad"})
    entry = OptimizerSpec("torch.optim:Adagrad", {"eps": 1e-10}, lambda settings, param: param.nbytes)
    monkeypatch.setitem(OPTIMIZERS, "adagrad", entry)
    epsilons, step = [], torch.optim.Adagrad.step
    monkeypatch.setattr(torch.optim.Adagrad, "step", lambda self: epsilons.append(self.defaults["eps"]) or step(self))
    plait.train(run_of("sft", gpt2_folder, tmp_path) | {"optimizer.name": "adagrad", "train.steps": 1})
    assert (epsilons[-1], workloads[0].optimizer_spec) == (1e-4, entry)


TWO_RATES = """
import plait, torch

def two_groups(named):
    return torch.optim.SGD([{"params": named[:1], "lr": 0.5}, {"params": named[1:]}])

class TwoRates(plait.Objective):
    def __init__(self, setup):
        self.engine = setup.policy(optimizer=two_groups)

    def step(self, batch):
        second = self.engine.optimizer.param_groups[1]["lr"]
        result = super().step(batch)
        result.metrics["second_lr"] = second
        return result
"""


@pytest.mark.parametrize(("is_old", "peaks"), [(False, (0.5, 1e-2)), (True, (1e-2, 1e-2))], ids=["new", "old"])
def test_the_schedule_scales_each_groups_own_rate(is_old, peaks, gpt2_folder, tmp_path, monkeypatch):
    """An old run gave all groups `optimizer.lr`, and its checkpoints have no rates of their own."""
    (tmp_path / "own.py").write_text(TWO_RATES)
    settings = run_of("sft", gpt2_folder, tmp_path) | {"train.objective": f"{tmp_path}/own.py:TwoRates"}
    settings |= {"optimizer.schedule": "linear", "train.steps": 4}
    with monkeypatch.context() as patch:
        if is_old:
            patch.setattr("plait.training.fit.record_peak_rates", lambda optimizer: None)
        plait.train(settings | {"train.time_limit": "0.001s"})
    rates = [(line["lr"], line["second_lr"]) for line in metrics_of(plait.train(settings))]
    assert rates == [pytest.approx([peak * factor for peak in peaks]) for factor in (1, 0.75, 0.5, 0.25)]
