"""The entry points that take a recipe. They refuse what they can without torch, and then start the ranks."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from plait.config import extras
from plait.config.recipe import ModelSection, Recipe
from plait.config.validation import refuse_idle_settings
from plait.config.values import parse_duration
from plait.cpu.imports import paused_gc
from plait.data.images.pictures import ImageRef
from plait.distributed import environment, fork_server
from plait.distributed.interrupts import Stopped
from plait.errors import Refusal, first_line
from plait.training.best_metric import check_best
from plait.training.callbacks import Callback, UserCallbacks, user_callbacks
from plait.training.objectives.registry import ObjectiveFactory
from plait.training.recipes import check_storable, read_recipe
from plait.training.run import hub, resume
from plait.training.run.folder import RunFolder
from plait.training.run.stopping import CTRL_C, StopRequest
from plait.training.sources import check_sources

if TYPE_CHECKING:
    from plait.config.data_formats import Reading
    from plait.data.dataset import Dataset
    from plait.training.inputs import Inputs
    from plait.training.streamed_inputs import StreamedInputs


log = logging.getLogger("plait")

T = TypeVar("T")
InitProcess = Callable[[], None] | None
"""A function that each rank calls first. The command sets up its logging with it."""


def train(recipe: str | os.PathLike[str] | Mapping[str, Any], callbacks: UserCallbacks | None = None) -> Path:
    """Runs `plait train` on a recipe's file, its settings as a dict, or a run's folder. Returns the run's folder.

    `callbacks` are instances of `plait.Callback`, or functions of each step's metrics.
    After Ctrl-C it saves, and then raises `KeyboardInterrupt`.
    """
    folder, signal = start_training(
        read_recipe(recipe if isinstance(recipe, Mapping) else Path(recipe)), given=callbacks
    )
    if signal == CTRL_C:
        raise KeyboardInterrupt
    return folder


def start_training(
    recipe: Recipe,
    callbacks: Sequence[Callback] = (),
    init_process: InitProcess = None,
    given: UserCallbacks | None = None,
) -> tuple[Path, str | None]:
    """Trains, with `callbacks` on rank 0, and in this process the recipe's and those that the user has `given`.

    Returns the run's folder, and the signal that this process got, if any.
    """
    folder = _choose_folder(recipe)
    if hub.is_all_that_is_left(recipe, folder):
        _run_on_rank0(partial(hub.upload, recipe.output, folder, None), recipe, init_process)
        return folder.path, None
    _check_extras(recipe)
    if recipe.data.streaming and not recipe.train.steps:
        raise Refusal("data.streaming doesn't know how long an epoch is. Set train.steps, such as train.steps=1000.")
    resume.read_data(recipe, _check_sources)
    check_best(recipe)
    with user_callbacks(given, recipe.train.callbacks) as forwarders:
        return _train_in(folder, recipe, [*callbacks, *forwarders], init_process)


def _train_in(
    folder: RunFolder, recipe: Recipe, callbacks: Sequence[Callback], init_process: InitProcess
) -> tuple[Path, str | None]:
    recipe.output.dir, limit = str(folder.path), recipe.train.time_limit
    with StopRequest.after(parse_duration(limit) if limit else None) as stop, _final_report(folder, stop):
        try:
            if recipe.output.hub:
                _run_on_rank0(partial(hub.check, recipe, folder), recipe, init_process)
            path, signal = _run_on_ranks(_fit, recipe, init_process, callbacks, stop), stop.signal_name
        except BaseException as error:
            if stop.has_trained:
                folder.note_failure_of_ranks(error)
            elif signal := _signal_that_caused(error, stop):
                folder.note_early_stop(signal)
                log.warning("Stopped by %s before the first step.", signal)
                if isinstance(error, Stopped):
                    from plait.distributed import job

                    job.request_restart_unless_signalled(stop.signal_name is not None)
                return folder.path, signal
            raise
    # By now the ranks that this process has started have freed their devices, and a signal ends it at once.
    if recipe.output.hub:
        _run_on_rank0(partial(hub.upload, recipe.output, RunFolder(path), signal), recipe, init_process)
    return path, signal


def _signal_that_caused(error: BaseException, stop: StopRequest) -> str | None:
    """A signal may also have ended processes that weren't listening yet, such as ranks that were starting."""
    if isinstance(error, Stopped):
        return str(error)
    return None if isinstance(error, Refusal | KeyboardInterrupt) else stop.signal_name


def start_evaluation(
    recipe: Recipe, initial_model: ModelSection | None, init_process: InitProcess = None
) -> dict[str, float]:
    """Returns the objective's metrics on `data.eval`. `initial_model` is the reference of a trained model."""
    resume.read_data(recipe, lambda recipe: check_sources(recipe.data, "eval"), is_training=False)
    return _run_on_ranks(_evaluate, recipe, init_process, initial_model)


def start_generation(
    recipe: Recipe, prompts: list[str], as_chat: bool, init_process: InitProcess = None, images: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Returns the prompt, the text and the tokens of each completion. `images` go before every prompt."""
    if not prompts:
        raise Refusal("There is no prompt. Give one or more, as --prompt 'Once upon a time'.")
    try:
        refs = [ImageRef.of_path(path) for path in images]
    except Refusal as refusal:
        raise Refusal(f"--image: {refusal}") from None
    return _run_on_ranks(_generate, recipe, init_process, prompts, as_chat, refs)


def start_preparation(recipe: Recipe, is_strict: bool) -> "tuple[Dataset, Any]":
    """Tokenizes the data in this process, whatever the layout. Returns the training rows and the tokenizer."""
    return _with_inputs(recipe, is_strict, lambda inputs, reading: (inputs.rows(*reading)[0], inputs.tokenizer))


def start_stream_check(recipe: Recipe) -> None:
    """Does for a streamed run what can be done beforehand: tokenizes `data.eval`, and checks the first other rows."""
    _with_inputs(recipe, True, lambda inputs, reading: cast("StreamedInputs", inputs).stream(reading))
    log.info("With data.streaming, the run tokenizes data.train as it goes, so only its first rows were checked.")


def start_preview(recipe: Recipe, count: int) -> "tuple[Dataset, bool, Any]":
    """Tokenizes the first `count` rows of each source. Returns them, whether they are all, and the tokenizer."""
    return _with_inputs(recipe, False, lambda inputs, reading: (*inputs.first_rows(count, *reading), inputs.tokenizer))


def _with_inputs(recipe: Recipe, is_strict: bool, read: "Callable[[Inputs, Reading], T]") -> T:
    def open_and_read(recipe: Recipe) -> T:
        _check_sources(recipe)
        with paused_gc("plait.training.streamed_inputs"):
            from plait.distributed import job
            from plait.training.streamed_inputs import inputs_for

        job.join("cpu")
        return read(inputs_for(recipe, is_strict, reads_images), ObjectiveFactory(recipe).reading)

    reads_images = resume.reads_images(recipe, is_training=False)
    return resume.read_data(recipe, open_and_read, is_training=False)[1]


def _check_extras(recipe: Recipe) -> None:
    """The ranks would miss these only once all the data is tokenized."""
    recipe.optimizer.spec.check_installed(recipe.optimizer.name)
    if recipe.model.quantize:
        extras.require("bitsandbytes", f"model.quantize={recipe.model.quantize}")
    if any(reward.name == "math_answer" for reward in recipe.rewards):
        extras.require("math_verify", "The reward math_answer")
    if "wandb" in recipe.output.loggers:
        extras.require("wandb", "output.loggers", instead="output.loggers=tensorboard")


def _check_sources(recipe: Recipe) -> None:
    check_sources(recipe.data, "train")
    if recipe.data.eval or (recipe.train.eval_every and not recipe.train.sample_prompts):
        check_sources(recipe.data, "eval")


def _choose_folder(recipe: Recipe) -> RunFolder:
    if not recipe.output.dir and environment.torchrun_may_restart():
        raise Refusal("Each of torchrun's restarts would begin a new run. Set output.dir, so that they resume one.")
    folder = RunFolder(Path(recipe.output.dir)) if recipe.output.dir else RunFolder.new(recipe.model.name)
    if folder.holds_a_run():
        resume.continue_recipe(recipe, read_recipe(folder.recipe), folder)
    else:
        refuse_idle_settings(recipe)
        check_storable(recipe)
    return folder


@contextmanager
def _final_report(folder: RunFolder, stop: StopRequest) -> Iterator[None]:
    """Writes report.html after the ranks have ended, even if they were killed. A second Ctrl-C doesn't wait for it."""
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


def _may_be_a_rank() -> bool:
    return bool(environment.has_rank_variables() or environment.slurm_task() or "torch.distributed" in sys.modules)


def _run_on_rank0(work: Callable[[], None], recipe: Recipe, init_process: InitProcess) -> None:
    """Calls `work` in this process, and starts no ranks. In a running job the others wait for any length of time."""
    if _may_be_a_rank():
        from plait.distributed import job

        if job.running_ranks():
            return _run_on_ranks(_with_heartbeat, recipe, init_process, work)
    return work()


def _run_on_ranks(function: Callable[..., T], recipe: Recipe, init_process: InitProcess, *args: Any) -> T:
    """Calls `function(recipe, *args)` on each rank: in this process if it is one, and else in new ones."""
    if not _may_be_a_rank():
        environment.check_local_ranks(least := recipe.layout.as_layout().ranks)  # as `launch` would, seconds later
        if least > 1:
            fork_server.start()
    # torch loads only now, so that all refusals above come at once.
    with paused_gc("plait.distributed.launch"):
        from plait.distributed import job
        from plait.distributed.launch import launch

    def on_rank() -> T:
        if init_process:
            init_process()
        job.join(device, hang_timeout)
        with job.override_hang_timeout(hang_timeout):
            return function(recipe, *args)

    device, hang_timeout = recipe.train.device, parse_duration(recipe.train.hang_timeout)
    ranks = job.fit_layout_to_job(recipe.layout.as_layout(), device).ranks
    is_here = job.running_ranks() or ranks == 1
    return on_rank() if is_here else launch(on_rank, ranks, device=device, hang_timeout=hang_timeout)


# A parent that only starts ranks never imports these, nor spends the seconds and memory that transformers takes.


def _fit(recipe: Recipe, callbacks: Sequence[Callback], stop: StopRequest) -> Path:
    with paused_gc("plait.training.fit"):
        from plait.distributed import job
        from plait.training.fit import fit

    with stop.raising_before_training(is_alone=(job.running_ranks() or 1) == 1):
        return fit(recipe, callbacks, stop)


def _with_heartbeat(_: Recipe, work: Callable[[], None]) -> None:
    import torch.distributed as dist

    from plait.distributed.sync import run_on_rank0, run_with_heartbeat

    run_on_rank0("hub", lambda: None)  # it may still be writing the report, for which this call has more patience
    run_with_heartbeat("hub", lambda: None if dist.get_rank() else work())


def _evaluate(recipe: Recipe, initial_model: ModelSection | None) -> dict[str, float]:
    with paused_gc("plait.training.evaluate"):
        from plait.training.evaluate import evaluate_recipe

    return evaluate_recipe(recipe, initial_model)


def _generate(recipe: Recipe, prompts: list[str], as_chat: bool, images: Sequence[ImageRef]) -> list[dict[str, Any]]:
    with paused_gc("plait.training.generate"):
        from plait.training.generate import complete_prompts

    return complete_prompts(recipe, prompts, as_chat, images)
