"""A plain `nn.Sequential` whose layers pass tuples trains on every layout, with a loss of the user's."""

import copy
import gc
import time

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import plait
from plait import Layout
from plait.config.layout import SCHEDULES
from plait.distributed.sync import all_gather_call
from tests.support.batches import ragged, rows_of
from tests.support.marks import layout_id
from tests.support.parity import Measured, assert_bit_equal, assert_same, measure_engine, on_ranks, sgd


class Embed(nn.Embedding):
    def forward(self, inputs):
        ids, mask = inputs
        scale = torch.linspace(1, 2, ids.shape[1], dtype=torch.float32) + 1e-4
        return super().forward(ids), ids + 2**60, mask.bool(), scale, None, "note"


class Mix(nn.Linear):
    def forward(self, inputs):
        hidden, large_ids, mask, scale, nothing, note = inputs
        assert (large_ids.dtype, mask.dtype, scale.dtype) == (torch.long, torch.bool, torch.float32)
        assert (scale.requires_grad, nothing, note) == (False, None, "note")
        mixed = (hidden * mask[..., None] * scale[:, None].to(hidden.dtype)).cumsum(1) / 9
        return hidden + super().forward(mixed).tanh() * (large_ids % 3)[..., None], *inputs[1:]


class First(nn.Module):
    def forward(self, inputs):
        return inputs[0] * 1


def layers():
    """With a layer used twice, one that writes into its input, and a head tied to the embedding."""
    twice, last = Mix(8, 8), [First(), nn.ReLU(inplace=True), nn.Linear(8, 97)]
    model = nn.Sequential(Embed(97, 8), twice, Mix(8, 8), Mix(8, 8), twice, *last).double()
    model[-1].weight = model[0].weight
    return model


def loss(logits, rows):
    targets = rows["labels"][:, 1:]
    total = nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), targets, reduction="sum")
    return plait.Loss(total, (targets != -100).sum())


def measure_alone(model, inputs, batch, loss=loss):
    model = copy.deepcopy(model)
    total = loss(model(inputs), batch)
    (total.sum / total.count).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    norm = torch.nn.utils.get_total_norm(gradients.values()).item()
    return Measured((total.sum / total.count).item(), norm, gradients)


def measure(model, layout, batch, loss=loss, **options):
    return measure_engine(model, layout, batch, loss, precision="fp64", device="cpu", **options)


@pytest.mark.parametrize(
    "layouts",
    [
        [Layout(), Layout(recompute=1, micro_batch_tokens=62)],
        [Layout(data=2, pipeline=2, pipeline_schedule=name, zero=3, micro_batch_tokens=31) for name in SCHEDULES],
        [Layout(pipeline=8, micro_batch_tokens=62)],
        [Layout(pipeline=2, tensor=2, recompute=1)],
    ],
    ids=lambda layouts: layout_id(layouts[0]),
)
def test_the_gradients_are_those_of_one_process(layouts):
    model, batch = layers(), ragged()
    expected = measure_alone(model, (batch["input_ids"], batch["attention_mask"]), batch)
    for measured in on_ranks(layouts[0].ranks, lambda: [measure(model, layout, batch) for layout in layouts]):
        assert_same(measured, expected, 1e-10)


def test_own_rows_of_floats_on_one_data_rank_only():
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 2)).double()
    batch = {"inputs": torch.randn(9, 5), "wanted": torch.randn(9, 2)}

    def squares(out, rows):
        return plait.Loss((out - rows["wanted"]).square().sum(), len(out))

    def run():
        layout = Layout(data=2, pipeline=2, zero=3, micro_batch_tokens=2)
        own = batch if torch.distributed.get_rank() % 2 else {}
        scores = plait.Engine(model, layout=layout, precision="fp64", device="cpu").score(batch, lambda out, rows: out)
        return measure(model, layout, own, squares, local=True), scores

    measured, scores = on_ranks(4, run)
    assert_same(measured, measure_alone(model, batch["inputs"].double(), batch, squares), 1e-10)
    torch.testing.assert_close(scores, model(batch["inputs"].double()))


def test_bf16_with_split_points_by_hand_learns_and_exports_a_state_dict(tmp_path):
    model, batch = layers().float(), rows_of(ragged(), [0, 2])
    batch = {"inputs": (batch["input_ids"], batch["attention_mask"]), "labels": batch["labels"]}

    def train():
        options = {"optimizer": sgd, "precision": "bf16", "plan": lambda plan: plan["6"].cut(), "device": "cpu"}
        engine = plait.Engine(model, layout=Layout(pipeline=2), **options)
        losses = [engine.step(batch, loss).loss for _ in range(4)]
        engine.export(tmp_path)
        return losses, engine.full_state_dict()

    losses, weights = on_ranks(2, train)
    assert losses == sorted(losses, reverse=True)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_bit_equal(model.state_dict(), weights)


class Doubling(nn.Sequential):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plait.Engine(layers(), optimizer=sgd).step(ragged()), "no built-in loss"),
        (lambda: plait.Engine(layers()).evaluate({"x": torch.ones(2, 3)}, loss), r"has the keys \['x'\].*`inputs`"),
        (lambda: plait.Engine(layers(), heads={"value": nn.Linear(8, 1)}), "a layer of the nn.Sequential"),
        (lambda: plait.Engine(nn.Sequential(nn.BatchNorm1d(3))), "Layer 0 is a BatchNorm1d"),
        (lambda: plait.Engine(nn.Sequential(nn.Embedding(3, 2, sparse=True))), "sparse=False"),
        (lambda: plait.Engine(Doubling(nn.Linear(2, 2))), "Move those into a layer"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(plait.Refusal, match=message):
        call()


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(8, 8)

    def forward(self, inputs):
        return self.function(self.linear, inputs)


def with_its_own_gradient(linear, hidden):
    return (output := linear(hidden)) + torch.autograd.grad(output.tanh().sum(), hidden, create_graph=True)[0]


HABITS = {
    "a view is written into": [nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)],
    "a parameter is passed on": [
        Layer(lambda linear, hidden: (hidden @ linear.weight, linear.bias)),
        Layer(lambda linear, pair: linear(pair[0] + pair[1])),
    ],
    "a conjugate crosses": [
        Layer(lambda linear, hidden: torch.fft.fft(linear(hidden)).conj()),
        Layer(lambda linear, waves: linear(waves.real + waves.imag)),
    ],
    "an input is written into": [
        Layer(lambda linear, hidden: (linear(hidden), hidden)),
        Layer(lambda linear, pair: pair[0].mul_(2) + linear(pair[1])),
    ],
    "a layer takes a gradient": [nn.Linear(8, 8), Layer(with_its_own_gradient)],
}


@pytest.mark.slow
def test_habits_of_hand_written_layers():
    def run():
        for habit, middle in HABITS.items():
            model, batch = nn.Sequential(nn.Embedding(97, 8), *middle, nn.Linear(8, 97)).double(), ragged()
            batch = {"inputs": batch["input_ids"], "labels": batch["labels"]}
            for options in ({"pipeline_schedule": "zero-bubble"}, {"recompute": 1}):
                layout = Layout(data=2, pipeline=2, zero=3, micro_batch_tokens=31, **options)
                measured = measure(model, layout, batch, plan=lambda plan: plan["2"].cut())
                assert_same(measured, measure_alone(model, batch["inputs"], batch), 1e-10, f"{habit}, {options}")

    on_ranks(4, lambda: torch.manual_seed(0) and run())


def test_writing_into_an_input_that_comes_twice_is_right_or_fails():
    middle = (
        Layer(lambda linear, hidden: (linear(hidden),) * 2),
        Layer(lambda linear, pair: pair[0].mul_(2) + linear(pair[1])),
    )
    model, batch = nn.Sequential(nn.Embedding(97, 8), *middle, nn.Linear(8, 97)).double(), ragged()
    batch = {"inputs": batch["input_ids"], "labels": batch["labels"]}

    def run():
        piped = measure(model, Layout(pipeline=2, recompute=1), batch, plan=lambda plan: plan["2"].cut())
        with pytest.raises(RuntimeError, match="replace the inplace operation"):
            measure(model, Layout(data=2), batch)
        return piped

    assert_same(on_ranks(2, run), measure_alone(model, batch["inputs"], batch), 1e-10)


def test_a_weight_that_is_tied_through_a_closure_is_refused():
    embedding = nn.Embedding(97, 8)
    model = nn.Sequential(embedding, Layer(lambda linear, hidden: linear(hidden) @ embedding.weight.T))
    engine, batch = plait.Engine(model, optimizer=sgd, device="cpu"), ragged()
    for _ in range(2):  # the second time it has a gradient already
        with pytest.raises(plait.Refusal, match="through a closure"):
            engine.step({"inputs": batch["input_ids"], "labels": batch["labels"]}, loss)


def test_a_shared_input_that_comes_to_look_like_rows_is_refused():
    engine = plait.Engine(nn.Sequential(Layer(lambda linear, pair: linear(pair[0]) + pair[1])), device="cpu")
    engine.score({"inputs": (torch.ones(4, 5, 8), torch.ones(5, 8))}, lambda out, rows: out)
    with pytest.raises(plait.Refusal, match=r"Input 1 .* a first dimension of 1"):
        engine.score({"inputs": (torch.ones(5, 5, 8), torch.ones(5, 8))}, lambda out, rows: out)


def test_an_exception_reaches_a_busy_stage_after_its_engine_has_gone():
    def attempt():
        first = Layer(lambda linear, row: linear(row) * (1 / int(row.sum())))
        model = nn.Sequential(first, Layer(lambda linear, row: time.sleep(1) or linear(row)))
        engine = plait.Engine(model, layout=Layout(pipeline=2, micro_batch_tokens=1), device="cpu")
        try:
            engine.score({"inputs": torch.tensor([[1.0] * 8, [0.0] * 8])}, lambda out, rows: out)
        except ZeroDivisionError:
            return True

    def run():
        has_failed = attempt()
        gc.collect()
        return all_gather_call("failed", lambda: has_failed)

    assert plait.launch(run, 2, device="cpu", hang_timeout=20) == [True, True]
