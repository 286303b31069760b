"""Blocks that aren't compiled skip prompts in the last layer, and add LoRA's term in place."""

import copy

import pytest

from plait import Layout, fast_paths
from plait.fast_paths import FastPath
from tests.gpu.test_budgets import most_waits, small
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.gpu import on_gpus, tiny_with_head_dim
from tests.support.parity import assert_same, measure_engine

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def wide():
    return tiny_with_head_dim(8, num_hidden_layers=1, intermediate_size=8192)


def test_adapters_get_pefts_gradients(tmp_path):
    model = wide()
    expected = measure_peft(make_peft_model(copy.deepcopy(model), tmp_path), ragged())

    def measure():
        with fast_paths.recording() as record:
            options = {"lora": {"adapter": tmp_path}, "precision": "fp16"}
            return measure_engine(model, Layout(recompute=1), ragged(), **options), record.ran

    measured, ran = on_gpus(measure, ranks=1, self_tests=False)
    assert FastPath.LAST_LAYER_AT_TARGETS in ran
    assert_same(measured, expected, 5e-3)


def test_neither_adds_a_wait():
    assert len(waits := most_waits(wide(), small(), lora={"dropout": 0.1})) <= 2, waits
