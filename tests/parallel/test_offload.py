"""Offload moves tensors and changes no number. Released buffers are poisoned, so that any later use would show."""

from dataclasses import replace
from math import nan
from unittest import mock

import pytest
import torch

import plait
from plait import Layout
from plait.config.layout import SCHEDULES
from plait.cpu import gloo
from plait.engine.checkpoint import checkpointer
from plait.engine.generation import generator
from plait.models.structure import count_parameters
from plait.parallel import cpu_offload
from plait.parallel.cpu_offload import _place_units
from tests.support.adapters import make_peft_model, measure_peft
from tests.support.batches import ragged
from tests.support.generation import GREEDY, new_tokens, prompts, reference_tokens
from tests.support.marks import sweep_except
from tests.support.models import tiny
from tests.support.parity import (
    adamw,
    assert_bit_equal,
    assert_replicas_are_bit_equal,
    assert_same,
    assert_same_weights,
    logged_warnings,
    measure_engine,
    measure_reference,
    on_ranks,
    train_reference,
)

pytestmark = pytest.mark.slow

MODES = ("optimizer", "parameters", "auto")
FP64 = {"precision": "fp64", "device": "cpu"}
BATCHES = [ragged(seed=seed) for seed in range(3)]
LAYOUTS = {
    "alone": [Layout(zero=0), Layout(recompute=1)],
    "zero": [Layout(data=2, zero=zero, recompute=zero % 2) for zero in range(4)],
    "replicas": [Layout(data=4, replicas=2, zero=3)],
    "tensor": [Layout(tensor=3, sequence_parallel=True)],
    "2d": [Layout(tensor=4, tensor_mode="2d", recompute=1)],
    "3d": [Layout(tensor=8, tensor_mode="3d")],
    "pipeline": [Layout(pipeline=2, pipeline_schedule=schedule) for schedule in SCHEDULES],
    "all": [Layout(data=2, tensor=2, pipeline=2, zero=3, recompute=0.5)],
}


def poisoned(ranks, function, fewest_direct=gloo.MIN_UNBUFFERED_NUMEL):
    def run():
        with (
            mock.patch.object(cpu_offload, "free_storage", lambda buffer: buffer.fill_(nan)),
            mock.patch.object(gloo, "MIN_UNBUFFERED_NUMEL", fewest_direct),
        ):
            return function()

    return on_ranks(ranks, run)


def offloaded(layout, mode, **changes):
    return replace(layout, offload=mode, micro_batch_tokens=16, **changes)


def units_on_host(engine):
    return engine._model.data_parallel.offload._units


@pytest.mark.parametrize("axis", sweep_except(LAYOUTS, "alone", "all"))
def test_clipped_steps_of_several_micro_batches_give_the_stock_weights(axis):
    model = tiny("gpt2", torch.float64, n_layer=4)

    def train(layout):
        engine = plait.Engine(model, layout=layout, optimizer=adamw, clip=0.1, **FP64)
        for batch in BATCHES[:2]:
            engine.step(batch)
        assert_replicas_are_bit_equal(engine)
        return engine.full_state_dict()

    layouts = [offloaded(layout, mode) for layout in LAYOUTS[axis] for mode in MODES]
    layouts = layouts[1:] if axis == "all" else layouts
    expected = train_reference(model, BATCHES[:2], clip=0.1)
    for weights in poisoned(layouts[0].ranks, lambda: [*map(train, layouts)]):
        assert_same_weights(weights, expected)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_narrow_precisions_give_the_bits_of_no_offload(precision):
    def train(mode):
        layout = offloaded(Layout(zero=3), mode)
        engine = plait.Engine(tiny("llama"), layout=layout, optimizer=adamw, precision=precision, device="cpu")
        return [engine.step(batch).loss for batch in BATCHES], engine.full_state_dict()

    (losses, weights), *others = poisoned(1, lambda: [*map(train, ("none", *MODES))])
    for other_losses, other_weights in others:
        assert other_losses == losses
        assert_bit_equal(other_weights, weights)


@pytest.mark.parametrize("mode", MODES[:2])
def test_lora_and_idle_experts(mode, tmp_path):
    expected = measure_peft(make_peft_model(tiny("llama", torch.float64), tmp_path), ragged())
    layout, mixture, row = offloaded(Layout(data=2), mode), tiny("mixtral", torch.float64), ragged((3,))

    def measure():
        with_lora = measure_engine(tiny("llama", torch.float64), layout, ragged(), lora={"adapter": tmp_path}, **FP64)
        return with_lora, measure_engine(mixture, layout, row, **FP64)

    for measured, stock in zip(poisoned(2, measure), (expected, measure_reference(mixture, row)), strict=True):
        assert_same(measured, stock, 1e-10)


def blocks_on_the_device():
    with mock.patch.object(gloo, "MIN_UNBUFFERED_NUMEL", 1):
        layout = Layout(offload="parameters", recompute=1)
        engine = plait.Engine(tiny(n_layer=6), layout=layout, optimizer=adamw, **FP64)
    blocks, seen = [unit for name, unit in units_on_host(engine).items() if name], []

    def look(*_):
        seen.append([number for number, unit in enumerate(blocks) if unit._coming or unit._copy])

    for unit in blocks:
        unit.module.mlp.register_forward_pre_hook(look)
    engine.step(ragged())
    return seen


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_device_holds_two_blocks_at_most_and_each_is_sent_ahead(ranks):
    assert on_ranks(ranks, blocks_on_the_device) == [[1], [2], [3], [4], [5], [], [4], [3], [2], [1], [0], []]


@pytest.mark.parametrize(("mode", "uploads"), [("optimizer", 1), ("parameters", 8)])
def test_how_often_a_block_is_sent_for_four_micro_batches(mode, uploads):
    engine = plait.Engine(tiny(), layout=offloaded(Layout(zero=3), mode), optimizer=adamw, **FP64)
    first = next(iter(units_on_host(engine)["model.transformer.h.0"].shards.values())).master
    with mock.patch.object(
        cpu_offload.CopyStreams, "upload", autospec=True, side_effect=cpu_offload.CopyStreams.upload
    ) as sent:
        engine.step(ragged((16,) * 4))
    assert sum(call.args[1][0] is first for call in sent.call_args_list) == uploads


def test_auto_keeps_more_on_the_device_the_more_there_is():
    model = tiny("gpt2", torch.float64, n_layer=8, n_embd=48)
    state, expected, left = 32 * count_parameters(model), train_reference(model, BATCHES), []
    for share in (0.1, 1.2, 3):
        layout = offloaded(Layout(recompute=1), "auto", device_memory=int(share * state))
        engine = plait.Engine(model, layout=layout, optimizer=adamw, **FP64)
        poisoned(1, lambda engine=engine: [engine.step(batch) for batch in BATCHES])
        assert_same_weights(engine.full_state_dict(), expected)
        left.append(units_on_host(engine).values())
        assert state - sum(unit.resident_bytes for unit in left[-1]) <= share * state
    assert 9 == len(left[0]) > len(left[1]) > len(left[2]) == 0
    assert not any(unit.keeps_copy for unit in left[0])


def test_all_holders_of_a_unit_place_it_alike():
    costs = {"a": (1, 8), "b": (1, 8), "": (2, 16)}
    assert _place_units([(100, costs), (10, costs), (0, {})]) == ({"a", "b"}, {"a"})


def test_checkpoints_generation_and_an_empty_step(tmp_path):
    model = tiny("llama", torch.float64)

    def leg(number, mode):
        layout = offloaded(Layout(data=2), mode, device_memory="all" if mode == "auto" else "2KiB")
        engine = plait.Engine(tiny("llama", torch.float64, number), layout=layout, optimizer=adamw, **FP64)
        if number:
            engine.load(tmp_path / "saved")
        assert engine.step(ragged((1,))).skipped
        tokens = new_tokens(engine, prompts(), **GREEDY)
        engine.step(BATCHES[number])
        engine.save(tmp_path / "saved")
        return tokens, engine.full_state_dict()

    for number, (tokens, weights) in enumerate(poisoned(2, lambda: [leg(*each) for each in enumerate(MODES)], 1)):
        assert tokens == reference_tokens(train_reference(model, BATCHES[:number]), prompts(), **GREEDY)
        assert_same_weights(weights, train_reference(model, BATCHES[: number + 1]))


def test_a_save_waits_if_one_rank_has_no_room_for_a_copy(tmp_path):
    def save():
        engine = plait.Engine(tiny(), layout=Layout(data=2, offload="optimizer"), optimizer=adamw, **FP64)
        with (
            mock.patch.object(checkpointer, "free_memory", lambda device: 2**40 * (engine.rank == 0)),
            mock.patch.object(checkpointer._Snapshot, "copy_to_host", side_effect=MemoryError),
        ):
            return engine.save(tmp_path, wait=False).done()

    assert on_ranks(2, save)


def test_a_save_writes_the_masters_from_where_they_lie(tmp_path):
    engine = plait.Engine(tiny(), layout=Layout(offload="optimizer"), optimizer=adamw, **FP64)
    with mock.patch.object(torch, "save", wraps=torch.save) as save:
        engine.save(tmp_path)
    written = {call.args[0].data_ptr() for call in save.call_args_list if isinstance(call.args[0], torch.Tensor)}
    assert written >= {shard.data_ptr() for shard in engine.optimizer.param_groups[0]["params"]}


def test_generation_holds_no_block_both_gathered_and_as_a_copy():
    engine = plait.Engine(tiny(), layout=Layout(zero=3, offload="optimizer"), optimizer=adamw, **FP64)
    units, seen = list(units_on_host(engine).values()), []
    engine._model.root.model.lm_head.register_forward_pre_hook(lambda *_: seen.extend(own.has_copy for own in units))
    new_tokens(engine, prompts(), **GREEDY)
    assert seen and not any(seen)


def test_generation_counts_what_is_allocated_against_device_memory(monkeypatch):
    engine = plait.Engine(tiny(), layout=Layout(offload="parameters", device_memory="1GiB"), **FP64)
    assert engine._generator._has_room_for_all_weights()
    monkeypatch.setattr(generator, "allocated", lambda device: 2**30)
    assert not engine._generator._has_room_for_all_weights()


def test_memory_that_cannot_be_pinned_serves_unpinned():
    streams, runtime = cpu_offload.CopyStreams(torch.device("cpu"), overlaps=True), mock.Mock()
    runtime.cudaHostRegister.return_value = 2
    with mock.patch.object(torch.cuda, "cudart", lambda: runtime), logged_warnings() as warnings:
        assert [len(streams.host_memory(size, streams)) for size in (64, 128)] == [64, 128]
    assert ["refuses to pin" in warning for warning in warnings] == [True]


def test_a_loss_that_fails_leaves_no_gradient_behind():
    model, calls = tiny("gpt2", torch.float64), iter([True, False])
    engine = plait.Engine(model, layout=offloaded(Layout(), "parameters"), optimizer=adamw, **FP64)
    with pytest.raises(ZeroDivisionError):
        engine.step(BATCHES[1], lambda out, rows: plait.Loss(out.logprobs.sum() * (1 / next(calls)), 1))
    engine.step(BATCHES[0])
    assert_same_weights(engine.full_state_dict(), train_reference(model, BATCHES[:1]))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"offload": "cpu"}, "one of none, optimizer"),
        ({"device_memory": 80}, "24GiB"),
        ({"device_memory": "a"}, "unit"),
    ],
)
def test_bad_settings(fields, message):
    with pytest.raises(plait.Refusal, match=message):
        Layout(**fields)


def test_a_model_that_the_host_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr("plait.distributed.memory.capacity", lambda device: 4096)
    with pytest.raises(plait.Refusal, match=r"GiB of the host.*model\.lora"):
        plait.Engine(tiny(), layout=Layout(offload="optimizer"), optimizer=adamw, device="cpu")


def test_a_parameter_without_elements():
    model = tiny("gpt2", torch.float64)
    expected = train_reference(model, BATCHES[:1])
    model.transformer.h[0].nothing = torch.nn.Parameter(torch.zeros(0, 3, dtype=torch.float64))
    engine = plait.Engine(model, layout=Layout(offload="parameters"), optimizer=adamw, **FP64)
    engine.step(BATCHES[0])
    assert_same_weights(engine.full_state_dict(), expected)
