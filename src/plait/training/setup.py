"""What an objective builds its models from: the recipe, with the layout kept out of its sight."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

from plait.distributed.collectives import everywhere
from plait.engine.engine import Engine
from plait.engine.readers import ScoreFunction
from plait.errors import Refusal
from plait.layout import Layout
from plait.training.inputs import Inputs
from plait.training.optimizer import make_optimizer
from plait.training.recipe import LayoutSection, ModelSection, Recipe, reward_sources
from plait.training.rewards import Rewards
from plait.training.rollouts import Rollouts
from plait.training.user_code import blaming, load_function

log = logging.getLogger("plait")


class Setup:
    def __init__(self, recipe: Recipe, inputs: Inputs, trains: bool, first: ModelSection | None = None) -> None:
        """`first` is the model that training began with, if the recipe's is a later one."""
        self._recipe, self._inputs, self._trains, self._first = recipe, inputs, trains, first or recipe.model
        self._samples: list[dict[str, Any]] = []
        self.engine: Engine | None = None
        """What `policy` has returned."""
        self.tokenizer = inputs.tokenizer
        self.hidden_size = inputs.hidden_size

    def policy(self, **options: Any) -> Engine:
        """The recipe's model with its optimizer, which the run saves and exports. `options` go to `Engine`."""
        if self.engine is not None:
            raise Refusal("setup.policy() was called twice, but a run trains one model. Use setup.frozen() for others.")
        recipe = self._recipe
        if self._trains:
            options = {"optimizer": partial(make_optimizer, recipe.optimizer), "clip": recipe.train.clip} | options
        self.engine = engine = self._built(recipe.model, recipe.layout.as_layout(), options)
        layout = " ".join(f"{key}={value}" for key, value in asdict(engine.layout).items())
        log.info("Layout: %s, in %s on %s.", layout, engine.precision, engine.device.type)
        return engine

    def frozen(self, name: str, **options: Any) -> Engine:
        """Another model, such as a teacher, on the policy's ranks and sharded like it."""
        return self._frozen(ModelSection(name=name), options)

    def reference(self) -> Callable[[Mapping[str, Any], ScoreFunction], Any]:
        """`Engine.score` of the model as it was before the run's first step. It costs nothing until it is called."""
        policy, lora = self._policy(), self._first.lora
        copy = cache(lambda: self._frozen(self._first, {}))

        def score(batch: Mapping[str, Any], function: ScoreFunction) -> Any:
            if lora is None or lora.train_also or lora.adapter:
                return copy().score(batch, function)
            with policy.without_adapters():
                return policy.score(batch, function)

        return score

    def rollouts(self, reward: Any) -> Rollouts:
        """The policy's completions of a batch of prompts, with their rewards. `reward` is as `ppo.reward`."""
        policy, trusts = self._policy(), self._recipe.model.trust_remote_code
        rewards = everywhere("train", lambda: Rewards(reward_sources(reward), policy.device, trusts))
        options = self._recipe.generate.model_dump()
        return Rollouts(policy, rewards, self._inputs, options, self._recipe.train.seed, self._samples)

    def _policy(self) -> Engine:
        if self.engine is None:
            raise Refusal("Other models follow the policy's layout, so call setup.policy() first.")
        return self.engine

    def _frozen(self, model: ModelSection, options: dict[str, Any]) -> Engine:
        return self._built(model, replace(self._policy().layout, recompute=0), {"freeze": "*"} | options)

    def _built(self, model: ModelSection, layout: Layout, options: dict[str, Any]) -> Engine:
        train, reference = self._recipe.train, model.plan
        plan = everywhere("Engine", lambda: load_function("model.plan", reference)) if reference else None
        settings = model.model_dump(exclude={"name"}) | train.model_dump(include={"precision", "seed", "device"})
        settings |= {"plan": plan, "layout": layout}
        with blaming("model.plan", reference):  # the file's factories run after its function has returned
            return Engine(model.name, **settings | options)


# The run's side of a setup. These are functions, so that they don't become part of its public surface.


def take_samples(setup: Setup) -> list[dict[str, Any]]:
    taken, setup._samples[:] = setup._samples.copy(), []
    return taken


def as_chosen(setup: Setup) -> Recipe:
    chosen, engine = setup._recipe.model_copy(deep=True), setup._policy()
    chosen.layout = LayoutSection(**asdict(engine.layout))
    chosen.data.max_length = setup._inputs.max_length
    chosen.train = chosen.train.model_copy(update={"precision": engine.precision, "device": engine.device.type})
    return chosen
