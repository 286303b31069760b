"""Finds and builds the objective that a recipe names, be it built in or a user's `file.py:Class`."""

from __future__ import annotations

import inspect
import pkgutil
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, get_args

from pydantic import BaseModel, ValidationError

from plait.config.data_formats import Reading, RowKind
from plait.config.recipe import Recipe
from plait.config.user_code import attribute_errors, load_object
from plait.errors import Refusal
from plait.training import objectives
from plait.training.objectives.base import REGISTERED, Objective, Traits

if TYPE_CHECKING:
    from plait.training.setup import Setup

_KEY = "train.objective"


@cache
def built_in_objectives() -> dict[str, type[Objective]]:
    """Imports every file of this package, and returns the classes that they register, by name."""
    for module in pkgutil.iter_modules(objectives.__path__):
        import_module(f"{objectives.__name__}.{module.name}")
    # Messages and stored recipes list them in this order, which must not depend on who has imported what.
    names = sorted(
        REGISTERED, key=lambda name: (name != "sft", get_args(RowKind).index(REGISTERED[name].reads), len(name), name)
    )
    return {name: REGISTERED[name] for name in names}


class ObjectiveFactory:
    """A recipe's objective before it is built. All ranks must create it together, since it may run a user's file."""

    def __init__(self, recipe: Recipe) -> None:
        from plait.distributed.sync import run_on_all

        self._name = recipe.train.objective
        self._class, self._settings, traits = (
            _open(recipe) if self._name in built_in_objectives() else run_on_all("train", lambda: _open(recipe))
        )
        self._reads = traits.reads or self._class.reads
        self.traits = replace(traits, has_pairs=self._reads == "pairs")
        if recipe.train.batch_size < (least := traits.least_batch_size):
            raise Refusal(
                f"{_KEY}={self._name} compares the rows of a batch with each other, so train.batch_size="
                f"{recipe.train.batch_size} is too small. Set it to {least} or more."
            )
        is_users = self._name not in built_in_objectives()
        self.reading = Reading(self._reads, self._class.adds_eos, is_users, self._class.joins_documents)
        self.declares_traits = any("traits" in vars(base) for base in self._class.__mro__ if base is not Objective)
        """If it doesn't, the objective is estimated as one forward and backward pass of one model."""

    def build(self, setup: Setup) -> Objective:
        """Creates the objective, which builds its models through `setup`."""
        from plait.engine.checkpoint.state import plain_copy

        with attribute_errors(_KEY, self._name):
            objective = self._class(setup, **self._settings.model_dump())
        if setup.engine is None or getattr(objective, "engine", None) is not setup.engine:
            raise Refusal(f"{_KEY}={self._name} has no engine. In its __init__, set self.engine = setup.policy().")
        objective.reads = self._reads
        plain_copy(f"The state of {self._name}", objective.state)
        return objective


def _open(recipe: Recipe) -> tuple[type[Objective], BaseModel, Traits]:
    name, settings = recipe.train.objective, recipe.objective_settings
    if built_in := built_in_objectives().get(name):
        return built_in, settings, built_in.traits(settings)
    objective = _load_user_class(name)
    checked = (
        _validate_user_settings(name, objective.Settings, settings.model_dump()) if objective.Settings else settings
    )
    _check_signature(name, objective, checked.model_dump())
    with attribute_errors(_KEY, name, always=True):
        traits = objective.traits(checked)
    if not isinstance(traits, Traits):
        raise Refusal(f"{_KEY}={name} has traits() that returns a {type(traits).__name__}. Return cls.Traits(...).")
    return objective, checked, traits


def _load_user_class(reference: str) -> type[Objective]:
    objective = load_object(_KEY, reference, "class")
    if not (isinstance(objective, type) and issubclass(objective, Objective)):
        raise Refusal(f"{_KEY}={reference} must be a class that derives from plait.Objective.")
    if objective.reads not in get_args(RowKind):
        raise Refusal(f"{_KEY}={reference} has reads={objective.reads!r}; it takes one of {get_args(RowKind)}.")
    return objective


def _validate_user_settings(reference: str, model: Any, given: dict[str, Any]) -> BaseModel:
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise Refusal(f"{_KEY}={reference} has Settings that aren't a class that derives from pydantic.BaseModel.")
    if (unknown := [key for key in given if key not in model.model_fields]) and model.model_config.get(
        "extra"
    ) != "allow":
        keys = ", ".join(f"objective.{key}" for key in model.model_fields) or "no settings"
        raise Refusal(f"objective.{unknown[0]} is not a setting of {reference}, which takes {keys}.")
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(["objective", *map(str, problem["loc"])])
        raise Refusal(f"{_KEY}={reference} refuses {key}: {problem['msg'].removeprefix('Value error, ')}.") from None


def _check_signature(reference: str, objective: type[Objective], settings: dict[str, Any]) -> None:
    signature = inspect.signature(objective)
    try:
        signature.bind(None, **settings)
    except TypeError as error:
        keys = ", ".join(f"objective.{name}" for name in list(signature.parameters)[1:]) or "no settings"
        raise Refusal(f"{_KEY}={reference} can't be built: {error}. After `setup` it takes {keys}.") from None
