"""The objective that a recipe names."""

import inspect
from typing import Any, get_args

from plait.config.user_code import attribute_errors, load_object
from plait.data.columns import RowKind
from plait.distributed.sync import run_on_all
from plait.engine.checkpoint.state import plain_copy
from plait.errors import Refusal
from plait.training.objectives.base import Objective
from plait.training.objectives.dpo import DPO
from plait.training.objectives.grpo import GRPO
from plait.training.objectives.ppo import PPO
from plait.training.objectives.reward import RewardModelling
from plait.config.recipe import Recipe
from plait.training.setup import Setup

_BUILT_IN: dict[str, type[Objective]] = {
    "sft": Objective,
    "dpo": DPO,
    "reward": RewardModelling,
    "ppo": PPO,
    "grpo": GRPO,
}
_KEY = "train.objective"


class ObjectiveFactory:
    def __init__(self, recipe: Recipe) -> None:
        self._name = name = recipe.train.objective
        section = getattr(recipe, name, None) if name in _BUILT_IN else recipe.objective
        self._settings = section.model_dump() if section else {}
        self._kind = _BUILT_IN.get(name) or run_on_all("train", lambda: _users(name, self._settings))
        self.reading = self._kind.reads, self._kind.adds_eos

    def build(self, setup: Setup) -> Objective:
        with attribute_errors(_KEY, self._name):
            objective = self._kind(setup, **self._settings)
        if setup.engine is None or getattr(objective, "engine", None) is not setup.engine:
            raise Refusal(f"{_KEY}={self._name} has no engine. In its __init__, set self.engine = setup.policy().")
        plain_copy(f"The state of {self._name}", objective.state)
        return objective


def _users(reference: str, settings: dict[str, Any]) -> type[Objective]:
    kind = load_object(_KEY, reference, "class")
    if not (isinstance(kind, type) and issubclass(kind, Objective)):
        raise Refusal(f"{_KEY}={reference} must be a class that derives from plait.Objective.")
    if kind.reads not in get_args(RowKind):
        raise Refusal(f"{_KEY}={reference} has reads={kind.reads!r}; it takes one of {get_args(RowKind)}.")
    signature = inspect.signature(kind)
    try:
        signature.bind(None, **settings)
    except TypeError as error:
        keys = ", ".join(f"objective.{name}" for name in list(signature.parameters)[1:]) or "no settings"
        raise Refusal(f"{_KEY}={reference} can't be built: {error}. After `setup` it takes {keys}.") from None
    return kind
