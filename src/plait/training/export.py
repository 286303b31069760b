"""`plait export`: a stock folder from a checkpoint, or from a run's last whole one."""

import json
import logging
from pathlib import Path

from plait.engine.checkpoint.contents import MODEL_FOLDER, CheckpointState
from plait.engine.checkpoint.folder import locate, verify
from plait.engine.choose import export_dtype
from plait.engine.export.carrying import ADAPTER_SAFE_SETTINGS
from plait.engine.export.from_checkpoint import export_checkpoint
from plait.engine.export.writer import ExportTarget
from plait.errors import Refusal
from plait.training.checkpoints import find_last_valid
from plait.training.model_card import write_card
from plait.training.record import RunOrigin
from plait.training.run_folder import RunFolder
from plait.training.settings import read_recipe

log = logging.getLogger("plait")


def export_run(source: Path, destination: Path, dtype: str | None, merge: bool) -> None:
    export_dtype(dtype)
    if destination.is_file() or any(destination.glob("*")):
        raise Refusal(f"{destination} already holds files. Export to a new or empty folder.")
    if (run := RunFolder(source)).recipe.is_file():
        if (step := find_last_valid(run, run.saved_steps(), verify)) is None:
            raise Refusal(f"The run in {source} has no checkpoint yet. output.save_every says when it saves one.")
        recipe, checkpoint = read_recipe(run.recipe), run.checkpoint(step)
        # An adapter would name that folder as its base. A hub model's has a commit, and needn't be downloaded.
        model = recipe.model
        if model.lora and model.pretrained and Path(model.name).is_dir() and (record := RunOrigin.read(run)):
            record.check_base(model)
        dtype = dtype or recipe.output.dtype
    else:
        verify(checkpoint := locate(source))
    merge = merge or _is_beyond_an_adapter(checkpoint)
    export_checkpoint(checkpoint, ExportTarget(destination, export_dtype(dtype), merge))
    _add_card(checkpoint, destination)
    log.info("The model of %s is in %s", checkpoint, destination)


def _is_beyond_an_adapter(checkpoint: Path) -> bool:
    """A checkpoint of b56fd55 doesn't say so itself, as later ones do, but its run's recipe tells."""
    match CheckpointState.read(checkpoint).extra:
        case {"recipe": {"model": {"lora": dict(lora)} as model}, "config": config} as extra if "digests" not in extra:
            trained = json.loads((checkpoint / MODEL_FOLDER / "config.json").read_bytes())
            has_frozen_rows = trained.get("vocab_size") != config.get("vocab_size") and not lora["train_also"]
            return (
                has_frozen_rows
                or not model["pretrained"]
                or not all(map(ADAPTER_SAFE_SETTINGS.search, model["config"]))
            )
    return False


def _add_card(checkpoint: Path, destination: Path) -> None:
    """A checkpoint that a script has saved through `Engine.save` has no recipe."""
    match CheckpointState.read(checkpoint).extra:
        case {"recipe": {"model": {"name": str()}, "train": {}} as recipe, "step": step, "schedule": {"steps": steps}}:
            run = RunFolder(checkpoint.absolute().parent.parent)
            write_card(destination, recipe, step, steps, run.metrics)
