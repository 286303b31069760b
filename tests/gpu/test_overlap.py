"""A block's gradients are reduced on a stream of their own, which compute waits for only after the next block."""

from unittest.mock import patch

import pytest
import torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group

import plait
from plait import Layout
from tests.support.batches import ragged
from tests.support.gpu import on_gpus, tiny_with_head_dim
from tests.support.parity import adamw

pytestmark = pytest.mark.gpu

LAYERS = 3


def events_of_a_step(model, layout):
    engine = plait.Engine(model, layout=layout, optimizer=adamw)
    compute, events, ends = torch.cuda.current_stream(), [], {}
    reduce, wait_event = _fsdp_param_group.foreach_reduce, type(compute).wait_event

    def start(*args):
        results, number = reduce(*args), LAYERS - 1 - sum(kind == "start" for kind, _ in events)
        assert compute != args[3]  # the reduce-scatter's stream
        events.append(("start", number))
        ends.update({id(each): (each, number) for each in results if hasattr(each, "record")})
        return results

    def wait(stream, event):
        if stream == compute and id(event) in ends:
            events.append(("wait", ends[id(event)][1]))
        return wait_event(stream, event)

    def note(number):
        return lambda _, args, output: output.register_hook(lambda _: events.append(("backward", number))) and None

    for number, name in enumerate(engine._model.partition.layers):
        engine._model.modules[name].mlp.register_forward_hook(note(number))
    with patch.object(_fsdp_param_group, "foreach_reduce", start), patch.object(type(compute), "wait_event", wait):
        engine.step(ragged())
    return events


@pytest.mark.parametrize(
    ("ranks", "stages"), [(2, range(4)), pytest.param(4, [1, 3], marks=pytest.mark.slow)], ids=["zero", "hsdp"]
)
def test_a_blocks_reduction_runs_while_the_next_one_computes(ranks, stages):
    model = tiny_with_head_dim(8, num_hidden_layers=LAYERS)
    layouts = [Layout(data=ranks, replicas=ranks // 2, zero=zero) for zero in stages]
    for events in on_gpus(lambda: [events_of_a_step(model, layout) for layout in layouts], ranks, self_tests=False):
        for number in range(1, LAYERS):
            order = [("start", number), ("backward", number - 1), ("wait", number)]
            assert sorted(order, key=events.index) == order, events
