"""`train.objective=distill`: on the data and on samples, what it refuses, and what it is planned with."""

import json
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait.kernels import divergence
from plait.training import setup
from plait.training.rl.prompts import prompts_of
from tests.support.models import save_with_tokenizer, tiny, tiny_config
from tests.support.objectives import PROMPTS, run_of, weights_of, write_rows
from tests.support.parity import on_ranks
from tests.support.runs import as_arguments, command, deterministic_metrics, metrics_of
from tests.support.teachers import measure_whole
from tests.training.test_objectives_with_images import folder, run_on_images  # noqa: F401

SAMPLING = {"generate.max_new_tokens": 5}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Its vocabulary is padded less than the student's."""
    path = save_with_tokenizer(tmp_path_factory.mktemp("teacher"))
    tiny(seed=1, n_embd=36, vocab_size=len(AutoTokenizer.from_pretrained(path))).save_pretrained(path)
    return path


@pytest.fixture
def settings(gpt2_folder, teacher, tmp_path):
    return run_of("distill", gpt2_folder, tmp_path) | {"distill.teacher": str(teacher), "model.pretrained": True}


def train_and_watch(settings):
    """The run, and the batch of each of its steps."""
    with mock.patch.object(plait.Engine, "step", autospec=True, side_effect=plait.Engine.step) as step:
        return plait.train(settings), [call.args[1] for call in step.call_args_list]


def test_a_step_on_the_data_has_the_loss_of_the_whole_logits(settings, gpt2_folder, teacher):
    settings |= {"distill.beta": 0.5, "distill.temperature": 2, "distill.cross_entropy_weight": 0.25}
    run, (batch, *_) = train_and_watch(settings | {"data.eval": settings["data.train"], "train.eval_every": 1})
    first, _, last = metrics_of(run)
    models = [AutoModelForCausalLM.from_pretrained(each, dtype=torch.float64) for each in (gpt2_folder, teacher)]
    cross_entropy = models[0](**{key: batch[key] for key in ("input_ids", "attention_mask", "labels")}).loss.item()
    assert first["cross_entropy"] == pytest.approx(cross_entropy, rel=1e-6)
    assert first["kl"] == pytest.approx(measure_whole(*models, batch, 0, 2).loss, rel=1e-9)
    assert first["loss"] == pytest.approx(measure_whole(*models, batch, 0.5, 2).loss + 0.25 * first["cross_entropy"])
    assert last["eval_loss"] < first["eval_loss"] and last["eval_kl"] > 0


def test_on_prompts_alone_the_student_samples_only_what_the_teacher_can_read(settings, gpt2_folder, teacher, tmp_path):
    rows = write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    settings |= SAMPLING | {"distill.on_policy": True, "distill.beta": 1, "data.train": rows, "data.eval": rows}
    run, (batch,) = train_and_watch(settings | {"train.steps": 1, "generate.sequence_bias": [[[300], 50.0]]})
    (line,) = metrics_of(run)
    assert line["completion_length"] == 5 and line["eval_kl"] > 0
    assert batch["input_ids"].max() < 300
    assert len((run / "samples.jsonl").read_text().splitlines()) == 4
    models = [AutoModelForCausalLM.from_pretrained(each, dtype=torch.float64) for each in (gpt2_folder, teacher)]
    right = {
        key: torch.nn.utils.rnn.pad_sequence(
            [row[real] for row, real in zip(batch[key], batch["attention_mask"].bool(), strict=True)],
            True,
            -100 * (key == "labels"),
        )
        for key in ("input_ids", "attention_mask", "labels")
    }
    assert line["loss"] == pytest.approx(measure_whole(*models, right, 1).loss, rel=1e-9)


@pytest.mark.slow
def test_a_share_of_steps_on_samples_is_the_same_on_two_ranks_and_through_a_resume(settings, tmp_path):
    settings |= SAMPLING | {"distill.on_policy": 0.5, "model.lora": True, "train.steps": 4}
    whole = plait.train(settings)
    assert ["completion_length" in line for line in metrics_of(whole)] == [False, True, False, True]
    settings |= {"output.dir": str(tmp_path / "broken")}
    plait.train(settings | {"train.steps": 1})
    broken = on_ranks(2, plait.train, settings | {"layout.zero": 3})
    assert deterministic_metrics(broken) == [pytest.approx(line, abs=1e-9) for line in deterministic_metrics(whole)]
    torch.testing.assert_close(weights_of(broken), weights_of(whole), rtol=0, atol=1e-9)


@pytest.mark.sweep
def test_samples_of_rows_with_images_in_a_pipeline(folder, tmp_path):  # noqa: F811
    more = SAMPLING | {"distill.on_policy": 0.5}
    alone, parallel = (run_on_images("distill", folder, "qwen3_vl", tmp_path / name) | more for name in ("one", "two"))
    runs = plait.train(alone), on_ranks(2, plait.train, parallel | {"layout.pipeline": 2})
    one, two = map(deterministic_metrics, runs)
    assert two == [pytest.approx(line, rel=1e-8, abs=1e-10) for line in one]
    assert one[1]["completion_length"] > 0 and all(line["kl"] > 0 for line in one)


def test_a_prompt_is_what_precedes_the_last_run_of_targets():
    ids = torch.arange(10, 16).repeat(4, 1)
    is_target = torch.tensor([[0, 1, 0, 0, 1, 1], [1, 1, 1, 1, 0, 0], [0] * 6, [0, 1, 0, 0, 0, 0]]).bool()
    ids[3, 4] = 99
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.masked_fill(~is_target, -100)}
    prompts = prompts_of(batch | {"image_inputs": list("abcd")}, None, placeholders=[99])
    assert [row.text for row in prompts["prompts"]] == ["10 11 12 13", "10"]
    assert (prompts["input_ids"].tolist(), prompts["image_inputs"]) == ([[10, 11, 12, 13], [0, 0, 0, 10]], ["a", "b"])


def test_refusals_come_before_any_weights_load(settings, teacher, tmp_path):
    def saved(name, added=(), **changes):
        tokenizer = AutoTokenizer.from_pretrained(teacher)
        tokenizer.add_tokens(list(added))
        tokenizer.save_pretrained(tmp_path / name)
        tiny(**{"vocab_size": 301} | changes).save_pretrained(tmp_path / name)
        return {"distill.teacher": str(tmp_path / name)}

    (tmp_path / "lora/model").mkdir(parents=True)
    (tmp_path / "lora/model/adapter_config.json").write_text("{}")
    swapped = saved("swapped")
    file = tmp_path / "swapped/tokenizer.json"
    stored = json.loads(file.read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(stored))
    for changes, message in [
        ({"distill.teacher": None}, r"distill\.teacher is required"),
        ({"distill.on_policy": 2}, r"Try distill\.on_policy=0\.5"),
        ({"distill.on_policy": True, "distill.cross_entropy_weight": 1}, "trains on none"),
        ({"distill.teacher": str(tmp_path)}, "The teacher can't be opened"),
        ({"distill.teacher": str(tmp_path / "lora")}, "is an adapter.*--merge"),
        (swapped, r"another tokenizer: 'a' has id \d+ there.*policy's family"),
        (saved("added", ["<think>"]), r"'<think>' has id \d+ there, and no id.*tokenizer\.name="),
        (saved("small", vocab_size=100), "a vocabulary of 100 tokens"),
        (saved("short", n_positions=32), r"data\.max_length=32"),
    ]:
        with mock.patch.object(setup, "build_engine") as build, pytest.raises(plait.Refusal, match=message):
            plait.train(settings | changes)
        assert not build.called


def test_a_teacher_with_another_chat_template_is_warned_of(settings, tmp_path, caplog):
    tokenizer = AutoTokenizer.from_pretrained(teacher := save_with_tokenizer(tmp_path / "teacher"))
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"
    tokenizer.save_pretrained(teacher)
    write_rows(tmp_path / "rows.jsonl", [{"instruction": "the cat", "output": "sat"}])
    for more, is_warned in ({}, True), ({"tokenizer.name": str(teacher)}, False):
        caplog.clear()
        with mock.patch.object(setup, "build_engine", side_effect=LookupError), pytest.raises(LookupError):
            plait.train(settings | {"distill.teacher": str(teacher)} | more)
        assert ("another chat template" in caplog.text) == is_warned


@pytest.mark.slow
def test_the_check_finds_a_wrong_gradient_of_the_divergence(settings):
    """It gets so far only if the loss agrees, and names a factor only if the gradient agrees otherwise."""

    def doubled(plan):
        honest = divergence._HeadPair.logits_grad
        divergence._HeadPair.logits_grad = lambda *args: 2 * honest(*args)

    wrong = plait.check(settings, plan=doubled)
    assert "under a teacher the gradient of its" in wrong.first_difference
    assert "is 2 times the reference's" in wrong.first_difference


@pytest.mark.slow
def test_a_resume_notices_another_teacher_and_plait_eval_gives_the_runs_kl(settings, tmp_path):
    teacher = save_with_tokenizer(tmp_path / "teacher", seed=1)
    settings |= {"distill.teacher": str(teacher), "train.steps": 1, "data.eval": settings["data.train"]}
    run = plait.train(settings)
    assert json.loads(command("eval", run, "--json").stdout)["kl"] == pytest.approx(metrics_of(run)[0]["eval_kl"])
    assert "rollout:" not in (run / "model/README.md").read_text()
    save_with_tokenizer(teacher, seed=2)
    with pytest.raises(plait.Refusal, match="teacher have changed"):
        plait.train(settings | {"train.steps": 2})


@pytest.mark.slow
def test_a_plan_counts_the_teacher(tmp_path):
    sizes = {"hidden_size": 3072, "intermediate_size": 8192, "vocab_size": 32000, "dtype": "bfloat16"}
    for name, layers in (("student", 4), ("teacher", 16)):
        tiny_config("llama", **sizes, num_hidden_layers=layers).save_pretrained(tmp_path / name)
    words = {"model.name": str(tmp_path / "student"), "data.max_length": 2048, "layout.data": 2, "layout.zero": 3}
    words |= {"layout.recompute": 0, "layout.micro_batch_tokens": 4096}

    def planned(settings):
        result = command("plan", *as_arguments(settings), "--hardware", "h100", "--json")
        return json.loads(result.stdout)["layouts"][0]

    alone, taught = (
        planned(words),
        planned(words | {"train.objective": "distill", "distill.teacher": f"{tmp_path}/teacher"}),
    )
    blocks, table = 16 * 3072 * (3 * 8192 + 2 * 3072 + 2 * 1024), 32000 * 3072
    shard_and_head = 2 * (blocks + table) / 2 + 2 * table
    assert taught["memory"]["parameters"] - alone["memory"]["parameters"] == pytest.approx(shard_and_head, rel=0.02)
    assert taught["memory"]["host"] == 4 * 2048 * 3072 * 2
    assert 1.5 < taught["step_seconds"] / alone["step_seconds"] < 3
