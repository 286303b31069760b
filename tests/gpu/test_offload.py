"""What travels between host and device: offload's transfers, and checkpoints."""

import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

import plait
from plait import Layout
from plait.engine.checkpoint import checkpointer
from plait.models.structure import count_parameters
from plait.parallel.cpu_offload import CopyStreams
from tests.support.batches import ragged
from tests.support.generation import GREEDY, new_tokens, prompts, reference_tokens
from tests.support.gpu import on_gpus
from tests.support.models import tiny
from tests.support.parity import adamw, assert_bit_equal, assert_same_weights, train_reference

pytestmark = pytest.mark.gpu

MODES = ("optimizer", "parameters", "auto")
BATCHES = [ragged(seed=seed) for seed in range(3)]


def offloaded(model, mode, recompute):
    room = int(1.2 * 32 * count_parameters(model))
    layout = Layout(offload=mode, recompute=recompute, micro_batch_tokens=16, device_memory=room)
    return layout, {"optimizer": adamw, "clip": 0.1, "precision": "fp64"}


@pytest.mark.parametrize("recompute", [0, 1])
@pytest.mark.parametrize("mode", MODES)
def test_steps_a_resume_and_generation_give_the_stock_numbers(mode, recompute, tmp_path):
    model = tiny("gpt2", torch.float64)
    layout, options = offloaded(model, mode, recompute)

    def train():
        engine = plait.Engine(model, layout=layout, **options)
        assert all(shard.is_pinned() for shard in engine.optimizer.param_groups[0]["params"])
        engine.step(BATCHES[0])
        engine.save(tmp_path / "saved")
        engine = plait.Engine(model, layout=replace(layout, device_memory="all"), **options)
        engine.load(tmp_path / "saved")
        for batch in BATCHES[1:]:
            engine.step(batch)
        return new_tokens(engine, prompts(), **GREEDY), engine.full_state_dict()

    tokens, weights = on_gpus(train, ranks=1)
    expected = train_reference(model, BATCHES, clip=0.1)
    assert_same_weights(weights, expected)
    assert tokens == reference_tokens(expected, prompts(), **GREEDY)


@pytest.mark.real_gpu("memory")
@pytest.mark.parametrize("recompute", [0, 1])
@pytest.mark.parametrize("mode", MODES)
def test_the_device_holds_less_than_the_state(mode, recompute):
    model = tiny("gpt2", torch.float64, n_layer=8, n_embd=384)
    layout, options = offloaded(model, mode, recompute)

    def train():
        engine = plait.Engine(model, layout=layout, **options)
        for batch in BATCHES[:2]:
            engine.step(batch)
        return torch.cuda.max_memory_allocated(), engine.full_state_dict()

    peak, weights = on_gpus(train, ranks=1)
    assert_same_weights(weights, train_reference(model, BATCHES[:2], clip=0.1))
    assert peak < (1.2 if mode == "auto" else 0.8) * 32 * count_parameters(model)


@pytest.mark.parametrize("mode", MODES[:2])
def test_weights_are_uploaded_in_the_dtype_of_the_computation(mode):
    def train():
        engine = plait.Engine(tiny("llama"), layout=Layout(offload=mode), optimizer=adamw, precision="bf16")
        with mock.patch.object(CopyStreams, "upload", autospec=True, side_effect=CopyStreams.upload) as upload:
            engine.step(ragged())
        return {(source.dtype, source.is_pinned()) for call in upload.call_args_list for source in call.args[1]}

    assert on_gpus(train, ranks=1) == {(torch.bfloat16, True)}


def test_a_save_on_a_host_without_room_holds_one_tensor_at_a_time(tmp_path):
    def save():
        engine, copies, held = plait.Engine(tiny("llama"), optimizer=adamw), weakref.WeakSet(), []
        engine.step(ragged())

        def watched(value, file, save=torch.save):
            if isinstance(value, torch.Tensor):
                copies.add(value.untyped_storage())
                held.append(len(copies))
            save(value, file)

        with (
            mock.patch.object(checkpointer, "free_memory", lambda device: 0),
            mock.patch.object(torch, "save", watched),
        ):
            assert engine.save(tmp_path / "saved", wait=False).done()
        loaded = plait.Engine(tiny("llama", seed=1))
        loaded.load(tmp_path / "saved")
        assert_bit_equal(loaded.full_state_dict(), engine.full_state_dict())
        return held

    assert on_gpus(save, ranks=1) == [1] * 3 * len(list(tiny("llama").parameters()))
