"""Whole runs on several ranks: objectives on all axes against one process, and a kill against an unbroken run."""

from unittest import mock

import pytest
import torch

import plait
from plait.errors import RankLost
from plait.resolve import resolve
from plait.resolve.probe.context import context_refusal
from plait.training import setup
from plait.training.recipes import read_recipe
from plait.training.run.folder import RunFolder
from tests.support.models import save_with_tokenizer
from tests.support.objectives import run_of, weights_of
from tests.support.parity import on_ranks
from tests.support.planted import plant, planted
from tests.support.runs import (
    DROPOUT,
    assert_same_run,
    command,
    deterministic_metrics,
    metrics_of,
    small_run,
    status_of,
    steps_done,
)

ALL_AXES = {"data": 2, "tensor": 2, "pipeline": 2, "zero": 3, "micro_batch_tokens": 32}
CONTEXT = {"context": 2, "zero": 3, "micro_batch_tokens": 32}
MARKS = {"dpo": (), "grpo": (), "ppo": pytest.mark.slow, "reward": pytest.mark.slow, "distill": pytest.mark.sweep}
CONTEXT_MARKS = dict.fromkeys(["sft", *MARKS], pytest.mark.sweep) | {"ppo": pytest.mark.slow}


@pytest.mark.parametrize(
    ("objective", "layout"),
    [
        *(pytest.param(name, ALL_AXES, marks=marks, id=name) for name, marks in MARKS.items()),
        *(pytest.param(name, CONTEXT, marks=marks, id=f"{name}-context") for name, marks in CONTEXT_MARKS.items()),
    ],
)
def test_three_steps_on_all_axes_with_and_without_lora(objective, layout, gpt2_folder, tmp_path):
    def recipes(name):
        return [
            run_of(objective, gpt2_folder, tmp_path / f"{name}-{lora}") | {"model.lora": lora} for lora in (False, True)
        ]

    parallel_recipes = recipes("parallel")
    ranks = plait.Layout(**layout).ranks
    parallel_runs = on_ranks(ranks, lambda: [plait.train(recipe | {"layout": layout}) for recipe in parallel_recipes])
    for parallel, alone in zip(parallel_runs, map(plait.train, recipes("alone")), strict=True):
        torch.testing.assert_close(weights_of(parallel), weights_of(alone), rtol=0, atol=1e-9)
        assert deterministic_metrics(parallel) == [
            pytest.approx(line, abs=1e-9) for line in deterministic_metrics(alone)
        ]
        assert all(line["grad_norm"] > 1e-3 for line in metrics_of(alone))


@pytest.mark.parametrize(
    "objective", ["distill", *(pytest.param(name, marks=pytest.mark.slow) for name in ("dpo", "ppo"))]
)
def test_three_steps_of_a_mixture_under_expert_parallel(objective, gpt2_folder, tmp_path):
    """Its reference is spread as it is, and its teacher is dense."""
    mixture = save_with_tokenizer(tmp_path / "mixture", "mixtral", num_hidden_layers=2, max_position_embeddings=256)
    teacher = {"distill.teacher": str(gpt2_folder), "data.max_length": 64} if objective == "distill" else {}
    parallel, alone = (run_of(objective, mixture, tmp_path / name) | teacher for name in ("parallel", "alone"))
    parallel, alone = on_ranks(2, plait.train, parallel | {"layout": {"expert": 2}}), plait.train(alone)
    torch.testing.assert_close(weights_of(parallel), weights_of(alone), rtol=0, atol=1e-9)
    assert deterministic_metrics(parallel) == [pytest.approx(line, abs=1e-9) for line in deterministic_metrics(alone)]


def test_a_teacher_that_refuses_context_ranks_gets_them_as_data_ranks(gpt2_folder, tmp_path):
    teacher = {"distill.teacher": str(save_with_tokenizer(tmp_path / "llama", "llama", max_position_embeddings=256))}
    parallel, alone = (run_of("distill", gpt2_folder, tmp_path / name) | teacher for name in ("parallel", "alone"))

    def train():
        probe = resolve.cached_probe

        def refuse(model, plan, layout, *others):
            if model.config.model_type == "llama" and layout.context > 1:
                raise context_refusal(model, layout, "it mixes tokens in its own way")
            return probe(model, plan, layout, *others)

        with (
            mock.patch.object(resolve, "cached_probe", refuse),
            mock.patch.object(setup, "build_engine", wraps=setup.build_engine) as build,
        ):
            run = plait.train(parallel | {"layout": CONTEXT})
        layouts = [call.args[1].layout for call in build.call_args_list]
        return run, [(each.data, each.context, each.micro_batch_tokens) for each in layouts]

    (run, layouts), expected = on_ranks(2, train), plait.train(alone)
    assert layouts == [(1, 2, 32), (2, 1, 16)]
    torch.testing.assert_close(weights_of(run), weights_of(expected), rtol=0, atol=1e-9)
    assert deterministic_metrics(run) == [pytest.approx(line, abs=1e-9) for line in deterministic_metrics(expected)]


@pytest.mark.slow
@pytest.mark.usefixtures("logging_as_it_was")
def test_a_run_resumes_at_another_context_size_and_chooses_again_what_it_has_chosen(gpt2_folder, tmp_path):
    parallel, alone = (run_of("sft", gpt2_folder, tmp_path / name) for name in ("parallel", "alone"))
    run = on_ranks(2, plait.train, parallel | {"layout.context": 2, "train.steps": 2})
    layout = read_recipe(run).layout
    assert (layout.context, layout.data, layout.offload_activations, layout.tile_tokens) == (2, 1, None, None)
    chosen = {f"layout.{key}" for key in ("offload_activations", "tile_tokens", "recompute_attention")}
    assert chosen < RunFolder(run).read_choices().keys()
    assert command("train", run, "layout.context=1", "train.steps=3").exit_code == 0
    torch.testing.assert_close(weights_of(run), weights_of(plait.train(alone)), rtol=0, atol=1e-9)


KILL_ONCE_STEP_2_IS_SAVED = """
import time
while not (self.folder / "run/checkpoints/step-2").exists():
    time.sleep(0.01)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_run_that_is_killed_in_a_step_resumes_bit_for_bit(gpt2_folder, tmp_path):
    settings = small_run(gpt2_folder, tmp_path) | planted(tmp_path) | {"model.config": DROPOUT, "train.steps": 5}
    settings |= {"layout": {"data": 2, "zero": 3}, "output.save_every": 2}
    plant(tmp_path, "backward", 4, KILL_ONCE_STEP_2_IS_SAVED, ranks=[0])
    with pytest.raises(RankLost, match="Rank 0 was killed"):
        plait.train(settings)
    run = tmp_path / "run"
    assert (steps_done(run), status_of(run)["saved_step"], status_of(run)["requeue"]) == (3, 2, True)
    plant(tmp_path)
    unbroken = settings | {"output.dir": tmp_path / "unbroken"}
    assert_same_run(*on_ranks(2, lambda: (plait.train(settings), plait.train(unbroken))))
