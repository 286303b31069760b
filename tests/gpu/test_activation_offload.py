"""Activation offload on GPUs: the same bits, no races, no host syncs, and device memory that depth doesn't add to."""

from unittest import mock

import pytest
import torch

import plait
from benchmarks.gpu import longest_row
from benchmarks.gpu.workloads import Workload
from plait import Layout, fast_paths
from plait.distributed.sync import all_gather_call
from plait.fast_paths import FastPath
from plait.kernels import flash, lm_head
from plait.parallel import activation_offload
from plait.parallel import compile as compiling
from plait.parallel.cpu_offload import CopyStreams
from tests.gpu.test_budgets import most_waits, small
from tests.support.batches import ragged
from tests.support.gpu import on_gpus, tiny_with_head_dim
from tests.support.live_bytes import LiveBytes
from tests.support.marks import layout_id, sweep_except, sweep_only
from tests.support.parity import adamw, assert_bit_equal, cross_entropy, measure_engine

pytestmark = pytest.mark.gpu

OFFLOADED = {"recompute": 1, "offload_activations": True}


def with_small_sizes():
    """Short rows then keep attention's output and fill several pages. The pool undoes this after the call."""
    flash.MIN_SAVED_SEQLEN, activation_offload.PAGE_BYTES = 8, 2**10


@pytest.mark.emulated  # flash attention's backward adds in no fixed order on a real GPU
@pytest.mark.parametrize(
    ("is_compiled", "options"),
    [
        (False, {}),
        pytest.param(True, {"lora": {"rank": 2}}, marks=pytest.mark.slow),
        pytest.param(False, {"lora": {"rank": 2}, "quantize": "nf4"}, marks=pytest.mark.sweep),
    ],
    ids=["eager", "compiled lora", "qlora"],
)
def test_the_gradients_have_the_same_bits(is_compiled, options):
    model, batch = (
        tiny_with_head_dim(8, "gpt2", resid_pdrop=0.2, scale_attn_by_inverse_layer_idx=False),
        ragged((29, 31)),
    )

    def measure():
        with_small_sizes()
        if is_compiled:
            compiling._MIN_PARAMETERS = compiling._MIN_TOKENS = 0
        layouts = (small(recompute=1, offload_activations=offloads) for offloads in (False, True))
        measured = [measure_engine(model, layout, batch, precision="bf16", **options) for layout in layouts]
        return *measured, fast_paths.state.record.ran, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    expected, measured, ran, graphs = on_gpus(measure, ranks=1, self_tests=False)
    assert {FastPath.KEPT_ATTENTION, FastPath.OFFLOAD_OVERLAP} <= ran
    assert (FastPath.COMPILE in ran, graphs) == (is_compiled, is_compiled)
    assert measured.loss == expected.loss
    assert_bit_equal(measured.gradients, expected.gradients)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "fields", [{}, pytest.param({"context": 2, "offload_activations": True}, marks=pytest.mark.sweep)], ids=str
)
def test_recomputed_attention_gives_the_same_bits(fields):
    model, batch = tiny_with_head_dim(8), ragged((29, 31))

    def measure(again):
        with_small_sizes()
        measured = measure_engine(
            model, small(recompute=1, recompute_attention=again, **fields), batch, precision="bf16"
        )
        return measured, FastPath.KEPT_ATTENTION in fast_paths.state.record.ran

    (measured, has_kept), (expected, has_kept_without) = on_gpus(
        lambda: [measure(True), measure(False)], ranks=fields.get("context", 1), self_tests=False
    )
    assert (has_kept, has_kept_without) == (False, True)
    assert measured.loss == expected.loss
    assert_bit_equal(measured.gradients, expected.gradients)


def races_under(layout, plant=None):
    def run():
        from tests.emulator.races import watching

        with_small_sizes()
        model = tiny_with_head_dim(8, num_hidden_layers=1 + 2 * layout.pipeline, tie_word_embeddings=False)
        engine = plait.Engine(model, layout=layout, optimizer=adamw)
        if plant:
            mock.patch.object(*plant).start()
        with watching() as races:
            engine.step(ragged((20, 31, 26) * layout.data_ranks))
        return set().union(*all_gather_call("races", lambda: races))

    return on_gpus(run, layout.ranks, self_tests=False)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "layout",
    [
        small(**OFFLOADED, offload="parameters"),
        *sweep_only(small(**OFFLOADED, pipeline=2, pipeline_schedule=name) for name in ("gpipe", "interleaved")),
        *sweep_only([small(**OFFLOADED, context=2, zero=3)]),
    ],
    ids=layout_id,
)
def test_there_is_no_race(layout):
    assert races_under(layout) == set()


@pytest.mark.emulated
@pytest.mark.slow
def test_a_missing_wait_is_found():
    assert races_under(small(**OFFLOADED), (CopyStreams, "arrived", lambda own, underway: underway.buffers))


@pytest.mark.parametrize("pipeline", sweep_except([1, 2], 1))
def test_the_host_waits_no_more_often(pipeline):
    assert len(waits := most_waits(tiny_with_head_dim(8), small(**OFFLOADED, pipeline=pipeline))) <= 2, waits


def bytes_per_token(layers, lengths=(512, 1024), **fields):
    """How the most that the device holds in a step grows with the length of its one row."""
    model = tiny_with_head_dim(8, num_hidden_layers=layers, hidden_size=48, intermediate_size=192)
    engine = plait.Engine(model, layout=Layout(data=1, **fields), optimizer=adamw, precision="bf16")
    engine.step(ragged((9,)))  # the optimizer makes its state
    peaks = []
    for length in lengths:
        with LiveBytes("cuda") as live:
            live.peak = 0
            engine.step(ragged((length,)))
        peaks.append(live.peak)
    return (peaks[1] - peaks[0]) / (lengths[1] - lengths[0])


@pytest.mark.slow
def test_with_tiles_a_longer_row_costs_a_deep_model_what_it_costs_one_block_and_its_prefetch():
    def measure():
        with_small_sizes()
        lm_head._CHUNK_LOGITS["cuda"] = 97 * 256
        offloaded = [bytes_per_token(layers, **OFFLOADED, tile_tokens=256) for layers in (3, 6)]
        return *offloaded, bytes_per_token(1, recompute=1, tile_tokens=256)

    shallow, deep, one_block = on_gpus(measure, ranks=1, self_tests=False)
    prefetched = 2 * 48 + 2 * 48 + 4 * 6  # the next block's input, attention output and logsumexp
    assert shallow == deep <= one_block + prefetched, (shallow, deep, one_block)


def test_recomputed_attention_frees_each_blocks_output_and_logsumexp():
    layers, tokens = 3, 32
    model = tiny_with_head_dim(8, num_hidden_layers=layers, hidden_size=48)

    def held_after_forward(again):
        with_small_sizes()
        layout, held = Layout(data=1, recompute=1, recompute_attention=again), []
        engine = plait.Engine(model, layout=layout, optimizer=adamw, precision="bf16")

        def loss(out, rows):
            held.append(sum(storage.nbytes() for storage in live.storages))
            return cross_entropy(out, rows)

        with LiveBytes("cuda") as live:
            engine.step(ragged((tokens,)), loss)
        return held[0]

    freed = on_gpus(lambda: held_after_forward(False) - held_after_forward(True), ranks=1, self_tests=False)
    assert freed == layers * (tokens * (2 * 48 + 4 * 6) + 16)  # the kernel also returns its seed and offset


@pytest.mark.parametrize(("limit", "most", "found"), [(1000, 4096, 992), (70, 4096, 64), (9, 4096, 0), (999, 700, 700)])
def test_the_benchmark_bisects_to_the_longest_row(limit, most, found):
    assert longest_row.longest(lambda length: length <= limit, start=128, step=32, most=most) == found


class SmallDevice(LiveBytes):
    def __init__(self, capacity):
        super().__init__("cuda")
        self._capacity = capacity

    def __torch_dispatch__(self, *args, **kwargs):
        self.peak = 0
        result = super().__torch_dispatch__(*args, **kwargs)
        if self.peak > self._capacity:
            raise torch.OutOfMemoryError("The small device is full.")
        return result


@pytest.mark.sweep
def test_the_benchmark_finds_a_longer_row_with_offload():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 8, "head_dim": 8}
    workload = Workload(sizes | {"num_attention_heads": 4, "num_key_value_heads": 2}, 1, 2048, lora=True)

    def search(name):
        with_small_sizes()
        layout = Layout(recompute=1, **longest_row.SETTINGS[name])
        with SmallDevice(10**6):
            return longest_row.longest_row(workload, layout, start=288, step=144)

    without, offloaded = on_gpus(lambda: [search("recompute"), search("offload")], ranks=1, self_tests=False)
    assert 0 < without < offloaded < workload.length
