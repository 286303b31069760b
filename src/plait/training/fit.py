"""Sets a training run up on each rank, hands it to the `Trainer`, and ends it."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from plait.config.recipe import Recipe
from plait.config.values import is_code_reference
from plait.data.dataset import Dataset
from plait.data.feed import Feed, StoredFeed
from plait.data.streaming.opening import Resumption
from plait.data.streaming.stream import Stream, StreamFeed
from plait.distributed import job
from plait.distributed.sync import reporting_lost_ranks, run_on_all, run_on_rank0
from plait.training.callbacks import Callback
from plait.training.evaluator import Evaluator
from plait.training.inputs import Inputs
from plait.training.monitor.outlook import Outlook
from plait.training.monitor.utilization import Utilization
from plait.training.objectives.registry import ObjectiveFactory
from plait.training.optim import record_peak_rates
from plait.training.run import lifecycle, resume
from plait.training.run.best import best_state
from plait.training.run.folder import RunFolder
from plait.training.run.provenance import (
    ChangeLog,
    RunOrigin,
    digest_code,
    digest_columns,
    digest_processor,
    digest_weights,
)
from plait.training.run.stopping import CALLBACK, CTRL_C, TIME_LIMIT, StopRequest
from plait.training.setup import Setup
from plait.training.state import TrainerState
from plait.training.streamed_inputs import StreamedInputs, inputs_for
from plait.training.tokenizer import keep_named_template
from plait.training.trainer import Trainer


def fit(recipe: Recipe, callbacks: Sequence[Callback], stop: StopRequest) -> Path:
    """Starts or resumes a run, and trains until it ends. Every rank calls this. Returns the run's folder."""
    with stop.listening(), ExitStack() as lock:
        # Find the checkpoint to resume from, if there is one, and check that the user's code is still the same.
        recipe, is_resumed = run_on_rank0("train", lambda: lifecycle.claim_folder(recipe, lock))
        folder = RunFolder(Path(str(recipe.output.dir)))  # rank 0's, since under torchrun each rank names a new one
        saved = lifecycle.read_last_checkpoint(folder) if is_resumed else {}
        changes = ChangeLog(folder, saved.get("step", 0), recipe.train.accept_changes)
        code = run_on_rank0("train", lambda: digest_code(recipe))
        run_on_all("train", lambda: changes.compare(code, saved.get("digests", {})))

        # Tokenize the data, which gives the run's length, or open its stream.
        factory = ObjectiveFactory(recipe)
        read = partial(_read_data, factory, resume.reads_images(recipe), resume.of_stream(saved, changes))
        recipe, (inputs, rows, eval_rows) = resume.read_data(recipe, read)
        if recipe.train.chooses_batch_size:
            recipe.train.fit_batch_size(rows.mean_tokens())
        feed = lock.enter_context(closing(_feed_of(rows, recipe, saved.get("step", 0))))
        if saved:
            run_on_all("train", lambda: resume.check_checkpoint(saved, recipe, rows, inputs.config, changes))
            state = run_on_all("train", lambda: TrainerState.resumed(saved, recipe, feed, inputs.config))
        else:
            state = TrainerState.new(recipe, feed, inputs.config)

        # Build the models, and load the checkpoint into them.
        setup = Setup(recipe, inputs, factory.traits, trains=True)
        setup.feed = feed
        if recipe.rollout.server:
            from plait.training.rl.vllm.server import Server  # other runs needn't import an HTTP client

            may_sample = bool(factory.traits.samples_per_prompt) or is_code_reference(recipe.train.objective)
            setup.server = lock.enter_context(closing(Server(recipe, inputs, may_sample)))
        objective = factory.build(setup)
        if setup.server:
            setup.server.refuse_if_unused()
        engine = objective.engine
        weights = run_on_rank0("train", lambda: digest_weights(setup.other_models))
        weights |= run_on_rank0("train", lambda: digest_processor(inputs.processor.files)) if inputs.has_images else {}
        weights |= digest_columns(rows) if isinstance(rows, Dataset) else {}
        run_on_all("train", lambda: changes.compare(weights, state.digests))
        if saved:
            if state.first_weights != setup.reference_digest:
                raise resume.refusal(folder, "the weights of model.name, which are the reference, have changed")
            engine.load(folder.checkpoint(state.step))
            objective.state = saved["objective"]
        elif engine.optimizer:
            record_peak_rates(engine.optimizer)
        state.digests, state.first_weights = code | weights, setup.reference_digest
        state.best = best_state(recipe, eval_rows, state, saved)

        # Nothing can refuse the run any more, so only now does its folder change.
        recipe, choices = lifecycle.with_engine_choices(recipe, engine)

        def open_folder() -> None:
            origin = RunOrigin.of(recipe.model, state.first_weights is not None, inputs.config, state.rows)
            lifecycle.begin_run(folder, recipe, choices, state, None if is_resumed else lock)
            origin.write(folder)
            keep_named_template(folder, inputs.named_template)
            changes.record()

        run_on_rank0("train", open_folder)
        try:
            with job.on_watchdog_exit(folder.note_failure), reporting_lost_ranks():
                run_on_all("train", lambda: lifecycle.check_shared(folder))
                evaluator = Evaluator(objective, recipe, eval_rows, setup.sample_prompts)
                callbacks = [Outlook(engine, rows, recipe.train.batch_size, evaluator.is_enabled), *callbacks]
                utilization = Utilization(engine, setup.frozen_engines)
                trainer = Trainer(
                    objective,
                    recipe,
                    feed,
                    evaluator,
                    state,
                    setup.step_state,
                    callbacks,
                    stop,
                    utilization,
                    setup.server,
                )
                reason = trainer.run()
                _end(folder, state, reason)
        except BaseException as error:
            if engine.rank == 0:
                folder.note_failure(error)
            raise
        if reason not in (None, CTRL_C, TIME_LIMIT, CALLBACK):
            job.request_restart_unless_signalled(stop.signal_name is not None)
    return folder.path


def _end(folder: RunFolder, state: TrainerState, stop_reason: str | None) -> None:
    """Ends a run that hasn't failed. Its last checkpoint is saved by now, and any `model/` is written."""
    run_on_rank0("train", lambda: lifecycle.end_run(folder, state, stop_reason))


def _read_data(
    factory: ObjectiveFactory, reads_images: bool, resumption: Resumption | None, recipe: Recipe
) -> tuple[Inputs, Dataset | Stream, Dataset | None]:
    inputs = run_on_all("train", lambda: inputs_for(recipe, reads_images=reads_images))
    if isinstance(inputs, StreamedInputs):
        return inputs, *inputs.stream(factory.reading, resumption)
    return inputs, *inputs.rows(*factory.reading)


def _feed_of(rows: Dataset | Stream, recipe: Recipe, done: int) -> Feed:
    if isinstance(rows, Stream):
        return StreamFeed(rows, recipe.train.batch_size, done, str(recipe.output.dir))
    return StoredFeed(rows, recipe.train.batch_size, recipe.data.shuffle, recipe.train.seed)
