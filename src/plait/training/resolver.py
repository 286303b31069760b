"""Resolves each model of a recipe's run into an engine's config and layout, before any weights load."""

from dataclasses import replace
from functools import partial
from math import ceil
from typing import Any

from plait.config.layout import Layout
from plait.config.recipe import ModelSection, Recipe
from plait.config.user_code import attribute_errors, load_function
from plait.distributed.sync import run_on_all
from plait.engine.config import EngineConfig
from plait.engine.teacher import WHOLE_LOGITS
from plait.errors import Refusal
from plait.plan.plan import replacements
from plait.resolve.memory.workload import Workload
from plait.resolve.probe.context import NoContextParallel
from plait.resolve.probe.expert import NoExpertParallel
from plait.resolve.resolve import Resolved
from plait.training.inputs import Inputs
from plait.training.optim import make_optimizer
from plait.training.param_groups import refuse_idle_patterns, trained_names


class RecipeResolver:
    def __init__(self, recipe: Recipe, inputs: Inputs, trains: bool) -> None:
        self._recipe, self._inputs, self._trains = recipe, inputs, trains

    def resolve(
        self, model: ModelSection, layout: Layout, options: dict[str, Any], workload: Workload | None = None
    ) -> tuple[EngineConfig, Resolved]:
        train, reference = self._recipe.train, model.plan
        plan = run_on_all("Engine", lambda: load_function("model.plan", reference)) if reference else None
        settings = model.model_dump(exclude={"name"}) | train.model_dump(include={"precision", "seed", "device"})
        settings |= {"plan": plan, "layout": layout, "images": self._inputs.has_images}
        settings["train_vision"] &= self._trains or self._inputs.has_images  # such a model may be evaluated on text
        with attribute_errors("model.plan", reference):  # the file's factories run after its function has returned
            config = EngineConfig(model=model.name, **settings | options)
            resolved = config.resolve(workload)
            if self._inputs.has_images and config.tokenizer is self._inputs.tokenizer:
                resolved.source.save_processor = self._inputs.processor.save
            if workload and self._recipe.optimizer.groups:
                config = run_on_all("Engine", lambda: self._with_groups(config, resolved))
            return config, resolved

    def frozen(self, model: ModelSection, layout: Layout, options: dict[str, Any]) -> tuple[EngineConfig, Resolved]:
        """Takes the policy's layout, less the axes that this model can't use."""
        layout = replace(layout, recompute=0, offload_activations=False)
        options = {"freeze": "*"} | options
        while True:
            try:
                return self.resolve(model, layout, options)
            except NoExpertParallel:  # a mixture's teacher or reward model may be dense
                layout = replace(layout, expert=1)
            except NoContextParallel:
                # Each rank now holds a whole micro-batch, where it held a shard of one.
                tokens = layout.micro_batch_tokens and ceil(layout.micro_batch_tokens / layout.context)
                layout = replace(layout, data=layout.data_ranks * layout.context, context=1, micro_batch_tokens=tokens)

    def teacher(self, name: str, layout: Layout) -> tuple[EngineConfig, Resolved]:
        """Resolves a frozen model whose head the student's loss will run."""
        model = ModelSection(name=name, trust_remote_code=self._recipe.model.trust_remote_code)
        try:
            config, teacher = self.frozen(model, layout, {})
        except Refusal as refusal:
            raise Refusal(f"The teacher {name} can't run beside the student. {refusal}") from None
        if teacher.probe.execution.backbone is None:
            raise Refusal(WHOLE_LOGITS)
        if (limit := teacher.probe.max_positions) and limit < self._inputs.max_length:
            raise Refusal(f"The teacher {name} has only {limit} positions. Set data.max_length={limit}.")
        return config, teacher

    def _with_groups(self, config: EngineConfig, resolved: Resolved) -> EngineConfig:
        """Globs are matched on the whole model, since a rank may hold none of their parameters."""
        settings = self._recipe.optimizer
        names = trained_names(resolved.source, config.heads, replacements(resolved.plan))
        refuse_idle_patterns(settings.groups, names)
        return replace(config, optimizer=partial(make_optimizer, settings, names=names))
