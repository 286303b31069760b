"""An objective that runs a line of Python at a chosen place, as `plant` has told it in the run's parent folder."""

import json
import os  # noqa: F401
import signal  # noqa: F401
import sys  # noqa: F401
from pathlib import Path

import torch
import torch.distributed as dist

import plait


def planted(folder):
    return {"train.objective": f"{__file__}:Planted", "objective.file": str(folder / "planted.json")}


def plant(folder, place=None, step=0, code="", ranks=None):
    (folder / "planted.json").write_text(json.dumps([place, step, code, ranks]))


class Planted(plait.Objective):
    """Its state changes before anything can fail, and scales the loss, so a state that is saved wrongly shows."""

    def __init__(self, setup, file):
        self.state = {"steps": 0, "evaluations": 0}
        self.folder, self.planted = Path(file).parent, json.loads(Path(file).read_text())
        self.engine = setup.policy(plan=lambda plan: plan["transformer.h.2.mlp"].replace(self.watched))
        if self.engine.optimizer:
            self.engine.optimizer.register_step_post_hook(lambda *_: self.reach("update"))

    def watched(self, module):
        def after_forward(module, args, output):
            self.reach("forward" if module.training else "evaluation's forward")
            if output.requires_grad:
                output.register_hook(lambda _: self.reach("backward"))

        module.register_forward_hook(after_forward)
        return module

    def reach(self, here):
        place, step, code, ranks = self.planted
        if (place, step) == (here, self.state["steps"]) and (ranks is None or dist.get_rank() in ranks):
            exec(code)

    def step(self, batch):
        self.state["steps"] += 1
        self.factor = 1 + self.state["steps"] / 10 + self.state["evaluations"] / 100
        self.reach("prepare")
        result = super().step(batch)
        self.reach("after the update")
        return result

    def loss(self, out, rows):
        self.reach("loss")
        return plait.Loss(-out.logprobs.sum() * torch.tensor(self.factor), out.mask.sum())

    def evaluate(self, batch):
        self.state["evaluations"] += 1
        self.factor = 1.0
        self.reach("evaluation")
        return super().evaluate(batch)
