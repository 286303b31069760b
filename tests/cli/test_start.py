"""What a start costs, as counted budgets: modules imported, models built, bytes hashed and objects collected."""

import json
import signal
import subprocess
import sys
from collections import Counter
from cProfile import Profile
from pathlib import Path
from pstats import Stats
from unittest.mock import Mock

import pytest
from transformers import GenerationConfig

import plait
from plait.cli import app
from plait.models import files
from plait.training.recipes import read_recipe
from plait.training.typos import refuse_typos
from tests.models.test_hub import NAME, assert_has_stops_and_template, hub  # noqa: F401
from tests.support.runs import PLAIT, as_arguments, small_run

COMMANDS = ("train", "plan", "check", "preview", "eval")
MISTAKES = {
    "train.stpes=3": "Did you mean train.steps",
    "layout.zero=7": "layout.zero is",
    "generate.temprature=0.5": "Did you mean generate.temperature",
    "generate.topk=5": "Did you mean generate.top_k",
    "generate.top_p=high": "generate.top_p takes a number",
    "model.name=./absent": "there is no such folder",
}

ANSWERS = """
import json, sys
before = set(sys.modules)
from plait.cli.app import app
from plait.distributed import fork_server
from typer.testing import CliRunner

def stop():
    sys.exit("the fork server starts")

fork_server.start = stop
for words in json.load(sys.stdin):
    done = CliRunner().invoke(app, words)
    print(json.dumps([done.exit_code, done.output, sorted(set(sys.modules) - before)]))
"""

AT_FIRST_STEP = """
import gc, json, os, sys
import plait

class Report(plait.Callback):
    def on_step(self, run, metrics):
        print(json.dumps([sorted(sys.modules), len(gc.get_objects()), gc.isenabled()]), flush=True)
        os._exit(0)
"""


def packages(modules):
    return {name.partition(".")[0] for name in modules}


def test_help_and_mistakes_are_answered_and_the_fork_server_starts_without_torch(gpt2_folder, tmp_path):
    settings = as_arguments(small_run(gpt2_folder, tmp_path))
    helps = [["--help"], *([command, "--help"] for command in COMMANDS)]
    mistakes = [([command, *settings, word], text) for command in COMMANDS for word, text in MISTAKES.items()]
    mistakes.append((["train", *settings, "model.plan=absent.py:edit"], "there is no file"))
    calls = [*helps, *(words for words, _ in mistakes), ["train", *settings, "layout.data=2"]]
    done = subprocess.run([sys.executable, "-c", ANSWERS], input=json.dumps(calls), capture_output=True, text=True)
    *answers, (_, last_output, modules) = map(json.loads, done.stdout.splitlines())

    for code, output, so_far in answers[: len(helps)]:
        assert code == 0 and "Usage" in output
        # The command imports these twice, since it executes itself again.
        assert len(so_far) < 300 and not packages(so_far) & {"huggingface_hub", "yaml"}
    for (code, output, _), (words, text) in zip(answers[len(helps) :], mistakes, strict=True):
        assert code == 2 and text in output, words
    assert "the fork server starts" in last_output
    assert len(modules) < 750 and not packages(modules) & {"torch", "transformers", "numpy", "pyarrow"}


def test_no_real_option_of_generate_is_taken_for_a_mistake(tmp_path):
    options = {key: None for key in vars(GenerationConfig()) if key != "return_dict_in_generate"}
    refuse_typos(read_recipe({"model.name": NAME, "generate": options}), runs_all_code=True)
    with pytest.raises(plait.Refusal, match=r"Did you mean generate\.max_new_tokens"):
        refuse_typos(read_recipe({"model.name": NAME, "generate.max_new_token": 3}), runs_all_code=True)


def test_a_rank_of_a_check_needs_no_copy_of_the_model(monkeypatch):
    monkeypatch.setattr(app, "_is_a_rank", lambda: True)
    assert app._read_recipe(["model.name=/only/on/the/first/machine"]).model.name.endswith("machine")


INTERRUPTED_IMPORT = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: event == "import" and args[0].startswith("torch") and signal.raise_signal(2))
import plait.training.preload
"""


def test_ctrl_c_ends_a_loading_fork_server_without_a_traceback():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_IMPORT], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


def calls_in(profile):
    return Counter({(Path(file).name, name): stats[1] for (file, _, name), stats in Stats(profile).stats.items()})


def test_a_warm_start_from_the_hub_opens_little_and_probes_nothing(hub, tmp_path):  # noqa: F811
    class AtStart(plait.Callback):
        def on_start(self, run):
            profile.disable()

    settings = small_run(NAME, tmp_path) | {"model.lora": True, "train.steps": 1}
    with Profile() as profile:
        plait.train(settings, [AtStart()])
    assert calls_in(profile)["tokenization_auto.py", "from_pretrained"] == 1

    with Profile() as profile:
        run = plait.train(settings | {"output.dir": str(tmp_path / "second")}, [AtStart()])
    calls = calls_in(profile)
    assert calls["probe.py", "cached_probe"] == 1
    assert calls["probe.py", "probe"] == calls["peak_flops.py", "matmul_rate"] == 0
    assert calls["test_hub.py", "answer"] == 1  # which commit the branch has
    assert calls["ref.py", "build_on_meta"] == 2  # one for the data's checks, and the engine's
    assert calls["model.py", "make_tiny_model"] == 1
    assert calls["ref.py", "digest"] == 2
    assert_has_stops_and_template(run / "model")


def test_a_digest_hashes_four_megabytes_of_a_gigabyte(tmp_path, monkeypatch):
    with (file := tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(2**30)
    monkeypatch.setattr(files, "hashlib", hashes := Mock())
    files.weights_digest([file])
    assert sum(len(call.args[0]) for call in hashes.sha256().update.call_args_list) == 2**22


@pytest.mark.slow
def test_the_first_step_with_lora_imports_little_and_leaves_the_collector_little(gpt2_folder, tmp_path):
    (report := tmp_path / "report.py").write_text(AT_FIRST_STEP)
    settings = small_run(gpt2_folder, tmp_path) | {
        "model.lora": True,
        "train.callbacks": f"{report}:Report",
    }
    done = subprocess.run([*PLAIT, "train", *as_arguments(settings)], capture_output=True, text=True)
    assert done.stdout, done.stderr
    modules, collected, is_collecting = json.loads(done.stdout)
    assert not packages(modules) & {"bitsandbytes", "datasets", "matplotlib", "networkx", "pandas", "pyarrow", "wandb"}
    assert not {"torch._inductor.lowering", "transformers.trainer"} & set(modules)
    assert len(modules) < 4000
    assert is_collecting and collected < 100_000  # the objects of the imports are frozen
