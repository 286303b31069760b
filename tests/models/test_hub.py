"""Models from a hub, which is a mock here: their commit is pinned, and a failed download says why it failed."""

import errno
import hashlib
import json
import re
import shutil
import sys

import huggingface_hub
import pytest
from transformers import AutoTokenizer, GenerationConfig

import plait
from plait.training.recipes import read_recipe
from tests.support.models import save_with_tokenizer
from tests.support.runs import as_arguments, command, metrics_of, small_run

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

NAME = "some/model"
TEMPLATE = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"


class Hub:
    """Answers in place of the client's transport, so nothing leaves the process."""

    def __init__(self, http):
        self.http, self.commits, self.failures = http, {}, {}

    def push(self, folder):
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.main = hashlib.sha1(repr((str(folder), files)).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def answer(self, request):
        if not (asked := re.fullmatch(rf"/{NAME}/resolve/(\w+)/(.+)", request.url.path)):
            return self.http.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        commit, file = self.main if asked[1] == "main" else asked[1], asked[2]
        match self.failures.get(file) or self.failures.get("*"):
            case "gated":
                return self.http.Response(403, headers={"X-Error-Code": "GatedRepo"})
            case "network":
                raise self.http.ConnectError("Connection reset by peer")
            case "mirror" if file not in self.commits[commit]:
                return self.http.Response(404)
            case "server":
                return self.http.Response(503)
            case "disk" if request.method == "GET":
                raise OSError(errno.ENOSPC, "No space left on device")
        if commit not in self.commits:
            return self.http.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        if (content := self.commits[commit].get(file)) is None:
            return self.http.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        return self.http.Response(200, headers=headers, content=content)


@pytest.fixture
def hub(gpt2_folder, tmp_path, monkeypatch):
    http = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]
    mock = Hub(http)
    monkeypatch.setattr(http.HTTPTransport, "handle_request", lambda _, request: mock.answer(request))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    first = shutil.copytree(gpt2_folder, tmp_path / "first")
    GenerationConfig(eos_token_id=[2, 7]).save_pretrained(first)
    (first / "chat_template.jinja").write_text(TEMPLATE)
    mock.push(first)
    return mock


def assert_has_stops_and_template(folder):
    assert GenerationConfig.from_pretrained(folder).eos_token_id == [2, 7]
    assert AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE


def test_a_run_keeps_to_its_commit_when_the_branch_moves(hub, tmp_path):
    settings = small_run(NAME, tmp_path) | {"model.lora": True, "data.eval": 0.2, "train.steps": 1}
    first, run = hub.main, plait.train(settings)
    assert read_recipe(run).model.revision == first
    assert json.loads((run / "model/adapter_config.json").read_text())["revision"] == first
    plait.train(settings | {"model.revision": "main"})

    hub.push(save_with_tokenizer(tmp_path / "second", seed=1))
    shutil.rmtree(tmp_path / "hub")
    with pytest.raises(plait.Refusal, match=f'model.revision was "{first}"'):
        plait.train(settings | {"model.revision": "main"})
    plait.train(settings | {"train.steps": 2})
    assert command("export", run, tmp_path / "merged", "--merge").exit_code == 0
    merged = as_arguments(settings | {"model.name": str(tmp_path / "merged"), "model.lora": False})
    for words in ([run], merged):
        scores = json.loads(command("eval", *words, "--json").stdout)
        assert scores["loss"] == pytest.approx(metrics_of(run)[-1]["eval_loss"], rel=1e-5)

    onward = {"model.lora": {"adapter": str(run / "model")}, "output.dir": str(tmp_path / "onward")}
    assert read_recipe(plait.train(settings | onward)).model.revision == first


def test_an_engines_adapter_names_the_commit_also_behind_a_mirror(hub, tmp_path):
    hub.failures = {"*": "mirror"}
    plait.Engine(NAME, lora={}, device="cpu").export(tmp_path / "adapter")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == hub.main


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("gated", "is gated.*HF_TOKEN"),
        ("network", "Connection reset"),
        ("server", "503"),
        ("disk", "No space.*HF_HOME"),
    ],
)
def test_a_file_that_cannot_be_fetched_is_refused_with_the_cause(failure, cause, hub, tmp_path):
    for file in ("config.json", "generation_config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"):
        hub.failures = {file: failure}
        with pytest.raises(plait.Refusal, match=f"{file} of {NAME} can't be fetched: .*{cause}"):
            plait.Engine(NAME, device="cpu")
    hub.failures = {}
    engine = plait.Engine(NAME, device="cpu")
    hub.failures = {"*": failure}
    engine.export(tmp_path / "export")
    assert_has_stops_and_template(tmp_path / "export")


def test_offline_the_cache_is_used_and_what_it_lacks_is_named(hub, tmp_path, monkeypatch):
    for file in hub.commits[hub.main].keys() - {"generation_config.json"}:
        huggingface_hub.hf_hub_download(NAME, file)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(plait.Refusal, match=r"generation_config\.json .* isn't in the cache, and HF_HUB_OFFLINE"):
        plait.Engine(NAME, device="cpu")
    shutil.copy(tmp_path / "first/generation_config.json", next(tmp_path.glob("hub/*/snapshots/*")))
    plait.Engine(NAME, device="cpu").export(tmp_path / "export")
    assert_has_stops_and_template(tmp_path / "export")


def test_a_revision_that_does_not_exist_is_named(hub):
    with pytest.raises(plait.Refusal, match="has no revision v2"):
        plait.Engine(NAME, revision="v2", device="cpu")
