"""What a user's functions get from the engine, and what it refuses."""

import gc
import re
import weakref

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

import plait
from plait import Layout
from plait.data.batch import BaseBatch
from plait.distributed.sync import all_gather_call
from plait.kernels.fp64 import force_fp64
from plait.resolve.auto_layout import choose_layout
from plait.resolve.memory.stats import ModelStats
from plait.resolve.memory.workload import Workload
from tests.support.batches import ragged, rows_of
from tests.support.marks import layout_id
from tests.support.models import tiny, tiny_config
from tests.support.parity import (
    adamw,
    assert_parity,
    assert_same_weights,
    on_ranks,
    reference_backward,
    reference_output,
    sgd,
)


@pytest.fixture(scope="module")
def engine():
    return plait.Engine(tiny(), optimizer=sgd, device="cpu")


def test_scores_come_back_in_order_and_as_the_reference_model_gives_them():
    model, batch = tiny("gemma2"), ragged()
    parts = ("logprobs", "entropy", "mask", "hidden", "logits")

    def score():
        engine = plait.Engine(model, layout=Layout(data=3, micro_batch_tokens=20), device="cpu")
        return engine.score(batch, lambda out, rows: {part: getattr(out, part) for part in parts}), engine.evaluate(
            batch
        )

    scores, result = on_ranks(3, score)
    reference, real = reference_output(model, batch), batch["attention_mask"].bool()
    for part in parts:
        torch.testing.assert_close(scores[part][real], getattr(reference, part)[real], rtol=0, atol=2e-5)
        assert not scores[part][~real].any()
    assert result.loss == pytest.approx(model(**batch).loss.item(), rel=1e-6)
    assert (result.count, result.grad_norm) == (reference.mask.sum(), None)


@pytest.mark.parametrize(
    "layout",
    [
        Layout(data=2, tensor=2, zero=3, sequence_parallel=True, micro_batch_tokens=32),
        Layout(data=2, pipeline=2, zero=3, micro_batch_tokens=16),
    ],
    ids=layout_id,
)
def test_every_rank_gets_the_scores_and_metrics_of_a_global_or_a_local_batch(layout):
    model, batch = tiny("gemma2", torch.float64), ragged()
    heads = {"value": torch.nn.Linear(24, 1, dtype=torch.float64)}

    def loss(out, rows):
        real = (out.logits.sin().sum(-1) + out.heads["value"][..., 0].square()) * rows["attention_mask"]
        total = real.sum() - 0.3 * out.entropy.sum() - out.logprobs.sum()
        return plait.Loss(total, out.mask.sum(), {"rows": len(real)})

    def logprobs(out, rows):
        return out.logprobs

    def run():
        engine = plait.Engine(model, layout=layout, heads=heads, precision="fp64", device="cpu")
        own, scores = [[0, 1, 2, 4, 5], [3, 6]][engine.data_rank], engine.score(batch, logprobs)
        torch.testing.assert_close(engine.score(rows_of(batch, own), logprobs, local=True), scores[own])
        results = engine.evaluate(batch, loss), engine.evaluate(rows_of(batch, own), loss, local=True)
        return all_gather_call("results", lambda: (scores, results))

    gathered = on_ranks(4, run)
    with force_fp64(torch.float64):
        expected = reference_output(model, batch).logprobs
    for scores, results in gathered:
        torch.testing.assert_close(scores, expected, rtol=0, atol=1e-10)
        for result in results:
            assert (result.tokens, result.metrics) == (batch["attention_mask"].sum(), {"rows": 7})
        assert results[0].loss == pytest.approx(results[1].loss, rel=1e-12)


def test_a_loss_gets_every_key_for_whole_rows_and_groups_stay_together():
    batch = ragged() | {
        "name": list("abcdefg"),
        "group": list("xyxzyxz"),
        "beta": 0.5,
        "index": torch.arange(7),
    }
    calls = []

    def loss(out, rows):
        calls.append("".join(rows["name"]))
        assert rows["beta"] == 0.5
        assert torch.equal(rows["labels"], batch["labels"][rows["index"]])
        assert torch.equal(out.mask, rows["labels"] != -100)
        return plait.Loss(-out.logprobs.sum(), out.mask.sum())

    plait.Engine(tiny(), layout=Layout(micro_batch_tokens=1), device="cpu").evaluate(batch, loss)
    assert sorted(calls) == ["acf", "be", "dg"]


def test_a_batch_needs_only_input_ids(engine):
    ids = ragged((9, 9))["input_ids"]
    assert engine.evaluate({"input_ids": ids.tolist()}) == engine.evaluate({"input_ids": ids, "labels": ids})


def test_the_optimizer_gets_trainable_shards_by_original_name_and_never_none():
    def run():
        def factory(named):
            given.update({name: tuple(shard.shape) for name, shard in named})
            return sgd(named)

        given, gathered = {}, [None] * 3
        heads = {"value": torch.nn.Linear(24, 2)}
        engine = plait.Engine(
            tiny(), layout=Layout(data=3, zero=3), optimizer=factory, heads=heads, freeze="*", device="cpu"
        )
        result = engine.step(ragged(), lambda out, rows: plait.Loss(out.heads["value"].sum(), 1))
        torch.distributed.all_gather_object(gathered, (given, engine.optimizer is None, result.lr))
        return gathered

    shards = {"heads.value.weight": (1, 24), "heads.value.bias": (1,)}
    assert on_ranks(3, run) == [(shards, False, 0.1), (shards, False, 0.1), ({}, True, 0.1)]


@pytest.mark.parametrize("part", ["entropy", "logprobs", "hidden"])
def test_a_value_first_read_without_gradients_still_has_them(part):
    def loss(out, rows):
        with torch.no_grad():
            getattr(out, part)
            out.heads["value"]
        return plait.Loss((out.heads["value"][..., 0] * out.mask - out.logprobs).sum(), out.mask.sum())

    assert_parity(tiny(), [Layout()], ragged(), loss, heads={"value": torch.nn.Linear(24, 1)})


def test_the_callers_autocast_and_inference_mode_change_nothing():
    engine, undisturbed = (plait.Engine(tiny(), optimizer=sgd, precision="bf16", device="cpu") for _ in range(2))
    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        assert engine.evaluate(ragged()) == undisturbed.evaluate(ragged())
    assert engine.step(ragged()) == undisturbed.step(ragged())


def test_each_score_draws_new_random_numbers(engine):
    first, second = (engine.score(ragged(), lambda out, rows: torch.rand(len(out.mask))) for _ in range(2))
    assert not torch.equal(first, second)


def test_a_head_that_joins_late_trains_under_momentum_but_only_through_out():
    head = torch.nn.Linear(24, 1)
    engine = plait.Engine(
        tiny(), optimizer=lambda named: torch.optim.SGD(named, 0.1, 0.9), heads={"value": head}, device="cpu"
    )
    engine.step(ragged())
    engine.step(ragged(), lambda out, rows: plait.Loss(out.heads["value"].mean(), 1))
    assert engine.full_state_dict()["heads.value.bias"].item() == pytest.approx(head.bias.item() - 0.1)
    with pytest.raises(plait.Refusal, match=r"Use out\.heads"):
        engine.step(ragged(), lambda out, rows: plait.Loss(head(out.hidden).mean(), 1))


def test_freeze_keeps_parameters_as_they_are():
    model = tiny("gpt2", torch.float64)
    engine = plait.Engine(
        model, optimizer=sgd, freeze=["lm_head", "*.bias", "transformer.h.*.mlp"], precision="fp64", device="cpu"
    )
    engine.step(ragged())
    reference_backward(model, ragged())
    sgd([(name, value) for name, value in model.named_parameters() if not re.search("wte|bias|mlp", name)]).step()
    assert_same_weights(engine.full_state_dict(), model)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_dropped_engine_frees_its_weights(precision):
    engine = plait.Engine(tiny(), optimizer=adamw, precision=precision, device="cpu")
    engine.step(ragged())
    model = weakref.ref(engine._model.root)
    del engine
    gc.collect()
    assert model() is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": None}, "mapping with `input_ids`"),
        ({"input_ids": [[1, 2], [3]]}, "Pad rows to one length"),
        ({"input_ids": torch.arange(5)}, r"must be \[rows, length\]"),
        ({"input_ids": torch.ones(7, 31)}, "whole numbers"),
        ({"input_ids": torch.full((7, 31), 97)}, "97 in `input_ids`.* 0 to 96"),
        ({"labels": torch.full((7, 31), -1)}, "-1 in `labels`"),
        ({"labels": torch.ones(7, 30, dtype=torch.long)}, r"`labels` has shape \[7, 30\]"),
        ({"attention_mask": torch.full((7, 31), 2)}, "1 at tokens and 0 at padding"),
        ({"shift_labels": torch.ones(7, 31)}, "unshifted `labels`"),
        ({"seq_idx": torch.ones(7, 31)}, "plait reads `position_ids`"),
        ({"position_ids": torch.arange(31) - 1}, "negative"),
        ({"group": [0, 1]}, "each of its 7 rows"),
        ({"inputs_embeds": torch.ones(7, 31, 24)}, "`inputs_embeds`"),
        (ragged((65,)), "needs 65 positions, but the model has 64"),
    ],
)
def test_a_bad_batch_is_refused(engine, change, message):
    with pytest.raises(plait.Refusal, match=message):
        engine.step(ragged() | change)


def test_rotary_positions_have_no_table_to_run_out_of():
    assert plait.Engine(tiny("llama"), device="cpu").evaluate(ragged((100,))).tokens == 100


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda out, rows: out.logprobs.mean(), r"returned a Tensor.*plait\.Loss"),
        (lambda out, rows: plait.Loss(out.logprobs.sum(-1), 1), r"sum has shape \[7\]"),
        (lambda out, rows: plait.Loss(out.logprobs.sum().detach(), 1), "has no gradient"),
        (lambda out, rows: out.heads["value"], "no head 'value'"),
    ],
)
def test_a_bad_loss_is_refused(engine, loss, message):
    with pytest.raises(plait.Refusal, match=message):
        engine.step(ragged(), loss)


def test_a_score_needs_one_entry_a_row(engine):
    with pytest.raises(plait.Refusal, match="one entry a row"):
        engine.score(ragged(), lambda out, rows: out.logprobs.sum())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Layout(zero=4), "0, 1, 2 or 3"),
        (lambda: Layout(data=0), "whole number from 1"),
        (lambda: Layout(recompute=2), "share from 0 to 1"),
        (lambda: Layout(data=4, replicas=3), "one of 1, 2, 4"),
        (lambda: plait.Engine(tiny(), layout=Layout(data=2)), r"this job has 1\. Set layout\.data=1"),
        (lambda: plait.Engine(tiny(), precision="int8"), "'bf16'"),
        (lambda: plait.Engine(tiny(), config={"n_layer": 1}), "not to a model already built"),
        (lambda: plait.Engine(tiny().transformer), "causal language model"),
        (lambda: plait.Engine(tiny()).step(ragged()), "frozen"),
        (lambda: plait.Engine(tiny(), optimizer=sgd, freeze="*"), "nothing to train"),
        (lambda: plait.Engine(tiny(), optimizer=lambda named: sgd(tiny().parameters())), "from the pairs"),
        (lambda: plait.Engine(tiny(), optimizer=torch.optim.LBFGS), "LBFGS.step.*closure"),
        (lambda: plait.Engine(tiny(), optimizer=sgd, scheduler=ReduceLROnPlateau), "stepped by you"),
    ],
)
def test_bad_arguments_are_refused(build, message):
    with pytest.raises(plait.Refusal, match=message):
        build()


@pytest.mark.parametrize(
    ("ranks", "gibibytes", "chosen"),
    [
        (1, 1000, (0, 0, 16384)),
        (1, 226, (0, 0, 16384)),  # the state takes just over half
        (1, 140, (3, 0, 2048)),
        (8, 140, (1, 0, 8192)),
        (8, 80, (2, 0, 8192)),
        (8, 24, (3, 1, 4096)),
    ],
)
def test_what_a_layout_leaves_open_is_chosen_to_fit(ranks, gibibytes, chosen):
    sizes = {
        "hidden_size": 4224,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_key_value_heads": 6,
    }
    with torch.device("meta"):
        model = type(tiny("llama"))(tiny_config("llama", **sizes))
    layout = choose_layout(Layout(data=ranks), ModelStats(model, torch.bfloat16, "cuda", Workload()), gibibytes * 2**30)
    assert (layout.zero, layout.recompute, layout.micro_batch_tokens) == chosen


def test_a_strided_tensor_of_one_number_has_the_fingerprint_of_that_number():
    strided, plain = (
        BaseBatch({"weights": each}, 1) for each in (torch.ones(2).double()[1::2], torch.ones(1).double())
    )
    assert strided.fingerprint() == plain.fingerprint()
