"""Llama on four stages, with prompt-masked rows padded to the longest, and a new length at every step."""

import torch

import plait
from examples.pipeline_with_masks import train
from plait import Layout
from tests.support.batches import ragged
from tests.support.models import save_with_tokenizer, tiny
from tests.support.parity import adamw, assert_same_weights, on_ranks, train_reference


def test_masks_of_any_dtype_and_changing_lengths_end_at_the_stock_weights():
    model = tiny("llama", torch.float64, num_hidden_layers=5)
    lengths = [(23, 4, 31, 9, 9), (7,), (40, 3), (5, 5, 6, 5, 12, 30, 8, 8, 2), (11, 17, 4)]
    dtypes = [torch.long, torch.bool, torch.float32, torch.uint8, torch.float16]
    batches = [ragged(each, seed) for seed, each in enumerate(lengths)]

    def run():
        layout = Layout(pipeline=4, micro_batch_tokens=16)
        engine = plait.Engine(model, layout=layout, optimizer=adamw, precision="fp64", device="cpu")
        for batch, dtype in zip(batches, dtypes, strict=True):
            engine.step(batch | {"attention_mask": batch["attention_mask"].to(dtype)})
        return engine.full_state_dict()

    assert_same_weights(on_ranks(4, run), train_reference(model, batches))


def test_the_example_trains(tmp_path):
    before, after = on_ranks(4, train, save_with_tokenizer(tmp_path, "llama", num_hidden_layers=4))
    assert after < before
