"""`teacher=` gives the divergence of the whole logits on every layout, without holding them."""

import gc
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import plait
from plait import Layout
from plait.distributed.sync import all_gather_call
from plait.engine.config import EngineConfig
from plait.engine.engine import build_engine
from plait.kernels import lm_head
from plait.resolve.memory.peak import estimate_peak_memory
from plait.resolve.memory.workload import BatchStats, Workload, estimate_micro_batches
from tests.support.batches import ragged
from tests.support.live_bytes import LiveBytes
from tests.support.marks import layout_id, sweep_only
from tests.support.models import VOCABULARY, tiny
from tests.support.parity import assert_same, measure_reference, on_ranks, sgd
from tests.support.teachers import divergence_loss, logits_of, measure_taught, measure_whole

SMALL = {"micro_batch_tokens": 40}


def pair(student_size=VOCABULARY, teacher_size=VOCABULARY, student="llama"):
    """The teacher is wider, caps its logits, and ties its head."""
    teacher = tiny("gemma2", torch.float64, seed=1, hidden_size=36, vocab_size=teacher_size)
    return tiny(student, torch.float64, vocab_size=student_size), teacher


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "temperature"), [(0, 1), (1, 2), (0.3, 0.7)])
def test_the_loss_and_gradients_are_those_of_trl(beta, temperature):
    from trl.experimental.gkd import GKDTrainer

    (student, teacher), batch = pair(), ragged()
    theirs = logits_of(teacher, batch)

    def of_trl(out, rows):
        arguments = out.logits[:, :-1], theirs[:, :-1], rows["labels"][:, 1:], beta, temperature
        return plait.Loss(GKDTrainer.generalized_jsd_loss(*arguments), 1)

    measured = measure_taught(student, teacher, Layout(**SMALL), batch, divergence_loss(beta, temperature))
    assert_same(measured, measure_reference(student, batch, of_trl), 1e-10)


@pytest.mark.parametrize(
    "layout",
    [
        Layout(data=2, zero=3, **SMALL),
        Layout(tensor=2, **SMALL),
        pytest.param(Layout(context=2, pipeline=2, **SMALL), marks=pytest.mark.slow),
        pytest.param(Layout(tensor=4, tensor_mode="2d", **SMALL), marks=pytest.mark.slow),
        *sweep_only(
            [
                Layout(tensor=3, sequence_parallel=True, **SMALL),
                Layout(data=2, zero=3, offload="parameters", **SMALL),
                Layout(pipeline=2, pipeline_schedule="zero-bubble", **SMALL),
                Layout(tensor=8, tensor_mode="3d", **SMALL),
                Layout(context=2, tensor=2, pipeline=2, zero=3, recompute=1, **SMALL),
            ]
        ),
    ],
    ids=layout_id,
)
def test_every_layout_with_a_vocabulary_that_is_padded_further(layout):
    """Tensor ranks cut the two vocabularies at different places. Some rows have no target."""
    (student, teacher), batch = pair(teacher_size=120), ragged()
    batch["labels"][[1, 2]] = -100
    measured = on_ranks(layout.ranks, measure_taught, student, teacher, layout, batch, divergence_loss(0.3, 2))
    assert_same(measured, measure_whole(student, teacher, batch, 0.3, 2), 1e-10)


@pytest.mark.parametrize("beta", [0, *sweep_only([0.5, 1])])
def test_a_tensor_rank_that_has_only_the_students_padding(beta):
    (student, teacher), batch = pair(student_size=200), ragged()
    measured = on_ranks(2, measure_taught, student, teacher, Layout(tensor=2), batch, divergence_loss(beta))
    assert_same(measured, measure_whole(student, teacher, batch, beta), 1e-10)


def test_the_default_loss_with_local_rows_and_a_rank_that_has_none():
    (student, teacher), batch = pair(), ragged()

    def losses():
        engine, frozen = (plait.Engine(each, layout=Layout(zero=3), precision="fp64") for each in (student, teacher))
        assert engine.evaluate({}, teacher=frozen).empty
        own = batch if engine.rank else {}
        return engine.evaluate(own, local=True, teacher=frozen).loss

    assert on_ranks(2, losses) == pytest.approx(measure_whole(student, teacher, batch, 0).loss, rel=1e-10)


@pytest.mark.sweep
def test_rows_that_share_a_prefix_with_targets():
    (student, teacher), batch = pair(), ragged((30, 25, 28, 30, 22, 27))
    batch["input_ids"][:, :18] = batch["input_ids"][0, :18]
    batch["labels"] = batch["input_ids"].masked_fill(batch["labels"] < 0, -100)
    layout = Layout(data=2, share_prefixes=True)
    measured = on_ranks(2, measure_taught, student, teacher, layout, batch, divergence_loss(1))
    assert_same(measured, measure_whole(student, teacher, batch, 1), 1e-10)


@pytest.mark.sweep
def test_two_mixtures_under_expert_parallel():
    student, teacher = (tiny("mixtral", torch.float64, seed=seed) for seed in (0, 1))
    layout, batch = Layout(data=2, expert=2, zero=3, **SMALL), ragged()
    measured = on_ranks(2, measure_taught, student, teacher, layout, batch, divergence_loss(1))
    assert_same(measured, measure_whole(student, teacher, batch, 1), 1e-10)


@pytest.mark.parametrize(
    "layout", [Layout(), *sweep_only([Layout(data=2, zero=3), Layout(tensor=2), Layout(pipeline=2)])], ids=layout_id
)
def test_the_estimate_is_near_the_bytes_of_live_tensors(layout, tmp_path):
    sizes = {"vocab_size": 2000, "intermediate_size": 128}
    tiny("llama", hidden_size=48, **sizes).save_pretrained(tmp_path / "student")
    teacher = tiny("llama", hidden_size=144, **sizes).requires_grad_(False)
    teacher.save_pretrained(tmp_path / "teacher")

    def live_and_estimated():
        config = EngineConfig(
            model=tmp_path / "student", layout=replace(layout, micro_batch_tokens=96), optimizer=torch.optim.Adam
        )
        resolved, batch = config.resolve(Workload(teacher=teacher)), {"input_ids": torch.arange(192).view(4, 48)}
        with LiveBytes() as live:
            engine = build_engine(config, resolved)
            frozen = plait.Engine(tmp_path / "teacher", layout=engine.layout, freeze="*")
            gc.collect()
            engine.step(batch, teacher=frozen)
            live.peak = 0
            engine.step(batch, divergence_loss(0.5), teacher=frozen)
        micro = estimate_micro_batches(BatchStats(4, 48, 48), engine.layout)
        memory = estimate_peak_memory(resolved.stats, engine.layout, micro)
        return max(all_gather_call("peak", lambda: live.peak)), sum(memory.tensors) + memory.host

    live, estimated = on_ranks(layout.ranks, live_and_estimated)
    assert estimated == pytest.approx(live, rel=0.15)


class Sizes(TorchDispatchMode):
    """Notes the size of each tensor that has the vocabulary as its last dimension."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.tokens = vocabulary, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = (each for each in tree_leaves(result) if isinstance(each, torch.Tensor))
        self.tokens += [each.numel() // self.vocabulary for each in tensors if each.shape[-1:] == (self.vocabulary,)]
        return result


def test_logits_exist_only_for_a_chunk_of_tokens():
    (student, teacher), batch = pair(), ragged((60,) * 8)
    expected = measure_whole(student, teacher, batch, 0.5)
    engine = plait.Engine(student, layout=Layout(micro_batch_tokens=480), optimizer=sgd, precision="fp64")
    frozen = plait.Engine(teacher, layout=engine.layout, precision="fp64")
    with mock.patch.dict(lm_head._CHUNK_LOGITS, cpu=1), Sizes(VOCABULARY) as seen:
        result = engine.step(batch, divergence_loss(0.5), teacher=frozen)
    assert (result.count, max(seen.tokens)) == (320, 64)
    assert (result.loss, result.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=1e-10)
    assert result.metrics["kl"] / 320 == pytest.approx(measure_whole(student, teacher, batch, 0).loss, rel=1e-10)


def test_refusals_leave_both_engines_usable():
    (student, teacher), batch = pair(), ragged()

    def refuse():
        engine, frozen = (plait.Engine(each, layout=Layout(zero=3), precision="fp64") for each in (student, teacher))
        split = plait.Engine(student, layout=Layout(tensor=2), precision="fp64")
        for loss, given, message in [
            (divergence_loss(0), None, "needs a teacher"),
            (divergence_loss(2), frozen, "from 0 to 1"),
            (None, engine, "another engine"),
            (None, split, "layout=student.layout"),
        ]:
            with pytest.raises(plait.Refusal, match=message):
                engine.evaluate(batch, loss, teacher=given)
        return engine.evaluate(batch, teacher=frozen).loss

    assert on_ranks(2, refuse) == pytest.approx(measure_whole(student, teacher, batch, 0).loss, rel=1e-10)
