"""Turns a step's result into its line of metrics, or into the error that ends the run."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from math import isfinite
from typing import Any

from plait.config.recipe import Recipe
from plait.config.values import is_code_reference
from plait.engine.loss import Result
from plait.errors import PlaitError

SKIPPED = Result(loss=0.0, count=0, tokens=0, metrics={}, grad_norm=0.0, skipped=True)
"""The result of a step that `train.skip_steps` leaves out."""


def metrics_line(step: int, result: Result, seconds: float, peak_memory: int, mfu: float = 0.0) -> dict[str, Any]:
    metrics = {
        "step": step,
        "loss": result.loss,
        "grad_norm": result.grad_norm,
        "lr": result.lr,
        "tokens": result.tokens,
    }
    metrics |= {"seconds": seconds, "peak_memory": peak_memory, "mfu": result.metrics.get("mfu", mfu)}
    if result.expert_imbalance is not None:
        metrics["expert_imbalance"] = result.expert_imbalance
    metrics |= {name: value for name, value in metrics_of(result).items() if name not in metrics}
    cause = "train.skip_steps" if result is SKIPPED else "empty" if result.empty else "overflow"
    numbers = {name: value if type(value) is int or value is None else float(value) for name, value in metrics.items()}
    return numbers | ({"skipped": cause} if result.skipped else {})


def metrics_of(result: Result) -> dict[str, float]:
    """Returns the objective's metrics, with the built-in loss's `accuracy` unless the objective has one of its own."""
    return ({} if result.accuracy is None else {"accuracy": result.accuracy}) | result.metrics


def is_finite(result: Result, loss_scale: float) -> bool:
    """Returns whether the run can go on. In fp16 an overflow only lowers the loss scale, while that can fall."""
    return isfinite(result.loss) and (loss_scale > 1 or isfinite(result.grad_norm or 0))


def not_finite_error(result: Result, step: int, locations: Sequence[str], recipe: Recipe) -> PlaitError:
    what = f"gradient norm is {result.grad_norm}" if isfinite(result.loss) else f"loss is {result.loss}"
    skips = shlex.quote(f"train.skip_steps=[{','.join(map(str, sorted({*recipe.train.skip_steps, step})))}]")
    code = [name for name in (recipe.train.objective, recipe.model.plan) if name and is_code_reference(name)]
    remedy = "check the model's weights" if step == 1 else "try a lower optimizer.lr"
    precise = ", or set train.precision=bf16" if recipe.train.precision == "fp16" else ""
    return PlaitError(
        f"At step {step} the {what}, which is not finite, so the run has stopped.\n"
        f"The batch's rows: {_format_locations(locations)}.\n"
        f"To go on without this batch: plait train {shlex.quote(str(recipe.output.dir))} {skips}\n"
        + (f"The cause may also lie in {' or '.join(code)}. " if code else "")
        + f"For a run in a new output.dir, {remedy}{precise}."
    )


def _format_locations(locations: Sequence[str]) -> str:
    """Lists the rows' locations, naming each file once."""
    numbers = defaultdict(list)
    for location in dict.fromkeys(locations):
        start, _, number = location.rpartition(" ")
        numbers[start].append(number)
    return "; ".join(
        f"{start} {', '.join(sorted(lines, key=lambda number: (len(number), number)))}"
        for start, lines in numbers.items()
    )
