"""An objective's measures on data.eval."""

from collections import defaultdict
from math import exp, isfinite

from plait.data.dataset import Dataset
from plait.distributed.collectives import everywhere
from plait.errors import PlaitError
from plait.training.inputs import Inputs
from plait.training.objectives.choice import Choice
from plait.training.objectives.objective import Objective
from plait.training.recipe import ModelSection, Recipe
from plait.training.setup import Setup

_EVAL_ROWS = 64
"""At least so many rows an evaluation call, since more pack better."""


def assess(recipe: Recipe, first: ModelSection | None) -> dict[str, float]:
    choice, inputs = Choice(recipe), everywhere("eval", lambda: Inputs(recipe))
    rows = inputs.eval_rows(*choice.reading)
    objective = choice.build(Setup(recipe, inputs, first=first))
    means, count = evaluate(objective, rows, recipe.train.batch_size, "of the model")
    if recipe.train.objective != "sft":
        return means | {"rows": len(rows)}
    return means | {"perplexity": exp(min(means["loss"], 700)), "rows": len(rows), "targets": int(count)}


def evaluate(objective: Objective, rows: Dataset, batch_size: int, when: str) -> tuple[dict[str, float], float]:
    """The means, and the count that they are over."""
    results = [objective.evaluate(batch) for batch in rows.in_order(max(batch_size, _EVAL_ROWS))]
    count, means = sum(result.count for result in results), defaultdict[str, float](float)
    for result in results:
        for name, mean in {"loss": result.loss, **result.metrics}.items():
            means[name] += float(mean) * result.count / (count or 1)
    if not isfinite(means["loss"]):
        raise PlaitError(f"The loss on data.eval {when} is {means['loss']}, which is not finite.")
    return dict(means), count
