"""A run's newest weights as a stock folder: its `model/`, or an export of the checkpoint that has come after that."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch.distributed as dist

from plait.distributed.collectives import run_on_rank0, run_with_heartbeat
from plait.engine.checkpoint.folder import verify
from plait.engine.choose import export_dtype
from plait.engine.export.from_checkpoint import export_checkpoint
from plait.engine.export.writer import ExportTarget
from plait.errors import Refusal, writing
from plait.models.adapters import ADAPTER_CONFIG
from plait.training.checkpoints import find_last_valid
from plait.training.migration import migrated
from plait.training.recipe import ModelSection, Recipe
from plait.training.record import RunOrigin
from plait.training.run_folder import RunFolder
from plait.training.settings import read_recipe
from plait.training.stopping import CALLBACK

log = logging.getLogger("plait")


def run_named_by(model: ModelSection) -> RunFolder | None:
    run = RunFolder(Path(model.lora.adapter if model.lora and model.lora.adapter else model.name))
    return run if run.recipe.is_file() and not _holds_a_model(run.path) else None


@contextmanager
def newest_model(recipe: Recipe) -> Iterator[Recipe]:
    """`recipe`, with that folder in place of a run that it names as its model or adapter. All ranks enter it."""
    if (run := run_named_by(recipe.model)) is None:
        yield recipe
        return
    with ExitStack() as stack:
        own = run_with_heartbeat("eval", lambda: _turned(recipe, run, stack) if dist.get_rank() == 0 else recipe)
        yield run_on_rank0("eval", lambda: own)


def _turned(recipe: Recipe, run: RunFolder, stack: ExitStack) -> Recipe:
    stored, folder = read_recipe(run.recipe), _newest_folder(run, stack)
    turned = migrated(recipe, run).model_copy(deep=True)
    model, is_adapter = turned.model, (folder / ADAPTER_CONFIG).is_file()
    if not (model.lora and model.lora.adapter):
        if is_adapter:
            raise Refusal(f"The run in {run.path} has trained an adapter. Give the run first, not as model.name.")
        model.name = str(folder)
    elif is_adapter:
        model.lora.adapter = str(folder)
        if record := RunOrigin.read(run):
            record.check_base(model.model_copy(update={"config": stored.model.config}))
    else:  # an adapter couldn't carry what the run has changed, so a whole model does
        model.name, model.revision, model.pretrained, model.lora = str(folder), None, True, None
    return turned


def _newest_folder(run: RunFolder, stack: ExitStack) -> Path:
    status, steps = run.read_status(), run.saved_steps()
    has_ended_with_it = status.get("status") == "finished" or status.get("reason") == CALLBACK
    if _holds_a_model(run.model) and (has_ended_with_it or not steps):
        return run.model
    if (step := find_last_valid(run, steps, verify)) is None:
        raise Refusal(f"The run in {run.path} has no model or checkpoint yet. output.save_every says when it saves.")
    log.info("Using the checkpoint of step %d, which is the run's newest.", step)
    beside = run.path if os.access(run.path, os.W_OK) else None  # which has room for models, and all ranks see
    with writing("The model", run.path):
        folder = Path(stack.enter_context(TemporaryDirectory(prefix=".model-", dir=beside))).absolute()
    export_checkpoint(run.checkpoint(step), ExportTarget(folder, export_dtype(read_recipe(run.recipe).output.dtype)))
    return folder


def _holds_a_model(folder: Path) -> bool:
    return any((folder / marker).is_file() for marker in ("config.json", ADAPTER_CONFIG))
