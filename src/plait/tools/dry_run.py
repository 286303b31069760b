"""A recipe's model and workload as `plait train` would see them, without its weights and with a sample of its data."""

import logging
from dataclasses import replace
from statistics import fmean

from torch import nn

from plait.config.lora import Lora
from plait.config.recipe import Recipe
from plait.config.values import is_code_reference
from plait.engine.optim.master import ALL_FROZEN
from plait.errors import Refusal
from plait.models.source import WeightLoader
from plait.resolve.memory.workload import Workload
from plait.resolve.model import ModelSpec
from plait.resolve.resolve import DeviceSpec, Resolver
from plait.training.inputs import make_model_ref
from plait.training.objectives.registry import ObjectiveFactory
from plait.training.param_groups import refuse_idle_patterns, trained_names
from plait.training.sample_prompts import SamplePrompts
from plait.training.streamed_inputs import inputs_for
from plait.training.workload import make_workload

log = logging.getLogger("plait")


class DryRun:
    """`plait plan` and `plait check` both start from it. Its spec lacks the plan's function, which each loads."""

    def __init__(self, recipe: Recipe, objective: ObjectiveFactory) -> None:
        self.inputs, self._recipe, self._traits = inputs_for(recipe), recipe, objective.traits
        self.unread_reason: str | None = None
        """Why the data couldn't be sampled. A recipe is often planned far from its data."""
        try:
            if recipe.data.train:
                self.inputs.sample(*objective.reading)
        except Refusal as refusal:
            self.unread_reason = str(refusal)
        lengths = [length for sample in self.inputs.samples for length in sample.lengths]
        recipe.train.fit_batch_size(fmean(lengths or [self.inputs.lengths.block_size]) * (1 + self._traits.has_pairs))
        self.sample_prompts = self._read_sample_prompts()
        self.workload = make_workload(recipe, self.inputs, objective.traits, self.sample_prompts)
        model = self.inputs.fitted(recipe.model)
        self.spec = ModelSpec(
            replace(make_model_ref(model), pretrained=False),
            None if model.lora is None else Lora.of(model.lora.model_dump()),
            model.freeze,
            num_labels=None if self.workload.reads_logits else 1,
            tokenizer=self.inputs.tokenizer_to_keep,
            moves_router_bias=bool(model.moe_router_bias_update_rate),
            quantize=model.quantize,
        )

    def _read_sample_prompts(self) -> SamplePrompts | None:
        """Their files may be as far away as the data, and only unread rows may show that the run has images."""
        try:
            return SamplePrompts.read(self._recipe, self.inputs, self._traits)
        except Refusal as refusal:
            if self.inputs.samples and all(sample.is_whole for sample in self.inputs.samples):
                raise
            log.warning("train.sample_prompts is left out, and may be refused by the run. %s", refusal)
            return None

    def check_groups(self, source: WeightLoader) -> None:
        """Refuse an idle glob of `optimizer.groups`. Only warn if the user's code may add what it matches."""
        recipe = self._recipe
        if not recipe.optimizer.groups:
            return
        heads = {name: nn.utils.skip_init(nn.Linear, 1, 1) for name in self._traits.heads}
        try:
            refuse_idle_patterns(recipe.optimizer.groups, trained_names(source, heads))
        except Refusal as refusal:
            if not (recipe.model.plan or is_code_reference(recipe.train.objective)):
                raise
            log.warning("%s Unless your own code adds such a parameter, the run will be refused.", refusal)


def make_resolver(spec: ModelSpec, workload: Workload, device: DeviceSpec) -> Resolver:
    """Open the model in this process alone, and refuse it if the run's optimizer would have nothing to train."""
    resolver = Resolver(spec, workload, device)
    source = resolver.source
    source.release()
    if not (source.adapters or spec.num_labels or any(each.requires_grad for each in source.hf_model.parameters())):
        raise Refusal(ALL_FROZEN)
    return resolver
