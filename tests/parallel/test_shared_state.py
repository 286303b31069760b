"""Layers that share more than the hidden state: keys and values that later layers reuse, and per-layer embeddings."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers import LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import plait
from plait import Layout
from plait.config.layout import SCHEDULES
from plait.distributed.sync import all_gather_call
from plait.models.structure import get_tensor
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.generation import BEAMS, GREEDY, new_tokens, prompts, reference_tokens
from tests.support.marks import layout_id, sweep_only
from tests.support.models import VOCABULARY, tiny, tiny_config
from tests.support.parity import (
    assert_parity,
    assert_same,
    differences,
    logged_warnings,
    measure_engine,
    measure_reference,
    on_ranks,
)
from tests.support.published import PER_LAYER_GATES

GEMMA = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 4,
    "sliding_window": 5,
    "num_attention_heads": 4,
    "head_dim": 8,
    "hidden_size_per_layer_input": 4,
    "vocab_size_per_layer_input": VOCABULARY,
}
"""The first two layers make the keys and values of all six, so with three stages they pass through the second."""


def gemma4(dtype=torch.float64):
    return tiny("gemma4_text", dtype, global_head_dim=16, **GEMMA)


def gemma3n():
    return tiny("gemma3n_text", torch.float64, laurel_rank=2, activation_sparsity_pattern=[0.5] + [0.0] * 5, **GEMMA)


def without_sharp_attention(model):
    """Gemma 4 doesn't scale its scores, and sharp attention magnifies rounding."""
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or "q_norm" in name:
            parameter.data *= 0.2
    return model


class BorrowingLayer(LlamaDecoderLayer):
    """Overwrites an entry of a plain dict that it has read, and appends to a list that it has summed."""

    def forward(self, hidden, *args, latest, history, **kwargs):
        output = super().forward(hidden * latest.get("gate", 1) + sum(history) / 4, *args, **kwargs)
        latest["gate"] = hidden.cos()
        history.append(hidden.tanh())
        return output


class Borrowing(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers = torch.nn.ModuleList(BorrowingLayer(config, at) for at in range(config.num_hidden_layers))

    def forward(self, *args, **kwargs):
        return super().forward(*args, latest={}, history=[], **kwargs)


def test_any_dict_or_list_that_layers_write_into_survives_cuts_fsdp_and_recompute():
    model = Borrowing(tiny_config("llama", num_hidden_layers=4, attn_implementation="eager")).double()
    layout = Layout(data=2, zero=3, pipeline=2, pipeline_schedule="interleaved", recompute=1, micro_batch_tokens=32)
    assert_parity(model, [layout], ragged())


@pytest.mark.parametrize("make", [gemma4, pytest.param(gemma3n, marks=pytest.mark.slow)])
def test_keys_and_values_pass_through_three_stages(make):
    layout = Layout(pipeline=3, pipeline_schedule="zero-bubble", recompute=0.5, micro_batch_tokens=32)
    assert_parity(make(), [layout], ragged())


@pytest.mark.parametrize("schedule", sweep_only(SCHEDULES))
def test_keys_and_values_under_every_other_axis(schedule):
    layout = Layout(data=2, tensor=2, pipeline=2, pipeline_schedule=schedule, zero=3, micro_batch_tokens=16)
    assert_parity(gemma4(), [layout, replace(layout, zero=1, recompute=1)], ragged(), whole=PER_LAYER_GATES)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(pipeline=2), Layout(data=2, zero=3, recompute=1)], ids=layout_id)
def test_bf16_rounds_no_worse_than_in_one_process(layout):
    model, batch = without_sharp_attention(gemma4(torch.float32)), ragged()

    def measure(layout):
        return measure_engine(model, replace(layout, micro_batch_tokens=1), batch, precision="bf16", device="cpu")

    reference = measure_reference(model, batch)
    rounding = max(differences(measure(Layout()), reference).values())
    assert_same(on_ranks(2, measure, layout), reference, 1.5 * rounding)
    assert rounding < 0.2


@pytest.mark.slow
def test_later_stages_hold_no_embedding_and_generate_from_the_keys_and_values_of_earlier_ones():
    model = gemma4()

    def run():
        engine = plait.Engine(model, layout=Layout(pipeline=3), precision="fp64", device="cpu")
        own = engine._model
        held = [
            name.split(".")[1]
            for name, spec in own.table.items()
            if "embed" in name and spec.trains and get_tensor(own.root, spec.path) not in own.placeholders
        ]
        with logged_warnings() as said:
            tokens = [new_tokens(engine, prompts(), **options) for options in (GREEDY, BEAMS)]
        return all_gather_call("held", lambda: held), tokens, said

    held, tokens, said = on_ranks(3, run)
    assert held == [["embed_tokens", "embed_tokens_per_layer"], [], ["embed_tokens"]]
    assert tokens == [reference_tokens(model, prompts(), **options) for options in (GREEDY, BEAMS)]
    assert said == []  # it has used a KV cache


@pytest.mark.parametrize(
    "settings",
    sweep_only(
        [
            {"target_modules": "all-linear", "trainable_token_indices": {"embed_tokens_per_layer": [5, 9, 40]}},
            {"target_modules": ["v_proj"], "layers_to_transform": [1]},
            {"target_modules": ["q_proj"], "layers_to_transform": [4]},
        ]
    ),
)
def test_lora_gives_pefts_gradients_whichever_of_the_sent_tensors_need_one(settings, tmp_path):
    model, layout = gemma4(), Layout(data=2, zero=3, pipeline=3, recompute=0.5, micro_batch_tokens=32)
    expected = measure_peft(make_peft_model(copy.deepcopy(model), tmp_path, **settings), ragged())
    assert_parity(model, [layout], ragged(), expected=expected, lora={"adapter": tmp_path})
