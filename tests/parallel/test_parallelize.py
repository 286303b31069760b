"""The engine and the probe run the same transforms, which combine on a linear layer in any order."""

import copy
from itertools import permutations
from unittest import mock

import pytest
import torch
from torch import nn

import plait
from plait import Layout
from plait.config.lora import Lora
from plait.distributed.mesh import MeshShape
from plait.kernels.experts import run_experts
from plait.kernels.override import has_user_forward, replace_forward, wrap_forward
from plait.models.adapters import Adapters
from plait.parallel import expert
from plait.parallel.fuse import fuse_modules
from plait.parallel.linear import DeferredWeightGrad, WeightGradStore
from plait.parallel.replace import edit_model
from plait.parallel.tensor.apply import TensorParallel
from plait.parallel.tensor.layers import scale_parameters
from plait.plan.edits import Fuse
from plait.resolve.plan import default_plan
from plait.resolve.probe.probe import probe
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import on_ranks, sgd


def probed(model, layout, adapters=None):
    return probe(model, default_plan(model, layout, "cpu"), layout, adapters)


def test_the_probe_sees_a_fault_in_how_lora_is_sharded():
    model = tiny("llama", num_hidden_layers=1)
    adapters = Adapters.of(Lora.of({"targets": ["down_proj"]}), model)
    with mock.patch.object(TensorParallel, "_shard_lora"):
        (warning,) = probed(model, Layout(tensor=2), adapters).warnings
    assert "known to be right: model.layers.*.mlp. " in warning


def test_the_probe_sees_a_fault_in_deferred_weight_gradients():
    layout = Layout(pipeline=2, pipeline_schedule="zero-bubble")
    with mock.patch.object(DeferredWeightGrad, "gradient", lambda _: 0), pytest.raises(plait.Refusal, match="pipeline"):
        probed(tiny(), layout)


def test_the_probe_sees_a_fault_in_the_experts_dispatch():
    def halved(experts, rows, groups):
        return run_experts(experts, rows, groups) / 2

    with mock.patch.object(expert, "run_experts", halved), pytest.raises(plait.Refusal, match="the loss changes"):
        probed(tiny("mixtral"), Layout(expert=2))


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(3, 4), nn.Linear(3, 4)

    def forward(self, input):
        return self.gate(input) * self.up(input)


@pytest.mark.parametrize("order", [*permutations(["defer", "fuse", "scale"])], ids="-".join)
def test_transforms_of_a_linear_layer_combine_in_any_order(order):
    model, input = nn.Sequential(Siblings()), torch.randn(5, 3)
    reference = copy.deepcopy(model[0])
    (reference.gate(input) * (input @ reference.up.weight.T + 2 * reference.up.bias)).sum().backward()

    edited = edit_model(model, None, {}, {}, seed=0)
    table, fusion = edited.replicated_table(MeshShape()), [("0", Fuse(("up", "gate")))]
    transforms = {
        "defer": lambda: WeightGradStore([model]),
        "fuse": lambda: fuse_modules(fusion, edited.tree, edited.modules, table),
        "scale": lambda: scale_parameters(model[0].up, {"bias": 2.0}),
    }
    store = {name: transforms[name]() for name in order}["defer"]
    (model[0].up(input) * model[0].gate(input)).sum().backward()

    (deferred,) = store.take([model])[model]
    assert model[0].up.weight.grad is None
    torch.testing.assert_close(deferred.gradient(), torch.cat([reference.up.weight.grad, reference.gate.weight.grad]))
    torch.testing.assert_close(model[0].up.bias.grad, reference.up.bias.grad)


def test_a_forward_that_the_user_has_set_is_left_alone():
    layer = nn.Linear(3, 3)
    layer.forward = lambda input: input
    wrap_forward(layer, lambda forward: lambda input: forward(input) + 1)
    WeightGradStore([layer])
    assert has_user_forward(layer)
    assert layer(torch.zeros(3)).tolist() == [1, 1, 1]


def test_two_transforms_cannot_both_replace_a_forward():
    replace_forward(module := nn.ReLU(), torch.tanh)
    with pytest.raises(RuntimeError, match="Two transforms"):
        replace_forward(module, torch.sigmoid)


def test_the_random_streams_of_tensor_parallel_are_those_of_format_1():
    """A resumed run depends on the keys of the forks. The numbers are those that b56fd55 draws."""

    def loss(out, rows):
        return plait.Loss(-out.logprobs.sum(), 1, {"drawn": torch.randint(10**9, ())})

    def run():
        layouts = (Layout(tensor=2, sequence_parallel=is_on) for is_on in (False, True))
        model = tiny("llama", num_hidden_layers=2)
        engines = (plait.Engine(model, layout=layout, optimizer=sgd, device="cpu") for layout in layouts)
        return [engine.step(ragged((9,)), loss).metrics["drawn"] for engine in engines]

    assert on_ranks(2, run) == [914272996, 419614072]
