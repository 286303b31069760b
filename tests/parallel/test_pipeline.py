"""Pipeline parallel: odd batches, frozen stages, half precisions, dropout and export."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import plait
from plait import Layout
from plait.config.layout import SCHEDULES
from plait.distributed.sync import all_gather_call
from tests.support.batches import ragged, rows_of
from tests.support.marks import layout_id, sweep_except, sweep_only
from tests.support.models import FAMILIES, MAIN_FAMILIES, tiny
from tests.support.parity import (
    adamw,
    assert_bit_equal,
    assert_parity,
    assert_replicas_are_bit_equal,
    assert_same,
    assert_same_weights,
    measure_engine,
    measure_reference,
    on_ranks,
    sgd,
    train_reference,
)

DROPOUT = {"attn_pdrop": 0.3, "embd_pdrop": 0.3, "resid_pdrop": 0.3}
FP64 = {"precision": "fp64", "device": "cpu"}


def on_every_schedule(**fields):
    return [Layout(pipeline_schedule=name, **{"micro_batch_tokens": 16} | fields) for name in SCHEDULES]


@pytest.mark.parametrize("family", sweep_except(FAMILIES, "llama"))
def test_family_in_fp32(family):
    layouts = [Layout(pipeline=2), Layout(pipeline=2, pipeline_schedule="interleaved", micro_batch_tokens=16)]
    assert_parity(tiny(family), layouts, ragged())


@pytest.mark.parametrize("family", sweep_except(FAMILIES, *MAIN_FAMILIES, "gpt_neo"))
def test_family_in_fp64_with_a_stage_for_each_block(family):
    """tests/engine/test_parity.py has every family on two stages."""
    layout = Layout(pipeline=3, pipeline_schedule="zero-bubble", recompute=0.5, micro_batch_tokens=16)
    assert_parity(tiny(family, torch.float64), [layout], ragged())


@pytest.mark.parametrize("schedule", sweep_only(SCHEDULES))
def test_schedule_under_every_other_axis(schedule):
    layout = Layout(data=2, tensor=2, pipeline=2, pipeline_schedule=schedule, zero=3, micro_batch_tokens=12)
    models = [tiny(family, torch.float64, num_hidden_layers=5) for family in ("gpt2", "llama")]
    assert_parity(models, [layout, replace(layout, sequence_parallel=True, recompute=1)], ragged())


@pytest.mark.slow
def test_any_batch_between_steps_and_evaluations():
    model = tiny("llama", torch.float64, num_hidden_layers=6)
    shifted = ragged(seed=4) | {"position_ids": 2 * torch.arange(31)[None]}
    batches = [ragged((9,)), ragged((5, 30), 1), ragged(seed=2, left=True), shifted, ragged((4,) * 17, 3)]

    def train(layout):
        engine = plait.Engine(model, layout=layout, optimizer=adamw, **FP64)
        results = [(engine.evaluate(batch), engine.step(batch)) for batch in batches]
        assert engine.step(rows_of(batches[0], [])).empty
        assert all(others == results for others in all_gather_call("results", lambda: results))
        assert all(evaluated.loss == pytest.approx(stepped.loss, rel=1e-12) for evaluated, stepped in results)
        return engine.full_state_dict()

    expected = train_reference(model, batches)
    for weights in on_ranks(3, lambda: [train(layout) for layout in on_every_schedule(pipeline=3)]):
        assert_same_weights(weights, expected)


@pytest.mark.parametrize("layout", [Layout(pipeline=2, tensor=2), Layout(pipeline=2, data=2, zero=3)], ids=layout_id)
def test_tied_weights_on_two_stages_stay_bit_equal_in_bf16(layout):
    def train():
        engine = plait.Engine(tiny(), layout=layout, optimizer=adamw, clip=0.1, precision="bf16", device="cpu")
        for seed in range(5):
            engine.step(ragged(seed=seed))
            assert assert_replicas_are_bit_equal(engine)

    on_ranks(4, train)


@pytest.mark.slow
@pytest.mark.parametrize("trained", ["transformer.h.2", "transformer.h.0", "lm_head"])
def test_stages_with_nothing_to_train(trained):
    model = tiny("gpt2", torch.float64, tie_word_embeddings=False).requires_grad_(False)
    model.get_submodule(trained).requires_grad_()
    layouts = on_every_schedule(data=2, pipeline=2, zero=3, recompute=1, micro_batch_tokens=12)[1:]
    assert_parity(model, layouts, ragged((31, 9, 9, 9)))


@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_what_no_loss_reaches_gets_no_decay_on_any_stage(schedule):
    def run():
        layout = Layout(data=2, pipeline=2, pipeline_schedule=schedule, zero=2)
        heads = {"value": torch.nn.Linear(24, 1)}
        engine = plait.Engine(tiny(), layout=layout, optimizer=adamw, heads=heads, device="cpu")
        before = engine.full_state_dict()
        engine.step(ragged((9,)), lambda out, rows: plait.Loss(engine._model.root.heads["value"].bias.sum(), 1))
        return [name for name, value in engine.full_state_dict().items() if not torch.equal(value, before[name])]

    assert on_ranks(4, run) == ["heads.value.bias"]


@pytest.mark.parametrize("schedule", ["interleaved", "zero-bubble"])
def test_bf16_sums_in_fp32_and_stays_near_the_reference_gradients(schedule):
    model, batch = tiny("llama"), ragged()

    def measure(layout):
        return measure_engine(model, layout, batch, precision="bf16", device="cpu")

    piped = on_ranks(2, measure, Layout(pipeline=2, pipeline_schedule=schedule, micro_batch_tokens=8))
    assert_same(piped, measure(Layout(micro_batch_tokens=8)), 1e-2)
    assert_same(piped, measure_reference(model, batch), 0.1)


class OverflowsOnRequest(torch.nn.Module):
    is_asked = False

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        output = self.inner(hidden)
        if type(self).is_asked:
            output.register_hook(lambda gradient: gradient * torch.inf)
        return output


def test_an_overflow_on_one_rank_of_one_stage_skips_the_step_everywhere():
    def run():
        engine = plait.Engine(
            tiny(),
            layout=Layout(data=2, pipeline=2, zero=2),
            optimizer=adamw,
            precision="fp16",
            plan=lambda plan: plan["transformer.h.0.mlp"].replace(OverflowsOnRequest),
            device="cpu",
        )
        assert not engine.step(ragged()).skipped
        before, state = engine.full_state_dict(), copy.deepcopy(engine.optimizer.state_dict()["state"])
        scale, OverflowsOnRequest.is_asked = engine.loss_scale, engine.rank == 1
        assert engine.step(ragged()).skipped
        assert engine.loss_scale == scale / 2
        assert_bit_equal(engine.full_state_dict(), before)
        torch.testing.assert_close(engine.optimizer.state_dict()["state"], state, rtol=0, atol=0)
        OverflowsOnRequest.is_asked = False
        return engine.step(ragged()).skipped

    assert not on_ranks(4, run)


@pytest.mark.slow
def test_dropout_is_the_same_on_every_schedule_and_under_recompute():
    model = tiny("gpt2", torch.float64, **DROPOUT)
    layout = Layout(pipeline=2, tensor=2, sequence_parallel=True, micro_batch_tokens=16)
    others = [replace(layout, recompute=1, pipeline_schedule=name) for name in ("gpipe", "1f1b", "zero-bubble")]
    plain, *rest = on_ranks(4, lambda: [measure_engine(model, each, ragged(), **FP64) for each in (layout, *others)])
    assert plain.loss != pytest.approx(measure_reference(model.eval(), ragged()).loss, rel=1e-3)
    for measured in rest:
        assert_same(measured, plain, 1e-14)


@pytest.mark.parametrize("pretrained", [True, False])
def test_a_rank_holds_only_its_stage_and_the_export_is_whole(pretrained, tmp_path):
    tiny("gpt2", n_layer=4).save_pretrained(tmp_path / "model")

    def build(layout):
        engine = plait.Engine(tmp_path / "model", layout=layout, optimizer=sgd, pretrained=pretrained, device="cpu")
        engine.export(tmp_path / "export")
        stored = sum(parameter.untyped_storage().nbytes() for parameter in engine._model.root.parameters())
        names = engine.optimizer.param_groups[0]["param_names"]
        return all_gather_call("held", lambda: (names, stored)), engine.full_state_dict()

    _, whole = build(Layout())
    held, weights = on_ranks(2, build, Layout(pipeline=2))
    assert_bit_equal(weights, whole)
    assert_bit_equal(AutoModelForCausalLM.from_pretrained(tmp_path / "export").state_dict(), whole)
    parts = [{name.split(".")[2 if ".h." in name else 1] for name in names} for names, _ in held]
    assert parts == [{"wte", "wpe", "0", "1"}, {"wte", "2", "3", "ln_f"}]
    for names, stored in held:
        assert stored <= sum(whole[name].nbytes for name in names) + 4 * len(whole)
