"""What counting the experts' tokens and balancing them cost the host of a GPU."""

import pytest
import torch

import plait
from plait import Layout
from tests.gpu.test_budgets import most_waits, small
from tests.support.batches import ragged
from tests.support.gpu import launches, on_gpus, tiny_with_head_dim
from tests.support.mixtures import tiny_mixture
from tests.support.parity import sgd

pytestmark = pytest.mark.gpu


def test_the_balancing_loss_adds_no_wait():
    model = tiny_with_head_dim(8, "mixtral", output_router_logits=True)
    assert len(waits := most_waits(model, small(recompute=0.5))) <= 2, waits


def test_the_bias_adds_no_wait():
    model = tiny_mixture("glm4_moe", torch.float32)
    assert len(waits := most_waits(model, small(recompute=0.5), moe_router_bias_update_rate=0.01)) <= 2, waits


def test_the_counts_and_the_bias_are_those_of_the_cpu():
    model = tiny_mixture("glm4_moe", torch.float32)

    def step(device):
        engine = plait.Engine(model, optimizer=sgd, precision="fp32", moe_router_bias_update_rate=0.01, device=device)
        imbalance = engine.step(ragged()).expert_imbalance
        return imbalance, engine.full_state_dict()["model.layers.2.mlp.gate.e_score_correction_bias"].tolist()

    assert on_gpus(lambda: step("cuda"), 1, self_tests=False) == step("cpu")


@pytest.mark.slow
def test_the_balancing_loss_takes_few_launches_for_each_row_however_deep_the_model_is():
    def count(has_loss, rows):
        model = tiny_with_head_dim(8, "mixtral", output_router_logits=has_loss, num_hidden_layers=8)
        engine = plait.Engine(model, layout=Layout(micro_batch_tokens=128), optimizer=sgd)
        engine.step(batch := ragged((48 // rows,) * rows))
        return launches(lambda: engine.step(batch))

    def for_each_row():
        return (count(True, 6) - count(False, 6) - count(True, 2) + count(False, 2)) / 4

    assert 0 < on_gpus(for_each_row, 1, self_tests=False) <= 50
