"""A run loads the next batch's pictures during a step, on the ranks that need them, and computes the same."""

import json
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

import plait
from plait.data.images.pictures import ImageRef
from plait.errors import Refusal
from plait.training.objectives.base import Objective
from tests.support.parity import on_ranks
from tests.support.pictures import draw_picture
from tests.support.processors import open_processor, save_toy
from tests.support.runs import assert_same_run, metrics_of, status_of

NAMES = [f"{number}.png" for number in range(12)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_toy("qwen2_5_vl", tmp_path_factory.mktemp("toy"))


@pytest.fixture
def settings(model, tmp_path):
    """Three steps of four rows, in order."""
    for number, name in enumerate(NAMES):
        draw_picture(number, (16 + number, 16), tmp_path / name)
    messages = [{"role": "user", "content": [{"type": "image"}]}, {"role": "assistant", "content": "the cat"}]
    rows = [{"messages": messages, "images": [name]} for name in NAMES]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "model.name": str(model),
        "data.train": str(tmp_path / "rows.jsonl"),
        "data.shuffle": False,
        "train.device": "cpu",
        "train.batch_size": 4,
        "train.steps": 3,
        "output.dir": str(tmp_path / "run"),
    }


def train_counting(settings):
    """Returns, for each step and for the end, the pictures that this rank has opened for the loader before it."""
    opened, before, stock_open, stock_step = [], [], ImageRef.open, Objective.step

    def open_picture(ref):
        if threading.current_thread().name == "plait-images" or before:  # the estimate opens one too
            opened.append(ref.name)
        return stock_open(ref)

    def step(objective, batch):
        while threads := [own for own in threading.enumerate() if own.name == "plait-images" and own.is_alive()]:
            threads[0].join()
        before.append(Counter(opened))
        return stock_step(objective, batch)

    with mock.patch.object(ImageRef, "open", open_picture), mock.patch.object(Objective, "step", step):
        plait.train(settings)
    return [*before, Counter(opened)]


def on_each_rank(function, settings):
    dist.all_gather_object(results := [None] * dist.get_world_size(), function(settings))
    return results


def test_one_batch_loads_ahead_and_the_numbers_stay(settings, tmp_path):
    settings |= {"train.skip_steps": [3], "train.steps": 4}
    assert train_counting(settings) == [
        Counter(NAMES[:8]),
        Counter(NAMES[:8]),
        *[Counter(NAMES[:8] + NAMES[:4])] * 2,
    ]
    plain = settings | {"output.dir": str(tmp_path / "plain")}
    with mock.patch("plait.training.trainer.look_ahead", lambda objective, batches, unused: batches):
        plait.train(plain)
    assert_same_run(tmp_path / "run", tmp_path / "plain")


def test_dpo_opens_a_picture_once_for_both_sides_and_both_models(settings, tmp_path):
    def said(role, content):
        return [{"role": role, "content": content}]

    pair = {"chosen": said("assistant", "yes"), "rejected": said("assistant", "no")}
    rows = [pair | {"prompt": said("user", [{"type": "image"}]), "images": [name]} for name in NAMES]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    *_, opened = train_counting(settings | {"train.objective": "dpo"})
    assert [opened[name] for name in NAMES[4:]] == [1] * 8  # the first step shows the loader that pictures come again


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["data", pytest.param("pipeline", marks=pytest.mark.sweep)])
def test_a_rank_opens_only_its_own_pictures(axis, settings):
    first, second = (own[-1] for own in on_ranks(2, on_each_rank, train_counting, settings | {f"layout.{axis}": 2}))
    assert first + second == Counter(NAMES)
    assert (len(first), len(second)) == ((6, 6) if axis == "data" else (12, 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"data": 2, "zero": 3},
        *(pytest.param({axis: 2}, marks=pytest.mark.sweep) for axis in ("data", "pipeline", "tensor", "context")),
    ],
    ids=str,
)
def test_a_picture_that_goes_missing_ends_the_run_on_all_ranks(layout, settings, tmp_path):
    def train_losing_picture(settings):
        def step(objective, batch):
            (tmp_path / NAMES[9]).unlink(missing_ok=True)
            return stock_step(objective, batch)

        stock_step = Objective.step
        with mock.patch.object(Objective, "step", step), pytest.raises(Refusal) as error:
            plait.train(settings)
        return str(error.value)

    for message in on_ranks(2, on_each_rank, train_losing_picture, settings | {"layout": layout}):
        assert "rows.jsonl, line 10: the image 9.png doesn't exist" in message
    run = Path(settings["output.dir"])
    assert (status_of(run)["status"], len(metrics_of(run))) == ("failed", 2)
    assert [path.name for path in run.glob("checkpoints/*")] == ["step-2"]


@pytest.mark.sweep
def test_a_resumed_run_is_the_same_and_exports_its_options(settings, tmp_path):
    settings |= {"data.image_processor.max_pixels": 128, "data.eval": settings["data.train"], "train.eval_every": 2}
    plait.train(settings | {"output.dir": str(tmp_path / "unbroken")})
    assert len(metrics_of(plait.train(settings | {"train.time_limit": "0.001s"}))) == 1
    assert_same_run(plait.train(settings), tmp_path / "unbroken")
    exported, given = open_processor(tmp_path / "run/model"), open_processor(settings["model.name"], max_pixels=128)
    assert exported.key == given.key
