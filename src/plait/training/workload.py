"""A recipe's workload, which the layout is chosen for. `train`, `plan` and `check` all take it from here."""

from plait.config.recipe import Recipe
from plait.resolve.memory.workload import BatchStats, Workload
from plait.training.inputs import Inputs
from plait.training.objectives.base import Traits
from plait.training.optim import optimizer_spec
from plait.training.rl.rollouts import NEW_TOKENS


def make_workload(recipe: Recipe, inputs: Inputs, traits: Traits) -> Workload:
    """Describes a step for the memory estimate, from the objective's traits and the rows that `inputs` has read."""
    lora = recipe.model.lora
    is_its_own_reference = lora is not None and not (lora.train_also or lora.adapter)
    return Workload(
        _batch_stats(recipe, inputs, traits),
        inputs.longest_row,
        optimizer=recipe.optimizer,
        optimizer_spec=optimizer_spec(recipe.optimizer),
        has_reference=traits.has_reference and not is_its_own_reference,
        reads_logits=traits.reads_logits,
        has_dropout=traits.dropout,
        is_pretrained=bool(recipe.model.pretrained),
        tokenizer_size=len(inputs.tokenizer or ()),
        longest_place=inputs.longest_place,
        reads_hidden=bool(traits.heads) or not traits.reads_logits,
    )


def _batch_stats(recipe: Recipe, inputs: Inputs, traits: Traits) -> BatchStats:
    """If no data has been read, rows count as full, and all their tokens as targets."""
    batch_size = recipe.train.batch_size
    sampled = [max(1, length) for sample in inputs.samples for length in sample.lengths]
    lengths = sampled or [inputs.lengths.block_size]
    if traits.samples_per_prompt:
        given = recipe.generate.model_dump().get("max_new_tokens")
        new_tokens = given if isinstance(given, int) and given > 0 else NEW_TOKENS
        if sampled:
            lengths = [min(inputs.max_length, length + new_tokens) for length in lengths]
        targets = min(1.0, new_tokens * len(lengths) / sum(lengths))
        return BatchStats.like(lengths, batch_size * traits.samples_per_prompt, targets)
    targets = sum(sample.targets for sample in inputs.samples) / sum(sampled) if sampled else 1.0
    group_size = 2 if traits.has_pairs else 1
    return BatchStats.like(lengths, batch_size * group_size, targets, group_size)
