"""A step counts globally, and no rank decides alone."""

import pytest
import torch

import plait
from plait import Layout
from tests.support.batches import ragged, rows_of
from tests.support.marks import sweep_except
from tests.support.models import tiny
from tests.support.parity import (
    adamw,
    assert_bit_equal,
    assert_parity,
    assert_same,
    assert_same_weights,
    measure_engine,
    measure_reference,
    named_parameters,
    on_ranks,
    reference_backward,
)


def engine_of(model, layout, **options):
    return plait.Engine(model, layout=layout, optimizer=adamw, precision="fp64", device="cpu", **options)


@pytest.mark.parametrize("ranks", sweep_except([1, 2, 3], 1, 3))
def test_rows_of_2_to_30_targets_split_in_any_way(ranks):
    layouts = [Layout(data=ranks, zero=2, micro_batch_tokens=tokens) for tokens in (1, 20, 50, 1000)]
    assert_parity(tiny("gpt2", torch.float64), layouts, ragged((3, 45, 7, 30, 12, 4, 21)))


def test_one_row_on_four_ranks():
    assert_parity(tiny("qwen3", torch.float64), [Layout(data=4, zero=zero) for zero in range(4)], ragged((11,)))


def test_ranks_need_different_numbers_of_micro_batches():
    layouts = [Layout(data=2, zero=zero, micro_batch_tokens=6) for zero in range(4)]
    assert_parity(tiny("qwen3", torch.float64), layouts, ragged((40, 6, 6, 6, 6, 6, 6)))


def test_one_rank_has_no_targets():
    batch = ragged((12, 12))
    batch["labels"][1] = -100
    assert_parity(tiny("qwen3", torch.float64), [Layout(data=2, zero=zero) for zero in range(4)], batch)


@pytest.mark.parametrize("layout", [Layout(data=1), Layout(data=2, zero=3)], ids=str)
def test_a_step_without_targets_is_empty_and_changes_nothing(layout):
    def train(batches):
        engine = engine_of(tiny(), layout, scheduler=lambda opt: torch.optim.lr_scheduler.ExponentialLR(opt, 0.5))
        return [engine.step(batch) for batch in batches], engine.full_state_dict()

    batch = ragged()
    no_targets = batch | {"labels": torch.full_like(batch["labels"], -100)}
    no_rows = rows_of(batch, [])
    (results, weights), (_, undisturbed) = on_ranks(
        layout.ranks, lambda: (train([batch, no_targets, no_rows, batch]), train([batch, batch]))
    )
    for empty in results[1:3]:
        assert (empty.empty, empty.skipped, empty.loss, empty.grad_norm) == (True, True, 0, 0)
    assert not results[3].skipped
    assert_bit_equal(weights, undisturbed)


def side_head_where_asked(out, rows):
    total = -out.logprobs.sum()
    if rows["side"].any():
        total = total + (out.heads["side"][..., 0].square() * out.mask * rows["side"][:, None]).sum()
    return plait.Loss(total, out.mask.sum())


def side_head_alone(out, rows):
    return plait.Loss((out.heads["side"][..., 0].square() * out.mask).sum(), out.mask.sum())


@pytest.mark.parametrize("layout", [Layout(data=1), *(Layout(data=2, zero=zero) for zero in range(4))], ids=str)
def test_parameters_idle_on_one_rank_and_then_on_all(layout):
    """Weight decay and Adam's step count would show if an idle parameter got a gradient of zero, not none."""
    model, heads = tiny("qwen3", torch.float64), {"side": torch.nn.Linear(24, 1, dtype=torch.float64)}
    steps = [
        (ragged((12, 12)) | {"side": torch.tensor(side)}, side_head_where_asked) for side in ([1, 0], [0, 0], [0, 1])
    ]
    steps.insert(2, (ragged((12,)), side_head_alone))  # leaves the untied head idle, and one rank without rows

    def train():
        engine = engine_of(model, layout, heads=heads)
        for batch, loss in steps:
            engine.step(batch, loss)
        return engine.full_state_dict()

    weights = on_ranks(layout.ranks, train)
    optimizer = adamw(list(named_parameters(model, heads).items()))
    for batch, loss in steps:
        optimizer.zero_grad()
        reference_backward(model, batch, loss, heads)
        optimizer.step()
    assert_same_weights(weights, model, heads)


class ExpertForLongRows(torch.nn.Module):
    """Runs its expert only on rows that have more than 20 tokens, so ranks differ in what they use."""

    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, hidden):
        return self.mlp(hidden) if hidden.shape[1] > 20 else hidden


@pytest.mark.slow
def test_an_expert_inside_a_block_idle_on_one_rank():
    model, batch = tiny("llama", torch.float64), ragged((30, 10))

    def plan(plan):
        plan["model.layers.1.mlp"].replace(ExpertForLongRows)

    def measure(layout):
        return measure_engine(model, layout, batch, plan=plan, precision="fp64", device="cpu")

    alone = measure(Layout(micro_batch_tokens=1))
    assert alone.gradients["model.layers.1.mlp.up_proj.weight"].any()
    for stage, sharded in enumerate(on_ranks(2, lambda: [measure(Layout(data=2, zero=zero)) for zero in range(4)])):
        assert_same(sharded, alone, 1e-10, f"zero={stage}")


def test_a_loss_that_leaves_the_backbone_out_gives_it_no_gradient():
    def train():
        engine = engine_of(tiny(), Layout(data=2, zero=3), heads={"scale": Scalar()})
        before = engine.full_state_dict()
        result = engine.step(
            ragged(), lambda out, rows: plait.Loss(out.heads["scale"] * out.mask.sum(), out.mask.sum())
        )
        return result, before, engine.full_state_dict()

    result, before, after = on_ranks(2, train)
    assert (result.loss, result.grad_norm) == (4.0, pytest.approx(4.0))
    assert after.pop("heads.scale.value") < before.pop("heads.scale.value")
    assert_bit_equal(after, before)


class Scalar(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, hidden):
        return self.value.square()


def test_local_rows_any_number_on_each_rank():
    model, batch = tiny("gpt2", torch.float64), ragged()
    shares = [[0, 2, 3, 5, 6], None, [1, 4]]

    def run():
        rank = torch.distributed.get_rank()
        own = {} if shares[rank] is None else rows_of(batch, shares[rank])
        if rank == 2:
            own = {key: value[:, :9] for key, value in own.items()}
        layout = Layout(data=3, zero=3, micro_batch_tokens=20)
        engine = plait.Engine(model, layout=layout, precision="fp64", device="cpu")
        sums = engine.score(own, lambda out, rows: out.logprobs.sum(-1), local=True)
        everyone = engine.score(batch, lambda out, rows: out.logprobs.sum(-1))
        torch.testing.assert_close(sums.double(), everyone[shares[rank] or []])
        return measure_engine(model, layout, own, local=True, precision="fp64", device="cpu")

    assert_same(on_ranks(3, run), measure_reference(model, batch), 1e-10)


@pytest.mark.parametrize("key", ["input_ids", "weights", "rewards"])
def test_different_batches_without_local_are_refused(key):
    def run():
        engine = engine_of(tiny(), Layout(data=2))
        batch = ragged() | {"weights": torch.ones(7), "rewards": [0.5] * 7}
        batch[key][0] += engine.rank
        engine.step(batch)

    with pytest.raises(plait.Refusal, match=r"different batches.*local=True"):
        on_ranks(2, run)


@pytest.mark.parametrize("others_go_on", [False, True])
def test_a_call_on_rank_0_alone_is_an_error_that_names_it(tmp_path, others_go_on):
    def run():
        engine = engine_of(tiny(), Layout(data=2))
        if engine.rank == 0:
            engine.export(tmp_path)
        if others_go_on:
            engine.step(ragged())

    with pytest.raises(plait.PlaitError, match=r"`export`.*same calls"):
        on_ranks(2, run)


def test_an_error_in_one_ranks_loss_reaches_all_and_leaves_the_engine_whole():
    model = tiny()

    def run():
        def fails_on_rank_1(out, rows):
            if engine.rank == 1:
                raise KeyError("reward")
            return plait.Loss(-out.logprobs.sum(), out.mask.sum())

        engine, undisturbed = (engine_of(model, Layout(data=2, zero=3, micro_batch_tokens=20)) for _ in range(2))
        with pytest.raises(KeyError, match="reward"):
            engine.step(ragged(), fails_on_rank_1)
        assert engine.step(ragged()) == undisturbed.step(ragged())
        return engine.full_state_dict(), undisturbed.full_state_dict()

    assert_bit_equal(*on_ranks(2, run))


def test_metrics_are_summed_and_every_rank_gets_the_same_result():
    def loss(out, rows):
        metrics = {"rows": len(out.mask)} | ({"long": 1} if rows["attention_mask"].sum(-1).max() > 30 else {})
        return plait.Loss(-out.logprobs.sum(), out.mask.sum(), metrics)

    def run():
        results = [None] * 3
        result = engine_of(tiny(), Layout(data=3, micro_batch_tokens=12)).step(ragged(), loss)
        torch.distributed.all_gather_object(results, result)
        return results

    first, *others = on_ranks(3, run)
    assert first.metrics == {"rows": 7, "long": 1}
    assert others == [first, first]


@pytest.mark.parametrize("zero", [1, 3])
def test_the_weights_are_whole_after_an_interrupted_step(zero):
    def interrupt(out, rows):
        raise KeyboardInterrupt

    def run():
        engine = engine_of(tiny(), Layout(data=2, zero=zero))
        engine.step(ragged())
        before = engine.full_state_dict()
        with pytest.raises(KeyboardInterrupt):
            engine.step(ragged(), interrupt)
        with pytest.raises(plait.PlaitError, match="out of step"):
            engine.step(ragged())
        return engine.full_state_dict(), before

    assert_bit_equal(*on_ranks(2, run))


def test_one_rank_goes_on_after_running_out_of_memory_in_backward():
    def out_of_memory(*_):
        if armed:
            raise armed.pop()

    def watch(mlp):
        mlp.register_full_backward_hook(out_of_memory)
        return mlp

    def plan(plan):
        plan["transformer.h.1.mlp"].replace(watch)

    armed = []
    engine, undisturbed = (
        plait.Engine(tiny(), optimizer=adamw, precision="bf16", plan=plan, device="cpu") for _ in range(2)
    )
    armed.append(torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        engine.step(ragged(seed=1))
    assert engine.step(ragged()) == undisturbed.step(ragged())
    assert_bit_equal(engine.full_state_dict(), undisturbed.full_state_dict())


def test_an_engine_called_inside_a_loss_is_refused_rather_than_left_to_hang():
    def run():
        student, teacher = (engine_of(tiny(), Layout(data=2, zero=3)) for _ in range(2))
        student.step(ragged((9,)), lambda out, rows: teacher.score(rows, lambda out, rows: out.logprobs, local=True))

    with pytest.raises(plait.Refusal, match="`score` was called inside a loss"):
        on_ranks(2, run)


def test_ranks_with_different_settings_are_refused():
    with pytest.raises(plait.Refusal, match="Rank 0 has clip=1, but rank 1 has 2"):
        on_ranks(2, lambda: engine_of(tiny(), Layout(data=2), clip=1 + torch.distributed.get_rank()).rank)
