"""What each rank does in a run, and in an evaluation."""

import logging
import time
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from math import ceil, exp, isfinite
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from plait.data.dataset import Dataset
from plait.distributed import job, memory
from plait.distributed.collectives import everywhere, from_first, together
from plait.engine.engine import Engine
from plait.engine.results import Result
from plait.errors import PlaitError
from plait.training import run_folder
from plait.training.inputs import Inputs
from plait.training.observer import Observer
from plait.training.optimizer import lr_factor, make_optimizer
from plait.training.recipe import LayoutSection, Recipe
from plait.training.user_code import blaming, load_function

log = logging.getLogger("plait")

_EVAL_ROWS = 64
"""At least so many rows an evaluation call: the result doesn't depend on it, and more pack better."""


def fit(recipe: Recipe, observer: Observer) -> Path:
    observer.enter_rank()
    job.join(recipe.train.device)
    from_first("train", lambda: run_folder.check_free(recipe))
    inputs = everywhere("train", lambda: Inputs(recipe))
    rows = everywhere("train", lambda: inputs.read("train"))
    eval_rows = everywhere("train", lambda: inputs.read("eval")) if recipe.data.eval else None
    train = recipe.train
    steps = train.steps or ceil(train.epochs * rows.steps_per_epoch(train.batch_size))
    if recipe.optimizer.warmup > steps:
        log.warning("optimizer.warmup is longer than the run's %d steps, so optimizer.lr is never reached.", steps)
    engine = _engine(
        recipe,
        optimizer=partial(make_optimizer, recipe.optimizer),
        scheduler=lambda optimizer: LambdaLR(optimizer, partial(lr_factor, recipe.optimizer, steps)),
        clip=train.clip,
    )
    folder = from_first("train", lambda: run_folder.create(_as_chosen(recipe, engine, inputs)))
    log.info("Training for %d steps into %s", steps, folder)

    updates = 0
    batches = rows.epochs(train.batch_size, recipe.data.shuffle, train.seed)
    with observer.training(steps) if engine.rank == 0 else nullcontext():
        for step in range(1, steps + 1):
            began = time.perf_counter()
            result = engine.step(next(batches))
            _stop_unless_finite(result, step, engine.precision)
            updates += not result.skipped
            peak = max(together("train", lambda: memory.peak(engine.device)))
            metrics = _metrics(step, result, time.perf_counter() - began, peak)
            if eval_rows and (step == steps or step % (train.eval_every or steps) == 0):
                metrics["eval_loss"] = _evaluate(engine, eval_rows, train.batch_size, f"after step {step}")["loss"]
            if engine.rank == 0:
                run_folder.append_metrics(folder, metrics)
                observer.stepped(metrics)
    if not updates:
        log.warning("Every step was skipped, so the weights are unchanged. See `skipped` in the metrics.")
    engine.export(folder / run_folder.MODEL_FOLDER, dtype=recipe.output.dtype)
    log.info("The model is in %s", folder / run_folder.MODEL_FOLDER)
    return folder


def assess(recipe: Recipe, observer: Observer) -> dict[str, float]:
    observer.enter_rank()
    job.join(recipe.train.device)
    rows = everywhere("eval", lambda: Inputs(recipe).read("eval"))
    return _evaluate(_engine(recipe), rows, recipe.train.batch_size, "of the model")


def _engine(recipe: Recipe, **training: Any) -> Engine:
    reference = recipe.model.plan
    plan = everywhere("Engine", lambda: load_function("model.plan", reference)) if reference else None
    with blaming("model.plan", reference):  # the file's factories run after its function has returned
        engine = Engine(
            recipe.model.name,
            **recipe.model.model_dump(exclude={"name", "plan"}),
            plan=plan,
            layout=recipe.layout.as_layout(),
            precision=recipe.train.precision,
            seed=recipe.train.seed,
            device=recipe.train.device,
            **training,
        )
    layout = " ".join(f"{key}={value}" for key, value in asdict(engine.layout).items())
    log.info("Layout: %s, in %s on %s.", layout, engine.precision, engine.device.type)
    return engine


def _as_chosen(recipe: Recipe, engine: Engine, inputs: Inputs) -> Recipe:
    chosen = recipe.model_copy(deep=True)
    chosen.layout = LayoutSection(**asdict(engine.layout))
    chosen.data.max_length = inputs.max_length
    chosen.train = chosen.train.model_copy(update={"precision": engine.precision, "device": engine.device.type})
    return chosen


def _metrics(step: int, result: Result, seconds: float, peak_memory: int) -> dict[str, Any]:
    metrics = {
        "step": step,
        "loss": result.loss,
        "grad_norm": result.grad_norm,
        "lr": result.lr,
        "tokens": result.tokens,
    }
    metrics |= {"seconds": seconds, "peak_memory": peak_memory}
    return metrics | ({"skipped": "empty" if result.empty else "overflow"} if result.skipped else {})


def _stop_unless_finite(result: Result, step: int, precision: str) -> None:
    """In fp16 a gradient that overflows only lowers the loss scale."""
    if isfinite(result.loss) and (precision == "fp16" or isfinite(result.grad_norm or 0)):
        return
    what = f"gradient norm is {result.grad_norm}" if isfinite(result.loss) else f"loss is {result.loss}"
    remedy = "Check the model's weights" if step == 1 else "Try a lower optimizer.lr"
    precise = ", or set train.precision=bf16" if precision == "fp16" else ""
    raise PlaitError(f"At step {step} the {what}, which is not finite, so the run has stopped. {remedy}{precise}.")


def _evaluate(engine: Engine, rows: Dataset, batch_size: int, when: str) -> dict[str, float]:
    results = [engine.evaluate(batch) for batch in rows.epoch(max(batch_size, _EVAL_ROWS))]
    targets = int(sum(result.count for result in results))
    loss = sum(result.loss * result.count for result in results) / targets
    if not isfinite(loss):
        raise PlaitError(f"The loss on data.eval {when} is {loss}, which is not finite.")
    return {"loss": loss, "perplexity": exp(min(loss, 700)), "rows": len(rows.rows), "targets": targets}
