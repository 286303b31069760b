"""Gathering and scattering through the table keep NCCL's rules."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import plait
from plait import Layout
from tests.support.gpu import on_gpus
from tests.support.models import tiny
from tests.support.parity import adamw, assert_bit_equal

pytestmark = pytest.mark.gpu


def test_a_built_model_is_scattered_and_comes_back_whole_in_exports(tmp_path):
    model = tiny()
    model.transformer.register_buffer("counts", torch.arange(5, dtype=torch.int16))  # NCCL has no such dtype
    layouts = [Layout(tensor=2, pipeline=2), Layout(data=4, replicas=2, zero=3, offload="optimizer")]

    def export(number):
        engine = plait.Engine(model, layout=layouts[number], optimizer=adamw)
        engine.export(tmp_path / str(number))
        return engine.full_state_dict()

    for number, weights in enumerate(on_gpus(lambda: [export(0), export(1)], ranks=4)):
        assert_bit_equal(weights, model.state_dict())
        assert_bit_equal(AutoModelForCausalLM.from_pretrained(tmp_path / str(number)).state_dict(), tiny().state_dict())
