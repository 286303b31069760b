"""`train.sample_prompts`: what is written at each evaluation, and where it is shown."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait.training import setup
from plait.training.inputs import Inputs
from plait.training.monitor.redaction import redact_recipe
from plait.training.objectives.base import Traits
from plait.training.recipes import read_recipe
from plait.training.run.folder import RunFolder
from plait.training.run.resume import continue_recipe
from plait.training.sample_prompts import SamplePrompts
from tests.support.pictures import draw_picture
from tests.support.processors import save_toy
from tests.support.runs import DROPOUT, as_arguments, as_if_killed, assert_same_run, command, small_run
from tests.training.test_loggers import board_of, offline, wandb_records  # noqa: F401
from tests.training.test_report import NASTY, Page, line, report, stored_run

pytestmark = pytest.mark.usefixtures("logging_as_it_was")

PROMPTS = ["the cat", "the cat sat on"]
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "sat"}]


@pytest.fixture
def plain(gpt2_folder, tmp_path):
    return small_run(gpt2_folder, tmp_path) | {"train.steps": 4}


@pytest.fixture
def settings(plain):
    return plain | {"train.sample_prompts": PROMPTS, "train.eval_every": 2, "generate.max_new_tokens": 4}


def samples_of(run):
    return [json.loads(own) for own in (run / "samples.jsonl").read_text().splitlines()]


def stock_completion(folder, text, tokenizer=None):
    tokenizer = tokenizer or AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text, return_tensors="pt").input_ids
    whole = AutoModelForCausalLM.from_pretrained(folder).generate(ids, max_new_tokens=4)
    before, after = (tokenizer.decode(own[0], skip_special_tokens=True) for own in (ids, whole))
    return after.removeprefix(before)


def read(settings, prompts):
    recipe = read_recipe(settings | {"train.sample_prompts": prompts})
    inputs = Inputs(recipe)
    inputs.has_chats = settings.get("tokenizer.chat_template") is not None
    return SamplePrompts.read(recipe, inputs, Traits())


def texts_of(settings, prompts):
    return [prompt.text for prompt in read(settings, prompts).batch["prompts"]]


def test_each_evaluation_has_the_completions_of_stock_generate(settings, gpt2_folder):
    samples = samples_of(run := plait.train(settings))
    assert [(own["step"], own["sample_prompt"], own["prompt"]) for own in samples] == [
        (step, *prompt) for step in (0, 2, 4) for prompt in enumerate(PROMPTS)
    ]
    expected = [stock_completion(folder, text) for folder in (gpt2_folder, run / "model") for text in PROMPTS]
    assert [own["completion"] for own in samples[:2] + samples[4:]] == expected
    assert expected[:2] != expected[2:]
    events = board_of(run, size_guidance={"tensors": 0}).Tensors("samples/1")
    assert [event.step for event in events] == [0, 2, 4]
    assert expected[3] in events[-1].tensor_proto.string_val[0].decode()


def test_sampling_changes_no_number_of_training_and_resumes(plain, settings, tmp_path):
    random = {"model.config": DROPOUT, "output.save_every": 1, "output.keep": 9}
    settings |= random | {"generate.do_sample": True, "generate.num_return_sequences": 2}
    run = plait.train(settings)
    assert_same_run(run, plait.train(plain | random | {"output.dir": tmp_path / "without"}))
    samples = samples_of(run)
    assert len(samples) == 12 and samples[0]["completion"] != samples[1]["completion"]
    for step in (1, 4):  # the last checkpoint was saved before its evaluation
        killed = as_if_killed(run, tmp_path / f"killed-{step}", step)
        assert samples_of(plait.train(killed)) == samples
        assert_same_run(run, killed)


def test_a_resumed_run_may_change_how_it_generates_unless_it_trains_on_that(plain, tmp_path):
    (folder := RunFolder(tmp_path)).checkpoint(1).mkdir(parents=True)

    def resumed(own):
        stored, changed = (read_recipe(plain | own | {"generate.max_new_tokens": most}) for most in (4, 8))
        return continue_recipe(changed, stored, folder).generate.max_new_tokens

    assert resumed({}) == resumed({"train.objective": "dpo"}) == 8
    for own in ({"train.objective": "grpo", "grpo.reward": "r.py:long"}, {"train.objective": "own.py:Own"}):
        with pytest.raises(plait.Refusal, match="max_new_tokens was 4 and is 8"):
            resumed(own)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"tensor": 2, "pipeline": 2}, marks=pytest.mark.slow),
        pytest.param({"data": 2, "context": 2, "zero": 3}, marks=pytest.mark.sweep),
        pytest.param({"tensor": 4, "tensor_mode": "2d"}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_every_layout_has_the_same_samples(settings, tmp_path, pooled_ranks, layout):
    settings |= {"model.lora": True, "train.precision": "fp64", "generate.do_sample": True, "train.steps": 2}
    alone = samples_of(plait.train(settings))
    assert samples_of(plait.train(settings | {"layout": layout, "output.dir": tmp_path / "split"})) == alone


@pytest.mark.parametrize("streams", [False, True])
def test_a_text_is_a_users_message_in_a_run_on_chats(settings, tmp_path, streams):
    settings |= {"data.streaming": streams}
    (tmp_path / "rows.jsonl").write_text((json.dumps({"messages": CHAT}) + "\n") * 4)
    run = plait.train(settings | {"train.sample_prompts": ["the cat", CHAT, {"text": "the cat"}], "train.steps": 2})
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    rendered = tokenizer.apply_chat_template(CHAT[:1], tokenize=False, add_generation_prompt=True)
    samples = samples_of(run)[3:]
    assert [own["prompt"] for own in samples] == ["the cat", rendered, "the cat"]
    expected = [stock_completion(run / "model", text).strip() for text in (rendered, rendered, "the cat")]
    assert [own["completion"].strip() for own in samples] == expected


@pytest.mark.slow
def test_prompts_may_have_images(tmp_path):
    save_toy("qwen3_vl", tmp_path / "model", torch.float64)
    for number in range(2):
        draw_picture(number, (32, 24), tmp_path / f"{number}.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": CHAT, "images": ["0.png"]}) + "\n")
    rows = [{"prompt": "the cat", "image": f"{number}.png"} for number in range(2)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"model.name": tmp_path / "model", "data.train": tmp_path / "rows.jsonl", "train.device": "cpu"}
    settings |= {"train.sample_prompts": [tmp_path / "prompts.jsonl", "the cat"], "generate.max_new_tokens": 4}
    samples = samples_of(run := plait.train(settings | {"output.dir": tmp_path / "run"}))[3:]
    assert [own.get("images") for own in samples] == [["0.png"], ["1.png"], None]
    done = command("generate", run, "--prompt", "the cat", "--image", tmp_path / "1.png", "--json")
    assert json.loads(done.stdout)["text"] == samples[1]["completion"]


@pytest.mark.slow
@pytest.mark.with_report
def test_rollouts_are_told_apart_and_stay_as_they_were(plain, settings, tmp_path):
    (tmp_path / "reward.py").write_text("def size(completions, **_):\n    return [len(own) for own in completions]\n")
    grpo = {"train.objective": "grpo", "grpo.reward": f"{tmp_path}/reward.py:size", "grpo.group_size": 2}
    grpo |= {"generate.max_new_tokens": 4, "train.steps": 2}
    run, without = plait.train(settings | grpo), plait.train(plain | grpo | {"output.dir": tmp_path / "without"})
    assert_same_run(run, without)
    assert [own for own in samples_of(run) if "sample_prompt" not in own] == samples_of(without)
    assert [own["step"] for own in samples_of(run) if "sample_prompt" in own] == [0, 0, 2, 2]
    rollouts = (Page(own / "report.html").text.partition("Samples from training")[2] for own in (run, without))
    assert len({text.partition("Layout")[0] for text in rollouts}) == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("my prompts.txt", "\ufeffthe cat\r\n\r\n the cat sat on \r\n"),
        ("prompts.jsonl", '{"question": "the cat", "answer": "no"}\n{"prompt": "the cat sat on"}'),
        ("prompts.json", '\ufeff[\r\n "the cat",\r\n "the cat sat on"]'),
        ("prompts.csv", "\ufeffPrompt,note\r\nthe cat,a\r\nthe cat sat on,b\r\n,\r\n"),
    ],
)
def test_files_of_prompts(settings, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert texts_of(settings, str(tmp_path / name)) == PROMPTS


def test_what_is_a_prompt(settings, tmp_path, caplog):
    assert texts_of(settings, "the cat in mat.txt") == ["the cat in mat.txt"]
    assert len(texts_of(settings, CHAT)) == 1
    assert texts_of(settings | {"data.columns.prompt": "q"}, [{"q": "the"}, "cat"]) == ["the", "cat"]
    (tmp_path / "many.txt").write_text("the cat\n" * 300)
    assert len(texts_of(settings, tmp_path / "many.txt")) == 256 and "only the first 256" in caplog.text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"train.sample_prompts": "missing.txt"}, "missing.txt, which doesn't exist"),
        ({"train.sample_prompts": ["the cat", ""]}, "'' is no prompt"),
        ({"train.sample_prompts": [{"Question": None}]}, "a text with a colon needs quotes"),
        ({"train.sample_prompts": ["the cat " * 400]}, "entry 1: the prompt has .* which leaves no room"),
        ({"train.sample_prompts": [{"prompt": "the", "image": "cat.png"}]}, "has an image, but the data has none"),
        ({"generate.temprature": 0.5}, "Did you mean temperature"),
    ],
)
def test_what_cannot_be_completed_is_refused_before_weights_load(settings, monkeypatch, changes, words):
    monkeypatch.setattr(setup, "build_engine", None)
    with pytest.raises(plait.Refusal, match=words):
        plait.train(settings | changes)


@pytest.mark.slow
def test_the_plan_counts_the_samples(settings, monkeypatch):
    def plan(changes):
        done = command("plan", *as_arguments(settings | changes), "train.device=null", "--hardware=h100", "--json")
        assert done.exit_code == 0, done.stderr
        return done.stdout

    few, many = plan({}), plan({"train.sample_prompts": ["the cat"] * 200, "generate.max_new_tokens": 40})
    assert "train.sample_prompts: 200 row(s)" in many
    peaks = [json.loads(own)["layouts"][0]["peak_memory"] for own in (few, many)]
    assert peaks[1] > 2 * peaks[0]


def test_a_model_card_has_no_prompts(tmp_path):
    recipe = {"train": {"sample_prompts": ["the cat", CHAT, f"{tmp_path}/prompts.txt"]}}
    assert redact_recipe(recipe) == {"train": {"sample_prompts": ["<hidden>", "<hidden>", "prompts.txt"]}}


def test_the_report_shows_samples_over_time_and_the_best_step(tmp_path):
    lines = [line(step, **{"eval_loss": 1 + abs(step - 7), "eval_loss/a": 2, "mfu": 0.25}) for step in range(1, 21)]
    run = stored_run(tmp_path / "run", lines, train={"sample_prompts": [NASTY]})
    samples = [{"step": step, "sample_prompt": 0, "prompt": NASTY, "completion": f"<b>{step}"} for step in range(21)]
    (run / "samples.jsonl").write_text("".join(json.dumps(own) + "\n" for own in samples) + '{"step": 21, "sample_p')
    (run / "best").mkdir()
    (run / "best/best.json").write_text('{"step": 7, "value": 1.0, "metric": "eval_loss"}')
    RunFolder(run).write_outlook({"trainable": 1000, "parameters": 5000, "steps": 260, "tokens": 26000})
    RunFolder(run).write_status("running", True)
    page, _ = report(run)
    assert "1,000 of 5,000 parameters train, for 260 steps and about 26,000 tokens." in page.text
    assert "The steps that are left take about 0:02:00." in page.text
    shown = " ".join(f"step {step} {'best ' * (step == 7)}<b>{step}" for step in (0, 4, 7, 8, 12, 16, 20))
    assert f"{NASTY.replace(chr(27), ascii(chr(27))[1:-1])} {shown} Layout" in page.text
    assert "step 7 eval_loss 1 " in page.text and "25.0%" in page.text and "best model, step 7" in page.text
    assert {"eval_loss/a", "Model FLOPs utilization, %"} <= set(page.charts)
    assert "img" not in {tag for tag, _ in page.tags}


@pytest.mark.slow
def test_the_dashboards_catch_up_with_the_samples(settings, offline):  # noqa: F811
    run = plait.train(settings)
    shutil.rmtree(run / "tensorboard")
    plait.train(settings | {"output.loggers": ["tensorboard", "wandb"]})
    assert [event.step for event in board_of(run, size_guidance={"tensors": 0}).Tensors("samples/0")] == [0, 2, 4]
    (file,) = run.glob("wandb/offline-run-*/*.wandb")
    rows = [
        {item.key or item.nested_key[0]: item.value_json for item in own.history.item} for own in wandb_records(file)
    ]
    assert [row["_step"] for row in rows if "samples" in row] == ["0", "2", "4"]
    assert sum({"train/accuracy", "performance/mfu"} <= row.keys() for row in rows) == 4
    (table,) = file.parent.glob("files/media/table/samples_4_*")
    expected = [[own[key] for key in ("step", "sample_prompt", "prompt", "completion")] for own in samples_of(run)]
    assert sorted(json.loads(table.read_text())["data"]) == expected
