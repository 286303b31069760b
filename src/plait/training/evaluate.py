"""Measures an objective on `data.eval`, during a run or for `plait eval`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import exp, isfinite

from plait.config.recipe import ModelSection, Recipe
from plait.data.dataset import Dataset
from plait.distributed.sync import run_on_all, run_on_rank0
from plait.engine.loss import Result
from plait.errors import PlaitError
from plait.training.inputs import Inputs
from plait.training.look_ahead import look_ahead
from plait.training.metric_names import eval_source_names
from plait.training.monitor.step_metrics import metrics_of
from plait.training.objectives.base import Objective
from plait.training.objectives.registry import ObjectiveFactory
from plait.training.run import resume
from plait.training.run.export import newest_model
from plait.training.run.provenance import RunOrigin
from plait.training.setup import Setup

_EVAL_ROWS = 64
"""The fewest rows in an evaluation batch, since more pack better."""


class NotFinite(PlaitError):
    """The loss on `data.eval` isn't finite, so the weights may be ruined."""


def evaluate_recipe(recipe: Recipe, initial_model: ModelSection | None) -> dict[str, float]:
    """Runs `plait eval` on this rank. `initial_model` is the model that the evaluated run began with."""
    run = resume.run_named_by(recipe.model)
    origin = run_on_rank0("eval", lambda: RunOrigin.read(run)) if run else None
    if origin and origin.has_reference and initial_model:
        run_on_rank0("eval", lambda: origin.check_base(initial_model))
    with newest_model(recipe) as newest:
        factory = ObjectiveFactory(newest)
        read = partial(_read_data, factory, resume.reads_images(newest, is_training=False))
        newest, (inputs, trained, rows) = resume.read_data(newest, read, is_training=False)
        if origin and trained is not None:
            run_on_rank0("eval", lambda: resume.check_held_out_share(recipe, trained, origin.rows))
        objective = factory.build(Setup(newest, inputs, factory.traits, trains=False, initial_model=initial_model))
        means, count = evaluate(objective, rows, newest, "of the model")
    if not factory.traits.is_sft:
        return means | {"rows": len(rows)}
    cross_entropy = means["loss"] - means.get("balancing_loss", 0)
    return means | {"perplexity": exp(min(cross_entropy, 700)), "rows": len(rows), "targets": int(count)}


def _read_data(factory: ObjectiveFactory, reads_images: bool, recipe: Recipe) -> tuple[Inputs, Dataset | None, Dataset]:
    """Reads the rows to evaluate, and the training rows only if those are a share of them."""
    inputs = run_on_all("eval", lambda: Inputs(recipe, reads_images=reads_images))
    if not isinstance(recipe.data.eval, float):
        return inputs, None, inputs.eval_rows(*factory.reading)
    trained, held_out = inputs.rows(*factory.reading)
    assert held_out is not None
    return inputs, trained, held_out


def evaluate(
    objective: Objective, rows: Dataset, recipe: Recipe, when: str, before_batch: Callable[[], None] = lambda: None
) -> tuple[dict[str, float], float]:
    """Returns the means of the loss and the metrics, with each source's loss, and the count that they are over."""
    size = max(recipe.train.batch_size, _EVAL_ROWS)
    by_source = defaultdict[int, list[Result]](list)
    batches = look_ahead(objective, rows.sequential_batches(size))
    for batch, sources in zip(batches, rows.sequential_sources(size), strict=True):
        before_batch()
        present = sources.unique().tolist()
        parts = [sources == source for source in present]
        results = objective.evaluate_parts(batch, parts) if parts[1:] else [objective.evaluate(batch)]
        for source, result in zip(present, results, strict=True):
            by_source[source].append(result)
    means, count = _means([result for own in by_source.values() for result in own])
    if not isfinite(means["loss"]):
        raise NotFinite(f"The loss on data.eval {when} is {means['loss']}, which is not finite.")
    means = dict(objective.derive_metrics(means))
    if len(rows.sizes) > 1:
        for source, name in enumerate(eval_source_names(recipe.data)):
            own, own_count = _means(by_source[source])
            means |= {f"loss/{name}": own["loss"]} if own_count else {}
    return means, count


def _means(results: Sequence[Result]) -> tuple[dict[str, float], float]:
    count, means = sum(result.count for result in results), defaultdict[str, float](float)
    names = {name for result in results for name in result.metric_counts}
    totals = {name: sum(result.metric_counts.get(name, result.count) for result in results) for name in names}
    for result in results:
        for name, mean in {"loss": result.loss, **metrics_of(result)}.items():
            own = result.metric_counts.get(name, result.count)
            if own or name not in totals:  # a mean over nothing has no value
                means[name] += float(mean) * own / (totals.get(name, count) or 1)
    return dict(means), count
