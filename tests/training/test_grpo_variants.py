"""The variants of GRPO against TRL's trainer, and steps that leave rows out against those that don't."""

from statistics import fmean
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait.engine.engine import Engine
from plait.training.recipes import read_recipe
from plait.training.rl import rollout_rows
from tests.support.marks import slow_except, sweep_except
from tests.support.models import save_with_tokenizer
from tests.support.objectives import REWARD, rollouts_in, run_of, weights_of, write_rows
from tests.support.parity import on_ranks
from tests.support.runs import assert_same_run, deterministic_metrics, metrics_of

ENDS, RATE = list(range(2, 300, 5)), 0.1
SEQUENCE = {"importance_sampling_level": "sequence"}
VARIANTS = {
    "dapo": {"epsilon_high": 0.28, "mask_truncated_completions": True},
    "gspo": SEQUENCE | {"loss_type": "grpo", "epsilon": 0.1, "beta": 0.5, "mask_truncated_completions": True},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": False, "epsilon": 0.01, "mask_truncated_completions": True},
    "grpo": {"loss_type": "grpo", "scale_rewards": "batch"},
    "bnpo": {"loss_type": "bnpo"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.05},
}


def with_equal_groups(model, folder, equal="own % 60 == 0", **grpo):
    """The groups of every other prompt have equal rewards."""
    settings = run_of("grpo", model, folder) | {"grpo.beta": 0} | {f"grpo.{key}": own for key, own in grpo.items()}
    (folder / "reward.py").write_text(REWARD.replace("rewards = [", f"rewards = [0.5 if {equal} else "))
    return settings


def assert_close_runs(run, other):
    torch.testing.assert_close(weights_of(run), weights_of(other), rtol=0, atol=1e-9)
    assert deterministic_metrics(run) == [pytest.approx(line, abs=1e-9) for line in deterministic_metrics(other)]


@pytest.mark.parametrize("name", slow_except(VARIANTS, "gspo", "dr_grpo"))
def test_two_updates_are_those_of_trl(name, gpt2_folder, tmp_path, monkeypatch):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    variant = VARIANTS[name] | {"num_iterations": 2}
    # The prompts have one length, since GPT-2 would count TRL's padding among the positions.
    prompts = [{"input_ids": [11, 20 + row, 13], "wanted": 30 * row} for row in range(4)]
    settings = with_equal_groups(gpt2_folder, tmp_path, **variant) | {"train.steps": 1, "train.clip": 0}
    settings |= {"optimizer": {"name": "sgd", "lr": RATE, "eps": 1e-8}, "data.shuffle": False}
    run = plait.train(settings | {"data.train": write_rows(tmp_path / "rows.jsonl", prompts)})
    (line,), (rows,) = metrics_of(run), rollouts_in(tmp_path)

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    model = AutoModelForCausalLM.from_pretrained(gpt2_folder, dtype=torch.float32)
    sampled = {"prompt_ids": [row["input_ids"] for row in prompts for _ in range(3)], "logprobs": None}
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    options |= {"max_steps": 2, "logging_steps": 1, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    options |= {"num_generations": 3, "per_device_train_batch_size": 12, "max_completion_length": 6}
    trainer = GRPOTrainer(
        model,
        lambda **others: [score for *_, score in rows],
        GRPOConfig(tmp_path / "trl", disable_dropout=True, save_strategy="no", **options | variant),
        train_dataset=Dataset.from_list([{"prompt": "the"}] * 4),
        processing_class=AutoTokenizer.from_pretrained(gpt2_folder, pad_token="<pad>"),
        optimizers=(torch.optim.SGD(model.parameters(), RATE), None),
        rollout_func=lambda *_: sampled | {"completion_ids": [new for _, new, _ in rows]},
    )
    trainer.eos_token_ids = ENDS
    trainer.train()
    logs = trainer.state.log_history[:2]
    for key in ("loss", "grad_norm"):
        assert line[key] == pytest.approx(fmean(log[key] for log in logs), rel=1e-4, abs=1e-6)
    for key, parameter in model.named_parameters():
        torch.testing.assert_close(weights_of(run)[key].float(), parameter, rtol=0, atol=2e-6)
    assert line["no_signal_share"] == 0.5
    assert line["truncated_share"] == fmean(new[-1] not in ENDS for _, new, _ in rows)
    assert 0 < line["truncated_share"] < 1 and 0 < line["clip_share"] < 1


def rows_in(calls):
    return [len(call.args[1]["input_ids"]) for call in calls.call_args_list]


@pytest.mark.parametrize("equal", ["own % 60 == 0", "len(prompts) == 6"], ids=["some groups", "a whole step"])
def test_groups_without_signal_get_no_backward_pass_and_nothing_else_changes(equal, gpt2_folder, tmp_path):
    short, whole = (with_equal_groups(gpt2_folder, tmp_path / name, equal, loss_type="grpo") for name in "ab")
    with mock.patch.object(Engine, "step", autospec=True, side_effect=Engine.step) as step:
        short = plait.train(short)
    with mock.patch.object(rollout_rows, "_MIN_IDLE_SHARE", 2):
        assert_close_runs(short, plait.train(whole))
    shares = [line["no_signal_share"] for line in metrics_of(short)]
    assert rows_in(step) == [max(1, round(rows * (1 - share))) for rows, share in zip((12, 6, 12), shares, strict=True)]
    assert max(shares) >= 0.5


def test_a_row_with_images_stays_so_that_the_projector_gets_its_zero_gradient():
    rollout = {"advantages": torch.tensor([[1.0], [0], [0], [0]]), "attention_mask": torch.ones(4, 2)}
    idle = rollout_rows.idle_rows(rollout | {"image_inputs": [None, None, "a", "a"]})
    assert idle.tolist() == [False, True, False, True]


@pytest.mark.slow
def test_a_mixture_trains_on_all_rows_since_its_routers_learn_from_them(tmp_path):
    mixture = save_with_tokenizer(tmp_path / "mixture", "mixtral", num_hidden_layers=2, max_position_embeddings=256)
    with mock.patch.object(Engine, "step", autospec=True, side_effect=Engine.step) as step:
        plait.train(with_equal_groups(mixture, tmp_path, "True") | {"train.steps": 1})
    assert rows_in(step) == [12]


def test_dynamic_sampling_fills_the_batch_with_other_prompts_and_resumes(gpt2_folder, tmp_path):
    whole, halves = (with_equal_groups(gpt2_folder, tmp_path / name, dynamic_sampling=True) for name in "ab")
    with mock.patch.object(Engine, "step", autospec=True, side_effect=Engine.step) as step:
        run = plait.train(whole)
    assert rows_in(step) == [12, 6, 12]
    first, drawn = step.call_args_list[0].args[1], []
    for rows in rollouts_in(tmp_path / "a"):
        drawn += rows
        if len(kept := [row for row in drawn if row[0].count("sat") % 2]) >= 12:
            break
    new = [ids[mask].tolist() for ids, mask in zip(first["labels"], first["labels"] >= 0, strict=True)]
    assert list(zip(new, first["rewards"].tolist(), strict=True)) == [(ids, score) for _, ids, score in kept[:12]]
    line = metrics_of(run)[0]
    assert line["reward"] == pytest.approx(fmean(score for *_, score in drawn))
    assert line["no_signal_share"] == pytest.approx(1 - len(kept) / len(drawn)) and len(drawn) > 12
    plait.train(halves | {"train.steps": 1})
    assert_same_run(plait.train(halves), run)


@pytest.mark.parametrize("ranks", sweep_except([1, 2], 1))
def test_a_step_with_no_row_left_is_skipped(ranks, gpt2_folder, tmp_path):
    grpo = {"dynamic_sampling": True, "max_sampling_rounds": 1, "beta": 0.1, "num_iterations": 2}
    settings = with_equal_groups(gpt2_folder, tmp_path, "len(prompts) == 6", **grpo, scale_rewards="batch")
    lines = metrics_of(on_ranks(ranks, plait.train, settings | {"layout.data": ranks, "layout.zero": 3}))
    assert [(line.get("skipped"), line["no_signal_share"]) for line in lines] == [(None, 0), ("empty", 1), (None, 0)]


LAYOUTS = {
    "data": {"data": 2, "zero": 3, "micro_batch_tokens": 16},
    "context": {"context": 2},
    "tensor and pipeline": {"tensor": 2, "pipeline": 2, "micro_batch_tokens": 16},
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(
            name, layout, marks=pytest.mark.slow if (name, layout) == ("dr_grpo", "data") else pytest.mark.sweep
        )
        for name in ("gspo", "dr_grpo", "cispo")
        for layout in LAYOUTS
    ],
)
def test_a_variant_is_the_same_on_every_layout(name, layout, gpt2_folder, tmp_path):
    grpo = VARIANTS[name] | {"num_iterations": 2, "dynamic_sampling": name == "gspo"}
    alone, parallel = (with_equal_groups(gpt2_folder, tmp_path / own, **grpo) | {"train.steps": 2} for own in "ab")
    more = {"data.eval": alone["data.train"], "model.lora": name == "cispo"}
    ranks = plait.Layout(**LAYOUTS[layout]).ranks
    parallel = on_ranks(ranks, plait.train, parallel | more | {"layout": LAYOUTS[layout]})
    assert_close_runs(parallel, plait.train(alone | more))
    assert metrics_of(parallel)[0]["grad_norm"] > 1e-3


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("num_generations", "grpo.group_size"),
        ("max_completion_length", "generate.max_new_tokens"),
        ("reward_weights", "weight: 0.5"),
        ("steps_per_generation", "grpo.num_iterations"),
        ("filter_groups", "grpo.dynamic_sampling"),
    ],
)
def test_the_names_of_other_trainers_lead_to_plaits(key, advice):
    with pytest.raises(plait.Refusal, match=advice):
        read_recipe({"model.name": "org/model", f"grpo.{key}": 2})


def test_rounds_without_dynamic_sampling_are_refused(gpt2_folder, tmp_path):
    with pytest.raises(plait.Refusal, match="max_sampling_rounds would have no effect"):
        plait.train(with_equal_groups(gpt2_folder, tmp_path, max_sampling_rounds=2))
