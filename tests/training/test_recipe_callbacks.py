"""`train.callbacks` names callbacks in files."""

import pytest

import plait
from plait.errors import Refusal
from tests.support.parity import on_ranks
from tests.support.runs import as_arguments, command, small_run, status_of

HOOKS = """
import torch.distributed as dist
import plait

def note(text):
    with open(__file__ + ".log", "a") as log:
        print(text, dist.get_rank() if dist.is_initialized() else 0, file=log)

class Stop(plait.Callback):
    def on_step(self, run, metrics):
        note("stop")
        run.stop()

class Say(plait.Callback):
    def __init__(self, word):
        self.word = word

    def on_end(self, run, status):
        note(f"{self.word} {status}")

class Typo(plait.Callback):
    def on_step_end(self, run, metrics): ...

class Foreign: ...

def step(metrics):
    note(f"step {metrics['step']}")

def two(run, metrics): ...

def fail(metrics):
    raise ValueError("planted")

bye = Say("bye")
"""


@pytest.fixture
def naming(gpt2_folder, tmp_path):
    (file := tmp_path / "hooks.py").write_bytes(b"\xef\xbb\xbf" + HOOKS.replace("\n", "\r\n").encode())
    settings = small_run(gpt2_folder, tmp_path) | {"output.loggers": []}
    return lambda *names: settings | {"train.callbacks": [f"{file}:{name}" for name in names]}


def notes_in(folder):
    return (folder / "hooks.py.log").read_text().splitlines()


def test_a_class_an_instance_and_a_function_run_and_may_change_on_resuming(naming, tmp_path):
    assert command("train", *as_arguments(naming("step", "Stop", "bye"))).exit_code == 0
    assert notes_in(tmp_path) == ["step 1 0", "stop 0", "bye stopped 0"]
    (tmp_path / "hooks.py").write_text(HOOKS.replace('"bye"', '"later"'))
    plait.train(naming("bye"), [(given := []).append])
    assert (notes_in(tmp_path)[3:], len(given)) == (["later finished 0"], 2)


@pytest.mark.slow
def test_if_every_rank_trains_they_run_on_rank_0(naming, tmp_path):
    on_ranks(2, plait.train, naming("step", "Stop", "bye"))
    assert notes_in(tmp_path) == ["step 1 0", "stop 0", "bye stopped 0"]


def test_an_error_saves_and_ends_the_command(naming, tmp_path):
    result = command("train", *as_arguments(naming("fail")))
    assert (result.exit_code, status_of(tmp_path / "run")["saved_step"]) == (1, 1)
    assert "The callback fail failed at step 1" in result.output


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Stpo", "no callback Stpo. It defines: note, Stop"),
        ("Say", "Make an instance in the file"),
        ("Typo", "on_step_end would never be called"),
        ("Foreign", "must derive from plait.Callback"),
        ("two", r"is called with \(metrics\)"),
    ],
)
def test_a_bad_one_is_refused_before_the_model_is_opened(naming, tmp_path, name, message):
    with pytest.raises(Refusal, match=f"train.callbacks.*{message}"):
        plait.train(naming(name) | {"model.name": str(tmp_path / "missing")})
    assert not (tmp_path / "run").exists()
