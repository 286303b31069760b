"""Rule 5: dropout follows from the seed and the step, and recompute replays it."""

import pytest
import torch

import plait
from plait import Layout
from tests.support.batches import ragged, rows_of
from tests.support.models import tiny
from tests.support.parity import assert_bit_equal, assert_parity, assert_same, measure_engine, on_ranks, sgd

DROPOUT = {"attn_pdrop": 0.3, "embd_pdrop": 0.3, "resid_pdrop": 0.3}


def test_recompute_gives_the_same_gradients_under_dropout():
    model = tiny("gpt2", torch.float64, **DROPOUT)

    def measure(share):
        layout = Layout(data=2, zero=3, recompute=share, micro_batch_tokens=32)
        return measure_engine(model, layout, ragged(), precision="fp64", device="cpu")

    plain, *recomputed = on_ranks(2, lambda: [measure(share) for share in (0, 0.5, 1)])
    for measured in recomputed:
        assert_same(measured, plain, 1e-14)


def test_a_run_repeats_bit_for_bit_whatever_else_draws_numbers():
    def train(seed, draws):
        engine = plait.Engine(tiny(**DROPOUT), layout=Layout(data=2), optimizer=sgd, seed=seed, device="cpu")
        for _ in range(2):
            torch.rand(draws)
            state = torch.get_rng_state()
            engine.step(ragged())
            assert torch.equal(torch.get_rng_state(), state)
        return engine.full_state_dict()

    first, again, reseeded = on_ranks(2, lambda: [train(0, 1), train(0, 99), train(1, 1)])
    assert_bit_equal(first, again)
    assert not torch.equal(first["lm_head.weight"], reseeded["lm_head.weight"])


def test_each_rank_step_and_micro_batch_draws_its_own_mask():
    def run():
        def note(out, rows):
            losses.append(out.logprobs.sum().item())
            return plait.Loss(0 * out.logprobs.sum(), 1)

        losses, everyones = [], [None, None]
        engine = plait.Engine(
            tiny(**DROPOUT), layout=Layout(data=2, micro_batch_tokens=20), optimizer=sgd, device="cpu"
        )
        for _ in range(2):
            engine.step(rows_of(ragged((20,)), [0] * 4), note)
        torch.distributed.all_gather_object(everyones, losses)
        return everyones[0] + everyones[1]

    assert len(set(on_ranks(2, run))) == 8


def test_a_step_after_evaluate_and_score_still_recomputes_and_drops_out():
    calls = []

    def count_calls(mlp):
        mlp.register_forward_pre_hook(lambda module, args: calls.append(module.training))
        return mlp

    engine = plait.Engine(
        tiny(**DROPOUT).eval(),
        layout=Layout(recompute=1),
        optimizer=sgd,
        plan=lambda plan: plan["transformer.h.1.mlp"].replace(count_calls),
        device="cpu",
    )
    calls.clear()
    engine.step(ragged())
    assert engine.evaluate(ragged()) == engine.evaluate(ragged())
    engine.score(ragged(), lambda out, rows: out.mask)
    engine.step(ragged())
    assert calls == [True, True, False, False, False, True, True]


@pytest.mark.parametrize("zero", [1, 3])
def test_recompute_behind_frozen_embeddings_and_a_frozen_block(zero):
    model = tiny("gpt2", torch.float64)
    for module in (
        model.transformer.wte,
        model.transformer.wpe,
        model.transformer.h[0],
        model.transformer.h[2].mlp,
    ):
        module.requires_grad_(False)
    assert_parity(model, [Layout(data=2, zero=zero, recompute=1, micro_batch_tokens=20)], ragged())
