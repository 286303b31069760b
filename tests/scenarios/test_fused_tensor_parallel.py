"""GPT-Neo under tensor parallel and ZeRO-1, with fused QKV and a fused bias-GELU, at any share of recompute."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

import plait
from examples.fused_tensor_parallel import edit
from plait import Layout
from plait.parallel.sharding import to_local
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import adamw, assert_bit_equal, assert_parity, assert_same_weights, on_ranks, train_reference

pytestmark = pytest.mark.slow

LAYOUTS = [Layout(data=2, zero=1, tensor=2, recompute=share) for share in (0, 0.5, 1)]


def shuffled(seed):
    def edit_in_another_order(plan):
        calls = []

        class Recorder:
            config = plan.config

            def __getitem__(self, glob):
                self.glob = glob
                return self

            def __getattr__(self, method):
                return lambda *args, **kwargs: calls.append((self.glob, method, args, kwargs)) or self

        edit(Recorder())
        random.Random(seed).shuffle(calls)
        for glob, method, args, kwargs in calls:
            getattr(plan[glob], method)(*args, **kwargs)

    return edit_in_another_order


def test_the_gradients_are_the_stock_ones():
    assert_parity(tiny("gpt_neo", torch.float64), LAYOUTS, ragged(), plan=edit)


def test_weights_are_the_same_at_any_recompute_and_in_any_order_of_edits(tmp_path):
    model, batches = tiny("gpt_neo", torch.float64), [ragged(seed=seed) for seed in range(2)]

    def train(seed, layout):
        engine = plait.Engine(
            model, layout=layout, optimizer=adamw, plan=shuffled(seed), precision="fp64", device="cpu"
        )
        for batch in batches:
            engine.step(batch)
        for parameter in engine._model.root.parameters():
            assert (shard := to_local(parameter)).is_contiguous()
            # Under ZeRO-1 a shard lies inside its gathered parameter, which is this tensor rank's part and no more.
            assert shard.untyped_storage().nbytes() <= (len(parameter) + 1) * shard.stride(0) * shard.itemsize
        assert all(piece.is_contiguous() for piece in engine.optimizer.param_groups[0]["params"])
        engine.export(tmp_path)
        return engine.full_state_dict()

    first, *others = on_ranks(4, lambda: [train(*pair) for pair in enumerate(LAYOUTS)])
    for weights in others:
        assert_bit_equal(weights, first)
    assert_bit_equal(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), first)
    assert_same_weights(first, train_reference(model, batches))
