"""A mixture's balancing loss is that of each row alone, weighted by its targets, so that no layout changes it."""

import math

import pytest
import torch

import plait
from plait import Layout
from plait.training.api import start_evaluation
from plait.training.recipes import read_recipe
from plait.training.rl.rewards.classifier import ClassifierInput, RewardClassifier
from tests.support.batches import ragged
from tests.support.marks import layout_id
from tests.support.mixtures import tiny_mixture
from tests.support.models import save_with_tokenizer, tiny
from tests.support.objectives import run_of
from tests.support.parity import assert_parity, logged_warnings, measure_reference, measure_row_by_row
from tests.support.runs import metrics_of


def mixture(**changes):
    return tiny("mixtral", torch.float64, **{"output_router_logits": True, "router_aux_loss_coef": 0.3} | changes)


def hf_loss(model, ids, labels):
    return model(input_ids=ids, labels=labels, use_cache=False).loss


def balancing_term(model, ids, labels):
    return 0.3 * model(input_ids=ids, labels=labels, use_cache=False).aux_loss


@pytest.mark.parametrize(
    "layout",
    [
        Layout(),
        Layout(pipeline=3, pipeline_schedule="zero-bubble", micro_batch_tokens=16),
        Layout(data=2, pipeline=2, pipeline_schedule="interleaved", zero=3, recompute=1, micro_batch_tokens=24),
        Layout(tensor=2, pipeline=2, sequence_parallel=True, recompute=0.5),
        pytest.param(Layout(data=2, expert=2, pipeline=2, recompute=1, micro_batch_tokens=24), marks=pytest.mark.sweep),
        pytest.param(Layout(context=2, expert=2, recompute=1, micro_batch_tokens=48), marks=pytest.mark.slow),
        pytest.param(Layout(data=3, context=2, expert=3, zero=3), marks=pytest.mark.sweep),
        pytest.param(Layout(context=2, tensor=2, pipeline=2, sequence_parallel=True), marks=pytest.mark.sweep),
    ],
    ids=layout_id,
)
def test_the_built_in_loss_adds_it_on_every_layout(layout):
    expected = measure_row_by_row(mixture(), ragged(), hf_loss)
    assert expected.loss > measure_reference(mixture(), ragged()).loss + 0.3
    assert_parity(mixture(), [layout], ragged(), expected=expected)


def test_a_loss_of_ones_own_may_use_nothing_else():
    def loss(out, rows):
        return plait.Loss(out.balancing_loss.sum(), out.mask.sum())

    expected = measure_row_by_row(mixture(), ragged(), balancing_term)
    assert_parity(mixture(), [Layout(data=2, pipeline=2, zero=3)], ragged(), loss, expected=expected)


def test_one_expert_parallel_rank_may_use_nothing_else():
    """Its backward pass must still go through the last block's experts, where the other rank waits."""

    def loss(out, rows):
        total = out.balancing_loss.sum()
        return plait.Loss(total - out.logprobs.sum() if out.mask.sum() > 10 else total, out.mask.sum())

    def row_loss(model, ids, labels):
        return (hf_loss if ids.shape[1] > 10 else balancing_term)(model, ids, labels)

    batch = ragged((23, 9))
    expected = measure_row_by_row(mixture(), batch, row_loss)
    assert_parity(mixture(), [Layout(data=2, expert=2, zero=3)], batch, loss, expected=expected)


def test_padding_changes_nothing():
    """Given positions keep the rows from being packed, so the routers see the padding."""
    batch = ragged(left=True)
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0) + 2
    assert_parity(mixture(), [Layout()], batch, expected=measure_row_by_row(mixture(), ragged(), hf_loss))


def test_a_model_that_has_none_says_so():
    with logged_warnings() as said:
        plait.Engine(tiny_mixture("deepseek_v3", num_hidden_layers=2, output_router_logits=True), device="cpu")
    assert any("adds no balancing loss" in warning for warning in said)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its experts' width is one that transformers' own grouped products refuse."""
    return save_with_tokenizer(tmp_path_factory.mktemp("mixture"), "mixtral", num_hidden_layers=1)


def with_coefficient(coefficient):
    return {"model.config": {"output_router_logits": True, "router_aux_loss_coef": coefficient}, "train.steps": 1}


@pytest.mark.parametrize("objective", ["dpo", "reward", "grpo", "ppo"])
def test_every_objective_adds_it(objective, folder, tmp_path):
    """With 2 experts for each token the loss is at least about 2, and at most 3 with 3 experts."""
    settings = {"ppo.epochs": 1} if objective == "ppo" else {}
    without, added = (
        metrics_of(plait.train(run_of(objective, folder, tmp_path / str(own)) | settings | with_coefficient(own)))[0]
        for own in (0.0, 10.0)
    )
    assert 19 < added["loss"] - without["loss"] < 30
    assert added["grad_norm"] != pytest.approx(without["grad_norm"])
    if objective == "reward":
        classifier = RewardClassifier(str(tmp_path / "0.0/run/model"), None, torch.device("cpu"), False)
        assert math.isfinite(*classifier([ClassifierInput("the cat sat", True)]))


def test_the_perplexity_leaves_it_out(folder, tmp_path):
    settings = run_of("sft", folder, tmp_path)
    settings |= {"data.eval": settings["data.train"]}
    without, added = (start_evaluation(read_recipe(settings | with_coefficient(own)), None) for own in (0.0, 0.5))
    assert added["loss"] == pytest.approx(without["loss"] + added["balancing_loss"])
    assert added["balancing_loss"] > 0.9
    assert added["perplexity"] == pytest.approx(without["perplexity"])


def test_it_is_zero_unless_the_config_asks_for_it():
    engine = plait.Engine(mixture(output_router_logits=False), device="cpu")
    assert torch.equal(engine.score(ragged(), lambda out, rows: out.balancing_loss), torch.zeros(7, 31))


def test_it_is_refused_where_it_cannot_be_probed():
    model = mixture()
    model.lm_head.register_forward_hook(lambda module, args, output: output)
    with pytest.raises(plait.Refusal, match="output_router_logits=false"):
        plait.Engine(model, device="cpu")
