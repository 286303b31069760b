"""`output.hub`, against a stand-in for the Hub on loopback."""

import json
import logging
import re
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, get_session
from peft import PeftModel
from transformers import AutoModelForCausalLM

import plait
from plait.engine.export.writers import EXTRAS_FILE, TOKENIZER_GLOBS
from plait.models.config import PROCESSOR_FILES
from plait.models.quantization.saved import BASE_QUANTIZATION
from plait.training.monitor.redaction import without_paths
from plait.training.recipes import read_recipe
from tests.support import hub_server
from tests.support.hub_server import READ_TOKEN, SIGNATURE, TOKEN, Failure, Repository
from tests.support.marks import sweep_except
from tests.support.runs import TORCHRUN, as_arguments, command, metrics_of, small_run, started, status_of

NAME = "me/tuned"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """The library has read the environment by now, so its constants are set too."""
    with hub_server.serving() as hub:
        for name, value in (hub.environment | {"HF_TOKEN_PATH": str(tmp_path / "token")}).items():
            monkeypatch.setenv(name, value)
        own = {"ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}
        for name, value in (own | {"HF_TOKEN_PATH": str(tmp_path / "token")}).items():
            monkeypatch.setattr(constants, name, value)
        yield hub


@pytest.fixture
def settings(gpt2_folder, tmp_path):
    return small_run(gpt2_folder, tmp_path) | {"train.steps": 1, "output.loggers": [], "output.hub": NAME}


@pytest.fixture(scope="module")
def trained(gpt2_folder, tmp_path_factory):
    return plait.train(small_run(gpt2_folder, tmp_path_factory.mktemp("hub")) | {"output.loggers": []})


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A finished run that had no `output.hub`. Training it is an error."""
    monkeypatch.setattr("plait.training.api._fit", lambda *_: pytest.fail("It has trained."))
    return shutil.copytree(trained, tmp_path / "finished")


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def uploaded(hub, name=NAME):
    return {file: content for file, content in hub.repositories[name].files.items() if file != ".gitattributes"}


def failing(status, message):
    def fail():
        raise Failure(status, message)

    return fail


def test_a_run_uploads_its_model_in_private_and_again_when_it_has_gone_on(hub, settings):
    def before_the_upload(metrics):
        assert hub.repositories[NAME].private
        assert not uploaded(hub)

    run = plait.train(settings, [before_the_upload])
    first = uploaded(hub)
    assert first == files_in(run / "model")
    assert hub.calls.count("commit") == 1
    plait.train(settings | {"train.steps": 2})
    assert uploaded(hub) == files_in(run / "model") != first


def test_an_adapter_has_no_path_or_secret_and_loads(hub, settings, gpt2_folder, tmp_path):
    run = plait.train(settings | {"model.lora": True})
    for name, content in uploaded(hub).items():
        for private in (TOKEN, str(gpt2_folder.parent), hub.url):
            assert private.encode() not in content, name
        (tmp_path / "copy").mkdir(exist_ok=True)
        (tmp_path / "copy" / name).write_bytes(content)
    PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(gpt2_folder), tmp_path / "copy")
    assert json.loads((run / "model/adapter_config.json").read_text())["base_model_name_or_path"] == str(gpt2_folder)
    assert not any(TOKEN.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())


def test_only_paths_leave_a_config():
    kept = {"id2label": {"0": "/Arts/Music/Jazz"}, "eos_token": "/a/b", "name": "me/base", "sep": "/"}
    private = {"vision": {"_name_or_path": "/home/me/a b"}, "files": ["~/a/b"], "source": "https://me:pw@host/a"}
    assert without_paths(kept | private) == kept | {"vision": {"_name_or_path": None}, "files": [None], "source": None}


@pytest.mark.parametrize(
    ("environment", "repository", "more", "message"),
    [
        ({"HF_TOKEN": ""}, None, {}, "there is no token.*hf auth login"),
        ({"HF_TOKEN": "made-up-old-token"}, None, {}, "401 .*HF_TOKEN"),
        ({"HF_TOKEN": "made-up\x0btoken"}, None, {}, "can't be used"),
        ({"HF_TOKEN": READ_TOKEN}, Repository(), {}, "may only read"),
        ({}, None, {"output.hub": "them/tuned"}, '403 .*namespace "them"'),
        ({}, Repository(), {"output.hub": "them/tuned"}, "403 You have read access"),
        ({}, Repository(private=False), {}, "is public.*output.hub_public=true"),
        ({}, Repository(files={"model.gguf": b""}), {}, "holds a model.*output.hub_replace=true"),
        ({}, None, {"model.name": NAME, "model.lora": True}, "is the base model"),
    ],
)
def test_what_would_fail_is_refused_before_training(
    hub, settings, run, monkeypatch, environment, repository, more, message
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    settings |= more
    hub.repositories = {settings["output.hub"]: repository} if repository else {}
    with pytest.raises(plait.Refusal, match=message) as refusal:
        plait.train(settings)
    assert "made-up" not in str(refusal.value)
    assert not (run.parent / "run").exists()
    assert len(hub.repositories) == bool(repository)


def test_offline_and_idle_settings_are_refused(hub, settings, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(plait.Refusal, match="HF_HUB_OFFLINE is set"):
        plait.train(settings)
    del settings["output.hub"]
    with pytest.raises(plait.Refusal, match="hub_public would have no effect"):
        plait.train(settings | {"output.hub_public": True})
    assert not hub.calls


@pytest.mark.parametrize("name", ["true", "a/b/c", "a b", "a/b.git", "https://hub.invalid/a/b", "hf_" + "a" * 34])
def test_bad_names(name):
    with pytest.raises(plait.Refusal, match="OWNER/NAME"):
        read_recipe({"model.name": "a/b"}, [f"output.hub={name}"])


def test_a_finished_run_uploads_without_training_under_the_users_name(hub, run):
    (run / "model/.env").write_text("private")
    result = command("train", run, "output.hub=tuned", "output.hub_public=true")
    assert result.exit_code == 0, result.output
    (run / "model/.env").unlink()
    assert uploaded(hub) == files_in(run / "model")
    assert not hub.repositories[NAME].private
    assert command("train", run).exit_code == 0
    assert hub.calls.count("commit") == hub.calls.count("put") == 1


def test_a_private_repository_is_never_made_public(hub, run):
    hub.repositories[NAME] = Repository()
    assert "stays private" in command("train", run, f"output.hub={NAME}", "output.hub_public=true").output
    assert hub.repositories[NAME].private
    assert uploaded(hub)


@pytest.mark.parametrize(("when", "route"), [("before", "put"), ("before", "commit"), ("after", "commit")])
def test_a_failed_upload_loses_nothing_and_is_repeated(hub, run, when, route):
    before = files_in(run / "model"), metrics_of(run), status_of(run)
    getattr(hub, when)[route] = failing(400, "Out of room")
    result = command("train", run, f"output.hub={NAME}")
    assert result.exit_code == 1
    assert re.search(f"has failed: .*Out of room.* `plait train {run}` repeats", " ".join(result.output.split()))
    assert SIGNATURE not in result.output
    assert (files_in(run / "model"), metrics_of(run), status_of(run)) == before
    assert bool(uploaded(hub)) == (when == "after")
    getattr(hub, when).clear()
    assert command("train", run).exit_code == 0
    assert uploaded(hub) == before[0]


@pytest.fixture
def retrying_at_once(monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))


@pytest.mark.parametrize("route", sweep_except(["whoami", "info", "put", "commit"], "commit"))
def test_a_silent_hub_fails_the_upload(hub, run, monkeypatch, retrying_at_once, route):
    monkeypatch.setattr("plait.training.run.hub._SECONDS_OF_SILENCE", 0.1)
    hub.before[route] = (answers := threading.Event()).wait
    result = command("train", run, f"output.hub={NAME}")
    answers.set()
    assert result.exit_code == 1 and "timed out" in result.output


def test_the_timeout_outlasts_a_failure_to_connect(hub, run, monkeypatch, retrying_at_once):
    http = sys.modules[type(first := get_session()).__module__.partition(".")[0]]
    send, timeout = first.send, first.timeout

    def refuse_files(request, **options):
        if request.method == "PUT":
            raise http.ConnectError("refused")
        return send(request, **options)

    monkeypatch.setattr(first, "send", refuse_files)
    monkeypatch.setattr("plait.training.run.hub._SECONDS_OF_SILENCE", 0.1)
    answers = threading.Event()
    hub.before["commit"] = lambda: answers.wait(10)
    result = command("train", run, f"output.hub={NAME}")
    answers.set()
    assert result.exit_code == 1 and "timed out" in result.output
    assert get_session() is not first and get_session().timeout == timeout


def test_the_librarys_retries_show_no_signature(hub, run, monkeypatch, retrying_at_once, caplog):
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [caplog.handler])
    hub.before["put"] = failing(503, "Busy")
    assert command("train", run, f"output.hub={NAME}").exit_code == 1
    assert "/storage/" in caplog.text and SIGNATURE not in caplog.text


def test_the_same_command_repeats_the_upload_of_a_run_that_a_callback_has_ended(hub, settings):
    class Ending(plait.Callback):
        def on_step(self, run, metrics):
            run.stop()

    settings["train.steps"], hub.before["commit"] = 3, failing(400, "Out of room")
    with pytest.raises(plait.PlaitError, match="has failed"):
        plait.train(settings, [Ending()])
    hub.before.clear()
    run = plait.train(settings)
    assert uploaded(hub) == files_in(run / "model")
    assert len(metrics_of(run)) == 1
    assert len(metrics_of(plait.train(settings))) == 3


def test_the_best_model_goes_only_if_asked(hub, settings):
    with pytest.raises(plait.Refusal, match=r"Set output\.best"):
        plait.train(settings | {"output.hub_best": True})
    settings |= {"train.steps": 2, "train.eval_every": 1, "data.eval": settings["data.train"]}
    settings |= {"output.best": "eval_loss", "output.best_mode": "max"}
    run = plait.train(settings)
    assert uploaded(hub) == files_in(run / "model")
    plait.train(settings | {"output.hub_best": True})
    assert uploaded(hub) == files_in(run / "best")
    assert uploaded(hub)["model.safetensors"] != files_in(run / "model")["model.safetensors"]
    plait.train(settings)
    assert uploaded(hub) == files_in(run / "model")


def test_a_run_that_is_to_be_resumed_uploads_nothing(hub, settings):
    assert status_of(plait.train(settings | {"train.steps": 3, "train.time_limit": 0.001}))["status"] == "stopped"
    assert not uploaded(hub)


def test_another_model_is_replaced_only_if_asked_and_leaves_nothing_that_loaders_read(hub, run):
    stale = [*PROCESSOR_FILES, *(glob.replace("*", "a") for glob in TOKENIZER_GLOBS), EXTRAS_FILE, BASE_QUANTIZATION]
    stale += ["adapter_config.json", "adapter_model.safetensors", "pytorch_model.bin", "model.safetensors.index.json"]
    kept = dict.fromkeys(["LICENSE", "results.json", "onnx/config.json"], b"mine")
    hub.repositories[NAME] = Repository(files=dict.fromkeys([*stale, "model-00001-of-00002.safetensors"], b"") | kept)
    assert "output.hub_replace=true" in command("train", run, f"output.hub={NAME}").output
    assert "commit" not in hub.calls
    assert command("train", run, "output.hub_replace=true").exit_code == 0
    assert uploaded(hub) == files_in(run / "model") | kept


def test_a_commit_of_others_is_not_overwritten(hub, run):
    def commit_another():
        hub.repositories[NAME].titles.append("Another model")
        hub.repositories[NAME].files["model.safetensors"] = b"theirs"

    hub.before["put"] = commit_another
    assert "412" in command("train", run, f"output.hub={NAME}").output
    assert "output.hub_replace=true" in command("train", run).output
    assert uploaded(hub) == {"model.safetensors": b"theirs"}


@pytest.mark.slow
def test_an_upload_alone_needs_no_torch(hub, run):
    code = "import sys, plait; plait.train(sys.argv[1]); assert 'torch' not in sys.modules"
    (run / "recipe.yaml").write_text((run / "recipe.yaml").read_text().replace("hub: null", f"hub: {NAME}"))
    subprocess.run([sys.executable, "-c", code, run], check=True)
    assert uploaded(hub) == files_in(run / "model")


@pytest.mark.slow
def test_other_ranks_wait_for_longer_than_the_hang_timeout(hub, run, pooled_ranks):
    def on_rank(url):
        from huggingface_hub import constants

        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"ENDPOINT": url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}.items():
                patch.setattr(constants, name, value)
            patch.setattr("plait.distributed.watchdog.HANG_TIMEOUT", 0)  # the least that work on rank 0 gets
            plait.train(read_recipe(run, [f"output.hub={NAME}", "layout.data=2"]).model_dump())

    hub.before["put"] = lambda: time.sleep(6)
    plait.launch(on_rank, 2, hub.url, device="cpu", hang_timeout=4)
    assert hub.calls.count("whoami") == 1
    assert uploaded(hub) == files_in(run / "model")


@pytest.mark.sweep
def test_under_torchrun(hub, settings, tmp_path):
    hub.before["put"] = lambda: time.sleep(30)
    arguments = as_arguments(settings | {"train.hang_timeout": "25s"})
    with started(
        [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "plait", "train", *arguments]
    ) as job:
        assert job.wait(300) == 0, job.stderr.read()
    assert uploaded(hub) == files_in(tmp_path / "run/model")
