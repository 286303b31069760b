"""What an objective builds its models from: the recipe, with the layout kept out of its sight."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from plait.config.layout import Layout, format_layout
from plait.config.user_code import attribute_errors, load_function
from plait.distributed.sync import run_on_all, run_on_rank0
from plait.engine.engine import Engine
from plait.engine.loss import ScoreFunction
from plait.errors import Refusal
from plait.training.inputs import Inputs, make_model_ref
from plait.training.optim import speed_up_rows, with_rows_apart
from plait.config.recipe import ModelSection, Recipe, reward_sources
from plait.training.rl.rewards import Rewards
from plait.training.rl.rollouts import Rollouts
from plait.training.state import StepState
from plait.config.values import is_code_reference
from plait.training.workload import make_workload

log = logging.getLogger("plait")


class Setup:
    def __init__(
        self, recipe: Recipe, inputs: Inputs, journal: StepState | None = None, first: ModelSection | None = None
    ) -> None:
        """Without a `journal` nothing is trained. `first` is the model that training began with, if that is another."""
        self._recipe, self._inputs, self._first = recipe, inputs, first or recipe.model
        self._trains, self._journal = journal is not None, journal or StepState()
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
            own = {"optimizer": partial(with_rows_apart, recipe.optimizer), "clip": recipe.train.clip}
            options = own | {"_demand": make_workload(recipe, self._inputs)} | options
        options = {"tokenizer": self._inputs.tokenizer_to_keep} | options
        self.engine = engine = self._model(self._inputs.fitted(recipe.model), recipe.layout.as_layout(), options)
        if recipe.train.objective == "sft":  # a preference or a reward says too little about a token for long steps
            speed_up_rows(engine, recipe.optimizer)
        log.info("Running in %s on %s, with %s.", engine.precision, engine.device.type, format_layout(engine.layout))
        return engine

    def frozen(self, name: str, **options: Any) -> Engine:
        """Another model, such as a teacher, on the policy's ranks and sharded like it."""
        self._journal.other_models.append(name)
        return self._frozen(ModelSection(name=name), options)

    def reference(self) -> Callable[[Mapping[str, Any], ScoreFunction], Any]:
        """`Engine.score` of the model as it was before the run's first step."""
        policy, first = self._policy(), self._first
        has_adapters = self._recipe.model.lora is not None  # a run's export may have them merged
        if has_adapters and first.lora and not (first.lora.train_also or first.lora.adapter):
            return partial(_without_adapters, policy)
        self._journal.first_weights = run_on_rank0("train", make_model_ref(first).digest)
        return self._frozen(self._inputs.fitted(first), {"tokenizer": self._inputs.tokenizer_to_keep}).score

    def rollouts(self, reward: Any) -> Rollouts:
        """The policy's completions of a batch of prompts, rewarded by a function or by what `ppo.reward` takes."""
        policy, recipe, inputs = self._policy(), self._recipe, self._inputs
        trusts, date = recipe.model.trust_remote_code, recipe.data.date
        rewards = run_on_all("train", lambda: Rewards(reward, inputs.columns, policy.device, trusts, date))
        if not callable(reward):
            self._journal.other_models += [
                own.name for own in reward_sources(reward) if not is_code_reference(own.name)
            ]
        return Rollouts(policy, rewards, inputs, recipe.generate.model_dump(), recipe.train.seed, self._journal)

    def _policy(self) -> Engine:
        if self.engine is None:
            raise Refusal("Other models follow the policy's layout, so call setup.policy() first.")
        return self.engine

    def _frozen(self, model: ModelSection, options: dict[str, Any]) -> Engine:
        return self._model(model, replace(self._policy().layout, recompute=0), {"freeze": "*"} | options)

    def _model(self, model: ModelSection, layout: Layout, options: dict[str, Any]) -> Engine:
        train, reference = self._recipe.train, model.plan
        plan = run_on_all("Engine", lambda: load_function("model.plan", reference)) if reference else None
        settings = model.model_dump(exclude={"name"}) | train.model_dump(include={"precision", "seed", "device"})
        settings |= {"plan": plan, "layout": layout}
        with attribute_errors("model.plan", reference):  # the file's factories run after its function has returned
            return Engine(model.name, **settings | options)


def _without_adapters(engine: Engine, batch: Mapping[str, Any], function: ScoreFunction) -> Any:
    with engine.without_adapters():
        return engine.score(batch, function)
