"""Offloaded activations give the same bits, leave the device, and reuse a bounded part of the host's memory."""

import gc
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

import plait
from plait import Layout
from plait.config.layout import SCHEDULES
from plait.distributed import memory
from plait.distributed.sync import all_gather_call
from plait.errors import PlaitError, Refusal
from plait.parallel import activation_offload
from plait.parallel.activation_offload import ActivationOffload
from plait.parallel.recompute import checkpoint_modules
from tests.engine import test_sequential
from tests.parallel.test_shared_state import Borrowing, gemma3n, gemma4
from tests.support.batches import ragged
from tests.support.hybrids import hybrid
from tests.support.marks import layout_id, sweep_only
from tests.support.models import tiny, tiny_config
from tests.support.parity import adamw, assert_bit_equal, logged_warnings, measure_engine, on_ranks

OFFLOADED = Layout(recompute=1, offload_activations=True, micro_batch_tokens=32)
PAGE = 1000
"""Tensors end in the middle of such pages, and numbers lie across their ends."""


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(activation_offload, "PAGE_BYTES", PAGE)


def watching_stores():
    """Each call's last argument is what a block has saved. The spy keeps that alive."""
    return mock.patch.object(ActivationOffload, "store", autospec=True, side_effect=ActivationOffload.store)


def assert_offload_changes_no_bit(model, layout, batch=None, device="cpu", **options):
    layout = replace(layout, recompute=layout.recompute or 1, micro_batch_tokens=layout.micro_batch_tokens or 32)

    def compare():
        def measure(offloads):
            own = replace(layout, offload_activations=offloads)
            return measure_engine(model, own, batch or ragged(), device=device, **options)

        has_left, originals = [], weakref.WeakKeyDictionary()
        store, fetch = ActivationOffload.store, ActivationOffload.fetch

        def watched_store(offload, saved):
            originals[saved] = [weakref.ref(tensor.untyped_storage()) for tensor in saved.tensors]
            store(offload, saved)

        def watched_fetch(offload, saved):
            tensors = fetch(offload, saved)
            # A pipeline holds a stage's input, and the last block's tensors are needed before they are freed.
            held = [
                own()
                for own in originals[saved]
                if own() is not None and all(own() is not each.untyped_storage() for each in tensors)
            ]
            has_left.append(bool(saved.pages) and (not held or saved.previous() is None))
            return tensors

        expected = measure(False)
        with (
            mock.patch.object(activation_offload, "PAGE_BYTES", PAGE),
            mock.patch.multiple(ActivationOffload, store=watched_store, fetch=watched_fetch),
        ):
            measured = measure(True)
        return measured, expected, all_gather_call("has left", lambda: has_left)

    measured, expected, by_rank = on_ranks(layout.ranks, compare, device=device)
    assert all(has_left and all(has_left) for has_left in by_rank), by_rank
    assert (measured.loss, measured.grad_norm) == (expected.loss, expected.grad_norm)
    assert_bit_equal(measured.gradients, expected.gradients)


@pytest.mark.parametrize(
    "layout",
    [
        Layout(recompute=0.5),
        Layout(tile_tokens=8),
        Layout(pipeline=2, pipeline_schedule="zero-bubble"),
        pytest.param(Layout(context=2, zero=3, offload="parameters"), marks=pytest.mark.slow),
        *sweep_only(Layout(pipeline=2, pipeline_schedule=name) for name in SCHEDULES if name != "zero-bubble"),
        *sweep_only([Layout(tensor=2, sequence_parallel=True), Layout(tensor=4, tensor_mode="2d")]),
        *sweep_only([Layout(data=2, zero=3), Layout(context=2, tensor=2, pipeline=2, sequence_parallel=True)]),
    ],
    ids=layout_id,
)
def test_layouts_with_dropout(layout):
    assert_offload_changes_no_bit(tiny("gpt2", n_layer=4, resid_pdrop=0.2, attn_pdrop=0.2), layout)


def borrowing():
    return Borrowing(tiny_config("llama", attn_implementation="eager"))


@pytest.mark.parametrize(
    ("make", "layout", "options"),
    [
        pytest.param(borrowing, Layout(), {}, id="shared lists"),
        pytest.param(lambda: tiny("llama"), Layout(), {"lora": {"rank": 2}, "precision": "bf16"}, id="lora"),
        pytest.param(tiny, Layout(), {"lora": {"rank": 2}, "quantize": "nf4"}, id="qlora", marks=pytest.mark.sweep),
        pytest.param(gemma4, Layout(pipeline=3), {}, id="shared keys", marks=pytest.mark.sweep),
        pytest.param(gemma3n, Layout(), {}, id="several streams", marks=pytest.mark.sweep),
        pytest.param(lambda: hybrid("qwen3_5_text"), Layout(), {}, id="hybrid", marks=pytest.mark.sweep),
        pytest.param(lambda: tiny("mixtral"), Layout(data=2, expert=2), {}, id="experts", marks=pytest.mark.sweep),
    ],
)
def test_models(make, layout, options):
    assert_offload_changes_no_bit(make(), layout, **options)


def test_layers_that_pass_tuples_and_write_into_their_inputs():
    assert_offload_changes_no_bit(test_sequential.layers(), Layout(), loss=test_sequential.loss, precision="fp64")


class Streams(nn.Linear):
    """Takes two activations by keyword, beside what all blocks share."""

    def forward(self, *, hidden, residual, table, embedded, own_input):
        return super().forward(hidden * table + embedded + own_input).tanh(), residual + hidden


def run_streams(offload, after_forward=lambda inputs: None):
    torch.manual_seed(0)
    blocks, leaf = [Streams(8, 8) for _ in range(4)], torch.randn(8, 50, requires_grad=True)
    checkpoint_modules(blocks, torch.float32, offload=offload)
    hidden, residual, embedded, per_layer = (leaf * 2).T, (leaf * 3).T, (leaf * 4).T, leaf.T[..., None] * torch.rand(4)
    table, inputs = torch.rand(50, 8), []
    for block, own_input in zip(blocks, per_layer.unbind(-1), strict=True):
        inputs.append([weakref.ref(tensor.untyped_storage()) for tensor in (hidden, residual)])
        hidden, residual = block(hidden=hidden, residual=residual, table=table, embedded=embedded, own_input=own_input)
    after_forward(inputs)
    loss = (hidden * residual).sum()
    return [torch.autograd.grad(loss, leaf, retain_graph=True)[0] for _ in range(2)]


def test_a_blocks_own_inputs_leave_the_device_and_shared_ones_are_not_copied_for_each():
    def only_the_last_are_alive(inputs):
        assert [[own() is not None for own in block] for block in inputs] == [[False] * 2] * 3 + [[True] * 2]

    with watching_stores() as store:
        gradients = run_streams(ActivationOffload(torch.device("cpu")), only_the_last_are_alive)
    # Two tensors of 1,600 bytes each. That blocks share `embedded` shows only at the second.
    assert [len(call.args[1].pages) for call in store.call_args_list] == [5, 4, 4, 4]
    assert all(map(torch.equal, gradients, run_streams(None)))


def test_an_input_that_a_block_overwrites_is_an_error_as_without_offload():
    block = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(2, 2))
    checkpoint_modules([block], torch.float32, offload=ActivationOffload(torch.device("cpu")))
    with pytest.raises(PlaitError, match="changed in place"):
        block(torch.randn(2, requires_grad=True) * 2).sum().backward()


def test_micro_batches_of_any_length_reuse_the_pages_of_the_longest():
    engine = plait.Engine(tiny("llama"), layout=OFFLOADED, optimizer=adamw)
    pool = engine._model.activation_offload.pool
    for lengths in [(7, 20, 31), (31, 30, 29, 17, 5, 18), (3,)]:
        engine.step(ragged(lengths))
    assert pool.nbytes == len(pool.free) * PAGE == 3 * 3 * PAGE  # 3 blocks, each with at most 31 * 24 * 4 bytes


def test_pages_that_adjoin_take_one_copy():
    pool = ActivationOffload(torch.device("cpu")).pool
    pool.free += pool.take(3 * PAGE)
    first, second = pool.take(PAGE), pool.take(1)
    pool.free += first
    pages = pool.take(4 * PAGE)  # the first and third of the old allocation, and two new ones
    assert [len(buffer) for buffer in pool.buffers(pages)] == [PAGE, PAGE, 2 * PAGE]
    assert pool.nbytes == len({*pages, *second}) * PAGE == 5 * PAGE


def test_an_error_in_the_middle_of_a_pass_leaks_nothing():
    def fail(_):
        raise torch.OutOfMemoryError("planted")

    def in_backward(module, args, output):
        output.register_hook(fail)

    engine, untouched = (plait.Engine(tiny("llama"), layout=OFFLOADED, optimizer=adamw) for _ in range(2))
    offload, block = engine._model.activation_offload, engine._model.blocks[1]
    for hook in (lambda *_: fail(None), in_backward):
        with block.register_forward_hook(hook), pytest.raises(torch.OutOfMemoryError) as caught:
            engine.step(ragged())
        assert 0 < offload.pool.nbytes == len(offload.pool.free) * PAGE  # while the traceback holds the graph
        del caught
    gc.collect()
    assert offload.pool.nbytes == len(offload.pool.free) * PAGE
    for each in (engine, untouched):
        each.step(ragged())
    assert_bit_equal(engine.full_state_dict(), untouched.full_state_dict())


@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_what_the_host_has_no_room_for_stays_on_the_device(offload):
    def train(has_limit):
        layout = replace(OFFLOADED, offload=offload, offload_activations=has_limit)
        engine = plait.Engine(tiny("llama"), layout=layout, optimizer=adamw)
        activations, state = engine._model.activation_offload, 8 * sum(map(torch.numel, tiny("llama").parameters()))

        def free_memory(device):
            to_come = state if offload != "none" and not engine.optimizer.state else 0
            return activation_offload.HOST_MARGIN * 10**6 + to_come + 7 * PAGE - activations.pool.nbytes

        with mock.patch.multiple(memory, free_memory=free_memory, capacity=lambda device: 10**6):
            for _ in range(2):
                engine.step(ragged((31, 31)))
                assert not has_limit or activations.pool.nbytes == 6 * PAGE  # two of the three blocks
        return engine.full_state_dict()

    with logged_warnings() as said:
        assert_bit_equal(train(has_limit=True), train(has_limit=False))
    assert sum("the rest stay on the device" in warning for warning in said) == 1


def test_offload_without_recompute_is_refused_unless_the_plan_recomputes_or_nothing_trains():
    layout = replace(OFFLOADED, recompute=0)
    with pytest.raises(Refusal, match=r"no block is recomputed. Set layout\.recompute=1"):
        plait.Engine(tiny("llama"), layout=layout, optimizer=adamw)
    plait.Engine(tiny("llama"), layout=layout)

    def plan(plan):
        for name in ("model.layers.0", "model.layers.0.mlp", "model.layers.2.mlp"):
            plan[name].recompute()

    with watching_stores() as store:
        plait.Engine(tiny("llama"), layout=layout, optimizer=adamw, plan=plan).step(ragged((9,)))
    assert store.call_count == 2  # the first MLP lies inside a recomputed block
