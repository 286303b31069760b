"""The loss on data.eval."""

from math import exp, isfinite

from plait.data.dataset import Dataset
from plait.distributed.collectives import everywhere
from plait.engine.engine import Engine
from plait.errors import PlaitError
from plait.training.assembly import make_engine
from plait.training.inputs import Inputs
from plait.training.recipe import Recipe

_EVAL_ROWS = 64
"""At least so many rows an evaluation call: the result doesn't depend on it, and more pack better."""


def assess(recipe: Recipe) -> dict[str, float]:
    rows = everywhere("eval", lambda: Inputs(recipe).read("eval"))
    return evaluate(make_engine(recipe), rows, recipe.train.batch_size, "of the model")


def evaluate(engine: Engine, rows: Dataset, batch_size: int, when: str) -> dict[str, float]:
    results = [engine.evaluate(batch) for batch in rows.epoch(max(batch_size, _EVAL_ROWS))]
    targets = int(sum(result.count for result in results))
    loss = sum(result.loss * result.count for result in results) / targets
    if not isfinite(loss):
        raise PlaitError(f"The loss on data.eval {when} is {loss}, which is not finite.")
    return {"loss": loss, "perplexity": exp(min(loss, 700)), "rows": len(rows.rows), "targets": targets}
