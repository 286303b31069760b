"""The keys of `optimizer`: each optimizer's options, other trainers' names, and the form of groups."""

import pytest

import plait
from plait.config.resume_rules import forbidden_changes
from plait.config.validation import refuse_idle_settings
from plait.training.recipes import read_recipe
from tests.support.parity import logged_warnings


def recipe(*words, base=None):
    return read_recipe(base, ["model.name=m", *(f"optimizer.{word}" for word in words)])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["name=paged_adamw_8bit"], r"mean optimizer.name=adamw8bit\? .* layout.offload=optimizer"),
        (["name=adamw_bnb_8bit"], r"mean optimizer.name=adamw8bit\?$"),
        (["name=adamw_torch_fused"], r"mean optimizer.name=adamw\?$"),
        (["name=muno"], r"mean optimizer.name=muon\?$"),
        (["name=lion_8bit"], "adafactor, or a function of yours as FILE.py:FUNCTION"),
        (["name=own.py"], "as FILE:FUNCTION"),
        (["name=adafactor", "eps=1e-6"], "adafactor takes no such options. Drop it with optimizer.eps=null"),
        (["name=adamw8bit", "momentum=0.9"], "momentum is for optimizer.name=sgd or muon"),
        (["groups=[{parameters: a, betas: [0.9, 0.9]}]"], "wrong `betas`.* the keys parameters, lr, weight_decay"),
        (["groups=[{lr: 1}]"], "wrong `parameters`: field required"),
        (["groups=[{parameters: a, lr: -1}]"], "wrong `lr`"),
        (["groups=*.bias"], "put globs in quotes"),
        (["groups=[null]"], "wrong form: an entry is not a mapping"),
        (["groups.0.lr=1"], "It is a list"),
        (["groups=[{parameters: a}]"], "without settings"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(plait.Refusal, match=message):
        recipe(*words)


def test_each_optimizer_has_its_own_defaults_even_on_a_stored_recipe():
    stored = recipe("name=sgd").model_dump()
    assert [stored["optimizer"][key] for key in ("betas", "eps", "momentum")] == [None, None, 0]
    assert recipe("name=muon", base=stored).optimizer.arguments == {
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "momentum": 0.95,
    }
    assert recipe("name=adafactor", base=recipe("name=muon").model_dump()).optimizer.arguments == {}
    assert recipe("name=muon", "momentum=0").optimizer.momentum == 0


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_a_released_recipe_lists_all_options_and_is_the_same_run(name):
    released = recipe(f"name={name}", "betas=[0.9, 0.999]", "eps=1e-8", "momentum=0.0")
    assert not forbidden_changes(recipe(f"name={name}"), released)
    assert set(forbidden_changes(recipe(f"name={name}", "groups={parameters: a, lr: 1}"), released)) == {
        "optimizer.groups"
    }


def test_sgd_still_takes_a_recipe_with_adams_options_but_warns():
    with logged_warnings() as warnings:
        refuse_idle_settings(recipe("name=sgd", "eps=1e-4"))
    assert "sgd takes optimizer.momentum" in warnings[0]
