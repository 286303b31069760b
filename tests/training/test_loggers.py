"""What TensorBoard and W&B get, read back from their own files. W&B is only ever offline."""

import errno
import json
import shutil
import socket
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import plait
from plait.training.monitor.tensorboard_logger import TensorBoardLogger
from plait.training.run.folder import RunFolder
from tests.support.runs import as_arguments, as_if_killed, command, metrics_of, small_run, status_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("logging_as_it_was")]


@pytest.fixture
def settings(gpt2_folder, tmp_path):
    return small_run(gpt2_folder, tmp_path) | {"train.steps": 6, "output.save_every": 2, "output.keep": 9}


def board_of(run, **options):
    return EventAccumulator(str(run / "tensorboard"), **options).Reload()


def curve(board, tag="train/loss"):
    return [(event.step, event.value) for event in board.Scalars(tag)]


def recorded(run, metric="loss"):
    lines = [RunFolder(run).read_baseline(), *metrics_of(run)]
    return [(line["step"], pytest.approx(line[metric])) for line in lines if metric in line]


def test_tensorboard_gets_each_step_once_from_several_ranks(settings):
    run = plait.train(settings | {"layout.data": 2, "data.eval": settings["data.train"], "train.eval_every": 4})
    tags = {
        "train/loss": "loss",
        "train/lr": "lr",
        "eval/loss": "eval_loss",
        "performance/peak_memory": "peak_memory",
    }
    for tag, metric in tags.items():
        assert curve(board_of(run), tag) == recorded(run, metric)
    assert len(curve(board_of(run), "performance/tokens_per_second")) == 6
    assert len(list((run / "tensorboard").iterdir())) == 1


@pytest.mark.parametrize("bytes_lost", [7, 1200])
def test_a_resumed_run_has_no_doubled_stale_or_missing_step(settings, tmp_path, bytes_lost):
    run = as_if_killed(plait.train(settings), tmp_path / "killed", 2)
    (file,) = (run / "tensorboard").iterdir()
    file.write_bytes(file.read_bytes()[:-bytes_lost])
    plait.train(settings | {"output.dir": run, "train.steps": 4})
    assert len(metrics_of(run)) == 4
    assert curve(board_of(run, purge_orphaned_data=False)) == curve(board_of(run)) == recorded(run)


def test_a_tensorboard_that_is_running_drops_the_steps_that_were_lost(settings, tmp_path):
    run = as_if_killed(plait.train(settings), tmp_path / "killed", 2)
    assert len(curve(board := board_of(run))) == 6
    plait.train(settings | {"output.dir": run, "train.steps": 4})
    assert curve(board.Reload()) == recorded(run)


def test_a_logger_that_fails_loses_nothing_and_catches_up_later(settings, monkeypatch, caplog):
    def on_step(self, run, metrics, on_step=TensorBoardLogger.on_step):
        if metrics["step"] >= 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        on_step(self, run, metrics)

    with monkeypatch.context() as patch:
        patch.setattr(TensorBoardLogger, "on_step", on_step)
        run = plait.train(settings)
    assert caplog.text.count("The tensorboard logger has failed") == 1
    assert (status_of(run)["status"], len(curve(board_of(run)))) == ("finished", 2)
    assert curve(board_of(plait.train(run))) == recorded(run)

    shutil.rmtree(run / "tensorboard")
    (run / "tensorboard").touch()
    assert len(metrics_of(plait.train(settings | {"train.steps": 7}))) == 7
    assert "FileExistsError" in caplog.text


def test_loggers_can_be_switched_off_and_bad_ones_are_refused(settings, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    for word, message in [("wandb", "pip install 'plait[wandb]'"), ("[mlflow]", "'tensorboard' or 'wandb'")]:
        done = command("train", *as_arguments(settings), f"output.loggers={word}")
        assert (done.exit_code, message in done.stderr, (tmp_path / "run").exists()) == (2, True, False), done.stderr
    assert command("train", *as_arguments(settings), "output.loggers=[]").exit_code == 0
    assert not (tmp_path / "run/tensorboard").exists()


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    import wandb

    with socket.create_server(("127.0.0.1", 0)) as own:  # in place of the cloud's metadata server, which W&B may ask
        monkeypatch.setenv("WANDB__STATS_COREWEAVE_METADATA_BASE_URL", f"http://127.0.0.1:{own.getsockname()[1]}")
        yield wandb
        wandb.teardown()


def wandb_records(file):
    """The file is a LevelDB log: blocks of 32 KiB, in which a record may come in several parts."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, whole = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        length, part = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        whole, place = whole + data[place + 7 : place + 7 + length], place + 7 + length
        if part in (1, 4):
            yield Record.FromString(whole)
            whole = b""
        place += -place % 2**15 if -place % 2**15 < 7 else 0


def wandb_losses(run, name="train/loss"):
    """By the id of the W&B run, in the order in which they were begun."""
    curves = {}
    for file in sorted(run.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        for record in wandb_records(file):
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            if name in row:
                curves.setdefault(file.stem, []).append((row["_step"], row[name]))
    return list(curves.values())


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.sweep)])
def test_wandb_continues_one_run_without_doubled_steps(settings, tmp_path, offline, ranks):
    settings |= {"output.loggers": "wandb", "optimizer.schedule": "constant", "layout.data": ranks, "data.eval": 0.2}
    run = as_if_killed(plait.train(settings), tmp_path / "killed", 2)
    plait.train(settings | {"output.dir": run, "train.steps": 8})
    assert wandb_losses(run) == [recorded(run)]
    assert [step for step, _ in wandb_losses(run, "eval/loss")[0]] == [0, 6, 8]
    assert b"constant" in next(run.glob("wandb/offline-run-*/*.wandb")).read_bytes()


@pytest.mark.sweep
def test_wandb_gets_again_what_never_reached_it(settings, offline, monkeypatch):
    run = plait.train(settings | {"output.loggers": "wandb"})
    # What a resumed run says of itself, if its uploads had ended after step 4.
    monkeypatch.setattr(offline.Run, "resumed", True)
    monkeypatch.setattr(offline.Run, "step", 5)
    plait.train(run)
    assert wandb_losses(run) == [recorded(run) + recorded(run)[4:]]


@pytest.mark.parametrize("steps", [pytest.param(4, marks=pytest.mark.sweep), 8])
def test_wandb_gets_a_new_run_if_it_holds_steps_that_are_no_longer_true(settings, tmp_path, offline, steps):
    settings |= {"output.loggers": ["wandb"]}
    run = as_if_killed(first := plait.train(settings), tmp_path / "killed", 2)
    plait.train(settings | {"output.dir": run, "train.steps": steps})
    assert wandb_losses(run) == [recorded(first), recorded(run)]


@pytest.mark.sweep
def test_wandb_notices_steps_that_changed_in_a_start_without_it(settings, tmp_path, offline):
    run = as_if_killed(first := plait.train(settings | {"output.loggers": "wandb"}), tmp_path / "killed", 2)
    settings |= {"output.dir": run, "train.steps": 8}
    plait.train(settings | {"output.loggers": []})
    plait.train(settings | {"output.loggers": "wandb"})
    assert wandb_losses(run) == [recorded(first), recorded(run)]
