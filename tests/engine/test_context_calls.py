"""Each call of the engine gives one process's results under context parallel, whatever a rank's shard has or lacks."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

import plait
from plait import Layout
from plait.distributed.sync import all_gather_call
from plait.kernels.fp64 import force_fp64
from tests.support.batches import ragged, rows_of
from tests.support.generation import EOS_TOKENS, new_tokens, prompts
from tests.support.marks import layout_id, sweep_only
from tests.support.models import tiny
from tests.support.parity import (
    GradientsAsWeights,
    adamw,
    assert_bit_equal,
    assert_parity,
    assert_same,
    assert_same_weights,
    measure_engine,
    measure_reference,
    on_ranks,
    reference_output,
    sgd,
    train_reference,
)
from tests.support.runs import DROPOUT

FP64 = {"precision": "fp64", "device": "cpu"}
HEADS = {"value": torch.nn.Linear(24, 1, dtype=torch.float64)}


def two_layers(family, **changes):
    return tiny(family, torch.float64, num_hidden_layers=2, **changes)


def on_each_rank(value):
    return all_gather_call("test", lambda: value)


def everything(out, rows):
    values = (out.logprobs, out.entropy, out.hidden.sin().sum(-1), out.logits.sin().sum(-1), out.heads["value"][..., 0])
    return torch.stack(values, dim=-1) * rows["attention_mask"][..., None]


def of_whole_rows(out, rows):
    """Each token's gradient depends on all of its row."""
    return plait.Loss(everything(out, rows).mean(1).cos().sum(), len(out.mask))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", Layout(context=3, zero=3)),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [
                ("gptj", Layout(context=3, zero=0, recompute=1)),
                ("gpt2", Layout(context=3, tensor=2, sequence_parallel=True)),
                ("gpt2", Layout(context=2, tensor=4, tensor_mode="2d")),
                ("mixtral", Layout(context=3, data=2, expert=2, zero=2)),
                ("mixtral", Layout(context=3, expert=3, pipeline=2, pipeline_schedule="zero-bubble")),
            ]
        ),
    ],
)
@pytest.mark.parametrize("loss", [None, of_whole_rows])
def test_ranks_with_no_target_or_only_padding(family, layout, loss):
    """The first rank has the one prediction, and a third no token. A second data rank runs a dummy micro-batch."""
    assert_parity(two_layers(family), [layout], ragged((2,)), loss, HEADS)


@pytest.mark.parametrize(
    "layout",
    [Layout(context=2, micro_batch_tokens=40), *sweep_only([Layout(context=2, data=2, pipeline=2, zero=3)])],
    ids=layout_id,
)
def test_score_evaluate_and_step_with_local_rows(layout):
    model, batch = two_layers("llama"), ragged(left=True)
    batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    shares = [slice(None)] if layout.data_ranks == 1 else [slice(2), slice(2, None)]

    def run():
        engine = plait.Engine(model, layout=layout, heads=HEADS, optimizer=GradientsAsWeights, **FP64)
        own = rows_of(batch, shares[engine.data_rank])
        torch.testing.assert_close(engine.score(batch, everything), scores)
        torch.testing.assert_close(engine.score(own, everything, local=True), scores[shares[engine.data_rank]])
        assert engine.evaluate(own, of_whole_rows, local=True).loss == pytest.approx(expected.loss, rel=1e-10)
        assert engine.evaluate(batch).tokens == batch["attention_mask"].sum()
        with pytest.raises(plait.Refusal, match=r"pick a rank's rows by engine\.data_rank"):
            engine.step(ragged(seed=engine.rank), local=True)
        return measure_engine(model, layout, own, of_whole_rows, local=True, heads=HEADS, **FP64)

    with torch.no_grad(), force_fp64(torch.float64):
        scores = everything(reference_output(copy.deepcopy(model), batch, HEADS), batch)
    expected = measure_reference(model, batch, of_whole_rows, HEADS)
    assert_same(on_ranks(layout.ranks, run), expected, 1e-10)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gpt2", Layout(context=2, zero=3)),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [
                ("gptj", Layout(context=3, zero=1)),
                ("gpt2", Layout(data=2, context=2, pipeline=2, zero=3, offload="parameters")),
                ("gpt2", Layout(context=2, tensor=2, pipeline=2, sequence_parallel=True)),
                ("gpt2", Layout(context=2, tensor=4, tensor_mode="2d")),
                ("mixtral", Layout(data=2, context=3, expert=2, zero=3)),
                ("mixtral", Layout(data=2, context=2, expert=2, pipeline=2)),
            ]
        ),
    ],
)
def test_context_ranks_sample_for_different_prompts_what_one_process_does(family, layout):
    model, batch = two_layers(family), prompts((9, 2, 12, 5, 1, 7))
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": 4, "eos_token_id": EOS_TOKENS, "seed": 3}

    def run(layout):
        def note(ids, scores):
            seen.add(ids[0, 0].item())
            return scores

        engine, seen = plait.Engine(model, layout=layout, optimizer=sgd, **FP64), set()
        share = [slice(6), slice(1), slice(1, 6)][engine.data_rank + layout.data_ranks - 1]
        tokens = new_tokens(engine, batch, logits_processor=[note], **options)
        by_rank = on_each_rank(len(seen))
        assert new_tokens(engine, rows_of(batch, share), local=True, **options) == tokens[share]
        return tokens, by_rank, engine.step(ragged()).loss

    (tokens, by_rank, loss), alone = on_ranks(layout.ranks, run, layout), run(Layout())
    assert (tokens, loss) == (alone[0], pytest.approx(alone[2], rel=1e-10))
    assert (sum(by_rank), sum(map(bool, by_rank))) == (6, layout.data_ranks * layout.context)


def test_dropout_differs_between_shards_and_a_loss_draws_the_same_numbers_on_all():
    def run():
        def note_mask(dropout):
            dropout.register_forward_hook(lambda module, args, output: masks.append(str(output == 0)))
            return dropout

        def loss(out, rows):
            total = out.logprobs.sum()
            draws.append(torch.rand(()).item())
            return plait.Loss(total * draws[-1], 1)

        masks, draws = [], []
        engine = plait.Engine(
            two_layers("gpt2", **DROPOUT),
            layout=Layout(context=2),
            optimizer=sgd,
            plan=lambda plan: plan["transformer.h.1.mlp.dropout"].replace(note_mask),
            **FP64,
        )
        masks.clear()
        for _ in range(2):
            engine.step(ragged((12,)), loss)
        return on_each_rank((masks, draws))

    (masks, draws), (other_masks, other_draws) = on_ranks(2, run)
    assert len({*masks, *other_masks}) == 4
    assert draws == other_draws and draws[0] != draws[1]


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["gpt2", "gptj"])
def test_recompute_replays_each_shards_dropout(family):
    def measure(share):
        layout = Layout(context=2, tensor=2, recompute=share, micro_batch_tokens=32)
        return measure_engine(two_layers(family, **DROPOUT), layout, ragged(), **FP64)

    assert_same(*on_ranks(4, lambda: (measure(1), measure(0))), 1e-14)


@pytest.mark.slow
def test_a_checkpoint_resumes_at_other_context_sizes_and_exports(tmp_path):
    model, batches = two_layers("llama"), [ragged(seed=seed) for seed in range(3)]

    def take(step, layout):
        engine = plait.Engine(model, layout=layout, optimizer=adamw, **FP64)
        if step:
            engine.load(tmp_path / str(step - 1))
        engine.step(batches[step])
        engine.save(tmp_path / str(step))
        engine.export(tmp_path / "export")
        return engine.full_state_dict()

    for step, layout in enumerate([Layout(context=2, zero=1), Layout(), Layout(context=3, zero=3)]):
        weights = on_ranks(layout.ranks, take, step, layout)
    assert_same_weights(weights, train_reference(model, batches))
    assert_bit_equal(AutoModelForCausalLM.from_pretrained(tmp_path / "export").state_dict(), weights)


@pytest.mark.sweep
def test_fp16_scales_the_loss_as_one_process_does():
    model, heads = tiny("llama"), {"value": copy.deepcopy(HEADS["value"]).float()}

    def train(layout):
        engine = plait.Engine(model, layout=layout, heads=heads, optimizer=sgd, precision="fp16", device="cpu")
        norms = [engine.step(ragged(), loss).grad_norm for loss in (None, lambda *each: scaled(1e-2, *each))]
        assert engine.step(ragged(), lambda *each: scaled(1e9, *each)).skipped
        return [*norms, engine.loss_scale]

    def scaled(factor, out, rows):
        return plait.Loss(factor * (out.logprobs + out.heads["value"][..., 0] * out.mask).sum(), out.mask.sum())

    assert on_ranks(3, train, Layout(context=3)) == pytest.approx(train(Layout()), rel=5e-3)
