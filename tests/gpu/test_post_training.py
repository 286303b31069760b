"""Generation, LoRA and the objectives on CUDA."""

import copy
from math import isfinite

import pytest
import torch

import plait
from plait import Layout
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.generation import prompts
from tests.support.gpu import on_gpus
from tests.support.models import tiny
from tests.support.objectives import run_of, weights_of
from tests.support.parity import assert_parity, assert_same, measure_engine
from tests.support.runs import metrics_of

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_samples_follow_their_seed_and_stay_on_the_prompts_device(precision):
    model = tiny("llama")

    def sample():
        engine = plait.Engine(model, layout=Layout(zero=3), precision=precision)
        batch = {key: value.cuda() for key, value in prompts().items()}
        drawn = [engine.generate(**batch, do_sample=True, max_new_tokens=8, seed=seed) for seed in (1, 1, 2)]
        return [tokens.tolist() for tokens in drawn], drawn[0].device.type

    (first, again, other), device = on_gpus(sample)
    assert (first, device) == (again, "cuda")
    assert first != other


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_lora_has_the_gradients_of_peft(family, tmp_path):
    model, lora = tiny(family), {"adapter": tmp_path}
    expected = measure_peft(make_peft_model(copy.deepcopy(model), tmp_path), ragged())
    layouts = [Layout(data=2, zero=zero, recompute=zero / 3, micro_batch_tokens=32) for zero in (1, 3)]
    assert_parity(model, layouts, ragged(), expected=expected, lora=lora, device="cuda")
    for narrow in on_gpus(lambda: [measure_engine(model, layout, ragged(), lora=lora) for layout in layouts]):
        assert_same(narrow, expected, 5e-2)


@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_objectives_give_the_weights_of_the_cpu(objective, gpt2_folder, tmp_path):
    on_cpu = plait.train(run_of(objective, gpt2_folder, tmp_path / "cpu"))
    settings = run_of(objective, gpt2_folder, tmp_path / "cuda") | {"train.device": "cuda"}
    torch.testing.assert_close(
        weights_of(on_gpus(lambda: plait.train(settings))), weights_of(on_cpu), rtol=0, atol=1e-9
    )


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("objective", ["ppo", "grpo"])
def test_a_reward_model_and_a_policy_that_learns_from_it_in_bf16(objective, lora, gpt2_folder, tmp_path):
    narrow = {"train.device": "cuda", "train.precision": "bf16", "output.dtype": None, "model.lora": lora}
    judging = run_of("reward", gpt2_folder, tmp_path / "reward") | narrow | {"train.steps": 10}
    settings = run_of(objective, gpt2_folder, tmp_path / "policy") | narrow
    settings[f"{objective}.reward"] = f"{tmp_path}/reward/run/model"

    def train():
        return [plait.train(each) for each in (judging, settings, settings | {"train.steps": 5})]

    judge, _, policy = map(metrics_of, on_gpus(train))
    assert judge[-1]["loss"] < judge[0]["loss"]
    assert [line["step"] for line in policy] == [1, 2, 3, 4, 5]
    assert all(isfinite(line["kl"]) and line["grad_norm"] > 0 for line in policy)
    assert abs(policy[0]["kl"]) < 1e-2 < abs(policy[-1]["kl"])
