"""The loop, its callbacks and its loggers, around a stub objective that needs no language model and no data."""

import errno
import itertools
import pickle
import sys
from contextlib import ExitStack
from unittest import mock
from unittest.mock import Mock

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import plait
from plait.data.feed import StoredFeed
from plait.training.callbacks import user_callbacks
from plait.training.evaluator import Evaluator
from plait.training.monitor.tensorboard_logger import TensorBoardLogger
from plait.training.optim import LRSchedule
from plait.training.recipes import read_recipe
from plait.training.run.folder import RunFolder
from plait.training.run.stopping import StopRequest
from plait.training.state import StepState, TrainerState
from plait.training.trainer import Trainer
from tests.support.parity import adamw, on_ranks
from tests.support.runs import metrics_of


class StubRows:
    sizes = (2,)

    def iter_batches(self, *args, **options):
        return itertools.repeat({"inputs": torch.ones(2, 2)})

    def sequential_batches(self, batch_size):
        return [{"inputs": torch.ones(2, 2)}]

    def sequential_sources(self, batch_size):
        return [torch.zeros(2)]


class StubObjective(plait.Objective):
    def __init__(self):
        self.engine = plait.Engine(torch.nn.Sequential(torch.nn.Linear(2, 1)), optimizer=adamw, device="cpu")
        self.engine.export = self.export

    def export(self, folder, dtype):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text("{}")

    def loss(self, out, rows):
        return plait.Loss(out.square().sum(), len(out))


def train(folder, *callbacks, **settings):
    """Takes 4 steps. Settings are spelt with `__` for the dot. Returns the reason for an early stop."""
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    recipe = read_recipe({"model.name": "stub", "output.dir": folder, "output.loggers": []} | settings)
    state = TrainerState(0, 0, LRSchedule.of(recipe.optimizer, 4), "", {})
    eval_rows = StubRows() if recipe.train.eval_every else None
    with user_callbacks(callbacks) as forwarders, StopRequest.after(None) as stop:
        evaluator = Evaluator(objective := StubObjective(), recipe, eval_rows)
        feed = StoredFeed(StubRows(), 2, False, 0)
        return Trainer(
            objective, recipe, feed, evaluator, state, StepState(), forwarders, stop, Mock(of_step=float)
        ).run()


class Recorder(plait.Callback):
    """Notes each hook, and calls the action that is named for it, such as `step_2`."""

    def __init__(self, **actions):
        self.calls, self.actions = [], actions

    def note(self, hook, run, *details):
        self.calls.append((hook, run.step, *details))
        self.actions.get(f"{hook}_{run.step}", lambda run: None)(run)

    def on_start(self, run):
        self.note("start", run)

    def on_step(self, run, metrics):
        self.note("step", run)

    def on_evaluate(self, run, metrics):
        self.note("evaluate", run, list(metrics))

    def on_save(self, run, checkpoint):
        self.note("save", run, checkpoint.name)

    def on_end(self, run, status):
        self.note("end", run)


def test_the_order_of_steps_evaluations_saves_and_exports(tmp_path):
    assert train(tmp_path, recorder := Recorder(), train__eval_every=3, output__export_every=2) is None
    assert recorder.calls == [
        *[("start", 0), ("step", 1), ("step", 2), ("step", 3), ("evaluate", 3, ["eval_loss"])],
        *[("step", 4), ("evaluate", 4, ["eval_loss"]), ("save", 4, "step-4"), ("end", 4)],
    ]
    cards = sorted(str(card.parent.relative_to(tmp_path)) for card in tmp_path.rglob("README.md"))
    assert cards == ["exports/step-2", "exports/step-4", "model"]


@pytest.mark.parametrize(("every", "saved"), [(3, [4, 3]), ("0.000001s", [4, 3, 2, 1]), ("1h", [4]), ("never", [4])])
def test_saving_by_steps_and_by_the_clock(tmp_path, every, saved):
    train(tmp_path, output__save_every=every, output__keep=9)
    assert RunFolder(tmp_path).saved_steps() == saved


def test_a_skipped_step_does_not_advance_the_schedule(tmp_path):
    train(tmp_path, train__skip_steps=[2], optimizer__lr=1, optimizer__schedule="linear")
    lines = [(line["lr"], line.get("skipped")) for line in metrics_of(tmp_path)]
    assert lines == [(1, None), (None, "train.skip_steps"), (0.75, None), (0.5, None)]


@pytest.mark.parametrize(("moment", "saved"), [("start_0", []), ("step_2", [2])])
def test_a_callback_stops_the_run_which_saves_and_exports_what_it_has(tmp_path, moment, saved):
    assert train(tmp_path, Recorder(**{moment: plait.RunState.stop})) == "a callback"
    assert (RunFolder(tmp_path).saved_steps(), (tmp_path / "model").exists()) == (saved, bool(saved))


@pytest.mark.parametrize(("action", "error"), [(lambda run: 1 / 0, ZeroDivisionError), (sys.exit, SystemExit)])
@pytest.mark.parametrize(("moment", "saved"), [("start_0", []), ("step_2", [2]), ("save_4", [4]), ("end_4", [4])])
def test_a_callbacks_error_is_raised_once_the_run_is_saved(tmp_path, moment, saved, action, error):
    hook, step = moment.split("_")
    with pytest.raises(error, match=f"Recorder.on_{hook} failed at step {step}"):
        train(tmp_path, recorder := Recorder(**{moment: action}))
    assert (RunFolder(tmp_path).saved_steps(), recorder.calls[-1]) == (saved, ("end", int(step)))


def test_the_run_goes_on_without_a_logger_that_fails(tmp_path, monkeypatch, caplog):
    def on_step(self, run, metrics, on_step=TensorBoardLogger.on_step):
        if metrics["step"] >= 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        on_step(self, run, metrics)

    monkeypatch.setattr(TensorBoardLogger, "on_step", on_step)
    assert train(tmp_path, output__loggers=["tensorboard"]) is None
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx([line["loss"] for line in metrics_of(tmp_path)[:2]])
    assert (len(metrics_of(tmp_path)), caplog.text.count("The tensorboard logger has failed")) == (4, 1)


def test_a_healthy_step_pickles_nothing(tmp_path):
    def count_pickles():
        with ExitStack() as stack:
            spies = [
                stack.enter_context(mock.patch.object(module, name, wraps=getattr(module, name)))
                for module, name in ((pickle, "dumps"), (cloudpickle, "dumps"), (dist, "all_gather_object"))
            ]
            counts = []
            train(tmp_path, lambda metrics: counts.append(sum(spy.call_count for spy in spies)))
        return counts

    first, second, third, last = on_ranks(2, count_pickles)
    assert 0 < first == second == third < last  # set-up and the last step's save do pickle
