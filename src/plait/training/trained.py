"""A run's recipe, turned to the model that it has trained, for the commands that take a run's folder."""

from collections.abc import Sequence
from pathlib import Path

from plait.errors import Refusal
from plait.training.migration import migrated
from plait.training.recipe import ModelSection, Recipe
from plait.training.run_folder import RunFolder
from plait.training.settings import find_run, read_recipe


def read_trained_recipe(base: Path | None, words: Sequence[str]) -> tuple[Recipe, ModelSection | None]:
    """It is freed from its machines, and names the run as its model or adapter. The run's first model comes with it."""
    if base is None or not base.is_dir():
        return read_recipe(base, words), None
    stored, given = read_recipe(find_run(base).recipe), {word.partition("=")[0] for word in words}
    settings = stored.model_dump(exclude={"layout": True, "train": {"device"}, "model": {"freeze", "plan"}})
    del settings["tokenizer"]  # the export's own has those edits
    if stored.model.lora:
        settings["model"]["lora"] = {"adapter": str(base)}
    else:
        settings["model"] = {"name": str(base), "trust_remote_code": stored.model.trust_remote_code}
    if "model.name" in given:
        settings["model"].pop("revision", None)
    if "generate.max_length" in given:
        settings["generate"].pop("max_new_tokens", None)  # which would win
    settings["output"]["dir"] = str(base)  # it may have been moved
    recipe = read_recipe(settings, words)
    if isinstance(share := recipe.data.eval, float) and share != stored.data.eval:
        own = f"a share of {stored.data.eval}" if isinstance(stored.data.eval, float) else "nothing"
        raise Refusal(
            f"data.eval={share} isn't what the run in {base} held out of its training, which was {own}. "
            "Set data.eval to a file of other rows."
        )
    return recipe, migrated(stored, RunFolder(base)).model
