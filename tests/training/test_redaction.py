"""Nothing that users share of a run holds a secret, or a folder that loading doesn't need."""

import pytest

import plait
from plait.training.monitor.redaction import HIDDEN, redact_message, redact_recipe
from plait.training.recipes import read_recipe
from tests.support.runs import command, small_run
from tests.training.test_loggers import offline  # noqa: F401
from tests.training.test_report import Page, line, stored_run

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

OBJECTIVE = """
import plait

class Judged(plait.Objective):
    def __init__(self, setup, power, **others):
        self.engine, self.others, self.steps = setup.policy(), others, 0

    def prepare(self, batch):
        self.steps += 1
        if self.steps == 4:
            raise RuntimeError(f"{__file__} was turned away with {self.others}")
        return batch
"""
SECRETS = {"api_key": "opensesame", "judge": "letmein", "code": 73519024, "headers": {"X-Auth": ["swordfish"]}}
PRIVATE = ["opensesame", "letmein", "73519024", "swordfish", "Ann Lee", "takeover"]


@pytest.mark.with_report
@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_run_shares_nothing_private(lora, gpt2_folder, tmp_path, monkeypatch):
    (home := tmp_path / "Ann Lee/takeover").mkdir(parents=True)
    (home / "judged.py").write_text(OBJECTIVE)
    monkeypatch.setattr("sys.argv", [str(home / "train.py"), "objective.api_key=opensesame"])
    settings = small_run(gpt2_folder, home) | {"objective": SECRETS | {"power": 2.5}, "model.lora": lora}
    settings |= {"train.objective": f"{home}/judged.py:Judged", "train.steps": 4, "output.export_every": 3}
    with pytest.raises(Exception, match="turned away"):
        plait.train(settings | {"output.loggers": ["tensorboard", "wandb"]})
    run = home / "run"
    assert "was turned away" in Page(run / "report.html").text
    export, (upload,) = run / "exports/step-3", run.glob("wandb/offline-run-*")
    described = [export / "README.md", run / "report.html", *upload.glob("*.wandb")]
    assert [b"2.5" in file.read_bytes() and b"rows.jsonl" in file.read_bytes() for file in described] == [True] * 3
    for file in (*described, *export.iterdir(), *run.glob("tensorboard/*"), *upload.glob("files/*")):
        needs_base = file.name == "adapter_config.json" or (lora and file.name == "README.md")
        private = PRIVATE if needs_base else [*PRIVATE, str(gpt2_folder.parent)]
        assert [text for text in private if text.encode() in file.read_bytes()] == [], file


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("objective.pin", 1234, HIDDEN),
        ("objective.weights", [0.5, 2], [0.5, 2]),
        ("objective.sources", {"/home/ann": 1}, HIDDEN),
        ("generate.key", "opensesame", HIDDEN),
        ("generate.eos_token_id", [128009], [128009]),
        ("generate.stop_strings", ["/end/"], ["/end/"]),
        ("tokenizer.template_kwargs.system", "You are Ann's.", HIDDEN),
        ("tokenizer.template_kwargs.enable_thinking", False, False),
        ("tokenizer.chat_template", "Ann's {{ messages }}", HIDDEN),
        ("data.train", "s3://ann:pw@bucket/ann/rows.csv?signature=a/b.c", "rows.csv"),
        ("data.train", "https://ann.example.com", HIDDEN),
        ("data.train", "https://example.com/hooks/opensesame", HIDDEN),
        ("data.train", "org/set", "org/set"),
        ("output.dir", "/home/Ann Lee/run", "run"),
    ],
)
def test_what_is_shown_of_a_setting(key, value, shown):
    found = redact_recipe(read_recipe({"model.name": "a/b", "train.objective": "a.py:B", key: value}).model_dump())
    for name in key.split("."):
        found = found[name]
    assert found == shown


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("No such file: '/mnt/ann/notes.txt'", "No such file: 'notes.txt'"),
        ("401 for https://ann:pw@example.com/v1?key=1 twice", f"401 for {HIDDEN} twice"),
        ("Wrong key: sk-proj-abcdefghijklmnopqrst.", f"Wrong key: {HIDDEN}."),
        ("Wrong key: fromtheenvironment", f"Wrong key: {HIDDEN}"),
        ("org/model is no Qwen2ForSequenceClassification: 3/4 of a.0.b end in </s>",) * 2,
    ],
)
def test_what_is_shown_of_a_failure(message, shown, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "fromtheenvironment")
    assert redact_message(message, {}) == shown


def test_a_report_tells_that_hidden_settings_differ_and_names_no_folders(tmp_path):
    own = [{"train": {"objective": "/ann/a.py:B"}, "objective": {"key": key}} for key in ("opensesame", "letmein")]
    runs = [stored_run(tmp_path / f"takeover{place}/{place}/run", [line(1)], **own[place]) for place in range(2)]
    runs.append(stored_run(tmp_path / "unreadable", [], "failed", "swordfish", unknown={"key": "swordfish"}))
    assert command("report", *runs, "--output", tmp_path / "page.html").exit_code == 0
    page = Page(tmp_path / "page.html")
    assert f"Settings that differ 0/run 1/run objective.key {HIDDEN} {HIDDEN} Settings in common" in page.text
    assert [text for text in (*PRIVATE, str(tmp_path)) if text in page.source] == []
