"""An objective's measures on data.eval."""

from collections import Counter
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
    rows = everywhere("eval", lambda: inputs.read("eval", choice.reads))
    objective = choice.build(Setup(recipe, inputs, trains=False, first=first))
    means, count = evaluate(objective, rows, recipe.train.batch_size, "of the model")
    if recipe.train.objective != "sft":
        return means | {"rows": len(rows)}
    return means | {"perplexity": exp(min(means["loss"], 700)), "rows": len(rows), "targets": int(count)}


def evaluate(objective: Objective, rows: Dataset, batch_size: int, when: str) -> tuple[dict[str, float], float]:
    """The means, and the count that they are over."""
    sums: Counter[str] = Counter()
    for batch in rows.epoch(max(batch_size, _EVAL_ROWS)):
        sums.update({name: float(total) for name, total in objective.evaluate(batch).items()})
    count = sums.pop("count", len(rows))
    means = {name: total / (count or 1) for name, total in sums.items()}
    if not isfinite(loss := means.get("loss", 0)):
        raise PlaitError(f"The loss on data.eval {when} is {loss}, which is not finite.")
    return means, count
