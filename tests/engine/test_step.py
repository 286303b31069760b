"""What keeps a step easy to follow and cheap on many ranks: it enters few files, and pickles nothing."""

import pickle
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from torch import nn

import plait
from plait import Layout
from plait.distributed.recovery import gather_after_failure
from plait.distributed.sync import MAX_FLOATS, all_gather_call
from plait.parallel.pipeline import p2p
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import on_ranks


def adamw(named):
    return torch.optim.AdamW(named, lr=1e-3)


def with_metrics(names):
    def loss(out, rows):
        metrics = {name: (1 + number) * out.mask.sum() for number, name in enumerate(names)}
        return plait.Loss(-out.logprobs.sum(), out.mask.sum(), metrics)

    return loss


def files_entered_by(call):
    package, files = Path(plait.__file__).parent, set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename) if event == "call" else None)
    try:
        call()
    finally:
        sys.setprofile(None)
    return {str(Path(file).relative_to(package)) for file in files if Path(file).is_relative_to(package)}


def pickles_made_by(call):
    ways = [(dist, "all_gather_object"), (pickle, "dumps"), (cloudpickle, "dumps"), (p2p, "_Pickler")]
    with ExitStack() as stack:
        spies = [stack.enter_context(mock.patch.object(*way, wraps=getattr(*way))) for way in ways]
        call()
    return sum(spy.call_count for spy in spies)


@pytest.fixture(scope="module")
def on_all_axes():
    def run():
        layout = Layout(data=2, tensor=2, pipeline=2, micro_batch_tokens=32)
        model = tiny("llama", tie_word_embeddings=True)
        engine, batch = plait.Engine(model, layout=layout, optimizer=adamw, clip=1.0, precision="fp32"), ragged()
        loss = with_metrics(["one", "two"])
        first = pickles_made_by(lambda: engine.step(batch, loss))
        # With a single row, one data rank runs only a dummy micro-batch and uses no parameter.
        later = pickles_made_by(lambda: [engine.step(batch), engine.step(batch, loss), engine.step(ragged((9,)), loss)])
        files = files_entered_by(lambda: engine.step(batch))
        return all_gather_call("test", lambda: (first, later, files))

    return on_ranks(8, run)


def test_a_step_on_all_axes_enters_at_most_25_files(on_all_axes):
    files = set().union(*(files for _, _, files in on_all_axes))
    assert "engine/step.py" in files
    assert len(files) <= 25, " ".join(sorted(files))


def test_a_healthy_step_pickles_nothing_once_its_metrics_have_names(on_all_axes):
    assert all(first > 0 and later == 0 for first, later, _ in on_all_axes)


def test_a_rank_that_fails_just_before_the_update_is_heard_by_one_with_unused_parameters():
    def fail(*_):
        raise torch.OutOfMemoryError("planted")

    def run():
        engine = plait.Engine(tiny(), layout=Layout(data=2), optimizer=adamw)
        if engine.rank == 1:
            engine._place_offloaded_state = fail
        with pytest.raises(torch.OutOfMemoryError, match="planted") as caught:
            engine.step(ragged((9,)))
            all_gather_call("next", lambda: None)
        return gather_after_failure(caught.value, engine.rank)[1]

    assert plait.launch(run, 2, hang_timeout=20) == [0, 1]


def test_metrics_add_up_whatever_their_names_and_their_number():
    rounds = [["a", "b"], ["b", "a"], ["b", "c"], [], [f"m{number}" for number in range(MAX_FLOATS)]] * 2

    def run():
        engine = plait.Engine(tiny(), layout=Layout(data=2))
        results = [engine.evaluate(ragged(), with_metrics(names)) for names in rounds]
        return results, engine.evaluate(ragged((9,)), with_metrics([f"rank {engine.rank}"]), local=True)

    results, own_names = on_ranks(2, run)
    for names, result in zip(rounds, results, strict=True):
        assert list(result.metrics.items()) == [(name, (1 + at) * result.count) for at, name in enumerate(names)]
    assert own_names.metrics == {"rank 0": own_names.count / 2, "rank 1": own_names.count / 2}


@pytest.mark.parametrize(
    "make",
    [
        lambda x: (x, [None, x, (x + 1, [])]),
        lambda x: [x[: number % 3].to(torch.bfloat16) for number in range(40)],
        lambda x: {"hidden": x, "layer": nn.Identity, "number": 3},
    ],
    ids=["nested", "long header", "pickled"],
)
def test_a_header_describes_its_message(make):
    tree = p2p.FlatTree.flatten(value := make(torch.randn(2, 3, requires_grad=True)))
    parts = [part for part in p2p._pack_header((1, 2, 3), 7, tree) if part.numel()]

    def receive(length, dtype):
        assert (len(parts[0]), parts[0].dtype) == (length, dtype)
        return parts.pop(0)

    header = p2p._unpack_header(receive)
    assert (header.message_id, header.acknowledged, parts) == ((1, 2, 3), 7, [])
    assert header.metas == [(each.dtype, True, each.requires_grad, each.shape) for each in tree.tensors]
    assert p2p.FlatTree(header.structure, tree.tensors).unflatten() == value
