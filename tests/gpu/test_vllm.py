"""Sending weights from GPUs to a stand-in for vLLM."""

import pytest
import torch

import plait
from tests.support.gpu import on_gpus
from tests.support.models import save_with_tokenizer
from tests.support.objectives import run_of
from tests.support.runs import metrics_of
from tests.support.vllm_server import serving

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.sweep)])
def test_grpo_in_bf16_with_a_server(lora, tmp_path):
    folder = save_with_tokenizer(tmp_path / "llama", "llama", dtype=torch.bfloat16, num_hidden_layers=1)
    settings = run_of("grpo", folder, tmp_path) | {"train.device": "cuda", "train.precision": "bf16", "grpo.beta": 0}
    settings |= {"train.steps": 2, "train.batch_size": 2, "output.dtype": None, "model.lora": lora}
    with serving(folder, dtype=torch.float32) as server:
        settings["rollout.server"] = server.url
        first, second = metrics_of(on_gpus(lambda: plait.train(settings)))
    assert max(first["sampling/transfer_difference"], second["sampling/transfer_difference"]) < 0.05
    assert first["sampling/ratio"] == pytest.approx(1, abs=0.1)
    assert any(not torch.equal(own, server.history[0][key]) for key, own in server.history[1].items())
