"""Decode steps have a few static shapes, and their CUDA graphs give the tokens of the eager steps."""

from collections import defaultdict
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import plait
from plait import Layout, fast_paths
from plait.engine.generation import scheduler
from plait.fast_paths import FastPath
from plait.parallel import decode_graphs, slot_decoder
from tests.support.batches import ragged
from tests.support.generation import BEAMS, EOS_TOKENS, new_tokens, prompts
from tests.support.gpu import host_syncs, on_gpus, tiny_with_head_dim
from tests.support.marks import sweep_except
from tests.support.mixtures import tiny_mixture
from tests.support.models import tiny
from tests.support.parity import logged_warnings, sgd

pytestmark = pytest.mark.gpu

GRAPH = FastPath.DECODE_GRAPH
LONG = {"max_new_tokens": 16}
GROUPS = LONG | {"do_sample": True, "top_k": 0, "eos_token_id": EOS_TOKENS, "num_return_sequences": 3, "seed": 0}
BATCH = prompts((9, 7, 12, 5, 8, 6, 10, 11, 9, 8))


def on_one_gpu(function):
    """Prompts wait for slots, the slots grow, and steps have 24 rows or 16."""

    def run():
        torch.set_num_threads(1)
        with mock.patch.object(scheduler, "MAX_ROWS", 24), mock.patch.object(slot_decoder, "_FIRST_LENGTH", 8):
            return function()

    return on_gpus(run, ranks=1, self_tests=True)


def with_and_without_graphs(engine, options=GROUPS):
    with fast_paths.recording() as record, logged_warnings() as warnings:
        tokens = new_tokens(engine, BATCH, **options)
    with fast_paths.disabled(GRAPH):
        return tokens, new_tokens(engine, BATCH, **options), record, warnings


def llama(**changes):
    return tiny_with_head_dim(8, num_hidden_layers=1, **changes)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        self.calls.append((operator, *((own.shape, own.is_cuda) if torch.is_tensor(own) else own for own in leaves)))
        return operator(*args, **kwargs or {})


def test_a_decode_step_has_one_of_a_few_shapes_and_neither_syncs_nor_uploads():
    def trace():
        engine, decode, by_shape = plait.Engine(llama()), slot_decoder.SlotDecoder._decode, defaultdict(list)

        def traced(self, *args):
            found = []
            with Operators() as operators:
                assert host_syncs(lambda: found.append(decode(self, *args))) == []
            if self._device.type == "cuda":
                assert not any(own[1] is False for call in operators.calls for own in call if isinstance(own, tuple))
                by_shape[self._widths].append((self._table.data_ptr(), *operators.calls))
            return found[0]

        engine.generate(**BATCH, max_new_tokens=1)
        with fast_paths.disabled(GRAPH), mock.patch.object(slot_decoder.SlotDecoder, "_decode", traced):
            engine.generate(**BATCH, **GROUPS)
        return {shape: (len(steps), len(set(steps))) for shape, steps in by_shape.items()}

    found = on_one_gpu(trace)
    assert found.keys() <= {(rows, 16, length) for rows in (16, 24) for length in (8, 16)}
    assert sum(steps for steps, _ in found.values()) >= 15
    assert {kinds for _, kinds in found.values()} == {1}


CASES = {
    "bf16": (llama, {}),
    "fp32": (llama, {"precision": "fp32"}),
    "windows and soft caps": (lambda: tiny_with_head_dim(8, "gemma2"), {}),
    "learned positions": (lambda: tiny_with_head_dim(8, "gpt2"), {"precision": "fp16"}),
    "dora": (llama, {"lora": {"dora": True}}),
    "qlora": (lambda: llama(hidden_size=192, intermediate_size=64), {"lora": {}, "quantize": "nf4"}),
    "offload": (llama, {"layout": Layout(offload="parameters")}),
    "experts and sinks": (lambda: tiny_mixture("gpt_oss", torch.float32, head_dim=8, intermediate_size=16), {}),
}


@pytest.mark.parametrize("case", sweep_except(CASES, "bf16"))
def test_graphs_give_the_eager_tokens_before_and_after_a_step(case):
    make, options = CASES[case]

    def generate():
        engine = plait.Engine(make(), optimizer=sgd, **options)
        before = with_and_without_graphs(engine)
        engine.step(ragged())
        return before, with_and_without_graphs(engine, BEAMS | LONG)

    for tokens, eager, record, warnings in on_one_gpu(generate):
        assert GRAPH in record.ran and warnings == [], record
        assert tokens == eager


@pytest.mark.slow
def test_padded_steps_give_the_tokens_of_the_cpu():
    model = tiny("mistral", torch.float64, num_hidden_layers=1)
    tokens = on_one_gpu(lambda: new_tokens(plait.Engine(model, precision="fp64"), BATCH, **GROUPS))
    assert tokens == plait.launch(
        lambda: new_tokens(plait.Engine(model, precision="fp64", device="cpu"), BATCH, **GROUPS), 1, device="cpu"
    )


def with_a_hook(hook):
    """Generate with a hook in the model's forward. Then train with dropout, which needs a healthy random generator."""
    engine = plait.Engine(llama(attention_dropout=0.1), optimizer=sgd)
    with engine._model.root.model.model.norm.register_forward_hook(hook):
        found = with_and_without_graphs(engine)
    torch.cuda.empty_cache()
    assert torch.rand(4, device="cuda").isfinite().all() and not engine.step(ragged()).skipped
    fast_paths.state.record.failed = {}
    return found


@pytest.mark.slow
def test_a_model_whose_forward_syncs_stays_eager():
    tokens, eager, record, warnings = on_one_gpu(
        lambda: with_a_hook(lambda _, args, out: out * (out.sum().item() != 1))
    )
    assert tokens == eager and warnings == []
    assert GRAPH not in record.ran and "waits for the GPU" in record.skipped[GRAPH]


@pytest.mark.parametrize(
    "fault", ["differs", pytest.param("is invalidated", marks=pytest.mark.real_gpu("CUDA's errors"))]
)
@pytest.mark.slow
def test_a_graph_that_fails_its_trial_falls_back_on_eager_steps(fault):
    def generate():
        capturing, is_capturing = decode_graphs._capturing, []

        def noting(*args):
            is_capturing.append(True)
            return capturing(*args)

        def hook(_, args, output):
            if is_capturing and is_capturing.pop():
                return -output if fault == "differs" else torch.cuda.current_stream().query() and output
            return output

        with mock.patch.object(decode_graphs, "_capturing", noting):
            return with_a_hook(hook), with_and_without_graphs(plait.Engine(llama()))[2].ran

    (tokens, eager, record, warnings), in_the_next_engine = on_one_gpu(generate)
    assert tokens == eager and GRAPH not in record.ran
    assert [warning.startswith(f"{GRAPH} is off") for warning in warnings] == [True]
    assert GRAPH in in_the_next_engine


@pytest.mark.real_gpu("memory")
def test_graphs_keep_no_memory_from_call_to_call():
    def measure():
        engine, reserved = plait.Engine(llama()), []
        for _ in range(6):
            engine.generate(**BATCH, **GROUPS)
            reserved.append(torch.cuda.memory_reserved())
        return reserved

    reserved = on_one_gpu(measure)
    assert max(reserved[3:]) <= max(reserved[:3])
