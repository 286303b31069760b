"""No refusal of a recipe quotes a secret, in whatever form it was typed."""

import pytest

from plait.config.resume_rules import forbidden_changes
from plait.errors import without_secrets
from plait.training.recipes import read_recipe, recipe_schema
from tests.support.marks import slow_except
from tests.support.runs import command

SECRET = "s3cret"
ADDRESS = f"http://user:{SECRET}@host"
FORMS = [
    *(ADDRESS, f"[{ADDRESS}]", f"{{{ADDRESS}}}", f"[{ADDRESS}", f"{{key: {SECRET}}}", f"[http://user:a,{SECRET}@host]"),
    *(f"user:{SECRET}@host", f"http://user:{SECRET}{'a' * 99}@host", f"http://user:a/{SECRET}@host"),
    *(f"http://host/?key={SECRET}", f"hf_{SECRET * 6}", f"!!int {ADDRESS}"),
]


@pytest.mark.parametrize("form", slow_except(FORMS, *FORMS[:6]))
def test_under_any_key(form):
    refusals = []
    for key in [*recipe_schema().keys, *recipe_schema().sections, "--token", "unknown"]:
        try:
            read_recipe({"model.name": "a/b"}, [f"{key}={form}"])
        except ValueError as refusal:
            refusals.append(str(refusal))
    assert len(refusals) > 50
    assert [message for message in refusals if SECRET in message] == []


@pytest.mark.parametrize(
    "argument",
    [
        f"rollout.server=[{ADDRESS}]",
        f"rollout.server:{ADDRESS}",
        f"data.train={ADDRESS}/a.jsonl",
        f"output.hub={SECRET}!",
    ],
)
def test_in_the_command(argument, tmp_path):
    result = command("train", "model.name=a/b", f"output.dir={tmp_path}/run", argument)
    assert result.exit_code == 2
    assert SECRET not in result.output


def test_in_a_change_that_a_resumed_run_refuses():
    old, new = (
        read_recipe({"model.name": "a/b", "objective": {"key": SECRET * size, "size": size}}) for size in (1, 2)
    )
    assert list(forbidden_changes(new, old).values()) == ["objective.key has changed", "objective.size was 1 and is 2"]


def test_other_text_stays():
    text = "At http://host:8000: see 'http://[::1]:80/v1', hf://datasets/a/b@main/c.csv, a.py:f and git@host:a. Why?"
    assert without_secrets(text) == text
    assert without_secrets("a:" * 10**5 + ":/?" * 10**5).startswith("a:a:")
