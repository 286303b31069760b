"""The model that a run has trained, for the commands that take a run's folder."""

import logging
from collections.abc import Sequence
from pathlib import Path

from plait.errors import Refusal
from plait.training.recipe import ModelSection, Recipe
from plait.training.settings import read_recipe, run_in
from plait.training.stopping import CALLBACK

log = logging.getLogger("plait")


def read_trained(base: Path | None, words: Sequence[str]) -> tuple[Recipe, ModelSection | None]:
    """A run's recipe is turned to its trained model, and freed from its machines. Its first model comes with it."""
    if base is None or not base.is_dir():
        return read_recipe(base, words), None
    run = run_in(base)
    if not any((run.model / marker).is_file() for marker in ("config.json", "adapter_config.json")):
        remedy = f"take its last checkpoint with `plait export {run.as_word} DEST --merge`, and set model.name=DEST"
        raise Refusal(f"The run in {base} has no trained model yet. Let it finish, or {remedy}.")
    if (status := run.read_status()).get("status", "finished") != "finished" and status.get("reason") != CALLBACK:
        log.warning("The run in %s has gone on since it wrote %s, which is what gets used.", base, run.model)
    stored = read_recipe(run.recipe)
    settings = stored.model_dump(exclude={"layout": True, "train": {"device"}, "model": {"freeze", "plan"}})
    if stored.model.lora:
        settings["model"]["lora"] = {"adapter": str(run.model)}
    else:
        settings["model"] = {"name": str(run.model), "trust_remote_code": stored.model.trust_remote_code}
        del settings["tokenizer"]  # the model's own has those edits
    if any(word.startswith("generate.max_length=") for word in words):
        settings["generate"].pop("max_new_tokens", None)  # which would win
    return read_recipe(settings, words), stored.model
