"""From a recipe to the ranks that run it."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from plait.distributed import environment
from plait.distributed.interrupts import Stopped
from plait.errors import Refusal, first_line
from plait.training.callbacks import Callbacks, Observer, attending
from plait.training.monitor.loggers import check_installed
from plait.config.recipe import ModelSection, Recipe
from plait.training.recipes import check_storable, find_run, read_recipe
from plait.training.run import migration, resume
from plait.training.run.folder import RunFolder
from plait.training.run.migration import migrated
from plait.training.run.stopping import CTRL_C, StopRequest
from plait.training.sources import check_sources
from plait.config.validation import refuse_idle_settings
from plait.config.values import parse_duration

log = logging.getLogger("plait")


@contextmanager
def _final_report(folder: RunFolder, stop: StopRequest) -> Iterator[None]:
    """Around the ranks, so that a run whose ranks were killed gets one too. A second Ctrl-C doesn't wait for it."""
    try:
        yield
    except Exception:
        _write_final_report(folder, stop)
        raise
    _write_final_report(folder, stop)


def _write_final_report(folder: RunFolder, stop: StopRequest) -> None:
    if not stop.has_trained:
        return
    import torch.distributed as dist  # training has loaded it

    if dist.is_initialized() and dist.get_rank():
        return
    try:
        from plait.training.monitor.report.page import write_report

        write_report([folder.path], None)
    except Exception as error:
        log.warning("The run has no new report: %s. Try `plait report %s`.", first_line(error), folder.as_word)


if TYPE_CHECKING:
    from plait.data.dataset import Dataset


T = TypeVar("T")


def train(recipe: str | os.PathLike[str] | Mapping[str, Any], callbacks: Callbacks | None = None) -> Path:
    """`plait train`, on a recipe's file, its settings as a dict, or a run's folder. Returns the run's folder.

    `callbacks` are instances of `plait.Callback`, or functions of each step's metrics.
    After Ctrl-C it saves, and then raises `KeyboardInterrupt`.
    """
    with attending(callbacks) as observer:
        folder, signal = start_training(read_recipe(recipe if isinstance(recipe, Mapping) else Path(recipe)), observer)
    if signal == CTRL_C:
        raise KeyboardInterrupt
    return folder


def start_training(recipe: Recipe, observer: Observer) -> tuple[Path, str | None]:
    """Returns the run's folder, and the signal that this process got, if any."""
    check_installed(recipe)
    folder = _folder_for(recipe)
    if not migration.applies_to(folder):  # such a run's ranks check its data, and add the settings that it lacks
        _check_data(recipe)
    recipe.output.dir, limit = str(folder.path), recipe.train.time_limit
    with StopRequest.after(parse_duration(limit) if limit else None) as stop, _final_report(folder, stop):
        try:
            return _on_ranks(_fit, recipe, observer, stop), stop.signal_name
        except BaseException as error:
            if stop.has_trained:
                folder.note_failure_of_ranks(error)
            elif signal := _signal_behind(error, stop):
                folder.note_early_stop(signal)
                log.warning("Stopped by %s before the first step.", signal)
                if isinstance(error, Stopped):
                    from plait.distributed import job

                    job.request_restart_unless_signalled(stop.signal_name is not None)
                return folder.path, signal
            raise


def _signal_behind(error: BaseException, stop: StopRequest) -> str | None:
    """It may also have ended processes that weren't listening, such as ranks that were starting."""
    if isinstance(error, Stopped):
        return str(error)
    return None if isinstance(error, Refusal | KeyboardInterrupt) else stop.signal_name


def start_evaluation(recipe: Recipe, first: ModelSection | None, observer: Observer) -> dict[str, float]:
    if not migration.has_old_data(recipe):
        check_sources(recipe.data, "eval")
    return _on_ranks(_assess, recipe, observer, first)


def start_generation(recipe: Recipe, prompts: list[str], as_chat: bool, observer: Observer) -> list[dict[str, Any]]:
    if not prompts:
        raise Refusal("There is no prompt. Give one or more, as --prompt 'Once upon a time'.")
    return _on_ranks(_complete, recipe, observer, prompts, as_chat)


def start_preparation(recipe: Recipe, is_strict: bool) -> "tuple[Dataset, Any]":
    """The training rows and the tokenizer, in this process and without a GPU, whatever the layout."""
    if migration.has_old_data(recipe):
        return migration.leaving_out(recipe, lambda own: _prepare(own, is_strict))[1]
    return _prepare(recipe, is_strict)


def _prepare(recipe: Recipe, is_strict: bool) -> "tuple[Dataset, Any]":
    _check_data(recipe)
    from plait.distributed import job
    from plait.training.inputs import Inputs
    from plait.training.objectives.registry import ObjectiveFactory

    job.join("cpu")
    inputs = Inputs(recipe, is_strict)
    return inputs.rows(*ObjectiveFactory(recipe).reading)[0], inputs.tokenizer


def _check_data(recipe: Recipe) -> None:
    check_sources(recipe.data, "train")
    if recipe.data.eval or recipe.train.eval_every:
        check_sources(recipe.data, "eval")


def _folder_for(recipe: Recipe) -> RunFolder:
    if not recipe.output.dir and environment.torchrun_may_restart():
        raise Refusal("Each of torchrun's restarts would begin a new run. Set output.dir, so that they resume one.")
    folder = RunFolder(Path(recipe.output.dir)) if recipe.output.dir else RunFolder.new(recipe.model.name)
    if folder.holds_a_run():
        resume.continued(recipe, read_recipe(folder.recipe), folder)
    else:
        refuse_idle_settings(recipe)
        check_storable(recipe)
    return folder


def _on_ranks(function: Callable[..., T], recipe: Recipe, observer: Observer, *args: Any) -> T:
    if not (environment.has_rank_variables() or environment.slurm_task() or "torch.distributed" in sys.modules):
        environment.check_local_ranks(recipe.layout.as_layout().ranks)  # as `launch` would, seconds later
    # torch loads only now, so that all refusals above come at once.
    from plait.distributed import job
    from plait.distributed.launch import launch

    def on_rank() -> T:
        observer.enter_process()
        job.join(device, patience)
        with job.override_hang_timeout(patience):
            return function(recipe, observer, *args)

    device, patience = recipe.train.device, parse_duration(recipe.train.hang_timeout)
    ranks = job.fit_layout_to_job(recipe.layout.as_layout(), device).ranks
    is_here = job.running_ranks() or ranks == 1
    return on_rank() if is_here else launch(on_rank, ranks, device=device, hang_timeout=patience)


# A parent that only starts ranks never imports these, nor spends the seconds and memory that transformers takes.


def _fit(recipe: Recipe, observer: Observer, stop: StopRequest) -> Path:
    from plait.distributed import job
    from plait.training.trainer import fit

    with stop.raising_before_training(is_alone=(job.running_ranks() or 1) == 1):
        return fit(recipe, observer, stop)


def _assess(recipe: Recipe, observer: Observer, first: ModelSection | None) -> dict[str, float]:
    from plait.training.evaluate import assess

    return assess(recipe, first)


def _complete(recipe: Recipe, observer: Observer, prompts: list[str], as_chat: bool) -> list[dict[str, Any]]:
    from plait.training.generate import complete

    return complete(recipe, prompts, as_chat)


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
