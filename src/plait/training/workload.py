"""A recipe's workload, which the layout is chosen for. `train`, `plan` and `check` all take it from here."""

from dataclasses import replace

from plait.config.recipe import Recipe
from plait.resolve.memory.workload import BatchStats, ImageStats, Workload
from plait.training.inputs import Inputs
from plait.training.objectives.base import Traits
from plait.training.optim import optimizer_spec
from plait.training.rl.sampler import NEW_TOKENS
from plait.training.sample_prompts import SamplePrompts
from plait.training.teachers import open_teacher


def make_workload(
    recipe: Recipe, inputs: Inputs, traits: Traits, prompts: SamplePrompts | None, image_tokens: int = 0
) -> Workload:
    """Describes a step for the memory estimate, from the objective's traits and the rows that `inputs` has read.

    With `image_tokens`, each row is taken to have so many.
    """
    lora = recipe.model.lora
    is_its_own_reference = lora is not None and not (lora.train_also or lora.adapter)
    return Workload(
        _batch_stats(recipe, inputs, traits, image_tokens),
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
        images=inputs.largest_images(),
        train_vision=recipe.model.train_vision,
        repeats_prompts=(traits.has_pairs and not traits.trains_on_prompts) or traits.samples_per_prompt > 1,
        teacher=open_teacher(traits.teacher, recipe, inputs) if traits.teacher else None,
        samples=prompts.stats if prompts else None,
    )


def _batch_stats(recipe: Recipe, inputs: Inputs, traits: Traits, assumed: int) -> BatchStats:
    """If no data has been read, rows count as full, and all their text as targets."""
    batch_size = recipe.train.batch_size
    sampled = [max(1, length) for sample in inputs.samples for length in sample.lengths]
    if assumed:
        sampled = [min(inputs.max_length, length + assumed) for length in sampled]
    lengths = sampled or [inputs.lengths.block_size]
    in_images = [count for sample in inputs.samples for count in sample.image_tokens]
    in_images = in_images if any(in_images) else [assumed] * len(lengths)
    if traits.samples_per_prompt:
        given = recipe.generate.model_dump().get("max_new_tokens")
        new_tokens = given if isinstance(given, int) and given > 0 else NEW_TOKENS
        if sampled:
            lengths = [min(inputs.max_length, length + new_tokens) for length in lengths]
        targets = min(1.0, new_tokens * len(lengths) / sum(lengths))
        rows = BatchStats.like(lengths, batch_size * traits.samples_per_prompt, targets)
    else:
        known = sum(sample.targets for sample in inputs.samples) if sampled else lengths[0] - assumed
        known += (sum(lengths) - known) // 2 if traits.trains_on_prompts else 0
        group_size = 2 if traits.has_pairs else 1
        rows = BatchStats.like(lengths, batch_size * group_size, known / sum(lengths), group_size)
    return replace(rows, images=ImageStats.like(in_images, lengths))
