"""The `setup` that an objective builds its models from. It applies the recipe, and keeps the layout out of sight."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from plait import seeds
from plait.config.layout import format_layout
from plait.config.recipe import ModelSection, Recipe, RewardedSection, reward_sources
from plait.config.user_code import attribute_errors
from plait.config.values import is_code_reference
from plait.data.chats.template import ChatTemplate
from plait.data.feed import Feed
from plait.distributed.sync import run_on_all, run_on_rank0
from plait.engine.config import EngineConfig
from plait.engine.engine import Engine, build_engine, left_out_of_optimizer, with_placeholders_suppressed
from plait.engine.loss import ScoreFunction
from plait.errors import Refusal, list_some
from plait.models.ref import ModelRef
from plait.models.structure import output_size
from plait.resolve.resolve import Resolved
from plait.training.inputs import Inputs, make_model_ref
from plait.training.objectives.base import Traits
from plait.training.optim import boost_token_rows, make_optimizer
from plait.training.resolver import RecipeResolver
from plait.training.rl.prompts import prompts_of
from plait.training.rl.rewards.rewards import Functions, Rewards, check_rewards
from plait.training.rl.rollouts import Rollouts
from plait.training.rl.sampler import EngineSampler, SamplingOptions
from plait.training.rl.tools import Toolbox, ToolUse
from plait.training.sample_prompts import SamplePrompts
from plait.training.state import StepState
from plait.training.teachers import check_takes_same_images, open_teacher
from plait.training.workload import make_workload

if TYPE_CHECKING:
    from plait.training.rl.vllm.server import Server

log = logging.getLogger("plait")


class Setup:
    def __init__(
        self, recipe: Recipe, inputs: Inputs, traits: Traits, trains: bool, initial_model: ModelSection | None = None
    ) -> None:
        """`initial_model` is the model that training began with, if the recipe names the trained one."""
        self._recipe, self._inputs, self._traits, self._trains = recipe, inputs, traits, trains
        self._initial_model = initial_model or recipe.model
        self._resolver = RecipeResolver(recipe, inputs, trains)
        self.tokenizer = inputs.tokenizer
        self.hidden_size = inputs.hidden_size
        self.max_length = inputs.max_length
        self.labels = inputs.labels
        self.engine: Engine | None = None
        """The engine that `policy` has returned."""
        self.frozen_engines: list[Engine] = []
        self.step_state = StepState()
        self.feed: Feed | None = None
        self.server: Server | None = None
        """The server that samples in place of the ranks. The trainer sets it."""
        self.reference_digest: str | None = None
        """The digest of the files that the reference model was read from, if it is a model of its own."""
        self.other_models: list[str] = []
        """The names of teachers and reward classifiers, whose weights a resumed run compares."""
        self._teacher: tuple[EngineConfig, Resolved] | None = None
        self._unknown_to_teacher = range(0)
        """The ids that only pad the policy's vocabulary, and that the teacher's is too small for."""
        self._reward_functions: Functions = {}
        if traits.samples_per_prompt and isinstance(settings := recipe.objective_settings, RewardedSection):
            tools = self.open_tools(**settings.tool_keywords)  # tools and rewards are refused before any weights load
            toolbox = tools.toolbox if tools else None
            trusts = recipe.model.trust_remote_code
            check = partial(check_rewards, settings.reward, inputs.columns, inputs.has_images, toolbox, trusts)
            self._reward_functions = run_on_all("train", check)
        self.sample_prompts = (
            run_on_all("train", lambda: SamplePrompts.read(recipe, inputs, traits)) if trains else None
        )

    def policy(self, **options: Any) -> Engine:
        """Builds the recipe's model with its optimizer, which the run saves and exports. `options` go to `Engine`."""
        if self.engine is not None:
            raise Refusal("setup.policy() was called twice, but a run trains one model. Use setup.frozen() for others.")
        recipe, inputs = self._recipe, self._inputs
        tokenizer = inputs.tokenizer if inputs.has_images else inputs.tokenizer_to_keep  # with the processor's template
        defaults: dict[str, Any] = {"tokenizer": tokenizer, "dropout": self._traits.dropout}
        if self._trains:
            defaults |= {"optimizer": partial(make_optimizer, recipe.optimizer), "clip": recipe.train.clip}
            if recipe.optimizer.groups and "optimizer" in options:
                raise Refusal("The objective brings its own optimizer, so optimizer.groups has no effect. Drop it.")
        describe = partial(make_workload, recipe, inputs, self._traits, self.sample_prompts)
        workload = run_on_all("train", describe) if self._trains else None
        model, layout = inputs.fitted(recipe.model), recipe.layout.as_layout()
        if (teacher := self._traits.teacher) and not workload:
            run_on_all("train", lambda: open_teacher(teacher, recipe, inputs))
        config, resolved = self._resolver.resolve(model, layout, defaults | options, workload)
        if teacher:  # whatever is wrong with it shows before the policy's weights load
            self._teacher = _, theirs = self._resolver.teacher(teacher, resolved.layout)
            self._unknown_to_teacher = range(*(output_size(each.source.hf_model) for each in (theirs, resolved)))
        self.engine = engine = _build(model, config, resolved)
        if is_code_reference(recipe.optimizer.name) and (left_out := left_out_of_optimizer(engine)):
            log.warning(
                "The optimizer has left out %s, which so won't train. Give it all the groups, or name these in "
                "model.freeze, which also saves their gradients.",
                list_some(left_out),
            )
        if self._traits.is_sft:  # a preference or a reward says too little about a token for large updates
            boost_token_rows(engine, recipe.optimizer)
        log.info("Running in %s on %s, with %s.", engine.precision, engine.device.type, format_layout(engine.layout))
        return engine

    def teacher(self) -> Engine:
        """Builds the teacher that the objective's traits name, for `teacher=` of the policy's `step` and `evaluate`."""
        self._require_policy()
        if self._teacher is None:
            raise Refusal("setup.teacher() builds the model that traits() names as teacher=, once. Name one there.")
        (config, resolved), self._teacher = self._teacher, None
        self.other_models.append(str(config.model))
        self.frozen_engines.append(teacher := build_engine(config, resolved))
        return teacher

    def frozen(self, name: str, **options: Any) -> Engine:
        """Builds another model, such as a critic, on the policy's ranks and sharded like it."""
        self.other_models.append(name)
        if self._inputs.has_images and "images" not in options:
            teacher = ModelRef(name, options.get("revision"), options.get("trust_remote_code", False))
            run_on_all("train", partial(check_takes_same_images, teacher, self._inputs, self._recipe.data))
        return self._build_frozen(ModelSection(name=name), options)

    def reference(self) -> Callable[[Mapping[str, Any], ScoreFunction], Any]:
        """Returns `Engine.score` of the model as it was before the run's first step."""
        policy, initial = self._require_policy(), self._initial_model
        has_adapters = self._recipe.model.lora is not None  # a run's export may have them merged
        if has_adapters and initial.lora and not (initial.lora.train_also or initial.lora.adapter):
            return partial(_score_without_adapters, policy)
        self.reference_digest = run_on_rank0("train", make_model_ref(initial).digest)
        return self._build_frozen(self._inputs.fitted(initial), {"tokenizer": self._inputs.tokenizer_to_keep}).score

    def open_tools(self, **keywords: Any) -> ToolUse | None:
        """Checks the tools that `rollouts` will get, and fits the chat template to them. Call it before `policy`."""
        tools = run_on_all("train", lambda: self._inputs.use_tools(keywords))
        if tools and tools.toolbox.has_environment:
            run_on_all("train", partial(tools.toolbox.check_reset, self._inputs.columns, self._inputs.has_images))
        if tools and tools.is_plain and self.engine is not None:
            log.warning("The export's chat template won't know tools. Call setup.open_tools() before setup.policy().")
        return tools

    def rollouts(self, reward: Any = None, *, temperature: float = 1.0, **tool_keywords: Any) -> Rollouts:
        """Returns a function that completes and rewards prompts. `reward` is a function, or what `ppo.reward` takes.

        `temperature` applies unless the recipe has `generate.temperature`. The other keywords are PPO's for tools.
        """
        policy, recipe = self._require_policy(), self._recipe
        tools = self.open_tools(**tool_keywords)
        toolbox = tools.toolbox if tools else None
        rewards = None if reward is None and not (toolbox and toolbox.reward) else self._open_rewards(reward, toolbox)
        options = self._sampling_options(temperature)
        others = rewards, recipe.train.seed, self.step_state, tools
        if self.server:
            return self.server.rollouts(policy, options, *others)
        return Rollouts(EngineSampler(policy, options), options, *others)

    def extra_batch(self, number: int) -> dict[str, Any]:
        """Draws a batch of training rows at random. It follows from the seed, the step and `number`, so it resumes."""
        if self.feed is None:
            raise Refusal("setup.extra_batch() draws from data.train, so call it only in a training step.")
        return self.feed.random_batch(
            seeds.derive(self._recipe.train.seed, "extra batch", self.step_state.step, number)
        )

    def prompts_of(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Cuts a batch of examples before their last completions, for `rollouts`. It is empty if no row has one."""
        placeholders = with_placeholders_suppressed(self._require_policy(), []) if self._inputs.has_images else []
        return prompts_of(batch, self.tokenizer, placeholders)

    def _sampling_options(self, temperature: float) -> SamplingOptions:
        policy = self._require_policy()
        given: dict[str, Any] = {"temperature": temperature} | self._recipe.generate.model_dump()
        if self._unknown_to_teacher:
            suppressed = with_placeholders_suppressed(policy, given.get("suppress_tokens"))
            given["suppress_tokens"] = [*suppressed, *self._unknown_to_teacher]
        return SamplingOptions.of(given, policy, self._inputs)

    def _open_rewards(self, reward: Any, toolbox: Toolbox | None) -> Rewards:
        device, recipe, inputs = self._require_policy().device, self._recipe, self._inputs
        trusts, date = recipe.model.trust_remote_code, recipe.data.date
        image_text = (
            ChatTemplate(inputs.tokenizer, date, inputs.processor.placeholder).image_text if inputs.has_images else None
        )
        rewards = run_on_all(
            "train",
            lambda: Rewards(reward, inputs.columns, device, trusts, date, image_text, toolbox, self._reward_functions),
        )
        if reward and not callable(reward):
            self.other_models += [each.name for each in reward_sources(reward) if each.is_classifier]
        return rewards

    def _require_policy(self) -> Engine:
        if self.engine is None:
            raise Refusal("Other models follow the policy's layout, so call setup.policy() first.")
        return self.engine

    def _build_frozen(self, model: ModelSection, options: dict[str, Any]) -> Engine:
        engine = _build(model, *self._resolver.frozen(model, self._require_policy().layout, options))
        self.frozen_engines.append(engine)
        return engine


def _build(model: ModelSection, config: EngineConfig, resolved: Resolved) -> Engine:
    with attribute_errors("model.plan", model.plan):
        return build_engine(config, resolved)


def _score_without_adapters(engine: Engine, batch: Mapping[str, Any], function: ScoreFunction) -> Any:
    with engine.without_adapters():
        return engine.score(batch, function)
