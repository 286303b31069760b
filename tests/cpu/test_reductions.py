"""How large FSDP units travel on the CPU: beside compute, from rank to rank, and with nothing held twice."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import plait
from plait import Layout
from plait.compat import fsdp
from plait.cpu import gloo, peer_memory, threads
from plait.distributed.recovery import gather_after_failure
from plait.errors import RankLost
from plait.parallel import sharding
from tests.support.batches import ragged
from tests.support.marks import sweep_only
from tests.support.models import tiny
from tests.support.parity import (
    adamw,
    assert_bit_equal,
    assert_same,
    assert_same_weights,
    measure_engine,
    measure_reference,
    on_ranks,
    train_reference,
)

FP64 = {"precision": "fp64", "device": "cpu"}
LAYERS = 3


def all_units_large():
    return patch.object(gloo, "MIN_UNBUFFERED_NUMEL", 1)


def over_tcp():
    return patch.object(peer_memory, "_namespace", lambda: (dist.get_rank(), 1))


def events_of_a_step(model, layout):
    """In order: each block's backward, and each reduction's start and end, by the block's number."""
    events, reduction = [], gloo.LargeUnits._reduction

    def recorded(self, param_group, *args):
        number = layers.index(param_group.modules[0]) if param_group.modules[0] in layers else "root"
        events.append(("start", number))
        yield from reduction(self, param_group, *args)
        events.append(("end", number))

    def note(number):
        return lambda _, args, output: output.register_hook(lambda _: events.append(("backward", number))) and None

    # ZeRO-3 spends memory on overlap only where gloo has a core to move the bytes with.
    with all_units_large(), patch.object(gloo, "can_overlap", lambda: layout.zero == 3):
        engine = plait.Engine(model, layout=layout, optimizer=adamw, **FP64)
    layers = [*map(engine._model.modules.get, engine._model.partition.layers)]
    for number, layer in enumerate(layers):
        layer.mlp.register_forward_hook(note(number))
    with patch.object(gloo.LargeUnits, "_reduction", recorded):
        engine.step(ragged())
    return events, engine.full_state_dict()


@pytest.mark.parametrize(
    ("ranks", "stages"), [(2, range(4)), pytest.param(4, [1, 2, 3], marks=pytest.mark.slow)], ids=["zero", "hsdp"]
)
def test_a_blocks_reduction_runs_while_the_next_ones_compute(ranks, stages):
    model = tiny("llama", torch.float64, num_hidden_layers=LAYERS)
    layouts = [Layout(data=ranks, replicas=ranks // 2, zero=zero, micro_batch_tokens=16) for zero in stages]
    expected = train_reference(model, [ragged()])
    for events, weights in on_ranks(ranks, lambda: [events_of_a_step(model, layout) for layout in layouts]):
        assert events[-11:] == [
            *[("backward", 2), ("start", 2), ("backward", 1), ("start", 1), ("backward", 0), ("end", 2), ("start", 0)],
            *[("end", 1), ("end", 0), ("start", "root"), ("end", "root")],
        ]
        assert_same_weights(weights, expected)


def test_ranks_on_one_machine_send_only_addresses_and_get_the_bits_that_tcp_gives():
    model, layout = tiny("gpt2", torch.float64, n_layer=2), Layout(data=3, zero=1)

    def measure(transport):
        with all_units_large(), transport, patch.object(dist, "isend", wraps=dist.isend) as send:
            gradients = measure_engine(model, layout, ragged(), **FP64).gradients
        return gradients, sum(call.args[0].dtype == torch.float64 for call in send.call_args_list)

    def both():
        return peer_memory.readable_processes(dist.group.WORLD), measure(nullcontext()), measure(over_tcp())

    processes, (direct, sent_directly), (by_tcp, sent_by_tcp) = on_ranks(3, both)
    assert_bit_equal(direct, by_tcp)
    assert sent_by_tcp and bool(sent_directly) == (processes is None)


def test_all_ranks_use_tcp_if_one_may_not_read_and_a_failed_read_is_an_error():
    def run():
        forbidden = patch.object(peer_memory, "_process_vm_readv", lambda: lambda *_: -1)
        with forbidden if dist.get_rank() else nullcontext():
            assert peer_memory.readable_processes(dist.group.WORLD) is None
        with forbidden, pytest.raises(RankLost, match="failed or ended"):
            peer_memory.read(0, 0, torch.empty(1))

    on_ranks(2, run)


@pytest.mark.parametrize("zero", [0, 1, 2])
def test_a_shard_lies_inside_the_gathered_weight_and_outlasts_the_release_of_the_others(zero):
    model, batches = tiny("gpt2", torch.float64, n_layer=1, vocab_size=701), [ragged(seed=seed) for seed in range(2)]

    def run():
        with all_units_large():
            engine = plait.Engine(model, layout=Layout(data=2, zero=zero), optimizer=adamw, **FP64)
        data_parallel = engine._model.data_parallel
        for batch in batches:
            engine.step(batch)
            data_parallel.release_others_shards()
        for managed in (own for unit in data_parallel._units.values() for own in fsdp.managed_params(unit)):
            shard, gathered = managed.parameter.to_local(), managed._managed.unsharded_param
            assert shard.untyped_storage().data_ptr() == gathered.untyped_storage().data_ptr()
        return engine.full_state_dict()

    assert_same_weights(on_ranks(2, run), train_reference(model, batches))


@pytest.mark.slow
def test_a_failure_amid_reductions_frees_the_other_rank_and_leaves_the_weights_whole():
    model = tiny("llama", torch.float64, num_hidden_layers=LAYERS)

    def fail(_):
        raise torch.OutOfMemoryError("planted")

    def run():
        with all_units_large():
            engine = plait.Engine(model, layout=Layout(data=2, zero=1), optimizer=adamw, **FP64)
        engine.step(ragged())
        if engine.rank == 1:
            first = engine._model.modules[engine._model.partition.layers[0]]
            first.mlp.register_forward_hook(lambda _, args, output: output.register_hook(fail) and None)
        with pytest.raises(RuntimeError) as caught:
            engine.step(ragged(seed=1))
        assert "planted" in str(gather_after_failure(caught.value, None)[0])
        return engine.full_state_dict()

    assert_same_weights(plait.launch(run, 2, device="cpu", hang_timeout=20), train_reference(model, [ragged()]))


def test_gloos_threads_stop_preempting_a_rank_with_one_thread():
    def run():
        names = {int(path.parent.name): path.read_text() for path in Path("/proc/self/task").glob("*/comm")}
        loops = [thread for thread, name in names.items() if name.startswith("gloo_tcp_loop")]
        with (
            patch("torch.get_num_threads", lambda: 1),
            patch("os.sched_getscheduler", lambda _: os.SCHED_OTHER),
            patch("os.sched_setscheduler") as changed,
        ):
            threads.keep_gloo_from_preempting()
        assert loops and sorted(call.args[0] for call in changed.call_args_list) == sorted(loops)

    on_ranks(2, run)


def test_tied_gradients_are_summed_between_stages_in_bounded_buckets():
    model, most = tiny("gpt2", torch.float64, n_layer=2), 4096

    def run():
        with (
            patch.dict(sharding.SUM_BYTES, cpu=most),
            patch.object(sharding, "all_to_all", wraps=sharding.all_to_all) as exchange,
        ):
            measured = measure_engine(model, Layout(pipeline=2), ragged(), **FP64)
        return measured, [sum(tensor.nbytes for _, tensor in call.args[0]) for call in exchange.call_args_list]

    measured, sent = on_ranks(2, run)
    assert_same(measured, measure_reference(model, ragged()), 1e-10)
    assert max(sent) <= most < sum(sent)


@pytest.mark.parametrize(
    "layout",
    sweep_only(
        [
            *(Layout(data=2, pipeline=2, zero=zero, pipeline_schedule="zero-bubble") for zero in (1, 2)),
            Layout(data=2, pipeline=2, zero=1, pipeline_schedule="interleaved"),
            Layout(data=2, tensor=2, zero=2, recompute=1),
            Layout(data=2, context=2, zero=1),
            Layout(data=4, expert=2, zero=1),
            Layout(data=4, expert=2, replicas=2, zero=2),
        ]
    ),
    ids=str,
)
def test_large_units_under_the_other_axes(layout):
    model = tiny("mixtral" if layout.expert > 1 else "llama", torch.float64, num_hidden_layers=4)

    def run():
        with all_units_large():
            return measure_engine(model, replace(layout, micro_batch_tokens=16), ragged(), **FP64)

    assert_same(on_ranks(4, run), measure_reference(model, ragged()), 1e-10)
