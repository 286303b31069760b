import pytest
import torch
from transformers import AutoModelForCausalLM

import plait
from plait import Layout
from plait.plan.plan import recomputed
from tests.support.batches import ragged
from tests.support.models import tiny
from tests.support.parity import assert_bit_equal, assert_parity, on_ranks, sgd


class Wrapped(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden):
        return self.inner(hidden)


class Gated(Wrapped):
    def __init__(self, inner):
        super().__init__(inner)
        self.gate = torch.nn.Parameter(torch.rand(1))

    def forward(self, hidden):
        return self.gate * self.inner(hidden)


def rebuilt(old):
    return torch.nn.Linear(old.in_features, old.out_features, bias=old.bias is not None)


def plan_of(edit=None, layers=3, **layout):
    return plait.Engine(tiny("llama", num_hidden_layers=layers), layout=Layout(**layout), plan=edit, device="cpu").plan


@pytest.mark.parametrize("order", [1, -1])
def test_edits_in_any_order_keep_the_stock_names_values_and_ties(order):
    edits = [
        lambda plan: plan["model.layers.*.mlp"].replace(Wrapped),
        lambda plan: plan["model.layers.*.mlp"].recompute(),
        lambda plan: plan["*.up_proj"].replace(rebuilt).recompute(),
        lambda plan: plan["lm_head"].replace(rebuilt),
    ]
    layouts = [Layout(data=2, zero=3, recompute=share) for share in (0, 0.5)]
    assert_parity(
        tiny("llama", torch.float64),
        layouts,
        ragged(),
        plan=lambda plan: [edit(plan) for edit in edits[::order]],
    )


def test_new_parameters_train_and_the_export_stays_stock(tmp_path):
    def train(layout):
        engine = plait.Engine(
            tiny(), layout=layout, optimizer=sgd, plan=lambda plan: plan["*.mlp"].replace(Gated), device="cpu"
        )
        before = engine.full_state_dict()
        engine.step(ragged())
        engine.export(tmp_path)
        return before, engine.full_state_dict()

    before, after = on_ranks(2, train, Layout(data=2, zero=3))
    assert before["transformer.h.1.mlp.gate"] != after["transformer.h.1.mlp.gate"]
    stock = {name: value for name, value in after.items() if not name.endswith("gate")}
    assert_bit_equal(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), stock)
    assert_bit_equal(train(Layout())[0], before)


@pytest.mark.parametrize(("share", "blocks"), [(0, []), (0.1, [0]), (0.5, [0, 2, 4]), (1, range(6))])
def test_a_share_of_recompute_is_spread_evenly(share, blocks):
    assert recomputed(plan_of(layers=6, recompute=share)) == [f"model.layers.{block}" for block in blocks]


def test_a_plan_prints_as_a_table():
    def edit(plan):
        plan["model.layers.1.mlp"].replace(Wrapped).recompute()
        plan["model.layers.[12]"].recompute(False)

    assert str(plan_of(edit, recompute=1)).splitlines() == [
        "module              edits",
        "model.layers.0      recompute",
        "model.layers.1.mlp  replace(Wrapped), recompute",
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan["model.layer.*.mlp"], r"matches no module.*model\.layers\.\d\.mlp"),
        (lambda plan: plan["*.mlp"].replace(Wrapped).replace(Gated), "twice"),
        (lambda plan: plan["*.mlp"].replace(torch.nn.Identity()), "takes a function"),
        (lambda plan: plan["*.mlp"].replace(lambda old: None), "return an nn.Module"),
        (lambda plan: plan["*.mlp"].replace(lambda old: torch.nn.Identity()), r"drop model\.layers\.0\.mlp"),
    ],
)
def test_a_bad_plan_is_refused(edit, message):
    with pytest.raises(plait.Refusal, match=message):
        plan_of(edit)
