"""An objective's measures on data.eval."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from math import exp, isfinite

from plait.data.dataset import Dataset
from plait.distributed.sync import run_on_all, run_on_rank0
from plait.errors import PlaitError, Refusal
from plait.training.inputs import Inputs
from plait.training.objectives.base import Objective
from plait.training.objectives.registry import ObjectiveFactory
from plait.config.recipe import ModelSection, Recipe
from plait.training.run import migration
from plait.training.run.export import newest_model, run_named_by
from plait.training.run.provenance import RunOrigin
from plait.training.setup import Setup

_EVAL_ROWS = 64
"""At least so many rows an evaluation call, since more pack better."""


class NotFinite(PlaitError):
    """The weights may be ruined."""


def assess(recipe: Recipe, first: ModelSection | None) -> dict[str, float]:
    run = run_named_by(recipe.model)
    record = run_on_rank0("eval", lambda: RunOrigin.read(run)) if run else None
    if record and record.has_reference and first:
        run_on_rank0("eval", lambda: record.check_base(first))
    with newest_model(recipe) as newest:
        choice = ObjectiveFactory(newest)
        is_migrated = run_on_rank0("eval", lambda: migration.has_old_data(recipe))
        read = partial(_read, choice, record, is_migrated)
        newest, (inputs, rows) = migration.leaving_out(newest, read) if is_migrated else (newest, read(newest))
        objective = choice.build(Setup(newest, inputs, first=first))
        means, count = evaluate(objective, rows, recipe.train.batch_size, "of the model")
    if recipe.train.objective != "sft":
        return means | {"rows": len(rows)}
    return means | {"perplexity": exp(min(means["loss"], 700)), "rows": len(rows), "targets": int(count)}


def _read(
    choice: ObjectiveFactory, record: RunOrigin | None, is_migrated: bool, recipe: Recipe
) -> tuple[Inputs, Dataset]:
    inputs = run_on_all("eval", lambda: Inputs(recipe))
    if not isinstance(recipe.data.eval, float):
        return inputs, inputs.eval_rows(*choice.reading)
    trained, held_out = inputs.rows(*choice.reading)  # which rows a share has follows from the tokens of all
    has_same_ids = is_migrated and trained.reads == "pairs" and not trained.summary.counts["chats"]  # but other targets
    if record and trained.fingerprint() != record.rows and not has_same_ids:
        raise Refusal(
            "data.train gives other rows or tokens than in the run, so this share of it isn't the one that was held "
            "out. Put the run's data and settings back, or set data.eval to a file of other rows."
        )
    assert held_out is not None
    return inputs, held_out


def evaluate(
    objective: Objective, rows: Dataset, batch_size: int, when: str, before_batch: Callable[[], None] = lambda: None
) -> tuple[dict[str, float], float]:
    """The means, and the count that they are over."""
    results = []
    for batch in rows.sequential_batches(max(batch_size, _EVAL_ROWS)):
        before_batch()
        results.append(objective.evaluate(batch))
    count, means = sum(result.count for result in results), defaultdict[str, float](float)
    for result in results:
        for name, mean in {"loss": result.loss, **result.metrics}.items():
            means[name] += float(mean) * result.count / (count or 1)
    if not isfinite(means["loss"]):
        raise NotFinite(f"The loss on data.eval {when} is {means['loss']}, which is not finite.")
    return dict(means), count
