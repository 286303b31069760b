"""The engine that a recipe asks for."""

import logging
from dataclasses import asdict
from typing import Any

from plait.distributed.collectives import everywhere
from plait.engine.engine import Engine
from plait.training.recipe import LayoutSection, Recipe
from plait.training.user_code import blaming, load_function

log = logging.getLogger("plait")


def make_engine(recipe: Recipe, **training: Any) -> Engine:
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


def as_chosen(recipe: Recipe, engine: Engine, max_length: int) -> Recipe:
    chosen = recipe.model_copy(deep=True)
    chosen.layout = LayoutSection(**asdict(engine.layout))
    chosen.data.max_length = max_length
    chosen.train = chosen.train.model_copy(update={"precision": engine.precision, "device": engine.device.type})
    return chosen
