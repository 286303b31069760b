"""Where a pipeline is split, in which order it runs, how much it keeps, and how it fails."""

import gc
import re
from itertools import product

import pytest
import torch

import plait
from plait import Layout
from plait.config.layout import SCHEDULES
from plait.distributed.sync import all_gather_call
from plait.parallel.pipeline.partition import balanced_split_points
from plait.parallel.pipeline.schedule import Action, Phase, actions, compute_order
from plait.plan.plan import split_points
from tests.support.batches import ragged
from tests.support.live_bytes import LiveBytes
from tests.support.marks import sweep_except
from tests.support.models import tiny
from tests.support.parity import assert_parity, logged_warnings, on_ranks, sgd


def simulate_step(schedule, ranks, count):
    """The time that a step takes if every third of a rank's work on a micro-batch takes 1."""
    stages = ranks * (2 if schedule == "interleaved" else 1)
    orders = [compute_order(schedule, rank, ranks, stages, count) for rank in range(ranks)]
    assert all(len(set(order)) == len(order) for order in orders)
    costs = {Phase.FORWARD: 1, Phase.BACKWARD: 1 if schedule == "zero-bubble" else 2, Phase.WEIGHTS: 1}
    ends, clocks = {}, [0] * ranks
    while any(orders):
        done = len(ends)
        for rank, order in enumerate(orders):
            phase, stage, number = order[0] if order else (None, 0, 0)
            needs = {
                Phase.FORWARD: [(phase, stage - 1, number)] * (stage > 0),
                Phase.BACKWARD: [(Phase.FORWARD, stage, number), *[(phase, stage + 1, number)] * (stage < stages - 1)],
                Phase.WEIGHTS: [(Phase.BACKWARD, stage, number)],
            }
            if order and all(need in ends for need in needs[phase]):
                start = max([clocks[rank], *(ends[need] for need in needs[phase])])
                ends[order.pop(0)] = clocks[rank] = start + costs[phase] * ranks / stages
        assert len(ends) > done, "every rank waits"
    assert sum(costs[phase] * ranks / stages for phase, _, _ in ends) == 3 * count * ranks
    return max(clocks, default=0)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_finishes_any_count_with_the_bubble_of_its_paper(schedule):
    bubble = {"gpipe": 3, "1f1b": 3, "interleaved": 1.5, "zero-bubble": 1}[schedule]
    for ranks, count in product(range(2, 7), range(19)):
        took = simulate_step(schedule, ranks, count)
        if count and count % ranks == 0:
            assert took == 3 * count + bubble * (ranks - 1)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_finishes_if_every_send_blocks_until_it_is_received(schedule):
    for ranks, count in product((2, 3, 4, 8), (0, 1, 2, 3, 4, 7, 8, 16)):
        stages = ranks * (2 if schedule == "interleaved" else 1)
        left = [list(actions(schedule, rank, ranks, stages, count)) for rank in range(ranks)]
        for rank, own in enumerate(left):
            assert [each for each in own if isinstance(each, Action)] == compute_order(
                schedule, rank, ranks, stages, count
            )
        done, transfers = set(), 0
        while any(left):
            for own in left:
                while own and isinstance(own[0], Action):
                    done.add(own.pop(0))
            heads = [own[0] for own in left if own]
            met = {each for each in heads if heads.count(each) == 2}
            assert met or not heads, f"{ranks} ranks wait in a cycle at {heads}"
            for own in left:
                if own and own[0] in met:
                    transfer = own.pop(0)
                    assert transfer.target._replace(stage=transfer.source) in done and transfer.target not in done
            transfers += len(met)
        assert transfers == 2 * count * (stages - 1)


@pytest.mark.parametrize(
    ("sizes", "layout", "starts"),
    [
        ({"n_layer": 8}, Layout(pipeline=4), ["2", "4", "6"]),
        ({"n_layer": 7}, Layout(pipeline=2), ["4"]),
        ({"n_layer": 8}, Layout(pipeline=2, pipeline_schedule="interleaved"), ["2", "4", "6"]),
        ({"n_layer": 6, "vocab_size": 1600}, Layout(pipeline=2), ["5"]),
        ({"n_layer": 6, "vocab_size": 5000}, Layout(pipeline=3), ["3", "lm_head"]),
    ],
)
def test_split_points_balance_the_cost_with_that_of_the_head(sizes, layout, starts):
    assert [name.rpartition(".")[2] for name in balanced_split_points(tiny("gpt2", **sizes), layout)] == starts


def test_too_few_blocks_to_interleave_run_as_one_stage_a_rank():
    with logged_warnings() as said:
        assert len(balanced_split_points(tiny(n_layer=2), Layout(pipeline=2, pipeline_schedule="interleaved"))) == 1
    assert "too few to interleave" in said[0]


@pytest.mark.parametrize(
    ("glob", "schedule"), [("*.h.5", "1f1b"), ("lm_head", "zero-bubble"), ("*.h.[1-5]", "interleaved")]
)
def test_split_points_by_hand_take_the_place_of_the_built_in_ones(glob, schedule):
    def edit(plan):
        assert "cut" in str(plan)
        plan[glob].cut()

    def chosen():
        plan = plait.Engine(model, layout=layout, plan=edit, device="cpu").plan
        return split_points(plan) == plan[glob].names

    model = tiny("gpt2", torch.float64, n_layer=6)
    layout = Layout(pipeline=2, pipeline_schedule=schedule, micro_batch_tokens=16)
    assert on_ranks(2, chosen)
    assert_parity(model, [layout], ragged(), plan=edit)


def test_a_plan_with_split_points_runs_in_one_process_too():
    assert_parity(tiny(), [Layout()], ragged(), plan=lambda plan: plan["*.h.1"].cut())


class Borrowing(torch.nn.Module):
    """Each adds what the one before it has left in a place that they share."""

    def __init__(self, inner, shelf):
        super().__init__()
        self.inner, self.shelf = inner, shelf

    def forward(self, hidden, *args, **kwargs):
        borrowed = self.shelf["hidden"] if self.inner.attn.layer_idx else 0
        self.shelf["hidden"] = hidden
        return self.inner(hidden + borrowed, *args, **kwargs)


def borrow(plan):
    shelf = {}
    plan["transformer.h.*"].replace(lambda old: Borrowing(old, shelf))


def hooked():
    model = tiny()
    model.transformer.h[1].register_forward_hook(lambda module, args, output: 2 * output)
    return model


@pytest.mark.parametrize(
    ("model", "ranks", "edit", "message"),
    [
        (tiny(), 4, None, "the model has 3. Set layout.data=2 layout.pipeline=2."),
        (tiny(), 2, lambda plan: plan["*.h.[12]"].cut(), "make 3 stages, but layout.pipeline=2. Set layout.pipeline=3"),
        (tiny(), 3, lambda plan: plan["*.h.1"].cut(), "Set layout.pipeline=2, or cut at 2 block"),
        (tiny(n_layer=4), 2, lambda plan: plan["*.h.[123]"].cut(), "Set layout.pipeline_schedule=interleaved"),
        (tiny(), 2, lambda plan: plan["*.h.0"].cut(), "one from transformer.h.1 to lm_head"),
        (tiny(), 2, lambda plan: plan["*.h.1.mlp"].cut(), "cuts at transformer.h.1.mlp, where no stage can begin"),
        (tiny(), 2, borrow, "state that a cut would lose.* Set layout.data=2 layout.pipeline=1 layout.zero=3"),
        (hooked(), 2, None, "no cut can be probed, since transformer.h.1 isn't as the config builds it"),
    ],
)
def test_refusals_name_what_works(model, ranks, edit, message):
    with pytest.raises(plait.Refusal, match=message):
        on_ranks(ranks, lambda: plait.Engine(model, layout=Layout(pipeline=ranks), plan=edit, device="cpu"))


def test_layouts_that_cannot_be():
    with pytest.raises(plait.Refusal, match="one of gpipe, 1f1b, interleaved, zero-bubble"):
        Layout(pipeline_schedule="zero_bubble")
    with pytest.raises(plait.Refusal, match=re.escape("has 6. Set layout.data=1 layout.pipeline=3, or start 18")):
        Layout(tensor=2, pipeline=9).on(6)


class Failing(torch.nn.Module):
    def __init__(self, inner, when):
        super().__init__()
        self.inner, self.when, self.calls = inner, when, 0

    def forward(self, hidden):
        def fail(*_):
            raise KeyError("planted")

        output = self.inner(hidden)
        self.calls += self.training
        if self.calls == 3:
            fail() if self.when == "forward" else output.register_hook(fail)
        return output


@pytest.mark.parametrize(("block", "when"), [(0, "backward"), (1, "forward"), (2, "forward"), (None, "loss")])
def test_an_exception_on_one_stage_is_raised_on_all(block, when):
    def edit(plan):
        plan["*.h.[12]"].cut()
        if block is not None:
            plan[f"*.h.{block}.mlp"].replace(lambda old: Failing(old, when))

    def run():
        layout = Layout(pipeline=3, micro_batch_tokens=8)
        engine = plait.Engine(tiny(), layout=layout, optimizer=sgd, plan=edit, device="cpu")
        with pytest.raises(KeyError, match="planted"):
            engine.step(ragged(), (lambda out, rows: rows["planted"]) if when == "loss" else None)
        fresh = plait.Engine(tiny(), layout=layout, device="cpu")
        unchanged = torch.equal(engine.full_state_dict()["lm_head.weight"], tiny().lm_head.weight)
        return unchanged, fresh.evaluate(ragged()).loss

    assert on_ranks(3, run) == (True, pytest.approx(plait.Engine(tiny(), device="cpu").evaluate(ragged()).loss))


def test_an_exception_on_one_rank_ends_a_job_of_several_axes():
    def run():
        engine = plait.Engine(
            tiny(),
            layout=Layout(data=2, pipeline=2, zero=3, micro_batch_tokens=8),
            optimizer=sgd,
            plan=lambda plan: plan["*.h.2.mlp"].replace(lambda old: Failing(old, "forward")),
            device="cpu",
        )
        engine._model.modules["transformer.h.2"].mlp.calls = 0 if engine.rank == 3 else 9
        engine.step(ragged())

    with pytest.raises(KeyError, match="planted"):
        on_ranks(4, run)


class GatheredBlocks(LiveBytes):
    """The most blocks that had whole weights at once, seen after every operation."""

    def __init__(self):
        super().__init__()
        self.weights, self.most = {}, 0

    def watch(self, mlp):
        mlp.register_forward_pre_hook(lambda module, args: self.weights.update({module: module.c_fc.weight}))
        return mlp

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.most = max(self.most, sum(weight.untyped_storage().nbytes() > 0 for weight in self.weights.values()))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("schedule", sweep_except(SCHEDULES, "1f1b"))
def test_zero3_gathers_at_most_two_blocks_at_once(schedule):
    def most_gathered(zero):
        gathered = GatheredBlocks()
        layout = Layout(data=2, pipeline=2, pipeline_schedule=schedule, zero=zero, micro_batch_tokens=4)
        engine = plait.Engine(tiny(n_layer=8), layout=layout, optimizer=sgd, device="cpu")
        for block in map(engine._model.modules.get, engine._model.partition.layers):
            gathered.watch(block.mlp)
        with gathered:
            engine.step(ragged((4,) * 6))
        return max(all_gather_call("most", lambda: gathered.most))

    kept, sharded = on_ranks(4, lambda: [most_gathered(2), most_gathered(3)])
    assert 1 <= sharded <= 2 < kept


@pytest.mark.slow
@pytest.mark.parametrize("schedule", sweep_except(SCHEDULES, "gpipe", "1f1b"))
def test_only_gpipe_keeps_more_for_more_micro_batches(schedule, tmp_path):
    tiny("llama", num_hidden_layers=4, hidden_size=48).save_pretrained(tmp_path)

    def peaks():
        found = []
        with LiveBytes() as live:
            layout = Layout(pipeline=2, pipeline_schedule=schedule, micro_batch_tokens=60)
            engine = plait.Engine(tmp_path, layout=layout, optimizer=sgd, device="cpu")
            gc.collect()
            gc.disable()
            for count in (4, 12):
                batch = {"input_ids": ragged((60,) * count)["input_ids"].numpy()}
                live.peak = 0
                engine.step(batch)
                found.append(live.peak)
        return all_gather_call("peaks", lambda: found)

    growth = [many / few for few, many in on_ranks(2, peaks)]
    assert growth[0] > 2 if schedule == "gpipe" else max(growth) < 1.02


def test_a_model_that_rewrites_its_weights_to_evaluate_is_refused():
    with pytest.raises(plait.Refusal, match=r"model\.config\.rescale_every=0"):
        plait.Engine(tiny("rwkv", rescale_every=2, attention_hidden_size=24), device="cpu")
