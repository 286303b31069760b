"""Expert parallel gives the unmodified model's numbers. tests/engine/test_feature_pairs.py pairs it with the rest."""

from unittest import mock

import pytest
import torch
from torch import nn

import plait
from plait import Layout, Refusal
from plait.engine.generation import generator
from plait.models.experts import find_experts
from tests.support.batches import ragged
from tests.support.mixtures import MIXTURES, tiny_mixture
from tests.support.models import tiny
from tests.support.parity import (
    adamw,
    assert_parity,
    assert_same_weights,
    logged_warnings,
    on_ranks,
    train_reference,
)

BATCH = ragged((23, 4, 21, 9, 9, 17, 3, 20), seed=1)
ON_CPU = {"precision": "fp64", "device": "cpu"}


@pytest.mark.parametrize(
    "family", [family if family == "gpt_oss" else pytest.param(family, marks=pytest.mark.slow) for family in MIXTURES]
)
def test_a_family_matches_under_data_expert_tensor_and_pipeline(family):
    layout = Layout(data=2, expert=2, tensor=2, pipeline=2, zero=3, micro_batch_tokens=24)
    assert_parity(tiny_mixture(family), [layout], BATCH)


@pytest.mark.sweep
def test_further_data_ranks_shard_the_experts_under_all_other_axes():
    layout = Layout(data=4, expert=2, tensor=2, pipeline=2, zero=3, recompute=1, sequence_parallel=True)
    assert_parity([tiny_mixture(family) for family in MIXTURES], [layout], BATCH)


def test_torchs_grouped_mm_runs_experts_whose_sizes_are_aligned():
    layouts = [Layout(data=2, expert=2, zero=zero, recompute=1, micro_batch_tokens=24) for zero in (0, 3)]
    assert_parity(tiny_mixture("qwen3_moe", torch.float32, moe_intermediate_size=16), layouts, BATCH)


def test_a_large_stack_that_fsdp_shards_by_rows_matches_with_and_without_offload():
    model = tiny_mixture("mixtral", num_hidden_layers=1, intermediate_size=5000)  # gloo sends it without a buffer
    assert_parity(model, [Layout(data=2, zero=3), Layout(data=2, offload="parameters")], BATCH)


def test_a_rank_whose_experts_get_no_token_changes_nothing():
    model = tiny_mixture("gpt_oss", num_hidden_layers=2)
    for layer, favoured in zip(model.model.layers, (slice(0, 2), slice(3, 5)), strict=True):
        layer.mlp.router.bias.data[favoured] += 50
    layouts = [Layout(data=2, expert=2, zero=3, recompute=recompute) for recompute in (0, 1)]
    assert_parity(model, layouts, BATCH)
    assert_parity(model, layouts[1:], ragged((9,)))  # the second rank has no row either


def test_a_loss_that_ignores_the_model_on_one_rank_still_trains_its_experts():
    def first_row_only(out, rows):
        is_first = rows["attention_mask"].sum(1) == 23
        return plait.Loss(-out.logprobs[is_first].sum() if is_first.any() else torch.zeros(()), is_first.sum())

    layouts = [Layout(data=2, expert=2), Layout(data=2, expert=2, zero=3, recompute=1)]
    assert_parity(tiny_mixture("mixtral"), layouts, ragged((23, 22)), first_row_only)


def test_a_rank_holds_only_its_experts_and_a_checkpoint_resumes_at_any_size(tmp_path):
    model, batches = tiny_mixture("qwen3_moe", num_hidden_layers=1), [ragged(seed=seed) for seed in range(4)]

    def train():
        held = []
        for number, (expert, zero) in enumerate([(4, 1), (2, 3), (1, 2), (2, 0)]):
            engine = plait.Engine(model, layout=Layout(data=4, expert=expert, zero=zero), optimizer=adamw, **ON_CPU)
            if number:
                engine.load(tmp_path / str(number - 1))
            engine.step(batches[number])
            engine.save(tmp_path / str(number))
            spec = engine._model.table["model.layers.0.mlp.experts.down_proj"]
            held.append([sum(shard.region.numel for shard in spec.shards_of(rank)) / 240 for rank in range(4)])
        return held, engine.full_state_dict()

    held, weights = on_ranks(4, train)
    assert held == [[1, 1, 1, 2], [1, 1.5, 1, 1.5], [1.25] * 4, [2, 3, 2, 3]]  # FSDP shards a stack's rows if it must
    assert_same_weights(weights, train_reference(model, batches))


@pytest.mark.parametrize("prompts", [1, 3])
def test_a_rank_that_has_finished_generating_still_runs_its_experts(prompts):
    model = tiny_mixture("mixtral", num_hidden_layers=2)
    ids = torch.randint(3, 90, (prompts, 5), generator=torch.Generator().manual_seed(0))
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6, "do_sample": False}

    def generate():
        return plait.Engine(model, layout=Layout(data=2, expert=2), **ON_CPU).generate(ids, **options)

    assert torch.equal(on_ranks(2, generate), model.generate(ids, **options))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": 6, "expert": 4}, "doesn't divide the 6 data ranks.*one of 1, 2, 3, 6,"),
        ({"data": 4, "replicas": 2, "expert": 4}, "the 2 data ranks of each replica.*one of 1, 2,"),
        ({"expert": 0}, "whole number from 1"),
    ],
)
def test_a_size_that_the_ranks_cant_give_is_refused(settings, message):
    with pytest.raises(Refusal, match=message):
        Layout(**settings)


def test_a_job_of_another_size_is_refused_with_a_layout_that_fits():
    with pytest.raises(Refusal, match=r"Set layout\.data=2 layout\.expert=2, or start 4 ranks"):
        Layout(data=4, expert=4).on(2)


def test_a_model_that_cant_spread_its_experts_is_refused_by_name():
    hooked, tied = tiny("mixtral"), tiny("mixtral", num_local_experts=4)
    tied.model.layers[1].mlp.experts = tied.model.layers[0].mlp.experts
    hooked.model.norm.register_forward_hook(lambda *args: None)
    models = {
        "this llama model: it is dense.*Set layout.expert=1": tiny("llama"),
        "this Sequential model: it is dense": nn.Sequential(nn.Linear(2, 2)),
        "this jetmoe model: its experts don't go through": tiny("jetmoe", kv_channels=4),
        "more than the 3 experts of a block. On 4 data ranks, set layout.expert to one of 1, 2.": tiny("mixtral"),
        "layers.0.mlp.experts.gate_up_proj is tied to model.layers.1": tied,
        "this mixtral model: it can't be probed, since model.norm": hooked,
    }

    def refuse():
        for message, model in models.items():
            with pytest.raises(Refusal, match=message):
                plait.Engine(model, layout=Layout(expert=2 if model is hooked else 4), device="cpu")

    on_ranks(4, refuse)


def test_experts_that_grouped_products_would_change_run_their_own_code(monkeypatch, no_probe_cache):
    model = tiny("mixtral", torch.float64)
    monkeypatch.setattr(type(next(iter(find_experts(model).values()))), "_apply_gate", lambda _, x: x.chunk(2, -1)[0])
    with logged_warnings() as said:
        assert_parity(model, [Layout()], BATCH)
    assert any("Grouped products can't run this model's experts" in warning for warning in said)


def test_generation_needs_no_room_to_gather_the_experts_of_other_ranks():
    model = tiny_mixture("mixtral", num_local_experts=4, intermediate_size=200)
    whole = sum(own.nbytes for own in model.parameters())

    def has_room():
        engine = plait.Engine(model, layout=Layout(data=2, expert=2, zero=3), **ON_CPU)
        with mock.patch.object(generator, "free_memory", lambda device: 0.75 * whole / generator._FREE_SHARE):
            return engine._generator._has_room_for_all_weights()

    assert on_ranks(2, has_room)
