"""DPO against TRL, and reward models against stock classifiers."""

import json

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import plait
from tests.support.models import save_with_tokenizer, tiny
from tests.support.objectives import PREFERENCES, run_of, weights_of, write_rows
from tests.support.parity import assert_bit_equal
from tests.support.runs import command, metrics_of

pytestmark = pytest.mark.usefixtures("logging_as_it_was")


@pytest.mark.parametrize("loss_type", ["sigmoid", "hinge", "ipo"])
def test_dpo_has_the_loss_and_gradient_of_trl(loss_type, gpt2_folder, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    dpo = {"beta": 0.02, "loss_type": loss_type}
    settings = run_of("dpo", gpt2_folder, tmp_path) | {"dpo": dpo, "train.batch_size": 6, "output.export_every": 2}
    third = metrics_of(run := plait.train(settings))[2]
    policy, reference = (AutoModelForCausalLM.from_pretrained(each) for each in (run / "exports/step-2", gpt2_folder))
    trainer = DPOTrainer(
        policy.float(),
        reference,
        DPOConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to="none", gradient_checkpointing=False, **dpo),
        train_dataset=Dataset.from_list(PREFERENCES),
        processing_class=AutoTokenizer.from_pretrained(gpt2_folder),
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    assert third["loss"] == pytest.approx(loss.item(), rel=1e-5) != metrics_of(run)[0]["loss"]
    norm = torch.nn.utils.get_total_norm([each.grad for each in policy.parameters()])
    assert third["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def test_evaluating_a_dpo_run_holds_it_against_its_first_model(gpt2_folder, tmp_path):
    settings = run_of("dpo", gpt2_folder, tmp_path)
    last = metrics_of(run := plait.train(settings | {"data.eval": settings["data.train"]}))[-1]
    scores = json.loads(command("eval", run, "--json").stdout)
    assert (scores["loss"], scores["accuracy"], scores["rows"]) == (pytest.approx(last["eval_loss"]), 1, 6)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "lora"), [("gpt2", False), ("mistral", False), ("mistral", True)])
def test_a_reward_model_exports_as_a_stock_classifier(family, lora, tmp_path):
    settings = run_of("reward", save_with_tokenizer(tmp_path / "base", family), tmp_path) | {"model.lora": lora}
    last = metrics_of(run := plait.train(settings | {"data.eval": settings["data.train"]}))[-1]
    for name, flags in (("again", []), ("merged", ["--merge"])):
        assert command("export", run, tmp_path / name / "model", *flags).exit_code == 0
    assert_bit_equal(weights_of(tmp_path / "again"), weights_of(run))
    hf_model, report = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "merged/model", output_loading_info=True
    )
    assert not any(report.values())
    models, tokenizer = [hf_model], AutoTokenizer.from_pretrained(run / "model")
    if lora:
        models.append(AutoPeftModelForSequenceClassification.from_pretrained(run / "model", num_labels=1))
    texts = [row["prompt"] + row[side] for row in PREFERENCES for side in ("chosen", "rejected")]
    for model in models:
        chosen, rejected = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2).T
        assert -logsigmoid(chosen - rejected).mean().item() == pytest.approx(last["eval_loss"], rel=1e-4)
    assert last["eval_loss"] < metrics_of(run)[0]["loss"]
    assert json.loads(command("eval", run, "--json").stdout)["loss"] == pytest.approx(last["eval_loss"])

    rewarded = run_of("grpo", tmp_path / "base", tmp_path / "grpo") | {"grpo.reward": str(run / "model")}
    for line in (plait.train(rewarded | {"train.steps": 1}) / "samples.jsonl").read_text().splitlines():
        sample = json.loads(line)
        text = tokenizer(sample["prompt"] + sample["completion"], return_tensors="pt")
        assert sample["reward"] == pytest.approx(hf_model(**text).logits.item(), abs=1e-4)


def test_a_model_without_a_stock_classifier_is_refused():
    with pytest.raises(plait.Refusal, match="no classifier that is BertLMHeadModel"):
        plait.Engine(tiny("bert", is_decoder=True), num_labels=1, device="cpu")


def test_pairs_of_token_ids_are_cut_or_dropped_together(gpt2_folder, tmp_path):
    rows = [{"prompt_ids": [5, 6], "chosen_ids": [7] * length, "rejected_ids": [8]} for length in (2, 9)]
    for overlong, tokens in (("cut", 4 + 3 + 6 + 3), ("drop", 4 + 3)):
        settings = run_of("dpo", gpt2_folder, tmp_path / overlong) | {"data.max_length": 6, "data.overlong": overlong}
        run = plait.train(settings | {"data.train": write_rows(tmp_path / "ids.jsonl", rows), "train.steps": 1})
        assert metrics_of(run)[0]["tokens"] == tokens


def test_sft_on_pairs_names_their_objective(gpt2_folder, tmp_path, caplog):
    plait.train(run_of("dpo", gpt2_folder, tmp_path) | {"train.objective": "sft", "train.steps": 1})
    assert "sft learns the chosen side. To use both, set train.objective=dpo" in caplog.text
