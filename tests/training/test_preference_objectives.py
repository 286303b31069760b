"""KTO, ORPO and SimPO: against TRL, on every layout, and with what composes with them."""

import json
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait.data.images.rows import IMAGE_INPUTS
from plait.tools.dry_run import DryRun
from plait.training import setup
from plait.training.objectives.kto import KTOSettings, balance_advice, mismatched
from plait.training.objectives.registry import ObjectiveFactory
from plait.training.recipes import read_recipe
from tests.support.marks import sweep_only
from tests.support.models import save_with_tokenizer
from tests.support.objectives import PREFERENCES, run_of, weights_of, write_rows
from tests.support.parity import assert_bit_equal, on_ranks
from tests.support.pictures import draw_picture
from tests.support.preferences import LABELLED, settings_of
from tests.support.processors import save_toy
from tests.support.runs import as_arguments, command, deterministic_metrics, metrics_of

OBJECTIVES = ["kto", "orpo", "simpo"]


def trl_trainer(name, options, policy, model_folder, rows, folder):
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    options = options | {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    tokenizer = AutoTokenizer.from_pretrained(model_folder, bos_token=None)  # or two of them would add one
    tokenizer.pad_token = tokenizer.eos_token
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    if name == "kto":
        config = KTOConfig(folder, per_device_eval_batch_size=12, per_device_train_batch_size=12, **options)
        reference = AutoModelForCausalLM.from_pretrained(model_folder)
        trainer = KTOTrainer(policy, reference, config, eval_dataset=data["train_dataset"], **data)
        return trainer, trainer.eval_dataset  # which isn't shuffled
    config, kind = (ORPOConfig, ORPOTrainer) if name == "orpo" else (CPOConfig, CPOTrainer)
    trainer = kind(policy, args=config(folder, max_length=128, remove_unused_columns=False, **options), **data)
    return trainer, trainer.train_dataset


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("kto", {"desirable_weight": 1.5, "undesirable_weight": 0.7}, LABELLED),
        ("orpo", {}, PREFERENCES),
        ("dpo", {"loss_type": "simpo", "cpo_alpha": 0.3}, PREFERENCES),
        ("kto", {"beta": 0.05}, PREFERENCES),
        ("kto", {"loss_type": "apo_zero_unpaired"}, LABELLED),
        pytest.param(
            "dpo",
            {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2.0, "simpo_gamma": 1.2},
            PREFERENCES,
            marks=pytest.mark.sweep,
        ),
    ],
    ids=["kto", "orpo", "cpo-simpo", "kto-pairs", "apo", "simpo"],
)
def test_the_loss_and_gradient_are_those_of_trl(name, options, rows, gpt2_folder, tmp_path):
    """The second step is compared, whose policy isn't its reference. Plain SGD shows its gradient."""
    settings = run_of(name, gpt2_folder, tmp_path) | {name: options, "train.batch_size": 12, "train.steps": 2}
    settings |= {"optimizer.name": "sgd", "optimizer.eps": None, "optimizer.lr": 0.1, "optimizer.momentum": 0}
    settings |= {"optimizer.weight_decay": 0, "optimizer.warmup": 0, "train.clip": 0, "data.shuffle": False}
    settings |= {"output.export_every": 1, "layout.micro_batch_tokens": 32}
    write_rows(tmp_path / "rows.jsonl", rows)
    second = metrics_of(run := plait.train(settings))[1]
    before, after = (AutoModelForCausalLM.from_pretrained(run / each) for each in ("exports/step-1", "model"))
    gradients = {key: (own - after.get_parameter(key)).detach().float() / 0.1 for key, own in before.named_parameters()}

    trainer, data = trl_trainer(name, options, before.float(), gpt2_folder, rows, tmp_path / "trl")
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(data)))
    loss.backward()
    assert second["loss"] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(gradients, {key: own.grad for key, own in before.named_parameters()})
    assert second["grad_norm"] > 1e-2
    logged = (trainer._metrics if name == "kto" else trainer._stored_metrics)["train"]
    names = {"chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected"}
    for own in second.keys() & {*names, "kl", "nll_loss", "log_odds_chosen"}:
        assert second[own] == pytest.approx(logged[names.get(own, own)][-1], abs=1e-4), own
    assert rows is not LABELLED or second.get("kl", 1) > 0.1


ALL_AXES = {"data": 2, "tensor": 2, "pipeline": 2, "zero": 3, "micro_batch_tokens": 32}


@pytest.mark.parametrize(
    ("names", "layout", "lora"),
    [
        pytest.param(["kto"], {"data": 2, "micro_batch_tokens": 16}, True, marks=pytest.mark.slow),
        pytest.param(OBJECTIVES, ALL_AXES, False, marks=pytest.mark.sweep),
        pytest.param(OBJECTIVES, {"context": 2, "zero": 3}, True, marks=pytest.mark.sweep),
    ],
    ids=["data", "all-axes", "context"],
)
def test_every_layout_gives_the_same_run(names, layout, lora, gpt2_folder, tmp_path):
    def recipes(place):
        own = (settings_of(name, gpt2_folder, tmp_path / f"{place}-{name}") for name in names)
        return [each | {"model.lora": lora, "data.eval": each["data.train"]} for each in own]

    spread = [each | {"layout": layout} for each in recipes("parallel")]
    runs = on_ranks(plait.Layout(**layout).ranks, lambda: list(map(plait.train, spread)))
    for parallel, alone in zip(runs, map(plait.train, recipes("alone")), strict=True):
        torch.testing.assert_close(weights_of(parallel), weights_of(alone), rtol=0, atol=1e-9)
        expected = deterministic_metrics(alone)
        assert deterministic_metrics(parallel) == [pytest.approx(line, abs=1e-9) for line in expected]
        assert any(line.get("kl", 1) > 0 for line in expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kto", *sweep_only(["orpo", "simpo"])])
def test_a_resumed_run_is_the_same_and_evaluates_as_it_has(name, gpt2_folder, tmp_path):
    whole, broken = (settings_of(name, gpt2_folder, tmp_path / each) for each in "ab")
    whole = plait.train(whole | {"data.eval": whole["data.train"]})
    plait.train(broken | {"train.steps": 1})
    broken = plait.train(broken | {"data.eval": broken["data.train"]})
    assert deterministic_metrics(broken) == deterministic_metrics(whole)
    assert_bit_equal(weights_of(broken), weights_of(whole))
    scores, last = json.loads(command("eval", whole, "--json").stdout), metrics_of(whole)[-1]
    assert scores == pytest.approx({key[5:]: last[key] for key in last if key.startswith("eval_")} | {"rows": 6})


def test_a_last_batch_of_one_row_keeps_the_kl_estimate_before_it_through_a_resume(gpt2_folder, tmp_path):
    settings = settings_of("kto", gpt2_folder, tmp_path) | {"train.batch_size": 2, "data.shuffle": False}
    rows = write_rows(tmp_path / "rows.jsonl", [LABELLED[1]] * 2 + [LABELLED[2]] * 2 + [LABELLED[4]])
    plait.train(settings | {"train.steps": 2, "data.eval": rows})
    _, second, last = metrics_of(plait.train(settings))
    assert last["kl"] == second["kl"] > 0


def test_an_evaluation_averages_each_reward_over_its_label(gpt2_folder, tmp_path):
    """The first batch of 64 has only desirable rows, and the second only undesirable ones."""
    settings = settings_of("kto", gpt2_folder, tmp_path) | {"train.steps": 2, "data.shuffle": False}
    write_rows(tmp_path / "rows.jsonl", LABELLED[:2])
    held_out = write_rows(tmp_path / "eval.jsonl", [LABELLED[1]] * 64 + [LABELLED[0]] * 2)
    plait.train(settings | {"train.steps": 1, "data.eval": held_out})
    first, second = metrics_of(plait.train(settings))
    for name in ("chosen_reward", "rejected_reward", "margin"):
        assert first[f"eval_{name}"] == pytest.approx(second[name]) != 0


@pytest.mark.parametrize(
    ("words", "passes"),
    [
        ({"train.objective": "kto"}, 3),
        ({"train.objective": "kto", "kto.loss_type": "apo_zero_unpaired"}, 1),
        ({"train.objective": "orpo"}, 0),
        ({"dpo.loss_type": "simpo"}, 0),
    ],
    ids=str,
)
def test_the_estimate_has_a_reference_only_where_one_scores(words, passes, gpt2_folder, tmp_path):
    factory = ObjectiveFactory(recipe := read_recipe(run_of("dpo", gpt2_folder, tmp_path) | words))
    assert (factory.traits.scoring_passes, DryRun(recipe, factory).workload.has_reference) == (passes, passes > 0)


@pytest.mark.sweep
def test_the_plan_takes_longer_for_each_pass(gpt2_folder, tmp_path):
    def seconds(words):
        arguments = as_arguments(run_of("dpo", gpt2_folder, tmp_path) | words)
        return json.loads(command("plan", *arguments, "--ranks", 1, "--json").stdout)["layouts"][0]["step_seconds"]

    assert seconds({"dpo.loss_type": "simpo"}) < seconds({})
    kto = {"train.objective": "kto"}
    assert seconds(kto | {"kto.loss_type": "apo_zero_unpaired"}) < seconds(kto)


@pytest.mark.parametrize("name", ["simpo", "orpo"])
def test_no_reference_is_built_and_a_cut_completion_does_no_harm(name, gpt2_folder, tmp_path):
    settings = settings_of(name, gpt2_folder, tmp_path) | {"data.max_length": 6, "train.batch_size": 6}
    with mock.patch.object(setup, "build_engine", wraps=setup.build_engine) as build:
        (line,) = metrics_of(plait.train(settings | {"train.steps": 1}))
    assert build.call_count == 1
    assert 0 < line["grad_norm"] < 100


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ({"train.objective": "kto", "train.batch_size": 1}, "too small. Set it to 2 or more"),
        ({"dpo.simpo_gamma": 1}, "dpo.simpo_gamma would have no effect.*Set dpo.loss_type=simpo"),
    ],
)
def test_refusals(words, message, gpt2_folder, tmp_path):
    with pytest.raises(plait.Refusal, match=message):
        plait.train(run_of("dpo", gpt2_folder, tmp_path) | words)


def test_a_mismatched_row_keeps_its_prompt_and_images_and_is_cut():
    ids = torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8], [9, 9, 0, 0]])
    labels = torch.tensor([[-100, 2, 3, 4], [-100, -100, -100, 8], [-100] * 4])
    batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels, IMAGE_INPUTS: ["a", None, "c"]}
    rows = mismatched(batch, max_length=5)
    assert rows["input_ids"].tolist() == [[1, 0, 0, 0, 0], [5, 6, 7, 2, 3], [9, 9, 8, 0, 0]]
    assert rows["labels"].clamp(min=0).tolist() == [[0] * 5, [0, 0, 0, 2, 3], [0, 0, 8, 0, 0]]
    assert (rows["attention_mask"].sum(1).tolist(), rows[IMAGE_INPUTS]) == ([1, 5, 3], ["a", None, "c"])


@pytest.mark.parametrize(
    ("counts", "weights", "advice"),
    [
        ((50, 50), {}, None),
        ((10, 90), {"desirable_weight": 10}, None),
        ((10, 90), {}, "desirable_weight between 9 and 11.97, or kto.undesirable_weight between 0.08 and 0.11"),
        ((50, 50), {"undesirable_weight": 5}, "desirable_weight between 5 and 6.65"),
        ((0, 9), {}, "is undesirable, but KTO needs both. Check the labels, and keep optimizer.lr low"),
    ],
)
def test_the_advice_on_weights(counts, weights, advice):
    given = balance_advice(*counts, KTOSettings(**weights))
    assert advice in given if advice else given is None


def test_rows_of_one_label_train_with_a_warning(gpt2_folder, tmp_path, caplog):
    settings = settings_of("kto", gpt2_folder, tmp_path) | {"train.steps": 1}
    write_rows(tmp_path / "rows.jsonl", LABELLED[1:3])
    (line,) = metrics_of(plait.train(settings))
    assert "Every row of data.train is desirable" in caplog.text
    assert (line["loss"], line["chosen_reward"], "rejected_reward" in line) == (0.5, 0, False)


@pytest.mark.parametrize("name", ["kto", *sweep_only(["orpo", "simpo"])])
def test_a_mixture_adds_its_balancing_loss(name, tmp_path):
    """With 2 experts for each token it is at least about 2, and at most 3 with 3 experts."""
    sizes = {"num_hidden_layers": 1, "num_local_experts": 3, "max_position_embeddings": 256}
    mixture = save_with_tokenizer(tmp_path / "mixture", "mixtral", **sizes)

    def loss(coefficient):
        config = {"output_router_logits": True, "router_aux_loss_coef": coefficient}
        settings = settings_of(name, mixture, tmp_path / str(coefficient)) | {"model.config": config}
        return metrics_of(plait.train(settings | {"train.steps": 1}))[0]["loss"]

    assert 19 < loss(10.0) - loss(0.0) < 30


@pytest.mark.parametrize("name", [pytest.param("kto", marks=pytest.mark.slow), *sweep_only(["orpo", "simpo"])])
def test_rows_with_images_give_one_run_whatever_the_micro_batches(name, tmp_path):
    save_toy("qwen3_vl", tmp_path / "model", torch.float64)
    for number, size in enumerate([(32, 24), (16, 32)]):
        draw_picture(number, size, tmp_path / f"{number}.png")
    rows = [
        {"instruction": "the cat", "images": images, "chosen": "yes", "rejected": "no mat"}
        for images in (["0.png"], [], ["1.png", "0.png"])
    ]
    data = {"data.train": write_rows(tmp_path / "images.jsonl", rows), "train.steps": 2, "train.batch_size": 6}
    settings = settings_of(name, tmp_path / "model", tmp_path) | data
    together, apart = (
        deterministic_metrics(
            plait.train(settings | {"layout.micro_batch_tokens": size, "output.dir": f"{tmp_path}/{size}"})
        )
        for size in (512, 2)
    )
    assert apart == [pytest.approx(line, abs=1e-9) for line in together]
    assert together[1]["loss"] < together[0]["loss"]
