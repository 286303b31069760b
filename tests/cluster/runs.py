"""What became of a run, by its folder and its log."""

import re

import pytest
import yaml

import plait
from tests.support.runs import metrics_of


def data_ranks(run):
    return (run / "recipe.yaml").exists() and yaml.safe_load((run / "recipe.yaml").read_text())["layout"]["data"]


def resumed_after(log):
    return [int(step) for step in re.findall(r"Resuming after step (\d+)", log)]


def stops(log):
    return [(cause, int(step)) for cause, step in re.findall(r"Stopped by (\w+) after step (\d+)", log)]


def assert_as_if_unbroken(run, settings, steps):
    """Against one process that runs the same steps in one go."""
    alone = {"train.steps": steps, "output.dir": run.with_name("alone"), "model.plan": None, "layout.data": 1}
    unbroken = metrics_of(plait.train(settings | alone | {"output.save_every": steps}))
    for key in ("step", "tokens", "loss"):
        assert [line[key] for line in metrics_of(run)] == pytest.approx([line[key] for line in unbroken], rel=1e-8)
