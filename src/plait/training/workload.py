"""What a recipe asks of its model, for the estimate. `plait train` and `plait plan` both take it from here."""

from plait.resolve.memory.workload import BatchStats, Workload
from plait.training.inputs import Inputs
from plait.config.recipe import Recipe
from plait.training.rl.rollouts import NEW_TOKENS


def make_workload(recipe: Recipe, inputs: Inputs) -> Workload:
    """An objective of the user's counts as supervised training."""
    objective, optimizer, lora = recipe.train.objective, recipe.optimizer, recipe.model.lora
    is_its_own_reference = lora is not None and not (lora.train_also or lora.adapter)
    return Workload(
        _rows(recipe, inputs),
        inputs.longest_row,
        num_optim_states=int(optimizer.momentum > 0) if optimizer.name == "sgd" else 2,
        has_reference=scores_with_reference(recipe) and not is_its_own_reference,
        reads_logits=objective != "reward",
        has_dropout=objective not in ("dpo", "reward", "ppo", "grpo"),
        is_pretrained=bool(recipe.model.pretrained),
        tokenizer_size=len(inputs.tokenizer or ()),
    )


def scores_with_reference(recipe: Recipe) -> bool:
    objective = recipe.train.objective
    return objective in ("dpo", "ppo", "grpo") and getattr(recipe, objective).beta > 0


def _rows(recipe: Recipe, inputs: Inputs) -> BatchStats:
    """Without a sample they are full, and all their tokens are targets."""
    objective, count, limit = recipe.train.objective, recipe.train.batch_size, inputs.max_length
    sampled = [max(1, length) for sample in inputs.samples for length in sample.lengths]
    lengths = sampled or [inputs.lengths.block_size]
    if objective in ("ppo", "grpo"):
        given = recipe.generate.model_dump().get("max_new_tokens")
        new = given if isinstance(given, int) and given > 0 else NEW_TOKENS
        lengths = [min(limit, length + new) for length in lengths] if sampled else lengths
        count *= recipe.grpo.group_size if objective == "grpo" else 1
        return BatchStats.like(lengths, count, min(1.0, new * len(lengths) / sum(lengths)))
    targets = sum(sample.targets for sample in inputs.samples) / sum(sampled) if sampled else 1.0
    together = 2 if objective in ("dpo", "reward") else 1
    return BatchStats.like(lengths, count * together, targets, together)
